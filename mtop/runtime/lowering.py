"""One sweep that makes a loaded model runnable: expand custom ops, infer shapes, and compute constants.

Every tensor keeps its name. A constant's data goes into `const_value`; its node stays, and `Part` skips it.
"""

import contextlib
import functools
from collections.abc import Iterator

import onnx_ir as ir

from mtop.graph import shapes
from mtop.graph.edit import Editor, without_collection
from mtop.graph.values import (
    all_graphs,
    describe,
    dtype_of,
    is_identity,
    operand,
    subgraphs,
    values_by_name,
)
from mtop.kernels.base import MtopError, about
from mtop.kernels.threshold.thresholds import result_dtype
from mtop.ops import table
from mtop.ops.axis import AmbiguousAxis
from mtop.ops.kinds.elementwise import goes_in_pairs
from mtop.runtime.folding import Folder, folding_copy

_SAFE_OPSET = 17


@without_collection()
def lower(model: ir.Model, problems: dict[str | None, MtopError] | None = None, fold_subgraphs: bool = True) -> None:
    """Lower in place. With `problems`, faults are noted there by node name, and the sweep goes on."""
    if problems is None and (unsupported := table.unsupported_ops(model)):
        raise MtopError(f"unsupported op{'s' * (len(unsupported) > 1)}: {', '.join(unsupported)}")
    _use_oldest_equal_opset(model)
    sweep = _Sweep(model, problems)
    sweep.visit(model.graph)
    sweep.folder.evaluate()
    # A subgraph is passed to onnxruntime whole, so its constants must be folded in place.
    for body in list(all_graphs(model.graph))[1:] if fold_subgraphs else ():
        freeze_constants(sweep.editor, body)


def lowered_copy(model: ir.Model) -> ir.Model:
    lowered = folding_copy(model)
    lower(lowered, fold_subgraphs=False)
    return lowered


@without_collection()
def annotate(model: ir.Model) -> None:
    """Give every value of a model the type, shape and constant data that lowering finds, and change no node."""
    found = values_by_name(lowered_copy(model))
    for name, value in values_by_name(model).items():
        if value.producer() is not None:
            twin = found[name]
            # An output keeps its stated lengths where inference has none, since the checker wants a shape.
            stated = value.is_graph_output() and twin.shape is None
            value.type, value.const_value = twin.type, twin.const_value
            value.shape = value.shape if stated else twin.shape


def freeze_constants(editor: Editor, graph: ir.Graph) -> int:
    """Replace the nodes whose results are known by initializers, and count them."""
    known = [node for node in graph if all(value.const_value is not None for value in node.outputs)]
    known = [node for node in known if not _names_an_initializer(node)]
    for node in reversed(known):
        for value in node.outputs:
            if node.graph is not None and (value.uses() or value.is_graph_output()):
                editor.freeze(value)
        editor.drop(node)
    return len(known)


def _names_an_initializer(node: ir.Node) -> bool:
    """Whether this is the Identity through which a constant is a graph output."""
    return is_identity(node) and operand(node, 0).is_initializer() and node.outputs[0].is_graph_output()


def _use_oldest_equal_opset(model: ir.Model) -> None:
    """onnx stamps new models with an opset that onnxruntime cannot load yet."""
    stated = model.opset_imports[""]
    used = {node.op_type for node in model.graph.all_nodes() if node.domain == ""}
    versions = [schema.since_version for op in used if (schema := shapes.schema(op, stated))]
    model.opset_imports[""] = max([min(stated, _SAFE_OPSET), *versions])


class _Sweep:
    def __init__(self, model: ir.Model, problems: dict[str | None, MtopError] | None) -> None:
        self.model, self.editor, self.problems = model, Editor(model), problems
        self.folder = Folder(model)

    def visit(self, graph: ir.Graph) -> None:
        for node in list(graph):
            if not table.is_supported(node, self.model.opset_imports):
                continue  # only with `problems`; the shapes that the file states are then the best there is
            op = table.definition(node)
            needed = node.inputs[1:] if op else shapes.steering_inputs(node, self.model.opset_imports)
            if any(value in self.folder.pending for value in needed):
                self.folder.evaluate()
            shapes.type_subgraph_inputs(node)
            for body in subgraphs(node):
                self.visit(body)
            with self._blaming(node, lenient=op is None and graph is not self.model.graph):
                if op is None:
                    shapes.infer(node, self.model.opset_imports)
                for built in table.expand(self.editor, node, op) if op else self._in_pairs(node):
                    self.folder.note(built)

    def _in_pairs(self, node: ir.Node) -> list[ir.Node]:
        """The nodes that compute a standard one's result."""
        if not goes_in_pairs(node):
            return [node]
        editor, (*front, last) = self.editor.at(node), node.inputs
        node.replace_input_with(0, functools.reduce(functools.partial(editor.op, node.op_type), front))
        node.replace_input_with(1, last)
        node.resize_inputs(2)
        return [*editor.created, node]

    @contextlib.contextmanager
    def _blaming(self, node: ir.Node, lenient: bool) -> Iterator[None]:
        """`lenient` is for branches, which may be valid only for the inputs that take them."""
        try:
            with about(describe(node)):
                yield
        except MtopError as error:
            if self.problems is not None:
                follows_from_another = any(value is not None and value.type is None for value in node.inputs)
                if not follows_from_another:
                    self.problems[node.name] = error
                if isinstance(error, AmbiguousAxis):
                    node.outputs[0].dtype = ir.DataType.from_numpy(result_dtype(dtype_of(operand(node, 0))))
                    node.outputs[0].shape = operand(node, 0).shape
            elif not lenient:
                raise

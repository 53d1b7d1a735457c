"""One sweep that makes a loaded model runnable: expand custom ops, infer shapes, and compute constants.

Every tensor keeps its name. A constant's data goes into `const_value`; its node stays, and `Part` skips it.
"""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from mtop.graph import shapes
from mtop.graph.edit import Editor, without_collection
from mtop.graph.part import Part
from mtop.graph.values import (
    all_graphs,
    attribute,
    constant,
    describe,
    dims,
    dtype_of,
    is_numeric,
    operand,
    standard_op,
    static_shape,
    subgraphs,
    values_by_name,
)
from mtop.kernels.base import MtopError, about
from mtop.kernels.threshold.thresholds import result_dtype
from mtop.ops import table
from mtop.ops.axis import AmbiguousAxis
from mtop.runtime.engine import Engine

LARGEST_EXPANSION = 1 << 20  # elements of a folded constant that is larger than its operands
_RANDOM = (
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)
# Ops whose output shape depends on the values of an input.
_STEERED = {"ConstantOfShape", "Expand", "OneHot", "Pad", "Range", "Reshape", "Resize", "Slice", "Split"}
_STEERED |= {"Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"}
_SAFE_OPSET = 17


@without_collection()
def lower(model: ir.Model, problems: dict[str | None, MtopError] | None = None, fold_subgraphs: bool = True) -> None:
    """Lower in place. With `problems`, faults are noted there by node name, and the sweep goes on."""
    if problems is None and (unsupported := table.unsupported_ops(model)):
        raise MtopError(f"unsupported op{'s' * (len(unsupported) > 1)}: {', '.join(unsupported)}")
    _use_oldest_equal_opset(model)
    sweep = _Sweep(model, problems)
    sweep.visit(model.graph)
    sweep.evaluate()
    # A subgraph is passed to onnxruntime whole, so its constants must be folded in place.
    for body in list(all_graphs(model.graph))[1:] if fold_subgraphs else ():
        freeze_constants(sweep.editor, body)


@without_collection()
def annotate(model: ir.Model) -> None:
    """Give every value of a model the type, shape and constant data that lowering finds, and change no node."""
    lowered = model.clone()
    lower(lowered, fold_subgraphs=False)
    found = values_by_name(lowered)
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
    return standard_op(node) == "Identity" and operand(node, 0).is_initializer() and node.outputs[0].is_graph_output()


def _use_oldest_equal_opset(model: ir.Model) -> None:
    """onnx stamps new models with an opset that onnxruntime cannot load yet."""
    stated = model.opset_imports[""]
    used = {node.op_type for node in model.graph.all_nodes() if node.domain == ""}
    versions = [schema.since_version for op in used if (schema := shapes.schema(op, stated))]
    model.opset_imports[""] = max([min(stated, _SAFE_OPSET), *versions])


class _Sweep:
    def __init__(self, model: ir.Model, problems: dict[str | None, MtopError] | None) -> None:
        self.model, self.editor, self.problems = model, Editor(model), problems
        self.pending: dict[ir.Value, None] = {}  # constants not yet computed: one session serves many

    def visit(self, graph: ir.Graph) -> None:
        for node in list(graph):
            if not table.is_supported(node, self.model.opset_imports):
                continue  # only with `problems`; the shapes that the file states are then the best there is
            op = table.definition(node)
            steered = node.op_type in _STEERED or node.op_type.startswith("Reduce")
            needed = node.inputs[node.op_type not in ("ConstantOfShape", "Range") :] if op or steered else ()
            if any(value in self.pending for value in needed):
                self.evaluate()
            shapes.type_subgraph_inputs(node)
            for body in subgraphs(node):
                self.visit(body)
            with self._blaming(node, lenient=op is None and graph is not self.model.graph):
                if op is None:
                    shapes.infer(node, self.model.opset_imports)
                for built in table.expand(self.editor, node, op) if op else [node]:
                    self._note_if_constant(built)

    @contextlib.contextmanager
    def _blaming(self, node: ir.Node, lenient: bool) -> Iterator[None]:
        """`lenient` is for branches, which may be valid only for the inputs that take them."""
        try:
            with about(describe(node)):
                yield
        except MtopError as error:
            if self.problems is not None:
                if all(
                    value is None or value.type is not None for value in node.inputs
                ):  # else it follows from another
                    self.problems[node.name] = error
                if isinstance(error, AmbiguousAxis):
                    node.outputs[0].dtype = ir.DataType.from_numpy(result_dtype(dtype_of(operand(node, 0))))
                    node.outputs[0].shape = operand(node, 0).shape
            elif not lenient:
                raise

    def _note_if_constant(self, node: ir.Node) -> None:
        direct = _constant_without_running(node)
        if direct is not None:
            node.outputs[0].const_value = direct
        elif all(v is None or v.const_value is not None or v in self.pending for v in node.inputs) and _foldable(node):
            self.pending.update(dict.fromkeys(node.outputs))

    def evaluate(self) -> None:
        values, self.pending = list(self.pending), {}
        if values:
            for value, data in zip(values, Engine(Part(self.model, [], values).proto()).run({}), strict=True):
                value.const_value = ir.Tensor(data, name=value.name)
                value.shape = ir.Shape(data.shape)


def _constant_without_running(node: ir.Node) -> ir.TensorProtocol | None:
    op = standard_op(node)
    if op == "Constant" and "value" in node.attributes:
        return node.attributes["value"].as_tensor()
    if op == "Identity":
        return operand(node, 0).const_value
    source = operand(node, 0).producer() if op == "Gather" else node
    if source is None or standard_op(source) not in ("Shape", "Size") or dims(operand(source, 0)) is None:
        return None
    lengths = np.array(dims(operand(source, 0)), object)[attribute(source, "start") : attribute(source, "end")]
    if op == "Gather":  # of lengths that are known, though others may not be
        indices = constant(node.inputs[1])
        if (
            indices is None
            or source.op_type == "Size"
            or not ((-len(lengths) <= indices) & (indices < len(lengths))).all()
        ):
            return None
        lengths = np.asarray(lengths[indices])
    if None in lengths.ravel().tolist():
        return None
    return ir.Tensor(np.array(min(math.prod(lengths), 2**63 - 1) if op == "Size" else lengths, np.int64))


def _foldable(node: ir.Node) -> bool:
    inputs = [value for value in node.inputs if value is not None]
    if (
        node.op_type in _RANDOM
        or subgraphs(node)
        or not all(v.name and is_numeric(v) for v in (*inputs, *node.outputs))
    ):
        return False
    if node.op_type in ("NonZero", "Unique", "Compress"):  # of unknown size, but small
        return True
    sizes = [static_shape(value) for value in node.outputs]
    given = sum(math.prod(static_shape(value) or ()) for value in inputs)
    return all(shape is not None and math.prod(shape) <= max(given, LARGEST_EXPANSION) for shape in sizes)

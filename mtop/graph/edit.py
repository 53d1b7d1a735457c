"""The one helper that edits a graph. It keeps names unique, shapes current and annotations in place."""

import contextlib
import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir

from mtop.graph import shapes
from mtop.graph.datatypes import ANNOTATIONS, inherit_declared
from mtop.graph.values import ORIGIN, all_graphs, dtype_of, name_of, origin, reads, subgraphs, values_by_name

Operand = ir.Value | npt.ArrayLike | None


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Building a graph makes many linked objects and little garbage; collecting meanwhile adds half to the time."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


# For code that works on protos.
def identity_proto(source: str, result: str) -> onnx.NodeProto:
    return onnx.helper.make_node("Identity", [source], [result])


def reshape_proto(source: str, shape: str, result: str, name: str) -> onnx.NodeProto:
    return onnx.helper.make_node("Reshape", [source, shape], [result], name)


def gather_proto(source: str, indices: str, result: str) -> onnx.NodeProto:
    return onnx.helper.make_node("Gather", [source, indices], [result])


def _as_integers(item: ir.Value | npt.ArrayLike) -> Operand:
    return item if isinstance(item, ir.Value) else np.asarray(item, np.int64)


class Names:
    """Hands out names that no value or node of a model has."""

    def __init__(self, model: ir.Model) -> None:
        self._taken = {*values_by_name(model), *(node.name for node in model.graph.all_nodes())}
        self._next: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        number = self._next.get(stem, 0)
        while f"{stem}_{number}" in self._taken:
            number += 1
        self._next[stem] = number + 1
        self._taken.add(f"{stem}_{number}")
        return f"{stem}_{number}"


class Editor:
    """Builds nodes in front of an anchor node, which `at` sets."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = model.opset_imports[""]
        self.names = Names(model)
        self.created: list[ir.Node] = []  # since the anchor was set
        self._heirs: set[ir.Value] = set()  # those of their results that have taken over a name
        self._anchor: ir.Node | None = None
        self._graph = model.graph

    def at(self, anchor: ir.Node | None) -> "Editor":
        """None is the end of the main graph."""
        self._anchor, self.created, self._heirs = anchor, [], set()
        self._graph = self.model.graph if anchor is None or anchor.graph is None else anchor.graph
        return self

    def constant(self, data: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> ir.Value:
        tensor = ir.Tensor(np.array(data, dtype, order="C"), name=self.names.fresh("constant"))
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.copy(), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def node(
        self,
        op_type: str,
        inputs: Sequence[Operand],
        attributes: Mapping[str, Any] | None = None,
        *,
        domain: str = "",
        outputs: int = 1,
    ) -> ir.Node:
        """Add a node. A Python number takes the dtype of the first input that is a value."""
        like = next((value for value in inputs if isinstance(value, ir.Value)), None)
        values = [self._as_value(item, like) for item in inputs]
        stated = {k: v for k, v in (attributes or {}).items() if v is not None}
        node = ir.node(op_type, values, stated, domain=domain, num_outputs=outputs, name=self.names.fresh(op_type))
        for output in node.outputs:
            output.name = self.names.fresh(f"{node.name}_out")
        if self._anchor is None:
            self._graph.append(node)
        else:
            node.meta[ORIGIN] = origin(self._anchor)
            self._graph.insert_before(self._anchor, node)
        self.model.opset_imports.setdefault(domain, 1)
        self.created.append(node)
        shapes.infer(node, self.model.opset_imports)
        return node

    def _as_value(self, item: Operand, like: ir.Value | None) -> ir.Value | None:
        if item is None or isinstance(item, ir.Value):
            return item
        return self.constant(item, dtype_of(like) if like is not None and type(item) in (int, float) else None)

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, attributes).outputs[0]

    def custom(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[Operand],
        attributes: Mapping[str, Any],
        dtype: npt.DTypeLike,
        shape: Iterable[Any] | None,
    ) -> ir.Value:
        """Add a node that ONNX knows nothing of, and state its output."""
        output = self.node(op_type, inputs, attributes, domain=domain).outputs[0]
        output.dtype = ir.DataType.from_numpy(np.dtype(dtype))
        output.shape = None if shape is None else ir.Shape(shape)
        return output

    def copy(self, node: ir.Node, inputs: Sequence[Operand], **changes: Any) -> ir.Value:
        """The same op on other inputs. A custom op must keep the shape of its first input."""
        twin = self.node(node.op_type, inputs, {**node.attributes, **changes}, domain=node.domain)
        twin.meta.update(node.meta)
        output, first = twin.outputs[0], twin.inputs[0]
        if node.domain and first is not None:
            output.type, output.shape = node.outputs[0].type, first.shape
        return output

    def adopt(self, body: ir.Graph) -> None:
        """Move all nodes and weights of a subgraph in front of the anchor."""
        for name in list(body.initializers):
            self._graph.register_initializer(body.initializers.pop(name))
        nodes = list(body)
        body.remove(nodes)
        if self._anchor is None:
            self._graph.extend(nodes)
        else:
            self._graph.insert_before(self._anchor, nodes)
        self.created += nodes

    def cast(self, value: ir.Value, dtype: npt.DTypeLike) -> ir.Value:
        to = ir.DataType.from_numpy(np.dtype(dtype))
        return value if value.dtype == to else self.op("Cast", value, to=int(to))

    def reshape(self, value: ir.Value, shape: ir.Value | Sequence[int]) -> ir.Value:
        return self.op("Reshape", value, _as_integers(shape))

    def transpose(self, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        return value if list(perm) == sorted(perm) else self.op("Transpose", value, perm=list(perm))

    def identity(self, value: ir.Value) -> ir.Value:
        return self.op("Identity", value)

    def add(self, a: Operand, b: Operand) -> ir.Value:
        return self.op("Add", a, b)

    def sub(self, a: Operand, b: Operand) -> ir.Value:
        return self.op("Sub", a, b)

    def mul(self, a: Operand, b: Operand) -> ir.Value:
        return self.op("Mul", a, b)

    def div(self, a: Operand, b: Operand) -> ir.Value:
        return self.op("Div", a, b)

    def matmul(self, a: Operand, b: Operand) -> ir.Value:
        return self.op("MatMul", a, b)

    def conv(self, x: ir.Value, weights: Operand, *bias: Operand, **attributes: Any) -> ir.Value:
        return self.op("Conv", x, weights, *bias, **attributes)

    def max_pool(self, x: ir.Value, **attributes: Any) -> ir.Value:
        return self.op("MaxPool", x, **attributes)

    def concat(self, parts: Sequence[Operand], axis: int) -> ir.Value:
        return self.op("Concat", *parts, axis=axis)

    def split(self, x: ir.Value, sizes: Sequence[int], axis: int) -> list[ir.Value]:
        if self.opset < 13:
            return list(self.node("Split", [x], {"axis": axis, "split": sizes}, outputs=len(sizes)).outputs)
        return list(self.node("Split", [x, _as_integers(sizes)], {"axis": axis}, outputs=len(sizes)).outputs)

    def gather(self, x: Operand, indices: ir.Value | npt.ArrayLike, axis: int) -> ir.Value:
        return self.op("Gather", x, _as_integers(indices), axis=axis)

    def shape(self, value: ir.Value) -> ir.Value:
        return self.op("Shape", value)

    def expand(self, value: ir.Value, shape: ir.Value | Sequence[int]) -> ir.Value:
        return self.op("Expand", value, _as_integers(shape))

    def replace(self, old: ir.Value, new: ir.Value, *, keep_name: bool = False) -> ir.Value:
        """Make everything that reads `old` read `new`, and return the value that they now read.

        A value built at this anchor takes over the name and labels. An older one does so only to become a
        graph output. If it cannot, or with `keep_name`, the name lives on as an Identity of it.
        """
        node = new.producer()
        fresh = node in self.created and new not in self._heirs
        renamable = node is not None and node.graph is old.graph and not new.is_graph_output()
        if not fresh and (keep_name or (old.is_graph_output() and not renamable)):
            new, fresh = self.identity(new), True
        if fresh or old.is_graph_output():
            self._heirs.add(new)
            name, old.name = old.name, self.names.fresh("replaced")
            new.name = name
            new.meta[ANNOTATIONS] = {**old.meta.get(ANNOTATIONS, {}), **new.meta.get(ANNOTATIONS, {})}
            if new.shape is None:
                new.shape = old.shape
        inherit_declared(new, old)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        return new

    def rewrite(self, node: ir.Node, new: ir.Value) -> ir.Value:
        """Replace a node's one output, and drop what only that node needed."""
        new = self.replace(node.outputs[0], new)
        self.drop(node)
        return new

    def drop(self, node: ir.Node | None) -> None:
        """Remove a node if nothing reads it, then likewise whatever it read."""
        doomed = [node]
        while doomed:
            node = doomed.pop()
            if node is None or node.graph is None or any(v.uses() or v.is_graph_output() for v in node.outputs):
                continue
            sources = reads(node)
            for inner in (inner for body in subgraphs(node) for inner in body.all_nodes()):
                for index in range(len(inner.inputs)):
                    inner.replace_input_with(index, None)
            node.graph.remove(node, safe=True)
            doomed += [value.producer() for value in sources]

    def prune(self) -> None:
        """Remove every node and initializer that no output needs."""
        for node in reversed(list(self.model.graph.all_nodes())):
            self.drop(node)
        for graph in all_graphs(self.model.graph):
            for value in list(graph.initializers.values()):
                if not value.uses() and not value.is_graph_output():
                    del graph.initializers[name_of(value)]

    def freeze(self, value: ir.Value) -> None:
        """Turn a node's output, whose data is known, into an initializer."""
        self.at(value.producer())
        frozen = self.constant(value.const_value.numpy())  # type: ignore[union-attr]
        frozen.meta[ANNOTATIONS] = value.meta.get(ANNOTATIONS, {})
        inherit_declared(frozen, value)
        if value.is_graph_output():
            self.replace(value, frozen, keep_name=True).const_value = value.const_value
        else:
            name, value.name = value.name, self.names.fresh("replaced")
            frozen.name = name
            value.replace_all_uses_with(frozen)

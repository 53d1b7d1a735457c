"""Tell whether two nodes, or two graphs, are written alike but for their names."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.graph.values import constant, dims, is_identity, is_numeric, reads

_ONLY_A_NAME = "label"  # the attribute by which a native node names itself in errors


def _hashed(*parts: Any) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


class _Digests:
    def __init__(self, given: Sequence[ir.Value]) -> None:
        self._known = {value: _hashed("input", k) for k, value in enumerate(given)}
        self._bodies = 0

    def of_value(self, value: ir.Value | None) -> bytes | None:
        if value is not None and value not in self._known and value.const_value is not None:
            data = constant(value) if is_numeric(value) else None
            content = (
                repr(value.const_value.numpy().tolist()).encode() if data is None else np.ascontiguousarray(data).data
            )
            self._known[value] = _hashed(value.dtype, tuple(value.const_value.shape), hashlib.sha256(content).digest())
        return None if value is None else self._known[value]

    def visit(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            digest = self.of_value(node.inputs[0]) if is_identity(node) else self.of_node(node)
            for k, value in enumerate(node.outputs):
                if value.const_value is None:
                    self._known[value] = digest if digest and is_identity(node) else _hashed(digest, k)

    def of_node(self, node: ir.Node) -> bytes:
        stated = [(name, self._of_attribute(a)) for name, a in sorted(node.attributes.items()) if name != _ONLY_A_NAME]
        return _hashed(
            node.domain, node.op_type, stated, [self.of_value(value) for value in node.inputs], len(node.outputs)
        )

    def _of_attribute(self, attribute: ir.Attr) -> Any:
        if attribute.type == ir.AttributeType.TENSOR:
            return self.of_value(ir.Value(type=ir.TensorType(attribute.value.dtype), const_value=attribute.value))
        if attribute.type != ir.AttributeType.GRAPH:
            return ir.serde.serialize_attribute(attribute).SerializeToString()
        body, self._bodies = attribute.as_graph(), self._bodies + 1
        self._known.update({value: _hashed("body", self._bodies, k) for k, value in enumerate(body.inputs)})
        self.visit(body)
        return [self.of_value(value) for value in body.outputs]


def same_op(*nodes: ir.Node | None) -> bool:
    """Whether nodes have one type, the same attributes and constants, and their other inputs in the same places."""

    def digest(node: ir.Node) -> bytes:
        return _Digests([value for value in dict.fromkeys(reads(node)) if value.const_value is None]).of_node(node)

    return len({node and digest(node) for node in nodes}) == 1


def graph_digest(graph: ir.Graph) -> bytes:
    """Equal for graphs that differ only in names, in copies and in the order of their nodes."""
    digests = _Digests(list(graph.inputs))
    digests.visit(graph)
    inputs = [(value.dtype, dims(value)) for value in graph.inputs]
    return _hashed(graph.opset_imports.get(""), inputs, [digests.of_value(value) for value in graph.outputs])

"""Inline a model's functions, unless that would multiply it past all bounds."""

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from mtop.kernels.base import MtopError

MOST_ADDED_NODES = 100_000
_DEEPEST = 64
_BYTES_PER_NODE = 1 << 14  # a function's constants are copied with each call too


class _Size(NamedTuple):
    nodes: int
    graph_uses: int  # of graphs that the caller passes as attributes


def inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    bodies = [model.graph, *(function.graph for function in model.functions.values())]
    written = sum(_own_size(node) for body in bodies for node in body.all_nodes())
    if _Sizes(model).of(model.graph, 0).nodes > written + MOST_ADDED_NODES:
        raise MtopError(f"inlining its functions would add more than the limit of {MOST_ADDED_NODES:,} nodes")
    InlinePass()(model)


def _own_size(node: ir.Node) -> int:
    tensors = [a.as_tensor() for a in node.attributes.values() if a.type == ir.AttributeType.TENSOR and not a.is_ref()]
    return 1 + sum(tensor.nbytes for tensor in tensors) // _BYTES_PER_NODE


class _Sizes:
    def __init__(self, model: ir.Model) -> None:
        self._functions = model.functions
        self._known: dict[ir.Function, _Size] = {}

    def of(self, nodes: Iterable[ir.Node], depth: int) -> _Size:
        """Once every call is inlined."""
        count = uses = 0
        for node in nodes:
            function = self._functions.get(node.op_identifier())
            called = _Size(0, 1) if function is None else self._of_function(function, depth + 1)
            count += _own_size(node) + called.nodes
            for passed in (*node.attributes.values(), *(function.attributes.values() if function else ())):
                if passed.type == ir.AttributeType.GRAPH:
                    body = _Size(0, 1) if passed.is_ref() else self.of(passed.as_graph(), depth + 1)
                    count += called.graph_uses * body.nodes
                    uses += called.graph_uses * body.graph_uses
        return _Size(count, uses)

    def _of_function(self, function: ir.Function, depth: int) -> _Size:
        if depth > _DEEPEST:
            raise MtopError(f"function {function.name!r} calls itself, or is past the limit of {_DEEPEST} nested calls")
        if function not in self._known:
            self._known[function] = self.of(function, depth)
        return self._known[function]

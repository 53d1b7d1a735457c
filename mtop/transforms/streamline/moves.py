"""Repeat a move on another tensor, and follow numbers for each element back through it."""

import math

import numpy as np
import onnx_ir as ir

from mtop.graph.datatypes import label, set_label
from mtop.graph.edit import Editor
from mtop.graph.values import dtype_of, operand, optional_operand, rank, static_shape
from mtop.kernels.base import Array
from mtop.ops.kinds import Join, Move, Pool, kind_of, only_reshapes
from mtop.ops.kinds.broadcast import compressed, compressed_around_gaps, varying_axes, with_rank


class Mover:
    """Builds each copy once, so that a node with several results stays one node."""

    def __init__(self, editor: Editor, lengths_are_fixed: bool) -> None:
        self._editor, self._lengths_are_fixed = editor, lengths_are_fixed
        self._copies: dict[tuple[ir.Node, ir.Value], ir.Node] = {}

    def repeat(self, y: ir.Value, x: ir.Value) -> ir.Value:
        """What the move or pool that gives y makes of x. Any padding is 0."""
        node = y.producer()
        assert node is not None
        earlier = x.producer()
        reshapes_twice = self._lengths_are_fixed and only_reshapes(earlier) and only_reshapes(node)
        if earlier is not None and reshapes_twice and operand(earlier, 0).shape == y.shape:
            return operand(earlier, 0)
        if (node, x) not in self._copies:
            self._copies[node, x] = self._copy(node, x)
        return self._copies[node, x].outputs[y.index() or 0]

    def _copy(self, node: ir.Node, x: ir.Value) -> ir.Node:
        kind, inputs, stated = kind_of(node), [x, *node.inputs[1:]], dict[str, object](node.attributes)
        pads = isinstance(kind, Move) and kind.fill is not None
        if isinstance(kind, Move) and pads:
            if kind.patches:
                stated["pad_value"] = 0
            elif optional_operand(node, 2) is None:
                stated.pop("value", None)
            else:
                inputs[2] = self._editor.constant(0, dtype_of(x))
        if isinstance(kind, Move) and kind.resizes:
            stated["mode"] = "nearest"  # qonnx does not know the default
        copy = self._editor.node(node.op_type, inputs, stated, domain=node.domain, outputs=len(node.outputs))
        for new, old in zip(copy.outputs, node.outputs, strict=True):
            new.type, new.shape = x.type, old.shape
            if not pads:
                set_label(new, label(x))
        return copy


def shared_out(numbers: Array, join: Join) -> list[Array]:
    """Numbers for the elements of a join, as numbers for each of its parts."""
    spelled = with_rank(numbers, rank(join.node.outputs[0]) or 0)
    if spelled.shape[join.axis] == 1:
        return [numbers] * len(join.parts)
    ends = np.cumsum([(static_shape(part) or ())[join.axis] for part in join.parts])
    return [compressed(part) for part in np.split(spelled, ends[:-1], join.axis)]


def carried_back(numbers: Array, y: ir.Value) -> Array | None:
    """Numbers for the elements of y, as numbers for what its move or pool reads. None if they contradict each other."""
    kind = kind_of(y.producer())
    if not isinstance(kind, Move | Pool):
        return None
    if numbers.size == 1:
        return numbers.reshape(())
    if isinstance(kind, Pool):
        return numbers if kind.keeps_axes and varying_axes(numbers, rank(y) or 0).isdisjoint(kind.axes) else None
    if not kind.is_static or kind.fill is not None:
        return None
    shape, picks = static_shape(operand(kind.node, 0)) or (), kind.picks(y)
    before = np.full(math.prod(shape), np.nan)
    before[picks] = numbers
    if (before[picks] != numbers).any():
        return None
    return np.nan_to_num(compressed_around_gaps(before.reshape(shape)), nan=numbers.flat[0])

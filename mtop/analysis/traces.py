"""Follow each element of a tensor back to the one number that it is a function of.

Moves and pools act on the root, so a chain is the same whichever side of them its ops stand on.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from mtop.analysis.curves import Curve
from mtop.analysis.links import Earlier, Link, Start
from mtop.analysis.scaled import Scaled
from mtop.analysis.terms import Input, Layer, Maximum, Moved, Operand, Term
from mtop.graph.values import dtype_of, static_shape
from mtop.kernels.base import Array
from mtop.ops.kinds import Elementwise, Join, Move, Pool
from mtop.ops.kinds.broadcast import combinations, compressed, varying_axes, with_rank
from mtop.ops.kinds.moves import PADDING

ELSEWHERE = -1  # in place of a row, for an element that another trace describes


@dataclass(frozen=True, eq=False)
class Trace:
    """Element e of a tensor is row `rows[e]` of a chain, at element e of `root`."""

    root: Term
    start: ir.Value  # the tensor that the chain starts at
    rows: Array
    link: Link | Start
    bend: Elementwise | None = None  # the chain's last op that is no straight line

    @classmethod
    def starting_at(cls, value: ir.Value, held: Scaled, root: Term, certain: bool = False) -> "Trace":
        """`certain` says that the tensor's bits follow from its numbers, even if they are rounded."""
        arrays = np.broadcast_arrays(held.scale, held.bias, held.low, held.high)
        scale, bias, low, high = (array.ravel() for array in arrays)
        exact = certain or held.exact or isinstance(root, Input)
        start = Start(scale, bias, low, high, dtype_of(value), held.whole, exact)
        return cls(root, value, np.arange(len(scale)).reshape(arrays[0].shape), start)

    def with_root_moved(self, y: ir.Value, picks: Callable[[], Array], rows: Array) -> "Trace":
        root = Moved(y, self.root.held, static_shape(y) or (), [Operand(self.root)], picks)
        return dataclasses.replace(self, root=root, rows=rows)

    def moved(self, move: Move, y: ir.Value) -> "Trace":
        if move.is_copy:
            return self
        return self.with_root_moved(y, functools.partial(move.picks, y), np.asarray(move.carry(self.rows, y)))

    def joined(self, join: Join, position: int) -> "Trace":
        def in_place(own: Array, filler: int) -> Array:
            return np.asarray(join.carry([own if k == position else np.array(filler) for k in range(len(join.parts))]))

        def picks() -> Array:
            places = in_place(np.arange(self.root.size).reshape(self.root.shape), PADDING)
            return np.broadcast_to(places, static_shape(join.node.outputs[0]) or ())

        return self.with_root_moved(join.node.outputs[0], picks, in_place(self.rows, ELSEWHERE))

    def pooled(self, pool: Pool, windows: Array) -> "Trace | None":
        """A pool commutes with a monotonic function that is the same throughout each window."""
        rows, present = np.broadcast_to(self.rows, self.root.shape).ravel()[windows], windows != PADDING
        first = rows.max(axis=-1, where=present, initial=ELSEWHERE)
        if (present & (rows != first[..., None])).any():
            return None
        curve, own = self.plan(np.ones(()), np.zeros(()), gives_whole=False, rows=compressed(first))
        if not curve.is_monotonic:
            return None
        signs = compressed(curve.trends[own] * (1 if pool.takes == "max" else -1))
        windows = np.where(first[..., None] == ELSEWHERE, 0, windows).astype(np.int32)
        y = pool.node.outputs[0]
        root = Maximum(y, self.root.held, first.shape, [Operand(self.root)], pool, lambda: windows, signs)
        return dataclasses.replace(self, root=root, rows=compressed(first))

    def plan(self, scale: Array, bias: Array, gives_whole: bool, rows: Array | None = None) -> tuple[Curve, Array]:
        """The curve that gives `(value - bias) / scale`, with only the rows in use, and each element's row of it."""
        # Elements that share a row share their value, so they can differ in scale only where they vary at all.
        (used, scales, biases), own = combinations(self.rows if rows is None else rows, scale, bias)
        here = used != ELSEWHERE
        columns = compressed(scales[here]), compressed(biases[here])
        numbers = np.where(here, np.cumsum(here) - 1, ELSEWHERE)
        return Curve(self.link, used[here].astype(np.intp), *columns, gives_whole), np.asarray(numbers[own])

    def layer(self, value: ir.Value, held: Scaled) -> Layer:
        assert self.bend is not None
        plan = functools.partial(self.plan, held.scale, held.bias, held.whole)
        return Layer(value, held, self.root.shape, [Operand(self.root)], self.bend, self.start, plan)


def through(op: Elementwise, traces: Sequence[Trace], bends: bool) -> Trace | None:
    """The trace of an op's result, from one for each of its tensors, if all have the same root."""
    y = op.node.outputs[0]
    first, *others = spread = [_spread(trace, op, y) for trace in traces]
    if not all(_same_elements(first, other) for other in others):
        return None
    by_value = dict(zip(op.data, spread, strict=True))
    arrays = [by_value[x].rows if isinstance(x, ir.Value) else compressed(x.astype(np.float64)) for x in op.operands]
    is_constant = [not isinstance(x, ir.Value) for x in op.operands]
    is_one_number = [constant and not array.ndim for constant, array in zip(is_constant, arrays, strict=True)]
    rows, maps = first.rows, [array if constant else None for constant, array in zip(is_constant, arrays, strict=True)]
    if others or is_constant != is_one_number:
        spelled = list(np.broadcast_arrays(first.rows, *arrays))
        rows = np.where(spelled[0] == ELSEWHERE, ELSEWHERE, np.arange(spelled[0].size).reshape(spelled[0].shape))
        if len(varying_axes(rows, rows.ndim)) > 1:  # as where a move has spread few channels over a whole image
            elsewhere = rows == ELSEWHERE
            spelled, rows = combinations(first.rows, *arrays)
            rows = np.where(elsewhere, ELSEWHERE, rows)
        maps = [array if one else s.ravel() for one, array, s in zip(is_one_number, arrays, spelled[1:], strict=True)]
    operands = [
        Earlier(by_value[x].link, numbers) if isinstance(x, ir.Value) else np.asarray(numbers)
        for x, numbers in zip(op.operands, maps, strict=True)
    ]
    bend = op if bends else next(filter(None, (trace.bend for trace in spread)), None)
    return Trace(first.root, first.start, rows, Link(op, operands), bend)


def _spread(trace: Trace, op: Elementwise, y: ir.Value) -> Trace:
    """Broadcast to the op's result."""
    shape, own = static_shape(y) or (), (*trace.root.shape, *[1] * op.trailing)
    if trace.root.shape == shape:
        return trace
    rows = with_rank(trace.rows, len(trace.root.shape))
    rows = rows.reshape(rows.shape + (1,) * op.trailing)
    return trace.with_root_moved(y, lambda: np.broadcast_to(np.arange(math.prod(own)).reshape(own), shape), rows)


def unmoved(term: Term, passes: Callable[[Moved], bool] = lambda _: True) -> tuple[Term, list[Moved]]:
    """The term before any plain moves of one operand, and those, the last first."""
    moves = []
    while isinstance(term, Moved) and len(term.operands) == 1 and term.operands[0].is_plain and passes(term):
        moves.append(term)
        term = term.operands[0].term
    return term, moves


def composed(picks: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """The picks of several moves in one, from the last to the first. `shape` is that of their result."""
    total = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    for own in picks:
        total = np.where(total == PADDING, PADDING, own.ravel()[total])
    return total


def _same_elements(a: Trace, b: Trace) -> bool:
    if a.start is not b.start or ((a.rows == ELSEWHERE) != (b.rows == ELSEWHERE)).any():
        return False
    if a.root is b.root:
        return True
    (base_a, moves_a), (base_b, moves_b) = unmoved(a.root), unmoved(b.root)
    picks_a, picks_b = (composed([move.picks() for move in moves], a.root.shape) for moves in (moves_a, moves_b))
    return base_a is base_b and np.array_equal(picks_a, picks_b)

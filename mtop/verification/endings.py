"""Compare two outputs through a last ranking or softmax: the scores before it, up to what that op ignores."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from mtop.analysis.scaled import Scaled
from mtop.graph.values import static_shape
from mtop.kernels.base import Array
from mtop.ops.kinds import Elementwise, Move, Rowwise, kind_of
from mtop.runtime.samples import squeezed
from mtop.verification.subject import Ending

_UNDERFLOW = 110  # the exponential of a score this far behind is 0 in float32
_ROUNDING = 2.0**-8  # of a score, and generous: masks lie much farther behind


def out_of_reach(low: Array, high: Array, axes: tuple[int, ...]) -> Array:
    """From their bounds: the scores that lie so far behind another of their row that they add nothing to a softmax."""
    surely_reached = low.max(axis=axes, keepdims=True)
    with np.errstate(invalid="ignore"):
        is_behind = surely_reached - high > _UNDERFLOW + _ROUNDING * (np.abs(high) + np.abs(surely_reached))
    return np.asarray(is_behind | (high == -np.inf))


def _rows_of(ending: Ending, axes: tuple[int, ...]) -> list[tuple[int, bool]] | None:
    """The scores' lengths other than 1, and whether rows run along each."""
    shape = static_shape(ending.scores)
    return None if shape is None else [(n, axis in axes) for axis, n in enumerate(shape) if n != 1]


def _does_the_same(a: Rowwise, b: Rowwise) -> bool:
    return (a.does, a.count, a.largest, a.ties_to_last) == (b.does, b.count, b.largest, b.ties_to_last)


def _is_rising_curve(value: ir.Value) -> bool:
    """Behind any moves and straight lines. A softmax counts as one."""
    kind = kind_of(value.producer())
    while isinstance(kind, Move) or (isinstance(kind, Elementwise) and kind.line is not None):
        kind = kind_of((kind.x if isinstance(kind, Move) else kind.data[0]).producer())
    return kind.keeps_order if isinstance(kind, Elementwise) else isinstance(kind, Rowwise) and "softmax" in kind.does


@dataclass(frozen=True, eq=False)
class Ends:
    """An output of each graph. Without an `op`, their scores are the outputs themselves."""

    ours: Ending
    theirs: Ending
    op: Rowwise | None
    masked: Array | None = None  # the scores that count in neither graph, in the second one's shape

    @classmethod
    def of(cls, ours: Ending, theirs: Ending) -> "Ends":
        a, b = ours.op, theirs.op
        rows = _rows_of(theirs, b.axes) if b else None
        if b is None or rows is None:
            return cls(ours.plain, theirs.plain, None)
        same_rows = a is not None and _rows_of(ours, a.axes) == rows
        shapes = [squeezed(static_shape(ending.output) or ()) for ending in (ours, theirs)]
        # A ranking ignores a rising curve, so with one in a single graph the scores cannot be compared.
        has_lone_curve = ours.ranks and _is_rising_curve(ours.scores) != _is_rising_curve(theirs.scores)
        if a is not None and same_rows and _does_the_same(a, b) and shapes[0] == shapes[1] and not has_lone_curve:
            return cls(ours, theirs, b)
        if theirs.ranks and not ours.ranks and shapes[0] == tuple(n for n, _ in rows):
            return cls(ours if same_rows else ours.plain, theirs, b)
        return cls(ours.plain, theirs.plain, None)

    def with_masks(self, ours: Scaled, theirs: Scaled) -> "Ends":
        """From what each graph's scores hold."""
        op, shape = self.op, static_shape(self.theirs.scores) or ()
        if op is None or op.does == "log softmax" or op.count > 1 or not op.largest:
            return self
        masked = np.ones(shape, bool)
        for held, ending in ((ours, self.ours), (theirs, self.theirs)):
            low, high = (np.broadcast_to(x, static_shape(ending.scores) or ()).reshape(shape) for x in held.ideal)
            masked &= out_of_reach(low, high, op.axes)
        return replace(self, masked=masked) if masked.any() else self

    @property
    def appends_ranking(self) -> bool:
        return self.theirs.ranks and not self.ours.ranks

    def _by_row(self, stack: Array) -> tuple[Array, tuple[int, ...]]:
        assert self.op is not None
        shape = static_shape(self.theirs.scores) or ()
        return stack.reshape(len(stack), *shape).astype(np.float64), tuple(axis + 1 for axis in self.op.axes)

    def aligned(self, ours: Array, theirs: Array, one_gain: bool = False) -> Array:
        """The second graph's scores, moved as near to the first's as the last op allows.

        With `one_gain`, a row keeps its factor throughout the stack.
        """
        if self.op is None:
            return theirs
        (a, axes), (b, _) = self._by_row(ours), self._by_row(theirs)
        with np.errstate(all="ignore"):
            masked = np.asarray(False) if self.masked is None else self.masked
            finite = np.isfinite(a + b) & ~masked
            count = finite.sum(axis=axes, keepdims=True)
            if self.theirs.ranks:
                centred = [np.where(finite, x - x.sum(axes, keepdims=True, where=finite) / count, 0) for x in (a, b)]
                over = (0, *axes) if one_gain else axes
                gain = (centred[0] * centred[1]).sum(over, keepdims=True) / (centred[1] ** 2).sum(over, keepdims=True)
                b = b * np.where(gain > 0, gain, 1)
            # The largest score sets the shift, since a huge negative mask has few digits to spare.
            tops = [x.max(axis=axes, keepdims=True) for x in (a, b)]
            return np.where(masked, a, b + np.nan_to_num(tops[0] - tops[1], posinf=0, neginf=0)).reshape(ours.shape)

    def wanted_labels(self, scores: Array) -> Array:
        """What the second graph's ranking makes of the first's scores, as (samples, labels)."""
        assert self.op is not None
        rows, (axis,) = self._by_row(scores)
        rows = np.flip(rows, axis) if self.op.ties_to_last else rows
        best = np.argsort(-rows if self.op.largest else rows, axis, kind="stable").take(range(self.op.count), axis)
        return np.asarray(rows.shape[axis] - 1 - best if self.op.ties_to_last else best).reshape(len(scores), -1)

    def scores_of(self, scores: Array, labels: Array) -> Array:
        """The first graph's scores at some labels, as (samples, labels). NaN for a label that names no class."""
        assert self.op is not None
        rows, (axis,) = self._by_row(scores)
        labels = labels.reshape(*rows.shape[:axis], self.op.count, *rows.shape[axis + 1 :])
        valid = (labels >= 0) & (labels < rows.shape[axis])
        picked = np.take_along_axis(rows, np.where(valid, labels, 0).astype(np.intp), axis)
        return np.where(valid, picked, np.nan).reshape(len(scores), -1)

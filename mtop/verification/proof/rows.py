"""What decides each element of a softmax or a normalization, as one number that its whole row has a say in."""

import numpy as np

from mtop.analysis.scaled import times
from mtop.analysis.terms import OfRows
from mtop.kernels.base import Array
from mtop.verification.endings import out_of_reach

_USUAL_BIAS = 64
_TOTALS = {"softmax": 1.0, "normalization": 0.0}  # of a row


def what_counts(cut: OfRows, x: Array) -> Array:
    """From the operand's values in each round."""
    axes = _axes(cut)
    with np.errstate(all="ignore"):
        if cut.op.does == "normalization":
            centred = x - x.mean(axis=axes, keepdims=True)
            return np.asarray((centred + centred.std(axis=axes, keepdims=True) / 2) / np.sqrt(cut.op.epsilon))
        present = np.isfinite(x[:1]) & ~_is_masked(cut)
        x = x - x.max(axis=axes, keepdims=True)
        logarithms = x - np.log(np.exp(x).sum(axis=axes, keepdims=True))
        found = logarithms + _unrest(x, present, axes)
        return np.where(present | (cut.op.does != "softmax"), found, -np.inf)


def with_row_totals(cut: OfRows, numbers: Array, free: Array) -> Array:
    """Move the `free` elements' variables so that each row adds up as it must. A rewrite may rely on that."""
    if cut.op.does not in _TOTALS:
        return numbers
    rows, free, axes = numbers.reshape(-1, *cut.shape), free.reshape(1, *cut.shape), _axes(cut)
    excess = rows.sum(axis=axes, keepdims=True) - _TOTALS[cut.op.does]
    moved = rows - excess / np.maximum(free.sum(axis=axes, keepdims=True), 1)
    return np.where(free, moved, rows).reshape(numbers.shape)


def _axes(cut: OfRows) -> tuple[int, ...]:
    """Along which rows run, behind the axis of the rounds."""
    return tuple(axis + 1 for axis in cut.op.axes)


def _is_masked(cut: OfRows) -> Array:
    term, factor, offset = cut.operands[0]
    ends = [np.broadcast_to(times(factor, end) + offset, cut.shape) for end in (term.held.low, term.held.high)]
    return out_of_reach(np.minimum(*ends), np.maximum(*ends), cut.op.axes)


def _unrest(x: Array, present: Array, axes: tuple[int, ...]) -> Array:
    """How far each row's scores have moved against each other since round 0.

    A score that wins no round leaves no trace in a softmax, though at other inputs it may win. Here each has a say,
    and so does its bias.
    """
    count = present.sum(axis=axes, keepdims=True)
    moves = np.where(present, x - x[:1], 0)
    moves -= moves.sum(axis=axes, keepdims=True) / count
    weighed = np.where(present, moves * (1 - np.arcsinh(x[:1] / _USUAL_BIAS)), 0)
    return np.asarray(np.sqrt((weighed * weighed).sum(axis=axes, keepdims=True) / count))

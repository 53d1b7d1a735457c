"""Counting without a search, for rows that are almost evenly spaced, as a quantizer's are.

`slope * x + offset` in float32, cut to a whole number, is a guess with some bits of fraction. It never falls as x
rises, so trying it on both sides of each threshold shows how wrong it can be anywhere. The offset is raised until
no guess is too low. One that is too high is then so by one, and has a fraction of at most `doubt`. Only such lanes
look at a threshold.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtop.kernels.base import Array
from mtop.kernels.jit.code import F32, I32, Term
from mtop.kernels.jit.pointers import I64

LINE_WORDS = 5  # for each channel: the slope, the offset, the greatest guess, the doubt, and where its row starts
_FITTED_STEPS = 256  # of a row, that decide its slope
_FIT_ROUNDS, _RAISES = 12, 6


class Lines(NamedTuple):
    words: Array  # (LINE_WORDS, channels) of int32
    rows: Array  # (channels, 1 + steps): by count, the least input that has it
    doubtful: float  # the share of evenly spread inputs that need their threshold


def fit_lines(rows: Array, fraction_bits: int, reach: tuple[Array, Array] | None = None) -> Lines | None:
    """Lines for ascending rows of float32 or int32, or None if some row is too uneven.

    `reach` is each channel's least and greatest input, if known. No threshold lies more than one beyond it.
    """
    channels, steps = rows.shape
    one, counts = 1 << fraction_bits, np.arange(1, steps + 1)
    if not 0 < steps < 2**31 // one or rows.size >= 2**30 or not np.isfinite(rows).all():
        return None
    below = np.nextafter(rows, -np.inf) if rows.dtype.kind == "f" else rows.astype(np.int64) - 1
    reached, missed = np.ones((2, 1, steps), bool)
    if reach is not None:
        reached, missed = rows <= reach[1][:, None], below >= reach[0][:, None]
    with np.errstate(all="ignore"):
        spacing, origin = _straightest(rows, below, reached, missed)
        slope, offset = (np.asarray(n, np.float32)[:, None] for n in (one / spacing, -origin * one / spacing))
        greatest = np.float32((steps + 0.5) * one)

        def excess(x: Array) -> Array:
            """The guess, as `Guess` computes it, less the count that each threshold stands for."""
            guess = np.clip(x.astype(np.float32) * slope + offset, np.float32(one / 2), greatest)
            return np.asarray(guess.astype(np.int32) - (counts * one).astype(np.int32))

        if not (np.isfinite(offset) & np.isfinite(slope) & (slope > 0)).all():
            return None
        for _ in range(_RAISES):
            lack = -excess(rows).min(axis=1, keepdims=True, where=reached, initial=0)
            if not lack.any():
                break
            offset = np.where(lack, np.maximum(offset + lack.astype(np.float32), np.nextafter(offset, np.inf)), offset)
        doubt = excess(below).max(axis=1, where=missed, initial=-1)
    # At the greatest guess, which has a fraction of a half, it would not show that the count is less by two.
    if lack.any() or doubt.max() >= one // 2:
        return None
    reals = np.stack([slope[:, 0], offset[:, 0], np.full(channels, greatest)]).view(np.int32)
    words = np.vstack([reals, doubt, np.arange(channels) * (steps + 1)]).astype(np.int32)
    return Lines(words, np.hstack([rows[:, :1], rows]), float((doubt + 1).mean() / one))


def _straightest(rows: Array, below: Array, reached: Array, missed: Array) -> tuple[Array, Array]:
    """The spacing and origin that best put `origin + spacing * count` between `below` and `rows`.

    The room between them is concave in the spacing, so its peak lies under where two tangents meet.
    """
    steps = rows.shape[1]
    columns = np.linspace(0, steps - 1, min(steps, _FITTED_STEPS)).astype(int)
    counts, each = columns + 1.0, np.arange(len(rows))
    width = rows[:, -1].astype(np.float64) - below[:, 0]
    far = 4 * steps * width[:, None]
    upper, lower = rows[:, columns] + far * ~reached[:, columns], below[:, columns] - far * ~missed[:, columns]

    def tangent(spacing: Array) -> Array:
        """The spacing, the room there, its gradient, and the origin in the middle of it."""
        line = spacing[:, None] * counts
        over, under = upper - line, lower - line
        i, j = over.argmin(axis=1), under.argmax(axis=1)
        top, bottom = over[each, i], under[each, j]
        return np.stack([spacing, top - bottom, counts[j] - counts[i], (top + bottom) / 2])

    left, right = tangent(width / (4 * steps)), tangent(2 * width)
    for _ in range(_FIT_ROUNDS):
        meeting = (right[1] - left[1] + left[2] * left[0] - right[2] * right[0]) / (left[2] - right[2])
        found = tangent(np.fmin(np.fmax(meeting, left[0]), right[0]))
        left, right = np.where(found[2] >= 0, found, left), np.where(found[2] <= 0, found, right)
    best = np.where(left[1] >= right[1], left, right)
    return best[0], best[3]


class Guess:
    """Emits the guess for a vector x. `line` has its lanes' vectors of `Lines.words`."""

    def __init__(self, x: Term, line: Sequence[Term], fraction_bits: int) -> None:
        slope, offset, greatest = (word.view(F32) for word in line[:3])
        self._doubt, self._start = (word.view(I32) for word in line[3:])
        self._bits, real = fraction_bits, x if x.element == F32 else x.convert("sitofp", F32)
        self.fixed = (
            (real * slope + offset).at_least(2.0 ** (fraction_bits - 1)).at_most(greatest).convert("fptosi", I32)
        )
        self.count = self.fixed >> fraction_bits

    def doubtful(self, fixed: Term | None = None) -> Term:
        """The lanes whose count may be one too high; or those of another number in fixed point."""
        return ((fixed or self.fixed) & ((1 << self._bits) - 1)) <= self._doubt

    def threshold(self, rows: Term, lane: Term) -> Term:
        """The address of the least input that has a lane's count. `rows` is that of `Lines.rows`."""
        return rows + (self._start + self.count).lane(lane).convert("zext", I64) * 4

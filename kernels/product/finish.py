"""What becomes of sums while they are still in registers: the shortcut, and thresholds or scaling."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from mtop.kernels.base import Array, MtopError
from mtop.kernels.jit.code import F32, I16, I32, Code, Term
from mtop.kernels.product.layer import WIDEST_SUMS, Layer
from mtop.kernels.threshold.lines import LINE_WORDS, Guess, fit_lines

# In place of the depth of a tree of selects, whose cost doubles with each level. A sure line has no doubt.
BY_LINE, BY_SURE_LINE = -1, -2
_SHALLOW_DEPTH, _DEEPEST = 2, 4  # up to the first, a tree beats a line
_RARE = 1e-3  # a share of doubtful sums at which a line still beats the deepest tree
_FRACTION_BITS = 16


class Finish(NamedTuple):
    """What is compiled: the depth of each set of thresholds, or None without it."""

    result: str
    first: int | None
    shortcut: bool
    last: int | None


class Constants:
    """What `emit_finish` reads: `words` with a column for each output, and the `rows` that lines look up.

    `origin` is to be taken from the sums. That costs nothing, and keeps float32 precise around the thresholds.
    Lines are tried for rows that need a tree of more than `tree_depth` levels.
    """

    def __init__(self, layer: Layer, tree_depth: int = _SHALLOW_DEPTH) -> None:
        self._tree_depth = tree_depth
        self.words: list[Array] = []
        self.rows = np.zeros(1, np.int32)
        self.origin = np.zeros(layer.outputs, np.int64)
        sums, first, last = layer.sum_reach(), None, None
        reach = layer.joined_reach(sums)
        if max((high - low).max() for low, high in (sums, reach)) >= WIDEST_SUMS:
            raise MtopError("the sums do not fit 32 bits")
        if layer.shortcut:
            if layer.shortcut.thresholds is not None:
                first = self._add_thresholds(layer.shortcut.thresholds, sums, centred=True)
            self.words += list(layer.shortcut.gains)
        if layer.thresholds is not None:
            last = self._add_thresholds(layer.thresholds, reach, centred=not layer.shortcut)
        elif layer.scaling is not None:
            self.words += [layer.scaling[0], *layer.scaling[1:].astype(np.float32).view(np.int32)]
        self.finish = Finish(layer.result, first, layer.shortcut is not None, last)

    def _add_thresholds(self, table: Array, reach: tuple[Array, Array], centred: bool) -> int:
        low, high = reach
        rows = np.sort(np.clip(table, low[:, None], high[:, None] + 1), axis=1).astype(np.int64)
        origin, depth = rows[:, rows.shape[1] // 2] * centred, rows.shape[1].bit_length()
        rows = (rows - origin[:, None]).astype(np.int32)
        lines = fit_lines(rows, _FRACTION_BITS, (low - origin, high - origin)) if depth > self._tree_depth else None
        self.origin += origin
        if lines and not lines.doubtful:
            slope, offset = lines.words[:2].view(np.float32) / np.float32(1 << _FRACTION_BITS)
            if (slope * (high - low + 1) + abs(offset)).max() < WIDEST_SUMS:  # no guess overflows
                self.words += [slope.view(np.int32), offset.view(np.int32), np.full(len(rows), rows.shape[1])]
                return BY_SURE_LINE
        if lines and (depth > _DEEPEST or lines.doubtful < _RARE):
            self.words += [*lines.words[:-1], lines.words[-1] + len(self.rows)]
            self.rows = np.append(self.rows, lines.rows)
            return BY_LINE
        if depth > _DEEPEST:
            raise MtopError(f"{rows.shape[1]} thresholds must be evenly spaced")
        never = np.full((len(rows), (1 << depth) - 1 - rows.shape[1]), np.iinfo(np.int32).max)
        self.words += list(np.hstack([rows, never]).T)
        return int(depth)


def can_finish(layer: Layer) -> bool:
    """Whether a kernel takes this layer's sums and thresholds."""
    try:
        Constants(layer, _DEEPEST)
    except MtopError:
        return False
    return True


def emit_finish(
    code: Code, finish: Finish, sums: Sequence[Term], shortcuts: Sequence[Term], words: Iterator[Term], rows: Term
) -> Sequence[Term]:
    """Finish vectors of the same channels. `words` gives their vectors of `Constants.words` in turn.

    Counts are left to be clamped, which costs less once they are bytes.
    """

    def counts(depth: int | None, values: Sequence[Term], clamp: bool) -> Sequence[Term]:
        if depth is None:
            return values
        if depth == BY_SURE_LINE:
            slope, offset, steps = next(words).view(F32), next(words).view(F32), next(words)
            guesses = [(value.convert("sitofp", F32) * slope + offset).convert("fptosi", I32) for value in values]
            return [guess.at_least(0).at_most(steps) for guess in guesses] if clamp else guesses
        if depth == BY_LINE:
            return _count_by_line(code, values, [next(words) for _ in range(LINE_WORDS)], rows)
        thresholds = [next(words) for _ in range((1 << depth) - 1)]
        return [_select(value, thresholds) for value in values]

    sums = counts(finish.first, sums, clamp=True)
    if finish.shortcut:
        own, other = next(words), next(words)
        sums = [a * own + b.convert("zext", I32) * other for a, b in zip(sums, shortcuts, strict=True)]
    if finish.result == "float32":
        start, scale, bias = next(words), next(words).view(F32), next(words).view(F32)
        return [(total + start).convert("sitofp", F32) * scale + bias for total in sums]
    return counts(finish.last, sums, clamp=False)


def _count_by_line(code: Code, values: Sequence[Term], line: Sequence[Term], rows: Term) -> list[Term]:
    guesses = [Guess(value, line, _FRACTION_BITS) for value in values]

    def settled(value: Term, guess: Guess) -> list[Term]:
        numbers, thresholds = code.term(value.type(list(range(value.count)))), [value]
        for lane in code.true_lanes(thresholds, guess.doubtful()):
            threshold = code.load(guess.threshold(rows, lane), I32).splat(value.count)
            thresholds[0] = numbers.equals(lane.convert("trunc", I32).splat(value.count)).pick(threshold, thresholds[0])
        return [(value < thresholds[0]).pick(guess.count - 1, guess.count)]

    def all_settled() -> list[Term]:
        pairs = zip(values, guesses, strict=True)
        return [code.rarely(g.doubtful().any(), [g.count], partial(settled, value, g))[0] for value, g in pairs]

    # One test for all, on the least of their fractions.
    least = reduce(lambda a, b: a.intrinsic("umin", b), (guess.fixed.view(I16) for guess in guesses)).view(I32)
    return code.rarely(guesses[0].doubtful(least).any(), [guess.count for guess in guesses], all_settled)


def _select(value: Term, thresholds: Sequence[Term]) -> Term:
    """A binary search in which each lane keeps its own half of the thresholds."""
    count = value.like(0)
    while thresholds:
        half = len(thresholds) // 2
        under = value < thresholds[half]
        count = under.pick(count, count + (half + 1))
        thresholds = [under.pick(a, b) for a, b in zip(thresholds[:half], thresholds[half + 1 :], strict=True)]
    return count

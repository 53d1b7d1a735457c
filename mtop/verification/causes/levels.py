"""Why two layers give other levels at the same root, from where their boundaries lie."""

from collections.abc import Sequence

import numpy as np

from mtop.analysis.terms import Layer, Moved, Total, Weighed, is_cut, upstream
from mtop.graph.values import describe, operand, origin, show_shape, static_shape
from mtop.kernels.base import Array
from mtop.kernels.process import cached
from mtop.ops.kinds import Move, kind_of
from mtop.ops.kinds.broadcast import varying_axes
from mtop.ops.kinds.steps import LOOKUP, THRESHOLDS, count_reached
from mtop.ops.quantizers import QuantizerNode
from mtop.verification.causes import Cause, listed
from mtop.verification.causes.earlier import in_layer_before
from mtop.verification.causes.sums import Element, has_other_sign
from mtop.verification.proof.functions import Comparison, compare
from mtop.verification.proof.matching import Pairing, Status
from mtop.verification.sampling import Flip
from mtop.verification.subject import Levels

_TIE_RULES = {
    "HALF_EVEN": "rounds to even",
    "HALF_UP": "rounds away from zero",
    "HALF_DOWN": "rounds towards zero",
    "FLOOR": "rounds down",
    "CEIL": "rounds up",
    "UP": "rounds away from zero",
    "DOWN": "rounds towards zero",
}
_MOST_SWAPPED, _MOST_BOUNDARIES = 64, 1 << 22


def _rounding_of(layer: Layer) -> str | None:
    quantizers = [op for op in layer.curve.ops if op.function.quantizes and op.function.name != THRESHOLDS]
    quantizer = QuantizerNode.of(quantizers[-1].node) if quantizers else None
    return quantizer.formula.rounding if quantizer else "HALF_EVEN" if quantizers else None


def tie(flip: Flip) -> Cause | None:
    """If the original's quantizer meets this root exactly on one of its boundaries."""
    pairing = flip.pairing
    a, b = pairing.a, pairing.b
    if not isinstance(a, Layer) or not isinstance(b, Layer) or pairing.comparison is None or pairing.group is None:
        return None
    mode, row = _rounding_of(a), pairing.comparison.groups.rows_a[pairing.group[[flip.place]]]
    rounded = [
        (op, x)
        for op, x in a.curve.bends(row, np.array([[flip.root]]))
        if op.function.quantizes and op.function.position
    ]
    if mode is None or not rounded or abs(flip.ours - flip.theirs) != 1 or not a.curve.exact:
        return None
    op, operands = rounded[-1]
    position = float(np.ravel(op.function.position(*(np.asarray(x, op.dtype) for x in operands)))[0])  # type: ignore[misc]
    if position % 1 != (0.5 if mode.startswith("HALF") else 0):
        return None
    ours, theirs = (origin(layer.bend.node)[1] for layer in (a, b))
    direction = "up" if flip.theirs > flip.ours else "down"
    rules = f"{ours} {_TIE_RULES[mode]}, {theirs if _rounding_of(b) else 'the threshold'} rounds {direction}"
    return Cause("tie", f"the input is exactly on a boundary; {rules}")


def _crossings(layer: Layer, rows: Array, targets: Array) -> Array:
    """The root at which each monotonic row passes each target. NaN where it cannot reach that."""
    stairs, signs = layer.curve.stairs, layer.curve.directions[rows, None]
    assert stairs is not None
    passed = count_reached(signs * targets, signs * stairs.values[rows], np.arange(len(rows))[:, None])
    edges = np.pad(stairs.edges[rows], ((0, 0), (1, 1)), constant_values=np.inf)
    found = np.take_along_axis(edges, passed, axis=1) - 0.5 * layer.curve.whole
    return np.where(np.isfinite(found), found, np.nan)


def _only_rise(layer: Layer, rows: Array) -> bool:
    """Or only fall."""
    stairs = layer.curve.stairs
    return stairs is not None and bool((np.diff(stairs.values[rows]) * layer.curve.directions[rows, None] >= 0).all())


class Boundaries:
    """For some groups: where each of the original's levels begins in either layer, in the second one's root."""

    def __init__(self, a: Layer, b: Layer, found: Comparison) -> None:
        self.b, self.groups, levels = b, found.groups, Levels.of(a)
        between = np.broadcast_to(np.arange(levels.steps) + levels.lowest + 0.5, (len(found.factor), int(levels.steps)))
        self.in_a = _crossings(a, self.groups.rows_a, between)
        self.theirs = _crossings(b, self.groups.rows_b, found.factor[:, None] * between + found.offset[:, None])
        self.ours = self.groups.to_b(self.in_a)
        if b.curve.whole:
            self.ours = np.ceil(self.ours) - 0.5
        low, high = np.hsplit(b.curve.ends[self.groups.rows_b], 2)
        self.ours[(self.ours < low) | (self.ours > high)] = np.nan

    @classmethod
    def of(cls, a: Layer, b: Layer, found: Comparison) -> "Boundaries | None":
        if not (a.held.whole and b.held.whole) or not 0 < Levels.of(a).steps * len(found.factor) <= _MOST_BOUNDARIES:
            return None
        rises = _only_rise(a, found.groups.rows_a) and _only_rise(b, found.groups.rows_b)
        return cls(a, b, found) if rises else None

    @property
    def step(self) -> float:
        """How far apart the second graph's tensor has two neighbouring sums."""
        zeros = np.zeros((len(self.ours), 1))
        return float(np.abs(self.stated(zeros + self.b.curve.whole) - self.stated(zeros)).max())

    def stated(self, roots: Array) -> Array:
        """As the second graph's tensor holds them, which is how its thresholds read."""
        return self.b.curve.start_at(self.groups.rows_b, roots + 0.5 * self.b.curve.whole)

    def in_original(self, a: Layer) -> dict[str, list[float]]:
        """The first group's, as values of the original's tensor, signed so that the levels rise along them."""
        theirs = self.groups.to_a(self.theirs)
        sign = (
            a.curve.directions[self.groups.rows_a[0]]
            * np.sign(np.diff(a.curve.start_at(self.groups.rows_a[:1], np.array([[0.0, 1]])))).item()
        )
        found = {}
        for side, roots in (("original", self.in_a), ("transformed", theirs)):
            values = sign * a.curve.start_at(self.groups.rows_a[:1], roots[:1])[0]
            before_first = np.cumsum(np.isfinite(values)) == 0  # levels that every input reaches
            found[side] = np.where(np.isnan(values), np.where(before_first, -np.inf, np.inf), values).tolist()
        return found

    @cached
    def wrong(self) -> Array:
        slack = 0.25 if self.b.curve.whole else 1e-5 * np.fmax.reduce(np.abs(self.ours), axis=1, keepdims=True)
        return np.asarray((np.abs(self.theirs - self.ours) > slack) | (np.isnan(self.ours) != np.isnan(self.theirs)))


def why_levels_differ(flip: Flip, siblings: Sequence[Pairing], pairings: Sequence[Pairing]) -> Cause:
    """`siblings` are all the pairings of the same two layers."""
    pairing = flip.pairing
    a, b, found = pairing.a, pairing.b, pairing.comparison
    assert isinstance(a, Layer) and isinstance(b, Layer) and found is not None and pairing.group is not None
    if np.isnan(flip.ours + flip.theirs):
        return Cause("nan", "one graph gives NaN where the other gives a level")
    if pairing.status < Status.OTHER_FUNCTION:
        if a.curve.exact and not b.curve.exact:
            return tie(flip) or Cause("inexact", "the original's sum is exact, and the transformed graph's rounds")
        return Cause(
            "unknown", "in exact arithmetic the layers agree, but more than rounding sets them apart in this sample"
        )
    if (found.ties == found.faults).all() and (tied := tie(flip)):
        return tied
    if negated := _negated_weights(flip):
        return negated
    every = Comparison.joined([one.comparison for one in siblings if one.comparison is not None]).groups
    pairs = np.unique(np.stack([every.rows_a, every.rows_b]), axis=1).shape[1]
    counts = len(np.unique(every.rows_a)), len(np.unique(every.rows_b))
    if min(counts) > 1 and pairs >= 2 * max(counts) and len(axes := varying_axes(b.rows, len(b.shape))) == 1:
        place = f"axis {axes.pop()} of {show_shape(b.shape)}"
        return Cause("axis", f"a wrong axis: the thresholds run along {place}, and not as in the original")
    group = int(pairing.group[flip.place])
    boundaries = Boundaries.of(a, b, found)
    spread = 4 * len(np.unique(found.groups.rows_b)) > counts[1]
    if boundaries and (earlier := _in_layer_before(flip, boundaries, group, pairings)):
        return earlier
    if (
        len(np.unique(np.stack(every), axis=1).T) > pairs
        and _differs_by_place(found, every)
        and any(map(_pads, (a, b)))
    ):
        return Cause("border", "the padding counts for another value, so the sums at the border are shifted")
    first_of_group = np.zeros(len(found.factor), np.intp)
    first_of_group[pairing.group] = np.arange(len(pairing.group))
    own = pairing.channels(first_of_group)
    own[group] = pairing.channels(np.array([flip.place]))[0]
    if boundaries is None or not boundaries.wrong[group].any():
        at = float(b.curve.start_at(found.groups.rows_b[[group]], found.witness[[group], 1:])[0, 0])
        if a.bend.function.name == b.bend.function.name == LOOKUP:
            rows = (static_shape(operand(b.bend.node, 0)) or (1,))[0]
            return Cause("function", f"the embeddings differ in row {int(max(at, -rows)) % rows}")
        return Cause(
            "function", f"the functions differ: where the transformed graph's sum is {at:.6g}, they give other results"
        )
    return _swap(boundaries, own) or (spread and _scale_or_bias(boundaries)) or _row(boundaries, own, group, flip)


def _negated_weights(flip: Flip) -> Cause | None:
    """If a channel's weights have the other sign, and its thresholds suit the original's."""
    pairing = flip.pairing
    a, b, found = pairing.a, pairing.b, pairing.comparison
    assert isinstance(a, Layer) and isinstance(b, Layer) and found is not None and pairing.group is not None
    groups = found.groups.some(pairing.group[[flip.place]])
    ours, theirs = (
        Element.of(layer.operands[0], int(elements[flip.place]))
        for layer, elements in ((a, pairing.ours), (b, pairing.theirs))
    )
    if not has_other_sign(ours, theirs):
        return None
    zero = b.curve.root_at(groups.rows_b, np.zeros((1, 1)))[0]  # the root at which the sum's tensor is 0
    if compare(a, b, groups._replace(gain=-groups.gain, shift=groups.shift + 2 * groups.gain * zero)).faults.any():
        return None
    term, channel, _ = theirs.rows()[0]
    return Cause(
        "weights", f"the weights of {describe(term.product.node)} have the other sign in its channel {channel}"
    )


def _in_layer_before(flip: Flip, boundaries: Boundaries, group: int, pairings: Sequence[Pairing]) -> Cause | None:
    gaps, b = (boundaries.theirs - boundaries.ours)[group], flip.pairing.b
    if not np.isfinite(gaps).any():
        return None
    ours, theirs = (boundaries.stated(roots).ravel() for roots in (boundaries.ours, boundaries.theirs))
    usable = np.isfinite(ours + theirs)
    ratio = float(ours[usable] @ theirs[usable] / max(theirs[usable] @ theirs[usable], 1e-300))
    shift = -float(np.nanmedian(gaps))
    return in_layer_before(
        b.operands[0],
        int(flip.pairing.theirs[flip.place]),
        shift,
        0.51 * b.operands[0].term.held.whole,
        1 / ratio if ratio else 1,
        pairings,
    )


def _differs_by_place(found: Comparison, every: Sequence[Array]) -> bool:
    """Whether the first faulty pair of rows has other shifts in other places."""
    same_rows = (every[0] == found.groups.rows_a[0]) & (every[1] == found.groups.rows_b[0])
    return bool(np.ptp(every[3][same_rows]) > 1e-4 * np.abs(every[3][same_rows]).max())


def _pads(layer: Layer) -> bool:
    for term in upstream([layer.root], is_cut):
        kind = kind_of(term.value.producer())
        windows = (
            term.product.windows
            if isinstance(term, Weighed)
            else term.pool.windows
            if isinstance(term, Total)
            else None
        )
        if (windows and windows.padded) or (
            isinstance(term, Moved) and isinstance(kind, Move) and kind.fill is not None
        ):
            return True
    return False


def _swap(boundaries: Boundaries, own: Array) -> Cause | None:
    if not 2 <= len(own) <= _MOST_SWAPPED:
        return None
    found, wanted = boundaries.stated(boundaries.theirs), boundaries.stated(boundaries.ours)
    gaps = np.abs(found[:, None] - wanted[None])
    # Row m is where row n should be: within the rounding of a threshold, wherever both can be reached.
    slack = 1.001 * boundaries.step
    distance = np.fmax.reduce(gaps, axis=2)
    fits = (distance <= max(slack, 1e-4 * np.nanmax(np.abs(wanted), initial=0))) & (own[:, None] != own)
    both = np.argwhere(fits & fits.T & (distance < np.nan_to_num(np.diag(distance), nan=np.inf)[:, None] / 2))
    return (
        Cause("swap", "the rows of channels {} and {} are swapped".format(*np.sort(own[both[0]])))
        if len(both)
        else None
    )


def _scale_or_bias(boundaries: Boundaries) -> Cause | None:
    ours, theirs = boundaries.stated(boundaries.ours), boundaries.stated(boundaries.theirs)
    usable = np.isfinite(ours + theirs)
    x, gaps = ours[usable], (theirs - ours)[usable]
    if boundaries.wrong.sum() < 3 or len(x) < 3:
        return None
    ratio, shift = float(x @ gaps / max(x @ x, 1e-300)), float(np.median(gaps))
    misfits = np.abs(gaps - ratio * x).max(), np.abs(gaps - shift).max()
    slack = boundaries.step + 0.02 * np.abs(gaps).max()
    if misfits[0] < misfits[1] and misfits[0] <= slack:
        return Cause("scale", f"a scale differs: the boundaries lie at about {1 + ratio:.5g} times their place")
    shifts = np.nanmax(theirs - ours, axis=1, initial=-np.inf) - np.nanmin(theirs - ours, axis=1, initial=np.inf)
    if (
        (shifts <= slack).all()
        and (len(ours) > 1 or len(boundaries.b.curve.rows) == 1)
        and np.count_nonzero(gaps) > len(gaps) / 2
    ):
        where = f"{len(ours)} rows" if len(ours) > 1 else "the row"
        return Cause("bias", f"a bias differs: the boundaries of {where} are shifted, by {shift:+.4g} in the median")
    return None


def _row(boundaries: Boundaries, own: Array, group: int, flip: Flip) -> Cause:
    ours, theirs = (boundaries.stated(roots)[group] for roots in (boundaries.ours, boundaries.theirs))
    steps, channel = np.flatnonzero(boundaries.wrong[group]), int(own[group])
    rest = np.setdiff1d(own, [channel])
    others = f" (also {listed(rest)})" * bool(len(rest))
    row = int(boundaries.groups.rows_b[group])
    if (
        len(boundaries.b.curve.rows) > 1
        and row != channel
        and len(varying_axes(boundaries.b.rows, len(boundaries.b.shape))) == 1
    ):
        others = f" (row {row} in the transformed graph){others}"
    # One threshold that passes its neighbours takes their places in turn.
    for k, other in ((0, -1), (-1, 0)) if len(steps) == steps[-1] - steps[0] + 1 else ():
        if np.allclose(np.delete(ours[steps], k), np.delete(theirs[steps], other), 1e-5, 0):
            found, wanted = (
                f"at {x:.6g}" if x == x else "out of reach" for x in (theirs[steps[other]], ours[steps[k]])
            )
            return Cause("threshold", f"threshold {steps[k]} of channel {channel} lies {found}, not {wanted}{others}")
    gaps = (theirs - ours)[np.isfinite(theirs - ours)]
    if len(gaps) > 1 and ((gaps > 0).all() or (gaps < 0).all()) and np.abs(gaps).max() <= 2 * np.abs(gaps).min():
        return Cause("row", f"the row of channel {channel} is shifted by about {np.median(gaps):+.4g}{others}")
    return Cause("row", f"{len(steps)} thresholds of channel {channel} differ{others}")

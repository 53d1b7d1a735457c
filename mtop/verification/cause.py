"""Name the cause of a difference, where it can be told."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtop.graph.values import constant, show_shape, sole_reader, standard_op
from mtop.kernels.base import Array
from mtop.ops.quantizers import QuantizerNode
from mtop.verification.align import Pair
from mtop.verification.compare import Flip
from mtop.verification.outputs import Mismatch
from mtop.verification.probe import Probe
from mtop.verification.sites import Site

_TIE_RULES = {
    "HALF_EVEN": "rounds to even",
    "HALF_UP": "rounds away from zero",
    "HALF_DOWN": "rounds towards zero",
    "FLOOR": "rounds down",
    "CEIL": "rounds up",
    "UP": "rounds away from zero",
    "DOWN": "rounds towards zero",
}
_MOST_SWAPPED = 64


class Cause(NamedTuple):
    kind: str  # tie, axis, swap, row, threshold, scale, bias, weights, inexact, shape, nan or unknown
    text: str
    pair: Pair | None = None  # an earlier pair, if the fault lies there


def _listed(channels: Array) -> str:
    shown = ", ".join(map(str, channels[:4].tolist())) + (f" and {len(channels) - 4} more" if len(channels) > 4 else "")
    return f"channel{'s' * (len(channels) > 1)} {shown}"


def tie(pair: Pair, flip: Flip) -> Cause | None:
    quantizer = QuantizerNode.of(pair.a.node)
    if quantizer is None or quantizer.formula.form != "int" or abs(flip.ours - flip.theirs) != 1:
        return None
    scale, zero = quantizer.columns[:2, flip.channel if quantizer.columns.shape[1] > flip.channel else 0]
    halfway = quantizer.formula.rounding.startswith("HALF")
    if (scale.dtype.type(flip.x) / scale + zero) % 1 != (0.5 if halfway else 0):
        return None
    other = pair.b.op if QuantizerNode.of(pair.b.node) else "the threshold"
    direction = "up" if flip.theirs > flip.ours else "down"
    rules = f"{pair.a.op} {_TIE_RULES[quantizer.formula.rounding]}, {other} rounds {direction}"
    return Cause("tie", f"the input is exactly on a boundary; {rules}")


def at_pair(pair: Pair, flip: Flip | None, found: Probe, pairs: Sequence[Pair]) -> Cause:
    groups, bad = found.groups, np.flatnonzero(found.wrong.any(axis=1))
    if min(pair.a.channels, pair.b.channels) > 1 and (pair.rows[0] != pair.rows[1]).any():
        place = f"axis {pair.b.stairs.axis} of {show_shape(pair.b.shape)}"
        return Cause("axis", f"a wrong axis: the thresholds run along {place}, and not as in the original")
    affected = max(len(bad), int(found.other_sums.sum()))
    spread = 4 * affected > len(groups.a) or not found.probed.any()
    # A correct graph may move a bias on to the next layer, so that is blamed only for a fault in several channels.
    if (earlier := _in_parent(pair.a.parents, pairs)) and (earlier.kind == "scale" or spread or affected > 2):
        return earlier
    if found.other_sums.any():
        channels = np.unique(groups.channel[found.other_sums])
        return Cause("weights", f"the weights before this layer differ, in {_listed(channels)}")
    if not len(bad) and found.loses_exactness and found.probed.all():
        return Cause("inexact", "the original's sum is exact, and the transformed graph's is subject to rounding")
    if not len(bad):
        return Cause("unknown", "the thresholds agree as far as they could be probed, so what feeds this layer differs")
    gaps = _gaps(pair, found)
    if flip and (tied := tie(pair, flip)) and not (np.abs(gaps[bad]) > 0.25 * _step(found.ours[bad])).any():
        return tied
    if swap := _swapped(pair, found, bad):
        return Cause("swap", f"the rows of channels {swap[0]} and {swap[1]} are swapped")
    if (
        spread
        and (len(bad) > 2 or found.wrong.sum() > 2)
        and (whole := _scale_or_bias(found.ours[bad], gaps[bad], len(bad)))
    ):
        return whole
    group = bad[0]
    steps, channel = np.flatnonzero(found.wrong[group]), int(groups.channel[group])
    others = f" (also {_listed(np.unique(groups.channel[bad[1:]]))})" if len(bad) > 1 else ""
    moved = np.abs(gaps[group]) > 0.5 * np.abs(np.nan_to_num(gaps[group, steps], posinf=0, neginf=0)).max()
    if len(steps) == 1 and moved.sum() <= 1:
        ours = found.ours[group, steps[0]]
        theirs = ours + gaps[group, steps[0]]
        return Cause(
            "threshold",
            f"threshold {steps[0]} of channel {channel} lies at {theirs:.6g}, not {ours:.6g}{others}",
        )
    if moved.sum() > 1 and len(set(np.sign(gaps[group, moved]))) == 1:
        return Cause(
            "row",
            f"the row of channel {channel} is shifted by about {np.median(gaps[group, moved]):+.4g}{others}",
        )
    return Cause("row", f"{len(steps)} thresholds of channel {channel} differ{others}")


def _gaps(pair: Pair, found: Probe) -> Array:
    """How far each of the second site's boundaries lies from the first's; NaN where either has none."""
    steps = np.arange(pair.a.steps) + pair.offset
    theirs = found.theirs[:, np.clip(steps, 0, pair.b.steps - 1)]
    with np.errstate(invalid="ignore"):
        return np.where((steps >= 0) & (steps < pair.b.steps), theirs - found.ours, np.nan)


def _step(boundaries: Array) -> float:
    with np.errstate(invalid="ignore"):
        steps = np.diff(boundaries)
    steps = steps[np.isfinite(steps)]
    return float(np.median(steps)) if steps.size else np.inf


def _swapped(pair: Pair, found: Probe, bad: Array) -> tuple[int, int] | None:
    if not 2 <= len(bad) <= _MOST_SWAPPED or pair.a.steps != pair.b.steps:
        return None
    with np.errstate(invalid="ignore"):
        raw = (found.theirs[bad] - found.shift[bad]) / found.gain[bad]
        wanted = (found.ours[bad] - found.shift[bad]) / found.gain[bad]
        distance = np.abs(raw[:, None] - wanted[None]).max(axis=2)
        # Row m is where row n should be: within the rounding of a threshold, and nearer than its own place.
        fits = distance < np.minimum(np.diag(distance)[:, None] / 2, np.maximum(1.001, 1e-3 * np.abs(raw).max()))
    both = np.argwhere(fits & fits.T)
    return (
        (int(found.groups.channel[bad[both[0, 0]]]), int(found.groups.channel[bad[both[0, 1]]])) if len(both) else None
    )


def _scale_or_bias(ours: Array, gaps: Array, channels: int) -> Cause | None:
    usable = np.isfinite(gaps) & (np.abs(ours) < 1e30)
    if usable.sum() < 3:
        return None
    # Boundaries that no input reaches may lie anywhere, so the middle of the data decides.
    x, d = ours[usable], gaps[usable]
    far = np.abs(x) >= np.median(np.abs(x))
    ratio, shift = float(np.median(d[far] / np.where(x[far] == 0, 1, x[far]))), float(np.median(d))
    if np.median(np.abs(d - ratio * x)) < np.median(np.abs(d - shift)):
        return Cause("scale", f"a scale differs: the boundaries lie at about {1 + ratio:.5g} times their place")
    where = f"{channels} channels" if channels > 1 else "the row"
    return Cause("bias", f"a bias differs: the boundaries of {where} are shifted, by {shift:+.4g} in the median")


def _decoding(site: Site) -> tuple[float, float]:
    """The gain and offset from a level to what enters the next layer, through any arithmetic with one number."""
    values, y = site.stairs.values[0, :2].astype(np.float64), site.y
    while (node := sole_reader(y)) and (len(node.inputs) == 1 or standard_op(node) in ("Add", "Sub", "Mul", "Div")):
        if len(node.inputs) > 1:
            number = constant(node.inputs[1])
            if number is None or (number != number.flat[0]).any():
                break
            values = getattr(np, {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}[node.op_type])(
                values, number.flat[0]
            )
        y = node.outputs[0]
    return float(values[1] - values[0]), float(values[0])


def _in_parent(parents: frozenset[Site | int], pairs: Sequence[Pair]) -> Cause | None:
    """Right levels with a wrong out_scale or out_bias show only in the next layer."""
    for pair in (pair for pair in pairs if pair.a in parents):
        (gain_a, first_a), (gain_b, first_b) = _decoding(pair.a), _decoding(pair.b)
        if not gain_a or not gain_b:
            continue
        zero_a, zero_b = -first_a / gain_a, -first_b / gain_b - pair.offset
        for usual in (gain_a, 1.0, 2.0):
            if 1e-5 < abs(gain_b / usual - 1) < 0.05 and not any(np.isclose(gain_b, [gain_a, 1, 2], rtol=1e-5, atol=0)):
                return Cause(
                    "scale",
                    f"the levels agree, but their scale is {gain_b:.6g} where {usual:.6g} would fit",
                    pair,
                )
        if abs(zero_a - zero_b) > 1e-3:
            return Cause(
                "bias",
                f"the levels agree, but a bias differs: zero is at level {zero_b + 0:.4g}, not {zero_a + 0:.4g}",
                pair,
            )
    return None


def at_output(mismatch: Mismatch, parents: frozenset[Site | int], pairs: Sequence[Pair]) -> Cause:
    if mismatch.element is None:
        return Cause(
            "shape",
            f"the shape is {show_shape(mismatch.theirs.shape)}, not {show_shape(mismatch.ours.shape)}",
        )
    a, b = (array.astype(np.float64).ravel() for array in (mismatch.ours, mismatch.theirs))
    if not np.isfinite([a[mismatch.element], b[mismatch.element]]).all():
        return Cause("nan", "one graph gives NaN or infinity where the other does not")
    if earlier := _in_parent(parents, pairs):
        return earlier
    finite = np.isfinite(a + b)
    a, gaps = a[finite], b[finite] - a[finite]
    if mismatch.ours.dtype.kind == "f" and len(a) > 2 and a.std():
        slope, shift = np.polyfit(a, gaps, 1)
        if np.abs(gaps - gaps.mean()).max() < 0.02 * np.abs(gaps).max():
            return Cause("bias", f"a bias differs: the output is shifted by {gaps.mean():+.4g}")
        if np.abs(gaps - slope * a - shift).max() < 0.2 * np.abs(gaps).max():
            return Cause("scale", f"a scale differs: the output is about {1 + slope:.5g} times the original's")
    if pairs:
        return Cause("weights", "every paired activation agrees, so the weights or arithmetic after them differ")
    return Cause("unknown", "no activation could be compared, so the fault may lie anywhere")

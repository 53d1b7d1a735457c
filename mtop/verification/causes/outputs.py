"""Why an output differs, where all the layers before it agree."""

from collections.abc import Sequence

import numpy as np

from mtop.analysis.channels import are_few_channels
from mtop.analysis.terms import Operand
from mtop.graph.values import show_shape
from mtop.kernels.base import Array
from mtop.verification.causes import Cause
from mtop.verification.causes.earlier import in_layer_before
from mtop.verification.causes.sums import Element, why_sums_differ
from mtop.verification.outputs import Mismatch
from mtop.verification.proof.fingerprints import Fingerprints
from mtop.verification.proof.matching import Pairing, Side, tolerance


def from_values(mismatch: Mismatch, otherwise: str) -> Cause:
    """What one sample's values show."""
    if mismatch.element is None:
        return Cause(
            "shape", f"the shape is {show_shape(mismatch.theirs.shape)}, not {show_shape(mismatch.ours.shape)}"
        )
    a, b = (array.astype(np.float64).ravel() for array in (mismatch.ours, mismatch.theirs))
    if not np.isfinite([a[mismatch.element], b[mismatch.element]]).all():
        return Cause("nan", "one graph gives NaN or infinity where the other does not")
    finite = np.isfinite(a + b)
    a, gaps = a[finite], b[finite] - a[finite]
    if mismatch.ours.dtype.kind == "f" and len(a) > 2 and a.std():
        slope, shift = np.polyfit(a, gaps, 1)
        if np.abs(gaps - gaps.mean()).max() < 0.02 * np.abs(gaps).max():
            return Cause("bias", f"a bias differs: the output is shifted by {gaps.mean():+.4g}")
        if np.abs(gaps - slope * a - shift).max() < 0.02 * np.abs(gaps).max():
            return Cause("scale", f"a scale differs: the output is about {1 + slope:.5g} times the original's")
    return Cause("unknown", otherwise)


def why_values_differ(
    old: Side,
    ours: Operand,
    new: Side,
    theirs: Operand,
    elements: tuple[Array, Array],
    what: str,
    pairings: Sequence[Pairing],
    ranked: bool = False,
) -> Cause:
    """For two polynomials whose values should agree at these elements. A ranking ignores a common gain and shift."""
    a, b = (side.variables.of(operand) for side, operand in ((old, ours), (new, theirs)))
    prints = Fingerprints(a.reshape(len(a), -1)), Fingerprints(b.reshape(len(b), -1))
    left, right = elements
    angles = prints[0].angles(left, prints[1], right)
    k = int(angles.argmax())
    wrong = angles > tolerance(old, ours.term, new, theirs.term, ours.term.held.whole and theirs.term.held.whole)
    if wrong[k]:
        sums = Element.of(Operand(ours.term), int(left[k])), Element.of(Operand(theirs.term), int(right[k]))
        return why_sums_differ(*sums, pairings, are_few_channels(theirs.term, right[wrong]))
    gain, shift = prints[0].relation(left, prints[1], right)
    ratios, shifts = 1 / gain, prints[1].origins[right] - prints[0].origins[left]
    if ranked:
        ratios, shifts = ratios / np.median(ratios), np.median(shift) - shift
    k = int(np.abs(ratios - 1).argmax())
    rescaled = abs(ratios[k] - 1) > 1e-5
    k = k if rescaled else int(np.abs(shifts).argmax())
    if not ranked and (earlier := in_layer_before(theirs, int(right[k]), shifts[k], 0, 1 / ratios[k], pairings)):
        return earlier
    changed = np.abs(ratios - 1) > 1e-5 if rescaled else np.abs(shifts) > 1e-2 * abs(shifts[k])
    where = what if changed.all() else f"element {left[k]} of {what}"
    if rescaled:
        return Cause("scale", f"a scale differs: {where} is {ratios[k]:.5g} times the original's")
    if shifts[k]:
        return Cause("bias", f"a bias differs: {where} is shifted by {shifts[k]:+.4g}")
    return Cause("unknown", f"in exact arithmetic {what} agrees, but more than rounding sets the graphs apart")

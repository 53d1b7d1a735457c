"""Prove that two outputs are the same polynomial of the same variables, within their tolerance."""

from typing import NamedTuple

import numpy as np

from mtop.analysis.stairs import differ
from mtop.kernels.base import Array
from mtop.runtime.samples import squeezed
from mtop.verification.endings import Ends
from mtop.verification.outputs import Tolerance
from mtop.verification.proof.fingerprints import ROUNDS, Fingerprints
from mtop.verification.proof.matching import Side, tolerance

_BEYOND_DOUBT = 1e-3  # an angle between real fingerprints at which some input is past any default tolerance
_ROUNDED_BIAS = 2.0**-20
_LARGEST_USUAL = 2.0**6  # times the variation of an output


class OutputProof(NamedTuple):
    """By element: `ours = gain * theirs + shift` wherever the sums do not differ."""

    proved: bool
    other_sums: Array
    other_line: Array  # where the gain or the shift is past the tolerance
    gain: Array
    shift: Array

    @property
    def fails(self) -> bool:
        return bool(self.other_sums.any() or self.other_line.any())


def prove_output(old: Side, new: Side, ends: Ends, allowed: Tolerance) -> OutputProof:
    values = ends.ours.scores, ends.theirs.scores
    a, b = (side.variables.of(side.subject.terms.real(value)) for side, value in zip((old, new), values, strict=True))
    if squeezed(a.shape) != squeezed(b.shape):
        return OutputProof(False, np.zeros(0, bool), np.zeros(0, bool), np.zeros(0), np.zeros(0))
    a, b = a.reshape(ROUNDS, -1), ends.aligned(a, b, one_gain=True).reshape(ROUNDS, -1)
    ours, theirs, every = Fingerprints(a), Fingerprints(b), np.arange(a.shape[1])
    held = old.subject.facts[values[0]], new.subject.facts[values[1]]
    whole, varying = held[0].whole and held[1].whole, np.flatnonzero(ours.varies & theirs.varies)

    terms = old.subject.terms[values[0]], new.subject.terms[values[1]]
    slack = tolerance(old, terms[0], new, terms[1], whole and ends.op is None)
    same_sums = ours.varies == theirs.varies
    same_sums[varying] = ours.agree(varying, theirs, varying, slack)
    other_sums = ~same_sums
    if not whole:
        other_sums &= ours.angles(every, theirs, every) > max(_BEYOND_DOUBT, 8 * slack)

    gain, shift = ours.relation(every, theirs, every)
    with np.errstate(invalid="ignore"):
        at_zero = np.where(differ(a[0], b[0]), np.nan_to_num(np.abs(a[0] - b[0]), nan=np.inf), 0)
        if allowed.overridden:
            noise = max(float(x.error.max()) for x in held)
            size = np.broadcast_to(held[0].sizes, terms[0].shape).ravel()
            worst = (
                at_zero
                + 2 * noise
                + np.where(gain == 1, 0, np.maximum(np.abs(gain - 1) - (allowed.rtol or 0), 0) * size)
            )
            within = bool((np.nan_to_num(worst) <= (allowed.atol or 0)).all())
            nowhere = np.zeros(len(gain), bool)
            return OutputProof(within and bool(same_sums.all()), nowhere, nowhere, gain, shift)
        of_value, of_size = allowed.shares(coarse=max(old.subject.roundoff, new.subject.roundoff) > 2.0**-24)
        # Samples in which a mask was on give a size that says nothing about these variables.
        widest = _LARGEST_USUAL * ours.spreads.max(initial=0, where=ours.varies) or np.inf
        usual = np.minimum(allowed.usual, widest) if allowed.usual.shape == gain.shape else 0
        size = np.maximum(usual, np.nan_to_num(np.abs(a[0]), posinf=0))
        most_shift = of_size * np.maximum(size, 1e-3 * ours.spreads * (size == 0))
        if ends.theirs.ranks and held[0].exact:  # exact scores tie, and then the least bias picks the label
            most_shift = _ROUNDED_BIAS * (np.nan_to_num(np.abs(a[0]), posinf=0).max() + 1e-3 * ours.spreads)
        other_line = same_sums & ((np.abs(gain - 1) > of_value) | (at_zero > most_shift))
    return OutputProof(bool(same_sums.all() and not other_line.any()), other_sums, other_line, gain, shift)

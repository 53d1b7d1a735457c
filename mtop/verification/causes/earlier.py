"""Right levels with a wrong scale or bias show only in the next layer."""

from collections.abc import Sequence

import numpy as np

from mtop.analysis.terms import Layer, Operand
from mtop.graph.values import sole_reader
from mtop.ops.kinds import Elementwise, kind_of
from mtop.verification.causes import Cause
from mtop.verification.causes.sums import Element
from mtop.verification.proof.matching import Pairing, Status


def _decoding(layer: Layer) -> tuple[float, float] | None:
    """The scale and bias with which its numbers enter the next layer, if all share them."""
    scale, bias, y = layer.held.scale, layer.held.bias, layer.value
    while (node := sole_reader(y)) and isinstance(kind := kind_of(node), Elementwise) and kind.line is not None:
        scale, bias, y = kind.line[0] * scale, kind.line[0] * bias + kind.line[1], node.outputs[0]
    uniform = np.ptp(scale) == np.ptp(bias) == 0 and scale.flat[0]
    return (float(scale.flat[0]), float(bias.flat[0])) if uniform else None


def in_layer_before(
    operand: Operand, element: int, shift: float, slack: float, ratio: float, pairings: Sequence[Pairing]
) -> Cause | None:
    """The second graph's sum is `shift` too large, give or take `slack`, or else `ratio` times too small.

    A layer before it is blamed if its own scale or bias is off by just what would cause that.
    """
    weights = Element.of(operand, element).on_cuts()
    for found in pairings:
        if (
            found.b not in weights
            or found.status != Status.PROVED
            or not isinstance(found.a, Layer)
            or not isinstance(found.b, Layer)
        ):
            continue
        ours, theirs, (factor, offset) = _decoding(found.a), _decoding(found.b), found.line()
        if ours is None or theirs is None or factor.ndim or offset.ndim or not found.a.held.whole:
            continue
        agree = f"the levels of {found.b.name} agree"
        zero_a, zero_b = float(factor * -ours[1] / ours[0] + offset), -theirs[1] / theirs[0]
        caused = (zero_a - zero_b) * weights[found.b].sum()
        if abs(caused) > slack and abs(caused - shift) <= slack + 1e-3 * abs(caused):
            text = f"{agree}, but a bias differs: zero is at level {zero_b + 0:.4g}, not {zero_a + 0:.4g}"
            return Cause("bias", text, found)
        for usual in (ours[0], 1.0, 2.0):
            excess = theirs[0] / usual - 1
            if 1e-5 < abs(excess) < 0.05 and abs(1 / ratio - 1 - excess) < 0.5 * abs(excess):
                return Cause(
                    "scale",
                    f"{agree}, but their scale is {theirs[0]:.6g} where {usual:.6g} would fit",
                    found,
                )
    return None

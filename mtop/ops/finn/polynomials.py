"""PWPolyF: GELU, SiLU, sigmoid or tanh as one polynomial for each segment of the input.

One segment spans (-1/4, 1/4). On either side, each octave up to 8 is cut into 2^K equal ones, and beyond 8 the
function is taken as its asymptote. The file holds no coefficients: FINN fits them by least squares, as is done here.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.polynomial.polynomial import polyfit

from mtop.graph.edit import Editor
from mtop.graph.values import operand
from mtop.kernels.base import Array
from mtop.ops.definition import Attributes, Op
from mtop.ops.finn.activations import add_levels
from mtop.ops.finn.layer import bounded, choice, layer

_OCTAVES = (0.25, 0.5, 1, 2, 4)
_POINTS = 1000  # evenly spaced over a segment, for its fit


class _Function(NamedTuple):
    """The asymptotes are a constant and a slope."""

    exact: Callable[[Array], Array]
    below: tuple[float, float]
    above: tuple[float, float]


_FUNCTIONS = {
    "gelu": _Function(lambda x: x * 0.5 * (1 + np.array([math.erf(v) for v in x / math.sqrt(2)])), (0, 0), (0, 1)),
    "silu": _Function(lambda x: x / (1 + np.exp(-x)), (0, 0), (0, 1)),
    "sigmoid": _Function(lambda x: 1 / (1 + np.exp(-x)), (0, 0), (1, 0)),
    "tanh": _Function(np.tanh, (-1, 0), (1, 0)),
}


@functools.lru_cache(maxsize=16)
def _segments(name: str, parts: int, degree: int) -> tuple[Array, Array]:
    """The least input of each segment after the first, and all segments' coefficients from the constant up."""
    function = _FUNCTIONS[name]
    positive = np.array([*(octave * (1 + k / parts) for octave in _OCTAVES for k in range(parts)), 2 * _OCTAVES[-1]])
    grids = [np.linspace(low, high, _POINTS) for low, high in itertools.pairwise([*-positive[::-1], *positive])]
    below, above = (np.pad(line, (0, degree - 1)) for line in (function.below, function.above))
    coefficients = [below, *(polyfit(grid, function.exact(grid), degree) for grid in grids), above]
    # An edge belongs to the segment that is further from zero.
    negative = np.nextafter(-positive[::-1].astype(np.float32), np.float32(0))
    return np.concatenate([negative, positive]).astype(np.float32), np.array(coefficients, np.float32)


def _piecewise(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    starts, coefficients = _segments(
        choice(a, "func", _FUNCTIONS), 1 << bounded(a, "K", 0, 8), bounded(a, "degree", 1, 8)
    )
    x = editor.cast(operand(node, 0), np.float32)
    segment = editor.cast(add_levels(editor, x, editor.constant(starts[None]), 0), np.int64)
    y, *lower = (editor.gather(editor.constant(column), segment, axis=0) for column in coefficients.T[::-1])
    for coefficient in lower:
        y = editor.add(editor.mul(y, x), coefficient)
    return y


_ATTRIBUTES: Attributes = {"func": str, "K": 3, "degree": 2}
LAYERS = (
    layer("PWPolyF", _piecewise, **_ATTRIBUTES),
    Op(("PWPolyFunction",), _piecewise, attributes=_ATTRIBUTES),  # the same, before conversion to hardware
)

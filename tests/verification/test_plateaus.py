"""An activation's plateau is one float, so no rounding is in doubt there, even on a quantizer's boundary."""

import numpy as np
import pytest

import mtop
from tests.helpers import graph, run

EVERY_LEVEL = np.arange(16, dtype=np.float32).reshape(-1, 1, 1)
SIGN, ROUND = "y = q.BipolarQuant(a, one)", "y = q.Quant<signed=1, narrow=0>(a, step, zero, eight)"
FLOOR = ROUND.replace("narrow=0", 'narrow=0, rounding_mode="FLOOR"')
SWISHES = ["a = HardSwish(s)", "h = HardSigmoid<alpha=0.16666667, beta=0.5>(s) a = Mul(s, h)"]

# Each has the activation, the quantizer, its step, and a bias with which the level 12 just misses the plateau.
# `further` moves that level onto the plateau, and changes no other.
PLATEAUS = [
    *((swish, quantizer, 1, -6.5, -0.2) for swish in SWISHES for quantizer in (SIGN, FLOOR)),
    ("a = Clip(s, zero, six)", FLOOR, 6, 2.3, 0.2),
    ("a = Min(s, six)", ROUND, 4, 2.3, 0.2),
    ("a = HardSigmoid(s)", FLOOR, 1, -1.2, 0.2),
    ("g = Greater(s, six) a = Where(g, six, s)", FLOOR, 6, 2.3, 0.2),
    ("r = Relu(s) n = Neg(r) a = Add(n, six)", FLOOR, 6, -3.5, -0.2),
]


def network(activation, quantizer, step, bias, gain=0.3):
    text = f"""(float[1, 1] x) => (float[1, 1] y) {{
        level = q.Quant<signed=0, narrow=0>(x, one, zero, bits) m = Mul(level, gain) s = Add(m, bias)
        {activation} {quantizer}
    }}"""
    return graph(text, opset=14, one=1, zero=0, bits=4, eight=8, six=6, gain=gain, step=step, bias=bias)


@pytest.mark.parametrize(("activation", "quantizer", "step", "bias", "further"), PLATEAUS)
def test_a_plateau_that_moved_is_not_proved(activation, quantizer, step, bias, further):
    original, moved = (network(activation, quantizer, step, bias + more) for more in (0, further))
    ours, theirs = (run(model, x=EVERY_LEVEL)[0] for model in (original, moved))
    assert np.flatnonzero(ours != theirs).tolist() == [12]
    report = mtop.verify(original, moved, inputs=np.zeros((1, 1), np.float32))
    assert report.verdict == "different"
    assert not report.proved


# In exact arithmetic, 6 over each of these floats is just short of a boundary. In float32 it is on it.
@pytest.mark.parametrize(("quantizer", "step"), [(FLOOR, 0.4), (ROUND, 0.8), (FLOOR, 0.3)])
def test_streamlining_gives_a_plateau_the_level_that_it_has_in_float32(quantizer, step):
    original = network("a = Clip(s, zero, six)", quantizer, step, 0.013, gain=0.57)
    streamlined = mtop.streamline(original)
    np.testing.assert_allclose(run(streamlined, x=EVERY_LEVEL)[0], run(original, x=EVERY_LEVEL)[0], 1e-6)
    report = mtop.verify(original, streamlined)
    assert report.proved
    assert report.verdict in ("identical", "close")

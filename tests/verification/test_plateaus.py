"""An activation's plateau at 0 is exact, even where it lies on a quantizer's boundary."""

import numpy as np
import pytest

import mtop
from tests.helpers import graph

QUANTIZERS = ["q.BipolarQuant(a, one)", 'q.Quant<signed=1, narrow=0, rounding_mode="FLOOR">(a, one, zero, bits)']
ACTIVATIONS = ["a = HardSwish(s)", "h = HardSigmoid<alpha=0.16666667, beta=0.5>(s)\n a = Mul(s, h)"]


def network(activation, quantizer, bias):
    text = f"""(float[1, 1] x) => (float[1, 1] y) {{
        n = q.Quant<signed=0, narrow=0, rounding_mode="ROUND">(x, one, zero, bits)
        m = Mul(n, gain)
        s = Add(m, bias)
        {activation}
        y = {quantizer}
    }}"""
    return graph(text, opset=14, one=1, zero=0, bits=4, gain=0.3, bias=bias)


@pytest.mark.parametrize("quantizer", QUANTIZERS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_plateau_that_moved_is_not_proved(activation, quantizer):
    # The level 12 gives -2.9 in one, which is below the boundary, and -3.2 in the other, which is on it.
    original, moved = (network(activation, quantizer, bias) for bias in (-6.5, -6.8))
    report = mtop.verify(original, moved, inputs=np.zeros((1, 1), np.float32))
    assert report.verdict == "different"
    assert not report.proved

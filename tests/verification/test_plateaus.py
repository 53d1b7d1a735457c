"""An activation's plateau at 0 is exact, even where it lies on a quantizer's boundary."""

import numpy as np
import onnx
import pytest

import mtop

QUANTIZERS = [
    "qonnx.custom_op.general.BipolarQuant(a, one)",
    'qonnx.custom_op.general.Quant<signed=1, narrow=0, rounding_mode="FLOOR">(a, one, zero, bits)',
]
ACTIVATIONS = ["a = HardSwish(s)", "h = HardSigmoid<alpha=0.16666667, beta=0.5>(s)\n a = Mul(s, h)"]


def network(activation, quantizer, bias):
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 14, "qonnx.custom_op.general": 1]>
        g (float[1, 1] x) => (float[1, 1] y)
        <float one = {{1}}, float zero = {{0}}, float bits = {{4}}, float gain = {{0.3}}, float bias = {{{bias}}}> {{
            q = qonnx.custom_op.general.Quant<signed=0, narrow=0, rounding_mode="ROUND">(x, one, zero, bits)
            m = Mul(q, gain)
            s = Add(m, bias)
            {activation}
            y = {quantizer}
        }}""")


@pytest.mark.parametrize("quantizer", QUANTIZERS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_plateau_that_moved_is_not_proved(activation, quantizer):
    # The level 12 gives -2.9 in one, which is below the boundary, and -3.2 in the other, which is on it.
    original, moved = (network(activation, quantizer, bias) for bias in (-6.5, -6.8))
    report = mtop.verify(original, moved, inputs=np.zeros((1, 1), np.float32))
    assert report.verdict == "different"
    assert not report.proved

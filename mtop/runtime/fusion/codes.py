"""Tensors of few levels as uint8 codes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis.facts import Facts
from mtop.analysis.units import grains
from mtop.graph.edit import Editor, Operand
from mtop.graph.values import operand, rank
from mtop.kernels.threshold.quantize import Formula
from mtop.ops import quantizers
from mtop.ops.multithreshold import ThresholdNode, add_threshold

MOST_CODES = 256


class Encoding(NamedTuple):
    """A value is `step * code + least`, for a code from 0 to `top`. The step is a power of two."""

    step: float
    least: float
    top: int

    def code(self, value: float) -> int:
        return int((value - self.least) / self.step)


def encoding_of(facts: Facts, value: ir.Value, padding: float | None = None) -> Encoding | None:
    """The codes for a float32 tensor and its padding, if a byte holds them."""
    if value.dtype != ir.DataType.FLOAT or (rank(value) or 0) < 2 or not (x := facts[value]).exact or not x.bounded:
        return None
    spacing = float(min(grains(x.scale).min(), grains(x.bias - x.span[0]).min()))

    def holding(other: float) -> Encoding | None:
        least, most = min(x.span[0], float(other)), max(x.span[1], float(other))
        step = min(spacing, float(grains(np.asarray(other - x.span[0]))))
        # The bounds keep all arithmetic on codes within what float32 computes exactly.
        fits = 2.0**-40 < step < 2.0**40 and most - least < MOST_CODES * step and max(-least, most) < 2**20 * step
        return Encoding(step, least, max(1, int((most - least) / step))) if fits else None

    needed, with_zero = holding(x.span[0] if padding is None else padding), holding(0.0)
    # Where it costs no bit, hold zero too, so that readers which pad share their codes with those that do not.
    if padding is None and needed and with_zero and with_zero.top.bit_length() == needed.top.bit_length():
        return with_zero
    return needed


class Codes(NamedTuple):
    """A tensor's codes are `transpose(stored, perm)`."""

    stored: ir.Value
    perm: Sequence[int]

    def axes(self, order: Sequence[int]) -> list[int]:
        """What to transpose `stored` by, to transpose the tensor by `order`."""
        return [self.perm[axis] for axis in order]


def encode(editor: Editor, value: ir.Value, encoding: Encoding) -> Codes:
    """The codes of a tensor that is computed in floats. NaN has no code, and fails the run."""
    step, least, _ = encoding
    threshold, quantizer = ThresholdNode.of(value.producer()), quantizers.QuantizerNode.of(value.producer())
    perm, codes = list(range(rank(value) or 0)), {"least": least, "step": step}
    if threshold and (axis := threshold.axis()):
        scale, bias = threshold.scale / step, (threshold.bias - least) / step
        if scale == round(scale) and bias == round(bias):
            x, table = operand(threshold.node, 0), operand(threshold.node, 1)
            stated = {"axis": axis.number, "out_scale": scale, "out_bias": bias}
            return Codes(add_threshold(editor, x, table, np.dtype(np.uint8), **stated), perm)
    inputs: Sequence[Operand] = [value, np.array([step, -least / step, 8], np.float32)]
    inputs = quantizer.node.inputs if quantizer else inputs
    formula = quantizer.formula if quantizer else Formula("int", signed=False)
    return Codes(quantizers.NATIVE.add(editor, inputs, np.uint8, value.shape, **formula._asdict(), **codes), perm)

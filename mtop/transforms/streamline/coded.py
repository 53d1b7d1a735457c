"""How a term's numbers stand in a tensor of the result, and the integer arithmetic that changes that."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis.terms import Operand
from mtop.analysis.units import grains
from mtop.graph.edit import Editor
from mtop.graph.values import dtype_of, rank
from mtop.kernels.base import Array
from mtop.ops.kinds.broadcast import compressed, varying_axes, with_rank


class Coded(NamedTuple):
    """The numbers are `gain * tensor + offset`. Both arrays broadcast, and hold whole numbers or halves."""

    tensor: ir.Value
    gain: Array = np.ones(())
    offset: Array = np.zeros(())

    def through(self, operand: Operand) -> "Coded":
        gain, offset = self.gain * operand.factor, self.offset * operand.factor + operand.offset
        return Coded(self.tensor, compressed(gain), compressed(offset))

    @property
    def axes(self) -> set[int]:
        """Those along which the coding differs."""
        size = rank(self.tensor) or 0
        return varying_axes(self.gain, size) | varying_axes(self.offset, size)


def divisor(*arrays: Array) -> Array:
    """At each place, the greatest number of which all are whole multiples, or 1 where all are 0."""
    grain = min(1.0, *(float(grains(array).min()) for array in arrays))
    common = np.gcd.reduce((np.stack(np.broadcast_arrays(*arrays)) / grain).astype(np.int64))
    return compressed(np.where(common == 0, 1.0, common * grain))


def common_divisor(*arrays: Array) -> Array:
    """One `divisor` for all their elements."""
    return divisor(*np.unique(np.concatenate([array.ravel() for array in arrays])))


def add_line(editor: Editor, x: ir.Value, gain: Array | float, offset: Array | float = 0) -> ir.Value:
    """`x * gain + offset`, with no node that would do nothing."""
    for build, numbers, neutral in ((editor.mul, gain, 1), (editor.add, offset, 0)):
        data = compressed(np.asarray(numbers, dtype_of(x)))
        if (data != neutral).any():
            x = build(x, with_rank(data, rank(x) or 0) if data.ndim else data)
    return x


def evened(editor: Editor, x: Coded) -> Coded:
    """The same numbers with one positive gain and no offset."""
    unit = common_divisor(x.gain, x.offset)
    return Coded(add_line(editor, x.tensor, x.gain / unit, x.offset / unit), unit)

"""A quantized activation as a step function, found through the op's real arithmetic."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from mtop.analysis.bisection import first_true
from mtop.graph.values import dtype_of, operand, rank
from mtop.kernels.base import Array
from mtop.kernels.threshold.quantize import quantize
from mtop.ops.multithreshold import ThresholdNode
from mtop.ops.quantizers import QuantizerNode
from mtop.transforms.context import Declined, axis_of

MOST_BITS = 16
MOST_THRESHOLDS = 1 << 24  # over all channels of one node


@dataclass(frozen=True)
class Lattice:
    """The value of level n in each channel: `((stride * n + first) - zero) * scale`."""

    levels: int
    stride: int
    first: Array
    zero: Array
    scale: Array

    @classmethod
    def of(cls, quantizer: QuantizerNode) -> "Lattice":
        columns, signs = quantizer.columns, quantizer.is_sign()
        scale = columns[0]
        if quantizer.formula.form == "bipolar":
            return cls(2, 2, np.full_like(scale, -1), np.zeros_like(scale), scale)
        bits = columns[2].max()
        if bits != columns[2].min():
            raise Declined("its bit width differs between channels")
        _check_size(int(bits), len(scale))
        low, high = (
            np.where(signs, end, limit) for end, limit in zip((-1, 1), quantizer.integer_limits(), strict=True)
        )
        stride, falling = 1 + int(signs[0]), scale < 0
        # With a negative scale the whole numbers fall as x rises; negating both factors is exact.
        first, zero = (
            np.where(falling, -high, low).astype(scale.dtype),
            np.where(falling, -columns[1], columns[1]),
        )
        return cls(int(high[0] - low[0]) // stride + 1, stride, first, zero, np.abs(scale))

    def unscaled(self) -> Array:
        steps = self.stride * np.arange(self.levels, dtype=self.scale.dtype)
        return np.asarray((steps + self.first[:, None]) - self.zero[:, None])


@dataclass(frozen=True)
class Staircase:
    """Level n, the number of `thresholds[c]` that x reaches, gives `values[c, n]`. c is the index on `axis`."""

    thresholds: Array
    values: Array
    axis: int

    @classmethod
    def of(cls, node: ir.Node) -> "Staircase | None":
        """None for other ops. Raises `Declined` for an activation that has no such form."""
        if threshold := ThresholdNode.of(node):
            levels = threshold.levels()
            if threshold.table is None or levels is None:
                raise Declined("its thresholds arrive at run time")
            return cls(np.sort(threshold.table, axis=1), levels[None], axis_of(threshold))
        quantizer = QuantizerNode.of(node)
        return None if quantizer is None else cls.of_quantizer(quantizer)

    @classmethod
    def of_quantizer(cls, quantizer: QuantizerNode) -> "Staircase":
        x, columns, formula = operand(quantizer.node, 0), quantizer.columns, quantizer.formula
        lengths, size = quantizer.table.shape[1:], rank(x)
        if size is None:
            raise Declined("the rank of its input is unknown")
        if dtype_of(x) != columns.dtype:
            raise Declined(f"it computes in {columns.dtype}, but its input is {dtype_of(x)}")
        if max(lengths, default=1) != columns.shape[1]:
            raise Declined("its operands vary along more than one axis")
        if not np.isfinite(columns[:4]).all() or not columns[0].all():
            raise Declined("an operand is not finite, or a scale is zero")
        with np.errstate(over="ignore"):
            values = _values(quantizer)
        rising = np.sign(values[:, -1:, None] - values[:, :1, None])  # a negative BipolarQuant falls
        targets = rising * values[:, 1:, None]

        def reaches(points: Array) -> Array:
            found = quantize(formula, points.reshape(len(points), -1), columns).reshape(points.shape)
            return np.asarray(rising * found >= targets)

        axis = size - len(lengths) if lengths else int(size > 1)
        return cls(first_true(reaches, targets.shape[:2], columns.dtype), values, axis)


def _check_size(bits: int, channels: int) -> None:
    if bits > MOST_BITS or channels << bits > MOST_THRESHOLDS:
        limits = f"{MOST_BITS} bits and {MOST_THRESHOLDS:,} thresholds"
        raise Declined(f"{bits} bits in {channels} channels is past the limit of {limits}")


def _values(quantizer: QuantizerNode) -> Array:
    columns, formula = quantizer.columns, quantizer.formula
    if formula.form in ("int", "bipolar"):
        lattice = Lattice.of(quantizer)
        return np.asarray(lattice.unscaled() * lattice.scale[:, None])
    if formula.form != "float" or formula.overflow != "saturate" or (columns[1:] != columns[1:, :1]).any():
        raise Declined("its levels are not a fixed set")
    exponent, mantissa, bias = (int(n) for n in columns[1:4, 0])
    _check_size(1 + exponent + mantissa, columns.shape[1])
    power, fraction = np.divmod(np.arange(1 << (exponent + mantissa)), 1 << mantissa)
    sizes = np.ldexp((power > 0) + fraction / (1 << mantissa), np.maximum(power, 1) - bias)
    sizes = np.minimum(sizes, columns[4, 0]).astype(columns.dtype)
    return np.asarray(np.unique(np.concatenate([-sizes, sizes])) * np.abs(columns[0])[:, None])

"""What a tensor provably holds: a scale times a whole number, plus a bias."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtop.analysis.units import BLOCK_ELEMENTS, grains, row_grains, unit_of_arrays
from mtop.kernels.base import Array, DType
from mtop.kernels.process import cached
from mtop.ops.kinds.broadcast import compressed

_ZERO, _ONE = np.zeros(()), np.ones(())
_MARGIN = 1 + 2.0**-16  # for an error that is itself a rounded difference
_LARGEST_EXACT_INTEGER = 2.0**53  # past it, the analysis itself would round


def roundoff(dtype: DType) -> float:
    """The largest relative error of one operation."""
    return float(np.finfo(dtype).eps) / 2 if dtype.kind == "f" else 0.0


def times(factor: Array, numbers: Array) -> Array:
    """A product in which zero beats infinity."""
    with np.errstate(invalid="ignore"):
        return np.where(factor == 0, 0.0, factor * numbers)


def finite_size(*arrays: Array) -> Array:
    return functools.reduce(np.maximum, (np.where(np.isinf(array), 0.0, np.abs(array)) for array in arrays))


@dataclass(frozen=True, eq=False)
class Scaled:
    """Each element is `scale * n + bias` for some n from `low` to `high`, give or take `error` for float rounding.

    The arrays broadcast to the tensor, so they usually hold one number or one for each channel. n is an integer if
    `whole`. If `nan`, an element may instead be NaN, or whatever a pool makes of NaN.
    """

    scale: Array = dataclasses.field(default_factory=lambda: _ONE)
    bias: Array = dataclasses.field(default_factory=lambda: _ZERO)
    low: Array = dataclasses.field(default_factory=lambda: np.asarray(-math.inf))
    high: Array = dataclasses.field(default_factory=lambda: np.asarray(math.inf))
    error: Array = dataclasses.field(default_factory=lambda: _ZERO)
    whole: bool = False
    nan: bool = True

    def same_as(self, other: "Scaled") -> bool:
        flags_agree = (self.whole, self.nan) == (other.whole, other.nan)
        return flags_agree and all(map(np.array_equal, self.arrays, other.arrays))

    @classmethod
    def of(cls, *arrays: Any, whole: bool, nan: bool) -> "Scaled":
        """From scale, bias, low, high and error."""
        scale, bias, low, high, error = (compressed(np.asarray(array, np.float64)) for array in arrays)
        return cls(scale, bias, low, high, error, whole, nan)

    @classmethod
    def real(cls, low: Any, high: Any, nan: bool, error: Any = 0) -> "Scaled":
        return cls.of(1, 0, low, high, error, whole=False, nan=nan)

    @classmethod
    def integers(cls, low: int, high: int, step: int = 1) -> "Scaled":
        bias = low if step > 1 else 0
        return cls.of(step, bias, (low - bias) // step, (high - bias) // step, 0, whole=True, nan=False)

    @classmethod
    def of_dtype(cls, dtype: DType) -> "Scaled":
        if dtype.kind == "f":
            return cls()
        return cls.integers(0, 1) if dtype.kind == "b" else cls.integers(np.iinfo(dtype).min, np.iinfo(dtype).max)

    @classmethod
    def of_data(cls, data: Array) -> "Scaled":
        if not data.size:
            return cls.integers(0, 0)
        low, high = float(data.min()), float(data.max())
        if not math.isfinite(low - high):
            return cls(nan=math.isnan(low))
        flat, grain = data.ravel(), 1.0
        if data.dtype.kind == "f" and (low or high):
            blocks = (flat[None, begin : begin + BLOCK_ELEMENTS] for begin in range(0, flat.size, BLOCK_ELEMENTS))
            grain = min(float(row_grains(block)[0]) for block in blocks)
        if not grain:
            return cls.real(low, high, nan=False)
        return cls.of(grain, 0, low / grain, high / grain, 0, whole=True, nan=False)

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.scale, self.bias, self.low, self.high, self.error

    @cached
    def ideal(self) -> tuple[Array, Array]:
        """Each element's least and greatest value in exact arithmetic."""
        ends = [times(self.scale, end) + self.bias for end in (self.low, self.high)]
        return np.minimum(*ends), np.maximum(*ends)

    @property
    def bounds(self) -> tuple[Array, Array]:
        """Each element's least and greatest value as the graph computes it."""
        return self.ideal[0] - self.error, self.ideal[1] + self.error

    @property
    def sizes(self) -> Array:
        return np.asarray(np.maximum(-self.bounds[0], self.bounds[1]))

    @cached
    def span(self) -> tuple[float, float]:
        """The least and greatest value in the whole tensor."""
        return float(self.bounds[0].min()), float(self.bounds[1].max())

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.span[1] - self.span[0])

    @property
    def finite(self) -> bool:
        return self.bounded and not self.nan

    @property
    def exact(self) -> bool:
        """Whether nothing was rounded on the way from the integers, in any order of summation."""
        return self.whole and not self.error.any()

    @cached
    def grains(self) -> Array:
        """For each element: a power of two that divides it, or 0 if it is not exact."""
        return np.asarray(np.minimum(grains(self.scale), grains(self.bias)) if self.exact else _ZERO)

    @property
    def grain(self) -> float:
        return float(self.grains.min())

    def with_error(self, error: Any) -> "Scaled":
        return dataclasses.replace(self, error=compressed(np.asarray(error, np.float64)))

    def as_real(self) -> "Scaled":
        """The same values, with n as the value itself."""
        return Scaled.real(*self.ideal, self.nan, self.error)

    def rebased(self, zero: float = 0.0) -> "Scaled":
        """The same values with the bias `zero`: on a finer lattice if need be, or else as real numbers."""
        offset = self.bias - zero
        if not offset.any():
            return self
        unit = unit_of_arrays(self.scale, offset) if self.whole else None
        if unit is None:
            return Scaled.of(1, zero, *(end - zero for end in self.ideal), self.error, whole=False, nan=self.nan)
        return self.on_lattice(unit, np.asarray(zero))

    def on_lattice(self, unit: Array, bias: Array) -> "Scaled":
        """The same values as `unit * n + bias`, where the scale and the change of bias are multiples of `unit`."""
        factor, offset = np.rint(self.scale / unit), np.rint((self.bias - bias) / unit)
        ends = [times(factor, end) + offset for end in (self.low, self.high)]
        misfit = times(np.abs(self.scale - factor * unit), np.maximum(np.abs(self.low), np.abs(self.high)))
        error = self.error + _MARGIN * (misfit + np.abs(self.bias - bias - offset * unit))
        return Scaled.of(unit, bias, np.minimum(*ends), np.maximum(*ends), error, whole=True, nan=self.nan)

    def stored_as(self, dtype: DType, grain: Any, partial: Any, roundings: float = 2) -> "Scaled":
        """These ideal results once a type holds them.

        `grain` divides every partial result, or is 0, and `partial` bounds them. They take so many `roundings`.
        """
        if dtype.kind != "f":
            limits = Scaled.of_dtype(dtype).span
            fit = limits[0] <= self.span[0] and self.span[1] <= limits[1] and self.exact
            return self if fit and np.max(partial) < _LARGEST_EXACT_INTEGER else WRAPPED
        info = np.finfo(dtype)
        size = np.maximum(partial, finite_size(*self.ideal))
        if not (size < float(info.max) / 2).all():
            return dataclasses.replace(self.with_error(math.inf), nan=True)
        fits = (grain >= float(info.tiny)) & (size <= grain * 2.0 ** min(info.nmant + 1, 52))
        if self.exact and self.bounded and fits.all():
            return self
        if self.whole and not self.bounded:  # the rounding grows with n
            size = np.maximum(size, np.maximum(-self.ideal[0], self.ideal[1]))
        return self.with_error(self.error + roundings * roundoff(dtype) * (size + self.error) + float(info.tiny))


WRAPPED = Scaled()  # the result of integer arithmetic that may overflow

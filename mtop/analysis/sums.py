"""The scaled integers that sums and products of scaled integers are."""

import functools
from typing import NamedTuple

import numpy as np

from mtop.analysis.scaled import Scaled, finite_size, roundoff, times
from mtop.analysis.units import ROUNDING, grains, is_power_of_two, row_grains, unit_of_arrays
from mtop.analysis.weights import Block, blocks, unit_of
from mtop.graph.values import rank
from mtop.kernels.base import Array, DType
from mtop.ops.kinds import Pool, Product
from mtop.ops.kinds.broadcast import varying_axes, with_rank


def _roundings(terms: int, dtype: DType) -> float:
    """A bound for a sum of so many terms. onnxruntime adds float16 in float32."""
    return 4 + (terms + 8) * min(1.0, 2.0**-24 / (roundoff(dtype) or 1))


def of_two(a: Scaled, b: Scaled, subtracts: bool, dtype: DType) -> Scaled:
    if subtracts:
        b = Scaled(-b.scale, -b.bias, b.low, b.high, b.error, b.whole, b.nan)
    nan = a.nan or b.nan or not (a.bounded or b.bounded)
    unit = unit_of_arrays(a.scale, b.scale) if a.whole and b.whole else None
    grain, partial = np.minimum(a.grains, b.grains), finite_size(*a.ideal) + finite_size(*b.ideal)
    a, b = (x.as_real() if unit is None else x.on_lattice(unit, x.bias) for x in (a, b))
    total = Scaled.of(
        a.scale, a.bias + b.bias, a.low + b.low, a.high + b.high, a.error + b.error, whole=a.whole, nan=nan
    )
    return total.stored_as(dtype, grain, partial)


def factors(a: Scaled, b: Scaled) -> tuple[Scaled, Scaled]:
    """Two tensors with no bias, so that their product is that of their scales times that of their numbers."""
    plain = a.rebased(), b.rebased()
    return plain if plain[0].whole and plain[1].whole else (a.as_real(), b.as_real())


def matrix_factors(a: Scaled, b: Scaled) -> tuple[Scaled, Scaled]:
    """As `factors`, and the same all along the axes that a matrix product sums over."""

    def over(x: Scaled, axis: int) -> Scaled:
        size = max(2, *(array.ndim for array in x.arrays))
        if size + axis in varying_axes(x.scale, size) | varying_axes(x.bias, size):
            x = x.as_real()
        low, high, error = (with_rank(array, size) for array in (x.low, x.high, x.error))
        ends = low.min(axis, keepdims=True), high.max(axis, keepdims=True), error.max(axis, keepdims=True)
        return Scaled.of(x.scale, x.bias, *ends, whole=x.whole, nan=x.nan)

    return factors(over(a, -1), over(b, -2))


def of_products(a: Scaled, b: Scaled, terms: int, dtype: DType, square: bool = False) -> Scaled:
    """A sum of so many products of two tensors."""
    nan, grain = not (a.finite and b.finite), a.grains * b.grains
    a, b = factors(a, b)
    corners = [np.where(q == 0, 0, times(p, q)) for p in (a.low, a.high) for q in (b.low, b.high)]
    low, high = terms * functools.reduce(np.minimum, corners), terms * functools.reduce(np.maximum, corners)
    size_a, size_b = finite_size(*a.bounds), finite_size(*b.bounds)
    error_of_term = times(a.error, size_b) + times(b.error, size_a)
    error = np.where(np.isinf(a.error + b.error), np.inf, terms * error_of_term)
    y = Scaled.of(a.scale * b.scale, 0, np.maximum(low, 0) if square else low, high, error, whole=a.whole, nan=nan)
    return y.stored_as(dtype, grain, terms * size_a * size_b, _roundings(terms, dtype))


def weighed(x: Scaled, product: Product) -> Scaled:
    """A product's input with a scale and bias for each channel at most, in which padding is the number 0."""
    if product.windows is not None and product.windows.padded:
        x = x.rebased()
    size = max(-product.axis, x.scale.ndim, x.bias.ndim)
    by_channel = varying_axes(x.scale, size) | varying_axes(x.bias, size) <= {size + product.axis}
    return x if x.whole and by_channel else x.as_real()


def by_group(array: Array, product: Product, extreme: np.ufunc = np.maximum) -> Array:
    """As (groups, inputs of a group), with the extreme over all other axes."""
    spelled = with_rank(array, max(array.ndim, -product.axis))
    channels = extreme.reduce(np.moveaxis(spelled, product.axis, -1).reshape(-1, spelled.shape[product.axis]))
    inputs = product.weights.shape[1]
    return np.broadcast_to(channels, product.groups * inputs).reshape(product.groups, inputs)


def _weigh(weights: Array, numbers: Array) -> Array:
    """Each row's sum of products, in which a zero weight beats infinity."""
    return np.asarray((weights * numbers if np.isfinite(numbers).all() else times(weights, numbers)).sum(axis=1))


class _Inputs(NamedTuple):
    """Each as (groups, inputs of a group)."""

    scale: Array
    bias: Array
    low: Array
    high: Array
    error: Array
    size: Array


class _Outputs(NamedTuple):
    """Each with a number for each output channel."""

    unit: Array
    bias: Array
    low: Array
    high: Array
    error: Array
    partial: Array
    grain: Array


def _block_sums(block: Block, x: _Inputs, unit: Array | None, grain: float) -> _Outputs:
    """With a unit, the range is that of the integer sum. `grain` is the input's."""
    scale, bias, low, high, error, size = map(block.of_inputs, x)
    weights, rows = block.weights, len(block.weights)
    signed, sizes = (w.sum(axis=2, dtype=np.float64) for w in (weights, np.abs(weights)))
    partial, errors, row_grain = _weigh(sizes, size), _weigh(sizes, error), np.zeros(rows)
    if grain:
        row_grain = grain * row_grains(weights.reshape(rows, -1))
    if unit is None:
        whole_signed, whole_sizes = signed * scale, sizes * np.abs(scale)
    else:
        factor = np.broadcast_to(scale / unit[:, None], signed.shape)
        whole = np.rint(weights * factor[..., None].astype(weights.dtype))
        whole_signed, whole_sizes = (w.sum(axis=2, dtype=np.float64) for w in (whole, np.abs(whole)))
        on_lattice = row_grain.all() and (whole * unit[:, None, None] == weights * np.asarray(scale)[..., None]).all()
        if not on_lattice:
            errors = errors + 2 * ROUNDING * unit * _weigh(whole_sizes, finite_size(low, high))
    up, down = (whole_sizes + whole_signed) / 2, (whole_signed - whole_sizes) / 2
    least, most = _weigh(up, low) + _weigh(down, high), _weigh(up, high) + _weigh(down, low)
    return _Outputs(
        np.ones(rows) if unit is None else unit, _weigh(signed, bias), least, most, errors, partial, row_grain
    )


def of_weights(x: Scaled, product: Product, dtype: DType) -> Scaled | None:
    grain, x = x.grain if product.gain == 1 else 0, weighed(x, product)
    low, high = by_group(x.low, product, np.minimum), by_group(x.high, product)
    if product.windows is not None and product.windows.padded:
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    scale, bias, error, size = (by_group(a, product) for a in (x.scale, x.bias, x.error, finite_size(*x.ideal)))
    inputs, parts = _Inputs(scale, bias, low, high, error, size), []
    for block in blocks(product):
        unit = unit_of(product, block, scale) if x.whole else None
        if x.whole and unit is None:
            return of_weights(x.as_real(), product, dtype)
        parts.append(_block_sums(block, inputs, unit, grain))
    y = _Outputs(*(product.on_channels(np.concatenate(field)) for field in zip(*parts, strict=True)))
    undefined = np.isnan(y.low + y.bias).any() or np.isnan(y.high).any()
    if undefined or not np.isfinite(y.partial + product.bias).all():
        return None
    gain = product.gain
    ideal = gain * y.unit, gain * y.bias + product.bias, y.low, y.high, abs(gain) * y.error
    found = Scaled.of(*ideal, whole=x.whole, nan=not x.finite)
    partial, terms = abs(gain) * y.partial + np.abs(product.bias), product.weights[0].size
    return found.stored_as(dtype, np.minimum(y.grain, grains(product.bias)), partial, _roundings(terms, dtype))


def pooled(x: Scaled, pool: Pool) -> Scaled:
    """A pool's input with the same scale and bias throughout each window, in which padding is the number 0."""
    if pool.padded and not pool.picks_one:
        x = x.rebased()
    size = rank(pool.x) or 0
    uniform = (varying_axes(x.scale, size) | varying_axes(x.bias, size)).isdisjoint(pool.axes)
    return x if uniform else x.as_real()


def of_pool(x: Scaled, pool: Pool, dtype: DType) -> Scaled | None:
    if pool.may_be_empty:
        return None
    grain, x = x.grain, pooled(x, pool)

    def over_windows(array: Array, extreme: np.ufunc = np.maximum) -> Array:
        return np.asarray(extreme.reduce(with_rank(array, rank(pool.x) or 0), pool.axes, keepdims=pool.keeps_axes))

    scale, bias, high, error, size = map(over_windows, (x.scale, x.bias, x.high, x.error, finite_size(*x.ideal)))
    low, terms = over_windows(x.low, np.minimum), pool.size
    if pool.picks_one:
        return Scaled.of(scale, bias, low, high, error, whole=x.whole, nan=x.nan)
    if pool.padded:
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    divisor: Array | None = np.ones(())
    if pool.takes == "mean":
        divisor = np.asarray(terms) if pool.counts_padding else pool.counts()
    if terms is None or divisor is None or (pool.takes == "mean" and dtype.kind != "f"):
        return None
    share = terms / divisor
    found = Scaled.of(
        scale / divisor, bias * share, terms * low, terms * high, error * share, whole=x.whole, nan=not x.finite
    )
    grain_of_mean = grain / divisor if is_power_of_two(divisor) else 0
    return found.stored_as(dtype, grain_of_mean, size * share, _roundings(terms, dtype))

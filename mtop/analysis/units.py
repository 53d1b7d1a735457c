"""Find the unit of which some floats are small whole multiples."""

import numpy as np

from mtop.kernels.base import Array

BLOCK_ELEMENTS = 1 << 18  # so that no pass over large weights leaves the cache or needs a copy of them
ROUNDING = 2.0**-21  # of a number: a few roundings of float32
_FINEST = 255  # how many units the smallest number of a row may hold
# How many units the largest may hold. A few unrelated numbers would fit a fine unit by chance.
_MOST_UNITS, _MOST_UNITS_AMONG_FEW, _FEW = 1 << 16, 1 << 10, 8
_MOST_EXACT_UNITS = 1 << 20
_TRIED_COLUMNS = 16
_ANY_GRAIN = 2.0**64  # zero is a multiple of everything


def grains(data: Array) -> Array:
    """For each number: the largest power of two that divides it, or 0 if it is not finite."""
    fraction, exponent = np.frexp(np.where(np.isfinite(data), data, 0).astype(np.float64))
    digits = np.ldexp(fraction, 53).astype(np.int64)
    found = np.where(digits == 0, _ANY_GRAIN, np.ldexp((digits & -digits).astype(np.float64), exponent - 53))
    return np.where(np.isfinite(data), found, 0)


def is_power_of_two(data: Array) -> bool:
    """Whether every number is one, of either sign."""
    return bool((grains(data) == np.abs(data)).all())


def row_grains(rows: Array) -> Array:
    """For each row: the largest power of two that divides all of it, or 0 if that is tiny beside it."""
    sizes = np.abs(rows).max(axis=1).astype(np.float64)
    usable = (sizes > 2.0**-90) & (sizes < 2.0**90)
    unit = np.ldexp(1.0, np.frexp(np.where(usable, sizes, 1))[1] - 30)
    with np.errstate(invalid="ignore", over="ignore"):
        scaled = rows * (1 / unit[:, None]).astype(np.promote_types(rows.dtype, np.float32))
        whole = scaled.astype(np.int32)
    bits = np.bitwise_or.reduce(whole, axis=1)
    found = np.where(usable & (whole == scaled).all(axis=1), unit * (bits & -bits), 0)
    return np.where(sizes == 0, _ANY_GRAIN, found)


def fits(rows: Array, unit: Array) -> Array:
    """Whether each row holds whole multiples of its unit, up to rounding."""
    multiples = rows / unit[..., None].astype(rows.dtype)
    return np.asarray((np.abs(multiples - np.rint(multiples)) <= ROUNDING * np.abs(multiples)).all(axis=-1))


def common_unit(rows: Array) -> Array | None:
    """The largest positive unit of each row of floats, or None if some row has none. A row of zeros gets 1."""
    sizes = np.abs(rows)
    largest = sizes.max(axis=1).astype(np.float64)
    if not np.isfinite(largest).all():
        return None
    smallest = np.where(largest > 0, np.where(sizes > 0, sizes, np.inf).min(axis=1), 1).astype(np.float64)
    with np.errstate(all="ignore"):
        unit, open_rows = smallest.copy(), np.flatnonzero(~fits(sizes, smallest))
        if len(open_rows):
            unit[open_rows] = _finer_unit(sizes[open_rows].astype(np.float64), smallest[open_rows])
        multiples = largest / unit
        crowded = np.flatnonzero(multiples > _MOST_UNITS_AMONG_FEW)
        by_chance = np.count_nonzero(sizes[crowded], axis=1) < _FEW
        unit[crowded[by_chance | (multiples[crowded] > _MOST_UNITS)]] = np.nan
    if len(open_rows := np.flatnonzero(np.isnan(unit))):
        unit[open_rows] = row_grains(rows[open_rows])
        if (unit[open_rows] * _MOST_EXACT_UNITS < largest[open_rows]).any():
            return None
    return unit


def _finer_unit(sizes: Array, smallest: Array) -> Array:
    """Each row's smallest number over the first divisor that suits the whole row, or NaN."""
    unit, candidates = np.full(len(sizes), np.nan), smallest[:, None] / np.arange(2, _FINEST + 1)
    promising = fits(sizes[:, None, :_TRIED_COLUMNS], candidates)
    while len(rows := np.flatnonzero(promising.any(axis=1))):
        tried = promising[rows].argmax(axis=1)
        suits = fits(sizes[rows], candidates[rows, tried])
        unit[rows[suits]] = candidates[rows, tried][suits]
        promising[rows, tried], promising[rows[suits]] = False, False
        if not suits.all():  # ask the numbers that refused, so that a row of zeros in front costs no more tries
            refused = rows[~suits]
            promising[refused] &= fits(sizes[refused].max(axis=1)[:, None, None], candidates[refused])
    return unit


def unit_of_arrays(*arrays: Array) -> Array | None:
    """At each place, the common unit of arrays that broadcast."""
    stacked = np.stack(np.broadcast_arrays(*arrays), axis=-1).astype(np.float64)
    unit = common_unit(stacked.reshape(-1, len(arrays))) if stacked.size else None
    return None if unit is None else unit.reshape(stacked.shape[:-1])

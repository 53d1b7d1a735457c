"""Arrays that give a number for each element of a tensor, and have length 1 wherever that number does not vary."""

import numpy as np
import numpy.typing as npt

from mtop.graph.values import Dims
from mtop.kernels.base import Array


def with_rank(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def along(numbers: npt.ArrayLike, axis: int, rank: int) -> Array:
    """One number for each index of an axis."""
    return np.reshape(numbers, (-1, *[1] * (rank - 1 - axis % max(rank, 1)))) if rank else np.reshape(numbers, ())


def compressed(array: npt.ArrayLike) -> Array:
    """Cut each axis on which nothing varies to length 1."""
    data = np.asarray(array)
    if data.size <= 1:
        return data.reshape(()) if data.size else data
    for axis in range(data.ndim):
        first = data[(slice(None),) * axis + (slice(0, 1),)]
        if data.shape[axis] > 1 and (data.strides[axis] == 0 or (data == first).all()):
            data = first
    return data.reshape(()).copy() if data.size == 1 else data.copy()


def compressed_around_gaps(array: Array) -> Array:
    """Like `compressed`, where NaN stands for any number."""
    for axis in range(array.ndim):
        least, most = (extreme.reduce(array, axis, keepdims=True) for extreme in (np.fmin, np.fmax))
        if not (least < most).any():
            array = least
    return compressed(array)


def combinations(*arrays: Array) -> tuple[list[Array], Array]:
    """The distinct combinations of arrays that broadcast, as a flat array for each, and which one each element has."""
    own, first = np.zeros((), np.intp), np.zeros(1, np.intp)
    for array in (array for array in arrays if array.size > 1):
        distinct, index = np.unique(array, return_inverse=True)
        combined = np.asarray(own * len(distinct) + index.reshape(array.shape))
        _, first, index = np.unique(combined, return_index=True, return_inverse=True)
        own = index.reshape(combined.shape)
    own = with_rank(own, max(array.ndim for array in arrays))
    return [np.broadcast_to(array, own.shape).flat[first] for array in arrays], own


def may_widen(array: Array, shape: Dims) -> bool:
    """Whether broadcasting with the array could change a tensor's shape."""
    lengths = zip(array.shape[::-1], shape[::-1], strict=False)
    return array.ndim > len(shape) or any(own not in (1, other) for own, other in lengths)


def varying_axes(array: Array, rank: int) -> set[int]:
    return {axis for axis, length in enumerate(with_rank(array, rank).shape) if length != 1}

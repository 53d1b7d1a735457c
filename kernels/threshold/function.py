"""`multithreshold` on numpy arrays."""

import functools
import math
import numbers
import operator
from typing import Any

import numpy as np
import numpy.typing as npt

from mtop.kernels.base import Array, DType, MtopError
from mtop.kernels.jit.launch import Launch, address_of
from mtop.kernels.jit.threads import thread_count
from mtop.kernels.threshold.thresholds import (
    SearchLaunch,
    Thresholds,
    as_numbers,
    as_table,
    direct_launch,
    result_dtype,
)

_REPAYING_ELEMENTS = 6  # in each channel, for each level of the tree, before a raw table is worth preparing
_FITTING_ELEMENTS = 1 << 22, 100  # in all, and for each threshold, before a raw table is worth fitting lines to
_BUFFER_ELEMENTS = 1 << 16


def multithreshold(
    x: npt.ArrayLike,
    thresholds: npt.ArrayLike | Thresholds,
    *,
    axis: int = 1,
    out_scale: float = 1.0,
    out_bias: float = 0.0,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """Return `out_scale * count(x >= thresholds[c, :]) + out_bias`, where c is the index on `axis`.

    Comparisons are exact for any two dtypes, and NaN never counts.

    Args:
        x: Integers or floats, of any rank and memory layout.
        thresholds: Of shape (C, T), or (1, T) or (T,) for all channels, in any order; or a `Thresholds`.
        axis: The channel axis of `x`.
        out_scale: Multiplies the count.
        out_bias: Is added after that.
        out: An array of the result's shape and dtype to write to. It may be `x`.
        threads: At most this many. By default, every core that the process may use.

    Returns:
        An array of the shape of `x`. Float input gives the same dtype, and integer input float32.

    Raises:
        MtopError: If an argument has the wrong type, or the shapes do not fit each other.
    """
    x = as_numbers(x, "x")
    prepared = thresholds if isinstance(thresholds, Thresholds) else None
    table = as_table(thresholds) if prepared is None else prepared.table  # type: ignore[arg-type]
    if threads is not None:
        thread_count(threads)
    if not (type(out_scale) is type(out_bias) is float and type(axis) is int):
        axis, out_scale, out_bias = _plain_numbers(axis, out_scale, out_bias)
    if prepared is None and x.size >= _FITTING_ELEMENTS[0] and x.size >= _FITTING_ELEMENTS[1] * table.size:
        prepared = Thresholds(table)
    # The zeros go as text because 0.0 and -0.0 are one cache key.
    launch, source, result, inner, order = _plan(
        x.shape,
        x.dtype,
        None if x.flags.c_contiguous else x.strides,
        (table.shape, table.dtype),
        prepared is not None,
        prepared is not None and prepared.lines(x.dtype) is not None,
        axis,
        out_scale or str(out_scale),
        out_bias or str(out_bias),
    )
    if out is None:
        y, plain = np.empty_like(x, result), True
    else:
        y, plain = out, _check_out(out, x, result)
    if launch is None:
        return y
    if prepared is None:
        table = launch.table_from(table)
        if out is not None and np.may_share_memory(table, out):
            table = table.copy()
    else:
        table = prepared.laid_out(launch)
    x_view, y_view = (x, y) if order is None else (x.transpose(order), y.transpose(order))
    flags = x_view.flags
    if plain and flags.c_contiguous and flags.aligned and y_view.flags.c_contiguous and x.dtype.isnative:
        launch.run(table, x_view, y_view, inner, threads)
    else:
        _run_buffered(launch, table, x_view, y_view, [source, result], inner, threads)
    return y


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: tuple[int, ...],
    dtype: DType,
    strides: tuple[int, ...] | None,
    table: tuple[tuple[int, ...], DType],
    prepared: bool,
    even: bool,
    axis: int,
    scale: float | str,
    bias: float | str,
) -> tuple[Any, DType, DType, int, list[int] | None]:
    """The launch (None for no elements), the dtypes, `inner`, and the axes in memory order."""
    channels, size = table[0][0], math.prod(shape)
    source = np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")
    result = result_dtype(source)
    order = None if strides is None else sorted(range(len(shape)), key=lambda k: -abs(strides[k]))
    inner = size
    if channels > 1:
        if not -len(shape) <= axis < len(shape):
            raise MtopError(f"axis {axis} is out of range for x of shape {shape}")
        if shape[axis] != channels:
            raise MtopError(
                f"thresholds of shape {table[0]} have {channels} rows, "
                f"but axis {axis} of x, of shape {shape}, has length {shape[axis]}"
            )
        axes = order or list(range(len(shape)))
        inner = math.prod(shape[k] for k in axes[axes.index(axis % len(shape)) + 1 :])
    launch: Launch | None
    if size == 0:
        launch = None
    elif not prepared and size < _REPAYING_ELEMENTS * table[0][1].bit_length() * channels and source != np.float16:
        launch = direct_launch(table, source, float(scale), float(bias))
    else:
        outer = size // (channels * inner)
        launch = SearchLaunch(table, source, result, outer, inner, float(scale), float(bias), even=even)
    return launch, source, result, inner, order


def _plain_numbers(axis: Any, scale: Any, bias: Any) -> tuple[int, float, float]:
    if not isinstance(axis, numbers.Integral):
        raise MtopError(f"axis must be an integer, not {axis!r}")
    for name, number in (("out_scale", scale), ("out_bias", bias)):
        if as_numbers(number, name).size != 1:
            raise MtopError(f"{name} must be one number, not an array of shape {np.shape(number)}")
    return operator.index(axis), float(np.asarray(scale).item()), float(np.asarray(bias).item())


def _check_out(out: Array, x: Array, result: DType) -> bool:
    """Refuse an unfit `out`, and tell whether a kernel may write straight to it."""
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise MtopError("out must be a writable numpy array")
    if out.shape != x.shape or (out.dtype != result and out.dtype.newbyteorder("=") != result):
        raise MtopError(f"out must be {result} of shape {x.shape}, not {out.dtype} of shape {out.shape}")
    return out.flags.aligned and out.dtype.isnative and not _overlaps_askew(x, out)


def _overlaps_askew(x: Array, y: Array) -> bool:
    if x is y or not np.may_share_memory(x, y):
        return False
    return (x.ctypes.data, x.strides, x.itemsize) != (y.ctypes.data, y.strides, y.itemsize)


def _run_buffered(
    launch: Launch, table: Array, x: Array, y: Array, dtypes: list[DType], inner: int, threads: int | None
) -> None:
    """Pass strided, unaligned or byte-swapped arrays through small buffers."""
    if _overlaps_askew(x, y):
        x = x.copy()

    def part(span: tuple[int, int]) -> None:
        begin, address = span[0], address_of(table)
        flags: Any = ["external_loop", "buffered", "ranged", "delay_bufalloc"]
        uses: Any = [["readonly", "contig", "aligned"], ["writeonly", "contig", "aligned"]]
        with np.nditer([x, y], flags, uses, dtypes, order="C", buffersize=_BUFFER_ELEMENTS) as blocks:
            blocks.iterrange = span  # type: ignore[misc]
            for x_block, y_block in blocks:
                # Kernels find the channel from an element's position, so give them the notional start.
                x_start, y_start = (address_of(b) - begin * b.itemsize for b in (x_block, y_block))
                launch.kernel.call(launch.params, address, x_start, y_start, inner, begin, begin + x_block.size)
                begin += x_block.size

    launch.share(part, x.size, threads)

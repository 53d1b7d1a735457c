"""Threshold tables, and the choice of kernel for a table and a tensor."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from mtop.kernels.base import Array, DType, MtopError
from mtop.kernels.jit.launch import Kernel, Launch, aligned_bytes
from mtop.kernels.jit.vectors import VECTOR_BYTES, lane_count
from mtop.kernels.threshold.convert import compare_dtype
from mtop.kernels.threshold.lines import LINE_WORDS, Lines, fit_lines
from mtop.kernels.threshold.search import FRACTION_BITS, Variant
from mtop.kernels.threshold.tables import ascending_rows, count_directly, lay_out
from mtop.kernels.threshold.walks import WALKS

_DEEPEST_COLUMNS = 4  # the column walk's cost doubles with each level
_LONGEST_COLUMN_PLANE = 4  # and its table grows with the plane
_MOST_LAYOUTS = 16
_LINE_DEPTH = LINE_WORDS.bit_length()
_DEEPEST_FAST_TREE = 10  # past it, any line beats the tree
_MOST_DOUBTFUL = 0.02  # the share of elements that may need a threshold, for a line to beat a shallower tree
_STORED_DTYPES = frozenset(map(np.dtype, ("f4", "f8", "i4", "i8", "u8")))


def as_numbers(values: npt.ArrayLike, what: str) -> Array:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise MtopError(f"{what} is not an array: {error}") from error
    if array.dtype.kind not in "fiub" or array.dtype.itemsize > 8:
        raise MtopError(f"{what} must hold integers or floats of up to 64 bits, not {array.dtype}")
    return array


def as_table(thresholds: npt.ArrayLike) -> Array:
    """The thresholds as a C-ordered (C, T) array of a type that kernels read, with every value kept."""
    table = as_numbers(thresholds, "thresholds")
    if table.ndim not in (1, 2) or (table.ndim == 2 and len(table) == 0):
        raise MtopError(f"thresholds must have shape (C, T), (1, T) or (T,), not {table.shape}")
    if not (table.dtype in _STORED_DTYPES and table.flags.c_contiguous and table.flags.aligned):
        table = table.astype(compare_dtype(table.dtype.newbyteorder("=")), order="C")
    return table if table.ndim == 2 else table[None]


def result_dtype(source: DType) -> DType:
    return source if source.kind == "f" else np.dtype(np.float32)


class Thresholds:
    """A threshold table that is sorted and laid out once, however many calls use it.

    Args:
        table: Of shape (C, T), or (1, T) or (T,) for all channels, in any order. It is copied.

    Raises:
        MtopError: If it has another rank, or does not hold numbers.
    """

    def __init__(self, table: npt.ArrayLike) -> None:
        self.table = as_table(table).copy()
        self.table.flags.writeable = False
        self._layouts: dict[object, Array] = {}
        self._lines: dict[DType, Lines | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Thresholds, (self.table,)

    def __repr__(self) -> str:
        return f"Thresholds(channels={self.table.shape[0]}, steps={self.table.shape[1]})"

    def lines(self, source: DType) -> Lines | None:
        """The rows as lines, if those count this input faster than a search."""
        if source not in self._lines:
            self._lines[source] = _paying_lines(self.table, compare_dtype(source))
        return self._lines[source]

    def laid_out(self, launch: "SearchLaunch") -> Array:
        """The table as this launch reads it."""
        table = self._layouts.get(launch.layout)
        if table is None:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            lines = self.lines(launch.source) if launch.even else None
            table = self._layouts[launch.layout] = launch.line_table(lines) if lines else launch.table_from(self.table)
        return table


def _paying_lines(table: Array, target: DType) -> Lines | None:
    depth = table.shape[1].bit_length()
    rows = ascending_rows(table, target) if depth > _DEEPEST_COLUMNS and target.itemsize == 4 else None
    lines = None if rows is None else fit_lines(rows, FRACTION_BITS)
    if rows is None or lines is None or depth > _DEEPEST_FAST_TREE:
        return lines
    doubtful = lines.doubtful
    if target.kind == "f" and (rows == np.rint(rows)).all():  # so are the inputs, likely, and some meet a threshold
        doubtful += (rows.shape[1] / (rows[:, -1].astype(float) - rows[:, 0] + 1)).mean()
    return lines if doubtful < _MOST_DOUBTFUL else None


def choose_walk(channels: int, depth: int, outer: int | None, inner: int | None, lanes: int) -> str:
    """The fastest walk. None is an unknown length, which only the plane walks allow for `inner`."""
    if channels == 1 or inner is None or inner >= 8 * lanes:
        return "planes"
    if depth <= _DEEPEST_COLUMNS:
        return "columns" if inner <= _LONGEST_COLUMN_PLANE else "short planes"
    plane_fill = inner / (-(-inner // lanes) * lanes)
    tile_fill = 1.0 if outer is None else outer / (-(-outer // lanes) * lanes)
    return "tiles" if inner == 1 or 0.7 * tile_fill > plane_fill else "short planes"


class SearchLaunch(Launch):
    """A tree search for tables like `table`, over tensors of shape (outer, channels, inner).

    With `even` it counts by lines instead, and needs the table that `Thresholds.laid_out` gives.
    """

    def __init__(
        self,
        table: tuple[tuple[int, ...], DType],
        source: DType,
        result: DType,
        outer: int | None,
        inner: int | None,
        scale: float,
        bias: float,
        walk: str | None = None,
        even: bool = False,
    ) -> None:
        (channels, steps), stored = table
        target = compare_dtype(source)
        depth, lanes = _LINE_DEPTH if even else steps.bit_length(), lane_count(target)
        walk = walk or choose_walk(channels, depth, outer, inner, lanes)
        inner = inner or 1
        period, width, pitch, grain = channels * inner, 0, 0, 64
        if walk in ("columns", "tiles"):
            width = math.lcm(period, lanes) if period < 4 * lanes else period
        if walk == "columns":
            pitch = width + lanes  # a vector may start in the last column
        elif walk == "tiles":
            grain = width * lanes
        self.fixes_inner = width > 0  # the plane walks take any length at run time
        self.source, self.even = source, even
        self.layout = (target.char, inner if pitch else 0, pitch, even)
        super().__init__(
            Kernel(WALKS[walk], Variant(walk, depth, source, result, even)),
            [channels, steps, depth, inner, width, pitch, *_in_dtype(result, scale, bias)],
            cost=max(1.0, depth**2 / 10) / lanes,
            grain=grain,
            prepare=None if even else Kernel(lay_out, stored, target),
            # A permute loads a whole vector, even from the last and smallest tree.
            table_bytes=((pitch + channels + 1) << depth) * target.itemsize + VECTOR_BYTES,
        )

    def line_table(self, lines: Lines) -> Array:
        """Lines as [columns, trees, rows]."""
        (_, inner, pitch, _), channels = self.layout, len(lines.rows)
        nodes = np.pad(lines.words, ((0, (1 << _LINE_DEPTH) - LINE_WORDS), (0, 0)))
        nodes[LINE_WORDS - 1] += (pitch + channels) << _LINE_DEPTH
        parts = nodes[:, np.arange(pitch) // max(inner, 1) % channels], nodes.T, lines.rows.view(np.int32)
        table = aligned_bytes(sum(part.nbytes for part in parts))
        np.concatenate([part.ravel() for part in parts], out=table.view(np.int32))
        return table


def direct_launch(table: tuple[tuple[int, ...], DType], source: DType, scale: float, bias: float) -> Launch:
    """Counting with no preparation. It does not take float16."""
    (channels, steps), stored = table
    result = result_dtype(source)
    params = [channels, steps, 0, 0, 0, 0, *_in_dtype(result, scale, bias)]
    return Launch(Kernel(count_directly, stored, source, result), params, cost=2 + steps / 10)


def _in_dtype(result: DType, *numbers: float) -> list[float]:
    kind = result.type if result.kind == "f" else float
    with np.errstate(over="ignore"):
        return [float(kind(number)) for number in numbers]

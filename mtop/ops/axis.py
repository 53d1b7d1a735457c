"""Which axis of a MultiThreshold's input holds the channels."""

from typing import NamedTuple

import numpy as np

from mtop.graph.values import Dims, show_shape
from mtop.kernels.base import Array, MtopError


class AmbiguousAxis(MtopError):
    """The model may be right, but the user has to say how to read it."""


class Axis(NamedTuple):
    number: int
    source: str


class AxisRule(NamedTuple):
    """What a node, and the user, say about the axis."""

    axis: int | None = None
    data_layout: str | None = None
    default_axis: int | None = None

    def candidates(self, rank: int) -> list[Axis]:
        """One axis, or two when in doubt. Numbers are as stated, and may be out of range."""
        layout = self.data_layout or ""
        by_layout = f"data_layout {layout!r}"
        spelled = [Axis(layout.index("C"), by_layout)] if len(layout) == rank and "C" in layout else []
        if self.axis is not None:
            others = [axis for axis in spelled if self.axis not in (axis.number, axis.number - rank)]
            return [Axis(self.axis, "the attribute axis"), *others]
        if spelled:
            return spelled
        if layout.endswith("C"):
            return [Axis(-1, by_layout)]
        if layout.startswith("NC"):
            return [Axis(1, by_layout)]
        if layout:
            raise MtopError(f"{by_layout} names no channel axis of an input of rank {rank}")
        if rank != 3:
            return [Axis(1, "the default")]
        if self.default_axis is not None:
            return [Axis(self.default_axis, "default_axis")]
        return [Axis(1, "the default"), Axis(2, "the default at rank 3")]

    def _nominal(self, rank: int) -> int:
        """The stated axis if it makes sense, for a node whose result does not depend on it."""
        try:
            number = self.candidates(rank)[-1 if self.axis is not None else 0].number
        except MtopError:
            number = 1
        return number % rank if -rank <= number < rank else int(rank > 1)

    def resolve(self, shape: Dims, table_shape: Dims, table: Array | None) -> Axis | None:
        """The axis, counted from 0, or None while that hangs on an unknown length. Raises if none fits."""
        channels, rank = table_shape[0], len(shape)
        if channels == 1:
            return Axis(self._nominal(rank), "one row serves all channels")
        if channels is None:
            return None
        candidates = self.candidates(rank)
        inside = [Axis(a.number % rank, a.source) for a in candidates if -rank <= a.number < rank]
        fitting = [axis for axis in inside if shape[axis.number] in (channels, None)]
        if not fitting:
            reasons = " and ".join(
                f"axis {a.number} (from {a.source}) "
                + (f"has length {shape[a.number]}" if -rank <= a.number < rank else "is out of range")
                for a in candidates
            )
            raise MtopError(
                f"thresholds of shape {show_shape(table_shape)} have {channels} rows, "
                f"but in the input, of shape {show_shape(shape)}, {reasons}"
            )
        if len(fitting) == 1:
            note = ", the only one that fits" * (len(candidates) > 1)
            return Axis(fitting[0].number, fitting[0].source + note)
        if any(shape[axis.number] is None for axis in fitting):
            return None
        if table is not None and np.array_equal(table[1:], table[:-1], equal_nan=True):
            return fitting[0]
        remedy = (
            "set the node's data_layout or axis, or pass default_axis=1 or -1 (--default-axis)"
            if self.axis is None
            else "make the node's axis and data_layout agree, or remove the stale one"
        )
        choices = " and ".join(f"axis {axis.number} (from {axis.source})" for axis in fitting)
        raise AmbiguousAxis(
            f"the channel axis is ambiguous: {choices} of the input, of shape {show_shape(shape)}, "
            f"both fit thresholds of shape {show_shape(table_shape)}; {remedy}"
        )


def layout_for(axis: int, rank: int) -> str:
    """A `data_layout` with one letter per dimension and C at `axis`."""
    spatial = "DHW"[max(0, 5 - rank) :].rjust(max(0, rank - 2), "X")
    others = ("N" + spatial)[: max(0, rank - 1)]
    return (others[:axis] + "C" + others[axis:])[:rank]

"""Ops that reduce windows, or whole axes, to their largest, smallest, sum or mean."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from mtop.graph.values import attribute, constant, dims, operand, optional_operand, rank, static_shape
from mtop.kernels.base import Array
from mtop.ops.kinds.broadcast import compressed
from mtop.ops.kinds.windows import Windows

Takes = Literal["max", "min", "sum", "mean"]


@dataclass(frozen=True, eq=False)
class Pool:
    """Reduces `windows` that slide over `axes`, or without them those whole axes. Padding takes no part."""

    node: ir.Node
    takes: Takes
    axes: tuple[int, ...]
    windows: Windows | None = None
    keeps_axes: bool = True
    counts_padding: bool = False  # for the divisor of a mean

    @property
    def x(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def picks_one(self) -> bool:
        return self.takes in ("max", "min")

    @property
    def is_reduction(self) -> bool:
        """Whether the node names its axes, and is no pool of images."""
        return self.node.op_type.startswith("Reduce")

    @property
    def padded(self) -> bool:
        return self.windows is not None and self.windows.padded

    @property
    def size(self) -> int | None:
        """How many elements a full window holds."""
        lengths = self.windows.kernel if self.windows else [(dims(self.x) or ())[axis] for axis in self.axes]
        return None if None in lengths else math.prod(n or 0 for n in lengths)

    def view(self, x: Array, fill: float) -> tuple[Array, tuple[int, ...]]:
        """The windows of an array that ends in x's axes, and the axes of that view which run within a window."""
        if self.windows is None:
            return x, tuple(axis - (rank(self.x) or 0) for axis in self.axes)
        places = (static_shape(self.node.outputs[0]) or ())[-len(self.axes) :]
        return self.windows.view(x, places, fill), tuple(range(-len(self.axes), 0))

    def counts(self) -> Array | None:
        """How many elements each window holds, in an array that broadcasts to the result."""
        if not self.padded:
            return None if self.size is None else np.asarray(self.size)
        lengths = [(dims(self.x) or ())[axis] for axis in self.axes]
        if None in lengths or static_shape(self.node.outputs[0]) is None:
            return None
        windows, axes = self.view(np.ones([n or 0 for n in lengths], bool), False)
        return compressed(windows.sum(axis=axes))

    @property
    def may_be_empty(self) -> bool:
        """Whether a window might cover only padding, so that its result is none of the elements."""
        if self.windows is None:
            return self.size == 0
        if max(self.windows.dilations) == 1 and not self.windows.overhangs:
            pads = zip(self.windows.before, self.windows.after, self.windows.kernel, strict=True)
            return any(max(before, after) >= length for before, after, length in pads)
        counts = self.counts() if self.padded else np.ones(())
        return counts is None or not counts.all()


def _has_only_full_windows(pool: Pool) -> bool:
    counts = pool.counts()
    return counts is not None and bool((counts == pool.size).all())


def _sliding(takes: Takes) -> Callable[[ir.Node], Pool | None]:
    def read(node: ir.Node) -> Pool | None:
        kernel = attribute(node, "kernel_shape", ())
        windows, counts_padding = Windows.of(node, kernel), bool(attribute(node, "count_include_pad"))
        if windows is None or len(node.outputs) > 1 or rank(operand(node, 0)) != len(kernel) + 2:
            return None
        pool = Pool(node, takes, tuple(range(2, len(kernel) + 2)), windows, counts_padding=counts_padding)
        if counts_padding and windows.overhangs and not _has_only_full_windows(pool):
            return None  # releases of onnxruntime differ on the divisor
        return pool

    return read


def _global(takes: Takes) -> Callable[[ir.Node], Pool | None]:
    return lambda node: Pool(node, takes, tuple(range(2, size))) if (size := rank(operand(node, 0))) else None


def _reduction(takes: Takes) -> Callable[[ir.Node], Pool | None]:
    def read(node: ir.Node) -> Pool | None:
        stated, size = optional_operand(node, 1), rank(operand(node, 0))
        listed = np.asarray(attribute(node, "axes", ())) if stated is None else constant(stated)
        if listed is None or not size:
            return None
        every = () if attribute(node, "noop_with_empty_axes") else range(size)
        axes = sorted({int(axis) % size for axis in listed.ravel()} or every)
        return Pool(node, takes, tuple(axes), keeps_axes=bool(attribute(node, "keepdims", 1)))

    return read


READERS: dict[str, Callable[[ir.Node], Pool | None]] = {
    "MaxPool": _sliding("max"),
    "AveragePool": _sliding("mean"),
    "GlobalMaxPool": _global("max"),
    "GlobalAveragePool": _global("mean"),
    "ReduceMax": _reduction("max"),
    "ReduceMin": _reduction("min"),
    "ReduceSum": _reduction("sum"),
    "ReduceMean": _reduction("mean"),
}

"""From a layer's step functions to the tables of MultiThreshold nodes."""

from typing import NamedTuple

import numpy as np

from mtop.analysis.stairs import Stairs
from mtop.kernels.base import Array


class Jumps(NamedTuple):
    """Row r gives `first[r]`, plus `sizes[r, k]` for each `edges[r, k]` that a point reaches. There is no order."""

    first: Array
    edges: Array
    sizes: Array

    @classmethod
    def of(cls, stairs: Stairs) -> "Jumps":
        return cls(stairs.values[:, :1], stairs.edges, np.diff(stairs.values))

    def take(self, rows: Array) -> "Jumps":
        return Jumps(*(array[rows] for array in self))

    def scaled(self, gain: Array | float, offset: Array | float) -> "Jumps":
        """With `gain * result + offset` for each result."""
        return Jumps(self.first * gain + offset, self.edges, self.sizes * gain)

    def of_coded(self, gain: Array, offset: Array, whole: bool) -> "Jumps":
        """As functions of t, for the points `gain * t + offset`. t is an integer if `whole`, or else a float32."""
        with np.errstate(all="ignore"):
            at = (self.edges - offset) / gain
            at = np.where(np.isnan(at), -np.inf, at)
            past = np.floor(at) + 1 if whole else np.nextafter(at.astype(np.float32), np.float32(np.inf))
        edges = np.where(gain < 0, past, np.ceil(at) if whole else at)
        first = self.first + (gain < 0) * self.sizes.sum(axis=1, keepdims=True)
        return Jumps(first, edges, np.where(gain < 0, -self.sizes, self.sizes))

    @property
    def signs(self) -> Array:
        """For each row: -1 if it ends lower than it starts, else 1."""
        return np.where(self.sizes.sum(axis=1, keepdims=True) < 0, -1.0, 1.0)

    @property
    def is_monotonic(self) -> bool:
        return bool((self.signs * self.sizes >= 0).all())

    def part(self, sign: int) -> "Jumps":
        """The rises or the falls alone, as rows that rise. The whole is the first less the second."""
        return Jumps(self.first * (sign > 0), self.edges, np.maximum(sign * self.sizes, 0))

    @property
    def last(self) -> Array:
        return np.asarray(self.first + self.sizes.sum(axis=1, keepdims=True))

    def table(self, lowest: float, step: float, count: int, always: float, never: float) -> Array:
        """Sorted thresholds, `count` in a row, such that a row that rises is `lowest + step * thresholds reached`."""
        edges = np.hstack([np.full(self.first.shape, always), np.clip(self.edges, always, never)])
        copies = np.rint(np.hstack([self.first - lowest, self.sizes]) / step).astype(np.intp)
        table = np.full((len(edges), count), never)
        table[np.arange(count) < copies.sum(axis=1, keepdims=True)] = np.repeat(edges.ravel(), copies.ravel())
        table.sort(axis=1)
        stored = table.astype(np.float32)
        return np.where(stored < table, np.nextafter(stored, np.float32(np.inf)), stored)


def straight_line(stairs: Stairs, low: Array, high: Array) -> tuple[Array, Array] | None:
    """Each row's gain and offset, if all are straight lines on the integers from `low` to `high`."""
    if not stairs.edges.size or (stairs.jumps != high - low).any():
        return None
    sizes = np.diff(stairs.values)
    if ((sizes != sizes[:, :1]) & np.isfinite(stairs.edges)).any():
        return None
    gain = np.where(sizes[:, 0] == 0, 1, sizes[:, 0])
    return gain, stairs.values[:, 0] - gain * low

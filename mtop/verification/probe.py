"""Compare a pair of activations as step functions, on both sides of every boundary in every channel.

Values of both roots, seen under the same inputs, show how they relate in each channel. That relation carries one
site's boundaries over to the other's. Arrays here have a row for each group of elements.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mtop.kernels.base import Array, DType
from mtop.ops.ranges import range_of
from mtop.verification.align import Pair
from mtop.verification.compare import Flip
from mtop.verification.roots import FARTHEST, NOISE, Groups, Root, count
from mtop.verification.rounding import unit

_FINEST_GRID = 2.0**-20  # of a root's size. Float noise never lies on such a grid.
_FIT_NOISE = 1e-9  # of a root's size


@dataclass
class Probe:
    """What probing found. Boundaries are in the first root's units."""

    groups: Groups
    ours: Array
    theirs: Array
    gain: Array
    shift: Array
    probed: Array
    other_sums: Array  # where the roots are sums that do not agree
    wrong: Array  # by group and step: where a reachable input beside that boundary gets another level
    loses_exactness: bool  # whether only the second root is subject to rounding
    fault: Flip | None
    tie: Flip | None  # a true difference, but within rounding


class _Relation:
    """`first root = gain * second root + shift`, by least squares."""

    def __init__(self, seen: Sequence[Array], noise: float) -> None:
        self.finite = np.isfinite(seen[0] + seen[1]).all(axis=1)
        a, b = self.a, self.b = [np.where(self.finite[:, None], values, 0) for values in seen]
        self.varies, second_varies, same = np.ptp(a, axis=1) > 0, np.ptp(b, axis=1) > 0, (a == b).all(axis=1)
        self.mean, mean_b = a.mean(axis=1, keepdims=True), b.mean(axis=1, keepdims=True)
        gain = ((a - self.mean) * (b - mean_b)).sum(axis=1) / ((b - mean_b) ** 2).sum(axis=1)
        self.gain = np.where(same | ~second_varies | (gain == 0), 1.0, gain)[:, None]
        self.shift = np.where(same[:, None], 0.0, self.mean - self.gain * mean_b)
        self.is_identity = same[:, None]
        self.residual = np.abs(self.to_first(b) - a).max(axis=1, keepdims=True)
        size = np.abs(a).max(axis=1, keepdims=True)
        self.slack = _FIT_NOISE * size + 2 * self.residual
        self.holds = self.finite & (self.residual <= noise * size)[:, 0] & (self.varies == second_varies)

    def to_first(self, values: Array) -> Array:
        return np.asarray(self.gain * values + self.shift)

    def to_second(self, values: Array) -> Array:
        return np.asarray((values - self.shift) / self.gain)

    def doubt(self, points: Array) -> Array:
        """How far the fit may be off, which grows with the distance from the values seen."""
        spread = np.maximum(self.a.std(axis=1, keepdims=True), 1e-300)
        return np.asarray(2 * self.residual * (1 + np.abs(points - self.mean) / spread))

    def reachable(self, span_a: Array, span_b: Array) -> Array:
        """What both roots can reach, in the first one's units. One that never moved stays where it stood."""
        mapped = np.sort(self.to_first(span_b), axis=1) + self.slack * [-1, 1]
        both = np.stack([np.maximum(span_a[:, 0], mapped[:, 0]), np.minimum(span_a[:, 1], mapped[:, 1])], axis=1)
        return np.where(self.varies[:, None], both, self.a[:, :1])


def _spacing(seen: Array) -> float:
    """The distance between neighbouring values of a root that lies on a grid, else 0."""
    span = range_of(seen)
    if span.step < span.size * _FINEST_GRID or span.low == span.high:
        return 0.0
    return span.step * float(np.gcd.reduce(((seen - seen[:, :1]) / span.step).astype(np.int64), axis=None))


def _beside(edges: Array, seen: Array, spacing: float, span: Array, dtype: DType) -> Array:
    """The reachable values at and just below each edge."""
    low, high = span[:, :1], span[:, 1:]
    edges = np.clip(np.nan_to_num(edges, nan=FARTHEST), low, high)
    if not spacing:
        at = edges.astype(dtype)
        return np.asarray(np.clip(np.hstack([at, np.nextafter(at, dtype.type(-np.inf))]), low, high))
    anchor = seen[:, :1]
    steps = np.ceil((edges - anchor) / spacing)
    first, last = np.ceil((low - anchor) / spacing), np.floor((high - anchor) / spacing)
    return np.asarray(anchor + spacing * np.clip(np.hstack([steps, steps - 1]), first, last))


def _points(relation: _Relation, span: Array, ours: Array, theirs: Array, dtype: DType) -> tuple[Array, Array, Array]:
    """Inputs beside each root's edges, in the units of both, and where the two provably correspond."""
    spacing_a, spacing_b = _spacing(relation.a), _spacing(relation.b)
    if not spacing_b:
        points = _beside(np.hstack([relation.to_first(theirs), ours]), relation.a, spacing_a, span, dtype)
        return points, relation.to_second(points), relation.is_identity
    # Thresholds for a root on a grid may have been rounded to it, so keep to that grid.
    span_b = np.sort(relation.to_second(span + relation.slack * [-1, 1]), axis=1)
    points_b = _beside(np.hstack([theirs, relation.to_second(ours)]), relation.b, spacing_b, span_b, dtype)
    points, anchor = relation.to_first(points_b), relation.a[:, :1]
    if not spacing_a:
        return points, points_b, relation.is_identity
    return anchor + spacing_a * np.rint((points - anchor) / spacing_a), points_b, np.array(True)


def probe(pair: Pair, groups: Groups, roots: Sequence[Root], seen: Sequence[Array], allowed: Array | None) -> Probe:
    """`seen` is both roots, and `allowed` the first site's rounding allowance, each as (groups, picks)."""
    a, b = roots
    ours, theirs, margin = a.boundaries[groups.a], b.boundaries[groups.b], None
    if allowed is not None:
        margin = np.zeros(len(a.boundaries))
        np.maximum.at(margin, groups.a, np.nan_to_num(allowed, posinf=0).max(axis=1))
    early, late = (edges[groups.a] for edges in a.widened(margin))

    with np.errstate(all="ignore"):
        relation = _Relation(seen, _FIT_NOISE if a.is_exact and b.is_exact else max(NOISE, 8 * unit(a.dtype)))
        span = relation.reachable(a.span[groups.a], b.span[groups.b])
        points, points_b, certain = _points(relation, span, np.hstack([early, late]), theirs, a.dtype)
        doubt = np.where(certain, 0, relation.doubt(points))
        found, nominal = count(points_b, theirs) - pair.offset, count(points, ours)
        related = groups.live & relation.holds
        beyond = ((found < count(points - doubt, late)) | (found > count(points + doubt, early))) & related[:, None]
        carried_over = relation.to_first(theirs)
    wrong, at = np.zeros(ours.shape, bool), np.nonzero(beyond)
    wrong[at[0], np.clip(np.minimum(found[at], nominal[at]), 0, pair.a.steps - 1).astype(np.intp)] = True

    def first(chosen: Array) -> Flip | None:
        if not chosen.any():
            return None
        group, k = np.unravel_index(chosen.argmax(), chosen.shape)
        x = a.site_input(groups.a[group], points[group, k])
        return Flip(None, int(groups.channel[group]), x, int(nominal[group, k]), int(found[group, k]))

    levels_a, levels_b = a.level_span[groups.a], b.level_span[groups.b] - pair.offset
    stuck = levels_a[:, 0] == levels_a[:, 1]
    probed = (related & (relation.varies | stuck)) | (stuck & (levels_a == levels_b).all(axis=1)) | ~groups.live
    return Probe(
        groups,
        ours,
        carried_over,
        relation.gain,
        relation.shift,
        probed,
        other_sums=relation.finite & ~related & ~probed & (a.is_sum and b.is_sum),
        wrong=wrong,
        loses_exactness=a.is_exact and not b.is_exact,
        fault=first(beyond),
        tie=first((found != nominal) & ~beyond & certain & related[:, None]),
    )

"""Compare each pair of activations as step functions, on both sides of every boundary in every channel.

Each site is a step function of its root: the sum in front of its per-channel arithmetic. Both graphs are cut at
the pairs and given the same random levels, which shows how the two roots relate in each channel. That relation
carries one site's boundaries over to the other's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from mtop.graph.values import rank, standard_op
from mtop.kernels.base import Array
from mtop.kernels.function import multithreshold
from mtop.ops.ranges import PRODUCTS, range_of
from mtop.verify.align import Pair
from mtop.verify.compare import Flip
from mtop.verify.rounding import unit
from mtop.verify.sites import Site, Subject

_POSITIONS = 16  # elements of each channel that are looked at in each sample
_NOISE = 2e-5  # of a float32 sum's size: far above its rounding, and below one wrong weight
_FINEST_GRID = 2.0**-20  # of a root's size. Float noise never lies on such a grid.
_FARTHEST = 1e30


class Root:
    """A site as a rising step function of `value`: its chain's root, signed, and arranged like the site."""

    def __init__(self, subject: Subject, site: Site) -> None:
        self.site, chain = site, site.chain
        directions = chain.directions() if chain.links else np.ones(chain.channels)
        self.signs = np.where(directions == 0, directions.dtype.type(1), directions)
        self.value: ir.Value = chain.rebuild(subject.editor.at(None), self.signs)
        self.boundaries = chain.pull_back(site.stairs.thresholds).astype(np.float64)
        node, span = chain.root.producer(), subject.ranges[chain.root]
        self.is_sum, self.is_exact = standard_op(node) in PRODUCTS, span.step > 0
        ends = np.array([[span.low], [span.high]])
        if node is not None and self.is_sum and (bounds := subject.ranges.channel_bounds(node)):
            ends = np.array(bounds[:2])
            if chain.root_axis != bounds[2] % (rank(chain.root) or 1):
                ends = np.array([[bounds[0].min()], [bounds[1].max()]])
            ends += np.array([[-1], [1]]) * (0 if self.is_exact else _NOISE * np.abs(ends).sum(axis=0))
        self.low, self.high = np.sort(np.clip(ends, -_FARTHEST, _FARTHEST) * self.signs, axis=0)

    def level_span(self) -> tuple[Array, Array]:
        """Each channel's least and greatest reachable level."""
        least, most = count(np.stack([self.low, self.high], axis=1), self.boundaries).T
        return least, most

    def random_levels(self, rng: np.random.Generator) -> Array:
        rows = self.site.channel_grid(chained=True)
        least, most = (end[rows].astype(np.float32) for end in self.level_span())
        return np.asarray(np.minimum(least + np.floor(rng.random(rows.shape, np.float32) * (most - least + 1)), most))


def count(points: Array, boundaries: Array) -> Array:
    return multithreshold(np.asarray(points, np.float64), boundaries, axis=0, threads=1)


class Groups:
    """The elements of a pair, grouped by their channel in both sites, with a few picked from each group."""

    def __init__(self, pair: Pair) -> None:
        ours, theirs = (rows.ravel() for rows in pair.rows)
        keys = ours * pair.b.chain.channels + theirs
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        lengths = np.diff(starts, append=len(keys))
        width = min(int(lengths.max()), max(_POSITIONS, 1024 // len(starts)))
        spots = np.arange(width) if width == lengths.max() else np.random.default_rng(0).integers(1 << 62, size=width)
        self.picks = order[starts[:, None] + spots % lengths[:, None]]
        self.a, self.b = ours[order[starts]], theirs[order[starts]]
        self.channel = pair.channel.ravel()[order[starts]]
        self.live = np.logical_or.reduceat(pair.live.ravel()[order], starts)

    def take(self, stack: Array) -> Array:
        """From a stack in the first site's layout to (groups, picks)."""
        picked = (
            stack[(slice(None), *np.unravel_index(self.picks, stack.shape[1:] or (1,)))]
            if stack.ndim > 1
            else stack[:, None, None]
        )
        return np.asarray(picked.transpose(1, 0, 2).reshape(len(self.picks), -1), np.float64)


@dataclass
class Probe:
    """What probing found for a pair. Arrays have a row per group, and boundaries are in the first root's units."""

    groups: Groups
    ours: Array
    theirs: Array
    gain: Array
    shift: Array  # first root = gain * second root + shift
    probed: Array
    other_sums: Array  # where the roots are sums that do not agree
    wrong: Array  # by group and step: where a reachable input beside that boundary gets another level
    fault: Flip | None
    loses_exactness: bool  # whether only the second root is subject to rounding
    tie: Flip | None  # a true difference, but within rounding


def _fit(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """Least squares `y = gain * x + shift` in each row, and the largest residual."""
    mean_x, mean_y = x.mean(axis=1, keepdims=True), y.mean(axis=1, keepdims=True)
    varies, same = np.ptp(x, axis=1) > 0, (x == y).all(axis=1)
    gain = ((x - mean_x) * (y - mean_y)).sum(axis=1) / ((x - mean_x) ** 2).sum(axis=1)
    gain = np.where(same | ~varies, 1.0, gain)[:, None]
    shift = np.where(same[:, None], 0.0, mean_y - gain * mean_x)
    return gain, shift, np.abs(gain * x + shift - y).max(axis=1, keepdims=True)


def _spacing(seen: Array) -> float:
    """The distance between neighbouring values of a root that lies on a grid, else 0."""
    span = range_of(seen)
    if span.step < span.size * _FINEST_GRID or span.low == span.high:
        return 0.0
    return span.step * float(np.gcd.reduce(((seen - seen[:, :1]) / span.step).astype(np.int64), axis=None))


def _beside(edges: Array, seen: Array, spacing: float, low: Array, high: Array, dtype: np.typing.DTypeLike) -> Array:
    """The reachable values at and just below each edge, as (groups, 2 * edges)."""
    edges = np.clip(np.nan_to_num(edges, nan=_FARTHEST), low, high)
    if not spacing:
        at = edges.astype(dtype)
        return np.asarray(np.clip(np.hstack([at, np.nextafter(at, at.dtype.type(-np.inf))]), low, high))
    anchor = seen[:, :1]
    steps = np.ceil((edges - anchor) / spacing)
    first, last = np.ceil((low - anchor) / spacing), np.floor((high - anchor) / spacing)
    return np.asarray(anchor + spacing * np.clip(np.hstack([steps, steps - 1]), first, last))


@np.errstate(all="ignore")
def probe(pair: Pair, groups: Groups, roots: Sequence[Root], seen: Sequence[Array], allowed: Array | None) -> Probe:
    """`seen` is both roots, and `allowed` the first site's rounding allowance, each as (groups, picks)."""
    (a, b), rows = roots, (groups.a, groups.b)
    finite = np.isfinite(seen[0] + seen[1]).all(axis=1)
    seen_a, seen_b = (np.where(finite[:, None], values, 0) for values in seen)
    gain, shift, residual = _fit(seen_b, seen_a)
    size = np.abs(seen_a).max(axis=1, keepdims=True)
    real = np.promote_types(pair.a.x.dtype.numpy(), np.float16)  # type: ignore[union-attr]
    noise = 1e-9 if a.is_exact and b.is_exact else max(_NOISE, 8 * unit(real))
    varies = [np.ptp(values, axis=1) > 0 for values in (seen_a, seen_b)]
    related = groups.live & finite & (residual <= noise * size)[:, 0] & (varies[0] == varies[1])
    gain = np.where(gain == 0, 1.0, gain)

    # The reachable roots, in the first one's units. A root that never moved is probed only where it stood.
    ends_b = np.sort(gain * np.stack([b.low, b.high], axis=1)[groups.b] + shift, axis=1)
    slack = 1e-9 * size + 2 * residual
    low = np.maximum(a.low[groups.a, None], ends_b[:, :1] - slack)
    high = np.minimum(a.high[groups.a, None], ends_b[:, 1:] + slack)
    low, high = (np.where(varies[0][:, None], end, seen_a[:, :1]) for end in (low, high))
    stuck = [np.equal(*root.level_span())[row] for root, row in zip(roots, rows, strict=True)]

    ours, table_b = a.boundaries[groups.a], b.boundaries[groups.b]
    early, late = _widened(a, groups, allowed)
    theirs = gain * table_b + shift
    spacing_a, spacing_b = _spacing(seen_a), _spacing(seen_b)
    if spacing_b:  # thresholds on a grid may have been rounded to it, so keep to that grid
        ends = np.sort((np.hstack([low - slack, high + slack]) - shift) / gain, axis=1)
        edges = np.hstack([table_b, (early - shift) / gain, (late - shift) / gain])
        points_b = _beside(edges, seen_b, spacing_b, ends[:, :1], ends[:, 1:], real)
        points = gain * points_b + shift
    else:
        points = _beside(np.hstack([theirs, early, late]), seen_a, spacing_a, low, high, real)
        points_b = (points - shift) / gain
    certain = residual == 0
    if spacing_a and spacing_b:
        points = seen_a[:, :1] + spacing_a * np.rint((points - seen_a[:, :1]) / spacing_a)
        certain = np.ones_like(certain)
    spread = np.maximum(seen_a.std(axis=1, keepdims=True), 1e-300)
    doubt = np.where(certain, 0, 2 * residual * (1 + np.abs(points - seen_a.mean(axis=1, keepdims=True)) / spread))

    found, nominal = count(points_b, table_b) - pair.offset, count(points, ours)
    beyond = ((found < count(points - doubt, late)) | (found > count(points + doubt, early))) & related[:, None]
    ties = (found != nominal) & ~beyond & certain & related[:, None]
    wrong = np.zeros(ours.shape, bool)
    at = np.nonzero(beyond)
    wrong[at[0], np.clip(np.minimum(found[at], nominal[at]), 0, pair.a.steps - 1).astype(np.intp)] = True

    def first(chosen: Array) -> Flip | None:
        if not chosen.any():
            return None
        group, k = np.unravel_index(chosen.argmax(), chosen.shape)
        root = np.full((len(a.signs), 1), points[group, k], real) * a.signs[:, None].astype(real)
        x = float(pair.a.chain.apply(root)[groups.a[group], 0])
        return Flip(None, int(groups.channel[group]), x, int(nominal[group, k]), int(found[group, k]))

    both_stuck = stuck[0] & stuck[1] & (a.level_span()[0][groups.a] + pair.offset == b.level_span()[0][groups.b])
    probed = (related & (varies[0] | stuck[0])) | both_stuck | ~groups.live
    other_sums = finite & ~related & ~probed & (a.is_sum and b.is_sum)
    return Probe(
        groups,
        ours,
        theirs,
        gain,
        shift,
        probed,
        other_sums,
        wrong,
        first(beyond),
        a.is_exact and not b.is_exact,
        first(ties),
    )


def _widened(root: Root, groups: Groups, allowed: Array | None) -> tuple[Array, Array]:
    """The earliest and the latest that rounding could put each boundary."""
    if allowed is None:
        return root.boundaries[groups.a], root.boundaries[groups.a]
    chain, table = root.site.chain, root.site.stairs.thresholds.astype(np.float64)
    margin = np.zeros(chain.channels)
    np.maximum.at(margin, groups.a, np.nan_to_num(allowed, posinf=0).max(axis=1))
    # The allowance was measured near the samples; far boundaries round in proportion to their own size.
    own = unit(root.site.x.dtype.numpy()) * (1 + len(chain.arithmetic)) * np.nan_to_num(np.abs(table), posinf=0)  # type: ignore[union-attr]
    early, late = (chain.pull_back(table + side * (margin[:, None] + own)) for side in (-1, 1))
    return early.astype(np.float64)[groups.a], late.astype(np.float64)[groups.a]

"""A site as a step function of its root: the sum in front of its per-channel arithmetic."""

import numpy as np

from mtop.graph.values import dtype_of, rank, standard_op
from mtop.kernels.base import Array
from mtop.kernels.threshold.function import multithreshold
from mtop.ops.ranges import PRODUCTS
from mtop.verification.align import Pair
from mtop.verification.rounding import unit
from mtop.verification.sites import Site, Subject

NOISE = 2e-5  # of a float32 sum's size: far above its rounding, and below one wrong weight
FARTHEST = 1e30
_POSITIONS = 16  # elements of each channel that are looked at in each sample


def count(points: Array, boundaries: Array) -> Array:
    """The level of each point, with a row of points for each row of boundaries."""
    return multithreshold(np.asarray(points, np.float64), boundaries, axis=0, threads=1)


class Root:
    """`value` is the chain's root, signed so that the levels rise with it, and arranged like the site."""

    def __init__(self, subject: Subject, site: Site) -> None:
        self.site, chain = site, site.chain
        self.dtype = np.promote_types(dtype_of(site.x), np.float16)
        directions = chain.directions() if chain.links else np.ones(chain.channels, self.dtype)
        self.signs = np.where(directions == 0, self.dtype.type(1), directions)
        self.value = chain.rebuild(subject.editor.at(None), self.signs)
        self.boundaries = chain.pull_back(site.stairs.thresholds).astype(np.float64)
        node, span = chain.root.producer(), subject.ranges[chain.root]
        self.is_sum, self.is_exact = standard_op(node) in PRODUCTS, span.step > 0
        ends = np.array([[span.low], [span.high]])
        if node is not None and self.is_sum and (bounds := subject.ranges.channel_bounds(node)):
            ends = np.array(bounds[:2])
            if chain.root_axis != bounds[2] % (rank(chain.root) or 1):
                ends = np.array([[bounds[0].min()], [bounds[1].max()]])
            ends += np.array([[-1], [1]]) * (0 if self.is_exact else NOISE * np.abs(ends).sum(axis=0))
        # By channel: the least and greatest reachable value, and level.
        self.span = np.sort(np.clip(ends, -FARTHEST, FARTHEST) * self.signs, axis=0).T
        self.level_span = count(self.span, self.boundaries).astype(np.float32)

    def random_levels(self, rng: np.random.Generator) -> Array:
        rows = self.site.channel_grid(chained=True)
        least, most = self.level_span[rows, 0], self.level_span[rows, 1]
        return np.asarray(np.minimum(least + np.floor(rng.random(rows.shape, np.float32) * (most - least + 1)), most))

    def site_input(self, channel: int, value: float) -> float:
        x = (self.signs * self.dtype.type(value))[:, None]
        return float(self.site.chain.apply(x)[channel, 0])

    def widened(self, margin: Array | None) -> tuple[Array, Array]:
        """The earliest and the latest that each boundary could lie, given each channel's rounding allowance."""
        if margin is None:
            return self.boundaries, self.boundaries
        chain, table = self.site.chain, self.site.stairs.thresholds.astype(np.float64)
        # The allowance was measured near the samples; far boundaries round in proportion to their own size.
        own = unit(self.dtype) * (1 + len(chain.arithmetic)) * np.nan_to_num(np.abs(table), posinf=0)
        early, late = (chain.pull_back(table + side * (margin[:, None] + own)) for side in (-1, 1))
        return early.astype(np.float64), late.astype(np.float64)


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
        self._picks = np.unravel_index(order[starts[:, None] + spots % lengths[:, None]], pair.a.shape or (1,))
        # By group: its row in either site, the channel to report, and whether it can reach an output.
        self.a, self.b, self.channel = (rows[order[starts]] for rows in (ours, theirs, pair.channel.ravel()))
        self.live = np.logical_or.reduceat(pair.live.ravel()[order], starts)

    def take(self, stack: Array) -> Array:
        """From a stack in the first site's layout to (groups, picks)."""
        picked = (stack if stack.ndim > 1 else stack[:, None])[(slice(None), *self._picks)]
        return np.asarray(picked.transpose(1, 0, 2).reshape(len(self.a), -1), np.float64)

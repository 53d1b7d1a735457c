"""Pair the activations of two graphs by their place in the graph and by their values, never by name."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtop.graph.values import inverse
from mtop.kernels.base import Array
from mtop.verification.binding import for_inputs, squeezed
from mtop.verification.sites import Site, Subject

_CONVINCING = 0.9  # correlation of levels
_MOST_SKIPPED = 3  # activations in a row that have no partner
_MOST_RERUNS = 12
_MOST_PERMUTED_AXES = 5
_SCORED_ELEMENTS = 20_000


@dataclass(frozen=True, eq=False)
class Pair:
    """Two sites that hold the same levels, but for `offset`, once each is transposed and flattened."""

    a: Site
    b: Site
    perm_a: tuple[int, ...]  # of the axes that are longer than 1
    perm_b: tuple[int, ...]
    offset: int = 0
    # If the levels were too even to tell the layouts apart: levels that are the same in all that fitted.
    safe_levels: Array | None = None

    def like_a(self, stack: Array) -> Array:
        """A stack in the second site's layout, rearranged into the first's."""
        return _rearranged(stack, self.b, self.perm_b, self.a, self.perm_a)

    def like_b(self, stack: Array) -> Array:
        return _rearranged(stack, self.a, self.perm_a, self.b, self.perm_b)

    @functools.cached_property
    def live(self) -> Array:
        """In the first site's layout: the elements that can reach an output of either graph."""
        return np.asarray(self.a.live | self.like_a(self.b.live[None])[0, ...])

    @functools.cached_property
    def rows(self) -> tuple[Array, Array]:
        """In the first site's layout: each element's row in the chain of either site."""
        return self.a.channel_grid(chained=True), self.like_a(self.b.channel_grid(chained=True)[None])[0, ...]

    @property
    def channel(self) -> Array:
        """The rows of the site that tells more channels apart."""
        return self.rows[self.b.chain.channels > self.a.chain.channels]

    def forced(self, levels: Array, x: Array | None = None) -> Array:
        """What the second site gives at the first one's levels, or NaN where both would pass that on from x."""
        values = np.ascontiguousarray(self.b.values(self.like_b(levels + self.offset)))
        if x is not None and self.a.keeps_nan and self.b.keeps_nan:
            values[self.like_b(x != x)] = np.nan
        return values


def _rearranged(stack: Array, source: Site, perm: Sequence[int], target: Site, target_perm: Sequence[int]) -> Array:
    flat = stack.reshape(len(stack), *squeezed(source.shape)).transpose(0, *(k + 1 for k in perm))
    turned = flat.reshape(len(stack), *(squeezed(target.shape)[k] for k in target_perm))
    return turned.transpose(0, *(k + 1 for k in inverse(target_perm))).reshape(len(stack), *target.shape)


class _Match(NamedTuple):
    correlation: float
    equal: float
    pair: Pair


def _layouts(a: Site, b: Site) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The likeliest first: those that keep the most axes in order."""

    def perms(size: int) -> list[tuple[int, ...]]:
        every = itertools.permutations(range(size)) if size <= _MOST_PERMUTED_AXES else [tuple(range(size))]
        return sorted(every, key=lambda perm: sum(m + 1 != n for m, n in itertools.pairwise(perm)))

    ours, theirs = squeezed(a.shape), squeezed(b.shape)
    plain_a, plain_b = tuple(range(len(ours))), tuple(range(len(theirs)))
    same_axes = sorted(ours) == sorted(theirs)
    yield from ((perm, plain_b) for perm in perms(len(ours)) if not same_axes or tuple(ours[k] for k in perm) == theirs)
    if not same_axes:
        yield from ((plain_a, perm) for perm in perms(len(theirs))[1:])
    elif ours != theirs:
        yield plain_a, plain_b


def _match(a: Site, b: Site, ours: Array, theirs: Array) -> _Match:
    """The layout in which two sites agree best."""
    picks = (
        np.random.default_rng(0).integers(ours.size, size=_SCORED_ELEMENTS) if ours.size > _SCORED_ELEMENTS else None
    )
    where = np.unravel_index(np.arange(ours.size) if picks is None else picks, ours.shape)
    live = np.broadcast_to(a.live, ours.shape)[where]  # a channel that nothing reads may hold anything
    where = tuple(index[live] for index in where) if live.any() else where
    x, matches = ours[where].astype(np.float64), []
    for perms in _layouts(a, b):
        y = Pair(a, b, *perms).like_a(theirs)[where].astype(np.float64)
        offset = 0 if a.steps == b.steps else int(np.median(y - x))
        equal, spread = float((y - offset == x).mean()), x.std() * y.std()
        correlation = 1.0 if equal == 1 else float(((x - x.mean()) * y).mean() / spread) if spread else 0.0
        matches.append(_Match(correlation, equal, Pair(a, b, *perms, offset)))
    best, places = max(matches, key=lambda m: m.correlation + m.equal), np.arange(b.size).reshape(1, *b.shape)
    rivals = (m.pair for m in matches if m is not best and m.equal == best.equal == 1)
    if any((rival.like_a(places) != best.pair.like_a(places)).any() for rival in rivals):
        return best._replace(pair=dataclasses.replace(best.pair, safe_levels=ours[0, ...]))
    return best


class _Aligner:
    def __init__(self, a: Subject, b: Subject, pilot: Sequence[Array]) -> None:
        self.a, self.b, self.pilot = a, b, for_inputs(b.network, pilot)
        self.pairs: dict[Site, Pair] = {}  # by the first site
        self.taken: set[Site] = set()
        self.order = {site: k for k, site in enumerate(b.sites)}
        self.children: dict[Site | int, list[Site]] = {}
        for site in b.sites:
            for parent in site.parents:
                self.children.setdefault(parent, []).append(site)
        self.siblings: dict[frozenset[Site | int], list[Site]] = {}
        for site in a.sites:
            self.siblings.setdefault(site.parents, []).append(site)
        self.levels = {**self._levels(a, pilot, []), **self._levels(b, self.pilot, [])}
        self.diverged, self.reruns = False, 0

    @staticmethod
    def _levels(subject: Subject, stacks: Sequence[Array], cut: Sequence[Site]) -> dict[Site, Array]:
        taps = subject.program([site.x for site in subject.sites], cut).run_stack(stacks)
        return {site: site.levels(tap) for site, tap in zip(subject.sites, taps, strict=True)}

    def _rerun_forced(self) -> None:
        """An earlier fault garbles what follows, unless the second graph is given the first one's levels."""
        pairs = list(self.pairs.values())
        forced = [pair.forced(self.levels[pair.a]) for pair in pairs]
        self.levels.update(self._levels(self.b, [*self.pilot, *forced], [pair.b for pair in pairs]))
        self.diverged, self.reruns = False, self.reruns + 1

    def _anchors(self, site: Site) -> set[Site | int]:
        """The partners of the nearest paired sites upstream, and the inputs."""
        found: set[Site | int] = set()
        layer = set(site.parents)
        for _ in range(_MOST_SKIPPED + 1):
            found |= {
                p if isinstance(p, int) else self.pairs[p].b for p in layer if isinstance(p, int) or p in self.pairs
            }
            layer = {up for p in layer if isinstance(p, Site) and p not in self.pairs for up in p.parents}
        return found

    def _matches(self, site: Site, anchors: set[Site | int]) -> Iterator[list[_Match]]:
        """The candidates, in groups by how many sites lie between them and the anchors."""
        layer: set[Site | int] = anchors
        for _ in range(_MOST_SKIPPED + 1):
            free = sorted({c for p in layer for c in self.children.get(p, ())} - self.taken, key=self.order.__getitem__)
            yield [_match(site, b, self.levels[site], self.levels[b]) for b in free if b.size == site.size]
            layer = set(free)

    def _convincing(self, site: Site, anchors: set[Site | int]) -> _Match | None:
        for matches in self._matches(site, anchors):
            best = max(matches, key=lambda m: (m.correlation + m.equal, m.pair.b.parents == anchors), default=None)
            if best and best.correlation >= _CONVINCING:
                return best
        return None

    def _by_place(self, site: Site, anchors: set[Site | int]) -> _Match | None:
        """For a site so faulty that its values do not give it away: the one in the same place."""
        rivals = [other for other in self.siblings[site.parents] if other is not site and other not in self.pairs]

        def spoken_for(b: Site) -> bool:
            same_size = (other for other in rivals if other.size == b.size)
            return any(_match(o, b, self.levels[o], self.levels[b]).correlation >= _CONVINCING for o in same_size)

        matches = [
            m for m in next(self._matches(site, anchors)) if m.pair.b.parents == anchors and not spoken_for(m.pair.b)
        ]
        return max(matches, key=lambda m: m.correlation + m.equal, default=None)

    def run(self, by_place: bool) -> list[Pair]:
        for site in self.a.sites:
            anchors = self._anchors(site)
            match = self._convincing(site, anchors)
            if match is None and self.diverged and self.reruns < _MOST_RERUNS:
                self._rerun_forced()
                match = self._convincing(site, anchors)
            match = match or (self._by_place(site, anchors) if by_place else None)
            if match:
                self.pairs[site] = match.pair
                self.taken.add(match.pair.b)
                self.diverged |= match.equal < 1
        return list(self.pairs.values())


def align(a: Subject, b: Subject, pilot: Sequence[Array], outputs_agree: bool) -> list[Pair]:
    """`pilot` is a few stacked samples. If the outputs agree on them, sites with unlike levels are no pair."""
    return _Aligner(a, b, pilot).run(by_place=not outputs_agree) if a.sites and b.sites else []

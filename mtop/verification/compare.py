"""Run samples through both graphs, and sort every difference into rounding or fault."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mtop.graph.values import static_shape
from mtop.kernels.base import Array
from mtop.kernels.jit.threads import in_order
from mtop.runtime.program import Program
from mtop.verification.align import Pair
from mtop.verification.binding import for_inputs
from mtop.verification.inputs import Source
from mtop.verification.outputs import Mismatch, Tolerance, same_shape, unequal
from mtop.verification.rounding import Allowances
from mtop.verification.sites import Site, Subject


class Flip(NamedTuple):
    """One element whose level differs. `x` is the first site's input; `sample` is None for a probe."""

    sample: int | None
    channel: int
    x: float
    ours: int
    theirs: int


@dataclass
class Flips:
    """The level differences of one pair, with the original's levels forced into all that comes before it."""

    reached: Array  # by channel and level
    rounding: int = 0
    faults: int = 0
    first_rounding: Flip | None = None
    first_fault: Flip | None = None
    unread: bool = False  # whether levels differ in elements that reach no output

    def add(self, later: "Flips") -> None:
        self.reached |= later.reached
        self.unread |= later.unread
        self.rounding, self.faults = self.rounding + later.rounding, self.faults + later.faults
        self.first_rounding = self.first_rounding or later.first_rounding
        self.first_fault = self.first_fault or later.first_fault


@dataclass
class OutputTally:
    first: Array  # the original's value in the first sample
    varies: bool = False
    differing: int = 0  # samples that are not equal when both graphs run freely
    largest: float = 0.0
    mismatch: Mismatch | None = None

    def add(self, later: "OutputTally") -> None:
        same = self.first.shape == later.first.shape and not unequal(self.first, later.first).any()
        self.varies |= later.varies or not same
        self.differing, self.largest = self.differing + later.differing, max(self.largest, later.largest)
        self.mismatch = self.mismatch or later.mismatch


@dataclass
class Tally:
    flips: list[Flips]
    outputs: list[OutputTally] = field(default_factory=list)
    samples: int = 0
    failing: int = 0  # samples with a fault
    flipping: int = 0  # samples with any level difference
    top1_changed: int | None = None

    def add(self, later: "Tally") -> None:
        for ours, theirs in zip(self.flips, later.flips, strict=True):
            ours.add(theirs)
        for output, more in zip(self.outputs, later.outputs, strict=True):
            output.add(more)
        self.samples, self.failing = self.samples + later.samples, self.failing + later.failing
        self.flipping += later.flipping
        if self.top1_changed is not None:
            self.top1_changed += later.top1_changed or 0


class Comparison:
    def __init__(self, a: Subject, b: Subject, pairs: Sequence[Pair], tolerances: Sequence[Tolerance]) -> None:
        self.a, self.b, self.pairs, self.tolerances = a, b, list(pairs), tolerances
        self.ends = [subject.network.outputs[: len(tolerances)] for subject in (a, b)]
        self._ours = a.program([*(pair.a.x for pair in pairs), *self.ends[0]])
        self._theirs = b.program([*(pair.b.x for pair in pairs), *self.ends[1]])
        self._forced = b.program([*(pair.b.x for pair in pairs), *self.ends[1]], [pair.b for pair in pairs])
        self._lock = threading.Lock()

    @functools.cached_property
    def allowances(self) -> Allowances:
        return Allowances(self.a, [pair.a for pair in self.pairs])

    @functools.cached_property
    def _allowance_program(self) -> tuple[list[Site], Program | None]:
        bounds = {site: value for site, value in self.allowances.of.items() if value is not None}
        return list(bounds), self.a.program(list(bounds.values())) if bounds else None

    def _allowed(self, stacks: Sequence[Array]) -> dict[Site, Array]:
        with self._lock, self.a.network.lock:
            sites, program = self._allowance_program
        return dict(zip(sites, program.run_stack(stacks), strict=True)) if program else {}

    def run(self, source: Source, threads: int, advance: Callable[[int], None]) -> Tally:
        stackable = all(static_shape(value) is not None for ends in self.ends for value in ends)
        size = min(self._ours.chunk, self._theirs.chunk, max(1, source.count // 4), 256) if stackable else 1

        def compare(begin: int) -> Tally:
            return self._chunk(begin, source.take(begin, begin + size))

        total = None
        for tally in in_order(compare, range(0, source.count, size), threads):
            advance(tally.samples)
            if total is not None:
                total.add(tally)
            total = total or tally
        assert total is not None
        return total

    def _chunk(self, begin: int, stacks: list[Array]) -> Tally:
        pairs, inputs = self.pairs, for_inputs(self.b.network, stacks)
        ours, free = self._ours.run_stack(stacks), self._theirs.run_stack(inputs)
        levels = [pair.a.levels(x) for pair, x in zip(pairs, ours, strict=False)]
        tally = Tally([self._coverage(k, found) for k, found in enumerate(levels)], samples=len(ours[-1]))
        failing, flipping = np.zeros((2, tally.samples), bool)
        theirs = free
        if not all(np.array_equal(levels[k], _levels(pair, free[k])) for k, pair in enumerate(pairs)):
            forced = [pair.forced(found, x) for pair, found, x in zip(pairs, levels, ours, strict=False)]
            theirs = self._forced.run_stack([*inputs, *forced])
            allowed = functools.cache(lambda: self._allowed(stacks))
            for k, pair in enumerate(pairs):
                found = _levels(pair, theirs[k])
                differ = found != levels[k]
                where = np.unravel_index(np.flatnonzero(differ & pair.live), found.shape)
                tally.flips[k].unread = int(np.count_nonzero(differ)) > len(where[0])
                if len(where[0]):
                    faulty = self._sort(
                        k, tally.flips[k], begin, where, ours[k], levels[k], found, allowed().get(pair.a)
                    )
                    flipping[where[0]], failing[where[0][faulty]] = True, True
        for k, tolerance in enumerate(self.tolerances):
            at = len(pairs) + k
            bad, mismatch = tolerance.check(k, begin, ours[at], theirs[at])
            tally.outputs.append(tally_output(ours[at], free[at], mismatch))
            failing |= bad
        tally.failing, tally.flipping = int(failing.sum()), int(flipping.sum())
        tally.top1_changed = top1_changes(ours[len(pairs)], free[len(pairs)])
        return tally

    def _coverage(self, k: int, levels: Array) -> Flips:
        pair = self.pairs[k]
        reached = np.zeros((max(pair.a.chain.channels, pair.b.chain.channels), pair.a.steps + 1), bool)
        reached.ravel()[levels.astype(np.intp) + pair.channel * reached.shape[1]] = True
        return Flips(reached)

    def _sort(
        self,
        k: int,
        flips: Flips,
        begin: int,
        where: tuple[Array, ...],
        inputs: Array,
        levels: Array,
        found: Array,
        allowed: Array | None,
    ) -> Array:
        """Count the flips at `where`. One is rounding if the boundary that it crosses lies within the allowance."""
        site, x = self.pairs[k].a, inputs[where].astype(np.float64)
        ours, theirs = levels[where].astype(np.intp), found[where].astype(np.intp)
        crossed = np.where(theirs > ours, theirs - 1, theirs)
        boundary = site.stairs.thresholds[site.channel_grid()[where[1:]], np.clip(crossed, 0, site.steps - 1)]
        faulty = (crossed < 0) | (crossed >= site.steps) | (allowed is None)
        if allowed is not None:
            with np.errstate(invalid="ignore"):
                faulty |= ~(np.abs(x - boundary) <= np.broadcast_to(allowed, inputs.shape)[where])
        channels = np.broadcast_to(self.pairs[k].channel[where[1:]], x.shape)

        def first(chosen: Array) -> Flip | None:
            n = int(chosen.argmax())
            return (
                Flip(begin + int(where[0][n]), int(channels[n]), float(x[n]), int(ours[n]), int(theirs[n]))
                if chosen[n]
                else None
            )

        flips.faults, flips.rounding = int(faulty.sum()), int((~faulty).sum())
        flips.first_fault, flips.first_rounding = first(faulty), first(~faulty)
        return np.asarray(faulty)


def _levels(pair: Pair, stack: Array) -> Array:
    """The second site's levels, as the first site counts and arranges them."""
    levels = pair.like_a(pair.b.levels(stack))
    return levels - pair.offset if pair.offset else levels


def tally_output(ours: Array, theirs: Array, mismatch: Mismatch | None) -> OutputTally:
    tally = OutputTally(ours[0, ...], bool(unequal(ours, ours[:1]).any()), len(ours), np.inf, mismatch)
    if same_shape(ours, theirs):
        a, b = ours.reshape(len(ours), -1), theirs.reshape(len(ours), -1)
        differ = unequal(a, b)
        gaps = np.abs(a[differ].astype(np.float64) - b[differ].astype(np.float64))
        tally.differing, tally.largest = (
            int(differ.any(axis=1).sum()),
            float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0)),
        )
    return tally


def top1_changes(ours: Array, theirs: Array) -> int | None:
    """None unless the output looks like one score per class."""
    if (
        ours.dtype.kind != "f"
        or sum(n > 1 for n in ours.shape[1:]) != 1
        or not ours.size
        or not same_shape(ours, theirs)
    ):
        return None
    return int((ours.reshape(len(ours), -1).argmax(axis=1) != theirs.reshape(len(ours), -1).argmax(axis=1)).sum())

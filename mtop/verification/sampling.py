"""Run samples through both graphs, unedited, and sort every difference into rounding or fault.

Where levels differ, the second graph runs again on the original's levels, so that a flip cannot hide a later fault.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mtop.analysis.stairs import differ
from mtop.analysis.terms import Layer
from mtop.kernels.base import Array
from mtop.kernels.process import cached, lock_renewed_by_fork
from mtop.verification.endings import Ends
from mtop.verification.noise import noise_of
from mtop.verification.outputs import Mismatch, OutputTally, Tolerance, same_shape, top1_changes
from mtop.verification.proof.findings import Findings
from mtop.verification.proof.functions import within_rounding
from mtop.verification.proof.matching import Pairing
from mtop.verification.runs import Run, Runner
from mtop.verification.subject import Levels, flat_rows

_NOISE_MARGIN = 4  # over the usual rounding of a sum
_MOST_REAL_NOISE = 2.0**-16  # of a sample's largest root: however ill-conditioned, more is no longer rounding
_MOST_COUNTED_LEVELS = 1 << 22


class Flip(NamedTuple):
    """An element whose number differs, in the original's terms. `sample` is None if only analysis found it."""

    sample: int | None
    pairing: Pairing
    place: int  # in the pairing
    ours: float
    theirs: float
    root: float  # the original's, if it is known


@dataclass
class Flips:
    """The differences of one pairing, with the original's levels forced into all that comes before it."""

    reached: Array  # by channel and level
    rounding: int = 0
    ordinary: int = 0  # those of `rounding` that lie in ordinary samples
    faults: int = 0
    first_rounding: Flip | None = None
    first_fault: Flip | None = None

    def add(self, later: "Flips") -> None:
        self.reached |= later.reached
        self.rounding, self.faults = self.rounding + later.rounding, self.faults + later.faults
        self.ordinary += later.ordinary
        self.first_rounding = self.first_rounding or later.first_rounding
        self.first_fault = self.first_fault or later.first_fault


@dataclass
class Tally:
    flips: dict[Pairing, Flips] = field(default_factory=dict)
    outputs: list[OutputTally] = field(default_factory=list)
    samples: int = 0
    ordinary: int = 0
    differing: int = 0  # samples with another level or label, or an output past its tolerance
    top1_changed: int | None = None

    def add(self, later: "Tally") -> "Tally":
        if not self.samples:
            return later
        for pairing, flips in self.flips.items():
            flips.add(later.flips[pairing])
        for output, more in zip(self.outputs, later.outputs, strict=True):
            output.add(more)
        self.samples, self.ordinary = self.samples + later.samples, self.ordinary + later.ordinary
        self.differing += later.differing
        if self.top1_changed is not None:
            self.top1_changed += later.top1_changed or 0
        return self


class _Levels:
    """A pairing of two layers that have levels."""

    def __init__(self, pairing: Pairing, a: Layer, b: Layer, findings: Findings) -> None:
        self.pairing, self.a, self.b, self._findings = pairing, a, b, findings
        by_b = len(b.curve.rows) > len(a.curve.rows)
        rows, self.levels = flat_rows(b)[pairing.theirs] if by_b else flat_rows(a)[pairing.ours], Levels.of(a)
        self.table = max(len(a.curve.rows), len(b.curve.rows)), int(min(self.levels.steps, 2.0**62)) + 1
        counted = a.held.whole and self.table[0] * self.table[1] <= _MOST_COUNTED_LEVELS
        self._cells = (rows * self.table[1] - self.levels.lowest).astype(np.float32) if counted else None

    def reached(self, ours: Array) -> Array:
        reached = np.zeros(self.table if self._cells is not None else (self.table[0], 0), bool)
        if self._cells is not None:
            with np.errstate(invalid="ignore"):
                reached.put((ours + self._cells).astype(np.intp), True, "clip")
        return reached

    def differs(self, expected: Array, found: Array) -> Array:
        if self.a.held.whole and self.b.held.whole and not self.pairing.rescales:
            unequal = np.asarray(expected != found)
            return differ(expected, found) if unequal.any() else unequal
        with np.errstate(invalid="ignore"):
            near = np.abs(expected - found) <= 16 * self._findings.b.roundoff * (
                np.abs(found) + np.abs(self.pairing.line()[1])
            )
        return np.asarray(differ(expected, found) & ~near)

    @cached
    def live(self) -> Array:
        return self._findings.live(self.pairing)

    @cached
    def _noise(self) -> tuple[float, float]:
        return _NOISE_MARGIN * noise_of(self.a.root), _NOISE_MARGIN * noise_of(self.b.root)

    def explained(self, index: Array, roots: Array, largest: Array, ours: Array, theirs: Array) -> tuple[Array, Array]:
        """Whether rounding explains each flip, and the original's root. The arrays are columns, with b's root."""
        pairing = self.pairing
        coarsest = max(self._findings.a.roundoff_in(self.a.root), self._findings.b.roundoff_in(self.b.root))
        most = (
            np.inf
            if self.b.curve.whole and np.isfinite(sum(self._noise))
            else (_MOST_REAL_NOISE + 8 * coarsest) * largest
        )
        if pairing.comparison is None or pairing.group is None:  # all that is known is the second graph's own rounding
            doubt = self.b.curve.doubt(
                flat_rows(self.b)[pairing.theirs[index]], roots, np.minimum(2 * self._noise[1], most)
            )
            expected = pairing.factor * ours + pairing.offset
            return ((doubt.low <= expected) & (expected <= doubt.high))[:, 0], np.full(len(index), np.nan)
        found = pairing.comparison.some(pairing.group[index])
        gain, at_a = np.abs(found.groups.gain[:, None]), found.groups.to_a(roots)
        at_a = np.rint(at_a) if self.a.curve.whole and self.b.curve.whole else at_a
        noise = np.minimum(self._noise[0] + gain * self._noise[1], gain * most)
        with np.errstate(all="ignore"):
            explained, _ = within_rounding(
                self.a, self.b, found.groups, found.factor, found.offset, at_a, roots, noise, (ours, theirs)
            )
        return explained[:, 0] & (ours == ours)[:, 0] & (theirs == theirs)[:, 0], at_a[:, 0]


class Sampler:
    def __init__(
        self, findings: Findings, free: Runner, ends: Sequence[Ends], tolerances: Sequence[tuple[Tolerance, Tolerance]]
    ) -> None:
        """Each output has a tolerance for itself and one for its scores."""
        self._findings, self._free, self._ends, self._tolerances = findings, free, ends, tolerances
        self.pairs = [
            _Levels(found, found.a, found.b, findings)
            for found in findings.proof.pairings
            if isinstance(found.a, Layer) and isinstance(found.b, Layer)
            if found.a.curve.is_stepped and found.b.curve.is_stepped and findings.is_pair(found)
        ]
        self._lock = lock_renewed_by_fork()

    @cached
    def forced_layers(self) -> list[Layer]:
        """Those whose every element that matters is paired or constant."""
        findings, loose = self._findings, {}
        for layer in findings.b.stepped:
            stairs, rows = layer.curve.stairs, flat_rows(layer)
            loose[layer] = (rows >= 0) & (True if stairs is None else stairs.jumps[rows] > 0)
        for pair in self.pairs:
            loose[pair.b][pair.pairing.theirs] = False
        spoiled = {layer.value for layer, left in loose.items() if left.any() and (left & findings.b.live(layer)).any()}
        return [pair.b for pair in self.pairs if pair.b.value not in spoiled]

    @cached
    def _forced(self) -> Runner:
        return Runner(self._findings.b, self.forced_layers, with_roots=True)

    def chunk(self, begin: int, ours: Run, inputs: list[Array], is_ordinary: Callable[[Array], Array]) -> Tally:
        free = theirs = self._free.run(inputs)
        count = len(next(iter(ours.tensors.values())))
        tally = Tally(samples=count, ordinary=int(is_ordinary(begin + np.arange(count)).sum()))
        differing, agree = np.zeros(count, bool), True
        for pair in self.pairs:
            taken = pair.pairing.taken(ours.numbers[pair.a.value])
            tally.flips[pair.pairing] = Flips(pair.reached(taken))
            agree = (
                agree
                and not pair.differs(
                    pair.pairing.as_theirs(taken), pair.pairing.found(free.numbers[pair.b.value])
                ).any()
            )
        if not agree:
            theirs = self._run_forced(ours, free, inputs)
            for pair in self.pairs:
                differing[self._sort(pair, tally.flips[pair.pairing], begin, ours, theirs, is_ordinary)] = True
        for k in range(len(self._ends)):
            output, changed = self._output(k, begin, ours, free, theirs)
            tally.outputs.append(output)
            differing |= changed
        if self._ends and (relabelled := _top1(self._ends[0], ours, free)) is not None:
            tally.top1_changed = int((relabelled & differing).sum())
        tally.differing = int(differing.sum())
        return tally

    def _run_forced(self, ours: Run, free: Run, inputs: list[Array]) -> Run:
        with self._lock:
            runner = self._forced
        numbers = {layer.value: free.numbers[layer.value].copy() for layer in self.forced_layers}
        for pair in self.pairs:
            if pair.b.value in numbers:
                numbers[pair.b.value][:, pair.pairing.theirs] = pair.pairing.carried_over(ours.numbers[pair.a.value])
        return runner.run(inputs, numbers)

    def _sort(
        self, pair: _Levels, flips: Flips, begin: int, ours: Run, theirs: Run, is_ordinary: Callable[[Array], Array]
    ) -> Array:
        """Count a pairing's flips, and return their samples."""
        pairing = pair.pairing
        own, found = pairing.taken(ours.numbers[pair.a.value]), pairing.found(theirs.numbers[pair.b.value])
        differs = pair.differs(pairing.as_theirs(own), found)
        if not differs.any():
            return np.zeros(0, np.intp)
        with self._lock:
            samples, index = np.nonzero(differs & pair.live)
        if not len(samples):
            return samples
        some, position = np.unique(samples, return_inverse=True)
        roots = self._forced.roots(pair.b, theirs, some)
        largest = np.abs(np.nan_to_num(roots, posinf=0, neginf=0)).max(axis=1)[position]
        columns = roots[position, pairing.theirs[index]], largest, own[samples, index], found[samples, index]
        explained, at = pair.explained(index, *(np.asarray(column[:, None], np.float64) for column in columns))

        def first(chosen: Array) -> Flip | None:
            k = int(chosen.argmax())
            theirs = pairing.as_ours(int(index[k]), float(columns[3][k]))
            return (
                Flip(begin + int(samples[k]), pairing, int(index[k]), float(columns[2][k]), theirs, at[k])
                if chosen[k]
                else None
            )

        flips.rounding, flips.faults = int(explained.sum()), int((~explained).sum())
        flips.ordinary = int(is_ordinary(begin + samples[explained]).sum())
        flips.first_rounding, flips.first_fault = first(explained), first(~explained)
        return samples

    def _output(self, k: int, begin: int, ours: Run, free: Run, forced: Run) -> tuple[OutputTally, Array]:
        """An output's tally, and the samples in which it differs by more than its tolerance."""
        ends, (of_output, of_scores) = self._ends[k], self._tolerances[k]
        wanted, scores = ours.tensors[ends.ours.output], ours.tensors[ends.ours.scores]
        found, unforced = (run.tensors[ends.theirs.output] for run in (forced, free))
        failing, mismatch = np.zeros(len(wanted), bool), None
        if ends.op is not None:
            failing, mismatch = of_scores.check(
                k, begin, scores, ends.aligned(scores, forced.tensors[ends.theirs.scores])
            )
            mismatch = mismatch and mismatch._replace(of_scores=True)
        if not ends.theirs.ranks:
            more, other = of_output.check(k, begin, wanted, found)
            return OutputTally.of(wanted, unforced, mismatch or other), failing | more
        wanted = ends.wanted_labels(scores).reshape(found.shape) if ends.appends_ranking else wanted
        changed = (wanted.reshape(len(found), -1) != found.reshape(len(found), -1)).any(axis=1)
        # Two scores that rounding cannot tell apart may change places. An exact tie may not.
        picked = [ends.scores_of(scores, labels) for labels in (wanted, found)]
        is_exact = self._findings.a.facts[ends.ours.scores].exact
        unexplained = changed & (is_exact | of_scores.for_any_element().excess(*picked).any(axis=1))
        tally = OutputTally.of(wanted, unforced, mismatch or _first_label(k, begin, wanted, found, unexplained))
        tally.first_tie = _first_label(k, begin, wanted, found, changed & ~unexplained)
        return tally, failing | changed


def _first_label(output: int, begin: int, wanted: Array, found: Array, chosen: Array) -> Mismatch | None:
    k = int(chosen.argmax())
    element = int((wanted[k].ravel() != found[k].ravel()).argmax())
    return Mismatch(output, begin + k, wanted[k, ...], found[k, ...], element) if chosen[k] else None


def _top1(ends: Ends, ours: Run, theirs: Run) -> Array | None:
    """Which samples get another first label, if the output is a classifier's."""
    if not ends.theirs.ranks:
        return top1_changes(ours.tensors[ends.ours.output], theirs.tensors[ends.theirs.output])
    found = theirs.tensors[ends.theirs.output]
    wanted = ends.wanted_labels(ours.tensors[ends.ours.scores])
    if not ends.appends_ranking and same_shape(ours.tensors[ends.ours.output], found):
        wanted = ours.tensors[ends.ours.output].reshape(len(found), -1)
    one_row = ends.op is not None and wanted.shape[1] == ends.op.count
    return np.asarray(wanted[:, 0] != found.reshape(len(found), -1)[:, 0]) if one_row else None

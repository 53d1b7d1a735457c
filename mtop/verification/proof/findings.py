"""What a proof amounts to: which pairs it covers, and which of its failures are faults for certain."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtop.analysis.terms import Cut, Input, Layer, Maximum, Multiplied, Opaque, Term, is_cut, upstream
from mtop.kernels.base import Array
from mtop.kernels.process import cached
from mtop.ops.kinds import Move, kind_of
from mtop.verification.endings import Ends
from mtop.verification.proof.counterparts import CONVINCING
from mtop.verification.proof.matching import Pairing, Status, is_elementwise, tolerance
from mtop.verification.proof.outputs import OutputProof
from mtop.verification.proof.prover import Proof
from mtop.verification.proof.variables import Lines, probes_of
from mtop.verification.subject import Subject, cuts_before, flat_rows, is_masked, quantizes

_AGREEING = 0.99  # the share of levels at which two layers count as a pair, with no proof
_PAST_ROUNDING = 16  # times the tolerance of real fingerprints
_MOST_BYPASSED = 4


class Departure(NamedTuple):
    """A layer that only one graph has, and a root at which it gives `number` where the other has `straight`."""

    layer: Layer
    in_original: bool
    row: int
    root: float
    number: float
    straight: float


@dataclass
class Findings:
    proof: Proof
    ends: Sequence[Ends]
    outputs: Sequence[OutputProof]
    departure: Departure | None = None
    fails_when_large: bool = False  # whether all agrees, but very large values could hide or make a difference
    distrusted: frozenset[Cut] = frozenset()  # those that count as unpaired, whatever they were paired with

    @property
    def a(self) -> Subject:
        return self.proof.original.side.subject

    @property
    def b(self) -> Subject:
        return self.proof.side.subject

    def scores(self, k: int) -> tuple[Term, Term]:
        """What is compared of an output."""
        return self.a.terms[self.ends[k].ours.scores], self.b.terms[self.ends[k].theirs.scores]

    @cached
    def compared(self) -> set[Term]:
        """Everything but the last ops, which are looked through."""
        return set(upstream([term for k in range(len(self.ends)) for term in self.scores(k)]))

    def live(self, found: Pairing) -> Array:
        return np.asarray(self.a.live(found.a)[found.ours] | self.b.live(found.b)[found.theirs])

    @cached
    def failed(self) -> list[Pairing]:
        """The pairings that are not proved, and matter."""
        unproved = (found for found in self.proof.pairings if found.status > Status.PROVED)
        return [found for found in unproved if found.b in self.compared and self.live(found).any()]

    @cached
    def lone_nan_sources(self) -> set[Cut]:
        """The cuts that may turn numbers into NaN at an element with no partner. NaN gets past a zero weight."""
        sources = [cut for subject in (self.a, self.b) for cut in subject.cuts if _may_make_nan(cut)]
        covered = (
            self._covered(found for found in self.proof.pairings if found.status == Status.PROVED) if sources else {}
        )
        return {cut for cut in sources if not covered[cut].all()} & self.compared

    def _covered(self, pairings: Iterable[Pairing]) -> dict[Cut, Array]:
        """For each cut's elements: whether they need no partner, or have one in these."""
        covered = {cut: self.proof.outcomes[cut].settled.copy() for cut in self.b.cuts}
        for cut in self.a.cuts:
            covered[cut] = np.ones(cut.size, bool)
            covered[cut][self.proof.original.outcomes[cut].alone] = False
        for found in pairings:
            covered[found.a][found.ours] = covered[found.b][found.theirs] = True
        return covered

    @cached
    def proved(self) -> bool:
        same_count = len(self.a.endings) == len(self.b.endings)
        fails = self.departure or self.failed or self.fails_when_large or self.lone_nan_sources
        return same_count and not fails and all(output.proved for output in self.outputs)

    def is_pair(self, found: Pairing) -> bool:
        """Whether there is evidence that these elements are counterparts."""
        if found.b in self.distrusted:
            return False
        return found.status != Status.OTHER_ROOT or found.likeness >= CONVINCING or found.agreeing >= _AGREEING

    @cached
    def unpaired(self) -> set[Cut]:
        """The cuts of either graph that change something, and lack a partner for it."""
        if self.proved or self.fails_when_large:
            return set()
        covered = self._covered(filter(self.is_pair, self.proof.pairings))
        lacking = {cut for one in (self.a, self.b) for cut in one.cuts if (one.live(cut) & ~covered[cut]).any()}
        return (lacking | {cut for cut in self.lone_nan_sources if not covered[cut].all()}) & self.compared

    def is_sure_of(self, ours: Term, theirs: Term) -> bool:
        """Whether two polynomials that disagree at random points must disagree on some inputs."""
        sources = {*cuts_before(ours), *cuts_before(theirs)}
        doubtful = {cut for found in self.failed if not self.is_pair(found) for cut in (found.a, found.b)}
        return sources.isdisjoint(self.unpaired | doubtful) and _build(ours) == _build(theirs)

    def is_fault(self, found: Pairing) -> bool:
        if found.status < Status.OTHER_FUNCTION or found not in self.failed or not self.is_pair(found):
            return False
        if not is_elementwise(found.a):
            return False
        roots = roots_of(found)
        if found.status == Status.OTHER_FUNCTION:  # an op in front that was only paired by place may hold a scale
            return not any(isinstance(cut, Opaque) and cut in self.unpaired for cut in cuts_before(*roots))
        if not self.is_sure_of(*roots):
            return False
        old, new, live = self.proof.original.side, self.proof.side, self.live(found)
        ours, theirs = old.variables.fingerprints(found.a), new.variables.fingerprints(found.b)  # type: ignore[arg-type]
        whole = all(cut.operands[0].term.held.whole and isinstance(cut, Layer) for cut in (found.a, found.b))
        angles = ours.angles(found.ours[live], theirs, found.theirs[live])
        return bool((angles > _PAST_ROUNDING * tolerance(old, roots[0], new, roots[1], whole)).any())

    def is_output_fault(self, k: int) -> bool:
        return self.outputs[k].fails and self.is_sure_of(*self.scores(k))

    @cached
    def has_fault(self) -> bool:
        return any(map(self.is_fault, self.failed)) or any(map(self.is_output_fault, range(len(self.outputs))))

    def lone_layers(self) -> list[tuple[Layer, bool]]:
        """In each graph, the first layer that has no partner with its root, and whether that is the original."""
        matched = {
            cut for found in self.proof.pairings if found.status < Status.OTHER_ROOT for cut in (found.a, found.b)
        }
        lone = []
        for subject, outcomes in ((self.a, self.proof.original.outcomes), (self.b, self.proof.outcomes)):
            changing = (cut for cut in subject.cuts if cut not in matched and not outcomes[cut].settled.all())
            first = next((cut for cut in changing if len(outcomes[cut].alone) or subject is self.b), None)
            if isinstance(first, Layer):
                lone.append((first, subject is self.a))
        return lone

    @property
    def has_other_functions(self) -> bool:
        """Whether some sums agree, but what is made of them does not."""
        in_layers = any(found.status == Status.OTHER_FUNCTION for found in self.failed)
        return in_layers or any(output.other_line.any() for output in self.outputs)

    @property
    def score(self) -> int:
        """How many elements have the same root in both graphs."""
        matched = sum(len(found.ours) for found in self.proof.pairings if found.status < Status.OTHER_ROOT)
        return matched + sum(
            len(output.gain) for output in self.outputs if len(output.gain) and not output.other_sums.any()
        )


def _build(polynomial: Term) -> list[str]:
    """Its maximums and products. Spelled otherwise, they may agree on real levels but not on random variables."""
    found = []
    for term in upstream([polynomial], is_cut):
        if isinstance(term, Maximum):
            padding = kind_of(term.operands[0].term.value.producer())
            is_padded = isinstance(padding, Move) and padding.fill is not None
            found.append("maximum with constants" if is_padded or is_masked(term) else "maximum")
        elif isinstance(term, Multiplied):
            found.append("product")
    return sorted(found)


def _may_make_nan(cut: Cut) -> bool:
    return cut.held.nan and all(operand.term.held.finite for operand in cut.operands)


def roots_of(found: Pairing) -> tuple[Term, Term]:
    return found.a.operands[0].term, found.b.operands[0].term


def with_lone_layers_bypassed(findings: Findings, attempt: Callable[[frozenset[Cut]], Findings]) -> Findings:
    """Where one graph lacks a layer, what follows matches only if that layer is taken for a straight line."""
    first, bypassed = findings, frozenset[Cut]()
    for _ in range(_MOST_BYPASSED):
        if findings.proved or any(map(findings.is_fault, findings.failed)):
            break
        tries = ((layer, own, attempt(bypassed | {layer})) for layer, own in findings.lone_layers())
        helpful = (one for one in tries if one[2].score > findings.score and not one[2].has_other_functions)
        layer, in_original, better = next(helpful, (None, False, None))
        if layer is None or better is None:
            break
        live = (better.a if in_original else better.b).live(layer)
        better.departure = findings.departure or _departure(layer, in_original, live)
        if better.departure is None:
            break
        findings, bypassed = better, bypassed | {layer}
    # If other quantizers are still left over, the layer may have a partner after all.
    return first if any(map(quantizes, findings.unpaired)) else findings


def _departure(layer: Layer, in_original: bool, live: Array) -> Departure | None:
    curve, lines, points = layer.curve, Lines.nearest(layer), probes_of(layer)
    straight, doubt = lines.slope[:, None] * points + lines.intercept[:, None], curve.doubt(curve.rows, points)
    with np.errstate(invalid="ignore"):
        slack = 1e-4 * (np.abs(straight) + np.abs(lines.intercept[:, None]) + np.abs(lines.slope[:, None]))
        departs = (straight < doubt.low - slack) | (straight > doubt.high + slack)
    departs &= np.isin(curve.rows, flat_rows(layer)[live])[:, None]
    if not departs.any():
        return None
    row, k = np.unravel_index(np.where(departs, np.abs(points), np.inf).argmin(), departs.shape)
    return Departure(layer, in_original, int(row), points[row, k], doubt.nominal[row, k], straight[row, k])


def inputs_as_pairings(proof: Proof, places: Sequence[Array]) -> list[Pairing]:
    """`places` gives, for each input's elements in the second graph, the original's."""
    terms: zip[tuple[Input, Input]] = zip(
        proof.original.side.subject.terms.inputs, proof.side.subject.terms.inputs, strict=True
    )
    return [
        Pairing(a, b, ours.ravel(), np.arange(b.size), Status.PROVED, factor=float(a.held.scale / b.held.scale))
        for (a, b), ours in zip(terms, places, strict=True)
    ]

"""Give each element of the original's cuts a random variable, and each of the other graph's that of its match.

Between cuts a graph is a polynomial, and different polynomials disagree at random points. If every output then is the
same polynomial of the same variables, the graphs are the same network.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mtop.analysis.channels import channels_in
from mtop.analysis.terms import Cut, Layer, OfRows
from mtop.kernels.base import Array
from mtop.kernels.process import return_free_memory
from mtop.verification.proof.counterparts import Agreement, counterpart, nearest
from mtop.verification.proof.fingerprints import ROUNDS
from mtop.verification.proof.functions import spelled_alike
from mtop.verification.proof.matching import Pairing, Side, Status, comparable, is_elementwise, pairings
from mtop.verification.proof.rows import with_row_totals
from mtop.verification.proof.variables import Lines, Spread, Variables
from mtop.verification.subject import Subject, read_by

_MOST_RIVALS = 8  # cuts that are tried as one's counterpart


@dataclass
class Outcome:
    """What became of one cut."""

    sources: frozenset[Cut]  # the original's cuts and inputs whose variables it reads
    settled: Array  # which elements need no variable
    pairings: list[Pairing] = field(default_factory=list)
    alone: Array = field(default_factory=lambda: np.zeros(0, np.intp))  # the elements with variables of their own
    stands_for: frozenset[Cut] = frozenset()  # the cuts whose variables its own numbers hold


class Lesson(NamedTuple):
    """Elements of one of the original's cuts that were proved to need no variables of their own."""

    cut: Cut
    elements: Array
    numbers: Array
    sources: frozenset[Cut]  # whose variables those numbers may hold


class _Walk:
    """Goes through the cuts of one graph in order."""

    def __init__(self, subject: Subject, variables: Variables, bypassed: Collection[Cut]) -> None:
        self.side, self.bypassed = Side(subject, variables), bypassed
        self.outcomes: dict[Cut, Outcome] = {}

    def _start(self, cut: Cut) -> tuple[Outcome, Array, Array]:
        """Its outcome so far, its numbers as far as they are settled, and which elements may match."""
        variables = self.side.variables
        sources = frozenset[Cut]().union(*(self.outcomes[source].stands_for for source in read_by(cut)))
        numbers, settled, is_open = np.empty((ROUNDS, cut.size)), np.zeros(cut.size, bool), np.ones(cut.size, bool)
        if isinstance(cut, Layer | OfRows) and is_elementwise(cut):
            lines = Lines.nearest(cut) if isinstance(cut, Layer) and cut in self.bypassed else None
            elements, numbers[:, elements] = variables.settled(cut, lines)
            settled[elements], is_open = True, variables.fingerprints(cut).varies & (lines is None)
        return Outcome(sources, settled), numbers, is_open

    def _finish(self, cut: Cut, outcome: Outcome, numbers: Array, original: "Original") -> None:
        paired = np.zeros(cut.size, bool)
        for found in outcome.pairings:
            paired[found.theirs] = True
        outcome.alone = np.flatnonzero(~paired & ~outcome.settled)
        if len(outcome.alone) or any(found.a is cut for found in outcome.pairings):
            np.copyto(numbers, self.side.variables.fresh(cut), where=~outcome.settled)
            if isinstance(cut, OfRows):
                numbers = with_row_totals(cut, numbers, ~outcome.settled)
        partners = [original.outcomes[found.a].stands_for for found in outcome.pairings if found.a is not cut]
        passes_on = (numbers[1, outcome.settled & ~paired] != numbers[0, outcome.settled & ~paired]).any()
        own = {cut} if len(outcome.alone) else set()
        outcome.stands_for = frozenset(own).union(*partners, outcome.sources if passes_on else ())
        self.outcomes[cut], rest = outcome, np.flatnonzero(~paired)
        given = original.side.variables
        if original is self or 2 * len(rest) >= cut.size:
            self.side.variables[cut] = _with_partners(numbers, outcome.pairings, given)
        else:
            self.side.variables.derive(
                cut, functools.partial(_assembled, rest, numbers[:, rest], outcome.pairings, given)
            )


def _with_partners(numbers: Array, pairings: Sequence[Pairing], given: Variables) -> Array:
    """Fill in the numbers of a cut's elements that have a partner, which may be in the same cut."""
    for found in pairings:
        numbers[:, found.theirs] = found.carried_over(numbers if found.a is found.b else given[found.a])
    return numbers


def _assembled(rest: Array, own: Array, pairings: Sequence[Pairing], given: Variables) -> Array:
    numbers = np.empty((ROUNDS, pairings[0].b.size))
    numbers[:, rest] = own
    return _with_partners(numbers, pairings, given)


class Original(_Walk):
    """The original's variables. Elements that are provably the same share one."""

    def __init__(
        self,
        subject: Subject,
        seed: int,
        spread: Spread,
        bypassed: Collection[Cut] = (),
        lessons: Sequence[Lesson] = (),
    ) -> None:
        super().__init__(subject, Variables([seed, 0], spread), bypassed)
        self.readers: dict[Cut, list[Cut]] = {}
        self.order = {cut: k for k, cut in enumerate(subject.cuts)}
        for term in subject.terms.inputs:
            self.side.variables[term] = self.side.variables.fresh(term)
            self.outcomes[term] = Outcome(frozenset(), np.zeros(term.size, bool), stands_for=frozenset([term]))
        for cut in subject.cuts:
            outcome, numbers, is_open = self._start(cut)
            learned = [lesson for lesson in lessons if lesson.cut is cut and cut not in bypassed]
            for lesson in learned:
                needed = is_open[lesson.elements]  # a later lesson may have made the root constant
                numbers[:, lesson.elements[needed]] = lesson.numbers[:, needed]
                outcome.settled[lesson.elements[needed]] = True
            is_open &= ~outcome.settled
            twins = [
                other for other in self.near(outcome.sources, cut) if self.outcomes[other].sources == outcome.sources
            ]
            for other in (*twins, cut):
                if is_open.any():
                    found = pairings(self.side, other, self.side, cut, is_open)
                    outcome.pairings += [pairing for pairing in found if pairing.status == Status.PROVED]
            self._finish(cut, outcome, numbers, self)
            varying = (lesson.sources for lesson in learned if (lesson.numbers != lesson.numbers[0]).any())
            outcome.stands_for = outcome.stands_for.union(*varying)
            for source in outcome.sources:
                self.readers.setdefault(source, []).append(cut)

    def near(self, sources: frozenset[Cut], cut: Cut) -> list[Cut]:
        """The cuts like this one that read any of these."""
        found = {reader for source in sources for reader in self.readers.get(source, ()) if comparable(reader, cut)}
        return sorted(found, key=self.order.__getitem__)


class Proof(_Walk):
    """The other graph's variables. `inputs` are its inputs' values in each round."""

    def __init__(
        self,
        original: Original,
        subject: Subject,
        inputs: Sequence[Array],
        agreement: Agreement,
        seed: int,
        bypassed: Collection[Cut] = (),
    ) -> None:
        super().__init__(subject, Variables([seed, 1], original.side.variables.spread), bypassed)
        self.original, self._agreement = original, agreement
        self.claimed: dict[Cut, Array] = {}  # which of the original's elements have a partner
        for ours, theirs, values in zip(original.side.subject.terms.inputs, subject.terms.inputs, inputs, strict=True):
            self.side.variables[theirs] = ((values - theirs.held.bias) / theirs.held.scale).reshape(ROUNDS, -1)
            self.outcomes[theirs] = original.outcomes[ours]
        for cut in subject.cuts:
            outcome, numbers, is_open = self._start(cut)
            if cut not in bypassed:
                self._match(cut, outcome, is_open)
            self._finish(cut, outcome, numbers, original)

    @property
    def pairings(self) -> list[Pairing]:
        return [found for cut in self.side.subject.cuts for found in self.outcomes[cut].pairings]

    def release(self) -> None:
        """Free the variables, once nothing will be asked of them."""
        for side in (self.side, self.original.side):
            side.variables.clear()
        return_free_memory()

    def _accept(self, outcome: Outcome, found: Pairing) -> None:
        outcome.pairings.append(found.in_order())
        self.claimed.setdefault(found.a, np.zeros(found.a.size, bool))[found.ours] = True

    def _candidates(self, cut: Cut, outcome: Outcome) -> list[Cut]:
        def unlikeness(other: Cut) -> tuple[bool, ...]:
            same_sources = self.original.outcomes[other].sources == outcome.sources
            return not same_sources, other in self.claimed, other.size != cut.size

        near = self.original.near(outcome.sources, cut)
        return sorted((other for other in near if other not in self.original.bypassed), key=unlikeness)

    def _match(self, cut: Cut, outcome: Outcome, is_open: Array) -> None:
        candidates, rejected = self._candidates(cut, outcome), []
        for other in candidates:
            if is_open.any():
                for found in pairings(self.original.side, other, self.side, cut, is_open):
                    if found.status == Status.OTHER_FUNCTION:
                        rejected.append(found)
                    else:
                        self._accept(outcome, found)
        if outcome.settled.all():
            return  # it changes nothing
        for found in self._likeliest_first(_without_strays(rejected, outcome.pairings), outcome):
            # An element that nothing reads must not be set against one that is read, and needs no partner.
            is_unread = ~self.original.side.subject.live(found.a) & ~self._claimed(found.a)
            matters = self.side.subject.live(cut)[found.theirs] | (self._left_over(found.a) | is_unread)[found.ours]
            if (chosen := is_open[found.theirs] & matters).any():
                is_open[found.theirs[chosen]] = False
                self._accept(outcome, found.some(chosen, found.status))
        self._pair_by_place(cut, outcome, candidates)

    def _likeliest_first(self, rejected: list[Pairing], outcome: Outcome) -> Iterator[Pairing]:
        partners = {found.a for found in outcome.pairings}

        def unlikeness(found: Pairing) -> tuple[bool, bool, float]:
            faults = 0.0 if found.comparison is None else float(found.comparison.faults.mean())
            return found.a not in partners, found.a in self.claimed and found.a not in partners, faults

        rejected = [found for found in rejected if _could_be_counterparts(found.a, found.b)]
        fewest = {found.a: np.full(found.b.size, np.inf) for found in rejected}
        for found in rejected:
            fewest[found.a][found.theirs] = np.minimum(fewest[found.a][found.theirs], found.faults)
        # Of several elements with that root, those without a partner go first, and of them the most alike.
        for most_alike in (True, False):
            for found in sorted(rejected, key=unlikeness):
                alike = found.faults == fewest[found.a][found.theirs] if most_alike else True
                yield found.some(~self._claimed(found.a)[found.ours] & alike, found.status)
        yield from sorted(rejected, key=unlikeness)

    def _claimed(self, cut: Cut) -> Array:
        return self.claimed.get(cut, np.zeros(cut.size, bool))

    def _pair_by_place(self, cut: Cut, outcome: Outcome, candidates: list[Cut]) -> None:
        unpaired = (
            np.ones(cut.size, bool)
            if not isinstance(cut, Layer)
            else np.broadcast_to(cut.rows >= 0, cut.shape).flatten()
        )
        for found in outcome.pairings:
            unpaired[found.theirs] = False
        if not unpaired.any():
            return
        partners = list(dict.fromkeys(found.a for found in outcome.pairings))
        lacks_partners = (unpaired & ~outcome.settled & self.side.subject.live(cut)).any()
        if not lacks_partners:  # what is left over of a partner by chance may belong to a later cut
            matched = {one: sum(len(found.ours) for found in outcome.pairings if found.a is one) for one in partners}
            partners = [one for one in partners if matched[one] == max(matched.values()) and one.size == cut.size]
            if not any(self._left_over(one).any() for one in partners):
                return
        rivals = partners or self._unclaimed(cut, candidates) or self._unclaimed(cut, self._same_size(cut))
        tried = (
            counterpart(self.original.side, other, self._free(other), self.side, cut, unpaired, self._agreement)
            for other in rivals[:_MOST_RIVALS]
            if _could_be_counterparts(other, cut)
        )
        best = max(filter(None, tried), key=lambda found: found.likeness + found.agreeing, default=None)
        if best is None and len(partners) == 1:  # one graph has copies of the elements, as after a Resize
            wanting = unpaired & ~outcome.settled
            best = nearest(self.original.side, partners[0], self._left_over(partners[0]), self.side, cut, wanting)
        if best:
            # Elements that both graphs hold constant are no pair.
            needed = ~outcome.settled[best.theirs] | self._left_over(best.a)[best.ours]
            best.ours, best.theirs = best.ours[needed], best.theirs[needed]
            best.likeness = 1.0 if partners else best.likeness
            if needed.any():
                self._accept(outcome, best)

    def _free(self, cut: Cut) -> Array:
        present = np.broadcast_to(cut.rows >= 0, cut.shape).ravel() if isinstance(cut, Layer) else True
        return np.asarray(~self._claimed(cut) & present)

    def _left_over(self, cut: Cut) -> Array:
        """The elements of one of the original's cuts that have a variable that matters, and no partner."""
        left = np.zeros(cut.size, bool)
        left[self.original.outcomes[cut].alone] = True
        left &= ~self._claimed(cut)
        return np.asarray(left & self.original.side.subject.live(cut)) if left.any() else left

    def _unclaimed(self, cut: Cut, among: Sequence[Cut]) -> list[Cut]:
        return [other for other in among if other not in self.claimed and _could_be_counterparts(other, cut)]

    def _same_size(self, cut: Cut) -> list[Cut]:
        """Behind something that could not be paired, no cut reads the same variables."""
        return [other for other in self.original.side.subject.cuts if comparable(other, cut) and other.size == cut.size]


def _without_strays(rejected: list[Pairing], accepted: list[Pairing]) -> list[Pairing]:
    """Where most of a layer matches channel by channel, a sum from another channel means that its weights are wrong."""

    def keeps_channels(found: Pairing) -> Array:
        return np.asarray(channels_in(found.a, found.ours) == channels_in(found.b, found.theirs))

    if not rejected or len({found.a for found in accepted}) != 1:
        return rejected
    a, b = accepted[0].a, accepted[0].b
    is_most = a.size == b.size < 2 * sum(len(found.ours) for found in accepted)
    if not is_most or not all(keeps_channels(found).all() for found in accepted):
        return rejected
    kept = (found.some(keeps_channels(found), found.status) if found.a is a else found for found in rejected)
    return [found for found in kept if len(found.ours)]


def _could_be_counterparts(a: Cut, b: Cut) -> bool:
    if isinstance(a, Layer) and isinstance(b, Layer):
        return (a.curve.is_stepped and b.curve.is_stepped) or spelled_alike(a, b)
    return a.value.producer().op_type == b.value.producer().op_type  # type: ignore[union-attr]

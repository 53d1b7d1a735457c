"""From a proof and the samples to a verdict and its first difference."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mtop.analysis import terms
from mtop.analysis.channels import are_few_channels, channels_in
from mtop.analysis.terms import Cut, OfRows, Term
from mtop.graph.values import describe, name_of, origin
from mtop.kernels.process import cached
from mtop.ops.kinds import Pool, kind_of
from mtop.verification.causes import Cause
from mtop.verification.causes.levels import Boundaries, tie, why_levels_differ
from mtop.verification.causes.outputs import from_values, why_values_differ
from mtop.verification.causes.sums import Element, has_weights_of, why_sums_differ
from mtop.verification.endings import Ends
from mtop.verification.layers import PairedLayers, paired_layers
from mtop.verification.outputs import Mismatch, OutputTally
from mtop.verification.overflow import first_past_float16, wraps
from mtop.verification.proof.findings import Departure, Findings
from mtop.verification.proof.matching import Pairing, Status, is_elementwise
from mtop.verification.report import Difference, Output, Report
from mtop.verification.sampling import Flip, Sampler, Tally
from mtop.verification.subject import Levels, flat_rows, has_numbered_levels, quantizes, read_by


@dataclass
class Evidence:
    findings: Findings
    sampler: Sampler
    tally: Tally
    ends: Sequence[Ends]
    input_pairings: Callable[[], list[Pairing]]


def conclude(report: Report, evidence: Evidence, own_data: bool) -> None:
    """Fill in a report."""
    findings, tally, judge = evidence.findings, evidence.tally, _Judge(evidence)
    a, b = findings.a, findings.b
    report.layers = [pair.row() for pair in judge.layers]
    reached = [pair.reached for pair in judge.layers]
    if total := sum(cells.size for cells in reached):
        report.coverage = sum(int(cells.sum()) for cells in reached) / total
    report.near_boundaries = sum(row.near_boundaries for row in report.layers)
    for side, subject in (("original", a), ("transformed", b)):
        lone = (cut for cut in subject.cuts if cut in findings.unpaired or cut in findings.distrusted)
        lossy = (cut for cut in lone if quantizes(cut) or wraps(subject, cut) or cut in findings.distrusted)
        report.unpaired[side] = list(dict.fromkeys(cut.name for cut in lossy))
    names = [[name_of(y) for y in one.network.outputs] for one in (a, b)]
    report.outputs = output_rows(names[0], names[1], tally.outputs)
    report.differing_samples, report.top1_changed = tally.differing, tally.top1_changed
    report.proved, report.tested = findings.proved, judge.tested()
    _admit_overflows(report, findings)
    for ends in (ends for ends in evidence.ends if ends.appends_ranking):
        order = "" if ends.op and ends.op.largest else ", smallest first"
        report.changes.append(f"output {name_of(ends.theirs.output)!r} now ranks the scores{order}")

    if first := judge.first_fault():
        report.fail(first)
        return
    if first := judge.frequent_flips():
        report.verdict, report.first = "different", first
        return
    report.first = judge.first_flip()
    report.verdict = "rounding" if report.first else plain_verdict(tally.outputs)
    for pair in judge.layers:
        if pair.breaks_input_ties and not pair.rounding:
            report.notes.append(f"{pair.b.name} breaks the input's ties differently; no sample hit them")
    if unread := [
        found.b.name
        for found in findings.proof.pairings
        if found.status > Status.SAME_ROOT and quantizes(found.b) and found not in findings.failed
    ]:
        dead = ", ".join(dict.fromkeys(unread))
        report.notes.append(f"levels differ in {dead}, but only in channels that meet nothing but zero weights")
        report.verdict = "close" if report.verdict == "identical" else report.verdict
    never_varied = not any(output.varies for output in tally.outputs) and (tally.samples > 1 or not own_data)
    if not report.proved and (any(report.unpaired.values()) or never_varied):
        report.verdict, report.first = "inconclusive", None


def _admit_overflows(report: Report, findings: Findings) -> None:
    """Nothing is proved past a float16 tensor that may overflow. In one graph alone, it is like a lone quantizer."""
    sides = (("original", findings.a), ("transformed", findings.b))
    overflows = [(side, value) for side, subject in sides if (value := first_past_float16(subject))]
    for side, value in overflows:
        report.proved, report.tested = False, list(dict.fromkeys([*report.tested, name_of(value)]))
        report.notes.append(f"tensor {name_of(value)!r} of the {side} graph is float16, and may overflow")
        if len(overflows) == 1:
            report.unpaired[side].append(name_of(value))


def plain_verdict(outputs: Sequence[OutputTally]) -> str:
    return "close" if any(output.differing for output in outputs) else "identical"


def output_rows(ours: Sequence[str], theirs: Sequence[str | None], tallies: Sequence[OutputTally]) -> list[Output]:
    rows = zip(ours, theirs, tallies, strict=False)
    return [Output(a, b, t.differing, t.largest, t.mismatch is None) for a, b, t in rows]


def at_output(ours: str, theirs: str | None, mismatch: Mismatch | None, why: Cause) -> Difference:
    detail = "at inputs that no sample has" if mismatch is None else f"sample {mismatch.sample}"
    if mismatch is not None and (k := mismatch.element) is not None:
        what = "score" if mismatch.of_scores else "element"
        detail += f", {what} {k}: {mismatch.ours.flat[k]:.7g} against {mismatch.theirs.flat[k]:.7g}"
    return Difference(f"output {ours}", theirs, detail, why.kind, why.text, sample=mismatch and mismatch.sample)


def _before(found: Pairing) -> set[Term]:
    return set(terms.upstream([found.a, found.b])) - {found.a, found.b}


def _place_of(layer: terms.Layer, why: Cause) -> str:
    """A layer is named after its activation, but takes in a pool behind that."""
    node = layer.value.producer()
    return origin(node)[0] if node and why.kind == "pool" and isinstance(kind_of(node), Pool) else layer.name


class _Judge:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._findings, self._tally = evidence, evidence.findings, evidence.tally
        self._old, self._new = self._findings.proof.original.side, self._findings.proof.side
        self.layers = paired_layers(self._findings, self._tally)

    @cached
    def _pairings(self) -> list[Pairing]:
        return [*self._evidence.input_pairings(), *self._findings.proof.pairings]

    def tested(self) -> list[str]:
        findings = self._findings
        if findings.proved:
            return []
        if findings.fails_when_large:
            return ["very large values"]
        failed = {found.b for found in findings.failed} | findings.unpaired
        names = [cut.name for one in (findings.b, findings.a) for cut in one.cuts if cut in failed]
        outputs = zip(self._evidence.ends, findings.outputs, strict=True)
        return list(
            dict.fromkeys([*names, *(f"output {name_of(e.theirs.output)}" for e, o in outputs if not o.proved)])
        )

    def first_fault(self) -> Difference | None:
        """One that a sample shows goes before one that only analysis found."""
        findings, ends = self._findings, self._evidence.ends
        for flips in self._tally.flips.values():
            if flip := flips.first_fault:
                here = self._at_flip(flip)
                return (
                    self._earlier_trouble(flip.pairing.b.operands[0].term, flip.pairing.a.operands[0].term, here)
                    or here
                )
        for k, output in enumerate(self._tally.outputs):
            if output.mismatch:
                here = self._at_output(k, output.mismatch)
                return self._earlier_trouble(*self._findings.scores(k)[::-1], here) or here
        if findings.departure:
            return self._at_departure(findings.departure)
        if found := next(filter(findings.is_fault, findings.failed), None):
            return self._at_pairing(found)
        for k in range(len(ends)):
            if findings.is_output_fault(k):
                return self._at_output(k, None)
        ours, theirs = findings.a.network.outputs, findings.b.network.outputs
        if len(ours) == len(theirs):
            return None
        name = name_of(max(ours, theirs, key=len)[len(ends)])
        text = f"the original has {len(ours)} output{'s' * (len(ours) > 1)}, and the transformed graph {len(theirs)}"
        return Difference(f"output {name}", None, "which has no counterpart", "outputs", text)

    def frequent_flips(self) -> Difference | None:
        for pair in self.layers:
            if (share := pair.frequent_share) and (flip := pair.first_rounding):
                tied = tie(flip)
                why = (
                    tied.text
                    if tied
                    else "the sums lie within float rounding of a boundary, where the original's own rounding decides"
                )
                cause = f"{why}; that flips {share:.2%} of this layer's levels, and rounding may flip at most 0.1%"
                return self._difference(flip, Cause("tie" if tied else "frequent", cause))
        return None

    def first_flip(self) -> Difference | None:
        rounding = Cause("rounding", "the input is within float rounding of a boundary")
        if flip := next(filter(None, (pair.first_rounding for pair in self.layers)), None):
            return self._difference(flip, tie(flip) or rounding)
        for k, output in enumerate(self._tally.outputs):
            if output.first_tie:
                return at_output(
                    *self._names(k), output.first_tie, Cause("rounding", "two scores tie within float rounding")
                )
        flip = next(filter(None, (pair.certain_flip() for pair in self.layers)), None)
        return flip and self._difference(flip, tie(flip) or rounding)

    def _names(self, k: int) -> tuple[str, str]:
        return name_of(self._evidence.ends[k].ours.output), name_of(self._evidence.ends[k].theirs.output)

    def _earlier_trouble(self, theirs: Term, ours: Term, seen: Difference) -> Difference | None:
        """What a sample shows may have begun at a cut before, if the original's levels were not forced there."""
        findings, forced = self._findings, set(self._evidence.sampler.forced_layers)
        before = {*terms.upstream([theirs], forced.__contains__), *terms.upstream([ours])} - forced
        found = next((one for one in findings.failed if one.b in before and one.status > Status.SAME_ROOT), None)
        earlier = findings.unpaired & (before if found is None else before & _before(found))
        if findings.departure and findings.departure.layer in before:
            first = self._at_departure(findings.departure)
        elif lone := self._at_lone_cuts({cut for cut in earlier if quantizes(cut)}):
            lone.transformed = lone.transformed or seen.transformed
            first = seen if seen.kind == "nan" else lone
        elif found:
            first = self._at_pairing(found)
        elif (lone := self._at_lone_cuts(earlier)) and seen.kind not in ("nan", "shape"):
            return dataclasses.replace(seen, kind=lone.kind, cause=lone.cause)
        else:
            return None
        if first is seen or seen.kind == "shape":
            return seen
        first.sample, first.detail = seen.sample, f"{first.detail}; seen at {seen.transformed}, {seen.detail}"
        return first

    def _at_lone_cuts(self, among: set[Cut]) -> Difference | None:
        """At the first in each graph of some cuts that have no counterpart."""
        findings = self._findings
        ours, theirs = (next((cut.name for cut in one.cuts if cut in among), None) for one in (findings.a, findings.b))
        lone = [f"{name} of the {side} graph" for name, side in ((ours, "original"), (theirs, "transformed")) if name]
        text = f"no counterpart was found for {' or '.join(lone)}, so the fault may begin there"
        return Difference(ours or theirs or "", theirs, "or before it", "unknown", text) if lone else None

    def _at_flip(self, flip: Flip) -> Difference:
        pairing = flip.pairing
        if pairing.status == Status.OTHER_ROOT:
            return self._difference(flip, self._why_roots_differ(pairing, flip.place))
        if why := self._why_chains_differ(pairing):
            return self._difference(flip, why)
        siblings = [found for found in self._findings.proof.pairings if (found.a, found.b) == (pairing.a, pairing.b)]
        # At a border a wrong weight may meet only padding, so that the sum seems merely shifted.
        channel = pairing.channels(np.array([flip.place]))
        for other in (one for one in siblings if one.status == Status.OTHER_ROOT and self._findings.is_fault(one)):
            if len(places := np.flatnonzero(other.channels(np.arange(len(other.ours))) == channel)):
                return self._difference(flip, self._why_roots_differ(other, int(places[len(places) // 2])))
        return self._difference(flip, why_levels_differ(flip, siblings, self._pairings))

    def _why_chains_differ(self, pairing: Pairing) -> Cause | None:
        """A layer that lost a branch may have become one chain with the layer before it."""
        assert isinstance(pairing.a, terms.Layer) and isinstance(pairing.b, terms.Layer)
        ours, theirs = (sum(op.function.quantizes for op in cut.curve.ops) for cut in (pairing.a, pairing.b))
        later = (cut for cut in self._findings.a.cuts if cut in self._findings.unpaired and quantizes(cut))
        lost = next((cut for cut in later if pairing.a in read_by(cut)), None)
        if theirs <= ours or lost is None:
            return None
        text = f"{pairing.b.name} depends on the sum of {pairing.a.name} alone"
        return Cause("wiring", f"{text}, and no layer has the sum of the original's {lost.name}")

    def _why_roots_differ(self, pairing: Pairing, index: int) -> Cause:
        ours = Element.of(pairing.a.operands[0], int(pairing.ours[index]))
        theirs = Element.of(pairing.b.operands[0], int(pairing.theirs[index]))
        why = why_sums_differ(ours, theirs, self._pairings, are_few_channels(pairing.b, pairing.theirs))
        is_guess = why.kind == "weights" and not self._findings.is_pair(pairing)  # it may be a parallel branch
        if is_guess and has_weights_of(theirs, terms.upstream(self._findings.a.cuts)):
            return Cause("unknown", "no layer of the original has the same sums")
        return why

    def _at_pairing(self, found: Pairing) -> Difference:
        """For a difference that the proof met."""
        live = np.flatnonzero(self._findings.live(found))
        if isinstance(found.a, terms.Layer) and isinstance(found.b, terms.Layer):
            if found.comparison is not None:
                return self._at_flip(PairedLayers.witness(found, int(live[0])))
            ours, theirs = self._old.variables.fingerprints(found.a), self._new.variables.fingerprints(found.b)
            index = int(live[ours.angles(found.ours[live], theirs, found.theirs[live]).argmax()])
            return self._difference(Flip(None, found, index, 0, 0, np.nan), self._why_roots_differ(found, index))
        node, why = describe(found.b.value.producer()), None  # type: ignore[arg-type]
        if isinstance(found.b, OfRows) and is_elementwise(found.b):
            elements = found.ours[live], found.theirs[live]
            a, b, what = found.a.operands[0], found.b.operands[0], f"the input of {node}"
            why = why_values_differ(self._old, a, self._new, b, elements, what, self._pairings)
        why = why or Cause("unknown", f"{node} has other inputs or attributes than the original's")
        return self._at_next_layer(found.b, why)

    def _at_next_layer(self, cut: Cut, why: Cause) -> Difference:
        """A cut that is no activation of the second graph is reported at the next one, or at an output."""

        def follows(*ends: Term) -> bool:
            return cut in terms.upstream(ends, lambda term: term is cut)

        for k, pair in enumerate(self.layers):
            if follows(pair.a.root, pair.b.root):
                return Difference(pair.a.name, pair.b.name, "before it", why.kind, why.text, k)
        k = next((k for k in range(len(self._evidence.ends)) if follows(*self._findings.scores(k))), 0)
        return at_output(*self._names(k), None, why)

    def _at_departure(self, found: Departure) -> Difference:
        layer, side = found.layer, "original" if found.in_original else "transformed"
        element = np.flatnonzero(flat_rows(layer) == found.row)[:1]
        scale, bias = (np.broadcast_to(x, layer.shape).flat[element[0]] for x in (layer.held.scale, layer.held.bias))
        turns = f"{scale * found.straight + bias:.6g} into {scale * found.number + bias:.6g}"
        why = Cause("missing", f"only the {side} graph has {describe(layer.bend.node)}, which turns {turns}")
        if found.in_original:
            return self._at_next_layer(layer, why)
        channel = int(channels_in(layer, element)[0])
        return Difference(layer.name, layer.name, f"channel {channel}", why.kind, why.text, channel=channel)

    def _at_output(self, k: int, mismatch: Mismatch | None) -> Difference:
        ends, proof = self._evidence.ends[k], self._findings.outputs[k]
        why = mismatch and from_values(
            mismatch, "the graphs agree as far as they could be compared, but not in this sample"
        )
        if (why is None or why.kind not in ("shape", "nan")) and len(proof.gain) and not proof.proved:
            ours, theirs = (
                self._findings.a.terms.real(ends.ours.scores),
                self._findings.b.terms.real(ends.theirs.scores),
            )
            every = np.arange(len(proof.gain)) if ends.masked is None else np.flatnonzero(~ends.masked)
            what = "the scores" if ends.op else "the output"
            why = why_values_differ(
                self._old, ours, self._new, theirs, (every, every), what, self._pairings, ends.theirs.ranks
            )
        elif why and mismatch and ends.theirs.ranks and not mismatch.of_scores:
            why = Cause("tie", "the scores agree, but the labels differ: an exact tie is broken differently")
        assert why is not None
        return self._blamed(at_output(*self._names(k), mismatch, why), why)

    def _difference(self, flip: Flip, why: Cause) -> Difference:
        pairing = flip.pairing
        a, b, channel = pairing.a, pairing.b, int(pairing.channels(np.array([flip.place]))[0])
        assert isinstance(a, terms.Layer) and isinstance(b, terms.Layer)
        ours, theirs = (_place_of(layer, why) for layer in (a, b))
        first = Difference(ours, theirs, "", why.kind, why.text, self._layer_of(pairing), flip.sample, channel)
        first.detail = f"channel {channel}" if flip.sample is None else f"sample {flip.sample}, channel {channel}"
        if (
            flip.ours != flip.theirs
            and a.curve.is_stepped
            and has_numbered_levels(a)
            and np.isfinite(flip.ours + flip.theirs)
        ):
            first.levels = [round(number - Levels.of(a).lowest) for number in (flip.ours, flip.theirs)]
            first.detail += ": level {} against {}".format(*first.levels)
        found = (
            None
            if pairing.comparison is None or pairing.group is None
            else pairing.comparison.some(pairing.group[[flip.place]])
        )
        if found and (boundaries := Boundaries.of(a, b, found)):
            first.boundaries = boundaries.in_original(a)
        return self._blamed(first, why)

    def _layer_of(self, pairing: Pairing) -> int | None:
        return next((k for k, pair in enumerate(self.layers) if (pair.a, pair.b) == (pairing.a, pairing.b)), None)

    def _blamed(self, seen: Difference, why: Cause) -> Difference:
        if (earlier := why.earlier) is None:
            return seen
        detail = f"seen at {seen.transformed}, {seen.detail}"
        return Difference(
            earlier.a.name, earlier.b.name, detail, why.kind, why.text, self._layer_of(earlier), seen.sample
        )

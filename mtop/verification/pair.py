"""Verify one graph against a reference: prove, sample, conclude."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import threadpoolctl

from mtop.analysis.layers import Form
from mtop.analysis.terms import Cut, Layer
from mtop.graph.values import dtype_of, is_numeric, name_of
from mtop.kernels.base import Array, MtopError
from mtop.kernels.jit.threads import in_order
from mtop.runtime.network import Network
from mtop.verification.binding import Binding, for_inputs
from mtop.verification.endings import Ends
from mtop.verification.outputs import Tolerance
from mtop.verification.proof.findings import Findings, inputs_as_pairings
from mtop.verification.proof.fingerprints import ROUNDS
from mtop.verification.proof.matching import Pairing
from mtop.verification.proof.outputs import prove_output
from mtop.verification.proof.passes import prove
from mtop.verification.proof.prover import Lesson, Proof
from mtop.verification.proof.suspects import without_suspects
from mtop.verification.proof.variables import Spread
from mtop.verification.reference import Reference, on_generated_inputs
from mtop.verification.report import Report
from mtop.verification.runs import Run, Runner
from mtop.verification.sampling import Sampler, Tally
from mtop.verification.subject import Subject
from mtop.verification.verdict import Evidence, conclude


class _Pair:
    def __init__(self, reference: Reference, subject: Subject, bindings: Sequence[Binding]) -> None:
        self.reference, self.a, self.b, self.bindings = reference, reference.subject, subject, bindings
        self.runner = Runner(subject)
        plain = (Ends.of(*endings) for endings in zip(self.a.endings, self.b.endings, strict=False))
        self.ends = [
            ends.with_masks(self.a.facts[ends.ours.scores], self.b.facts[ends.theirs.scores]) for ends in plain
        ]
        self.tolerances = [self._tolerances(ends) for ends in self.ends]
        self._pilot: list[Run] = []

    def _tolerances(self, ends: Ends) -> tuple[Tolerance, Tolerance]:
        sides = (self.a, ends.ours.output), (self.b, ends.theirs.output)
        exact = (
            any(is_numeric(y) and dtype_of(y).kind != "f" for _, y in sides)
            or min(s.facts[y].grain for s, y in sides) >= 1
        )
        of_output = self.reference.tolerance(ends.ours.output, exact)
        return of_output, of_output if ends.op is None else self.reference.tolerance(ends.ours.scores, False)

    def _inputs(self, stacks: Sequence[Array]) -> list[Array]:
        return for_inputs(self.b.network, self.bindings, stacks)

    def _first_numbers(self, pairing: Pairing) -> tuple[Array, Array]:
        """Of both cuts, as (a few samples, elements)."""
        pilot = self.reference.pilot
        if isinstance(pairing.a, Layer):
            self._pilot = self._pilot or [self.runner.run(self._inputs(inputs)) for inputs, _ in pilot]
            ours = [run.numbers[pairing.a.value] for _, run in pilot]
            theirs = [run.numbers[pairing.b.value] for run in self._pilot]
        else:
            old, new = self.a.program([pairing.a.value]), self.b.program([pairing.b.value])
            ours = [old.run_stack(inputs)[0].reshape(-1, pairing.a.size) for inputs, _ in pilot]
            theirs = [new.run_stack(self._inputs(inputs))[0].reshape(-1, pairing.b.size) for inputs, _ in pilot]
        return np.concatenate(ours), np.concatenate(theirs)

    def _agreement(self, pairing: Pairing) -> float:
        ours, theirs = self._first_numbers(pairing)
        expected = pairing.carried_over(ours)
        varies = len(expected) < 2 or (expected != expected[:1]).any()
        return float(np.isclose(expected, pairing.found(theirs), 1e-5, 0, True).mean()) * varies

    def _attempt(self, lessons: Sequence[Lesson], spread: Spread, bypassed: frozenset[Cut] = frozenset()) -> Findings:
        original = self.reference.original(bypassed, lessons, spread)
        values = [original.side.variables.of(self.a.terms.real(value)) for value in self.a.network.inputs]
        inputs = [
            binding.arranged(x.reshape(ROUNDS, *x.shape[1:])) for binding, x in zip(self.bindings, values, strict=True)
        ]
        proof = Proof(original, self.b, inputs, self._agreement, self.reference.options.seed, bypassed)
        outputs = zip(self.ends, self.tolerances, strict=True)
        return Findings(
            proof, self.ends, [prove_output(original.side, proof.side, ends, allowed[1]) for ends, allowed in outputs]
        )

    def _sample(self, sampler: Sampler) -> Tally:
        reference, options = self.reference, self.reference.options
        source, size = reference.source, reference.chunk if self.runner.stackable else 1

        def compare(begin: int) -> Tally:
            inputs = source.take(begin, begin + size)
            ours = reference.run(begin, inputs) if size == reference.chunk else reference.runner.run(inputs)
            return sampler.chunk(begin, ours, self._inputs(inputs), reference.is_ordinary)

        total = Tally()
        for tally in in_order(compare, range(0, source.count, size), options.threads):
            options.progress(self.b.name, tally.samples, source.count)
            total = total.add(tally)
        return total

    def report(self) -> Report:
        with on_generated_inputs(self.reference.generated is not None):
            findings, plain = prove(self._attempt)
        if findings.proved and not self.reference.options.keeps_runs:
            findings.proof.release()
        report = self._judge(findings)
        if report.verdict != "different" or not (cautious := without_suspects(findings, plain)):
            return report
        second = self._judge(cautious)
        return report if second.verdict == "different" or self._fails_on_more_samples(cautious) else second

    def _fails_on_more_samples(self, findings: Findings) -> bool:
        """A few samples of the user's say little about whether a difference is made up for."""
        if self.reference.generated and not self.reference.options.samples:
            return False
        with contextlib.suppress(MtopError):  # the model may run only on real inputs
            other = _Pair(self.reference.with_default_samples, self.b, self.bindings)
            return other._judge(findings).verdict == "different"
        return False

    def _judge(self, findings: Findings) -> Report:
        reference = self.reference
        with on_generated_inputs(reference.generated is not None):
            sampler = Sampler(findings, self.runner, self.ends, self.tolerances)
            tally = self._sample(sampler)
        places = [
            b.arranged(np.arange(x.size).reshape(1, *x.shape))
            for b, x in zip(self.bindings, self.a.terms.inputs, strict=True)
        ]
        report = Report("", self.a.name, self.b.name, tally.samples, reference.description)
        evidence = Evidence(
            findings, sampler, tally, self.ends, functools.partial(inputs_as_pairings, findings.proof, places)
        )
        conclude(report, evidence, own_data=reference.generated is None)
        if reference.has_random_ops:
            report.proved, report.tested = False, [*report.tested, "random ops"]
            report.notes.append("random ops were given fixed values, the same in both graphs")
        if report.first is not None and report.first.sample is not None:
            stacks = reference.source.take(report.first.sample, report.first.sample + 1)
            report.failing_input = {
                name_of(x): stack[0, ...] for x, stack in zip(self.a.network.inputs, stacks, strict=True)
            }
        return report


def verify_pair(reference: Reference, network: Network, bindings: Sequence[Binding]) -> Report:
    def in_form(form: Form) -> Report:
        return _Pair(reference.in_form(form), Subject(network, reference.assumed, form), bindings).report()

    # On a busy machine, BLAS threads that wait for each other make the proof's products ten times slower.
    with _thread_pools().limit(limits=1, user_api="blas"):
        subject = Subject(network, reference.assumed)
        report = _Pair(reference, subject, bindings).report()
        if not report.proved and _pools_may_be_in_the_way(report, reference.subject, subject):
            second = in_form(Form.IN_PLACE)
            is_clearer = second.verdict == report.verdict == "different" and _unpaired(second) < _unpaired(report)
            report = second if is_clearer or second.proved else report
        # One graph may have a chain in one piece that something in the other, such as padding, cuts in two.
        is_open = not report.proved and report.verdict != "different"
        if is_open and (reference.subject.fuses_bends or subject.fuses_bends):
            third = in_form(Form.UNFUSED)
            report = third if third.proved else report
        return report


def _pools_may_be_in_the_way(report: Report, a: Subject, b: Subject) -> bool:
    """If only one graph's layer can take in its pool, the two match only as they are written."""
    return a.pooled_layers != b.pooled_layers or (a.pooled_layers > 0 and _unpaired(report) > 0)


def _unpaired(report: Report) -> int:
    return sum(map(len, report.unpaired.values()))


@functools.cache
def _thread_pools() -> Any:
    return threadpoolctl.ThreadpoolController()

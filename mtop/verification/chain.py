"""Go through a chain of models. Each is compared with the last that changed the interface, or that broke."""

import copy
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from mtop.graph.load import ModelLike, Source, load, private_proto, source_name
from mtop.kernels.base import MtopError, about
from mtop.runtime.files import ArraysLike
from mtop.runtime.network import Network
from mtop.verification import builds
from mtop.verification.baseline import Baseline
from mtop.verification.binding import integer_label
from mtop.verification.builds import Stage
from mtop.verification.preprocessing import added_arithmetic, newly_integer, prepend
from mtop.verification.reference import Options
from mtop.verification.report import Report, Step, worst

NOT_RUN = "not run"


def as_whole(stage: Stage, in_parents: bool) -> ModelLike:
    parent = builds.parent_of(stage.model) if in_parents else None
    return builds.inside(parent, Path(os.fspath(stage.model))) if parent else stage.model  # type: ignore[arg-type]


def with_pre(pre: ModelLike, original: ModelLike) -> onnx.ModelProto:
    with about(source_name(original, "original")):
        merged = private_proto(original)
    with about(source_name(pre, "pre")):
        load(front := private_proto(pre))  # for its checks
        prepend(front, merged)
    return merged


def summarised(stages: Sequence[Stage], check: Callable[[Stage], Report], original: str) -> Report:
    """The report of the first step that is worst, with a line for every step."""
    reports, steps, errors = [], [], []
    for stage in stages:
        name = stage.name("transformed")
        try:
            reports.append(report := check(stage))
            steps.append(Step(name, report.verdict, report.proved, report.original, changes=list(report.changes)))
        except MtopError as error:
            errors.append(error)
            steps.append(Step(name, NOT_RUN, reason=str(error).removeprefix(f"{name}: ")))
    if (
        not reports and len(set(map(str, errors))) == 1
    ):  # the fault is the original's or the inputs', or there is one step
        raise errors[0]
    decisive = worst(reports) if reports else Report("inconclusive", original, steps[0].transformed, 0, "none")
    if errors and decisive.verdict != "different" and (decisive.ok or decisive.verdict == "inconclusive"):
        decisive.verdict, decisive.first = "inconclusive", None
    decisive.steps, decisive.proved = steps, all(step.proved for step in steps)
    decisive.tested = list(dict.fromkeys(item for report in reports for item in report.tested))
    return decisive


class Chain:
    def __init__(self, original: Stage, pre: ModelLike | None, inputs: ArraysLike, options: Options) -> None:
        self._inputs, self._options, name = inputs, options, original.name("original")
        # If the original is itself only a hardware part, the others are compared as they are.
        self._in_parents = builds.parent_of(original.model) is None
        self._trusted = Baseline(
            load(original.model, options.default_axis, name), name, inputs, options, pre is not None
        )
        self._doubtful: list[Baseline] = []  # steps that broke, or that changed the interface at an unknown place
        self._preprocessed: Baseline | None = None  # waits for the first step that has `pre` in it
        if pre is not None:
            merged = load(with_pre(pre, original.model), options.default_axis, name)
            baseline = Baseline(merged, name, inputs, options, takes_labels=True)
            if options.keeps_runs:
                self._preprocessed = baseline
            else:
                self._trusted = baseline

    def check(self, stage: Stage) -> Report:
        name = stage.name("transformed")
        model = load(as_whole(stage, self._in_parents), self._options.default_axis, name)
        report, used = self._first_match(model, name)
        labels = zip(used.model.graph.inputs, model.graph.inputs, strict=True)
        narrows = [b for a, b in labels if integer_label(b) and not integer_label(a)]
        if report.ok and self._options.keeps_runs and not report.changes and not used.takes_labels:
            report.changes += [f"input {b.name!r} is now labelled {integer_label(b)}" for b in narrows]
        is_broken = report.verdict == "different"
        if stage.is_known and (report.ok or is_broken):  # it shows which broken step, if any, the build went on from
            self._doubtful = [one for one in self._doubtful if not one.is_broken or (report.ok and one is used)]
        if stage.is_known and report.ok and not used.is_broken and used is not self._trusted:
            self._trust(used)
        if is_broken or (report.ok and report.changes):
            later = Baseline(model, name, self._inputs, self._options, is_later=True)
            later.is_broken = is_broken
            if stage.is_known and report.ok:
                self._trust(later)
            else:
                self._doubtful.append(later)
        return report

    def _trust(self, baseline: Baseline) -> None:
        self._trusted, self._doubtful = baseline, []
        if baseline is self._preprocessed:
            self._preprocessed = None

    def _first_match(self, model: ir.Model, name: str) -> tuple[Report, Baseline]:
        failures: list[tuple[Report, Baseline] | MtopError] = []
        for baseline in filter(None, (*reversed(self._doubtful), self._preprocessed, self._trusted)):
            try:
                report = self._compare(baseline, model, name)
            except MtopError as error:
                failures.append(error)
                continue
            if report.ok:
                return report, baseline
            failures.append((report, baseline))
        if first := next((failure for failure in failures if isinstance(failure, tuple)), None):
            return first
        raise failures[0]  # type: ignore[misc]

    def _compare(self, baseline: Baseline, model: ir.Model, name: str) -> Report:
        inputs = zip(baseline.model.graph.inputs, model.graph.inputs, strict=False)
        narrowed = [k for k, (ours, theirs) in enumerate(inputs) if newly_integer(ours, theirs)]
        if not narrowed or baseline.takes_labels:
            return baseline.compare(model, name)
        extended, names = self._with_added_arithmetic(baseline, model, name, narrowed)
        if extended is not None:
            report = extended.compare(model, name)
            report.changes.append(f"it puts {', '.join(names)} in front of an input that is now labelled as integers")
            if report.ok:
                return report
        plain = baseline.compare(model, name)
        if extended is not None and not plain.ok:
            return report
        if not plain.ok:
            plain.notes.append(
                "only this model's input is labelled as integers: if preprocessing was folded into it, "
                "pass that as pre (--pre); otherwise give the original's input the label too, with set_tensor_datatype"
            )
        return plain

    def _with_added_arithmetic(
        self, baseline: Baseline, model: ir.Model, name: str, positions: Sequence[int]
    ) -> tuple[Baseline | None, list[str]]:
        original, step = Network(baseline.model.clone(), baseline.name), Network(model.clone(), name)
        found = {k: added for k in positions if (added := added_arithmetic(original, step, k))}
        if not found:
            return None, []
        merged = copy.deepcopy(ir.to_proto(baseline.model))
        for position, (pre, _) in found.items():
            prepend(pre, merged, position)
        extended = Source.taking(merged).load(self._options.default_axis)
        names = [node for _, nodes in found.values() for node in nodes]
        return Baseline(extended, baseline.name, self._inputs, self._options, True, takes_labels=True), names

"""Verify one graph against another: bind, align, compare, probe, conclude."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from mtop.graph.datatypes import integer_range
from mtop.graph.load import ModelLike, load, source_name
from mtop.graph.values import is_numeric, static_shape
from mtop.kernels.base import MtopError, about
from mtop.ops.ranges import Range
from mtop.runtime.files import ArraysLike
from mtop.runtime.network import Network
from mtop.verification.align import align
from mtop.verification.binding import bind, fix_random_ops, for_inputs, input_labels
from mtop.verification.compare import Comparison
from mtop.verification.inputs import Generated, Source
from mtop.verification.outputs import Tolerance, unequal
from mtop.verification.pooling import match_pooling
from mtop.verification.report import Report
from mtop.verification.sites import Subject
from mtop.verification.sweep import sweep
from mtop.verification.verdict import conclude

_SAMPLES, _FEWEST_SAMPLES, _SAMPLE_ELEMENTS = 100, 16, 1 << 27  # very large models get fewer samples
_PILOT_SAMPLES, _PILOT_ELEMENTS = 8, 1 << 23

Progress = Callable[[str, int, int], None]  # the model's name, samples just done, and the total


@dataclass(frozen=True)
class Options:
    samples: int | None
    seed: int
    atol: float | None
    rtol: float | None
    threads: int
    default_axis: int | None
    progress: Progress


def verify_models(original: ModelLike, transformed: ModelLike, inputs: ArraysLike, options: Options) -> Report:
    names = source_name(original, "original"), source_name(transformed, "transformed")
    models = [
        load(model, options.default_axis, name) for model, name in zip((original, transformed), names, strict=True)
    ]
    invents_lengths = inputs is None and any(static_shape(value) is None for value in models[0].graph.inputs)
    given = bind(models, names, inputs)
    with _on_generated_inputs() if invents_lengths else contextlib.nullcontext():
        networks = list(map(Network, models, names))
    random = list(map(fix_random_ops, networks))
    a, b = map(Subject, networks)
    a, b = (Subject(one.network) if match_pooling(one, other) else one for one, other in ((a, b), (b, a)))
    labels = input_labels(a.network, given)
    for subject in (a, b):
        subject.assume([Range(*limits[:2], 1.0, False) if (limits := integer_range(text)) else None for text in labels])

    elements = max(1, sum(site.size for site in a.sites))
    count = options.samples or max(_FEWEST_SAMPLES, min(_SAMPLES, _SAMPLE_ELEMENTS // elements))
    with about(names[0]):
        generated = Generated(a, b.network.inputs, labels, count, options.seed, given)
    source: Source = given or generated
    pilot_count = max(2, min(_PILOT_SAMPLES, _PILOT_ELEMENTS // elements))
    with contextlib.nullcontext() if given else _on_generated_inputs():
        tolerances, agree = _tolerances(a, b, source, pilot_count, options)
    pilot = generated.take(0, pilot_count)
    if given:
        pilot = [np.concatenate(parts) for parts in zip(pilot, given.take(0, pilot_count // 2), strict=True)]
    comparison = Comparison(a, b, align(a, b, pilot, agree), tolerances)
    tally = comparison.run(source, options.threads, lambda done: options.progress(names[1], done, source.count))
    findings = sweep(comparison, generated, options.seed, options.threads, flipped=tally.flipping > 0)

    described = "as given" if given else f"generated with seed {options.seed}: {generated.description}"
    report = Report("", *names, source.count, described)
    if any(random):
        report.notes.append("random ops were given fixed values, the same in both graphs")
    conclude(report, comparison, tally, findings, own_data=given is not None)
    if report.first is not None and report.first.sample is not None:
        stacks = source.take(report.first.sample, report.first.sample + 1)
        report.failing_input = {name: stack[0, ...] for name, stack in zip(a.input_names, stacks, strict=True)}
    return report


@contextlib.contextmanager
def _on_generated_inputs() -> Iterator[None]:
    try:
        yield
    except MtopError as error:
        raise MtopError(f"{error}; the inputs were generated, so if the model is right, pass real ones (-i)") from error


def _tolerances(a: Subject, b: Subject, source: Source, count: int, options: Options) -> tuple[list[Tolerance], bool]:
    """Each output's tolerance, and whether the outputs vary and agree over the first few samples."""
    ends = list(zip(a.network.outputs, b.network.outputs, strict=False))
    for subject, values in zip((a, b), zip(*ends, strict=True), strict=True):
        for value in values:
            if value.type is not None and not is_numeric(value):
                raise MtopError(f"{subject.network.name}: output {value.name!r} is not a tensor of numbers")
    programs = a.program([x for x, _ in ends]), b.program([y for _, y in ends])
    samples = [source.take(k, k + 1) for k in range(min(count, source.count))]
    ours = [programs[0].run_stack(stacks) for stacks in samples]
    theirs = [programs[1].run_stack(for_inputs(b.network, stacks)) for stacks in samples]
    tolerances, varies, agree = [], False, True
    for k, (x, y) in enumerate(ends):
        whole = any(run[0][k].dtype.kind != "f" for run in (ours, theirs))
        exact = whole or min(a.ranges[x].step, b.ranges[y].step) >= 1
        first = np.concatenate([run[k] for run in ours if run[k].shape == ours[0][k].shape])
        tolerances.append(Tolerance.of(first, exact, options.atol, options.rtol))
        agree &= not any(tolerances[k].check(k, 0, p[k], q[k])[1] for p, q in zip(ours, theirs, strict=True))
        varies |= any(run[k].shape != ours[0][k].shape or unequal(run[k], ours[0][k]).any() for run in ours)
    return tolerances, varies and agree

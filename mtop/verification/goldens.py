"""Verify a model against saved outputs."""

import dataclasses
import math

import numpy as np

from mtop.graph.load import ModelLike, source_name
from mtop.kernels.base import Array, MtopError, about
from mtop.kernels.threshold.thresholds import as_numbers
from mtop.runtime.files import ArraysLike, files_name, read_arrays
from mtop.runtime.session import Session
from mtop.verification import cause
from mtop.verification.binding import squeezed
from mtop.verification.compare import Tally, tally_output, top1_changes
from mtop.verification.models import Options
from mtop.verification.outputs import Tolerance
from mtop.verification.report import Report
from mtop.verification.verdict import at_output, output_rows, plain_verdict


def verify_goldens(model: ModelLike, inputs: ArraysLike, expected: ArraysLike, options: Options) -> Report:
    if inputs is None:
        raise MtopError("expected outputs need the inputs that they were made from")
    session, name = (
        Session(model, threads=options.threads, default_axis=options.default_axis),
        source_name(model),
    )
    input_names, names = ([info.name for info in infos] for infos in (session.get_inputs(), session.get_outputs()))
    samples = session.samples(read_arrays(inputs, input_names), None, files_name(inputs))
    goldens = [as_numbers(array, "the expected output") for array in read_arrays(expected, names, "output")]
    saved = files_name(expected) or "the expected outputs"
    total, tolerances = None, []
    for begin, stacks in session.stream(samples):
        tally, failing = Tally([], samples=len(stacks[0])), np.zeros(len(stacks[0]), bool)
        for k, found in enumerate(stacks):
            with about(saved):
                golden = _by_sample(goldens[k], samples.count, found.shape[1:])
            if total is None:
                whole = "f" not in (golden.dtype.kind, found.dtype.kind) or golden.dtype.kind != found.dtype.kind
                tolerances.append(Tolerance.of(golden[:8], whole, options.atol, options.rtol))
            wanted = np.asarray(golden[begin : begin + len(found)])
            bad, mismatch = tolerances[k].check(k, begin, wanted, found)
            tally.outputs.append(tally_output(wanted, found, mismatch))
            failing |= bad
            tally.top1_changed = top1_changes(wanted, found) if k == 0 else tally.top1_changed
        tally.failing = int(failing.sum())
        options.progress(name, tally.samples, samples.count)
        if total is not None:
            total.add(tally)
        total = total or tally
    assert total is not None
    report = Report(
        plain_verdict(total.outputs),
        saved,
        name,
        samples.count,
        "as given",
        total.failing,
        total.top1_changed,
    )
    report.outputs = output_rows(names, names, total.outputs)
    if mismatch := next(filter(None, (output.mismatch for output in total.outputs)), None):
        why = cause.at_output(mismatch, frozenset(), [])
        if why.kind == "unknown":
            why = why._replace(text="saved outputs cannot show where it starts; verify against the original model")
        stacks = samples.take(mismatch.sample, mismatch.sample + 1)
        failing_input = {key: stack[0, ...] for key, stack in zip(input_names, stacks, strict=True)}
        first = at_output(names[mismatch.output], None, mismatch, why)
        return dataclasses.replace(report, verdict="different", first=first, failing_input=failing_input)
    return report


def _by_sample(golden: Array, count: int, shape: tuple[int, ...]) -> Array:
    """Saved outputs as (samples, ...). A shape that is wrong within each sample is left for the comparison."""
    if count == 1:
        return golden[None]
    if squeezed(golden.shape) in (
        squeezed((count, *shape)),
        squeezed((count * math.prod(shape[:1]), *shape[1:])),
    ):
        return golden.reshape(count, *shape)
    if golden.shape[:1] != (count,):
        raise MtopError(f"an array of shape {golden.shape} does not hold the outputs of {count} samples")
    return golden

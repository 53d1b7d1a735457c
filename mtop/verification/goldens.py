"""Verify a model against saved outputs."""

import math

import numpy as np

from mtop.graph.load import ModelLike
from mtop.kernels.base import Array, MtopError, about
from mtop.kernels.threshold.thresholds import as_numbers
from mtop.runtime.files import ArraysLike, files_name, read_arrays
from mtop.runtime.samples import squeezed
from mtop.runtime.session import Session
from mtop.verification.causes.outputs import from_values
from mtop.verification.hardware import DeclaredTypes
from mtop.verification.outputs import OutputTally, Tolerance, top1_changes
from mtop.verification.reference import Options
from mtop.verification.report import Report
from mtop.verification.sampling import Tally
from mtop.verification.verdict import at_output, output_rows, plain_verdict


def verify_goldens(model: ModelLike, name: str, inputs: ArraysLike, expected: ArraysLike, options: Options) -> Report:
    if inputs is None:
        raise MtopError("expected outputs need the inputs that they were made from")
    session = Session(model, threads=options.threads, default_axis=options.default_axis)
    input_names, names = ([info.name for info in infos] for infos in (session.get_inputs(), session.get_outputs()))
    samples = session.samples(read_arrays(inputs, input_names), None, files_name(inputs))
    goldens = [as_numbers(array, "the expected output") for array in read_arrays(expected, names, "output")]
    saved = files_name(expected) or "the expected outputs"
    total, tolerances = Tally(), []
    for begin, stacks in session.stream(samples):
        tally, failing = Tally(samples=len(stacks[0])), np.zeros(len(stacks[0]), bool)
        changed = None
        for k, found in enumerate(stacks):
            with about(saved):
                golden = by_sample(goldens[k], samples.count, found.shape[1:])
            if not total.samples:
                whole = {golden.dtype.kind, found.dtype.kind} != {"f"}
                tolerances.append(Tolerance.of(golden[:8], whole, options.atol, options.rtol))
            wanted = np.asarray(golden[begin : begin + len(found)])
            bad, mismatch = tolerances[k].check(k, begin, wanted, found)
            tally.outputs.append(OutputTally.of(wanted, found, mismatch))
            failing |= bad
            changed = changed if k else top1_changes(wanted, found)
        tally.differing = int(failing.sum())
        tally.top1_changed = None if changed is None else int((changed & failing).sum())
        options.progress(name, tally.samples, samples.count)
        total = total.add(tally)
    report = Report(plain_verdict(total.outputs), saved, name, samples.count, "as given", total.differing)
    report.top1_changed, report.strict, report.tested = total.top1_changed, options.strict, ["saved outputs"]
    report.outputs = output_rows(names, names, total.outputs)
    if mismatch := next(filter(None, (output.mismatch for output in total.outputs)), None):
        why = from_values(mismatch, "saved outputs cannot show where it starts; a second model or a full context can")
        stacks = samples.take(mismatch.sample, mismatch.sample + 1)
        report.failing_input = {key: stack[0, ...] for key, stack in zip(input_names, stacks, strict=True)}
        report.fail(at_output(names[mismatch.output], None, mismatch, why))
    DeclaredTypes.of(session.network).add_faults_to(report)
    return report


def by_sample(golden: Array, count: int, shape: tuple[int, ...]) -> Array:
    """Saved outputs as (samples, ...). A shape that is wrong within each sample is left for the comparison."""
    if count == 1:
        return golden[None]
    if squeezed(golden.shape) in (squeezed((count, *shape)), squeezed((count * math.prod(shape[:1]), *shape[1:]))):
        return golden.reshape(count, *shape)
    if golden.shape[:1] != (count,):
        raise MtopError(f"an array of shape {golden.shape} does not hold the outputs of {count} samples")
    return golden

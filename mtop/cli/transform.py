"""`mtop transform`."""

import contextlib
import functools
import gc
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import onnx_ir as ir

from mtop.cli.check import Check, Difference, activations
from mtop.graph.load import Source, has_external_data, load, unwrap
from mtop.graph.save import save
from mtop.kernels.base import MtopError, about, destination, printable
from mtop.transforms.context import Outcome
from mtop.transforms.pipeline import Pipeline

_SHOWN_DECLINES = 20


@contextlib.contextmanager
def _quick_collections() -> Iterator[None]:
    """The check collects garbage several times, which need not look at the imported modules."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@_quick_collections()
def transform(
    model: str,
    output: str,
    passes: Sequence[str],
    inputs: Sequence[str],
    samples: int | None,
    default_axis: int | None,
    **options: Any,
) -> int:
    external_data = has_external_data(model)
    start = functools.partial(Pipeline, model, passes or None, default_axis=default_axis, **options)
    pipeline = start()
    result, computed, outcomes = pipeline.run(), activations(pipeline.model), pipeline.outcomes
    del pipeline
    for name, outcome in outcomes.items():
        _print_outcome(name, outcome)
    summary = "no pass changed anything, so nothing was checked"
    if any(outcome.changes for outcome in outcomes.values()):
        with _scratch_file(output) as waiting:
            with about(f"cannot write {output}"):
                save(result, waiting)
            del result  # only one graph is in memory at a time
            check = Check(model, inputs, samples, default_axis)
            difference = check.difference(lambda: load(waiting, default_axis), computed)
            if difference and not _is_allowed(difference, check):
                guilty, difference = _first_guilty(start(), check, default_axis) or ("loading", difference)
                click.echo(printable(f"{guilty} changed a value, so nothing was written: {difference}"))
                return 1
            gc.collect()
            summary, result = _summary(check, difference), unwrap(waiting)
    save(result, output, external_data=external_data)
    click.echo(printable(f"wrote {output}: {summary}"))
    return 0


def _is_allowed(difference: Difference, check: Check) -> bool:
    """Made-up inputs may lie outside a model's domain, but the user's own must give the same values."""
    return difference.only_nan and check.generated


def _summary(check: Check, difference: Difference | None) -> str:
    samples = f"{check.count} sample{'s' * (check.count != 1)}"
    if difference:
        return f"not identical on {samples}: {difference}; nothing else differs. Pass -i to check real inputs"
    unvaried = check.generated and check.count != 1 and not check.varied
    return f"outputs identical on {samples}" + ", though they never varied; pass -i for a better check" * unvaried


def _first_guilty(pipeline: Pipeline, check: Check, default_axis: int | None) -> tuple[str, Difference] | None:
    def so_far() -> ir.Model:
        return Source.taking(pipeline.result()).load(default_axis)

    for name in pipeline.steps():
        difference = check.difference(so_far, activations(pipeline.model))
        if difference and not _is_allowed(difference, check):
            return name, difference
    return None


def _print_outcome(name: str, outcome: Outcome) -> None:
    click.echo(f"{name:<24}{outcome.changes or 'no'} change{'s' * (outcome.changes != 1)}")
    for node, reason in list(outcome.declined.items())[:_SHOWN_DECLINES]:
        click.echo(printable(f"  left {node}: {reason}"))
    if len(outcome.declined) > _SHOWN_DECLINES:
        click.echo(f"  and left {len(outcome.declined) - _SHOWN_DECLINES} more")


@contextlib.contextmanager
def _scratch_file(output: str) -> Iterator[Path]:
    """A file on the output's own disk, since the folder for temporary files may be in memory."""
    try:
        with tempfile.TemporaryDirectory(prefix=".mtop-", dir=destination(output).parent) as folder:
            yield Path(folder, "result")
    except OSError as error:
        raise MtopError(f"cannot write {output}: {error.strerror}") from error

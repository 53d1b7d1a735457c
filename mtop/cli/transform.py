"""`mtop transform`."""

from collections.abc import Callable, Sequence
from typing import Any

import click
import onnx
import onnx_ir as ir

from mtop.cli.progress import progress_bars
from mtop.graph.load import ModelLike, has_external_data, load
from mtop.graph.save import save
from mtop.kernels.base import printable
from mtop.transforms.context import Outcome
from mtop.transforms.pipeline import Pipeline
from mtop.transforms.quant_to_thresholds import with_nan_as_lowest_level
from mtop.verification.api import verify
from mtop.verification.report import Report

_SHOWN_DECLINES = 20


def transform(
    model: str,
    output: str,
    passes: Sequence[str],
    inputs: Sequence[str],
    samples: int | None,
    default_axis: int | None,
    **options: Any,
) -> int:
    def pipeline() -> Pipeline:
        return Pipeline(model, passes or None, default_axis=default_axis, **options)

    def compare(original: ModelLike, result: onnx.ModelProto) -> Report:
        with progress_bars() as advance:
            return verify(
                original,
                result,
                inputs or None,
                samples=samples,
                atol=0,
                rtol=0,
                default_axis=default_axis,
                progress=advance,
            )

    def check(result: onnx.ModelProto) -> Report:
        report = compare(model, result)
        if _kept_every_value(report):
            return report
        reference = load(model, default_axis)  # the one difference that conversion is allowed
        with_nan_as_lowest_level(reference)
        again = compare(ir.to_proto(reference), result)
        return again if _kept_every_value(again) else report

    first = pipeline()
    result = first.run()
    for name, outcome in first.outcomes.items():
        _print_outcome(name, outcome)
    report = check(result)
    if not _kept_every_value(report):
        guilty, report = _first_guilty(pipeline(), check) or ("loading", report)
        click.echo(f"{guilty} changed a value, so nothing was written\n{report}")
        return 1
    save(result, output, external_data=has_external_data(model))
    constant = ", though they never varied; pass -i for a better check" * (report.verdict == "inconclusive")
    click.echo(
        f"wrote {printable(output)}: outputs identical on {report.samples} sample{'s' * (report.samples > 1)}{constant}"
    )
    return 0


def _kept_every_value(report: Report) -> bool:
    return report.first is None and not any(output.differing_samples for output in report.outputs)


def _first_guilty(pipeline: Pipeline, check: Callable[[onnx.ModelProto], Report]) -> tuple[str, Report] | None:
    reports = ((name, check(pipeline.result())) for name in pipeline.steps())
    return next(((name, report) for name, report in reports if not _kept_every_value(report)), None)


def _print_outcome(name: str, outcome: Outcome) -> None:
    click.echo(f"{name:<24}{outcome.changes or 'no'} change{'s' * (outcome.changes != 1)}")
    for node, reason in list(outcome.declined.items())[:_SHOWN_DECLINES]:
        click.echo(printable(f"  left {node}: {reason}"))
    if len(outcome.declined) > _SHOWN_DECLINES:
        click.echo(f"  and left {len(outcome.declined) - _SHOWN_DECLINES} more")

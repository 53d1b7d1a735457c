"""`mtop streamline`."""

from collections import Counter
from collections.abc import Sequence

import click
import onnx
import onnx_ir as ir

from mtop.cli.progress import progress_bars
from mtop.graph.load import ModelLike, has_external_data
from mtop.graph.save import save
from mtop.kernels.base import MtopError, printable
from mtop.runtime.files import files_name
from mtop.transforms.streamline.api import Streamlined, streamlined, with_input_type
from mtop.verification.api import verify
from mtop.verification.binding import belied_labels, user_samples

_NO_BETTER = (
    "the integer graph is proved, but the original's own float rounding decides many of its levels, "
    "so no integer graph can do better"
)


def streamline(
    model: str, output: str, lower: bool, input_type: str | None, inputs: Sequence[str], default_axis: int | None
) -> int:
    if inputs:
        _check_labels(with_input_type(model, input_type, default_axis), model, inputs)
    result = streamlined(model, lower=lower, input_type=input_type, default_axis=default_axis)
    _describe(result)
    original: ModelLike = model if input_type is None else ir.to_proto(with_input_type(model, input_type))
    with progress_bars() as advance:
        report = verify(original, result.model, inputs or None, default_axis=default_axis, progress=advance)
    click.echo(str(report))
    flips_often = report.proved and report.first is not None and report.first.kind == "frequent"
    if not (report.ok or flips_often):
        click.echo("the proof failed, so nothing was written")
        return 2 if report.verdict == "inconclusive" else 1
    save(result.model, output, external_data=has_external_data(model))
    remark = _NO_BETTER if flips_often else "proved" if report.proved else "tested, but not proved"
    click.echo(printable(f"wrote {output}: {remark}{f', for inputs that hold {input_type}' * bool(input_type)}"))
    return 1 if flips_often else 0


def _check_labels(model: ir.Model, name: str, inputs: Sequence[str]) -> None:
    """The result is right only for the integers that its inputs are labelled with."""
    if belied := belied_labels(model, user_samples(model, name, inputs, ())):
        raise MtopError(f"{files_name(inputs)}: {belied[0]}")


def node_counts(model: onnx.ModelProto) -> str:
    counts = Counter(node.op_type for node in model.graph.node)
    return printable(", ".join(f"{count} {op}" for op, count in counts.most_common()))


def _describe(result: Streamlined) -> None:
    click.echo(f"nodes      {node_counts(result.model)}")
    for node, reason in result.left_in_float:
        click.echo(printable(f"in float   {node}: {reason}"))

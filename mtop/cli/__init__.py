"""The command line. Each command imports its own work, so that `--help` starts at once."""

import sys
from typing import Any

import click

from mtop.cli.guard import guard
from mtop.cli.process import Terminated, closable_output, orderly_termination

COULD_NOT_RUN, INTERRUPTED = 2, 130

_model = click.argument("model")
_inputs = click.option(
    "-i",
    "--inputs",
    multiple=True,
    metavar="FILE",
    help="A .npy, .npz, ONNX .pb, .csv, .dat or .txt file; repeat it for several inputs.",
)
_default_axis = click.option(
    "--default-axis",
    type=int,
    metavar="1|-1",
    help="The channel axis of a rank-3 MultiThreshold that states none.",
)
_threads = click.option("--threads", type=click.IntRange(1), help="Default: all the cores that the process may use.")


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        try:
            import mtop.kernels  # noqa: F401
        except ImportError as error:  # it refuses the platform
            click.echo(f"mtop: error: {error}", err=True)
            sys.exit(COULD_NOT_RUN)
        with closable_output(), orderly_termination():
            return super().main(*args, **options)

    def invoke(self, ctx: click.Context) -> Any:
        """Exit status 1 means that the models differ, so no failure may end that way."""
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except Terminated as stop:
            ctx.exit(stop.status)
        except KeyboardInterrupt:
            click.echo("mtop: interrupted", err=True)
            ctx.exit(INTERRUPTED)
        except Exception as error:
            from mtop.kernels.base import MtopError, printable

            text = str(error) if isinstance(error, MtopError) else f"{type(error).__name__}: {error}"
            click.echo(f"mtop: error: {printable(text)}", err=True)
            ctx.exit(COULD_NOT_RUN)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mtop")
def main() -> None:
    """Run, streamline and verify QONNX and FINN networks.

    Exit status: 0 for success or a match, 1 if the models differ, 2 if mtop could not run or could not tell.
    """


@main.command("demo")
@click.option("--save", "folder", metavar="FOLDER", help="Keep its models and data, which the manual's examples use.")
def _demo(folder: str | None) -> None:
    """Streamline and prove a residual network, then find a planted fault."""
    from mtop.cli.demo import demo

    sys.exit(demo(folder))


@main.command("run")
@_model
@_inputs
@click.option("-o", "--output", metavar="OUT.npz", help="Save the results, keyed by tensor name.")
@click.option("--tensor", "tensors", multiple=True, metavar="NAME", help="Compute this inner tensor too; repeatable.")
@click.option("--labels", metavar="FILE", help="Each sample's class; prints top-1 accuracy.")
@_threads
@_default_axis
@guard(models=["model"], arrays=["inputs", "labels"], archives=["output"])
def _run(**options: Any) -> None:
    """Run a model on samples, or on one generated sample."""
    from mtop.cli.run import run

    run(**options)


@main.command("verify")
@click.argument("models", nargs=-1, required=True, metavar="ORIGINAL TRANSFORMED...")
@_inputs
@click.option(
    "--expected", multiple=True, metavar="FILE", help="Compare with saved outputs, or a context of all tensors."
)
@click.option("--pre", metavar="MODEL", help="Preprocessing that goes before the original, as later models have it.")
@click.option("--json", "json_file", metavar="FILE", help="Write the report as JSON.")
@click.option("--html", "html_file", metavar="FILE", help="Write the report as one web page.")
@click.option("--save-input", metavar="FILE.npz", help="Where to save a failing input. Default: a temporary file.")
@click.option("--strict", is_flag=True, help="Fail on the verdict 'rounding' too.")
@click.option("--atol", type=float, help="Absolute tolerance for the outputs, in place of the default.")
@click.option("--rtol", type=float, help="Relative tolerance for the outputs, in place of the default.")
@click.option("--samples", type=click.IntRange(1), help="How many inputs to generate. Default: up to 100.")
@click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="For generated inputs and the proof."
)
@_threads
@_default_axis
@guard(
    models=["models", "pre"], arrays=["inputs", "expected"], results=["json_file", "html_file"], archives=["save_input"]
)
def _verify(**options: Any) -> None:
    """Compare graphs with an original, and say where and why they differ.

    Several models, or a folder of them, are a chain: the first step that breaks is named.
    """
    from mtop.cli.verify import verify

    sys.exit(verify(**options))


@main.command("transform")
@_model
@click.option("-o", "--output", required=True, metavar="OUT", help="The model to write. It may be MODEL.")
@click.option("-p", "--pass", "passes", multiple=True, metavar="PASS", help="Run these passes, in order.")
@click.option(
    "--assume-finite", is_flag=True, help="Let simplify-arithmetic ignore NaN, infinity and the sign of zero."
)
@click.option(
    "--max-bit-growth",
    type=click.IntRange(0),
    metavar="BITS",
    help="How far absorb-bias may widen a datatype.",
)
@_inputs
@click.option("--samples", type=click.IntRange(1), help="How many inputs to generate for the check.")
@_default_axis
@guard(models=["model"], arrays=["inputs"], new_models=["output"])
def _transform(**options: Any) -> None:
    """Apply passes that keep every value, verify the result, and write it.

    \b
    By default: fold-constants, quant-to-thresholds, simplify-arithmetic,
                move-transposes, absorb-bias, absorb-into-thresholds
    On request: set-channel-axis
    """
    from mtop.cli.transform import transform

    sys.exit(transform(**options))


@main.command("streamline")
@_model
@click.option("-o", "--output", required=True, metavar="OUT", help="The model to write. It may be MODEL.")
@click.option("--lower", is_flag=True, help="Write the channels-last form that FINN converts to hardware layers.")
@click.option("--input-type", metavar="DATATYPE", help="The integers that the input holds, such as UINT8.")
@_inputs
@_default_axis
@guard(models=["model"], arrays=["inputs"], new_models=["output"])
def _streamline(**options: Any) -> None:
    """Rewrite a network with integer weights and thresholds, prove the result, and write it.

    A layer that has no integer form stays in float, and is named with the reason.
    """
    from mtop.cli.streamline import streamline

    sys.exit(streamline(**options))


@main.command("inspect")
@_model
@_inputs
@click.option("--json", "json_file", metavar="FILE", help="Write everything as JSON.")
@_default_axis
@guard(models=["model"], arrays=["inputs"], results=["json_file"])
def _inspect(**options: Any) -> None:
    """List inputs, outputs, layers and threshold nodes, and flag what looks wrong.

    With inputs, it adds the sums and the levels that they reach, and dead and saturated channels.
    """
    from mtop.cli.inspect import inspect

    inspect(**options)

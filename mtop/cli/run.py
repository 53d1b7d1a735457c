"""`mtop run`."""

import contextlib
import gc
from collections.abc import Sequence

import click
import numpy as np

from mtop.cli.accuracy import Accuracy
from mtop.cli.progress import progress_bars
from mtop.graph.values import show_shape
from mtop.kernels.base import Array, printable
from mtop.runtime.files import files_name, read_arrays, writing_npz
from mtop.runtime.session import Session

_SHOWN_VALUES = 12


def run(
    model: str,
    inputs: Sequence[str],
    output: str | None,
    tensors: Sequence[str],
    labels: str | None,
    threads: int | None,
    default_axis: int | None,
) -> None:
    generated = [] if inputs else _generated(model, default_axis)  # first, so that one graph is in memory at a time
    session = Session(model, threads=threads, default_axis=default_axis)
    input_names = [info.name for info in session.get_inputs()]
    names = list(dict.fromkeys([*(info.name for info in session.get_outputs()), *tensors]))
    arrays = read_arrays(inputs, input_names) if inputs else generated
    samples = session.samples(arrays, names, files_name(inputs))
    accuracy = Accuracy(labels, samples, names[0]) if labels else None
    first: list[Array] = []
    with contextlib.ExitStack() as stack:
        save = stack.enter_context(writing_npz(output, samples.joined_shape)) if output else None
        advance = stack.enter_context(progress_bars())
        for _, stacks in session.stream(samples, names):
            first = first or stacks
            if save:
                save(dict(zip(names, stacks, strict=True)))
            if accuracy:
                accuracy.add(stacks[0])
            advance(model, len(stacks[0]), samples.count)
    for name, chunk in zip(names, first, strict=True):
        values = np.array2string(chunk[0].ravel(), 100, 6, threshold=_SHOWN_VALUES, edgeitems=4)
        shape = show_shape(samples.joined_shape(chunk.shape[1:], name))
        click.echo(f"{printable(name)}  {chunk.dtype} {shape}\n  {'first sample: ' * (samples.count > 1)}{values}")
    if accuracy:
        click.echo(accuracy.summary())


def _generated(model: str, default_axis: int | None) -> list[Array]:
    from mtop.verification.inputs import one_sample  # slow to import, and only for this

    arrays = one_sample(model, default_axis)
    gc.collect()  # graphs are full of cycles, so nothing else frees their weights
    if arrays:
        click.echo("no inputs were given (-i), so this is one generated sample", err=True)
    return arrays

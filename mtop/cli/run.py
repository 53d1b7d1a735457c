"""`mtop run`."""

import contextlib
from collections.abc import Sequence

import click
import numpy as np

from mtop.cli.progress import progress_bars
from mtop.graph.values import show_shape
from mtop.kernels.base import Array, MtopError, about, printable
from mtop.kernels.thresholds import as_numbers
from mtop.runtime.files import files_name, read_arrays, read_one_array, writing_npz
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
    session = Session(model, threads=threads, default_axis=default_axis)
    input_names = [info.name for info in session.get_inputs()]
    names = list(dict.fromkeys([*(info.name for info in session.get_outputs()), *tensors]))
    arrays = read_arrays(inputs, input_names) if inputs else _generated(model, default_axis)
    samples = session.samples(arrays, names, files_name(inputs))
    accuracy = _Accuracy(labels) if labels else None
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
        summary = accuracy.summary() if accuracy else None
    for name, chunk in zip(names, first, strict=True):
        values = np.array2string(chunk[0].ravel(), 100, 6, threshold=_SHOWN_VALUES, edgeitems=4)
        shape = show_shape(samples.joined_shape(chunk.shape[1:]))
        click.echo(f"{printable(name)}  {chunk.dtype} {shape}\n  {'first sample: ' * (samples.count > 1)}{values}")
    if summary:
        click.echo(summary)


def _generated(model: str, default_axis: int | None) -> list[Array]:
    from mtop.verify.inputs import one_sample  # slow to import, and only for this

    arrays = one_sample(model, default_axis)
    if arrays:
        click.echo("no inputs were given (-i), so this is one generated sample", err=True)
    return arrays


class _Accuracy:
    """Top-1 of the first output, which holds each sample's scores or its class."""

    def __init__(self, path: str) -> None:
        self._path, self._right, self._seen = path, 0, 0
        with about(path):
            labels = np.atleast_1d(as_numbers(read_one_array(path), "the labels"))
            self._labels = labels.reshape(len(labels), -1) if labels.size else labels.reshape(0, 1)

    def add(self, stack: Array) -> None:
        width = next((n for n in stack.shape[:1:-1] if n > 1), 1) if stack.ndim > 2 else stack[0].size
        rows = stack.reshape(-1, width)
        wanted = self._labels[self._seen : self._seen + len(rows)]
        self._seen += len(rows)
        if len(wanted) == len(rows):
            found = rows.argmax(axis=1) if width > 1 else rows[:, 0]
            self._right += int((found == (wanted.argmax(axis=1) if wanted.shape[1] > 1 else wanted[:, 0])).sum())

    def summary(self) -> str:
        if self._seen != len(self._labels):
            raise MtopError(f"{self._path}: it holds {len(self._labels)} labels, but there are {self._seen} results")
        return f"top-1 accuracy  {self._right / self._seen:.2%} ({self._right} of {self._seen})"

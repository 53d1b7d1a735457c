"""Run a graph as it is written, and read off its levels, scores and outputs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis.terms import Layer, evaluate
from mtop.graph.edit import Editor
from mtop.graph.values import dtype_of, static_shape
from mtop.kernels.base import Array
from mtop.verification.subject import Subject


class Run(NamedTuple):
    """Stacks of some samples."""

    numbers: dict[ir.Value, Array]  # of each layer that has levels, as (samples, elements)
    tensors: dict[ir.Value, Array]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for arrays in self for array in arrays.values())


def numbers_in(layer: Layer, stack: Array) -> Array:
    held = layer.held
    dtype = np.float32 if held.whole and max(-held.low.min(), held.high.max()) < 1 << 16 else np.float64
    with np.errstate(all="ignore"):
        numbers = np.subtract(stack, held.bias, dtype=dtype) if held.bias.any() else stack
        numbers = np.divide(numbers, np.where(held.scale == 0, 1, held.scale).astype(dtype), dtype=dtype)
        return np.asarray(np.rint(numbers, out=numbers) if held.whole else numbers).reshape(len(stack), -1)


def tensor_of(layer: Layer, numbers: Array) -> Array:
    dtype, held = dtype_of(layer.value), layer.held
    values = held.scale * numbers.reshape(len(numbers), *layer.shape) + held.bias
    with np.errstate(invalid="ignore"):  # the other graph's type may be wider
        return np.asarray(values if dtype.kind == "f" else np.nan_to_num(values), dtype)


class Runner:
    """With `forced` layers, it takes their numbers from outside, and reports what they would have been."""

    def __init__(self, subject: Subject, forced: Sequence[Layer] = (), with_roots: bool = False) -> None:
        self._subject = subject
        self._layers = {layer.value: layer for layer in subject.stepped}
        self._forced = list({layer.value: layer for layer in forced}.values())
        ends = [value for ending in subject.endings for value in (ending.output, ending.scores)]
        self._tensors = list(
            dict.fromkeys([*ends, *(layer.start for layer in (subject.stepped if with_roots else ()))])
        )
        with subject.network.lock:
            editor = Editor(subject.network.model).at(None) if forced else None
            twins = {layer.value: _twin(editor, layer.value) for layer in self._forced if editor}
        wanted = [*(twins.get(value, value) for value in self._layers), *self._tensors]
        self._program = subject.program(wanted, [layer.value for layer in self._forced])
        self.stackable = None not in map(static_shape, ends)
        self.chunk = self._program.chunk if self.stackable else 1

    def run(self, inputs: Sequence[Array], numbers: dict[ir.Value, Array] | None = None) -> Run:
        given = [tensor_of(layer, (numbers or {})[layer.value]) for layer in self._forced]
        results = self._program.run_stack([*inputs, *given])
        found = {value: numbers_in(layer, results.pop(0)) for value, layer in self._layers.items()}
        return Run(found, dict(zip(self._tensors, results, strict=True)))

    def roots(self, layer: Layer, run: Run, samples: Array) -> Array:
        """A layer's root in some samples of a forced run, as (samples, elements)."""
        start, held = self._subject.terms[layer.start], self._subject.facts[layer.start]
        with np.errstate(all="ignore"):
            numbers = (run.tensors[layer.start][samples] - held.bias) / np.where(held.scale == 0, 1, held.scale)
            roots = evaluate(layer.root, lambda term: numbers if term is start else None)
        return (np.rint(roots) if held.whole else roots).reshape(len(samples), -1)


def _twin(editor: Editor, value: ir.Value) -> ir.Value:
    """The same result from a node of its own, which nothing reads."""
    node = value.producer()
    assert node is not None
    twin = editor.copy(node, node.inputs)
    twin.shape = value.shape
    return twin

"""Top-1 accuracy for `mtop run --labels`."""

import numpy as np
import onnx_ir as ir

from mtop.graph.values import operand, rank, standard_op, subgraphs
from mtop.kernels.base import Array, MtopError, about
from mtop.kernels.threshold.thresholds import as_numbers
from mtop.ops.kinds import Elementwise, Move, elementwise, kind_of, steps
from mtop.ops.kinds.moves import gathered_axis
from mtop.runtime.files import read_one_array
from mtop.runtime.samples import Samples

_KEEPING_CLASSES = (elementwise.ADD, elementwise.SUBTRACT, elementwise.CONVERT, steps.TRUNCATE)
_ONE_CLASS = ("ArgMax", "ArgMin")


class Accuracy:
    """Scores an output that holds each sample's scores, its best classes, or one decision."""

    def __init__(self, path: str, samples: Samples, output: str) -> None:
        self._path, self._samples, self._output = path, samples, output
        with about(f"output {output!r}"):
            self._picker = _picker(samples.tensor(output))
        self._right = self._seen = self._width = 0
        with about(path):
            self._labels = np.atleast_1d(as_numbers(read_one_array(path), "the labels").squeeze())

    def add(self, stack: Array) -> None:
        with about(self._path):
            if not self._width:
                self._width = self._numbers_per_result(stack.shape[1:])
                self._labels = self._classes(self._samples.count * stack[0].size // self._width)
            rows = stack.reshape(-1, self._width)
            self._right += int(self._hits(rows, self._labels[self._seen : self._seen + len(rows)]).sum())
        self._seen += len(rows)

    def _numbers_per_result(self, shape: tuple[int, ...]) -> int:
        if self._picker in _ONE_CLASS:
            return 1
        only_vectors = all(stack.ndim < 3 for stack in self._samples.stacks)
        if (len(shape) > 1 or not only_vectors) and self._samples.starts_with_batch(shape, self._output):
            shape = shape[1:]
        return next((n for n in reversed(shape) if n > 1), 1)

    @property
    def _holds_scores(self) -> bool:
        return not self._picker and self._width > 1

    def _classes(self, results: int) -> Array:
        """Check all the labels at the first chunk, so that wrong ones do not waste a long run."""
        labels, classes = self._labels, self._width
        if results == 1 and labels.ndim == 1 and labels.sum() == np.count_nonzero(labels) == 1 < len(labels):
            labels = labels[None]  # a single one-hot row
        if labels.ndim == 2:
            labels, classes = labels.argmax(axis=1), labels.shape[1]
        if labels.ndim > 1 or _has_fractions(labels):
            raise MtopError("labels must be whole numbers, or one-hot rows")
        if len(labels) != results or not results:
            raise MtopError(f"it holds {len(labels)} labels, but there are {results} results")
        if self._holds_scores and (classes != self._width or labels.min() < 0 or labels.max() >= classes):
            raise MtopError(f"the labels are not classes from 0 to {self._width - 1}, which the model scores")
        return labels.astype(np.int64)

    def _hits(self, rows: Array, wanted: Array) -> Array:
        if self._holds_scores:
            return np.asarray(rows.argmax(axis=1) == wanted)
        if _has_fractions(rows[:, 0]):
            raise MtopError("the model gives one fractional number a sample, which names no class")
        return np.asarray(np.maximum(rows[:, 0], 0) == np.maximum(wanted, 0))  # a bipolar -1 is class 0

    def summary(self) -> str:
        return f"top-1 accuracy  {self._right / self._seen:.2%} ({self._right} of {self._seen})"


def _has_fractions(numbers: Array) -> bool:
    return bool((numbers != np.floor(numbers.astype(np.float64))).any())


def _picker(value: ir.Value | None) -> str | None:
    """The op that picks the classes which a tensor holds, if it holds classes. LabelSelect is lowered to TopK."""
    while value is not None and (node := value.producer()) is not None:
        op, varying = standard_op(node), [v for v in node.inputs if v is not None and v.const_value is None]
        if op == "TopK" and value.index() == 0:
            raise MtopError(f"it holds the sorted scores of node {node.name!r}, which name no class")
        if op in (*_ONE_CLASS, "TopK"):
            return op
        if op == "If":
            value = subgraphs(node)[0].outputs[value.index() or 0]
        elif gathered_axis(node) is not None and operand(node, 0) not in varying:
            value = node.inputs[1] if rank(operand(node, 0)) == 1 else None  # a table of class numbers
        else:
            value = next(iter(varying), None) if _passes_on(node) else None
    return None


def _passes_on(node: ir.Node) -> bool:
    kind = kind_of(node)
    if isinstance(kind, Elementwise):
        return kind.function in _KEEPING_CLASSES
    return (isinstance(kind, Move) and kind.fill is None) or standard_op(node) == "CastLike"

"""Top-1 accuracy for `mtop run --labels`."""

import numpy as np

from mtop.kernels.base import Array, MtopError, about
from mtop.kernels.threshold.thresholds import as_numbers
from mtop.runtime.files import read_one_array


class Accuracy:
    """Scores an output that holds each sample's scores, its best classes as integers, or one decision."""

    def __init__(self, path: str) -> None:
        self._path, self._right, self._seen, self._one_hot = path, 0, 0, None
        with about(path):
            labels = np.atleast_1d(as_numbers(read_one_array(path), "the labels").squeeze())
            if labels.ndim == 2:
                labels, self._one_hot = labels.argmax(axis=1), labels.shape[1]
            if labels.ndim > 1 or (labels != np.floor(labels.astype(np.float64))).any():
                raise MtopError("labels must be whole numbers, or one-hot rows")
        self._labels = labels.astype(np.int64)

    def add(self, stack: Array) -> None:
        width = next((n for n in stack.shape[:0:-1] if n > 1), 1)
        rows = stack.reshape(-1, width)
        wanted = self._labels[self._seen : self._seen + len(rows)]
        self._seen += len(rows)
        if len(wanted) == len(rows):
            with about(self._path):
                self._right += int(self._hits(rows, wanted).sum())

    def _hits(self, rows: Array, wanted: Array) -> Array:
        classes, first = rows.shape[1], rows[:, 0]
        if rows.dtype.kind == "f" and classes > 1:
            if self._one_hot not in (None, classes) or wanted.min() < 0 or wanted.max() >= classes:
                raise MtopError(f"the labels are not classes from 0 to {classes - 1}, which the model scores")
            return np.asarray(rows.argmax(axis=1) == wanted)
        if (first != np.floor(first.astype(np.float64))).any():
            raise MtopError("the model gives one fractional number a sample, which names no class")
        return np.asarray(np.maximum(first, 0) == np.maximum(wanted, 0))  # a bipolar -1 is class 0

    def summary(self) -> str:
        if self._seen != len(self._labels):
            raise MtopError(f"{self._path}: it holds {len(self._labels)} labels, but there are {self._seen} results")
        return f"top-1 accuracy  {self._right / self._seen:.2%} ({self._right} of {self._seen})"

"""Seeded inputs that suit a model. Each sample depends only on the seed and its own number."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from mtop.graph.datatypes import integer_range
from mtop.graph.load import ModelLike, load, source_name
from mtop.graph.values import attribute, dtype_of, is_numeric, operand, standard_op, static_shape
from mtop.kernels.base import Array, MtopError, about
from mtop.ops.ranges import SELECTIONS
from mtop.runtime.network import Network
from mtop.verification.binding import bind, input_labels
from mtop.verification.sites import Subject

LARGEST_SAMPLE = 1 << 26  # elements in one generated input
_SMALL_INTEGERS, _INTEGERS = (0, 2), (-1000, 1000)
_ARITHMETIC = ("Add", "Sub", "Mul", "Max", "Min", "Equal", "Less", "Greater", "Where", "Concat", "MatMul")


class Source(Protocol):
    count: int

    def take(self, begin: int, end: int) -> list[Array]: ...


class Generated:
    """Beside the user's own data only float inputs are made up, since integers may be indices or lengths."""

    def __init__(
        self,
        subject: Subject,
        others: Sequence[ir.Value],
        labels: Sequence[str | None],
        count: int,
        seed: int,
        given: Source | None,
    ) -> None:
        self.count, self._seed, self._given = count, seed, given
        self._inputs = [
            None
            if given and (dtype_of(value).kind != "f" or not subject.sites)
            else _Input(subject, value, other, label)
            for value, other, label in zip(subject.network.inputs, others, labels, strict=True)
        ]
        self.description = "; ".join(dict.fromkeys(one.description for one in self._inputs if one))

    def _draw(self, k: int, number: int) -> Array:
        if one := self._inputs[k]:
            return one.draw(number, np.random.default_rng([self._seed, k, number]))
        assert self._given is not None
        return self._given.take(number % self._given.count, number % self._given.count + 1)[k][0, ...]

    def take(self, begin: int, end: int) -> list[Array]:
        numbers = range(begin, min(end, self.count))
        return [np.stack([self._draw(k, number) for number in numbers]) for k in range(len(self._inputs))]


def generated_samples(model: ModelLike, count: int, seed: int, default_axis: int | None) -> Source:
    """Inputs for a model on its own. They are made as they are taken, and keep none of its weights alive."""
    loaded, name = load(model, default_axis), source_name(model)
    bind([loaded, loaded], [name, name], None)
    network = Network(loaded, name)
    with about(name):
        return Generated(Subject(network), network.inputs, input_labels(network, None), count, seed, None)


def one_sample(model: ModelLike, default_axis: int | None) -> list[Array]:
    return [stack[0, ...] for stack in generated_samples(model, 1, 0, default_axis).take(0, 1)]


class _Input:
    def __init__(self, subject: Subject, value: ir.Value, other: ir.Value, label: str | None) -> None:
        self.shape = static_shape(value) or ()
        if not is_numeric(value) or math.prod(self.shape) > LARGEST_SAMPLE:
            raise MtopError(
                f"cannot generate input {value.name!r}: the limit is {LARGEST_SAMPLE:,} numbers a sample, "
                f"and it is {value.dtype} of shape {self.shape}"
            )
        self.dtype = dtype_of(value)
        self.boundaries, self.rows = self._first_boundaries(subject, value)
        self.integers = _integers(value, [self.dtype, dtype_of(other)], label, self.boundaries)
        self.description = (
            f"{label or 'integers'} from {self.integers[0]} to {self.integers[1]}"
            if self.integers
            else "normal values"
            if self.boundaries is None
            else "across the first quantizer's range and at its boundaries"
        )

    def _first_boundaries(self, subject: Subject, value: ir.Value) -> tuple[Array | None, Any]:
        """The first quantizer's boundaries as values of this input, and each element's row of them."""
        site = next((site for site in subject.sites if site.at_input and site.chain.source is value), None)
        if site is None:
            return None, 0
        chain = site.chain
        table = np.where(chain.directions()[:, None] < 0, -1.0, 1.0) * chain.pull_back(site.stairs.thresholds)
        usable = np.abs(table) < 1e30
        if not usable.any():
            return None, 0
        table = np.where(usable, table, np.median(table[usable]))
        trailing = len(self.shape) - 1 - (chain.source_axis or 0)
        return table, np.arange(len(table)).reshape(-1, *[1] * trailing) if len(table) > 1 else 0

    def draw(self, number: int, rng: np.random.Generator) -> Array:
        if self.integers:
            low, high, step = self.integers
            count = (high - low) // step + 1
            picks = np.minimum(np.floor(self._fractions(number, rng) * count), count - 1)
            return np.asarray(low + step * picks, self.dtype)
        if self.boundaries is None:
            spread = (1.0, 0.25, 1.0, 4.0)[number % 4]
            plain = self._fractions(number, rng) if number % 8 in (2, 3) else spread * rng.standard_normal(self.shape)
            return np.asarray(plain, self.dtype)
        least, most = self.boundaries.min(axis=1)[self.rows], self.boundaries.max(axis=1)[self.rows]
        steps = self.boundaries.shape[1]
        margin = np.where(
            most > least,
            (most - least) * max(0.02, 1 / steps),
            np.where(np.abs(most) > 1e-6, np.abs(most), 1),
        )
        x = np.asarray(least - margin + self._fractions(number, rng) * (most - least + 2 * margin), self.dtype)
        if number % 4 != 2:
            return x
        at = self.boundaries[self.rows, rng.integers(steps, size=self.shape)].astype(self.dtype)
        beside = np.nextafter(at, at + rng.integers(-1, 2, self.shape).astype(self.dtype) * (1 + np.abs(at)))
        return np.asarray(np.where(rng.random(self.shape) < 0.5, beside, x), self.dtype)

    def _fractions(self, number: int, rng: np.random.Generator) -> Array:
        """Values from 0 to 1. Noise alone averages out in deep layers, so odd samples vary in the large too."""
        noise = np.asarray(rng.random(self.shape))
        if number in (4, 8, 12):  # the extremes
            return {4: np.zeros_like(noise), 8: np.ones_like(noise), 12: np.rint(noise)}[number]
        if number % 2 == 0:
            return noise
        coarse = np.asarray(rng.random([min(n, 4) for n in self.shape])) ** rng.uniform(0.3, 3)
        for axis, n in enumerate(self.shape):
            coarse = coarse.take(np.arange(n) * min(n, 4) // max(n, 1), axis=axis)
        share = rng.random()
        return np.asarray(share * coarse + (1 - share) * noise)


def _usable_integers(value: ir.Value) -> tuple[int, int] | None:
    """What an integer can be if it serves as an index, a divisor or a length; None if it is only data."""
    limits = []
    for node, index in value.uses():
        op = standard_op(node)
        if op == "Gather" and index == 1 and (shape := static_shape(operand(node, 0))):
            limits.append((0, shape[attribute(node, "axis", 0)] - 1))
        elif op in ("Div", "Mod") and index == 1:
            limits.append((1, _INTEGERS[1]))
        elif op in ("ConstantOfShape", "Loop", "OneHot", "Range") or (index > 0 and op not in _ARITHMETIC):
            limits.append(_SMALL_INTEGERS)
        elif (
            op in (*SELECTIONS, "Cast", "Concat")
            and is_numeric(node.outputs[0])
            and dtype_of(node.outputs[0]).kind != "f"
        ):
            limits += filter(None, [_usable_integers(node.outputs[0])])
    return (max(low for low, _ in limits), min(high for _, high in limits)) if limits else None


def _integers(
    value: ir.Value, dtypes: Sequence[Any], label: str | None, boundaries: Array | None
) -> tuple[int, int, int] | None:
    """(least, greatest, step) if the input takes only integers."""
    whole = [dtype for dtype in dtypes if dtype.kind != "f"]
    limits = integer_range(label)
    if limits is None and not whole:
        return None
    if limits is None:
        narrow = min(dtype.itemsize for dtype in whole) <= 2
        limits = (*(_usable_integers(value) or ((-(1 << 16), 1 << 16) if narrow else _INTEGERS)), 1)
        if boundaries is not None:
            limits = (math.floor(boundaries.min()) - 2, math.ceil(boundaries.max()) + 2, 1)
    low, high = max(limits[0], -(1 << 24)), min(limits[1], 1 << 24)  # what float32 holds exactly
    for dtype in whole:
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        low, high = min(max(low, least), most), max(min(high, most), least)
    return low, high, limits[2]

"""The integer network inside a graph, with no scales, biases or layouts left in it.

A term stands for the numbers n of a tensor that is `scale * n + bias`. Layers and other cuts are the only terms that
are no polynomial in their operands. Arrays of a term's numbers have one more axis in front, for several at once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis.curves import Curve
from mtop.analysis.scaled import Scaled
from mtop.graph.values import origin
from mtop.kernels.base import Array
from mtop.kernels.process import cached
from mtop.ops.kinds import Elementwise, Pool, Product, Rowwise
from mtop.ops.kinds.broadcast import with_rank
from mtop.ops.kinds.moves import PADDING

_TAPS_IN_CACHE = 1 << 15


class Operand(NamedTuple):
    """`factor * term + offset`. Both broadcast to the term, and are integers if the reader is whole."""

    term: "Term"
    factor: Array = np.ones(())
    offset: Array = np.zeros(())

    @property
    def is_plain(self) -> bool:
        return bool((self.factor == 1).all() and not self.offset.any())

    def of(self, numbers: Array) -> Array:
        return numbers if self.is_plain else np.asarray(self.factor * numbers + self.offset)


@dataclass(eq=False, repr=False)
class Term:
    value: ir.Value  # a tensor that holds it
    held: Scaled  # how that tensor holds it
    shape: tuple[int, ...]
    operands: Sequence[Operand]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        node = self.value.producer()
        return str(self.value.name) if node is None else origin(node)[0]

    def compute(self, *operands: Array) -> Array:
        """Its numbers, from those of its operands. A cut has no such rule."""
        raise NotImplementedError

    def pull(self, weights: Array, absolute: bool) -> list[Array]:
        """How a weighted sum of its elements weighs each operand's. Where that is no number, any that is not 0."""
        return [np.full(operand.term.shape, np.abs(weights).max(initial=0)) for operand in self.operands]


def summed_to(array: Array, shape: tuple[int, ...]) -> Array:
    """Undo a broadcast."""
    lengths = (1,) * (array.ndim - len(shape)) + shape
    return np.asarray(array.sum(axis=tuple(k for k, n in enumerate(lengths) if n == 1))).reshape(shape)


def _scattered(weights: Array, picks: Array, size: int) -> Array:
    return np.bincount(picks.ravel() + 1, np.broadcast_to(weights, picks.shape).ravel(), size + 1)[1:]


def _aligned(numbers: Array, rank: int) -> Array:
    return numbers.reshape(len(numbers), *with_rank(numbers[0, ...], rank).shape)


@dataclass(eq=False, repr=False)
class Constant(Term):
    numbers: Array


@dataclass(eq=False, repr=False)
class Moved(Term):
    """Elements of its operands, which are counted as one flat list. Padding is 0."""

    picks: Callable[[], Array]

    def compute(self, *operands: Array) -> Array:
        flat = [numbers.reshape(len(numbers), -1) for numbers in operands]
        picks = self.picks()
        if len(flat) > 1 or picks.min() == PADDING:
            flat = [np.hstack([*flat, np.zeros((len(flat[0]), 1))])]
        return flat[0].take(picks, axis=1)

    def pull(self, weights: Array, absolute: bool) -> list[Array]:
        ends = np.cumsum([operand.term.size for operand in self.operands])
        parts = np.split(_scattered(weights, self.picks(), int(ends[-1])), ends[:-1])
        return [part.reshape(operand.term.shape) for part, operand in zip(parts, self.operands, strict=True)]


@dataclass(eq=False, repr=False)
class Sum(Term):
    def compute(self, *operands: Array) -> Array:
        total = sum((_aligned(numbers, len(self.shape)) for numbers in operands), np.zeros(()))
        return np.broadcast_to(total, (len(total), *self.shape))

    def pull(self, weights: Array, absolute: bool) -> list[Array]:
        return [summed_to(weights, operand.term.shape) for operand in self.operands]


@dataclass(eq=False, repr=False)
class Weighed(Term):
    """A product with constant weights."""

    product: Product
    input_scales: Array  # as (groups, inputs of a group)

    def weights(self, dtype: Any = np.float64) -> Array:
        """In the product's normal form. They are integers if the term is whole."""
        stated, product = self.product.weights, self.product
        scales = np.repeat(self.input_scales, len(stated) // product.groups, axis=0)
        factors = scales * product.gain / np.broadcast_to(self.held.scale.ravel(), len(stated))[:, None]
        weights = np.multiply(stated, factors.reshape(*factors.shape, *[1] * (stated.ndim - 2)), dtype=dtype, order="C")
        return np.asarray(np.rint(weights, out=weights) if self.held.whole else weights)

    def compute(self, *operands: Array) -> Array:
        return self.product.apply(operands[0], self.weights(), self.shape)

    def pull(self, weights: Array, absolute: bool) -> list[Array]:
        own, source, windows = self.weights(), self.operands[0].term, self.product.windows
        if absolute:  # only whether a sum is 0 matters
            own, weights = (own != 0).astype(np.float32), (weights != 0).astype(np.float32)
        if windows is None:
            return [weights @ own]
        # One tap at a time, with the channels last. A tap reads no pixel twice, and a spare one takes the padding.
        groups, area = self.product.groups, math.prod(source.shape[2:])
        pixels = windows.view(np.arange(area).reshape(source.shape[2:]), self.shape[2:], area)
        own = np.ascontiguousarray(np.moveaxis(own.reshape(groups, len(own) // groups, own.shape[1], -1), -1, 0))
        weights = weights.reshape(self.shape[0], *own.shape[1:3], -1).swapaxes(2, 3)
        pulled = np.zeros((*weights.shape[:2], area + 1, own.shape[3]), own.dtype)
        for matrices, read in zip(own, pixels.reshape(-1, len(own)).T, strict=True):
            pulled[:, :, read] += weights @ matrices
        return [pulled[:, :, :area].swapaxes(2, 3).reshape(source.shape)]


def windows_of(pool: Pool, places: Array, shape: tuple[int, ...]) -> Array:
    """For an array of indices shaped like a pool's input: those in each window, on one last axis."""
    view, axes = pool.view(places, PADDING)
    return np.moveaxis(view, axes, range(-len(axes), 0)).reshape(*shape, -1)


@dataclass(eq=False, repr=False)
class Total(Term):
    """The sum of each window of a pool."""

    pool: Pool

    def compute(self, *operands: Array) -> Array:
        view, axes = self.pool.view(operands[0], 0)
        return np.asarray(view.sum(axis=axes)).reshape(len(view), *self.shape)

    def pull(self, weights: Array, absolute: bool) -> list[Array]:
        source = self.operands[0].term
        picks = windows_of(self.pool, np.arange(source.size).reshape(source.shape), self.shape)
        return [_scattered(weights[..., None], picks, source.size).reshape(source.shape)]


@dataclass(eq=False, repr=False)
class Maximum(Term):
    """The largest of each window of elements, or the smallest where `signs` is -1. Padding takes no part."""

    pool: Pool
    windows: Callable[[], Array]  # the flat indices in each, on one last axis
    signs: Array

    def reduce(self, numbers: Array, extreme: Callable[[Array, Array], Array]) -> Array:
        """`extreme(taps, present)` reduces the first axis of its arrays."""
        windows, signs = self.windows(), np.broadcast_to(self.signs, self.shape).ravel()
        windows, numbers = windows.reshape(self.size, -1), np.ascontiguousarray(numbers).reshape(len(numbers), -1)
        result, step = np.empty((len(numbers), self.size)), max(1, _TAPS_IN_CACHE // windows.shape[1])
        for some in (slice(begin, begin + step) for begin in range(0, self.size, step)):
            picks = np.ascontiguousarray(windows[some].T)
            present = picks != PADDING
            for one, out in zip(numbers, result, strict=True):
                out[some] = signs[some] * extreme(signs[some] * one.take(picks), present)
        return result.reshape(len(numbers), *self.shape)

    def compute(self, *operands: Array) -> Array:
        return self.reduce(operands[0], lambda taps, present: taps.max(axis=0, where=present, initial=-np.inf))

    def pull(self, weights: Array, absolute: bool) -> list[Array]:
        source = self.operands[0].term
        return [_scattered(weights[..., None], self.windows(), source.size).reshape(source.shape)]


@dataclass(eq=False, repr=False)
class Multiplied(Term):
    """The product of two terms: element by element, or as matrices."""

    as_matrices: bool

    def compute(self, *operands: Array) -> Array:
        a, b = (_aligned(numbers, len(self.shape)) for numbers in operands)
        return np.asarray(a @ b if self.as_matrices else a * b)

    def pull(self, weights: Array, absolute: bool) -> list[Array]:
        shapes = [operand.term.shape for operand in self.operands]
        if not self.as_matrices:
            return [summed_to(weights, shape) for shape in shapes]
        kept = weights.sum(axis=-1, keepdims=True), weights.sum(axis=-2, keepdims=True)
        spelled = (
            np.broadcast_to(w, (*weights.shape[:-2], *shape[-2:])) for w, shape in zip(kept, shapes, strict=True)
        )
        return [summed_to(w, shape) for w, shape in zip(spelled, shapes, strict=True)]


class Cut(Term):
    """Where one polynomial ends and others start."""


@dataclass(eq=False, repr=False)
class Input(Cut):
    index: int


class Opaque(Cut):
    """A result of which only its node and its inputs' values are known. Without a fixed shape it is one number."""


@dataclass(eq=False, repr=False)
class OfRows(Cut):
    """A rowwise op of its operand's values."""

    op: Rowwise


@dataclass(eq=False, repr=False)
class Layer(Cut):
    """A curve of its one operand, the root. Elements in row -1 belong to another layer, and are 0 here."""

    bend: Elementwise  # the last op that is no straight line
    start: ir.Value  # the tensor that holds the root, before any move or pool
    plan: Callable[[], tuple[Curve, Array]] = field()

    @property
    def name(self) -> str:
        return origin(self.bend.node)[0]

    @property
    def root(self) -> Term:
        return self.operands[0].term

    @cached
    def _planned(self) -> tuple[Curve, Array]:
        return self.plan()

    @property
    def curve(self) -> Curve:
        return self._planned[0]

    @property
    def rows(self) -> Array:
        """Each element's row of the curve, in an array that broadcasts."""
        return self._planned[1]

    def pull(self, weights: Array, absolute: bool) -> list[Array]:
        stairs = self.curve.stairs
        varies = np.append(np.ones(len(self.curve.rows), bool) if stairs is None else stairs.jumps > 0, False)
        return [weights * varies[self.rows]]


def upstream(ends: Sequence[Term], stop: Callable[[Term], bool] = lambda _: False) -> list[Term]:
    """These terms and all that they follow from, in running order. What comes before a `stop` is left out."""
    order: dict[Term, None] = {}
    todo = list(reversed(ends))
    while todo:
        sources = () if stop(todo[-1]) else todo[-1].operands
        if missing := [operand.term for operand in reversed(sources) if operand.term not in order]:
            todo += missing
        else:
            order[todo.pop()] = None
    return list(order)


def is_cut(term: Term) -> bool:
    return isinstance(term, Cut)


def evaluate(
    end: Term, known: Callable[[Term], Array | None], rule: Callable[..., Array] = lambda term, *x: term.compute(*x)
) -> Array:
    """A term's numbers, from those of the terms that are `known`. `rule(term, *operands)` computes any other."""
    given: dict[Term, Array | None] = {}

    def is_given(term: Term) -> bool:
        if term not in given:
            given[term] = known(term)
        return given[term] is not None

    order = upstream([end], is_given)
    last_reader = {operand.term: term for term in order if given[term] is None for operand in term.operands}
    for term in order:
        if given[term] is None:
            operands: list[Any] = [given[operand.term] for operand in term.operands]
            given[term] = rule(term, *(operand.of(x) for operand, x in zip(term.operands, operands, strict=True)))
            for operand in term.operands:
                if last_reader[operand.term] is term:
                    given[operand.term] = np.empty(0)
    return np.asarray(given[end])


def pull_back(
    ends: dict[Term, Array], absolute: bool, stop: Callable[[Term], bool] = lambda _: False
) -> dict[Term, Array]:
    """How weighted sums of some terms' elements weigh those of the terms before them.

    With `absolute`, only whether they do: 1 for an element that can reach an end, else 0.
    """
    weights = dict(ends)
    for term in reversed(upstream(list(ends), stop)):
        if absolute:
            weights[term] = weights[term] != 0
        if term.operands and not stop(term):
            pulled = term.pull(np.broadcast_to(weights[term], term.shape).astype(np.float64), absolute)
            for operand, part in zip(term.operands, pulled, strict=True):
                factor = np.abs(operand.factor) if absolute else operand.factor
                weights[operand.term] = weights.get(operand.term, 0) + factor * part
    return weights

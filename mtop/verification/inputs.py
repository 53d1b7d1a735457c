"""Seeded inputs that suit a model. Each sample depends only on the seed and its own number."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from mtop.analysis.facts import Facts
from mtop.analysis.layers import Terms
from mtop.analysis.scaled import Scaled
from mtop.analysis.terms import Layer
from mtop.analysis.traces import composed, unmoved
from mtop.graph.load import ModelLike, load, source_name
from mtop.graph.part import Part
from mtop.graph.values import attribute, dtype_of, is_numeric, operand, standard_op, static_shape
from mtop.kernels.base import Array, MtopError, about
from mtop.ops.kinds import Elementwise, Join, MatrixProduct, Move, Product, kind_of
from mtop.ops.kinds.elementwise import CONVERT, WHOLE_DIVISION
from mtop.ops.kinds.steps import TRUNCATE
from mtop.runtime.network import Network
from mtop.verification.binding import FIRST_LENGTHS, integer_label
from mtop.verification.subject import assumption, flat_rows

LARGEST_SAMPLE = 1 << 26  # elements in one generated input
_SMALL_INTEGERS, _INTEGERS = (0, 2), (-1000, 1000)
_EXTREME_SAMPLES = (4, 8, 12)
_LARGEST_EXACT = 1 << 24  # integer in float32


class Source(Protocol):
    count: int

    def take(self, begin: int, end: int) -> list[Array]: ...


class Generated:
    """With `aimed`, a quarter of the samples lie at and beside the boundaries of the first quantizer."""

    def __init__(
        self,
        network: Network,
        assumed: Sequence[Scaled],
        labels: Sequence[str | None],
        count: int,
        seed: int,
        aimed: bool = False,
    ) -> None:
        self.count, self._seed = count, seed
        self._inputs = [_Input(network, *parts, aimed) for parts in zip(network.inputs, assumed, labels, strict=True)]
        self.description = "; ".join(dict.fromkeys(one.description for one in self._inputs))

    def take(self, begin: int, end: int) -> list[Array]:
        numbers = range(begin, min(end, self.count))
        return [
            np.stack([one.draw(number, np.random.default_rng([self._seed, k, number])) for number in numbers])
            for k, one in enumerate(self._inputs)
        ]

    @staticmethod
    def is_ordinary(numbers: Array) -> Array:
        """The extremes repeat one value, so a single flip would count many times."""
        return ~np.isin(numbers, _EXTREME_SAMPLES)


def generated_samples(model: ModelLike, count: int, seed: int, default_axis: int | None, aimed: bool = True) -> Source:
    """Inputs for a model on its own. They are made as they are taken, and keep none of its weights alive."""
    loaded, name = load(model, default_axis), source_name(model)
    with about(name):
        for value in loaded.graph.inputs:
            value.shape = ir.Shape(FIRST_LENGTHS.shape_for(value))
        network, labels = Network(loaded, name), [integer_label(value) for value in loaded.graph.inputs]
        return Generated(network, list(map(assumption, network.inputs, labels)), labels, count, seed, aimed)


def one_sample(model: ModelLike, default_axis: int | None) -> list[Array]:
    return [stack[0, ...] for stack in generated_samples(model, 1, 0, default_axis).take(0, 1)]


def _first_quantizer(network: Network, value: ir.Value) -> Layer | None:
    """The first layer with levels whose root is this input itself."""
    reached, found = {value}, None
    for node in network.model.graph:
        kind = None if reached.isdisjoint(node.inputs) else kind_of(node)
        data = kind.data if isinstance(kind, Elementwise) else [kind.x] if isinstance(kind, Move) else None
        if (
            data
            and reached.issuperset(data)
            and all(x in reached or x is None or x.const_value is not None for x in node.inputs)
        ):
            reached.update(node.outputs)
            if isinstance(kind, Elementwise) and kind.function.quantizes:
                found = node.outputs[0]
                break
    terms = found and Terms(Part(network.model, [value], [found]), Facts({value: Scaled(nan=False)}))
    layer = terms[found] if terms and found else None
    return layer if terms and isinstance(layer, Layer) and unmoved(layer.root)[0] is terms.inputs[0] else None


def _first_boundaries(network: Network, value: ir.Value) -> tuple[Array | None, Any]:
    """The first quantizer's boundaries as values of this input, and each element's row of them."""
    layer = _first_quantizer(network, value)
    stairs = layer.curve.stairs if layer else None
    if layer is None or stairs is None or not (usable := np.abs(stairs.edges) < 1e30).any():
        return None, 0
    table = np.where(usable, stairs.edges, np.median(stairs.edges[usable]))
    if len(table) == 1:
        return table, 0
    source, moves = unmoved(layer.root)
    rows = np.zeros(source.size, np.intp)
    rows[composed([move.picks() for move in moves], layer.shape).ravel()] = flat_rows(layer)
    return table, rows.reshape(source.shape)


def check_can_generate(value: ir.Value) -> None:
    if not is_numeric(value):
        raise MtopError(f"cannot generate input {value.name!r}: it is {value.type}, and not a tensor of numbers")
    if math.prod(shape := static_shape(value) or ()) > LARGEST_SAMPLE:
        limit = f"the limit is {LARGEST_SAMPLE:,} numbers a sample"
        raise MtopError(f"cannot generate input {value.name!r}: {limit}, and its shape is {shape}")


class _Input:
    def __init__(self, network: Network, value: ir.Value, held: Scaled, label: str | None, aimed: bool) -> None:
        self.shape, self.aimed = static_shape(value) or (), aimed
        check_can_generate(value)
        self.dtype = dtype_of(value)
        self.boundaries, self.rows = _first_boundaries(network, value)
        self.integers = _integers(value, held, label, self.boundaries) if held.whole else None
        if self.integers:
            self.description = f"{label or 'integers'} from {self.integers[0]} to {self.integers[1]}"
        else:
            self.description = "normal values" if self.boundaries is None else "across the first quantizer's range"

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
        if number % 4 != 2 or not self.aimed:
            return x
        at = self.boundaries[self.rows, rng.integers(steps, size=self.shape)].astype(self.dtype)
        beside = np.nextafter(at, at + rng.integers(-1, 2, self.shape).astype(self.dtype) * (1 + np.abs(at)))
        return np.asarray(np.where(rng.random(self.shape) < 0.5, beside, x), self.dtype)

    def _fractions(self, number: int, rng: np.random.Generator) -> Array:
        """Values from 0 to 1. Noise alone averages out in deep layers, so odd samples vary in the large too."""
        noise = np.asarray(rng.random(self.shape))
        if number in _EXTREME_SAMPLES:
            return (np.zeros_like(noise), np.ones_like(noise), np.rint(noise))[_EXTREME_SAMPLES.index(number)]
        if number % 2 == 0:
            return noise
        coarse = np.asarray(rng.random([min(n, 4) for n in self.shape])) ** rng.uniform(0.3, 3)
        for axis, n in enumerate(self.shape):
            coarse = coarse.take(np.arange(n) * min(n, 4) // max(n, 1), axis=axis)
        share = rng.random()
        return np.asarray(share * coarse + (1 - share) * noise)


def _indices(value: ir.Value) -> tuple[int, int] | None:
    """What an integer can be if it serves as an index, a divisor or a length; None if it is only data."""
    limits = []
    for node, index in value.uses():
        op, kind, y = standard_op(node), kind_of(node), node.outputs[0]
        if op == "Gather" and index == 1 and (shape := static_shape(operand(node, 0))):
            limits.append((0, shape[attribute(node, "axis", 0)] - 1))
        elif index == 1 and (op == "Mod" or (isinstance(kind, Elementwise) and kind.function is WHOLE_DIVISION)):
            limits.append((1, _INTEGERS[1]))
        elif (
            isinstance(kind, Join)
            or (index == 0 and isinstance(kind, Move))
            or (isinstance(kind, Elementwise) and kind.function in (CONVERT, TRUNCATE))
        ):
            limits += filter(None, [_indices(y)] if dtype_of(y).kind != "f" or isinstance(kind, Move) else [])
        elif op in ("ConstantOfShape", "Loop", "OneHot", "Range") or (
            index and not isinstance(kind, Elementwise | Product | MatrixProduct)
        ):
            limits.append(_SMALL_INTEGERS)
    return (max(low for low, _ in limits), min(high for _, high in limits)) if limits else None


def _integers(value: ir.Value, held: Scaled, label: str | None, boundaries: Array | None) -> tuple[int, int, int]:
    """(least, greatest, step)"""
    low, high = max(int(held.span[0]), -_LARGEST_EXACT), min(int(held.span[1]), _LARGEST_EXACT)
    wanted = _indices(value) if dtype_of(value).kind != "f" or label else None
    if wanted is None and label is None and boundaries is not None:
        wanted = math.floor(boundaries.min()) - 2, math.ceil(boundaries.max()) + 2
    elif wanted is None and label is None and high - low > 1 << 16:
        wanted = _INTEGERS
    if wanted is not None and held.scale == 1:
        low, high = (min(max(end, low), high) for end in wanted)
    return low, high, int(held.scale)

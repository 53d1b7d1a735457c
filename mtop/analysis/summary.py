"""Each layer of a lowered graph in a few plain numbers."""

import dataclasses
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis import sums
from mtop.analysis.facts import Facts
from mtop.analysis.scaled import Scaled
from mtop.analysis.weights import blocks, unit_of
from mtop.graph.datatypes import bit_width, integer_range, label, smallest_datatype
from mtop.graph.values import name_of, origin, sole_reader
from mtop.kernels.base import Array
from mtop.ops.finn.declared import declared
from mtop.ops.kinds import Elementwise, MatrixProduct, Move, Product


class Gauge(NamedTuple):
    """Reads a layer's sums from a tensor that is `unit * sums + offset`."""

    tensor: str
    unit: Array
    offset: Array
    whole: bool

    def sums(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            sums = np.where(self.unit == 0, 0.0, (values.astype(np.float64) - self.offset) / self.unit)
        return np.rint(sums) if self.whole else sums


class LayerSummary(NamedTuple):
    """If the sums are `whole`, they count steps of the input times steps of the weights, and leave out the bias."""

    node: str
    op: str
    weight_bits: int | None  # None for real weights, and for those that arrive at run time
    low: float  # infinite where nothing bounds the sums
    high: float
    whole: bool
    needed: str | None  # the narrowest integer type that holds the sums
    declared: str | None  # the type that a hardware layer accumulates in
    gauge: Gauge | None  # None inside a subgraph


def labelled_inputs(model: ir.Model) -> dict[ir.Value, Scaled]:
    """What the inputs hold if their integer labels are true."""
    ranges = {value: integer_range(label(value)) for value in model.graph.inputs}
    return {value: Scaled.integers(*limits) for value, limits in ranges.items() if limits}


def layer_summaries(model: ir.Model, facts: Facts) -> list[LayerSummary]:
    """One for each product that depends on the inputs, in running order."""
    running = (node for node in model.graph.all_nodes() if node.outputs and node.outputs[0].const_value is None)
    with np.errstate(all="ignore"):
        return [
            _summary(op, facts, op.node.graph is model.graph)
            for op in map(facts.kind, running)
            if isinstance(op, Product | MatrixProduct)
        ]


def _summary(op: Product | MatrixProduct, facts: Facts, is_reachable: bool) -> LayerSummary:
    tensor, gain, bias = op.node.outputs[0], np.ones(()), np.zeros(())
    held, weight_bits = facts[op.node.outputs[0]], None
    accumulator, datatype = _accumulator(op.node, facts)
    as_stated = _is_integers(held)
    if isinstance(op, Product):
        weight_bits = _weight_bits(op)
        if bare := _without_bias(op, facts[op.x]):
            held, gain, bias = bare, np.asarray(op.gain), op.bias
        as_stated = _is_integers(facts[op.x]) and _is_integers(held)
    if as_stated and accumulator is not op.node.outputs[0] and not (isinstance(op, Product) and op.bias.any()):
        tensor, held, gain, bias = accumulator, facts[accumulator], np.ones(()), np.zeros(())
    ends = held.ideal
    if held.whole and not as_stated:
        ends, gain, bias = (held.low, held.high), gain * held.scale, gain * held.bias + bias
    gauge = Gauge(name_of(tensor), gain, bias, held.whole) if is_reachable else None
    low, high = float(ends[0].min()) + 0.0, float(ends[1].max()) + 0.0
    needed = smallest_datatype(np.array([low, 0, high])) if held.whole else None
    return LayerSummary(
        *origin(op.node), weight_bits, low, high, held.whole, needed if integer_range(needed) else None, datatype, gauge
    )


def _is_integers(held: Scaled) -> bool:
    return held.whole and all((array == np.rint(array)).all() for array in (held.scale, held.bias))


def _without_bias(product: Product, x: Scaled) -> Scaled | None:
    """An input's levels count from zero if they can, as a bipolar one's -1 and +1 do."""
    bare = dataclasses.replace(product, bias=np.zeros(()), gain=1.0)
    return sums.of_weights(from_zero if (from_zero := x.rebased()).whole else x, bare, np.dtype(np.float64))


def _weight_bits(product: Product) -> int | None:
    stated: list[Array] = []
    in_units: list[Array] = []
    for block in blocks(product):
        unit = unit_of(product, block, np.ones((product.groups, 1)))
        if unit is None:
            return None
        in_units.append(_extremes(np.rint(block.weights / unit[:, None, None])))
        stated.append(_extremes(block.weights) if (unit == np.rint(unit)).all() else np.array([np.nan]))
    widths = [bit_width(smallest_datatype(np.concatenate(numbers))) for numbers in (stated, in_units)]
    return widths[0] or widths[1]


def _extremes(whole: Array) -> Array:
    """The least, the greatest, and 0 if it occurs."""
    return np.array([whole.min(), whole.max(), whole.min() if whole.all() else 0])


def _accumulator(node: ir.Node, facts: Facts) -> tuple[ir.Value, str | None]:
    """The tensor that a custom op accumulates, and its stated type. One that counts matches shifts its sums first."""
    value, name = node.outputs[0], origin(node)[0]
    while True:
        stated = {one.role: one.datatype for one in declared(value) if one.node == name}
        reader = sole_reader(value)
        if "accumulator" in stated or reader is None or origin(reader)[0] != name:
            break
        kind = facts.kind(reader)
        is_line = isinstance(kind, Elementwise) and kind.line is not None
        if not (is_line or isinstance(kind, Move)) or not _is_integers(facts[reader.outputs[0]]):
            break
        value = reader.outputs[0]
    return value, stated.get("accumulator") or stated.get("output")

"""Each quantizer of a lowered graph that acts on data: its levels and its channels."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis.facts import Facts
from mtop.graph.values import name_of, origin, rank
from mtop.kernels.base import Array
from mtop.ops.kinds import Elementwise, Join, MatrixProduct, Move, Pool, Product
from mtop.ops.kinds.broadcast import varying_axes
from mtop.ops.multithreshold import ThresholdNode


class Activation(NamedTuple):
    """Its values go from `lowest` to `highest` in steps of `step`. All three broadcast to the tensor."""

    node: str
    op: str
    tensor: str
    axis: int  # of the channels, counted from the end
    lowest: Array
    highest: Array
    step: Array
    is_stuck: bool  # whether each element has the same level for all inputs

    def level(self, values: Array) -> Array:
        return np.asarray(np.rint((values - self.lowest) / self.step))

    @property
    def levels(self) -> int:
        return int(self.level(self.highest).max()) + 1


def activations(model: ir.Model, facts: Facts) -> list[Activation]:
    """In running order. Those inside subgraphs, and those whose levels are uneven, are left out."""
    kinds = (facts.kind(node) for node in model.graph if node.outputs and node.outputs[0].const_value is None)
    with np.errstate(all="ignore"):
        found = [_activation(op, facts) for op in kinds if isinstance(op, Elementwise) and op.function.quantizes]
    return [activation for activation in found if activation]


def _activation(op: Elementwise, facts: Facts) -> Activation | None:
    known = [item for item in op.operands[1:] if isinstance(item, np.ndarray)]
    lattice = op.function.lattice(None, *known) if op.function.lattice else None
    if lattice is None or len(known) != len(op.operands) - 1:
        return None
    most = np.finfo(op.dtype).max
    ends = [np.asarray(op.function.apply(np.asarray(x), *known), np.float64) for x in (-most, most)]
    step = np.abs(np.asarray(lattice[0], np.float64))
    if not np.isfinite(ends).all() or not step.all():
        return None
    y, axis = op.node.outputs[0], _channel_axis(op, facts)
    is_stuck = bool((facts[y].low == facts[y].high).all())
    return Activation(*origin(op.node), name_of(y), axis, np.minimum(*ends), np.maximum(*ends), step, is_stuck)


def _channel_axis(op: Elementwise, facts: Facts) -> int:
    """That of the quantizer's own constants, or of the product before it, or else the usual one."""
    size = rank(op.node.outputs[0]) or 0
    constants = (item for item in op.operands if isinstance(item, np.ndarray) and item.ndim <= size)
    own = {axis for item in constants for axis in varying_axes(item, size)}
    if len(own) == 1:
        return own.pop() - size
    if (axis := _axis_of_product(op.data[0], facts)) is not None and -axis <= size:
        return axis
    threshold = ThresholdNode.of(op.node)
    stated = threshold.axis() if threshold and size > 3 else None
    return -1 if size < 3 else (stated.number if stated else 1) % size - size


def _axis_of_product(value: ir.Value, facts: Facts) -> int | None:
    size = rank(value)
    perms: list[list[int]] = []
    while size and rank(value) == size:
        kind = facts.kind(value.producer())
        if isinstance(kind, Product | MatrixProduct):
            axis = size + (kind.axis if isinstance(kind, Product) else -1)
            for perm in reversed(perms):
                axis = perm.index(axis)
            return axis - size
        if isinstance(kind, Join):
            value = next((part for part in kind.parts if part.const_value is None), kind.parts[0])
        elif isinstance(kind, Elementwise) and kind.data:
            value = kind.data[0]
        elif isinstance(kind, Pool) or (isinstance(kind, Move) and (kind.is_copy or not kind.keeps_order or kind.perm)):
            perms += [kind.perm] if isinstance(kind, Move) and kind.perm else []
            value = kind.x
        else:
            break
    return None

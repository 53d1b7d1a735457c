"""A product's weights as a unit for each output channel times small integers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from mtop.analysis.units import BLOCK_ELEMENTS, common_unit, fits
from mtop.graph.values import static_shape
from mtop.kernels.base import Array
from mtop.ops.kinds import Elementwise, Move, Product, kind_of


@dataclass(frozen=True, eq=False)
class Block:
    """Some output channels of a product, with `weights` of shape (outputs, inputs of their group, taps)."""

    outputs: slice
    weights: Array
    groups: Array | int  # each output's group

    def of_inputs(self, by_group: Array) -> Array:
        """From numbers of shape (groups, inputs of a group) to those that each output meets."""
        return np.asarray(by_group[self.groups])


def blocks(product: Product) -> Iterator[Block]:
    weights = product.weights
    step, per_group = max(1, BLOCK_ELEMENTS // weights[0].size), len(weights) // product.groups
    for begin in range(0, len(weights), step):
        some = np.ascontiguousarray(weights[begin : begin + step], np.promote_types(weights.dtype, np.float32))
        groups = np.arange(begin, begin + len(some)) // per_group if product.groups > 1 else 0
        yield Block(slice(begin, begin + len(some)), some.reshape(*some.shape[:2], -1), groups)


def unit_of(product: Product, block: Block, input_scales: Array) -> Array | None:
    """For each output: what one step of its integer sum is worth, or None if that sum is not whole."""
    scales = block.of_inputs(input_scales)
    if not (scales == scales[..., :1]).all():
        return common_unit((block.weights * scales[..., None]).reshape(len(block.weights), -1))
    rows = block.weights.reshape(len(block.weights), -1)
    unit = common_unit(rows)
    if unit is None and (stated := _quantizer_scales(product)) is not None:
        unit = stated[block.outputs] if fits(rows, stated[block.outputs]).all() else None
    return None if unit is None else unit * np.where(scales[..., 0] == 0, 1, np.abs(scales[..., 0]))


def _quantizer_scales(product: Product) -> Array | None:
    """Weights of many bits may lie too far apart to show their unit, but their quantizer states it."""
    value = product.node.inputs[1]
    scales = None if value is None else stated_scale(value)
    if value is None or scales is None:
        return None
    arranged = product.arrange(np.broadcast_to(np.abs(scales), static_shape(value) or ()))
    return np.asarray(arranged[(slice(None), *[slice(1)] * (arranged.ndim - 1))].ravel(), np.float64)


def stated_scale(value: ir.Value) -> Array | None:
    moves: list[tuple[Move, ir.Value]] = []
    while isinstance(kind := kind_of(value.producer()), Move):
        moves.append((kind, value))
        value = kind.x
    if not isinstance(kind, Elementwise):
        return None
    found = kind.function.lattice(*kind.operands) if kind.function.lattice else kind.line
    scale = None if found is None else np.asarray(found[0])
    for move, result in reversed(moves):
        scale = None if scale is None else move.carry(scale, result)
    return scale

"""Ops that treat each row of a tensor as a whole, and ignore something about it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from mtop.graph.values import attribute, constant, operand, optional_operand, rank
from mtop.kernels.base import Array

_FIRST_OPSET_WITH_ONE_AXIS = 13


@dataclass(frozen=True, eq=False)
class Rowwise:
    """`gain * f(row) + bias`, or for a `ranking` the indices of a row's best elements. Rows run along `axes`.

    Every one ignores a number that is added to a whole row, and a ranking a positive factor too.
    """

    node: ir.Node
    does: Literal["softmax", "log softmax", "normalization", "ranking"]
    axes: tuple[int, ...]
    gain: Array | float = 1.0
    bias: Array | float = 0.0
    epsilon: float = 0.0
    count: int = 1  # how many indices a ranking gives
    largest: bool = True
    ties_to_last: bool = False

    @property
    def x(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def y(self) -> ir.Value:
        return self.node.outputs[-1 if self.does == "ranking" else 0]


def _read_softmax(node: ir.Node) -> Rowwise | None:
    size, opset = rank(operand(node, 0)), None if node.graph is None else node.graph.opset_imports.get("")
    if not size or opset is None:
        return None
    one_axis = opset >= _FIRST_OPSET_WITH_ONE_AXIS
    axis = attribute(node, "axis", -1 if one_axis else 1) % size
    axes = (axis,) if one_axis else tuple(range(axis, size))
    return Rowwise(node, "softmax" if node.op_type == "Softmax" else "log softmax", axes)


def _read_normalization(node: ir.Node) -> Rowwise | None:
    stated, size = optional_operand(node, 2), rank(operand(node, 0))
    gain, bias = constant(node.inputs[1]), np.zeros(()) if stated is None else constant(stated)
    epsilon = attribute(node, "epsilon", 1e-5)
    if not size or gain is None or bias is None or len(node.outputs) > 1 or not epsilon > 0:
        return None
    return Rowwise(node, "normalization", tuple(range(attribute(node, "axis", -1) % size, size)), gain, bias, epsilon)


def _read_best(node: ir.Node) -> Rowwise | None:
    stated, size = optional_operand(node, 1), rank(operand(node, 0))
    count = np.asarray(attribute(node, "k", 1)) if stated is None else constant(stated)
    if not size or count is None or count.size != 1 or not (attribute(node, "sorted", 1) or count == 1):
        return None
    axis = attribute(node, "axis", -1 if node.op_type == "TopK" else 0) % size
    largest = bool(attribute(node, "largest", node.op_type != "ArgMin"))
    ties_to_last = bool(attribute(node, "select_last_index"))
    return Rowwise(node, "ranking", (axis,), count=int(count.item()), largest=largest, ties_to_last=ties_to_last)


READERS: dict[str, Callable[[ir.Node], Rowwise | None]] = {
    **dict.fromkeys(("Softmax", "LogSoftmax"), _read_softmax),
    **dict.fromkeys(("TopK", "ArgMax", "ArgMin"), _read_best),
    "LayerNormalization": _read_normalization,
}

"""Sums of products: with constant weights, in one normal form, or of two tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from mtop.graph.values import attribute, constant, dims, operand, optional_operand, rank, standard_op, static_shape
from mtop.kernels.base import Array
from mtop.ops.kinds.broadcast import along
from mtop.ops.kinds.windows import Windows

MATRIX_PRODUCTS, CONVOLUTIONS = ("MatMul", "Gemm"), ("Conv", "ConvTranspose")


@dataclass(frozen=True, eq=False)
class Product:
    """`gain * (x weighed by constants) + bias`. Channels lie on the last axis or, with `windows`, on axis 1."""

    node: ir.Node
    # From an array shaped like the node's weights to (outputs, inputs of a group, *kernel).
    arrange: Callable[[Array], Array]
    bias: Array  # it broadcasts to the result
    windows: Windows | None = None
    groups: int = 1
    gain: float = 1.0
    output_axis: int | None = 0  # of the node's weights, if one axis lists the outputs

    @property
    def x(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def weights(self) -> Array:
        return self.arrange(np.asarray(constant(self.node.inputs[1])))

    @property
    def axis(self) -> int:
        """The channel axis of x and of the result, counted from the end."""
        return -1 if self.windows is None else -1 - len(self.windows.kernel)

    def on_channels(self, numbers: Array) -> Array:
        return along(numbers, 0, -self.axis)

    def apply(self, x: Array, weights: Array, shape: tuple[int, ...]) -> Array:
        """The sums, of the result's `shape`, for other weights in normal form. x has one more axis in front."""
        if self.windows is None:
            return (x.reshape(-1, x.shape[-1]) @ weights.T).reshape(len(x), *shape)
        size, matrices = len(self.windows.kernel), weights.reshape(self.groups, len(weights) // self.groups, -1)
        sums = np.empty((len(x) * shape[0], *matrices.shape[:2], math.prod(shape[2:])), np.result_type(x, weights))
        for image, out in zip(x.reshape(-1, *x.shape[2:]), sums, strict=True):
            taps = np.moveaxis(self.windows.view(image, shape[2:], 0), range(-size, 0), range(1, size + 1))
            np.matmul(matrices, taps.reshape(self.groups, matrices.shape[2], -1), out=out)
        return sums.reshape(len(x), *shape)


@dataclass(frozen=True, eq=False)
class MatrixProduct:
    """`a @ b` as in numpy, where b is no constant matrix."""

    node: ir.Node

    @property
    def a(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def b(self) -> ir.Value:
        return operand(self.node, 1)

    @property
    def length(self) -> int | None:
        """How many terms each sum has."""
        return (dims(self.a) or (None,))[-1] or (dims(self.b) or (None,))[-2:][0]


def summed_axes(node: ir.Node) -> tuple[int, int] | None:
    """For a product of matrices: the axis of each, counted from the end, that it sums over."""
    if standard_op(node) not in MATRIX_PRODUCTS:
        return None
    return -2 if attribute(node, "transA") else -1, -1 if attribute(node, "transB") else -2


def _bias(node: ir.Node) -> Array | None:
    stated = optional_operand(node, 2)
    return np.zeros(()) if stated is None else constant(stated)


def _read_matrix(node: ir.Node) -> Product | MatrixProduct | None:
    matrix, bias, by_rows = constant(node.inputs[1]), _bias(node), summed_axes(node) == (-1, -1)
    if matrix is None or matrix.ndim != 2:
        plain = not node.attributes and optional_operand(node, 2) is None
        both_matrices = all((rank(value) or 0) >= 2 for value in node.inputs[:2] if value)
        return MatrixProduct(node) if plain and both_matrices else None
    if bias is None or attribute(node, "transA") or not matrix.size or not attribute(node, "alpha", 1.0):
        return None
    if (dims(operand(node, 0)) or (None,))[-1] not in (None, matrix.shape[1 if by_rows else 0]):
        return None
    bias = attribute(node, "beta", 1.0) * bias.astype(np.float64)
    gain = attribute(node, "alpha", 1.0)
    return Product(node, np.asarray if by_rows else np.transpose, bias, gain=gain, output_axis=0 if by_rows else 1)


def _transposed_windows(node: ir.Node, kernel: Sequence[int]) -> Windows | None:
    """Those of the plain convolution that gives the same, once the input's elements are set apart."""
    mode, stated = attribute(node, "auto_pad", "NOTSET"), Windows.as_stated(node, kernel)
    if stated is None:
        return None
    extra = np.array(attribute(node, "output_padding") or [0] * len(kernel))
    reaches, before, after = map(np.array, (stated.reaches, stated.before, stated.after))
    if attribute(node, "output_shape") or mode.startswith("SAME"):
        lengths, wanted = ((static_shape(value) or ())[2:] for value in (operand(node, 0), node.outputs[0]))
        if not len(lengths) == len(wanted) == len(kernel):
            return None
        totals = np.multiply(stated.strides, np.subtract(lengths, 1)) + extra + reaches - wanted
        if totals.min() < 0:
            return None
        before = (totals + (mode != "SAME_UPPER")) // 2
        after = totals - before
    first, last = (tuple(pads.tolist()) for pads in (reaches - 1 - before, reaches - 1 - after + extra))
    return stated._replace(strides=stated.spreads, spreads=stated.strides, before=first, after=last)


def _read_convolution(node: ir.Node) -> Product | None:
    weights, bias, groups = constant(node.inputs[1]), _bias(node), attribute(node, "group", 1)
    if weights is None or bias is None or weights.ndim < 3 or not weights.size:
        return None
    if groups < 1 or len(weights) % groups:
        return None
    transposed = node.op_type == "ConvTranspose"
    windows = (_transposed_windows if transposed else Windows.of)(node, weights.shape[2:])
    outputs, inputs = len(weights), groups * weights.shape[1]
    if transposed:
        inputs, outputs = outputs, inputs
    channels = (dims(operand(node, 0)) or (None, None))[1]
    if windows is None or channels not in (None, inputs) or bias.shape not in ((), (outputs,)):
        return None
    bias = along(bias.astype(np.float64), 0, weights.ndim - 1)
    if not transposed:
        return Product(node, np.asarray, bias, windows, groups)

    def arrange(array: Array) -> Array:
        by_group = array.reshape(groups, -1, *array.shape[1:]).swapaxes(1, 2)
        return np.flip(by_group.reshape(outputs, -1, *array.shape[2:]), tuple(range(2, array.ndim)))

    return Product(node, arrange, bias, windows, groups, output_axis=None)


READERS: dict[str, Callable[[ir.Node], Product | MatrixProduct | None]] = {
    **dict.fromkeys(MATRIX_PRODUCTS, _read_matrix),
    **dict.fromkeys(CONVOLUTIONS, _read_convolution),
}

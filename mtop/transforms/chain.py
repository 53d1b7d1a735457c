"""The monotone per-channel arithmetic in front of an activation, and thresholds pulled back through it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import helper

from mtop.analysis.bisection import first_true
from mtop.graph.edit import Editor
from mtop.graph.values import attribute, constant, dims, dtype_of, operand, permutation, rank, standard_op
from mtop.kernels.base import Array
from mtop.ops.kinds.pools import may_pool_only_padding
from mtop.ops.ranges import RESHAPES, clip_limits
from mtop.runtime.engine import Engine

_UFUNCS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
}
_SQUASHES: dict[str, Callable[[Array], Array]] = {"Sigmoid": lambda v: 1 / (1 + np.exp(-v)), "Tanh": np.tanh}
# Here numpy may differ from onnxruntime in the last bits, or on NaN: near enough to probe, not to absorb.
APPROXIMATE = ("Max", "Min", *_SQUASHES)
_PER_CHANNEL = (*_UFUNCS, "BatchNormalization")


class Link(NamedTuple):
    """A node, the input that the data comes in by, and the channel axis there (None for one shared row).

    Arithmetic has a function on (C, N) arrays and each channel's direction. Other links only move or pool data.
    """

    node: ir.Node
    source: ir.Value
    axis: int | None
    apply: Callable[[Array], Array] | None = None
    direction: Any = 1


@dataclass(frozen=True)
class Chain:
    end: ir.Value
    axis: int | None
    links: list[Link]  # in running order; moves of data come first only where the later ones undo them
    source: ir.Value  # the farthest tensor that the walk reached, which may lie before some moves of data
    source_axis: int | None

    @classmethod
    def before(cls, end: ir.Value, axis: int | None, passes: Callable[[ir.Value, bool], bool]) -> "Chain":
        """The longest chain that ends in a tensor. With `axis=None`, the chain's constants choose the axis.

        `passes(value, moves_data)` says whether the walk may go on to the node that makes a value.
        """
        axes = [axis] if axis is not None else [None, *(k for k, n in enumerate(dims(end) or ()) if n and n > 1)]
        chains = []
        for candidate in axes:
            chains.append(cls._walk(end, candidate, passes))
            if standard_op(chains[0].source.producer()) not in _PER_CHANNEL:
                break  # no other axis could get further
        return max(chains, key=lambda chain: len(chain.arithmetic))

    @classmethod
    def _walk(cls, end: ir.Value, axis: int | None, passes: Callable[[ir.Value, bool], bool]) -> "Chain":
        links: list[Link] = []
        value, at, direction = end, axis, np.ones(1)
        while (link := _link(value, at)) and passes(value, link.apply is None):
            if link.node.op_type == "MaxPool" and not (direction > 0).all():
                break  # behind a falling function, the pool's largest value is the smallest
            links.append(link)
            value, at, direction = link.source, link.axis, direction * link.direction
        moves = [link for link in reversed(links) if link.apply is None]
        if len(moves) == len(links) or not _cancel(moves, value, end):
            while links and links[-1].apply is None:
                links.pop()
        return cls(end, axis, links[::-1], value, at)

    @property
    def arithmetic(self) -> list[Link]:
        return [link for link in self.links if link.apply is not None]

    @property
    def root(self) -> ir.Value:
        return self.links[0].source if self.links else self.end

    @property
    def root_axis(self) -> int | None:
        return self.links[0].axis if self.links else self.axis

    @property
    def channels(self) -> int:
        return 1 if self.axis is None else (dims(self.end) or ())[self.axis] or 1

    def directions(self) -> Array:
        """For each channel: 1 if the chain rises, -1 if it falls and 0 if it is flat."""
        product = np.ones(self.channels, dtype_of(self.end))
        for link in self.arithmetic:
            product = product * link.direction
        return np.asarray(product + 0, dtype_of(self.end))  # no -0

    def apply(self, x: Array) -> Array:
        with np.errstate(all="ignore"):
            for link in self.links:
                x = link.apply(x) if link.apply else x
        return x

    def pull_back(self, table: Array) -> Array:
        """Thresholds that `direction * root` reaches exactly when the chain's end reaches those of `table`."""
        table = np.broadcast_to(table, (self.channels, table.shape[1]))
        if not self.links:
            return table
        signs = self.directions()[:, None]

        def reaches(points: Array) -> Array:
            x = np.where(signs == 0, signs, signs * points.reshape(len(points), -1))
            return np.asarray(self.apply(x).reshape(points.shape) >= table[..., None])

        return first_true(reaches, table.shape, signs.dtype)

    def rebuild(self, editor: Editor, signs: Array, root: ir.Value | None = None) -> ir.Value:
        """`signs * root`, moved and pooled as the chain does."""
        x, moves = root or self.root, [link for link in self.links if link.apply is None]
        if (signs != 1).any():
            trailing = (rank(x) or 0) - 1 - (self.root_axis or 0)
            x = editor.op("Mul", x, signs[0] if (signs == signs[0]).all() else signs.reshape(-1, *[1] * trailing))
        if _cancel(moves, self.root, self.end):
            return x
        for link in moves:
            x = editor.copy(link.node, [x, *link.node.inputs[1:]])
            x.shape = link.node.outputs[0].shape
        return x


def _cancel(moves: list[Link], root: ir.Value, end: ir.Value) -> bool:
    ops = {link.node.op_type for link in moves}
    if ops != {"Transpose"}:
        shape = dims(root)
        return not ops or (ops <= set(RESHAPES) and shape is not None and shape == dims(end) and shape.count(None) < 2)
    order = list(range(rank(root) or 0))
    for link in moves:
        order = [order[k] for k in permutation(link.node) or ()]
    return order == sorted(order)


def _link(value: ir.Value, axis: int | None) -> Link | None:
    node = value.producer()
    if node is None or len(node.outputs) > 1 or not node.inputs or value.const_value is not None:
        return None
    op, shape = standard_op(node), dims(value)
    if shape is None or value.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return None
    if op in _UFUNCS:
        return _binary(node, axis) if len(node.inputs) == 2 else None
    x = node.inputs[0]
    if x is None or x.shape is None:
        return None
    if op in ("Relu", "Clip") and (limits := clip_limits(node)):
        low, high = map(dtype_of(x).type, limits)
        return Link(node, x, axis, lambda v: np.minimum(np.maximum(v, low), high))
    if op in _SQUASHES:
        return Link(node, x, axis, lambda v: np.asarray(_SQUASHES[op](v.astype(np.float64)), v.dtype))
    if op == "Neg":
        return Link(node, x, axis, np.negative, -1)
    if op == "BatchNormalization":
        return _batch_norm(node, axis)
    if op == "Transpose":
        return Link(node, x, None if axis is None else (permutation(node) or [])[axis])
    if op == "MaxPool" and axis in (None, 1) and not may_pool_only_padding(node):
        return Link(node, x, axis)
    if op in RESHAPES and all(constant(other) is not None for other in node.inputs[1:]):
        if axis is None:
            return Link(node, x, None)
        run, before = _run(shape, axis), dims(x) or ()
        return next((Link(node, x, k) for k in range(len(before)) if run and _run(before, k) == run), None)
    return None


def _run(shape: Any, axis: int) -> tuple[int, int] | None:
    """The length of an axis and the number of elements behind each of its indices."""
    return None if None in shape[axis:] else (shape[axis], math.prod(shape[axis + 1 :]))


def _binary(node: ir.Node, axis: int | None) -> Link | None:
    flipped = constant(node.inputs[0]) is not None
    x, data = operand(node, flipped), constant(node.inputs[not flipped])
    shape = dims(x)
    if data is None or shape is None or data.ndim > len(shape) or data.size == 0 or not np.isfinite(data).all():
        return None
    lengths = (1,) * (len(shape) - data.ndim) + data.shape
    if any(n != 1 and n != length for n, length in zip(lengths, shape, strict=True)):
        return None
    rows = (
        data.reshape(1, -1) if axis is None else np.moveaxis(data.reshape(lengths), axis, 0).reshape(lengths[axis], -1)
    )
    if (rows != rows[:, :1]).any() or (node.op_type == "Div" and (flipped or not data.all())):
        return None
    column, function = rows[:, :1], _UFUNCS[node.op_type]
    direction = (
        np.sign(column[:, 0]) if node.op_type in ("Mul", "Div") else -1 if node.op_type == "Sub" and flipped else 1
    )
    return Link(node, x, axis, lambda v: function(column, v) if flipped else function(v, column), direction)


def _batch_norm(node: ir.Node, axis: int | None) -> Link | None:
    x, operands = operand(node, 0), [data for data in map(constant, node.inputs[1:]) if data is not None]
    channels, epsilon = (*(dims(x) or ()), None, None)[1], attribute(node, "epsilon", 1e-5)
    plain = [data.shape == (channels,) and data.dtype == dtype_of(x) and np.isfinite(data).all() for data in operands]
    if axis != (None if channels == 1 else 1) or plain != [True] * 4 or attribute(node, "training_mode"):
        return None
    if not (operands[3] + epsilon > 0).all():
        return None
    engine, feeds = _batch_norm_engine(int(x.dtype or 0), epsilon), dict(zip("abcd", operands, strict=True))

    def apply(v: Array) -> Array:
        return np.asarray(engine.run({"x": np.ascontiguousarray(v)[None], **feeds})[0][0])

    return Link(node, x, axis, apply, np.sign(operands[0]))


@functools.lru_cache(maxsize=8)
def _batch_norm_engine(element_type: int, epsilon: float) -> Engine:
    """Only onnxruntime knows in which order it rounds."""
    *inputs, output = (helper.make_tensor_value_info(name, element_type, None) for name in "xabcdy")
    node = helper.make_node("BatchNormalization", list("xabcd"), ["y"], epsilon=epsilon)
    graph = helper.make_graph([node], "chain", inputs, [output])
    return Engine(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 15)]))

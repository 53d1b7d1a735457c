"""The monotone per-channel arithmetic in front of an activation, and thresholds pulled back through it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis.bisection import first_true
from mtop.graph.edit import Editor
from mtop.graph.values import Dims, dims, dtype_of, rank, standard_op
from mtop.kernels.base import Array
from mtop.ops.kinds import Elementwise, Kind, Move, Pool, kind_of
from mtop.ops.kinds.broadcast import along, may_widen, with_rank
from mtop.ops.kinds.elementwise import CLAMP

Passes = Callable[[ir.Value, bool], bool]


class Link(NamedTuple):
    """An op, the input that the data comes in by, and the channel axis there (None for one shared row).

    Arithmetic has each channel's direction, and its operands as columns with None for the data. Other links only
    move or pool data.
    """

    op: Elementwise | Move | Pool
    source: ir.Value
    axis: int | None
    columns: tuple[Array | None, ...] = ()
    direction: Any = 1

    @property
    def moves_data(self) -> bool:
        return not isinstance(self.op, Elementwise)

    def apply(self, x: Array) -> Array:
        """For an array of shape (channels, n)."""
        if not isinstance(self.op, Elementwise):
            return x
        return self.op.as_run([x if column is None else column for column in self.columns])


@dataclass(frozen=True)
class Chain:
    end: ir.Value
    axis: int | None
    links: list[Link]  # in running order; moves of data come first only where the later ones undo them

    @classmethod
    def before(cls, end: ir.Value, axis: int | None, passes: Passes) -> "Chain":
        """The longest chain that ends in a tensor. With `axis=None`, the chain's constants choose the axis.

        `passes(value, moves_data)` says whether the chain may take in the node that makes a value.
        """
        makers: dict[ir.Value, Kind | None] = {}  # each axis meets the same nodes
        chain, obstacle = cls._on_axis(end, axis, passes, makers)
        if axis is not None or not isinstance(obstacle, Elementwise) or obstacle.line is None:
            return chain  # no other axis could get further
        others = (cls._on_axis(end, k, passes, makers)[0] for k, n in enumerate(dims(end) or ()) if n and n > 1)
        return max([chain, *others], key=lambda chain: len(chain.arithmetic))

    @classmethod
    def _on_axis(
        cls, end: ir.Value, axis: int | None, passes: Passes, makers: dict[ir.Value, Kind | None]
    ) -> tuple["Chain", Kind | None]:
        """The chain, and the op at which it stops."""
        links: list[Link] = []
        value, at, direction = end, axis, np.ones(1)
        while True:
            op = makers[value] = makers.get(value) or _maker(value)
            link = _link(op, at)
            # Behind a falling function, a pool's largest value is the smallest.
            pools_wrongly = isinstance(op, Pool) and not (direction > 0).all()
            if link is None or pools_wrongly or not passes(value, link.moves_data):
                break
            links.append(link)
            value, at, direction = link.source, link.axis, direction * link.direction
        moves = [link for link in reversed(links) if link.moves_data]
        if len(moves) == len(links) or not _cancel(moves, value, end):
            while links and links[-1].moves_data:
                links.pop()
        return cls(end, axis, links[::-1]), op

    @property
    def arithmetic(self) -> list[Elementwise]:
        return [link.op for link in self.links if isinstance(link.op, Elementwise)]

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
        for link in self.links:
            product = product * link.direction
        return np.asarray(product + 0, dtype_of(self.end))  # no -0

    def apply(self, x: Array) -> Array:
        with np.errstate(all="ignore"):
            for link in self.links:
                x = link.apply(x)
        return x

    def pull_back(self, table: Array) -> Array:
        """Thresholds that `direction * root` reaches exactly when the chain's end reaches those of `table`."""
        table, signs = np.broadcast_to(table, (self.channels, table.shape[1])), self.directions()[:, None]

        def reaches(points: Array) -> Array:
            x = np.where(signs == 0, signs, signs * points.reshape(len(points), -1))
            return np.asarray(self.apply(x).reshape(points.shape) >= table[..., None])

        return first_true(reaches, table.shape, signs.dtype)

    def rebuild(self, editor: Editor, signs: Array, root: ir.Value | None = None) -> ir.Value:
        """`signs * root`, moved and pooled as the chain does."""
        x, moves = root or self.root, [link for link in self.links if link.moves_data]
        if (signs != 1).any():
            x = editor.mul(
                x, signs[0] if (signs == signs[0]).all() else along(signs, self.root_axis or 0, rank(x) or 0)
            )
        if _cancel(moves, self.root, self.end):
            return x
        for node in (link.op.node for link in moves):
            x = editor.copy(node, [x, *node.inputs[1:]])
            x.shape = node.outputs[0].shape
        return x


def _cancel(links: list[Link], root: ir.Value, end: ir.Value) -> bool:
    """Whether these moves of data together leave every element in its place."""
    moves, shape = [link.op for link in links if isinstance(link.op, Move)], dims(root)
    if not links:
        return True
    if len(moves) < len(links) or shape is None:
        return False
    if all(move.keeps_order for move in moves):
        return shape == dims(end) and shape.count(None) < 2
    order = list(range(len(shape)))
    for move in moves:
        if move.perm is None:
            return False
        order = [order[k] for k in move.perm]
    return order == sorted(order)


def _maker(value: ir.Value) -> Kind | None:
    node = value.producer()
    if node is None or not standard_op(node) or len(node.outputs) > 1 or value.const_value is not None:
        return None
    return kind_of(node) if value.shape is not None and value.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE) else None


def _link(op: Kind | None, axis: int | None) -> Link | None:
    """`axis` is the channel axis of the op's result."""
    if isinstance(op, Elementwise):
        return _arithmetic(op, axis)
    if not isinstance(op, Move | Pool) or (before := dims(op.x)) is None:
        return None
    if isinstance(op, Pool):
        commutes = op.takes == "max" and op.windows is not None and not op.may_be_empty
        return Link(op, op.x, axis) if commutes and axis in (None, 1) else None
    if op.perm is not None:
        return Link(op, op.x, None if axis is None else op.perm[axis])
    if not op.keeps_order or any(value is not None and value.const_value is None for value in op.node.inputs[1:]):
        return None
    if axis is None:
        return Link(op, op.x, None)
    run = _run(dims(op.node.outputs[0]) or (), axis)
    return next((Link(op, op.x, k) for k in range(len(before)) if run and _run(before, k) == run), None)


def _run(shape: Any, axis: int) -> tuple[int, int] | None:
    """The length of an axis and the number of elements behind each of its indices."""
    return None if None in shape[axis:] else (shape[axis], math.prod(shape[axis + 1 :]))


def _arithmetic(op: Elementwise, axis: int | None) -> Link | None:
    clamps = op.function is CLAMP and not any(isinstance(limit, ir.Value) for limit in op.operands[1:])
    one_type = all(value is None or value.dtype == op.node.outputs[0].dtype for value in op.node.inputs)
    if not (clamps or op.line is not None) or not one_type or not op.data or (shape := dims(op.data[0])) is None:
        return None
    columns: list[Array | None] = []
    for item in op.operands:
        if isinstance(item, ir.Value):
            columns.append(None)
        elif (column := _column(item, shape, axis)) is not None and (clamps or np.isfinite(column).all()):
            columns.append(column.astype(op.dtype))
        else:
            return None
    gains = None if op.line is None else _column(op.line[0], shape, axis)
    return Link(op, op.data[0], axis, tuple(columns), 1 if gains is None else np.sign(gains[:, 0]))


def _column(data: Array, shape: Dims, axis: int | None) -> Array | None:
    """A constant's one number for each channel, as (channels, 1), if it has no others."""
    if data.size == 0 or may_widen(data, shape):
        return None
    if axis is None or data.size == 1:
        rows = data.reshape(1, -1)
    else:
        rows = np.moveaxis(with_rank(data, len(shape)), axis, 0)
        rows = rows.reshape(len(rows), -1)
    return None if (rows != rows[:, :1]).any() else rows[:, :1]

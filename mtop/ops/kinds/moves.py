"""Ops that only rearrange: each element of a result is an element of an input, or padding."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from mtop.graph.single_node import run_node
from mtop.graph.values import (
    attribute,
    constant,
    dims,
    operand,
    optional_operand,
    permutation,
    rank,
    standard_op,
    static_shape,
)
from mtop.kernels.base import Array
from mtop.kernels.product.windows import Window
from mtop.ops.kinds.broadcast import compressed, compressed_around_gaps, varying_axes, with_rank
from mtop.ops.kinds.windows import Windows
from mtop.ops.windows import PATCHES, window_of

PADDING = -1  # in place of an index
_EXACT_IN_FLOAT32 = 1 << 24
_MOST_TRACED_ELEMENTS = 1 << 26


@dataclass(frozen=True, eq=False)
class Move:
    """Rearranges its first input. `fill` is what it pads with, if it does."""

    node: ir.Node
    keeps_order: bool = False  # whether only the shape changes, if that
    perm: list[int] | None = None
    patches: Window | None = None
    fill: float | None = None
    pads: bool = False  # whether it is the op Pad, in any mode
    resizes: bool = False

    @property
    def x(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def is_copy(self) -> bool:
        return self.keeps_order and self.node.op_type in ("Identity", "Dropout")

    @property
    def leaves_first_axis(self) -> bool:
        """Whether each index of the first axis is rearranged on its own, whatever that axis's length."""
        if self.perm is not None:
            return self.perm[:1] == [0]
        if self.node.op_type in ("Split", "Gather"):
            return bool(attribute(self.node, "axis", 0) % (rank(self.x) or 1))
        return self.patches is not None or self.node.op_type in ("DepthToSpace", "SpaceToDepth")

    @property
    def is_static(self) -> bool:
        """Whether the place of every element is known before the graph runs."""
        shapes = [static_shape(value) for value in (self.x, *self.node.outputs)]
        steering = () if self.keeps_order else self.node.inputs[1:]
        if any(value is not None and value.const_value is None for value in steering):
            return False
        in_main_graph = self.node.graph is not None and "" in self.node.graph.opset_imports
        return in_main_graph and all(s is not None and 0 < math.prod(s) <= _MOST_TRACED_ELEMENTS for s in shapes)

    def picks(self, y: ir.Value) -> Array:
        """For each element of a result of a static move: its flat index in x, or `PADDING`."""
        shape, out_shape = static_shape(self.x) or (), static_shape(y) or ()
        places = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        if self.keeps_order:
            return places.reshape(out_shape)
        if self.perm is not None:
            return places.transpose(self.perm)
        if window := self.patches:
            windows = Windows(window.kernel, window.strides, window.dilations, window.pads[:2], window.pads[2:], (1, 1))
            taps = windows.view(np.moveaxis(places, 3, 1), out_shape[1:3], PADDING)
            return np.moveaxis(taps, 1, -1).reshape(out_shape)
        upper, lower = np.divmod(places + 1, _EXACT_IN_FLOAT32)  # every op takes float32, and pads with 0
        picks = self._run(lower, y) - 1
        return picks + self._run(upper, y) * _EXACT_IN_FLOAT32 if upper.any() else picks

    def _run(self, numbers: Array, y: ir.Value) -> Array:
        node = self.node
        others = [constant(value) for value in node.inputs[1:]]
        if self.pads and len(others) > 1:
            others[1] = None  # the fill
        stated = [item for item in node.attributes.values() if not (self.pads and item.name == "value")]
        opset = node.graph.opset_imports[""]  # type: ignore[union-attr]
        results = run_node(node.op_type, stated, opset, [numbers.astype(np.float32), *others], len(node.outputs))
        return results[y.index() or 0].astype(np.int32)

    def carry(self, array: Array, y: ir.Value) -> Array | None:
        """An array that broadcasts to x, rearranged to broadcast to y. NaN is left only where all is padding."""
        size = rank(self.x)
        if array.size == 1 or self.is_copy:
            return array.reshape(()) if array.size == 1 else array
        if size is not None and self.perm is not None:
            return with_rank(array, size).transpose(self.perm)
        if self.patches and varying_axes(array, 4) == {3}:
            return np.tile(array.ravel(), math.prod(self.patches.kernel))
        if self.keeps_order:
            return _reshaped(array, self.x, y)
        if not self.is_static:
            return None
        picks = self.picks(y)
        moved = np.broadcast_to(array, static_shape(self.x) or ()).ravel()[picks]
        return compressed(moved) if self.fill is None else compressed_around_gaps(np.where(picks < 0, np.nan, moved))


def _reshaped(array: Array, x: ir.Value, y: ir.Value) -> Array | None:
    before, after = dims(x), dims(y)
    if not before or not after or None in (*before[1:], *after[1:]):
        return None
    tails = [tuple(n or 0 for n in shape[1:]) for shape in (before, after)]
    if math.prod(tails[0]) == math.prod(tails[1]) and 0 not in varying_axes(array, len(before)):
        shapes = [(1, *tail) for tail in tails]  # the first axis is kept, whatever its length
    elif before[0] is not None and after[0] is not None:
        shapes = [(before[0], *tails[0]), (after[0], *tails[1])]
    else:
        return None
    if not 0 < math.prod(shapes[0]) == math.prod(shapes[1]) <= _MOST_TRACED_ELEMENTS:
        return None
    return compressed(np.broadcast_to(array, shapes[0]).reshape(shapes[1]))


@dataclass(frozen=True, eq=False)
class Join:
    """Sets tensors side by side. `axis` counts from the end."""

    node: ir.Node
    axis: int

    @property
    def parts(self) -> list[ir.Value]:
        return [value for value in self.node.inputs if value is not None]

    def carry(self, arrays: list[Array]) -> Array | None:
        """One array for each part, joined to broadcast to the result."""
        if all(array.size == 1 and array == arrays[0].flat[0] for array in arrays):
            return arrays[0].reshape(())
        lengths = [(dims(part) or [None] * -self.axis)[self.axis] for part in self.parts]
        if None in lengths:
            return None
        size = max(-self.axis, *(array.ndim for array in arrays))
        padded = [np.moveaxis(with_rank(array, size), self.axis, -1) for array in arrays]
        others = np.broadcast_shapes(*(array.shape[:-1] for array in padded))
        spelled = [np.broadcast_to(array, (*others, n or 0)) for array, n in zip(padded, lengths, strict=True)]
        return compressed(np.moveaxis(np.concatenate(spelled, -1), -1, self.axis))


def gathered_axis(node: ir.Node | None) -> int | None:
    """The axis that a Gather indexes, whether that makes it a move or a lookup. None for any other node."""
    return int(attribute(node, "axis", 0)) if node is not None and standard_op(node) == "Gather" else None


def read_patches(node: ir.Node) -> Move | None:
    if not PATCHES.defines(node):
        return None
    attributes = PATCHES.read(node)
    return Move(node, patches=window_of(attributes), fill=attributes["pad_value"] if any(attributes["pads"]) else None)


def _read_pad(node: ir.Node) -> Move | None:
    if attribute(node, "mode", "constant") != "constant":
        return Move(node, pads=True)
    stated = optional_operand(node, 2)
    fill = np.asarray(attribute(node, "value", 0.0)) if stated is None else constant(stated)
    return Move(node, fill=float(fill.item()), pads=True) if fill is not None and fill.size == 1 else None


def _read_resize(node: ir.Node) -> Move | None:
    extrapolates = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return Move(node, resizes=True) if attribute(node, "mode", "nearest") == "nearest" and not extrapolates else None


def _read_gather(node: ir.Node) -> Move | None:
    is_lookup = operand(node, 0).const_value is not None and operand(node, 1).const_value is None
    return None if is_lookup else Move(node)


def _read_dropout(node: ir.Node) -> Move | None:
    infers = len(node.inputs) < 3 and len(node.outputs) == 1
    return Move(node, keeps_order=True) if infers else None


def _read_join(node: ir.Node) -> Join | None:
    axis, size = attribute(node, "axis"), rank(node.outputs[0])
    if size:
        return Join(node, axis % size - size)
    return Join(node, axis) if axis < 0 else None


READERS: dict[str, Callable[[ir.Node], Move | Join | None]] = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), lambda n: Move(n, keeps_order=True)),
    **dict.fromkeys(("Slice", "Split", "Expand", "Tile", "DepthToSpace", "SpaceToDepth"), Move),
    **dict.fromkeys(("Resize", "Upsample"), _read_resize),
    "Gather": _read_gather,
    "Transpose": lambda node: Move(node, perm=permutation(node)),
    "Pad": _read_pad,
    "Dropout": _read_dropout,
    "Concat": _read_join,
}

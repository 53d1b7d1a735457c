"""Tensors whose axes stand in another order than the graph had them, and Transposes only where orders meet."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.graph.datatypes import label, set_label
from mtop.graph.edit import Editor
from mtop.graph.values import rank, static_shape
from mtop.kernels.base import Array
from mtop.ops.axis import layout_for
from mtop.ops.kinds.broadcast import with_rank
from mtop.transforms.streamline.labels import annotate

LAYOUT = "tensor_layout"  # the key of qonnx's annotation
Axes = tuple[int | None, ...]  # for each axis: which of the old tensor it is, or None for a new one of length 1
IMAGES: dict[int | None, Axes] = {3: (0, 2, None, 1), 4: (0, 2, 3, 1)}  # by rank; FINN's images have four axes


class Placed(NamedTuple):
    tensor: ir.Value
    axes: Axes


def in_order(value: ir.Value) -> Axes:
    return tuple(range(rank(value) or 0))


def rearranged(data: Array, axes: Axes) -> Array:
    """An array that broadcasts to the old tensor, to broadcast to the new one."""
    order = [axis for axis in axes if axis is not None]
    new = [position for position, axis in enumerate(axes) if axis is None]
    return np.expand_dims(with_rank(data, len(order)).transpose(order), new) if data.ndim else data


def labelled_as(new: ir.Value, old: ir.Value) -> ir.Value:
    set_label(new, label(old))
    return new


def mark_channels_last(*tensors: ir.Value) -> None:
    """FINN goes by a tensor's annotation, whatever its node says."""
    for tensor in tensors:
        size = rank(tensor) or 0
        if 2 <= size <= 4:
            annotate(tensor, LAYOUT, list(layout_for(size - 1, size)))


class Layouts:
    """Knows which new tensor stands for each old one."""

    def __init__(self, editor: Editor, batch_is_free: bool) -> None:
        self._editor, self._batch_is_free = editor, batch_is_free
        self.placed: dict[ir.Value, Placed] = {}
        self._arranged: dict[tuple[ir.Value, Axes], ir.Value] = {}

    def __getitem__(self, old: ir.Value) -> Placed:
        return self.placed.get(old) or Placed(old, in_order(old))

    def arranged(self, old: ir.Value, axes: Axes) -> ir.Value:
        if (old, axes) not in self._arranged:
            self._arranged[old, axes] = self._arrange(*self[old], axes)
        return self._arranged[old, axes]

    def _arrange(self, x: ir.Value, own: Axes, wanted: Axes) -> ir.Value:
        shape = list(static_shape(x) or ())
        if None in own and None not in wanted:
            del shape[own.index(None)]
            x, own = self.reshape(x, shape), tuple(axis for axis in own if axis is not None)
        elif None in wanted and None not in own:
            x = self._arrange(x, own, tuple(axis for axis in wanted if axis is not None))
            shape = list(static_shape(x) or ())
            shape.insert(wanted.index(None), 1)
            return self.reshape(x, shape)
        return x if own == wanted else self.transpose(x, [own.index(axis) for axis in wanted])

    def reshape(self, x: ir.Value, shape: list[int]) -> ir.Value:
        """The first axis stays."""
        return labelled_as(self._editor.reshape(x, [-1 if self._batch_is_free else shape[0], *shape[1:]]), x)

    def transpose(self, x: ir.Value, perm: list[int]) -> ir.Value:
        return labelled_as(self._editor.transpose(x, perm), x)

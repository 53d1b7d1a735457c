"""A layer that is not written yet, because the ops after it may still become part of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from mtop.analysis.curves import Curve
from mtop.analysis.links import Earlier, Link, Start
from mtop.analysis.units import grains
from mtop.graph.edit import Editor
from mtop.graph.values import dims, rank
from mtop.kernels.base import Array
from mtop.kernels.product.finish import can_finish
from mtop.kernels.product.layer import WIDEST_SUMS, Layer, Shortcut
from mtop.kernels.product.windows import Window
from mtop.ops.fused import add_layer
from mtop.ops.kinds import Elementwise
from mtop.ops.kinds.broadcast import varying_axes
from mtop.ops.kinds.steps import count_reached
from mtop.ops.multithreshold import add_threshold
from mtop.runtime.fusion.codes import Codes, Encoding

_HEAVIEST_GAIN = 1 << 20


def copying(channels: int, top: int) -> Layer:
    """The layer whose sums are its input's codes."""
    return Layer(np.ones((channels, 1, 1, 1), np.int8), depthwise=True, top=top)


@dataclass(frozen=True, eq=False)
class Pending:
    """A tensor as `transpose(pool(ops(gain * n + offset)), perm)`, where n is what `layer` makes of `source`.

    `gain` and `offset` have a number for each of the layer's outputs, and float32 need not hold what they give.
    """

    layer: Layer
    source: ir.Value
    perm: Sequence[int]
    gain: Array
    offset: Array
    beside: ir.Value | None = None  # the shortcut's codes
    ops: tuple[tuple[Elementwise, list[Array | None]], ...] = ()  # each with its constants by channel
    pool: Window | None = None
    only_copies: bool = False  # whether n is the source's codes

    @classmethod
    def of(cls, codes: Codes, encoding: Encoding) -> "Pending | None":
        channels = (dims(codes.stored) or (None,))[-1]
        if not channels:
            return None
        gain, offset = (np.full(channels, number) for number in encoding[:2])
        return cls(copying(channels, encoding.top), codes.stored, codes.perm, gain, offset, only_copies=True)

    def by_channel(self, array: Array) -> Array | None:
        """A constant that broadcasts to the tensor, with a number for each output; None if it varies otherwise."""
        size = len(self.perm)
        fits = array.ndim <= size and varying_axes(array, size) <= {list(self.perm).index(size - 1)}
        return np.broadcast_to(array.ravel(), self.gain.shape) if fits and array.size in (1, len(self.gain)) else None

    def _rising(self, falls: Array) -> "Pending":
        """The same tensor, with n running the other way in these channels."""
        if not falls.any():
            return self
        layer, signs, offset = self.layer, np.where(falls, -1, 1), self.offset
        if layer.shortcut:
            layer = layer._replace(shortcut=layer.shortcut._replace(gains=layer.shortcut.gains * signs))
        else:
            weights = layer.weights * signs.astype(np.int16)[:, None, None, None]
            layer = layer._replace(weights=weights.astype(np.int8) if abs(weights).max() < 128 else weights)
        if layer.thresholds is not None:
            offset = offset + falls * self.gain * layer.thresholds.shape[1]
            layer = layer._replace(thresholds=np.where(falls[:, None], 1 - layer.thresholds[:, ::-1], layer.thresholds))
        return replace(self, layer=layer, gain=self.gain * signs, offset=offset, only_copies=False)

    def _counting(self, edges: Array, scale: float, bias: float) -> "Pending":
        """`scale * count + bias`, for the count of ascending edges that n reaches."""
        edges = np.clip(edges, -WIDEST_SUMS, WIDEST_SUMS).astype(np.int64)
        if self.layer.thresholds is not None:
            table = np.pad(self.layer.thresholds, ((0, 0), (1, 1)), constant_values=(-WIDEST_SUMS, WIDEST_SUMS))
            edges = np.take_along_axis(table, np.clip(edges, 0, table.shape[1] - 1), axis=1)
        gain, offset = (np.full(len(edges), float(number)) for number in (scale, bias))
        layer = self.layer._replace(thresholds=edges)
        return replace(self, layer=layer, gain=gain, offset=offset, ops=(), only_copies=False)

    def thresholded(self, table: Array, scale: float, bias: float) -> "Pending":
        """After a MultiThreshold. There must be no `ops`."""
        rising = self._rising(self.gain < 0)
        gain, offset = rising.gain[:, None], rising.offset[:, None]
        table = np.sort(np.where(table == table, table, np.inf).astype(np.float64), axis=1)
        with np.errstate(over="ignore"):
            edges = np.clip(np.rint((table - offset) / gain), -WIDEST_SUMS, WIDEST_SUMS)
        return rising._counting(edges + (gain * edges + offset < table), scale, bias)

    def _curve(self, encoding: Encoding) -> Curve:
        layer, zeros = self.layer, np.zeros(len(self.gain))
        ends = layer.joined_reach(layer.sum_reach()) if layer.thresholds is None else (0, layer.thresholds.shape[1])
        last: Link | Start = Start(self.gain, self.offset, zeros + ends[0], zeros + ends[1], np.dtype("f4"), True, True)
        for op, constants in self.ops:
            last = Link(op, [Earlier(last) if item is None else item for item in constants])
        return Curve(last, np.arange(len(zeros)), np.asarray(encoding.step), np.asarray(encoding.least), True)

    def as_codes(self, encoding: Encoding) -> "Pending | None":
        """The same tensor with n as its code, unless the ops both rise and fall."""
        step, least, top = encoding
        codes = np.arange(1, top + 1)[None]
        if not self.ops:
            is_code = self.only_copies and (self.gain == step).all() and (self.offset == least).all()
            return self if is_code and not self.pool else self.thresholded(least + step * codes, step, least)
        if not (curve := self._curve(encoding)).is_monotonic:
            return None
        rising = self._rising(curve.directions < 0)
        if (stairs := rising._curve(encoding).stairs) is None:
            return None
        edges = np.pad(stairs.edges, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
        jumps = count_reached(codes - 0.5, stairs.values, curve.rows[:, None])
        return rising._counting(np.take_along_axis(edges, jumps, axis=1), step, least)

    def plus(self, sign: int, beside: ir.Value, encoding: Encoding, its_sign: int) -> "Pending | None":
        """After adding other codes. There must be no `ops`, shortcut or pool."""
        unit = np.minimum(grains(self.gain), encoding.step)
        gains = np.stack([sign * self.gain / unit, its_sign * encoding.step / unit])
        if abs(gains).max() > _HEAVIEST_GAIN:
            return None
        shortcut = Shortcut(gains.astype(np.int64), encoding.top, self.layer.thresholds)
        layer = self.layer._replace(shortcut=shortcut, thresholds=None)
        offset = sign * self.offset + its_sign * encoding.least
        joined = replace(self, layer=layer, beside=beside, gain=unit, offset=offset, only_copies=False)
        return joined if can_finish(layer) else None

    def write_codes(self, editor: Editor) -> Codes:
        """Add the nodes that compute n, which must be a code."""
        layer, stored = self.layer._replace(pool=self.pool), self.source
        if self.only_copies:
            return Codes(stored, self.perm)
        if can_finish(layer):
            return Codes(add_layer(editor, layer, stored, self.beside), self.perm)
        # Many uneven thresholds need the search that has a kernel of its own.
        table = np.asarray(layer.thresholds, np.int32)
        sums = add_layer(editor, layer._replace(thresholds=None, pool=None), stored, self.beside)
        stored = add_threshold(editor, sums, editor.constant(table), np.dtype(np.uint8), axis=(rank(sums) or 0) - 1)
        codes, encoding = Codes(stored, self.perm), Encoding(1, 0, table.shape[1])
        pooled = self.pool and replace(Pending.of(codes, encoding) or self, pool=self.pool).as_codes(encoding)
        return pooled.write_codes(editor) if pooled else codes

    def write_floats(self, editor: Editor) -> ir.Value:
        """Add the nodes that compute the tensor. There must be no `ops`, thresholds or pool."""
        # Adding within the integers keeps every step as small as the result. +0 turns -0 into what a float sum gives.
        start = np.floor(self.offset / self.gain)
        layer = self.layer._replace(scaling=np.stack([start, self.gain, self.offset - start * self.gain + 0.0]))
        return editor.transpose(add_layer(editor, layer, self.source, self.beside), self.perm)

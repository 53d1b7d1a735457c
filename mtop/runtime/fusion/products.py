"""A product as a layer on codes: whole weights, and the patches, padding and flattening in front of it."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis.facts import Facts
from mtop.analysis.units import grains, row_grains
from mtop.analysis.weights import blocks
from mtop.graph.values import dims, rank, static_shape
from mtop.kernels.base import Array, MtopError
from mtop.kernels.product.finish import can_finish
from mtop.kernels.product.layer import POINT, WIDEST_SUMS, Layer, totals
from mtop.kernels.product.windows import Window
from mtop.ops.kinds import Elementwise, Move, Product
from mtop.ops.kinds.broadcast import varying_axes
from mtop.ops.kinds.moves import PADDING
from mtop.ops.kinds.windows import Windows
from mtop.ops.windows import window_places
from mtop.runtime.fusion.codes import Encoding

_HEAVIEST = 32767
_MOST_GROUPS = 4  # up to here, a dense product of bytes beats a grouped one of floats


class Reading(NamedTuple):
    """What a node reads, as windows over `gain * transpose(x, order) + offset`, padded with what x calls `padding`.

    With `flattened`, it reads each sample as one row instead.
    """

    x: ir.Value
    order: list[int]
    window: Window
    padding: float | None
    gain: float = 1.0
    offset: float = 0.0
    flattened: bool = False


def as_window(windows: Windows, x: ir.Value) -> Window | None:
    """For windows over an NCHW image, if a layer can take them. A sequence counts as an image of one column."""
    if len(windows.kernel) > 2 or windows.overhangs or max(windows.spreads) > 1:
        return None
    ones, zeros = ((n,) * (2 - len(windows.kernel)) for n in (1, 0))
    pads = *windows.before, *zeros, *windows.after, *zeros
    window = Window(windows.kernel + ones, windows.strides + ones, windows.dilations + ones, pads)
    try:
        window_places(window, (None, *(dims(x) or ())[2:], *ones, None))
    except MtopError:  # onnxruntime may still make something of it
        return None
    return window


def read_back(facts: Facts, x: ir.Value, order: Sequence[int], window: Window, ends: Container[ir.Value]) -> Reading:
    """Look through whatever a layer can do as it reads, as far as one of `ends`."""
    reading = Reading(x, list(order), window, 0.0 if any(window.pads) else None)
    while reading.x not in ends and (earlier := _one_back(facts, reading)) and earlier.x.const_value is None:
        reading = earlier
    return reading


def _one_back(facts: Facts, r: Reading) -> Reading | None:
    kind, in_order = facts.kind(r.x.producer()), r.order == sorted(r.order) and not r.flattened
    if isinstance(kind, Elementwise) and kind.line and facts[r.x].exact:
        (gain, offset), (x,) = kind.line, kind.data
        is_shift = gain.size == offset.size == 1 and grains(gain) == abs(gain)  # by a power of two
        if not is_shift or (x.dtype, dims(x)) != (r.x.dtype, dims(r.x)):
            return None
        padding = None if r.padding is None else (r.padding - offset.item()) / gain.item()
        if r.padding is not None and np.float32(padding) != np.float64(padding):
            return None
        return r._replace(x=x, padding=padding, gain=r.gain * gain.item(), offset=r.gain * offset.item() + r.offset)
    if not isinstance(kind, Move):
        return None
    if kind.is_copy or kind.perm:
        return r._replace(x=kind.x, order=[kind.perm[axis] for axis in r.order] if kind.perm else r.order)
    if kind.patches and in_order and r.window == POINT:
        return r._replace(x=kind.x, window=kind.patches, padding=kind.fill)
    if kind.patches and in_order and kind.patches._replace(pads=r.window.pads) == POINT:
        return r._replace(x=kind.x, window=r.window._replace(pads=kind.patches.pads), padding=kind.fill)
    if kind.fill is not None and not any(r.window.pads) and not r.flattened and (pads := _border(kind, r)):
        return r._replace(x=kind.x, window=r.window._replace(pads=pads), padding=kind.fill)
    before, after = dims(kind.x) or (), dims(r.x) or ()
    if kind.keeps_order and in_order and len(after) == 2 and math.prod(n or 0 for n in before[1:]) == after[1] > 1:  # type: ignore[operator]
        return r._replace(x=kind.x, order=list(range(len(before))), flattened=True)
    return None


def _border(move: Move, r: Reading) -> tuple[int, ...] | None:
    """The pads, if all that a move does is to set a border around the image that is read."""
    if not move.pads or not move.is_static or len(r.order) != 4:
        return None
    picks, shape = move.picks(r.x).transpose(r.order), static_shape(move.x) or ()
    image = np.arange(math.prod(shape), dtype=np.int32).reshape(shape).transpose(r.order)
    _, top, left, _ = map(int, np.unravel_index((picks == 0).argmax(), picks.shape))
    bottom, right = picks.shape[1] - image.shape[1] - top, picks.shape[2] - image.shape[2] - left
    if min(bottom, right) < 0:
        return None
    bordered = np.pad(image, ((0, 0), (top, bottom), (left, right), (0, 0)), constant_values=PADDING)
    return (top, left, bottom, right) if np.array_equal(bordered, picks) else None


def _whole_weights(product: Product) -> tuple[Array, Array] | None:
    """The weights as small integers, channels last, and for each output the power of two that they count in."""
    whole, units = [], []
    for block in blocks(product):
        unit = row_grains(block.weights.reshape(len(block.weights), -1))
        if not unit.all():
            return None
        scaled = block.weights * (1 / unit[:, None, None]).astype(np.float32)
        least, most = scaled.min(), scaled.max()
        if max(-least, most) > _HEAVIEST:
            return None
        whole.append(scaled.astype(np.int8 if least >= -128 and most < 128 else np.int16).swapaxes(1, 2))
        units.append(np.where(scaled.any(axis=(1, 2)), unit, 1))
    return np.concatenate(whole), np.concatenate(units)


def _dense(weights: Array, groups: int) -> Array:
    """The weights of a grouped convolution, with zeros for the inputs of other groups."""
    in_own_group = np.repeat(np.eye(groups, dtype=bool), len(weights) // groups, axis=0)
    spread = weights[..., None, :] * in_own_group[:, None, None, :, None]
    return np.asarray(spread).reshape(*weights.shape[:3], -1)


def as_layer(facts: Facts, product: Product, reading: Reading, encoding: Encoding) -> tuple[Layer, Array, Array] | None:
    """The layer, with the gain and offset that make the product's exact result of its sums.

    That is the graph's result too if float32 cannot round it, and stands for it if only its size could make it round.
    """
    y, outputs = product.node.outputs[0], len(product.weights)
    depthwise = product.groups == outputs > 1 and product.weights.shape[1] == 1
    by_channel = varying_axes(product.bias, rank(y) or 0) <= {(rank(y) or 0) + product.axis}
    if product.gain != 1 or not by_channel or not (depthwise or product.groups <= _MOST_GROUPS):
        return None
    if product.weights[0].size % math.prod(reading.window.kernel) or (found := _whole_weights(product)) is None:
        return None
    weights, units = found[0].reshape(outputs, *reading.window.kernel, -1), found[1]
    if not depthwise and product.groups > 1:
        weights = _dense(weights, product.groups)
    elif not depthwise and weights.shape[3] == outputs > 1 and not reading.flattened:
        # FINN lowers a depthwise convolution to a matrix with one diagonal block for each tap.
        taps = np.moveaxis(weights.diagonal(axis1=0, axis2=3), 2, 0)[..., None]
        if np.count_nonzero(taps) == np.count_nonzero(weights):
            weights, depthwise = taps, True
    pad_code = 0 if reading.padding is None else encoding.code(reading.padding)
    layer = Layer(np.ascontiguousarray(weights), reading.window, depthwise, encoding.top, pad_code)
    step, least = reading.gain * encoding.step, reading.gain * encoding.least + reading.offset
    gain, offset = units * step, units * least * totals(weights.reshape(outputs, -1)) + product.bias.ravel()
    start = offset / gain
    is_whole = (start == np.rint(start)).all() and (least / step).is_integer()
    in_range = ((abs(gain) > 2.0**-80) & (abs(gain) < 2.0**80) & (abs(start) < WIDEST_SUMS)).all()
    return (layer, gain, offset) if (facts[y].exact or is_whole) and in_range and can_finish(layer) else None

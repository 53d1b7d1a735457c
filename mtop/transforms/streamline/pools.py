"""Pools of channels-last images, as the ops that FINN converts. Each gives None for what its op cannot state."""

from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.graph.datatypes import bit_width, integer_range, label, set_label
from mtop.graph.edit import Editor
from mtop.graph.load import QONNX
from mtop.graph.values import operand, static_shape
from mtop.ops.kinds.windows import Windows
from mtop.ops.multithreshold import ThresholdNode
from mtop.transforms.context import write_threshold
from mtop.transforms.streamline import labels
from mtop.transforms.streamline.layouts import labelled_as, mark_channels_last

_MOST_LIFTED_LEVELS, _MOST_SUM_BITS = 1 << 16, 32


def _places(x: ir.Value, windows: Windows) -> tuple[int, ...]:
    geometry = zip((static_shape(x) or ())[1:3], windows.before, windows.kernel, windows.strides, strict=True)
    return tuple((length + 2 * pad - size) // stride + 1 for length, pad, size, stride in geometry)


def _add(editor: Editor, op_type: str, x: ir.Value, windows: Windows, **stated: Any) -> ir.Value:
    batch, *_, channels = static_shape(x) or ()
    y = editor.custom(QONNX, op_type, [x], stated, np.float32, [batch, *_places(x, windows), channels])
    mark_channels_last(x, y)
    return y


def add_max_pool(
    editor: Editor, x: ir.Value, windows: Windows, places: tuple[int, ...], is_unshared: bool
) -> ir.Value | None:
    """`is_unshared` says that nothing else will read x."""
    if max(windows.dilations) > 1 or windows.before != windows.after or _places(x, windows) != places:
        return None
    least, most, _ = integer_range(label(x)) or (0, 0, 1)
    lifts = any(windows.before) and least < 0 and most - least <= _MOST_LIFTED_LEVELS
    source, lowest = _unsigned(editor, x, least, most, is_unshared) if lifts else (x, 0)
    stated = {"kernel_shape": windows.kernel, "strides": windows.strides, "pads": windows.before * 2}
    y = labelled_as(_add(editor, "MaxPoolNHWC", source, windows, **stated), source)
    if lowest:
        back = editor.constant(lowest, np.float32)
        set_label(back, labels.of_range(lowest, 0))
        y = labelled_as(editor.add(y, back), x)
    return y


def _unsigned(editor: Editor, x: ir.Value, least: int, most: int, is_unshared: bool) -> tuple[ir.Value, float]:
    """FINN pads a pool with 0, and takes only thresholds as unsigned. Returns the levels, and what 0 stands for."""
    threshold = ThresholdNode.of(x.producer())
    if threshold and threshold.scale == 1 and is_unshared:
        (source, table), lowest = (operand(threshold.node, k) for k in (0, 1)), threshold.bias
    else:
        source, table, lowest = x, editor.constant([np.arange(least + 1, most + 1)], np.float32), least
        set_label(table, labels.of_range(least, most))
    y = write_threshold(editor, source, table, 3)
    mark_channels_last(source, y)
    return y, lowest


def add_window_sums(editor: Editor, x: ir.Value, windows: Windows) -> ir.Value | None:
    """As a QuantAvgPool2d that shifts nothing out."""
    (size, _), (stride, _), limits = windows.kernel, windows.strides, integer_range(label(x))
    square = Windows.plain((size, size))._replace(strides=(stride, stride))
    if windows != square or stride > size or size == 1 or limits is None:
        return None

    def sum_bits(bits: int) -> int:
        return int((2**bits - 1) * size**2).bit_length()

    signed, bits = limits[0] < 0, max(bit_width(label(x)) or 0, 2 * (limits[0] < 0))
    if signed and 2**bits * size**2 > 2 ** sum_bits(bits):  # FINN sizes its accumulator as if the input were unsigned
        bits += 1
    if sum_bits(bits) > _MOST_SUM_BITS:
        return None
    stated = {"kernel": size, "stride": stride, "ibits": bits, "obits": sum_bits(bits), "signed": int(signed)}
    y = _add(editor, "QuantAvgPool2d", x, windows, **stated, data_layout="NHWC")
    set_label(y, f"{'U' * (not signed)}INT{sum_bits(bits)}")
    return y

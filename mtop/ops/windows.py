"""Im2Col, the pools, and the `channels_last` forms of standard ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.graph.edit import Editor
from mtop.graph.values import Dims, dims, dtype_of, inverse, operand, rank, show_shape
from mtop.kernels.base import DType, MtopError
from mtop.kernels.product.windows import Window, patches_launch
from mtop.ops.definition import Attributes, Maybe, Native, Op, Plan, Tensor
from mtop.ops.quantizers import add_shift_right

TO_NCHW, TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]
_CHANNELS_LAST = ("qonnx.custom_op.channels_last",)
WINDOW = {"kernel": tuple, "strides": tuple, "dilations": tuple, "pads": tuple}
_LONGEST = 1 << 20  # far past any real window, and short enough that offsets cannot overflow


def window_of(attributes: Attributes) -> Window:
    return Window(*(attributes[name] for name in Window._fields))


def window_places(window: Window, shape: Dims | None) -> Dims:
    """Check a window against an NHWC shape, and give the output's first three lengths."""
    for name, numbers, count, least in zip(Window._fields, window, (2, 2, 2, 4), (1, 1, 1, 0), strict=True):
        if len(numbers) != count or not least <= min(numbers) <= max(numbers) <= _LONGEST:
            raise MtopError(f"the {name} must be {count} numbers from {least} to {_LONGEST}, not {list(numbers)}")
    shape = (None,) * 4 if shape is None else shape
    if len(shape) != 4:
        raise MtopError(f"the input must be NHWC, not of shape {show_shape(shape)}")
    steps = [None if n is None else window.steps(axis, n) for axis, n in enumerate(shape[1:3])]
    if any(n is not None and n < 1 for n in steps):
        raise MtopError(f"a window of {list(window.kernel)} does not fit an input of shape {show_shape(shape)}")
    return shape[0], *steps


def add_patches(editor: Editor, x: ir.Value, window: Window, pad_value: int = 0) -> ir.Value:
    """Im2Col on NHWC. With a 1x1 window it only pads."""
    places, channels = window_places(window, dims(x)), (dims(x) or (None,))[-1]
    shape = [None if x.shape is None else x.shape[0], *places[1:], channels and channels * int(np.prod(window.kernel))]
    return PATCHES.add(editor, [x], dtype_of(x), shape, pad_value=pad_value, **window._asdict())


def _patches_planner(attributes: Attributes, result: DType) -> Callable[[Sequence[Tensor]], Plan | None]:
    window = window_of(attributes)

    def plan(inputs: Sequence[Tensor]) -> Plan | None:
        x, padding = inputs[0], np.array(attributes["pad_value"]).astype(result)
        places = window_places(window, x.shape)
        if x.dtype != result or (result.kind != "f" and padding != attributes["pad_value"]):
            raise MtopError(f"cannot make {result} patches of {x.dtype}, padded with {attributes['pad_value']}")
        image: Any = x.shape[1:]
        if None in image:
            return None
        launch = patches_launch(window, image[0], image[1], image[2], padding)
        return Plan(launch, (None, *image), (None, *places[1:], launch.grain))

    return plan


def _im2col(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    window = Window(a["kernel_size"], a["stride"], a["dilations"], a["pad_amount"])
    return add_patches(editor, operand(node, 0), window, a["pad_value"])


def add_window_sum(editor: Editor, x: ir.Value, window: Window, weights: ir.Value | None = None) -> ir.Value:
    """Sum each channel of an NCHW image over the window, with weights of shape (C, 1, kh, kw) or of one."""
    shape = dims(x)
    if shape is None or len(shape) != 4 or not shape[1]:
        raise MtopError(f"the input must be an image with a known number of channels, not {show_shape(shape)}")
    window_places(window, tuple(shape[k] for k in TO_NHWC))
    weights = weights or editor.constant(np.ones((shape[1], 1, *window.kernel)), np.float32)
    geometry = {"strides": window.strides, "dilations": window.dilations, "pads": window.pads}
    return editor.conv(editor.cast(x, np.float32), weights, group=shape[1], **geometry)


def _add_shifted_sum(editor: Editor, sums: ir.Value, taps: int, in_bits: int, out_bits: int) -> ir.Value:
    """Keep the top `out_bits` of sums of `taps` numbers of `in_bits` each."""
    if not (1 <= in_bits <= 64 and out_bits >= 1):
        raise MtopError(f"cannot pool from {in_bits} bits to {out_bits}")
    return add_shift_right(editor, sums, max(0, (((1 << in_bits) - 1) * taps).bit_length() - out_bits))


def _quant_avg_pool(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    if a["data_layout"] not in ("NCHW", "NHWC"):
        raise MtopError(f"data_layout must be NCHW or NHWC, not {a['data_layout']!r}")
    x, perm = operand(node, 0), TO_NCHW if a["data_layout"] == "NHWC" else []
    sums = add_window_sum(editor, editor.transpose(x, perm), Window((a["kernel"],) * 2, (a["stride"],) * 2))
    y = _add_shifted_sum(editor, editor.transpose(sums, inverse(perm)), a["kernel"] ** 2, a["ibits"], a["obits"])
    return editor.cast(y, dtype_of(x))


def _between_transposes(editor: Editor, node: ir.Node, attributes: Attributes, images: int = 1) -> ir.Value:
    """The standard op of the same name, on channels-first forms of the first `images` inputs."""
    op_type, inputs = node.op_type.removesuffix("NHWC"), list(node.inputs)
    size = len(attributes["kernel_shape"]) + 2 if attributes.get("kernel_shape") else rank(operand(node, 0))
    if size is None or size < 2 or rank(operand(node, 0)) not in (size, None):
        raise MtopError(f"the input's shape {show_shape(dims(operand(node, 0)))} does not suit this op")
    perm = [0, size - 1, *range(1, size - 1)]
    inputs[:images] = [editor.transpose(operand(node, k), perm) for k in range(images)]
    return editor.transpose(editor.op(op_type, *inputs, **attributes), inverse(perm))


def _max_pool(editor: Editor, node: ir.Node, attributes: Attributes) -> ir.Value:
    if editor.opset < 10:  # too old to know these attributes even at their defaults
        neutral = {"ceil_mode": 0, "dilations": (1,) * len(attributes["kernel_shape"])}
        attributes = {k: v for k, v in attributes.items() if k not in neutral or v != neutral[k]}
    return _between_transposes(editor, node, attributes)


_GEOMETRY = {"strides": Maybe(tuple), "pads": Maybe(tuple), "dilations": Maybe(tuple), "auto_pad": Maybe(str)}
_POOL = {"kernel_shape": tuple, "ceil_mode": Maybe(int), **_GEOMETRY}

IM2COL = Op(
    ("Im2Col",),
    _im2col,
    attributes={
        "kernel_size": tuple,
        "stride": tuple,
        "dilations": (1, 1),
        "pad_amount": (0, 0, 0, 0),
        "pad_value": 0,
    },
)
QUANT_AVG_POOL = Op(
    ("QuantAvgPool2d",),
    _quant_avg_pool,
    attributes={"kernel": int, "stride": int, "ibits": int, "obits": int, "data_layout": "NCHW"},
)
MAX_POOL_NHWC = Op(("MaxPoolNHWC",), _max_pool, (1,), _POOL)
CHANNELS_LAST_MAX_POOL = Op(("MaxPool",), _max_pool, (1,), _POOL, _CHANNELS_LAST)
CHANNELS_LAST_CONV = Op(
    ("Conv",),
    functools.partial(_between_transposes, images=2),
    (2, 3),
    {"kernel_shape": Maybe(tuple), "group": 1, **_GEOMETRY},
    _CHANNELS_LAST,
)
CHANNELS_LAST_BATCH_NORM = Op(
    ("BatchNormalization",), _between_transposes, (5,), {"epsilon": Maybe(float)}, _CHANNELS_LAST
)

PATCHES = Native(
    "Im2Col",
    _patches_planner,
    inputs=1,
    attributes={**WINDOW, "pad_value": 0},
    results=("float32", "float64", "float16", "uint8", "int8", "int16", "int32", "int64"),
)

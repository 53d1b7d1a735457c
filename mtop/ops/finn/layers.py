"""FINN's hardware layers, as functions of their inputs. All are channels-last."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.graph.datatypes import bit_width
from mtop.graph.edit import Editor
from mtop.graph.values import dims, dtype_of, is_numeric, operand, origin, show_shape, standard_op
from mtop.kernels.base import MtopError
from mtop.kernels.product.windows import Window
from mtop.ops.definition import Attributes, Maybe, Op
from mtop.ops.multithreshold import add_threshold
from mtop.ops.simple import add_matches, add_xnor_popcount, pass_through
from mtop.ops.windows import (
    PATCHES,
    TO_NCHW,
    TO_NHWC,
    add_patches,
    add_shifted_sum,
    add_window_sum,
    window_of,
)

_DOMAINS = ("finn", *(f"finn.custom_op.fpgadataflow{suffix}" for suffix in ("", ".hls", ".rtl")))
_ACTIVATION = {"ActVal": 0, "outputDataType": ""}
_PRODUCT = {**_ACTIVATION, "noActivation": 0, "inputDataType": "", "weightDataType": ""}


def _activate(editor: Editor, x: ir.Value, table: ir.Value, a: Attributes) -> ir.Value:
    scale, bias = (2, -1) if a["outputDataType"] == "BIPOLAR" else (1, a["ActVal"])
    return add_threshold(editor, x, table, axis=-1, out_scale=float(scale), out_bias=float(bias))


def _thresholding(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    return _activate(editor, operand(node, 0), operand(node, 1), a)


def _both_bipolar(a: Attributes) -> bool:
    return bool(a["inputDataType"] == a["weightDataType"] == "BIPOLAR")


def _mvau(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    x, weights = operand(node, 0), operand(node, 1)
    shape, vectors = dims(x), a["numInputVectors"]
    row = a["MW"] or (dims(weights) or (None,))[-2:][0]
    if row and shape and (shape[-1] != row or (vectors and shape[1:-1] != vectors[1:])):
        x = editor.reshape(x, [-1, *(vectors or (1,))[1:], row])  # FINN drops the Flatten before an MVAU
    if a["binaryXnorMode"]:
        sums = add_xnor_popcount(editor, x, weights)
    else:
        sums = add_matches(editor, x, weights) if _both_bipolar(a) else editor.op("MatMul", x, weights)
    return sums if a["noActivation"] else _activate(editor, sums, operand(node, 2), a)


def _per_window(
    editor: Editor,
    patches: ir.Value,
    kernel: Sequence[int],
    channels: int,
    apply: Callable[[ir.Value, Window], ir.Value],
    interleave: int | None = None,
) -> ir.Value:
    """Reduce each channel of each patch, by `apply` on an NCHW image and a window over it."""
    shape, taps = dims(patches), int(np.prod(kernel))
    if len(kernel) != 2 or min(*kernel, channels) < 1 or not shape or shape[-1] != taps * channels:
        raise MtopError(
            f"an input of shape {show_shape(shape)} does not hold {list(kernel)} patches of {channels} channels"
        )
    source = patches.producer()
    while source is not None and standard_op(source) == "Identity":
        source = operand(source, 0).producer()
    if source is not None and PATCHES.defines(source) and origin(source)[1].split("_")[0] != "FMPadding":
        window, interleave = window_of(PATCHES.read(source)), None
        if window.kernel == tuple(kernel) and not any(window.pads):  # no need to build the patches
            return editor.transpose(apply(editor.transpose(operand(source, 0), TO_NCHW), window), TO_NHWC)
    places: Any = shape[1:-1]
    group = interleave or channels
    if None in places or group < 1 or channels % group:
        raise MtopError(f"cannot split an input of shape {show_shape(shape)} into groups of {group} channels")
    images = editor.transpose(editor.reshape(patches, [-1, channels // group, taps, group]), [0, 1, 3, 2])
    y = apply(editor.reshape(images, [-1, channels, *kernel]), Window(tuple(kernel)))
    return editor.reshape(y, [-1, *places, channels])


def _vvau(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    def weigh(x: ir.Value, window: Window) -> ir.Value:
        return add_window_sum(editor, x, window, editor.reshape(operand(node, 1), [a["Channels"], 1, *window.kernel]))

    sums = _per_window(editor, operand(node, 0), a["Kernel"], a["Channels"], weigh, a["PE"])
    if _both_bipolar(a):
        sums = editor.op("Mul", editor.op("Add", sums, int(np.prod(a["Kernel"]))), 0.5)
    return sums if a["noActivation"] else _activate(editor, sums, operand(node, 2), a)


def _pool(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    function, taps = a["Function"], int(np.prod(a["KernelSize"]))
    if function not in ("MaxPool", "AccPool", "AvgPool", "QuantAvgPool"):
        raise MtopError(f"the pool function {function!r} is unknown")

    def reduce(x: ir.Value, window: Window) -> ir.Value:
        if function != "MaxPool":
            return add_window_sum(editor, x, window)
        dilations = window.dilations if max(window.dilations) > 1 else None
        return editor.op("MaxPool", x, kernel_shape=window.kernel, strides=window.strides, dilations=dilations)

    y = _per_window(editor, operand(node, 0), a["KernelSize"], a["Channels"], reduce)
    if function == "QuantAvgPool":
        return add_shifted_sum(editor, y, taps, bit_width(a["InputDataType"]) or 0, bit_width(a["OutputDataType"]) or 0)
    return editor.op("Div", y, taps) if function == "AvgPool" else y


def _sliding_window(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    return add_patches(editor, operand(node, 0), Window(a["ConvKernelDim"], a["Stride"], a["Dilation"]))


def _padding(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    return add_patches(editor, operand(node, 0), Window((1, 1), pads=a["Padding"]))


def _label_select(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    x, declared = operand(node, 0), node.outputs[0]
    if editor.opset < 10:
        labels = editor.node("TopK", [x], {"k": a["K"]}, outputs=2).outputs[1]
    else:
        labels = editor.node("TopK", [x, np.array([a["K"]], np.int64)], outputs=2).outputs[1]
    return editor.cast(labels, dtype_of(declared)) if is_numeric(declared) else labels


def _layer(name: str, expand: Any, inputs: tuple[int, ...] = (1,), **attributes: Any) -> Op:
    return Op((name, f"{name}_hls", f"{name}_rtl"), expand, inputs, attributes, _DOMAINS)


LAYERS = (
    _layer("Thresholding", _thresholding, (2,), **_ACTIVATION),
    _layer("MVAU", _mvau, (2, 3), MW=Maybe(int), numInputVectors=Maybe(tuple), binaryXnorMode=0, **_PRODUCT),
    _layer("VVAU", _vvau, (2, 3), Kernel=tuple, Channels=int, PE=Maybe(int), **_PRODUCT),
    _layer("ConvolutionInputGenerator", _sliding_window, ConvKernelDim=tuple, Stride=(1, 1), Dilation=(1, 1)),
    _layer("FMPadding", _padding, Padding=(1, 1, 1, 1)),
    _layer("Pool", _pool, Function=str, KernelSize=tuple, Channels=int, InputDataType="", OutputDataType=""),
    _layer("LabelSelect", _label_select, K=int),
    _layer("AddStreams", lambda editor, node, _: editor.op("Add", operand(node, 0), operand(node, 1)), (2,)),
    _layer("DuplicateStreams", pass_through),
    _layer("StreamingFIFO", pass_through),
    _layer("StreamingDataWidthConverter", pass_through),
)

"""The sliding window, and how the depthwise layers after it read its patches.

A patch streams as (channels / group, taps, group). A depthwise generator's group is its SIMD, and a reader's is its
PE. Where the two agree the order cancels out, and the reader works on the image itself.
"""

from collections.abc import Callable

import onnx_ir as ir

from mtop.graph.edit import Editor
from mtop.graph.values import dims, is_identity, operand, show_shape
from mtop.kernels.base import MtopError
from mtop.kernels.product.windows import Window
from mtop.ops.definition import Attributes, Maybe
from mtop.ops.finn.layer import bounded, layer, lengths, pair
from mtop.ops.windows import PATCHES, TO_NCHW, TO_NHWC, add_patches, window_of

_GROUP = "mtop.channel_group"  # a key in `node.meta`, on each node that a generator expands to


def _group(a: Attributes, name: str, channels: int) -> int:
    group = channels if a[name] is None else bounded(a, name)
    if channels % group:
        raise MtopError(f"{name} is {group}, which does not divide {channels} channels")
    return group


def _sliding_window(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    x, window = operand(node, 0), Window(a["ConvKernelDim"], a["Stride"], a["Dilation"])
    patches = add_patches(editor, x, window)
    if a["SIMD"] is None:  # not folded yet, so it suits any reader
        return patches
    (channels,), taps = lengths(x, 4, 3), window.kernel[0] * window.kernel[1]
    group = _group(a, "SIMD", channels) if a["depthwise"] else channels
    if group < channels and taps > 1:
        grouped = editor.reshape(patches, [0, 0, 0, taps, channels // group, group])
        patches = editor.reshape(editor.transpose(grouped, [0, 1, 2, 4, 3, 5]), [0, 0, 0, taps * channels])
    for built in editor.created:
        built.meta[_GROUP] = group
    return patches


def _maker_of(patches: ir.Value) -> ir.Node | None:
    """The node that cut these patches, looking through FIFOs, width converters and a generator's own grouping."""
    node = patches.producer()
    while node is not None and not PATCHES.defines(node):
        if not is_identity(node) and _GROUP not in node.meta:
            return None
        node = operand(node, 0).producer()
    return node


def add_per_window(
    editor: Editor, patches: ir.Value, a: Attributes, kernel_name: str, reduce: Callable[[ir.Value, Window], ir.Value]
) -> ir.Value:
    """Reduce each channel of each patch, by `reduce` on an NCHW image and a window over it."""
    shape, kernel, channels = dims(patches), pair(a, kernel_name), bounded(a, "Channels")
    taps, group = kernel[0] * kernel[1], _group(a, "PE", channels)
    if not shape or shape[-1] != taps * channels:
        raise MtopError(
            f"an input of shape {show_shape(shape)} does not hold {list(kernel)} patches of {channels} channels"
        )
    maker = _maker_of(patches)
    if maker is not None and (window := window_of(PATCHES.read(maker))).kernel == kernel:
        if maker.meta.get(_GROUP, group) == group and not any(window.pads):
            return editor.transpose(reduce(editor.transpose(operand(maker, 0), TO_NCHW), window), TO_NHWC)
        if _GROUP not in maker.meta:  # an Im2Col, which FINN has yet to turn into a generator that suits the reader
            group = channels
    places = lengths(patches, len(shape), *range(1, len(shape) - 1))
    images = editor.transpose(editor.reshape(patches, [-1, channels // group, taps, group]), [0, 1, 3, 2])
    y = reduce(editor.reshape(images, [-1, channels, *kernel]), Window(kernel))
    return editor.reshape(y, [-1, *places, channels])


READER: Attributes = {"Channels": int, "PE": Maybe(int)}
LAYERS = (
    layer(
        "ConvolutionInputGenerator",
        _sliding_window,
        reads=["inputDataType"],
        ConvKernelDim=tuple,
        Stride=(1, 1),
        Dilation=(1, 1),
        SIMD=Maybe(int),
        depthwise=0,
    ),
)

"""Layers that pad, crop or resample images and sequences."""

import numpy as np
import onnx_ir as ir

from mtop.graph.edit import Editor
from mtop.graph.values import dims, operand, show_shape
from mtop.kernels.base import MtopError
from mtop.kernels.product.windows import Window
from mtop.ops.definition import Attributes, Maybe
from mtop.ops.finn.declared import declare
from mtop.ops.finn.layer import LONGEST, bounded, last_axis, layer, lengths, pair
from mtop.ops.windows import add_patches


def _padding(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    return add_patches(editor, operand(node, 0), Window((1, 1), pads=a["Padding"]))


def _pixel_padding(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    """Add one row and one column of zeros, and copy them into each gap."""
    x, strides = operand(node, 0), pair(a, "Stride")
    sizes = lengths(x, 4, 1, 2)
    if strides == (1, 1):
        return x
    x = add_patches(editor, x, Window((1, 1), pads=(0, 0, 1, 1)))
    for axis, size, stride in zip((1, 2), sizes, strides, strict=True):
        if size * stride > LONGEST:
            raise MtopError(f"a stride of {stride} makes an axis longer than {LONGEST}")
        sources = np.full((size - 1) * stride + 1, size)
        sources[::stride] = np.arange(size)
        x = editor.gather(x, sources, axis)
    return x


def _pad_tokens(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    def side(index: int, name: str) -> list[ir.Value]:
        count = bounded(a, name, 0)
        if count == 0:
            return []
        tokens = declare(operand(node, index), node, "weights", "inputDataType")
        (given,) = lengths(tokens, 3, 1)
        if given not in (1, count):
            raise MtopError(f"{name} is {count}, but input {index} holds {given} tokens")
        return [tokens if given == count else editor.gather(tokens, np.zeros(count), 1)]

    return editor.concat([*side(1, "PadLeft"), operand(node, 0), *side(2, "PadRight")], 1)


def _crop(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    x = operand(node, 0)
    channels = last_axis(x)
    for axis, first, last in ((channels - 2, "CropNorth", "CropSouth"), (channels - 1, "CropWest", "CropEast")):
        before, after = bounded(a, first, 0), bounded(a, last, 0)
        if before or after:
            size = lengths(x, channels + 1, axis)[0] if axis >= 0 else 0
            if before + after >= size:
                raise MtopError(f"{first} and {last} leave nothing of an input of shape {show_shape(dims(x))}")
            x = editor.gather(x, np.arange(before, size - after), axis)
    return x


def _upsample(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    x = operand(node, 0)
    sizes = lengths(x, 4, 1, 2)
    if a["OFMDim"] is None:
        targets = bounded(a, "HO"), bounded(a, "WO")
    else:  # FINN 0.10: a square, or with DimMode only the height
        targets = bounded(a, "OFMDim"), sizes[1] if a["DimMode"] else a["OFMDim"]
    for axis, size, target in zip((1, 2), sizes, targets, strict=True):
        if target % size:
            raise MtopError(f"it must enlarge by a whole factor, not from {size} to {target}")
        if target > size:
            x = editor.gather(x, np.arange(target) // (target // size), axis)
    return x


def _downsample(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    return add_patches(editor, operand(node, 0), Window((1, 1), (a["Stride"],) * 2))


_INPUT = "inputDataType"

LAYERS = (
    # The zeros must fit the type too, and BIPOLAR has none.
    layer("FMPadding", _padding, reads=[_INPUT], writes=_INPUT, Padding=(1, 1, 1, 1)),
    layer("FMPadding_Pixel", _pixel_padding, reads=[_INPUT], writes=_INPUT, Stride=tuple),
    layer("Pad1D", _pad_tokens, (1, 2, 3), [_INPUT], PadLeft=0, PadRight=0),
    layer("Crop", _crop, reads=["DataType"], CropNorth=0, CropSouth=0, CropWest=0, CropEast=0),
    layer(
        "UpsampleNearestNeighbour",
        _upsample,
        reads=[_INPUT],
        HO=Maybe(int),
        WO=Maybe(int),
        OFMDim=Maybe(int),
        DimMode=0,
    ),
    layer("DownSampler", _downsample, reads=[_INPUT], Stride=2),
)

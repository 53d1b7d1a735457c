"""Layers that carry, copy, join or split streams."""

import numpy as np
import onnx_ir as ir

from mtop.graph.edit import Editor
from mtop.graph.values import dims, operand, show_shape
from mtop.kernels.base import MtopError
from mtop.ops.definition import ANY_NUMBER, Attributes, Maybe
from mtop.ops.finn.declared import declare
from mtop.ops.finn.layer import add_reshape, last_axis, layer, operands
from mtop.ops.simple import pass_through


def _width_converter(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value:
    x = operand(node, 0)
    return x if a["outShape"] in (None, a["inShape"]) else add_reshape(editor, x, a["outShape"])


def _checksum(editor: Editor, node: ir.Node, _: Attributes) -> list[ir.Value]:
    registers = node.outputs[1:2]
    if any(value.uses() or value.is_graph_output() for value in registers):
        raise MtopError("its checksum counts frames, so it is no function of the input and cannot be read")
    return [operand(node, 0), *(editor.constant([np.nan], np.float32) for _ in registers)]


def add_concat(editor: Editor, streams: list[ir.Value]) -> ir.Value:
    return editor.concat(streams, last_axis(streams[0]))


def _concat(editor: Editor, node: ir.Node, _: Attributes) -> ir.Value:
    types = node.attributes.get("inputDataTypes")
    if types is not None and types.type == ir.AttributeType.STRINGS:
        for stream, datatype in zip(operands(node), types.as_strings(), strict=False):
            if datatype:
                declare(stream, node, "input", types.name, datatype)
    return add_concat(editor, operands(node))


def add_split(editor: Editor, x: ir.Value, sizes: tuple[int, ...]) -> list[ir.Value]:
    axis = last_axis(x)
    if min(sizes, default=0) < 1 or (dims(x) or ())[axis] not in (None, sum(sizes)):
        raise MtopError(f"cannot split an input of shape {show_shape(dims(x))} into {list(sizes)} channels")
    return editor.split(x, sizes, axis)


def _split(editor: Editor, node: ir.Node, a: Attributes) -> list[ir.Value]:
    return add_split(editor, operand(node, 0), a["ChannelsPerStream"])


LAYERS = (
    # These five move words of bits, whatever type they are said to hold.
    layer("StreamingFIFO", pass_through),
    layer("StreamingDataWidthConverter", _width_converter, inShape=Maybe(tuple), outShape=Maybe(tuple)),
    layer("IODMA", pass_through),
    layer("TLastMarker", pass_through),
    layer("CheckSum", _checksum),
    layer("DuplicateStreams", pass_through, reads=["inputDataType"]),
    layer("ReplicateStream", pass_through, reads=["dtype"]),
    layer("StreamingConcat", _concat, ANY_NUMBER),
    layer("StreamingSplit", _split, reads=["inputDataType"], ChannelsPerStream=tuple),
)

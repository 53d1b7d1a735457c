"""The nodes to whose results ONNX's inference may give another shape than onnxruntime does. onnxruntime counts."""

import numpy as np
import onnx_ir as ir

from mtop.graph.single_node import run_node
from mtop.graph.values import Dims, attribute, constant, dims, operand, optional_operand, standard_op
from mtop.kernels.base import Array, MtopError

_FOR_AN_UNKNOWN_LENGTH = 1 << 16
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


def is_disputed(node: ir.Node | None) -> bool:
    op = standard_op(node)
    if node is not None and op.endswith("Pool"):
        return bool(attribute(node, "ceil_mode")) or (_pads_itself(node) and _is_dilated(node))
    if node is None or op not in _RULES:
        return False
    if op == "Concat":
        return _joined_length(node) >= 2**31
    return op != "ConvTranspose" or "output_shape" in node.attributes or _pads_itself(node)


def settle(node: ir.Node, opset: int) -> None:
    """Correct the shapes that ONNX gave to a node's results."""
    if is_disputed(node) and operand(node, 0).shape is not None:
        shape = _RULES.get(node.op_type, _windows)(node, opset)
        for output in node.outputs:
            output.shape = None if shape is None else shape.copy()


def _pads_itself(node: ir.Node) -> bool:
    return str(attribute(node, "auto_pad")).startswith("SAME")


def _is_dilated(node: ir.Node) -> bool:
    return any(n != 1 for n in attribute(node, "dilations", ()))


def _windows(node: ir.Node, opset: int) -> ir.Shape | None:
    """onnxruntime's releases count windows differently, so the installed one runs the node on a batch of none."""
    x, inferred = operand(node, 0), node.outputs[0].shape
    image, kernel = (dims(x) or ())[2:], attribute(node, "kernel_shape")
    shapes = [(0, 1, *(n or _FOR_AN_UNKNOWN_LENGTH for n in image))]
    if node.op_type == "ConvTranspose":
        kernel = kernel or (dims(operand(node, 1)) or ())[2:]
        shapes.append((1, 1, *kernel))
    if inferred is None or not kernel or None in kernel:
        return None
    stated = [item for item in node.attributes.values() if item.name != "group"]
    try:
        found: Dims = run_node(node.op_type, stated, opset, [np.zeros(shape, np.float32) for shape in shapes])[0].shape
    except MtopError:  # the real run reports it, with the node's name
        found = (None,) * len(shapes[0])
    lengths = (n and length for n, length in zip(image, found[2:], strict=True))
    return ir.Shape([*inferred[:2], *lengths])


def _scaled(node: ir.Node, opset: int) -> ir.Shape | None:
    """onnxruntime multiplies in float32, where 10 * 0.7 is 7."""
    before, shape = dims(operand(node, 0)) or (), node.outputs[0].shape
    scales = attribute(node, "scales", constant(optional_operand(node, 1 if opset < 11 else 2)))
    if shape is None or scales is None:
        return shape
    lengths = list(shape)
    for axis, scale in zip(attribute(node, "axes", range(len(before))), np.ravel(scales), strict=False):
        if (length := before[axis]) is not None and 0 < float(scale) * length < 2**62:
            lengths[axis] = int(np.float32(length) * np.float32(scale))
    return ir.Shape(lengths)


def _sliced(node: ir.Node, opset: int) -> ir.Shape | None:
    """onnxruntime takes the largest integers for an open end when it steps backwards too."""
    before, shape = dims(operand(node, 0)) or (), node.outputs[0].shape
    known: list[Array | None] = [constant(optional_operand(node, k)) for k in range(1, 5)]
    starts, ends, axes, steps = known
    if opset < 10:
        starts, ends, axes = (attribute(node, name) for name in ("starts", "ends", "axes"))
    if shape is None or starts is None or ends is None or any(v and v.const_value is None for v in node.inputs[1:]):
        return shape
    lengths, count = list(shape), np.size(starts)
    operands = starts, ends, np.arange(count) if axes is None else axes, np.ones(count, int) if steps is None else steps
    for start, end, axis, step in zip(*(np.ravel(numbers).tolist() for numbers in operands), strict=False):
        if step and -len(before) <= axis < len(before) and (length := before[axis]):
            lengths[axis] = len(range(length)[max(start, -length) : None if end in _OPEN_ENDS else end : step])
    return ir.Shape(lengths)


def _squeezed(node: ir.Node, opset: int) -> ir.Shape | None:
    """onnxruntime takes an empty list of axes for all of length 1."""
    axes, before = attribute(node, "axes", constant(optional_operand(node, 1))), dims(operand(node, 0)) or ()
    if axes is None or np.size(axes):
        return node.outputs[0].shape
    return None if None in before else ir.Shape([n for n in before if n != 1])


def _joined_length(node: ir.Node) -> int:
    """0 if it is unknown."""
    axis, shapes = attribute(node, "axis", 0), [dims(value) or () for value in node.inputs if value is not None]
    lengths = [shape[axis] if -len(shape) <= axis < len(shape) else None for shape in shapes]
    return 0 if None in lengths else sum(filter(None, lengths))


def _joined(node: ir.Node, opset: int) -> ir.Shape | None:
    """ONNX 1.17 adds the lengths in 32 bits."""
    lengths = list(node.outputs[0].shape or operand(node, 0).shape or ())
    lengths[attribute(node, "axis", 0)] = _joined_length(node)
    return ir.Shape(lengths)


_RULES = {
    "Concat": _joined,
    "ConvTranspose": _windows,  # and the pools
    **dict.fromkeys(("Resize", "Upsample"), _scaled),
    "Slice": _sliced,
    "Squeeze": _squeezed,
}

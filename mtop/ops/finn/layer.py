"""What the definitions of all layers share."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.graph.edit import Editor
from mtop.graph.values import dims, operand, rank, show_shape
from mtop.kernels.base import MtopError
from mtop.ops.definition import Attributes, Expand, Op
from mtop.ops.finn.declared import declare

DOMAINS = ("finn", *(f"finn.custom_op.fpgadataflow{suffix}" for suffix in ("", ".hls", ".rtl")))
LONGEST = 1 << 20  # far past any real length, and short enough to list its indices


def layer(
    name: str,
    expand: Expand,
    inputs: Sequence[int] = (1,),
    reads: Sequence[str] = (),
    writes: str | None = None,
    **attributes: Any,
) -> Op:
    """A layer with its HLS and RTL forms. `reads` and `writes` name the types of its first inputs and its output."""

    def declare_and_expand(editor: Editor, node: ir.Node, a: Attributes) -> ir.Value | Sequence[ir.Value]:
        for k, attribute in enumerate(reads):
            declare(operand(node, k), node, "input", attribute)
        built = expand(editor, node, a)
        if writes and isinstance(built, ir.Value):
            declare(built, node, "output", writes)
        return built

    return Op((name, f"{name}_hls", f"{name}_rtl"), declare_and_expand, inputs, attributes, DOMAINS)


def operands(node: ir.Node) -> list[ir.Value]:
    return [operand(node, k) for k in range(len(node.inputs))]


def choice(a: Attributes, name: str, known: Collection[str]) -> str:
    if a[name] not in known:
        raise MtopError(f"{name} must be one of {', '.join(known)}, not {a[name]!r}")
    return str(a[name])


def bounded(a: Attributes, name: str, least: int = 1, most: int = LONGEST) -> int:
    if a[name] is None or not least <= a[name] <= most:
        raise MtopError(f"{name} must be from {least} to {most}, not {a[name]}")
    return int(a[name])


def pair(a: Attributes, name: str) -> tuple[int, int]:
    """An attribute that holds a height and a width."""
    if len(a[name]) != 2 or not 1 <= min(a[name]) <= max(a[name]) <= LONGEST:
        raise MtopError(f"{name} must be 2 numbers from 1 to {LONGEST}, not {list(a[name])}")
    return a[name][0], a[name][1]


def last_axis(x: ir.Value) -> int:
    """As a positive number, since old opsets take no other."""
    size = rank(x)
    if not size:
        raise MtopError(f"an input of shape {show_shape(dims(x))} has no last axis")
    return size - 1


def lengths(x: ir.Value, size: int, *axes: int) -> list[int]:
    """The lengths of some axes of a tensor that must have `size` axes."""
    shape = dims(x)
    if shape is None or len(shape) != size or not all(0 < (shape[k] or 0) <= LONGEST for k in axes):
        raise MtopError(f"the input must have {size} axes of known lengths, not the shape {show_shape(shape)}")
    return [shape[k] or 0 for k in axes]


def add_reshape(editor: Editor, x: ir.Value, shape: Sequence[int]) -> ir.Value:
    """Give x a shape that a layer states for one sample. A free batch axis stays free."""
    found = dims(x)
    if found == tuple(shape):
        return x
    free_batch = bool(found and shape and found[0] is None and shape[0] == 1)
    known: Any = found[free_batch:] if found is not None else (None,)
    if min(shape, default=1) < 1 or (None not in known and math.prod(known) != math.prod(shape)):
        raise MtopError(f"a tensor of shape {show_shape(found)} cannot take the shape {show_shape(shape)}")
    return editor.reshape(x, [-1, *shape[1:]] if free_batch else shape)


def as_real(editor: Editor, x: ir.Value) -> ir.Value:
    """FINN carries every type in float32."""
    return x if x.dtype == ir.DataType.DOUBLE else editor.cast(x, np.float32)

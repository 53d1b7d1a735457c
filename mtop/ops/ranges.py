"""What each tensor provably holds, derived from thresholds and weights and never from labels."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.graph.values import (
    attribute,
    constant,
    dims,
    dtype_of,
    is_numeric,
    operand,
    optional_operand,
    standard_op,
)
from mtop.kernels.base import Array, DType
from mtop.ops.multithreshold import ThresholdNode
from mtop.ops.quantizers import QuantizerNode
from mtop.ops.windows import PATCHES

PRODUCTS = ("Conv", "MatMul", "Gemm")
RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
# Each output element is a copy of an element of the first input.
SELECTIONS = (
    *RESHAPES,
    *("Transpose", "Slice", "Split", "Gather", "Expand", "Tile", "DepthToSpace", "SpaceToDepth"),
    *("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin"),
)


class Range(NamedTuple):
    """Values lie from `low` to `high`, or are NaN if `nan` allows it.

    A `step` above 0 is a power of two that divides every value. For the result of arithmetic it also proves
    that nothing was rounded, in any order of summation.
    """

    low: float = -math.inf
    high: float = math.inf
    step: float = 0.0
    nan: bool = True

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    @property
    def finite(self) -> bool:
        return not self.nan and self.size < math.inf

    def join(self, other: "Range") -> "Range":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Range(low, high, min(self.step, other.step), self.nan or other.nan)


_ZERO_STEP = 2.0**64  # zero is a multiple of everything


def range_of(data: Array) -> Range:
    if data.size == 0 or data.dtype.kind not in "fiub":
        return Range()
    low, high = float(data.min()), float(data.max())
    if not math.isfinite(low - high):
        return Range(nan=math.isnan(low))
    return Range(low, high, common_step(data) if low or high else _ZERO_STEP, False)


def common_step(data: Array) -> float:
    """The largest power of two that divides every one of these finite values, or 0 if it is tiny beside them."""
    size = float(np.abs(data.astype(np.float64) if data.dtype.kind != "f" else data).max())
    if not 2.0**-90 < size < 2.0**90:
        return 0.0
    unit = 2.0 ** (math.frexp(size)[1] - 30)
    scaled = data.astype(np.promote_types(data.dtype, np.float32), copy=False) * (1 / unit)
    whole = scaled.astype(np.int32)
    bits = int(np.bitwise_or.reduce(whole, axis=None))
    return unit * (bits & -bits) if (whole == scaled).all() else 0.0


def _rounded(low: float, high: float, step: float, nan: bool, dtype: DType, size: float = 0.0) -> Range:
    """The range of a real result once `dtype` holds it. `size` bounds the partial results on the way."""
    size = max(size, -low, high)
    if dtype.kind != "f":
        whole = _whole_range(dtype)
        return Range(low, high, 1.0, False) if whole.low <= low and high <= whole.high and size < 2**53 else whole
    info = np.finfo(dtype)
    if math.isnan(low - high) or not size < float(info.max) / 2:
        return Range()
    if step >= float(info.tiny) and size <= step * 2.0 ** (info.nmant + 1) * (1 - 2.0**-52):
        return Range(low, high, step, nan)
    slack = size * max(1e-3, 16 * float(info.eps)) + float(info.tiny)  # far more than rounding can add
    return Range(low - slack, high + slack, 0.0, nan)


def _whole_range(dtype: DType) -> Range:
    if dtype.kind == "f":
        return Range()
    return (
        Range(0.0, 1.0, 1.0, False)
        if dtype.kind == "b"
        else Range(float(np.iinfo(dtype).min), float(np.iinfo(dtype).max), 1.0, False)
    )


class Ranges:
    """Looks up ranges, working them out on demand. `assumed` gives those of graph inputs."""

    def __init__(self, assumed: Mapping[ir.Value, Range] | None = None) -> None:
        self._known = dict(assumed or {})

    def __getitem__(self, value: ir.Value) -> Range:
        todo = [value]
        while todo:  # no recursion: graphs are deep
            top = todo[-1]
            node = None if top in self._known or top.const_value is not None else top.producer()
            missing = [v for v in (node.inputs if node else ()) if v is not None and v not in self._known]
            if missing:
                todo += missing
            elif todo.pop() not in self._known:
                self._known[top] = self._derive(top)
        return self._known[value]

    def is_exact(self, value: ir.Value) -> bool:
        return self[value].step > 0

    def _derive(self, value: ir.Value) -> Range:
        if not is_numeric(value):
            return Range()
        data, node, dtype = constant(value), value.producer(), dtype_of(value)
        if data is not None:
            return range_of(data)
        found = None
        if node is not None and (value.index() == 0 or standard_op(node) == "Split"):
            with np.errstate(all="ignore"):
                rule = _RULES.get(standard_op(node))
                found = rule(self, node, dtype) if rule else _custom(self, node, dtype)
        return found or _whole_range(dtype)

    def channel_bounds(self, node: ir.Node) -> tuple[Array, Array, int] | None:
        """For a product with constant weights: each output channel's least and greatest sum, and that axis."""
        weights, x = constant(node.inputs[1]), self[operand(node, 0)]
        bias = constant(optional_operand(node, 2)) if optional_operand(node, 2) else np.zeros(1)
        if weights is None or bias is None or x.size == math.inf or weights.size == 0:
            return None
        if node.op_type == "Conv":
            rows, axis = weights.reshape(len(weights), -1), 1
            if any(attribute(node, "pads", ())) or attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
                x = x.join(Range(0.0, 0.0))
        elif weights.ndim == 2 and (attribute(node, "alpha", 1), attribute(node, "beta", 1)) == (1, 1):
            rows, axis = weights if attribute(node, "transB") else weights.T, -1
        else:
            return None
        if bias.size != 1 and bias.shape not in ((len(rows),), (1, len(rows))):
            return None
        up = np.maximum(rows, 0).sum(axis=1, dtype=np.float64)
        down = rows.sum(axis=1, dtype=np.float64) - up
        return up * x.low + down * x.high + bias.ravel(), up * x.high + down * x.low + bias.ravel(), axis


def _custom(ranges: Ranges, node: ir.Node, dtype: DType) -> Range | None:
    if threshold := ThresholdNode.of(node):
        levels = threshold.levels()
        return None if levels is None else range_of(levels)
    if PATCHES.defines(node):
        attributes, x = PATCHES.read(node), ranges[operand(node, 0)]
        return x.join(range_of(np.array(attributes["pad_value"]))) if any(attributes["pads"]) else x
    quantizer = QuantizerNode.of(node)
    return _quantized(quantizer, ranges[operand(node, 0)], dtype) if quantizer else None


def _quantized(quantizer: QuantizerNode, x: Range, dtype: DType) -> Range | None:
    form, columns = quantizer.formula.form, quantizer.columns.astype(np.float64)
    if form == "float" or not np.isfinite(columns).all() or not columns[0].all():
        return None
    scale, zero, sign = columns[0], columns[1] if len(columns) > 1 else np.zeros(1), quantizer.is_sign()
    if form == "shift":
        ends = np.array([[x.low], [x.high]]) / scale + zero
        factor = 2.0 ** (columns[2] - columns[3])
        low, high = np.floor((ends.min(axis=0) - 1) / factor), np.ceil((ends.max(axis=0) + 1) / factor)
    else:
        low, high = (np.where(sign, end, limit) for end, limit in zip((-1, 1), quantizer.integer_limits(), strict=True))
    if form == "rescale":
        if zero.any():
            return None
        scale = columns[3]
    ends = np.array([low - zero, high - zero]) * scale
    step = min(1.0, range_of(zero).step) * range_of(scale).step
    return _rounded(float(ends.min()), float(ends.max()), step, x.nan and not sign.all(), dtype)


def _arithmetic(ranges: Ranges, node: ir.Node, dtype: DType) -> Range | None:
    a, b = ranges[operand(node, 0)], ranges[operand(node, 1)]
    if node.op_type == "Div":
        if b.low <= 0 <= b.high or b.size == math.inf or dtype.kind != "f":
            return None
        b = Range(1 / b.high, 1 / b.low, 1 / b.step if b.step == b.size else 0.0, b.nan)
    elif node.op_type == "Sub":
        b = Range(-b.high, -b.low, b.step, b.nan)
    if math.inf in (a.size, b.size):
        safe = (a.size < math.inf or b.size < math.inf) and (
            node.op_type in ("Add", "Sub") or any(0 < r.low * r.high < math.inf for r in (a, b))
        )
        return Range(nan=a.nan or b.nan or not safe)
    if node.op_type in ("Add", "Sub"):
        return _rounded(a.low + b.low, a.high + b.high, min(a.step, b.step), a.nan or b.nan, dtype)
    corners = [p * q for p in a[:2] for q in b[:2]]
    return _rounded(min(corners), max(corners), a.step * b.step, a.nan or b.nan, dtype)


def _product(ranges: Ranges, node: ir.Node, dtype: DType) -> Range | None:
    parts = [ranges[value] for value in node.inputs if value is not None]
    x, weights, bias = (*parts, Range(0.0, 0.0, _ZERO_STEP, False))[:3]
    step, nan = min(x.step * weights.step, bias.step), any(part.nan for part in parts)
    if bounds := ranges.channel_bounds(node):
        low, high = float(bounds[0].min()), float(bounds[1].max())
        # A partial sum leaves terms out, as if their inputs were zero.
        rows = np.abs(constant(node.inputs[1]))  # type: ignore[arg-type]
        across = tuple(range(1, rows.ndim)) if node.op_type == "Conv" else attribute(node, "transB", 0)
        size = x.size * float(rows.sum(axis=across, dtype=np.float64).max()) + bias.size
        return _rounded(low, high, step, nan, dtype, size)
    length = (dims(operand(node, 0)) or (None,))[-1]
    if node.op_type != "MatMul" or length is None:
        return None
    size = length * x.size * weights.size
    return _rounded(-size, size, step, nan, dtype)


def _batch_norm(ranges: Ranges, node: ir.Node, dtype: DType) -> Range | None:
    x, operands = ranges[operand(node, 0)], [constant(value) for value in node.inputs[1:]]
    if any(data is None for data in operands) or attribute(node, "training_mode"):
        return None
    scale, bias, mean, variance = (np.asarray(data, np.float64) for data in operands)
    gain = np.abs(scale) / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    size = float((gain * (x.size + np.abs(mean)) + np.abs(bias)).max())
    return _rounded(-size, size, 0.0, x.nan, dtype)


def clip_limits(node: ir.Node) -> tuple[Any, Any] | None:
    """The bounds of a Relu or Clip, unless they arrive at run time."""
    if node.op_type == "Relu":
        return 0.0, math.inf
    dtype = dtype_of(node.outputs[0])
    most = float(np.finfo(dtype).max) if dtype.kind == "f" else math.inf  # Clip's defaults are finite
    limits = [attribute(node, "min", -most), attribute(node, "max", most)]
    for k in (0, 1):
        if bound := optional_operand(node, k + 1):
            data = constant(bound)
            if data is None or data.size != 1 or np.isnan(data).any():
                return None
            limits[k] = data.item()
    return limits[0], limits[1]


def _clip(ranges: Ranges, node: ir.Node, dtype: DType) -> Range | None:
    x, limits = ranges[operand(node, 0)], clip_limits(node)
    if limits is None:
        return None
    low, high = (min(max(end, limits[0]), limits[1]) for end in x[:2])
    return Range(low, high, x.step and min(x.step, range_of(np.array([low, high])).step), x.nan)


def _pad(ranges: Ranges, node: ir.Node, dtype: DType) -> Range:
    fill = optional_operand(node, 2)
    return ranges[operand(node, 0)].join(ranges[fill] if fill else range_of(np.array(attribute(node, "value", 0.0))))


def _concat(ranges: Ranges, node: ir.Node, dtype: DType) -> Range:
    first, *others = (ranges[value] for value in node.inputs if value is not None)
    for other in others:
        first = first.join(other)
    return first


def _resize(ranges: Ranges, node: ir.Node, dtype: DType) -> Range | None:
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return ranges[operand(node, 0)] if attribute(node, "mode", "nearest") == "nearest" and not crops else None


def _cast(ranges: Ranges, node: ir.Node, dtype: DType) -> Range | None:
    x = ranges[operand(node, 0)]
    return _rounded(*x, dtype) if dtype.kind == "f" else None


def _neg(ranges: Ranges, node: ir.Node, dtype: DType) -> Range | None:
    x = ranges[operand(node, 0)]
    return Range(-x.high, -x.low, x.step, x.nan) if dtype.kind == "f" else None


def _average(ranges: Ranges, node: ir.Node, dtype: DType) -> Range | None:
    x = ranges[operand(node, 0)]
    return _rounded(-x.size, x.size, 0.0, x.nan, dtype) if x.size < 1e20 else None


def _squashed(ranges: Ranges, node: ir.Node, dtype: DType) -> Range:
    return _rounded(-1.0, 1.0, 0.0, not ranges[operand(node, 0)].finite, dtype)


_RULES: dict[str, Callable[[Ranges, ir.Node, DType], Range | None]] = {
    **dict.fromkeys(SELECTIONS, lambda ranges, node, _: ranges[operand(node, 0)]),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _arithmetic),
    **dict.fromkeys(PRODUCTS, _product),
    **dict.fromkeys(("Relu", "Clip"), _clip),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), _average),
    **dict.fromkeys(("Softmax", "Sigmoid", "Tanh"), _squashed),
    "BatchNormalization": _batch_norm,
    "Pad": _pad,
    "Concat": _concat,
    "Cast": _cast,
    "Neg": _neg,
}

"""MultiThreshold."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.graph.edit import Editor
from mtop.graph.load import DEFAULT_AXIS
from mtop.graph.values import Dims, constant, dims, dtype_of, operand, show_shape
from mtop.kernels.base import Array, DType, MtopError
from mtop.kernels.threshold.convert import compare_dtype
from mtop.kernels.threshold.thresholds import SearchLaunch, Thresholds, result_dtype
from mtop.ops.axis import Axis, AxisRule
from mtop.ops.definition import Attributes, Maybe, Native, Op, Plan, Tensor, check_numbers

_SHARED = {"axis": Maybe(int), "data_layout": Maybe(str), "out_scale": 1.0, "out_bias": 0.0}


def _rule(attributes: Attributes) -> AxisRule:
    return AxisRule(*(attributes.get(name) for name in AxisRule._fields))


def check_table(shape: Dims | None) -> None:
    if shape is not None and (len(shape) != 2 or shape[0] == 0):
        raise MtopError(f"thresholds must have shape (C, T) or (1, T), not {show_shape(shape)}")


def add_threshold(
    editor: Editor, x: ir.Value, table: ir.Value, result: DType | None = None, **attributes: Any
) -> ir.Value:
    """Build the native op, after every check that the known shapes allow."""
    check_numbers(x, "input")
    check_numbers(table, "thresholds")
    shape, table_shape = dims(x), dims(table)
    check_table(table_shape)
    if shape is not None and table_shape is not None:
        _rule(attributes).resolve(shape, table_shape, constant(table))
    if dtype_of(x).kind == "b":
        x = editor.cast(x, np.uint8)
    table = editor.cast(table, compare_dtype(dtype_of(table)))
    return NATIVE.add(editor, [x, table], result or result_dtype(dtype_of(x)), x.shape, **attributes)


def _expand(editor: Editor, node: ir.Node, attributes: Attributes) -> ir.Value:
    stated = {name: attributes[name] for name in _SHARED}
    default_axis = node.meta.get(DEFAULT_AXIS)
    return add_threshold(editor, operand(node, 0), operand(node, 1), default_axis=default_axis, **stated)


def _planner(attributes: Attributes, result: DType) -> Callable[[Sequence[Tensor]], Plan | None]:
    rule = _rule(attributes)
    prepared: list[Thresholds] = []  # one for all of this node's plans

    def plan(inputs: Sequence[Tensor]) -> Plan | None:
        x, table = inputs
        check_table(table.shape)
        if x.dtype.kind == "b" or table.dtype != compare_dtype(table.dtype):
            raise MtopError(f"cannot compare {x.dtype} with {table.dtype}; pass the model through mtop.prepare")
        axis = rule.resolve(x.shape, table.shape, table.data)
        if axis is None or None in table.shape:
            return None
        table_shape: Any = table.shape
        outer, inner = (_product(part) for part in (x.shape[: axis.number], x.shape[axis.number + 1 :]))
        scale, bias = attributes["out_scale"], attributes["out_bias"]
        if table.data is not None and not prepared:
            prepared.append(Thresholds(table.data))
        even = bool(prepared and prepared[0].lines(x.dtype))
        launch = SearchLaunch((table_shape, table.dtype), x.dtype, result, outer, inner, scale, bias, even=even)
        accepts: list[int | None] = [None] * len(x.shape)
        if table_shape[0] > 1:
            doubts = [a.number % len(x.shape) for a in rule.candidates(len(x.shape))]
            after = range(axis.number + 1, len(x.shape)) if launch.fixes_inner else ()
            for fixed in (*doubts, *after):
                accepts[fixed] = x.shape[fixed]
            accepts[axis.number] = table_shape[0]
        laid_out = prepared[0].laid_out(launch) if prepared else None
        return Plan(launch, tuple(accepts), (None,) * len(x.shape), axis.number, laid_out)

    return plan


def _product(lengths: Any) -> int | None:
    return None if None in lengths else max(1, math.prod(lengths))


MULTITHRESHOLD = Op(("MultiThreshold",), _expand, (2,), {**_SHARED, "out_dtype": ""})
NATIVE = Native(
    "MultiThreshold",
    _planner,
    inputs=2,
    attributes={**_SHARED, "default_axis": Maybe(int)},
    results=("float32", "float64", "float16", "uint8"),
)


@dataclass(frozen=True)
class ThresholdNode:
    """A MultiThreshold node, as in a file or native."""

    node: ir.Node
    rule: AxisRule
    table: Array | None
    table_shape: Dims
    scale: float
    bias: float

    @classmethod
    def of(cls, node: ir.Node | None) -> "ThresholdNode | None":
        if node is None or not (MULTITHRESHOLD.defines(node) or NATIVE.defines(node)):
            return None
        attributes, table = NATIVE.read(node), operand(node, 1)
        if not NATIVE.defines(node):
            attributes["default_axis"] = node.meta.get(DEFAULT_AXIS)
        shape = dims(table) or (None, None)
        return cls(node, _rule(attributes), constant(table), shape, attributes["out_scale"], attributes["out_bias"])

    def axis(self) -> Axis | None:
        shape = dims(operand(self.node, 0))
        return None if shape is None else self.rule.resolve(shape, self.table_shape, self.table)

    def levels(self, *others: float) -> Array | None:
        """The output for each count from 0 to T, or what it would be with another scale and bias."""
        if self.table_shape[1] is None:
            return None
        real = dtype_of(self.node.outputs[0]).type
        with np.errstate(all="ignore"):
            scale, bias = map(real, others or (self.scale, self.bias))
            return np.asarray(np.arange(self.table_shape[1] + 1).astype(real) * scale + bias)

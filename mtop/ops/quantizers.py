"""Quant, BipolarQuant, Trunc and FloatQuant: one native op, whose second input stacks their operands."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.graph.edit import Editor
from mtop.graph.values import Dims, constant, dims, dtype_of, operand, show_shape
from mtop.kernels.base import Array, DType, MtopError
from mtop.kernels.threshold.quantize import OPERANDS, OVERFLOWS, ROUNDING_MODES, Formula, quantize_launch
from mtop.ops.definition import Attributes, Native, Op, Plan, Tensor, check_numbers

_OTHER_NAMES = {"ROUND": "HALF_EVEN", "ROUND_TO_ZERO": "DOWN"}
_SHORT_RUN = 64  # elements per channel, below which the operands are spelled out for each element


def _formula(node: ir.Node, attributes: Attributes) -> Formula:
    if node.op_type == "BipolarQuant":
        return Formula("bipolar")
    mode = attributes["rounding_mode"].upper()
    mode = _OTHER_NAMES.get(mode, mode)
    if mode not in ROUNDING_MODES:
        known = ", ".join((*_OTHER_NAMES, *ROUNDING_MODES))
        raise MtopError(f"rounding_mode {attributes['rounding_mode']!r} is not one of {known}")
    if node.op_type == "FloatQuant":
        has_inf = attributes["has_inf"] or attributes["has_infinity"]
        if not (attributes["saturation"] or has_inf or attributes["has_nan"]):
            raise MtopError("without saturation, the format needs has_inf or has_nan")
        return Formula("float", mode, overflow="saturate" if attributes["saturation"] else "inf" if has_inf else "nan")
    form = {4: "int", 5: "shift", 6: "rescale"}[len(node.inputs)]
    return Formula(form, mode, bool(attributes["signed"]), bool(attributes["narrow"]))


def _working_dtype(x: ir.Value) -> DType:
    return np.dtype(np.float64 if dtype_of(x) == np.float64 else np.float32)


def _stack(operands: Sequence[Array], shape: Dims | None, dtype: DType) -> Array | None:
    """Constant operands as one (P, ...) table over the axes where they vary; None if they may widen x."""
    try:
        common = np.broadcast_shapes(*(array.shape for array in operands))
        known = np.broadcast_shapes(common, tuple(1 if n is None else n for n in shape or ()))
    except ValueError as error:
        shapes = ", ".join(str(array.shape) for array in operands)
        raise MtopError(f"operands of shapes {shapes} do not fit an input of shape {show_shape(shape)}") from error
    if len(common) > len(shape or ()) or 0 in common:
        return None
    varying = [k - len(common) for k, n in enumerate(common) if n > 1]
    lengths = list(common[varying[0] :] if varying else ())
    for k in range(varying[0], varying[-1] + 1) if varying and shape else ():
        if shape[k] != known[k] and (shape[k] == 1 or common[k] == 1):  # type: ignore[index]
            return None
        lengths[k] = known[k]
    full = (1,) * (len(common) - len(lengths)) + tuple(lengths)
    with np.errstate(over="ignore"):
        return np.stack([np.broadcast_to(array.astype(dtype), full).reshape(lengths) for array in operands])


def add_quantizer(editor: Editor, formula: Formula, x: ir.Value, operands: Sequence[ir.Value]) -> ir.Value:
    for value, what in zip((x, *operands), ("input", *OPERANDS[formula.form]), strict=True):
        check_numbers(value, what)
        bits, least = constant(value) if what.endswith("bit width") else None, int("mantissa" not in what)
        if bits is not None and not ((bits >= least) & (bits == np.rint(bits))).all():
            raise MtopError(f"the {what} must be a whole number of at least {least}, not {bits.min()}")
    real, result = _working_dtype(x), dtype_of(x)
    known = [data for data in map(constant, operands) if data is not None]
    table = _stack(known, dims(x), real) if len(known) == len(operands) else None
    x = editor.cast(x, real)
    if table is not None:
        y = NATIVE.add(editor, [x, table], real, x.shape, **formula._asdict())
    else:
        y = _add_with_broadcast(editor, formula, x, [editor.cast(value, real) for value in operands])
    return editor.cast(y, result) if result == np.float16 else y


def add_shift_right(editor: Editor, x: ir.Value, places: int) -> ir.Value:
    operands = [editor.constant(number, np.float32) for number in (1, 0, places + 1, 1)]
    return add_quantizer(editor, Formula("shift", "FLOOR"), x, operands)


def add_whole(editor: Editor, x: ir.Value, rounding: str, bits: int = 32, **limits: Any) -> ir.Value:
    """Round to an integer of so many bits. `limits` are the formula's `signed` and `narrow`."""
    operands = [editor.constant(number, np.float32) for number in (1, 0, bits)]
    return add_quantizer(editor, Formula("int", rounding, **limits), x, operands)


def _add_with_broadcast(editor: Editor, formula: Formula, x: ir.Value, operands: list[ir.Value]) -> ir.Value:
    """Operands that arrive at run time, or widen x: spell them all out, element by element."""
    total = editor.op("Sum", x, *operands)  # only for its shape
    shape = editor.shape(total)
    flat, *rows = (editor.reshape(editor.expand(value, shape), [1, -1]) for value in (x, *operands))
    y = NATIVE.add(editor, [flat, editor.concat(rows, 0)], dtype_of(x), [1, None], **formula._asdict())
    y = editor.reshape(y, shape)
    y.shape = total.shape
    return y


def _expand(editor: Editor, node: ir.Node, attributes: Attributes) -> ir.Value:
    x, *operands = (operand(node, k) for k in range(len(node.inputs)))
    return add_quantizer(editor, _formula(node, attributes), x, operands)


def _native_formula(attributes: Attributes) -> Formula:
    form, rounding, signed, narrow, overflow = (attributes[name] for name in Formula._fields)
    if form not in OPERANDS or rounding not in ROUNDING_MODES or overflow not in OVERFLOWS:
        raise MtopError(f"no quantizer is {form}, {rounding}, {overflow}")
    return Formula(form, rounding, bool(signed), bool(narrow), overflow)


def _planner(attributes: Attributes, result: DType) -> Callable[[Sequence[Tensor]], Plan | None]:
    formula = _native_formula(attributes)
    codes = (attributes["least"], attributes["step"]) if result == np.uint8 else None

    def plan(inputs: Sequence[Tensor]) -> Plan | None:
        x, table = inputs
        if None in table.shape:
            return None
        lengths: Any = table.shape[1:]
        offset = len(x.shape) - len(lengths)
        last = max((k for k, n in enumerate(lengths) if n != 1), default=-1)
        span = dict(enumerate(lengths[: last + 1], offset))
        types_fit = x.dtype == table.dtype and x.dtype.char in "fd" and (codes or result == x.dtype)
        shapes_fit = offset >= 0 and all(x.shape[k] in (n, None) for k, n in span.items())
        if not (types_fit and shapes_fit and table.shape[:1] == (len(OPERANDS[formula.form]),)):
            raise MtopError(
                f"{table.dtype} operands of shape {show_shape(lengths)} do not fit "
                f"a {x.dtype} input of shape {show_shape(x.shape)}"
            )
        after: Any = x.shape[offset + last + 1 :]
        width, data, per_element = math.prod(lengths), table.data, not after
        if data is not None and width > 1 and None not in after and 0 < math.prod(after) < _SHORT_RUN:
            data = np.repeat(data.reshape(len(data), width), math.prod(after), axis=1)
            width, per_element = data.shape[1], True
            span.update(enumerate(after, offset + last + 1))
        launch = quantize_launch(formula, x.dtype, width, per_element, codes)
        accepts = tuple(span.get(k) for k in range(len(x.shape)))
        return Plan(launch, accepts, (None,) * len(x.shape), offset + last, data)

    return plan


QUANT = Op(("Quant", "IntQuant"), _expand, (4,), {"signed": 1, "narrow": 0, "rounding_mode": "ROUND"})
BIPOLAR_QUANT = Op(("BipolarQuant",), _expand, (2,))
TRUNC = Op(("Trunc",), _expand, (5, 6), {"signed": 1, "narrow": 0, "rounding_mode": "FLOOR"})
FLOAT_QUANT = Op(
    ("FloatQuant",),
    _expand,
    (6,),
    {"rounding_mode": "ROUND", "has_inf": 0, "has_infinity": 0, "has_nan": 0, "saturation": 1},
)
NATIVE = Native(
    "Quantize",
    _planner,
    inputs=2,
    attributes={
        "form": str,
        "rounding": str,
        "signed": int,
        "narrow": int,
        "overflow": str,
        "least": 0.0,
        "step": 1.0,
    },
    results=("float32", "float64", "uint8"),
)


@dataclass(frozen=True)
class QuantizerNode:
    """A quantizer with constant operands, as in a file or native. `table` is (P, ...), aligned to x's end."""

    node: ir.Node
    formula: Formula
    table: Array

    @classmethod
    def of(cls, node: ir.Node | None) -> "QuantizerNode | None":
        if node is None:
            return None
        if NATIVE.defines(node):
            table = constant(node.inputs[1])
            return None if table is None else cls(node, _native_formula(NATIVE.read(node)), table)
        op = next((op for op in (QUANT, BIPOLAR_QUANT, TRUNC, FLOAT_QUANT) if op.defines(node)), None)
        known = [data for data in map(constant, node.inputs[1:] if op else ()) if data is not None]
        if op is None or len(known) < len(node.inputs) - 1:
            return None
        x = operand(node, 0)
        table = _stack(known, dims(x), _working_dtype(x))
        return None if table is None else cls(node, _formula(node, op.read(node)), table)

    @property
    def columns(self) -> Array:
        """The operands as (P, C)."""
        return self.table.reshape(len(self.table), -1)

    def integer_limits(self) -> tuple[Array, Array]:
        """Except for FloatQuant: the least and greatest whole number that each column is clamped to."""
        with np.errstate(over="ignore"):
            count = 2.0 ** self.columns[-1].astype(np.float64)
        low, high = (-count / 2 + self.formula.narrow, count / 2 - 1)
        if not self.formula.signed:
            low, high = np.zeros_like(count), count - 1 - self.formula.narrow
        return np.where(self.is_sign(), -1, low), np.where(self.is_sign(), 1, high)

    def is_sign(self) -> Array:
        """For each column: whether its only whole numbers are -1 and +1."""
        if self.formula.form == "int" and self.formula.signed:
            return np.asarray(self.columns[2] == 1)
        return np.full(self.columns.shape[1], self.formula.form == "bipolar")

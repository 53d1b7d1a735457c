"""Ops whose result at each place depends only on their operands at that place."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.graph.single_node import SingleNode
from mtop.graph.values import (
    attribute,
    constant,
    dims,
    dtype_of,
    is_numeric,
    operand,
    optional_operand,
    rank,
    standard_op,
)
from mtop.kernels.base import Array, DType
from mtop.kernels.process import cached
from mtop.ops.kinds.broadcast import along

Interval = tuple[Array, Array]
_OPSET_FOR_ROUNDING = 17
_VARIADIC = ("Sum", "Max", "Min")


@dataclass(frozen=True, eq=False)
class Function:
    """A function of arrays that broadcast. It is monotonic in each operand between its `turns`."""

    name: str
    apply: Callable[..., Any]
    # (gain, offset) if it is a straight line in the operand that is given as None.
    line: Callable[..., tuple[Any, Any] | None] | None = None
    turns: Callable[..., Sequence[Any]] = lambda *_: ()
    bounds: Callable[..., Interval] | None = None  # in place of turns; it takes intervals
    # For a step function: (scale, bias) such that each result is `scale * n + bias`, or None if they are uneven.
    lattice: Callable[..., tuple[Any, Any] | None] | None = None
    position: Callable[..., Any] | None = None  # what a quantizer rounds
    quantizes: bool = False
    picks: bool = False  # whether the result is one of the operands, so that nothing rounds
    plateaus: tuple[float, ...] = ()  # results that it gives, unrounded, for a whole range of an operand
    rises: bool = False  # whether it does so strictly, if its constants are positive
    homogeneous: bool = False  # whether a positive factor passes through it
    as_numpy: bool = True  # whether onnxruntime gives numpy's bits
    steady: bool = True  # whether onnxruntime's bits are the same at every place in memory
    sure_of_nan: bool = True  # whether every release of onnxruntime makes and passes on NaN as numpy does
    ignores_zero_sign: bool = False  # whether -0 and +0 give the same result
    poles: tuple[int, ...] = ()  # the operands in which the sign of a zero may become that of an infinity


@dataclass(frozen=True, eq=False)
class Elementwise:
    """`function(*operands)`. An operand is a tensor, or an array if it is known. All broadcast to the result."""

    node: ir.Node
    function: Function
    operands: Sequence[ir.Value | Array]
    broadcasts: bool = True  # whether the node's own inputs are its operands, so that it suits any layout
    trailing: int = 0  # how many axes of length 1 the tensors need behind them

    @property
    def data(self) -> list[ir.Value]:
        return list(dict.fromkeys(item for item in self.operands if isinstance(item, ir.Value)))

    @cached
    def dtype(self) -> DType:
        """The float type that it computes in. Integers are taken as float64, and float16 as float32."""
        types = [dtype_of(value) for value in (*self.data, self.node.outputs[0])]
        widest = max((t.itemsize for t in types if t.kind == "f"), default=8)
        return np.dtype(np.float64 if widest == 8 else np.float32)

    @cached
    def line(self) -> tuple[Array, Array] | None:
        """(gain, offset) if this is a straight line in its one tensor."""
        known = [None if isinstance(item, ir.Value) else item.astype(np.float64) for item in self.operands]
        if self.function.line is None or sum(item is None for item in known) != 1:
            return None
        with np.errstate(all="ignore"):
            found = self.function.line(*known)
        if found is None or not all(np.isfinite(part).all() for part in found):
            return None
        return np.asarray(found[0], np.float64), np.asarray(found[1], np.float64)

    @property
    def keeps_order(self) -> bool:
        """Whether it is one strictly rising curve for all elements, short of saturating in floats."""
        constants = [item for item in self.operands if isinstance(item, np.ndarray)]
        return self.function.rises and len(self.data) == 1 and all(c.size == 1 and c > 0 for c in constants)

    def as_run(self, operands: Sequence[Array]) -> Array:
        """The bits that onnxruntime gives, for (rows, n) data and constants of shape (rows, 1)."""
        arrays = [np.asarray(array, self.dtype) for array in operands]
        has_kernel = self.dtype == np.float32 or self.function is BATCH_NORM
        if self.function.as_numpy or not has_kernel or not arrays[0].size:
            return np.asarray(self.function.apply(*arrays))
        if self.function is not BATCH_NORM:
            return self._alone.run([np.ascontiguousarray(array) for array in arrays[: len(self.node.inputs)]])[0]
        x, *columns = arrays[:5]
        vectors = [column.ravel() if column.size == len(x) else column.repeat(len(x)) for column in columns]
        return np.asarray(self._alone.run([np.ascontiguousarray(x)[None], *vectors])[0][0])

    @cached
    def _alone(self) -> SingleNode:
        opset = max(_OPSET_FOR_ROUNDING, _FIRST_OPSETS.get(self.node.op_type, 0))
        return SingleNode(self.node.op_type, [a for a in self.node.attributes.values() if a.name != "spatial"], opset)


def bounds(function: Function, operands: Sequence[Interval | Array]) -> Interval:
    """The least and greatest result, or NaN. An interval that is passed twice stands for one number."""
    if function.bounds:
        return function.bounds(*operands)
    spans = list({id(item): item for item in operands if isinstance(item, tuple)}.values())
    turns = function.turns(*(item[0] if isinstance(item, tuple) else item for item in operands))
    choices = [[low, high, *(np.fmin(np.fmax(turn, low), high) for turn in turns)] for low, high in spans]
    results = []
    for corner in itertools.product(*choices):
        chosen = {id(span): point for span, point in zip(spans, corner, strict=True)}
        results.append(np.asarray(function.apply(*(chosen.get(id(item), item) for item in operands)), np.float64))
    return functools.reduce(np.minimum, results), functools.reduce(np.maximum, results)


def broadcasts_without_kind(node: ir.Node) -> bool:
    """Whether a node that the table cannot describe still lines its inputs up by broadcasting."""
    return standard_op(node) in ("Mod", "Mean", *_VARIADIC)


def goes_in_pairs(node: ir.Node) -> bool:
    """Whether a node of many inputs gives the bits of a chain that takes them two at a time, which has a kind."""
    has_many = standard_op(node) in _VARIADIC and len(node.inputs) > 2
    return has_many and all(x is not None and is_numeric(x) and dtype_of(x) != np.float16 for x in node.inputs)


def operands_of(node: ir.Node, *more: Any) -> list[Any] | None:
    """A node's inputs, as arrays where they are known, and then some numbers from its attributes."""
    if not all(value is not None and is_numeric(value) for value in node.inputs):
        return None
    known = [value if (data := constant(value)) is None else data for value in node.inputs]
    return [*known, *(np.asarray(number, np.float32) for number in more)]


def plain(function: Function, **defaults: float) -> Callable[[ir.Node], Elementwise | None]:
    """A reader for an op whose inputs, and then these attributes, are the function's operands."""

    def read(node: ir.Node) -> Elementwise | None:
        operands = operands_of(node, *(attribute(node, name, default) for name, default in defaults.items()))
        return None if operands is None else Elementwise(node, function, operands)

    return read


def _at_zero(*_: Any) -> Sequence[float]:
    return -0.0, 0.0  # a quotient has a different limit on each side


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.result_type(x))


def _vanishing(x: Array, factor: Array) -> Array:
    """`x * factor`, for a factor that goes to 0 faster than x grows."""
    return np.where(factor == 0, factor, x * factor)


def _leaky(x: Array, slope: Array) -> Array:
    return np.where(x >= 0, x, x * slope)


def _selu(x: Array, alpha: Array, gamma: Any = 1) -> Any:
    return gamma * np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _gelu_by_tanh(x: Array) -> Array:
    return _vanishing(x, (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)


def _smooth(name: str, apply: Callable[..., Any], *turns: float, steady: bool = False, **traits: Any) -> Function:
    return Function(name, apply, turns=lambda *_: turns, as_numpy=False, steady=steady, **traits)


def _extreme(name: str, apply: np.ufunc) -> Function:
    return Function(name, apply, picks=True, homogeneous=True, sure_of_nan=False)


def _batch_norm_line(_: Any, gain: Any, bias: Any, mean: Any, variance: Any, epsilon: Any) -> tuple[Any, Any]:
    slope = gain / np.sqrt(variance + epsilon)
    return slope, bias - mean * slope


def _batch_norm(x: Array, *statistics: Array) -> Any:
    gain, offset = _batch_norm_line(None, *statistics)
    return x * gain + offset


ADD = Function("add", np.add, lambda a, b: (1, b if a is None else a))
SUBTRACT = Function("subtract", np.subtract, lambda a, b: (1, -b) if a is None else (-1, a))
MULTIPLY = Function("multiply", np.multiply, lambda a, b: (b if a is None else a, 0), lambda *_: (0.0,), plateaus=(0,))
DIVIDE = Function("divide", np.divide, lambda a, b: (1 / b, 0) if a is None else None, _at_zero, poles=(1,))
NEGATE = Function("negate", np.negative, lambda _: (-1, 0))
CONVERT = Function("convert", lambda x: x, lambda _: (1, 0))
BATCH_NORM = Function("batch norm", _batch_norm, _batch_norm_line, as_numpy=False)
CLAMP = Function("clamp", lambda x, low, high: np.minimum(np.maximum(x, low), high), picks=True, homogeneous=True)
CHOOSE = Function("choose", lambda condition, a, b: np.where(condition != 0, a, b))
_LEAKY = Function(
    "leaky",
    _leaky,
    turns=lambda _, slope: (np.where(slope < 0, 0, np.nan),),
    homogeneous=True,
    rises=True,
    plateaus=(0,),
)
_GELUS = {
    "none": _smooth("gelu", lambda x: _vanishing(x, (1 + _erf(x / math.sqrt(2))) / 2), -0.7517915246935645),
    "tanh": _smooth("gelu by tanh", _gelu_by_tanh, -0.7524614220710163),
}
_FIRST_OPSETS = {"Gelu": 20, "Mish": 18}


def _read_clip(node: ir.Node) -> Elementwise | None:
    dtype = dtype_of(node.outputs[0])
    most = float(np.finfo(dtype).max) if dtype.kind == "f" else math.inf  # the defaults are finite
    limits: list[Any] = [np.asarray(attribute(node, "min", -most)), np.asarray(attribute(node, "max", most))]
    for k in (0, 1):
        if (bound := optional_operand(node, k + 1)) is not None:
            limits[k] = bound if (data := constant(bound)) is None else data.reshape(()) if data.size == 1 else data
    if any(isinstance(limit, np.ndarray) and (limit.ndim or np.isnan(limit)) for limit in limits):
        return None
    return Elementwise(node, CLAMP, [operand(node, 0), *limits])


def _read_batch_norm(node: ir.Node) -> Elementwise | None:
    shape, vectors = dims(operand(node, 0)), [constant(value) for value in node.inputs[1:]]
    if shape is None or len(shape) < 2 or attribute(node, "training_mode") or len(node.outputs) > 1:
        return None
    if not all(data is not None and data.ndim == 1 and shape[1] in (None, len(data)) for data in vectors):
        return None
    statistics = [along(np.asarray(data), 1, len(shape)) for data in vectors]
    epsilon = np.asarray(attribute(node, "epsilon", 1e-5), np.float32)
    return Elementwise(node, BATCH_NORM, [operand(node, 0), *statistics, epsilon], broadcasts=False)


def _read_division(node: ir.Node) -> Elementwise | None:
    return plain(DIVIDE if dtype_of(node.outputs[0]).kind == "f" else WHOLE_DIVISION)(node)


def _power_bounds(base: Interval | Array, exponent: Interval) -> Interval:
    """A negative base has a power only at whole exponents. `x ** x` turns, so its two operands count as unrelated."""
    low, high = bounds(_POWER, [base, (exponent[0], exponent[1])])
    undefined = (base[0] if isinstance(base, tuple) else base) < 0
    return np.where(undefined, np.nan, low), np.where(undefined, np.nan, high)


def _read_power(node: ir.Node) -> Elementwise | None:
    return plain(_POWER if operand(node, 1).const_value is not None else _EXPONENTIAL)(node)


def _pair(function: Function) -> Callable[[ir.Node], Elementwise | None]:
    """For an op that takes any number of inputs. Before opset 8 those do not broadcast."""

    def read(node: ir.Node) -> Elementwise | None:
        operands = operands_of(node)
        if operands is None or len(operands) != 2:
            return None
        opset = node.graph.opset_imports.get("", 0) if node.graph is not None else 0
        return Elementwise(node, function, operands, broadcasts=opset >= 8 and rank(node.outputs[0]) is not None)

    return read


def _relu(node: ir.Node) -> Elementwise:
    return Elementwise(node, CLAMP, [operand(node, 0), np.asarray(0.0), np.asarray(math.inf)])


WHOLE_DIVISION = Function("whole division", lambda a, b: np.trunc(a / b), turns=_at_zero, lattice=lambda *_: (1, 0))
_POWER = _smooth("power", np.power, -0.0, 0.0, poles=(0,))
_EXPONENTIAL = _smooth("power", np.power, poles=(0,), bounds=_power_bounds)
_CUT = Function(
    "cut", lambda x, at: np.where(x > at, x, 0), turns=lambda _, at: (at, np.nextafter(at, np.inf)), plateaus=(0,)
)

READERS: dict[str, Callable[[ir.Node], Elementwise | None]] = {
    "Add": plain(ADD),
    "Sum": _pair(ADD),
    "Sub": plain(SUBTRACT),
    "Mul": plain(MULTIPLY),
    "Div": _read_division,
    "Neg": plain(NEGATE),
    "BatchNormalization": _read_batch_norm,
    "Relu": _relu,
    "Clip": _read_clip,
    "Max": _pair(_extreme("greater of two", np.maximum)),
    "Min": _pair(_extreme("lesser of two", np.minimum)),
    "Where": plain(CHOOSE),
    "Abs": plain(Function("abs", np.abs, turns=_at_zero, homogeneous=True, ignores_zero_sign=True)),
    "LeakyRelu": plain(_LEAKY, alpha=0.01),
    "PRelu": plain(dataclasses.replace(_LEAKY, sure_of_nan=False)),
    "ThresholdedRelu": plain(_CUT, alpha=1),
    "Reciprocal": plain(_smooth("reciprocal", np.reciprocal, -0.0, 0.0, poles=(0,))),
    "Sqrt": plain(_smooth("sqrt", np.sqrt, rises=True)),
    "Pow": _read_power,
    "Exp": plain(_smooth("exp", np.exp, rises=True, ignores_zero_sign=True)),
    "Log": plain(_smooth("log", np.log, rises=True)),
    "Erf": plain(_smooth("erf", _erf, rises=True)),
    "Atan": plain(_smooth("atan", np.arctan, rises=True)),
    "Tanh": plain(_smooth("tanh", np.tanh, rises=True, steady=True)),
    "Sigmoid": plain(_smooth("sigmoid", _sigmoid, rises=True, steady=True, ignores_zero_sign=True)),
    "Softplus": plain(_smooth("softplus", lambda x: np.logaddexp(x, 0), rises=True)),
    "Softsign": plain(_smooth("softsign", lambda x: np.sign(x) * (1 - 1 / (1 + np.abs(x))), rises=True)),
    "HardSigmoid": plain(
        _smooth("hard sigmoid", lambda x, a, b: np.clip(a * x + b, 0, 1), plateaus=(0, 1)), alpha=0.2, beta=0.5
    ),
    "HardSwish": plain(_smooth("hard swish", lambda x: _vanishing(x, np.clip(x / 6 + 0.5, 0, 1)), -1.5, plateaus=(0,))),
    "Elu": plain(_smooth("elu", _selu, 0.0, rises=True), alpha=1),
    "Celu": plain(_smooth("celu", lambda x, alpha: alpha * _selu(x / alpha, np.ones(())), 0.0, rises=True), alpha=1),
    "Selu": plain(_smooth("selu", _selu, 0.0, rises=True), alpha=1.6732632, gamma=1.050701),
    "Mish": plain(_smooth("mish", lambda x: _vanishing(x, np.tanh(np.logaddexp(x, 0))), -1.1924312145154952)),
    "Gelu": lambda node: plain(_GELUS.get(attribute(node, "approximate"), _GELUS["none"]))(node),
}

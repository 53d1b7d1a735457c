"""The arithmetic of QONNX's quantizers, one rounding per step, and the loop that applies it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mtop.kernels.base import Array, DType
from mtop.kernels.jit.launch import Kernel, KernelBody, Launch
from mtop.kernels.jit.pointers import helper, pointer, reinterpret

ROUNDING_MODES = ("HALF_EVEN", "CEIL", "FLOOR", "UP", "DOWN", "HALF_UP", "HALF_DOWN")
# The rows of each form's table.
OPERANDS = {
    "int": ("scale", "zero point", "bit width"),
    "bipolar": ("scale",),
    "shift": ("scale", "zero point", "input bit width", "output bit width"),
    "rescale": ("scale", "zero point", "input bit width", "output scale", "output bit width"),
    "float": ("scale", "exponent bit width", "mantissa bit width", "exponent bias", "maximum"),
}
OVERFLOWS = ("saturate", "inf", "nan")


class Formula(NamedTuple):
    form: str
    rounding: str = "HALF_EVEN"
    signed: bool = True
    narrow: bool = False
    overflow: str = "saturate"


def _rounder(mode: str, real: Any) -> Callable[[Any], Any]:
    half = real(0.5)
    modes: dict[str, Callable[[Any], Any]] = {
        "HALF_EVEN": lambda v: np.rint(v),
        "CEIL": lambda v: np.ceil(v),
        "FLOOR": lambda v: np.floor(v),
        "UP": lambda v: np.copysign(np.ceil(abs(v)), v),
        "DOWN": lambda v: np.trunc(v),
        "HALF_UP": lambda v: np.copysign(np.floor(abs(v) + half), v),
        "HALF_DOWN": lambda v: np.copysign(np.ceil(abs(v) - half), v),
    }
    return helper(modes[mode])


def _powers_of_two(dtype: DType) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """`2 ** n` and `2 ** floor(log2(abs(v)))`, from bits, so that they are exact and vectorise."""
    real, word, info = dtype.type, np.dtype(f"i{dtype.itemsize}").type, np.finfo(dtype)
    shift, bias = int(info.nmant), int(info.maxexp) - 1
    limit, exponent = real(2 * bias - 2), (2 * bias + 1) << shift

    def exp2(n: Any) -> Any:
        whole = np.int32(max(-limit, min(limit, n)))
        half = whole >> 1  # two factors reach the denormals and infinity
        return reinterpret(word((half + bias) << shift), real) * reinterpret(word((whole - half + bias) << shift), real)

    return helper(exp2), helper(lambda v: reinterpret(word(reinterpret(v, word) & exponent), real))


def _arithmetic(formula: Formula, dtype: DType) -> Callable[..., Any]:
    real = dtype.type
    zero, one, two, root_two = real(0), real(1), real(2), real(2**0.5)
    signed, narrow = formula.signed, real(formula.narrow)
    saturates, beyond = formula.overflow == "saturate", real(np.inf if formula.overflow == "inf" else np.nan)
    to_whole = _rounder(formula.rounding, real)
    exp2, binade = _powers_of_two(dtype)

    @helper
    def clamp(v: Any, bits: Any) -> Any:
        low = narrow - exp2(bits - one) if signed else zero
        high = exp2(bits - one) - one if signed else exp2(bits) - (one + narrow)
        v = high if v > high else v  # min and max would drop NaN
        return low if v < low else v

    def integer(x: Any, scale: Any, offset: Any, bits: Any, _d: Any, _e: Any) -> Any:
        v = x / scale + offset
        sign, whole = (one if v >= zero else -one), to_whole(clamp(v, bits))
        return ((sign if signed & (bits == one) else whole) - offset) * scale

    def bipolar(x: Any, scale: Any, _b: Any, _c: Any, _d: Any, _e: Any) -> Any:
        return scale if x >= zero else -scale

    def shift(x: Any, scale: Any, offset: Any, bits: Any, out_bits: Any, _e: Any) -> Any:
        return (to_whole(np.rint(x / scale + offset) / exp2(bits - out_bits)) - offset) * scale

    def rescale(x: Any, scale: Any, offset: Any, _bits: Any, out_scale: Any, out_bits: Any) -> Any:
        factor = binade(out_scale / scale * root_two)  # the nearest power of two
        return (to_whole(clamp(np.rint(x / scale + offset) / factor, out_bits)) - offset / factor) * out_scale

    def minifloat(x: Any, scale: Any, exponent: Any, mantissa: Any, bias: Any, most: Any) -> Any:
        v = x / scale
        step = max(binade(v) * exp2(-mantissa), exp2(one - bias - mantissa))
        v = step * to_whole(v / step) if zero < step < np.inf else v
        most = min(most, (two - exp2(-mantissa)) * exp2(exp2(exponent) - one - bias))
        return (np.copysign(most if saturates else beyond, v) if abs(v) > most else v) * scale

    forms = {"int": integer, "bipolar": bipolar, "shift": shift, "rescale": rescale, "float": minifloat}
    return helper(forms[formula.form])


def _quantize(formula: Formula, dtype: DType, to_codes: bool) -> KernelBody:
    apply, real, size = _arithmetic(formula, dtype), dtype.type, dtype.itemsize
    out, out_size = (np.uint8, 1) if to_codes else (real, size)
    b, c, d, e = (min(row, len(OPERANDS[formula.form]) - 1) for row in (1, 2, 3, 4))

    @helper
    def put(y: Any, k: int, value: Any, least: Any, per_step: Any) -> bool:
        y[k] = np.int32((value - least) * per_step if value == value else real(0)) if to_codes else value
        return bool(to_codes & (value != value))

    def kernel(params: int, table: int, x: int, y: int, inner: int, begin: int, end: int) -> int:
        width, reals = pointer(params, np.int64)[0], pointer(params, np.float64)
        least, per_step = real(reals[1]), real(reals[2])
        varying = width > 1 and pointer(params, np.int64)[3] != 0
        run = width if varying else inner if width > 1 else end
        at, lost = begin, False
        while at < end:
            count = min(run - at % run, end - at)
            xs, ys = pointer(x + at * size, real), pointer(y + at * out_size, out)
            t = pointer(table + (at if varying else at // run) % width * size, real)
            if varying:
                for k in range(count):
                    value = apply(xs[k], t[k], t[b * width + k], t[c * width + k], t[d * width + k], t[e * width + k])
                    lost |= put(ys, k, value, least, per_step)
            else:
                operands = t[0], t[b * width], t[c * width], t[d * width], t[e * width]
                for k in range(count):
                    lost |= put(ys, k, apply(xs[k], *operands), least, per_step)
            at += count
        return lost

    return kernel


def quantize_launch(
    formula: Formula, dtype: DType, width: int, per_element: bool, codes: tuple[float, float] | None = None
) -> Launch:
    """Apply a formula, with operands from a table of `width` columns: one per channel, or per element.

    With `codes = (least, step)` the output is `(value - least) / step` as uint8, and NaN is a failure.
    """
    least, step = codes or (0.0, 1.0)
    kernel = Kernel(_quantize, formula, dtype, codes is not None)
    return Launch(kernel, [width, float(least), 1 / step, per_element], cost=0.2)


def quantize(formula: Formula, x: Array, operands: Array) -> Array:
    """Apply a formula to a (C, N) array, with operands of shape (P, C) and the same dtype."""
    x, operands = np.ascontiguousarray(x), np.ascontiguousarray(operands)
    y = np.empty_like(x)
    quantize_launch(formula, x.dtype, operands.shape[1], False).run(operands, x, y, x.shape[1], 1)
    return y

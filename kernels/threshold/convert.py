"""Vector conversions at both ends of the search: input to comparable, and count to output."""

from typing import Any

import numpy as np

from mtop.kernels.base import DType
from mtop.kernels.jit.vectors import Lanes

_HALF_REBIAS = 2.0**112  # between the exponent biases of float16 and float32
_HALF_SHIFT = 13  # between their mantissa widths
_EXPONENT = 0x7F800000


def compare_dtype(source: DType) -> DType:
    """The narrowest 32- or 64-bit type that holds every value of `source`."""
    if source.kind == "f":
        return np.promote_types(source, np.float32)
    return source if source == np.uint64 else np.promote_types(source, np.int32)


def widen(lanes: Lanes, vector: Any, source: DType) -> Any:
    if source == lanes.dtype:
        return vector
    if source == np.float16:
        return _from_half(lanes, vector)
    extend = lanes.builder.sext if source.kind == "i" else lanes.builder.zext
    return extend(vector, lanes.type(lanes.dtype))


def level(lanes: Lanes, count: Any, scale: Any, bias: Any, result: DType) -> Any:
    """`scale * count + bias`, each step rounded to `result`. Scale and bias arrive as float64."""
    build = lanes.builder
    real = lanes.type(np.float64 if result == np.float64 else np.float32)
    scale, bias = (lanes.splat(build.fptrunc(number, real.element)) for number in (scale, bias))

    def rounded(vector: Any) -> Any:
        return _round_to_half(lanes, vector) if result == np.float16 else vector

    value = rounded(build.sitofp(build.trunc(count, lanes.type(np.int32)), real))
    value = rounded(build.fadd(rounded(build.fmul(value, scale)), bias))
    if result == np.uint8:
        return build.trunc(build.fptosi(value, lanes.type(np.int32)), lanes.type(result))
    return _to_half(lanes, value) if result == np.float16 else value


def _from_half(lanes: Lanes, half: Any) -> Any:
    build = lanes.builder
    bits = build.shl(build.sext(half, lanes.type(np.int32)), _int(lanes, _HALF_SHIFT))
    bits = build.and_(bits, _int(lanes, 0x8FFFE000))
    top = _int(lanes, 0x1F << 23)
    special = build.icmp_signed("==", build.and_(bits, top), top)
    bits = build.select(special, build.or_(bits, _int(lanes, _EXPONENT)), bits)
    return build.fmul(_as_float(lanes, bits), lanes.constant(_HALF_REBIAS, np.float32))


def _round_to_half(lanes: Lanes, value: Any) -> Any:
    """The nearest float16, still as float32: adding a large number pushes the spare bits out."""
    build = lanes.builder
    bits = build.bitcast(value, lanes.type(np.int32))
    size = _as_float(lanes, build.and_(bits, _int(lanes, 0x7FFFFFFF)))
    power = _as_float(lanes, build.and_(bits, _int(lanes, _EXPONENT)))
    smallest = lanes.constant(2.0**-14, np.float32)
    power = build.select(lanes.at_least(power, smallest), power, smallest)
    large = build.fmul(power, lanes.constant(2.0**_HALF_SHIFT, np.float32))
    overflows = lanes.at_least(size, lanes.constant(65520.0, np.float32))
    nearest = build.bitcast(build.fsub(build.fadd(size, large), large), lanes.type(np.int32))
    nearest = build.select(overflows, _int(lanes, _EXPONENT), nearest)
    return _as_float(lanes, build.or_(nearest, build.and_(bits, _int(lanes, 0x80000000))))


def _to_half(lanes: Lanes, value: Any) -> Any:
    build = lanes.builder
    value = build.fmul(value, lanes.constant(1 / _HALF_REBIAS, np.float32))
    bits = build.bitcast(value, lanes.type(np.int32))
    size = build.and_(build.lshr(bits, _int(lanes, _HALF_SHIFT)), _int(lanes, 0x7FFF))
    sign = build.and_(build.lshr(bits, _int(lanes, 16)), _int(lanes, 0x8000))
    return build.trunc(build.or_(size, sign), lanes.type(np.float16))


def _int(lanes: Lanes, value: int) -> Any:
    return lanes.constant(value, np.int32)


def _as_float(lanes: Lanes, bits: Any) -> Any:
    return lanes.builder.bitcast(bits, lanes.type(np.float32))

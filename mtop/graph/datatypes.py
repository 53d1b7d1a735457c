"""FINN's datatype labels. They describe a tensor, and may be false."""

import re

import numpy as np
import onnx_ir as ir

from mtop.kernels.base import Array

ANNOTATIONS = "quant_parameter_tensor_names"  # where onnx-ir keeps them, in `value.meta`
DECLARED = "mtop.declared"  # a key in `value.meta`: a list of the types in which hardware layers hold the value
_DATATYPE = "finn_datatype"
_NAMED = {"BINARY": (0, 1, 1), "BIPOLAR": (-1, 1, 2), "TERNARY": (-1, 1, 1)}
_WIDEST = 64


def label(value: ir.Value) -> str | None:
    text: str | None = value.meta.get(ANNOTATIONS, {}).get(_DATATYPE)
    return text


def set_label(value: ir.Value, text: str | None) -> None:
    # A new dict, because clones share the old one.
    others = {key: item for key, item in value.meta.get(ANNOTATIONS, {}).items() if key != _DATATYPE}
    value.meta[ANNOTATIONS] = others if text is None else {**others, _DATATYPE: text}


def inherit_declared(heir: ir.Value, value: ir.Value) -> None:
    """A value that stands in for another must fit the same types."""
    if DECLARED in value.meta:
        heir.meta[DECLARED] = list(dict.fromkeys([*heir.meta.get(DECLARED, ()), *value.meta[DECLARED]]))


def integer_range(datatype: str | None) -> tuple[int, int, int] | None:
    """(least, greatest, step) of an integer datatype, or None for any other."""
    if datatype in _NAMED:
        return _NAMED[datatype]
    match = re.fullmatch(r"(U?)INT([1-9]\d?)", datatype or "")
    if match is None or int(match[2]) > _WIDEST:
        return None
    count = 1 << int(match[2])
    return (0, count - 1, 1) if match[1] else (-count // 2, count // 2 - 1, 1)


def fixed_point(datatype: str | None) -> tuple[float, float, float] | None:
    """(least, greatest, step) of a fixed-point datatype, or None for any other."""
    match = re.fullmatch(r"FIXED<([1-9]\d?), ?(-?\d\d?)>", datatype or "")
    if match is None:
        return None
    half, step = 2.0 ** (int(match[2]) - 1), 2.0 ** (int(match[2]) - int(match[1]))
    return -half, half - step, step


def bit_width(datatype: str | None) -> int | None:
    limits = integer_range(datatype)
    return None if limits is None else ((limits[1] - limits[0]) // limits[2]).bit_length()


def holds(datatype: str | None, values: Array) -> bool:
    """False only if this is an integer datatype and a value lies outside it."""
    limits = integer_range(datatype)
    if limits is None:
        return True
    (least, greatest, step), values = limits, values.astype(np.float64)
    inside = (values >= least) & (values <= greatest) & (values == np.rint(values))
    return bool(inside.all() and (step == 1 or values.all()))


def smallest_datatype(values: Array) -> str:
    """The narrowest label that holds every value: FLOAT32 if one is fractional."""
    if values.size == 0 or not np.isfinite(values).all() or (values != np.rint(values)).any():
        return "FLOAT32"
    least, greatest = int(values.min()), int(values.max())
    for named in ("BINARY", "BIPOLAR"):
        if -1 <= least <= greatest <= 1 and holds(named, values):
            return named
    bits = greatest.bit_length() if least >= 0 else max(greatest, -least - 1).bit_length() + 1
    return "FLOAT32" if bits > _WIDEST else f"{'U' * (least >= 0)}INT{bits}"

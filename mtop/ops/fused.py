"""The native op that runs a whole layer on uint8 codes, channels last. Only the runtime builds it.

Its inputs are the codes, the shortcut's codes or else the first input again, and `_TABLES`, which are constants.
An absent one is empty.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.graph.edit import Editor
from mtop.graph.values import Dims, dims, show_shape
from mtop.kernels.base import DType, MtopError
from mtop.kernels.product.layer import POINT, Layer, Shortcut
from mtop.kernels.product.plan import LayerLaunch
from mtop.kernels.product.windows import Window
from mtop.ops.definition import Attributes, Maybe, Native, Plan, Tensor
from mtop.ops.windows import WINDOW, window_of, window_places

# Each table's dtypes, and its shape, in which "n" is the number of outputs.
_TABLES = {
    "weights": ("bh", ("n", None, None, None)),
    "thresholds": ("i", ("n", None)),
    "scaling": ("d", (3, "n")),
    "gains": ("i", (2, "n")),
    "first thresholds": ("i", ("n", None)),
}
THREADS = "threads"  # an attribute: how many the session has, which onnxruntime does not tell an op
_POOL = {f"pool_{name}": Maybe(tuple) for name in Window._fields}


def add_layer(editor: Editor, layer: Layer, codes: ir.Value, beside: ir.Value | None = None) -> ir.Value:
    gains, top, first = layer.shortcut or (None, 0, None)
    tables = [
        np.zeros(0, np.int32) if table is None else table if table.dtype.char in kinds else table.astype(kinds[-1])
        for table, (kinds, _) in zip(
            (layer.weights, layer.thresholds, layer.scaling, gains, first), _TABLES.values(), strict=True
        )
    ]
    attributes = {**layer.window._asdict(), **dict(zip(_POOL, layer.pool or (), strict=False))}
    attributes |= {"depthwise": int(layer.depthwise), "top": layer.top, "pad_code": layer.pad_code, "shortcut_top": top}
    lengths = _result_shape(layer, dims(codes) or ())
    shape = [*list(codes.shape or ())[:1], *lengths[1:]]
    return LAYER.add(editor, [codes, beside or codes, *tables], layer.result, shape, **attributes)


def _result_shape(layer: Layer, shape: Dims) -> Dims:
    """Codes of rank 3 are an image of one column. Without a window or a pool, they may have any rank from 2."""
    if len(shape) < 2 or shape[-1] not in (None, layer.inputs):
        raise MtopError(f"codes of shape {show_shape(shape)} do not have {layer.inputs} channels")
    for window in (layer.window, layer.pool or POINT) if layer.window != POINT or layer.pool else ():
        places = window_places(window, (*shape[:2], 1, None) if len(shape) == 3 else shape)
        if len(shape) == 3 and places[2] != 1:
            raise MtopError("a sequence cannot be padded sideways")
        shape = *places[: len(shape) - 1], layer.outputs
    return *shape[:-1], layer.outputs


def _table(name: str, tensor: Tensor, outputs: Dims) -> Any:
    (kinds, lengths), (dtype, shape, data) = _TABLES[name], tensor
    if data is not None and not data.size and name != "weights":
        return None
    fits = len(shape) == len(lengths) and all(
        (n,) == outputs if wanted == "n" else wanted in (None, n) for wanted, n in zip(lengths, shape, strict=True)
    )
    if data is None or not data.size or dtype.char not in kinds or not fits:
        raise MtopError(f"the {name} are not constant, or cannot be {dtype} of shape {show_shape(shape)}")
    return data


def _layer(a: Attributes, tables: Sequence[Tensor], result: DType) -> Layer:
    """The layer that a node states, checked as far as the safety of memory needs."""
    weights, thresholds, scaling, gains, first = (
        _table(name, tensor, tables[0].shape[:1]) for name, tensor in zip(_TABLES, tables, strict=True)
    )
    shortcut = None if gains is None else Shortcut(gains, a["shortcut_top"], first)
    pool = Window(*(a[name] or () for name in _POOL)) if a["pool_kernel"] else None
    window, depthwise = window_of(a), bool(a["depthwise"])
    layer = Layer(weights, window, depthwise, a["top"], a["pad_code"], shortcut, thresholds, pool, scaling)
    weights_fit = weights.shape[1:3] == window.kernel and (weights.shape[3] == 1 or not depthwise)
    codes_fit = 0 <= layer.pad_code <= layer.top < 256 and (thresholds is None or thresholds.shape[1] < 256)
    pool_fits = pool is None or (thresholds is not None and can_pool(pool))
    if not (weights_fit and codes_fit and pool_fits and layer.result == result.name):
        raise MtopError("its attributes and tables do not make a layer")
    return layer


def can_pool(pool: Window) -> bool:
    """Whether a layer can end in this pool, each of whose windows must hold a pixel."""
    inside = all(pad < length for pad, length in zip(pool.pads, pool.kernel * 2, strict=False))
    return pool.dilations == (1, 1) and inside


def _planner(attributes: Attributes, result: DType) -> Callable[[Sequence[Tensor]], Plan | None]:
    def plan(inputs: Sequence[Tensor]) -> Plan | None:
        x, beside, *tables = inputs
        layer = _layer(attributes, tables, result)
        shape: Any = _result_shape(layer, x.shape)
        if None in (*x.shape[1:], *beside.shape[1:]):
            return None
        wanted = _result_shape(layer._replace(pool=None), x.shape) if layer.shortcut else x.shape
        if {x.dtype.name, beside.dtype.name} != {"uint8"} or beside.shape != wanted or 0 in x.shape[1:]:
            raise MtopError(f"it takes uint8 codes of shapes {show_shape(x.shape)} and {show_shape(wanted)}")
        height, width = (
            (x.shape[1] or 0, x.shape[2] or 0) if len(shape) == 4 else (math.prod(n or 0 for n in x.shape[1:-1]), 1)
        )
        launch = LayerLaunch(layer, height, width, x.shape[0], max(1, attributes[THREADS]))
        return Plan(launch, (None, *x.shape[1:]), (None, *shape[1:]), axis=-1, second=(None, *wanted[1:]))

    return plan


LAYER = Native(
    "Layer",
    _planner,
    inputs=2 + len(_TABLES),
    attributes={**WINDOW, **_POOL, "depthwise": 0, "top": 255, "pad_code": 0, "shortcut_top": 0, THREADS: 1},
    results=("uint8", "float32", "int32"),
)

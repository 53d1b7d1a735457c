"""`patch_qonnx`: the kernel and the `axis` attribute for scripts that keep qonnx's own executor."""

import importlib
import sys
from typing import Any

import numpy as np
import onnx

from mtop.kernels.base import Array, MtopError, about
from mtop.kernels.threshold.function import multithreshold
from mtop.ops.axis import AxisRule
from mtop.ops.multithreshold import check_table

_NO_AXIS = 1 << 30  # qonnx wants a default for every attribute
_active: list["Patch"] = []


def _function(
    v: Array, thresholds: Array, out_scale: Any = None, out_bias: Any = None, channels_last: bool = False
) -> Array:
    """qonnx's `multithreshold`."""
    scale, bias = 1.0 if out_scale is None else out_scale, 0.0 if out_bias is None else out_bias
    axis = -1 if channels_last else 1
    if np.ndim(scale) or np.ndim(bias):
        return np.asarray(scale * multithreshold(v, thresholds, axis=axis) + bias)
    return multithreshold(v, thresholds, axis=axis, out_scale=scale, out_bias=bias)


def _swap_function(old: object, new: object) -> None:
    """In every module that imported it by name, as FINN's layers do."""
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        if names.get("multithreshold") is old:
            names["multithreshold"] = new


class Patch:
    """Call `undo()`, or use it in a `with` statement, to restore qonnx."""

    def __init__(self, default_axis: int | None) -> None:
        try:
            module = importlib.import_module("qonnx.custom_op.general.multithreshold")
        except ImportError as error:
            raise MtopError(f"cannot patch qonnx: {error}") from error
        self.default_axis, self._op, self._function = (
            default_axis,
            module.MultiThreshold,
            module.multithreshold,
        )
        self.requests = 0
        self._methods = self._op.execute_node, self._op.get_nodeattr_types
        self._op.execute_node = lambda op, context, graph: self._execute(op.onnx_node, context)
        self._op.get_nodeattr_types = lambda op: {**self._methods[1](op), "axis": ("i", False, _NO_AXIS)}
        _swap_function(self._function, _function)

    def _execute(self, node: onnx.NodeProto, context: dict[str, Array]) -> None:
        stated = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        x, table = (context[name] for name in node.input)
        with about(f"node {node.name!r} (MultiThreshold)"):
            check_table(table.shape)
            rule = AxisRule(stated.get("axis"), stated.get("data_layout", b"").decode(), self.default_axis)
            axis = rule.resolve(x.shape, table.shape, table)
            assert axis is not None
            scale, bias = stated.get("out_scale", 1.0), stated.get("out_bias", 0.0)
            context[node.output[0]] = multithreshold(x, table, axis=axis.number, out_scale=scale, out_bias=bias)

    def undo(self) -> None:
        if self in _active:
            _active.remove(self)
            self._op.execute_node, self._op.get_nodeattr_types = self._methods
            _swap_function(_function, self._function)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.requests -= 1
        if not self.requests:  # an inner `with` leaves an outer patch in place
            self.undo()


def patch_qonnx(*, default_axis: int | None = None) -> Patch:
    """Make qonnx's MultiThreshold, and FINN's layers that embed it, use mtop's kernel and axis rules.

    Args:
        default_axis: The channel axis, 1 or -1, of a rank-3 MultiThreshold that states none.

    Returns:
        The patch. To restore qonnx, call its `undo()`, or use it in a `with` statement.

    Raises:
        MtopError: If qonnx cannot be imported.
    """
    if not _active:
        _active.append(Patch(default_axis))
    _active[0].default_axis = default_axis
    _active[0].requests += 1
    return _active[0]

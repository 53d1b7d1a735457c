"""Run, transform and verify QONNX and FINN networks with a native MultiThreshold op."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mtop.kernels.base import MtopError
    from mtop.kernels.function import multithreshold
    from mtop.kernels.thresholds import Thresholds
    from mtop.runtime.network import prepare
    from mtop.runtime.register import register
    from mtop.runtime.session import Session

__all__ = ["MtopError", "Session", "Thresholds", "multithreshold", "prepare", "register"]

# Loaded on first use: `mtop --help` needs none of them, and the array function needs no ONNX.
_HOMES = {
    "MtopError": "kernels.base",
    "Session": "runtime.session",
    "Thresholds": "kernels.thresholds",
    "multithreshold": "kernels.function",
    "prepare": "runtime.network",
    "register": "runtime.register",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mtop' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"mtop.{_HOMES[name]}"), name)
    return value

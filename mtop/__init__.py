"""Run, transform and verify QONNX and FINN networks with a native MultiThreshold op."""

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mtop.kernels.base import MtopError
    from mtop.kernels.function import multithreshold
    from mtop.kernels.thresholds import Thresholds
    from mtop.runtime.execute import execute_onnx
    from mtop.runtime.network import prepare
    from mtop.runtime.patch import patch_qonnx
    from mtop.runtime.register import register
    from mtop.runtime.session import Session
    from mtop.transforms.pipeline import transform
    from mtop.verify.api import verify
    from mtop.verify.report import Report

__all__ = [
    "MtopError",
    "Report",
    "Session",
    "Thresholds",
    "execute_onnx",
    "multithreshold",
    "patch_qonnx",
    "prepare",
    "register",
    "transform",
    "verify",
]

# Loaded on first use: `mtop --help` needs none of them, and the array function needs no ONNX.
_HOMES = {
    "MtopError": "kernels.base",
    "Report": "verify.report",
    "Session": "runtime.session",
    "Thresholds": "kernels.thresholds",
    "execute_onnx": "runtime.execute",
    "multithreshold": "kernels.function",
    "patch_qonnx": "runtime.patch",
    "prepare": "runtime.network",
    "register": "runtime.register",
    "transform": "transforms.pipeline",
    "verify": "verify.api",
}


class _Package(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name == "testing":
            return importlib.import_module("mtop.testing")
        if name not in _HOMES:
            raise AttributeError(f"module 'mtop' has no attribute {name!r}")
        value = vars(self)[name] = getattr(importlib.import_module(f"mtop.{_HOMES[name]}"), name)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage `verify` must not hide the function of that name.
        if name not in _HOMES or not isinstance(value, types.ModuleType):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *__all__})


sys.modules[__name__].__class__ = _Package

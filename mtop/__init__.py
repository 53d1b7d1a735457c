"""Run, streamline and verify QONNX and FINN networks with a native MultiThreshold op."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mtop.kernels.base import MtopError
    from mtop.kernels.threshold.function import multithreshold
    from mtop.kernels.threshold.thresholds import Thresholds
    from mtop.native.register import register
    from mtop.runtime.execute import execute_onnx
    from mtop.runtime.network import prepare
    from mtop.runtime.patch import patch_qonnx
    from mtop.runtime.session import Session
    from mtop.transforms.pipeline import transform
    from mtop.transforms.streamline.api import streamline
    from mtop.verification.api import verify
    from mtop.verification.report import Report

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
    "streamline",
    "transform",
    "verify",
]

# Loaded on first use: `mtop --help` needs none of them, and the array function needs no ONNX.
_HOMES = {
    "MtopError": "kernels.base",
    "Report": "verification.report",
    "Session": "runtime.session",
    "Thresholds": "kernels.threshold.thresholds",
    "execute_onnx": "runtime.execute",
    "multithreshold": "kernels.threshold.function",
    "patch_qonnx": "runtime.patch",
    "prepare": "runtime.network",
    "register": "native.register",
    "streamline": "transforms.streamline.api",
    "transform": "transforms.pipeline",
    "verify": "verification.api",
}


def __getattr__(name: str) -> Any:
    if name in ("finn", "testing"):
        return importlib.import_module(f"mtop.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'mtop' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"mtop.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

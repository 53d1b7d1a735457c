"""Steps for FINN's builder, and streamlining as a qonnx Transformation. Importing this needs qonnx."""

import importlib.util

if importlib.util.find_spec("qonnx") is None:
    raise ImportError("mtop.finn needs qonnx, which comes with FINN: pip install qonnx", name="qonnx")

from mtop.finn.steps import Streamline, step_streamline, step_verify

__all__ = ["Streamline", "step_streamline", "step_verify"]

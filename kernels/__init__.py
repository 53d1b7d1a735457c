"""Arrays in, arrays out: the machine code behind every native op. Knows nothing of ONNX."""

import sys

if sys.platform == "win32":  # onnxruntime-extensions cannot add ops there, and there is no `fork`
    raise ImportError("mtop does not run on Windows itself, so use it in WSL or in a Linux container")

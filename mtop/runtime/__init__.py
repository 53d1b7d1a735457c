"""Running graphs in onnxruntime, with the kernels as native ops."""

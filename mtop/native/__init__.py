"""The onnxruntime ABI and the registration of native ops: the one unsafe corner."""

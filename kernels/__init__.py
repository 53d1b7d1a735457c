"""Arrays in, arrays out: the machine code behind every native op. Knows nothing of ONNX."""

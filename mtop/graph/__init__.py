"""Loading, saving, reading and editing ONNX graphs."""

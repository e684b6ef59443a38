"""onnxruntime's interface, over Model."""

"""Model: an ONNX file, ready to run."""

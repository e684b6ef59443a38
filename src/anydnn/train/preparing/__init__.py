"""What prepares an ONNX file for training."""

"""Run and fine-tune any ONNX model on any GPU."""

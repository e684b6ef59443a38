"""What applications need of these tools to run a model, if onnxruntime is not installed."""

"""ONNX: loading, running and saving models."""

from anydnn.onnx.exporting import export
from anydnn.onnx.serving.model import Model, load

__all__ = ["Model", "export", "load"]

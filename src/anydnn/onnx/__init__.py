"""ONNX: loading, running and saving models."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from anydnn.onnx.serving.model import Model, load

if TYPE_CHECKING:
    from anydnn.onnx.exporting.model import export

__all__ = ["Model", "export", "load"]


def __getattr__(name: str) -> Any:
    if name == "export":  # Running a model needs none of the exporter.
        return import_module("anydnn.onnx.exporting.model").export
    raise AttributeError(f"module 'anydnn.onnx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

"""Run and fine-tune any ONNX model on any GPU."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from anydnn.errors import (
    DeviceError,
    Error,
    InputError,
    ModelError,
    OutOfMemoryError,
    ShapeError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from anydnn import images, onnx, ops, report, train
    from anydnn.graph.autodiff import grad
    from anydnn.graph.node import Value
    from anydnn.graph.topology import Topology
    from anydnn.network.network import Network, compile
    from anydnn.onnx.serving.model import Model, load
    from anydnn.onnxruntime.session import (
        ExecutionMode,
        GraphOptimizationLevel,
        InferenceSession,
        RunOptions,
        SessionOptions,
        get_available_providers,
        get_device,
        set_default_logger_severity,
    )
    from anydnn.runtime import Device, DeviceArray, adopt, devices, to_device
    from anydnn.train import SGD, Adam, AdamW, Trainer

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Device",
    "DeviceArray",
    "DeviceError",
    "Error",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "Model",
    "ModelError",
    "Network",
    "OutOfMemoryError",
    "RunOptions",
    "SessionOptions",
    "ShapeError",
    "Topology",
    "Trainer",
    "UnsupportedError",
    "Value",
    "adopt",
    "compile",
    "devices",
    "get_available_providers",
    "get_device",
    "grad",
    "images",
    "load",
    "onnx",
    "ops",
    "report",
    "set_default_logger_severity",
    "to_device",
    "train",
]

# Loaded on first use, so that `import anydnn` costs next to nothing and touches no driver.
_MODULES = {
    "graph.autodiff": ("grad",),
    "graph.node": ("Value",),
    "graph.topology": ("Topology",),
    "network.network": ("Network", "compile"),
    "onnx.serving.model": ("Model", "load"),
    "onnxruntime.session": (
        "ExecutionMode",
        "GraphOptimizationLevel",
        "InferenceSession",
        "RunOptions",
        "SessionOptions",
        "get_available_providers",
        "get_device",
        "set_default_logger_severity",
    ),
    "runtime": ("Device", "DeviceArray", "adopt", "devices", "to_device"),
    "train": ("SGD", "Adam", "AdamW", "Trainer"),
}


def __getattr__(name: str) -> Any:
    if name in ("images", "onnx", "ops", "report", "train"):
        return import_module(f"anydnn.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("anydnn")
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"anydnn.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'anydnn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

"""Run and fine-tune any ONNX model on any GPU."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from anydnn.errors import (
    DeviceError as DeviceError,
    Error as Error,
    InputError as InputError,
    ModelError as ModelError,
    OutOfMemoryError as OutOfMemoryError,
    ShapeError as ShapeError,
    UnsupportedError as UnsupportedError,
)

if TYPE_CHECKING:
    from anydnn import images as images, onnx as onnx, ops as ops, report as report, train as train
    from anydnn.graph.autodiff import grad as grad
    from anydnn.graph.node import Value as Value
    from anydnn.graph.topology import Topology as Topology
    from anydnn.loading import load as load
    from anydnn.network.network import Network as Network, compile as compile
    from anydnn.onnx.serving.model import Model as Model
    from anydnn.onnxruntime.interface import (
        ExecutionMode as ExecutionMode,
        GraphOptimizationLevel as GraphOptimizationLevel,
        InferenceSession as InferenceSession,
        IOBinding as IOBinding,
        OrtValue as OrtValue,
        RunOptions as RunOptions,
        SessionOptions as SessionOptions,
        get_available_providers as get_available_providers,
        get_device as get_device,
        set_default_logger_severity as set_default_logger_severity,
    )
    from anydnn.onnxruntime.replacing import replace_onnxruntime as replace_onnxruntime
    from anydnn.runtime import (
        Device as Device,
        DeviceArray as DeviceArray,
        adopt as adopt,
        devices as devices,
        to_device as to_device,
    )
    from anydnn.text.generator import Generator as Generator
    from anydnn.train import (
        SGD as SGD,
        Adam as Adam,
        AdamW as AdamW,
        CrossEntropy as CrossEntropy,
        Trainer as Trainer,
    )


# Loaded on first use, so that `import anydnn` costs next to nothing and touches no driver.
_MODULES = {
    "graph.autodiff": ("grad",),
    "graph.node": ("Value",),
    "graph.topology": ("Topology",),
    "loading": ("load",),
    "network.network": ("Network", "compile"),
    "onnx.serving.model": ("Model",),
    "onnxruntime.replacing": ("replace_onnxruntime",),
    "onnxruntime.interface": (
        "IOBinding",
        "OrtValue",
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
    "text.generator": ("Generator",),
    "train": ("SGD", "Adam", "AdamW", "CrossEntropy", "Trainer"),
}
_PACKAGES = "images", "onnx", "ops", "report", "train"
_ERRORS = [name for name in globals() if name.endswith("Error")]
__all__ = sorted([*_ERRORS, *_PACKAGES, *(name for names in _MODULES.values() for name in names)])


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"anydnn.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("anydnn")
    for module, names in _MODULES.items():
        if name in names:
            from anydnn.network.collector import lasting

            globals()[name] = getattr(lasting(import_module)(f"anydnn.{module}"), name)
            return globals()[name]
    if name == "capi":
        return import_module("anydnn.onnxruntime.capi")
    # onnxruntime's other names, for `import anydnn as ort`. Importing a package asks here too.
    is_foreign = name.isidentifier() and name[0] != "_" and not find_spec(f"anydnn.{name}")
    if is_foreign and name in (names_there := vars(import_module("anydnn.onnxruntime.interface"))):
        return names_there[name]
    raise AttributeError(f"module 'anydnn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

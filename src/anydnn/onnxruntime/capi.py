"""`onnxruntime.capi`, from whose modules programs import exceptions and facts about the build."""

from __future__ import annotations

from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from anydnn.onnxruntime import exceptions, interface
from anydnn.onnxruntime.environment import VERSION


def _module(name: str, contents: dict[str, Any]) -> ModuleType:
    module = module_from_spec(ModuleSpec(f"onnxruntime.capi.{name}", None))
    vars(module).update(contents)
    return module


_PUBLIC = {name: x for name, x in vars(interface).items() if not name.startswith("_")}
_STATE = _PUBLIC | {x.__name__: x for x in (*exceptions.RAISED, *exceptions.NEVER_RAISED)}

onnxruntime_pybind11_state = _module("onnxruntime_pybind11_state", _STATE)
_pybind_state = _module("_pybind_state", _STATE)
onnxruntime_inference_collection = _module(
    "onnxruntime_inference_collection", _PUBLIC | {"Session": interface.InferenceSession}
)
build_and_package_info = _module(
    "build_and_package_info", {"package_name": "onnxruntime", "__version__": VERSION}
)

MODULES = (
    onnxruntime_pybind11_state,
    _pybind_state,
    onnxruntime_inference_collection,
    build_and_package_info,
)

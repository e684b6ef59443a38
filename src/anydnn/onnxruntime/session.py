"""onnxruntime's interface, so that `import anydnn as ort` is the only change a program needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from types import SimpleNamespace
from typing import Any

from onnx import ModelProto

from anydnn.errors import InputError
from anydnn.onnx.reading.declarations import NodeArg
from anydnn.onnx.reading.source import Source
from anydnn.onnx.serving.model import load
from anydnn.runtime import select_device

_PROVIDER = "OpenCLExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    """Accepted, with no effect."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Accepted, with no effect."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class SessionOptions(SimpleNamespace):
    """Takes any attribute. onnxruntime's settings are about its own engine, and have no effect."""

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Accepted, with no effect."""

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Accepted, with no effect: the first run is compiled for its exact sizes anyway."""


class RunOptions(SimpleNamespace):
    """Takes any attribute, with no effect."""


@dataclass(frozen=True)
class ModelMetadata:
    """What the file says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Runs a model on the best device, whichever providers are named.

    Further keywords are those of `anydnn.load`, such as `device` and `precision`.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        for name in ("disabled_optimizers", "enable_fallback", "read_config_from_model"):
            options.pop(name, None)
        self.model = load(path_or_bytes, **options)
        """The `anydnn.Model` behind the session."""
        self._session_options = sess_options or SessionOptions()
        proto = ModelProto.FromString(self.model.skeleton)
        declared, defaults = list(map(NodeArg.of, proto.graph.input)), self.model.body.initializers
        self._inputs = [arg for arg in declared if arg.name not in defaults]
        # Before version 4 of the format, every initializer had to be listed as an input.
        self._overridable = [a for a in declared if a.name in defaults and proto.ir_version >= 4]
        self._outputs = list(map(NodeArg.of, proto.graph.output))
        self._metadata = ModelMetadata(
            producer_name=proto.producer_name,
            graph_name=proto.graph.name,
            domain=proto.domain,
            description=proto.doc_string,
            graph_description=proto.graph.doc_string,
            version=proto.model_version if proto.HasField("model_version") else 2**63 - 1,
            custom_metadata_map=dict(self.model.metadata),
        )

    def __repr__(self) -> str:
        return f"InferenceSession({self.model!r})"

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs in the order asked for; with None, all of them."""
        names = [arg.name for arg in self._outputs]
        if isinstance(output_names, str):
            raise InputError(f"the outputs must be named in a list, as [{output_names!r}]")
        if unknown := [name for name in output_names or () if name not in names]:
            raise InputError(f"there is no output {unknown[0]!r}; the outputs are {names}")
        results = self.model.run(input_feed)
        return [results[name] for name in output_names or names]

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run must be given."""
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the graph's order."""
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return list(self._overridable)

    def get_modelmeta(self) -> ModelMetadata:
        """The file's producer, names and notes."""
        return self._metadata

    def get_session_options(self) -> Any:
        """The `sess_options` that it was given."""
        return self._session_options

    def get_providers(self) -> list[str]:
        """anydnn's one provider."""
        return [_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The name of the device, under anydnn's one provider."""
        return {_PROVIDER: {"device": self.model.device.name}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Accepted, with no effect."""

    def disable_fallback(self) -> None:
        """Accepted, with no effect: a run never moves to another device."""


def get_available_providers() -> list[str]:
    """anydnn's provider, and the one that programs take for granted."""
    return [_PROVIDER, "CPUExecutionProvider"]


def get_device() -> str:
    """The kind of the best device: "GPU" or "CPU"."""
    return "GPU" if select_device().kind == "gpu" else "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Accepted, with no effect: anydnn reports through the `logging` module."""

"""The options of sessions and runs. Each is honoured, or refused, or cannot change a result."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, fields
from typing import Any

from anydnn.errors import InputError
from anydnn.onnxruntime.enums import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
)
from anydnn.onnxruntime.exceptions import misuse, refusal
from anydnn.onnxruntime.providers import PROVIDER, OrtEpDevice
from anydnn.onnxruntime.refused import refusing
from anydnn.onnxruntime.termination import Termination
from anydnn.onnxruntime.values import OrtValue

# Entries that ask for files which only onnxruntime can write or read, and what turns each off.
_REFUSED_ENTRIES = {
    "ep.context_enable": "0",
    "session.collect_node_memory_stats_to_file": "",
    "session.compile_only": "0",
    "session.debug_layout_transformation": "0",
    "session.load_model_format": "ONNX",
    "session.moe_expert_counter_state_file": "",
    "session.optimized_model_external_initializers_file_name": "",
    "session.save_model_format": "ONNX",
}


class _Settings:
    """A misspelt name or a value of the wrong type is an error, and not a setting that is lost."""

    __slots__ = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and hasattr(self, name):
            kind = type(getattr(self, name))
            if kind is str:
                value = os.fspath(value)
            else:
                value = kind(value if kind is bool else operator.index(value))
        object.__setattr__(self, name, value)


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise misuse(f"there is no configuration entry {key!r}")
    return entries[key]


def _checked_entry(key: str, value: str) -> dict[str, str]:
    if not (isinstance(key, str) and isinstance(value, str)):
        raise TypeError(f"a configuration entry is two strings, not {key!r} and {value!r}")
    return {key: value}


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions(_Settings):
    """How to make a session. What only steers onnxruntime's own engine is kept, with no effect."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _sizes_by_name: dict[str, int] = field(default_factory=dict, repr=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, repr=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, repr=False)
    _files: dict[str, memoryview] = field(default_factory=dict, repr=False)
    _providers: list[tuple[str, Mapping[str, Any]]] = field(default_factory=list, repr=False)
    _is_cancelled: bool = field(default_factory=bool, repr=False)

    register_custom_ops_library = refusing("libraries of custom operators")
    set_provider_selection_policy_delegate = refusing("a delegate", like="OrtEpAssignedNode")
    set_ep_context_data_read_func = refusing("compiled models", like="ModelCompiler")
    clear_ep_context_data_read_func = refusing("compiled models", like="ModelCompiler")

    def __copy__(self) -> SessionOptions:
        other = SessionOptions()
        for each in fields(self):
            setattr(other, each.name, copy(getattr(self, each.name)))
        return other

    def add_session_config_entry(self, key: str, value: str) -> None:
        """One that asks for a file of onnxruntime's own is refused."""
        if value != _REFUSED_ENTRIES.get(key, value):
            raise refusal(f"{key}={value}", "only onnxruntime reads and writes those files")
        self._entries |= _checked_entry(key, value)
        if key == "session.enable_profiling":
            self.enable_profiling = value == "1"
        elif key == "session.intra_op_num_threads":
            self.intra_op_num_threads = int(value)

    def get_session_config_entry(self, key: str) -> str:
        """What `add_session_config_entry` was given."""
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes the inputs' dimensions of that name."""
        self._sizes_by_name[name] = operator.index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fixes the inputs' dimensions that are marked so, as with "DATA_BATCH"."""
        self._sizes_by_denotation[denotation.lower()] = operator.index(size)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Takes the place of the model's own, if it has one of that name."""
        if not isinstance(value, OrtValue):
            raise InputError(f"the initializer {name!r} must be an OrtValue")
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """They take the place of initializers whose data is in other files."""
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """The contents of the model's files of external data."""
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = memoryview(buffer).cast("B")[:length]

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        """For a session that is given no providers of its own."""
        self._providers.append((name, dict(options)))

    def add_provider_for_devices(
        self, devices: Sequence[OrtEpDevice], options: Mapping[str, str]
    ) -> None:
        """The first of these, from `get_ep_devices`, runs the model."""
        if not devices:
            raise InputError("add_provider_for_devices needs a device")
        self.add_provider(PROVIDER, {**devices[0].ep_options, **options})

    def has_providers(self) -> bool:
        """Whether one has been added, or a policy set."""
        return bool(self._providers)

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        """Every policy leads to the best device."""
        self.add_provider(PROVIDER, {})

    def set_load_cancellation_flag(self, is_cancelled: bool) -> None:
        """While it is set, making a session fails."""
        self._is_cancelled = is_cancelled


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions(_Settings):
    """Only `terminate` has an effect; the others steer onnxruntime's log and memory."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _termination: Termination = field(default_factory=Termination, repr=False)

    add_active_adapter = refusing("add_active_adapter", like="LoraAdapter")

    @property
    def terminate(self) -> bool:
        """Setting it ends the runs that have these options, and fails later ones."""
        return self._termination.is_set

    @terminate.setter
    def terminate(self, is_set: bool) -> None:
        self._termination.set(is_set)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """It is kept, with no effect."""
        self._entries |= _checked_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        """What `add_run_config_entry` was given."""
        return _entry(self._entries, key)

"""InferenceSession, over Model."""

from __future__ import annotations

import os
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import partial
from typing import Any

from anydnn.errors import Error, InputError
from anydnn.onnx.reading.declarations import NodeArg
from anydnn.onnx.reading.source import Source
from anydnn.onnxruntime.binding import IOBinding
from anydnn.onnxruntime.exceptions import also, misuse, of_a_run, refusal
from anydnn.onnxruntime.loading import loaded
from anydnn.onnxruntime.options import RunOptions, SessionOptions
from anydnn.onnxruntime.places import OrtMemoryInfo, host_memory
from anydnn.onnxruntime.profiling import Profile
from anydnn.onnxruntime.providers import (
    CPU_PROVIDER,
    PROVIDER,
    OrtEpDevice,
    ep_device,
    get_available_providers,
    load_options,
    named_providers,
)
from anydnn.onnxruntime.refused import refusing
from anydnn.onnxruntime.signature import ModelMetadata, SessionSignature
from anydnn.onnxruntime.values import OrtValue, on_host
from anydnn.runtime import DeviceArray

Names = Sequence[str] | None
Feed = Mapping[str, Any]


class InferenceSession:
    """Runs a model on the best device, whichever providers are named.

    Further keywords are those of `anydnn.load`, such as `device` and `precision`.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be anydnn's SessionOptions, not {sess_options!r}")
        reads_config = int(options.pop("read_config_from_model", 0))
        for name in ("disabled_optimizers", "enable_fallback"):
            options.pop(name, None)
        self._source, self._keywords = path_or_bytes, options
        # Libraries read these three of onnxruntime's private attributes.
        self._sess_options = copy(sess_options or SessionOptions())
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        self._model_bytes = None if is_path else path_or_bytes
        is_profiled, prefix = (x := self._sess_options).enable_profiling, x.profile_file_prefix
        self._profile = Profile(prefix) if is_profiled else None
        self._chosen: dict[str, Any] | None = None
        self._choose(providers, provider_options)
        if reads_config and "ort_config" in self.model.metadata:
            raise refusal("options within a model", "give them as SessionOptions")
        self._worker = ThreadPoolExecutor(1, "anydnn-run")
        if self._profile:
            self._profile.note_loaded()
            self._write_profile = weakref.finalize(self, self._profile.write)

    def _choose(self, providers: Any, provider_options: Any) -> None:
        named = named_providers(providers, provider_options) or self._sess_options._providers
        if (chosen := load_options(named)) != self._chosen:
            self.model = loaded(self._source, self._sess_options, chosen | self._keywords)
            """The `anydnn.Model` behind the session."""
            self._signature, self._chosen = SessionSignature(self.model, self._sess_options), chosen

    get_provider_graph_assignment_info = refusing("assignments", like="OrtEpAssignedNode")
    run_with_ortvaluevector = refusing("OrtValueVector")

    def __repr__(self) -> str:
        return f"InferenceSession({self.model!r})"

    def run(
        self, output_names: Names, input_feed: Feed, run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs in the order asked for; with None, all of them."""
        names = self._checked(output_names)
        results = self._results(input_feed, run_options)
        return [results[name] for name in names]

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Feed, run_options: Any = None
    ) -> list[OrtValue]:
        """As `run`, with the outputs as values on the host."""
        names, types = self._checked(output_names), self._signature.output_types
        results = self._results(input_dict_ort_values, run_options)
        return [OrtValue(results[name], declared=types[name]) for name in names]

    def run_async(
        self,
        output_names: Names,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread runs it, and calls back with the outputs, the data and an error's text."""
        feed = dict(input_feed)
        required = (x.name for x in self.get_inputs() if not x.type.startswith("optional"))
        if missing := [name for name in required if name not in feed]:
            raise of_a_run(InputError(f"the input {missing[0]!r} is missing"))

        def work() -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error) or repr(error)
            try:
                callback(outputs, user_data, message)
            except Exception:  # Nobody reads the future.
                traceback.print_exc()

        self._worker.submit(work)

    def io_binding(self) -> IOBinding:
        """An empty binding, for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """If every output is bound to the device, it does not wait for them."""
        if iobinding._session is not self:
            raise misuse("a binding serves only the session that it was made for")
        if not iobinding._outputs:
            raise misuse("no output is bound")
        on_device = iobinding._has_device_outputs() and not self.model.edition.host
        try:
            self._checked(list(iobinding._outputs))
            results = self._results(iobinding._inputs, run_options, on_device)
            iobinding._deliver(results, self._signature.output_types)
        except Error as error:
            raise also(RuntimeError, error) from None

    def _checked(self, asked: Names) -> Sequence[str]:
        names = self._signature.output_names
        if isinstance(asked, str):
            raise of_a_run(InputError(f"the outputs must be named in a list, as [{asked!r}]"))
        if unknown := [name for name in asked or () if name not in names]:
            raise of_a_run(
                InputError(f"there is no output {unknown[0]!r}; the outputs are {names}")
            )
        return asked or names

    def _results(self, feed: Feed, options: RunOptions | None, on_device: bool = False) -> Feed:
        run: Callable[[], Feed] = partial(self._computed, feed, on_device)
        if self._profile:
            run = partial(self._profile.timed, self.model, run)
        try:
            return options._termination.watch(run) if options else run()
        except Error as error:
            raise of_a_run(error) from None

    def _computed(self, feed: Feed, on_device: bool) -> Feed:
        if not isinstance(feed, Mapping):
            raise InputError(f"run takes a dict of inputs by name, not a {type(feed).__name__}")
        if has_values := OrtValue in map(type, feed.values()):
            feed = {name: self._unwrapped(x) for name, x in feed.items()}
        self._signature.check_overrides(feed)
        results = self.model.run(feed, on_device=on_device)
        if has_values and not on_device:
            return {name: on_host(x) for name, x in results.items()}
        return results

    def _unwrapped(self, given: Any) -> Any:
        contents = given._contents if isinstance(given, OrtValue) else given
        is_here = isinstance(contents, DeviceArray) and contents.device is self.model.device
        return contents if is_here else on_host(contents)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """As `OrtValue.ortvalue_from_shape_and_type`."""
        place = device_type, device_id, vendor_id
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, *place)

    def end_profiling(self) -> str:
        """Writes the profile, and gives its path; or "" if none is being taken."""
        profile, self._profile = self._profile, None
        return (self._write_profile() or "") if profile else ""

    def get_profiling_start_time_ns(self) -> int:
        """Since 1970; or 0 if no profile is being taken."""
        return self._profile.start_ns if self._profile else 0

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run must be given."""
        return list(self._signature.inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the graph's order."""
        return list(self._signature.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return list(self._signature.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        """The file's producer, names and notes."""
        return self._signature.metadata

    def get_session_options(self) -> SessionOptions:
        """A copy of the `sess_options` that it was given."""
        return self._sess_options

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """The host's, for each input."""
        return [host_memory() for _ in self._signature.inputs]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        """The host's, for each output."""
        return [host_memory() for _ in self._signature.output_names]

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        """The session's device, for each input."""
        return [ep_device(self.model.device) for _ in self._signature.inputs]

    def get_providers(self) -> list[str]:
        """anydnn's provider, and the one that every session of onnxruntime's has."""
        return get_available_providers()

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The name of the device and any precision, under anydnn's provider."""
        precision = {"precision": x} if (x := self.model.options.precision) else {}
        return {PROVIDER: {"device": self.model.device.name, **precision}, CPU_PROVIDER: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """It loads the model again if the options of anydnn's provider change."""
        self._choose(providers, provider_options)

    def get_tuning_results(self) -> list[Any]:
        """None of onnxruntime's kind."""
        return []

    def set_tuning_results(self, results: Any, *, error_on_invalid: bool = False) -> None:
        """Results for onnxruntime's kernels are invalid here."""
        if results and error_on_invalid:
            raise refusal("onnxruntime's results of tuning", "it has `tuning_file` for its own")

    def disable_fallback(self) -> None:
        """Nothing to do: a run never moves to another device."""

    def enable_fallback(self) -> None:
        """Nothing to do: a run never moves to another device."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Nothing to do: a run reads whatever is bound at the time."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Nothing to do: they trade other providers' speed for power."""

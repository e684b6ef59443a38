"""IOBinding: inputs and outputs that stay in place from run to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from anydnn.onnx.reading.declarations import NodeArg
from anydnn.onnxruntime.exceptions import misuse
from anydnn.onnxruntime.places import OrtDevice
from anydnn.onnxruntime.refused import refusing
from anydnn.onnxruntime.values import OrtValue, at_address, on_host
from anydnn.runtime import DeviceArray
from anydnn.runtime.faults import settle


class _Session(Protocol):
    def get_inputs(self) -> list[NodeArg]: ...
    def get_overridable_initializers(self) -> list[NodeArg]: ...


class IOBinding:
    """What is bound on the host is read, or written, in each run."""

    def __init__(self, session: _Session) -> None:
        self._session = session
        self._names = [
            x.name for x in session.get_inputs() + session.get_overridable_initializers()
        ]
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._given: set[str] = set()
        """The outputs whose memory is the caller's."""

    get_outputs_as_ortvaluevector = refusing("OrtValueVector")

    def __repr__(self) -> str:
        return f"IOBinding({list(self._inputs)} -> {list(self._outputs)})"

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Anything that `run` takes."""
        if name not in self._names:
            raise misuse(f"there is no input {name!r}; the inputs are {self._names}")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Later updates of the value reach later runs."""
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Memory on the host, which the caller keeps alive, or an OrtValue's `data_ptr`."""
        place = OrtDevice.make(device_type, device_id)
        self.bind_cpu_input(name, at_address(place, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Each run updates the value, which must have the output's type and shape."""
        self._outputs[name] = ortvalue
        self._given.add(name)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """With no address, a run makes the value, on the host or on the session's device."""
        place = OrtDevice.make(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name] = OrtValue(None, place)
            self._given.discard(name)
        elif element_type is None or shape is None:
            raise misuse(f"the output {name!r} has an address, so it needs a type and a shape")
        else:
            self.bind_ortvalue_output(name, at_address(place, element_type, shape, buffer_ptr))

    def clear_binding_inputs(self) -> None:
        """Forgets them all."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Forgets them all."""
        self._outputs.clear()
        self._given.clear()

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound. The next run overwrites those that it fits."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Arrays that belong to the caller."""
        if not all(value._declared or value.has_value() for value in self._outputs.values()):
            raise misuse("the outputs have not been computed yet")
        contents = (on_host(value._contents) for value in self._outputs.values())
        return [None if x is None else x.copy() for x in contents]

    def synchronize_inputs(self) -> None:
        """Nothing to do: a device takes its copies and runs in order."""

    def synchronize_outputs(self) -> None:
        """Waits for those on a device. A bad index in their run is reported now."""
        arrays = [x for v in self._outputs.values() if isinstance(x := v._contents, DeviceArray)]
        for device in {x.device for x in arrays}:
            device.mark().wait()
        for array in arrays:
            settle(array.doubts)

    def _has_device_outputs(self) -> bool:
        return any(value._place.name != "cpu" for value in self._outputs.values())

    def _deliver(self, results: Mapping[str, Any], types: Mapping[str, str]) -> None:
        """If one result does not fit, no output is written."""
        made = {n: OrtValue(results[n], x._place, types[n]) for n, x in self._outputs.items()}
        for name, old in self._outputs.items():
            if name in self._given and not _fits(made[name], old):
                raise misuse(f"the output {name!r} is {made[name]!r}, but is bound to {old!r}")
        for name, new in made.items():
            if _fits(new, self._outputs[name]):
                self._outputs[name].update_inplace(new)
            else:
                self._outputs[name] = new


def _fits(new: OrtValue, old: OrtValue) -> bool:
    if not (new.is_tensor() and old.is_tensor()):
        return False
    return (new._tensor.dtype, new._tensor.shape) == (old._tensor.dtype, old._tensor.shape)

"""Arrays that live on a device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from anydnn.runtime.device import Device
from anydnn.runtime.faults import Doubt, settle
from anydnn.runtime.memory import Memory
from anydnn.runtime.selection import select_device
from anydnn.tensor.dtype import Array, DType
from anydnn.tensor.foreign import host_array
from anydnn.tensor.layout import Format, Layout, PaddingLike


@dataclass(frozen=True, eq=False, slots=True)
class DeviceArray:
    """The kernels that fill it may still be running."""

    device: Device
    layout: Layout
    memory: Memory
    doubts: tuple[Doubt, ...] = ()
    """Of the runs that it comes from. If one met a bad index, reading it raises."""

    @property
    def shape(self) -> tuple[int, ...]:
        """In logical order, whatever the format."""
        return tuple(map(int, self.layout.shape))

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self.layout.dtype

    @property
    def buffer(self) -> Any:
        """Its memory as a pyopencl Buffer, with no copy."""
        return self.memory.lend()

    def numpy(self) -> Array:
        """Waits for the contents, and returns a copy of them in logical order."""
        contents = np.empty([int(size) for size in self.layout.physical_shape], self.dtype)
        self.device.read(self.memory, contents)
        settle(self.doubts)
        return self.layout.unpack(contents)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a device array cannot become a NumPy array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device.name!r})"


def to_device(
    array: ArrayLike,
    device: str | int | Device | None = None,
    *,
    format: str | Format | None = None,
    padding: PaddingLike = None,
) -> DeviceArray:
    """Copies an array to a device. `format` and `padding` describe the buffer there."""
    device, contents = select_device(device), host_array(array)
    layout = Layout.parse(contents.dtype.newbyteorder("="), contents.shape, format, padding)
    memory = device.allocate(int(layout.nbytes))
    device.write(memory, layout.pack(contents))
    return DeviceArray(device, layout, memory)

"""Checks and converts what the caller gives for a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from anydnn.errors import InputError
from anydnn.graph.leaves import Input, Stored
from anydnn.graph.topology import Port
from anydnn.runtime import Device, DeviceArray, Memory
from anydnn.runtime.rooms import Extent
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType
from anydnn.tensor.foreign import host_array

Tensor: TypeAlias = "Array | DeviceArray"
Tensors: TypeAlias = "Mapping[str, Tensor]"


def converted(what: str, data: Any, dtype: DType) -> Array:
    """`data` as `dtype`, where the meaning is plain: floats round, but nothing else may change."""
    if type(data) is np.ndarray and data.dtype == dtype:
        return data
    array = host_array(data, what)
    given = array.dtype.newbyteorder("=")
    # An array of integers where floats belong is more often raw pixels or ids than meant.
    is_literal = isinstance(data, list | tuple | range | int)
    is_plain = dtypes.is_float(given) == dtypes.is_float(dtype) or (
        is_literal and (dtypes.is_float(dtype) or not array.size)
    )
    if given not in dtypes.ALL or not is_plain:
        is_array = array.ndim or hasattr(data, "dtype") or given in dtypes.ALL
        found = array.dtype if is_array else "None" if data is None else f"a {type(data).__name__}"
        raise InputError(f"{what} must be {dtype}, but it is {found}")
    with np.errstate(over="ignore"):
        result = array.astype(dtype, copy=False)
    lost = np.isinf(result) & ~np.isinf(array) if dtypes.is_float(dtype) else result != array
    if lost.any():
        raise InputError(
            f"{what} must be {dtype}, which cannot hold its value {array[lost].flat[0]}"
        )
    return result


def check_names(ports: Sequence[Port], given: Mapping[str, Any]) -> None:
    if not isinstance(given, Mapping):
        raise InputError(
            f"expected a dict from input names to arrays, got a {type(given).__name__}"
        )
    names = [port.name for port in ports]
    if given.keys() == set(names):
        return
    unknown, missing = [n for n in given if n not in names], [n for n in names if n not in given]
    if unknown:
        raise InputError(f"there is no input {unknown[0]!r}; the inputs are {names}")
    if missing:
        raise InputError(f"the input {missing[0]!r} is missing; the inputs are {names}")


def elsewhere(name: str, array: DeviceArray, device: Device) -> InputError:
    return InputError(f"the input {name!r} is on {array.device!r}, but this runs on {device!r}")


def checked_feed(
    ports: Sequence[Port], feed: Mapping[str, Any], device: Device
) -> dict[str, Tensor]:
    """An optimiser's has hundreds of inputs, so one that is plainly right costs a single test."""
    names = [port.name for port in ports]
    if type(feed) is not dict or list(feed) != names:
        check_names(ports, feed)
        feed = {name: feed[name] for name in names}
    tensors = feed.copy()
    for port, x in zip(ports, feed.values(), strict=True):
        if type(x) is DeviceArray and x.device is device and x.layout.dtype is port.dtype:
            continue
        if not isinstance(x, DeviceArray):
            tensors[port.name] = converted(f"the input {port.name!r}", x, port.dtype)
        elif x.device is not device:
            raise elsewhere(port.name, x, device)
        elif x.dtype != port.dtype:
            raise InputError(f"the input {port.name!r} must be {port.dtype}, but it is {x.dtype}")
    return tensors


def stand_ins(ports: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> Tensors:
    """Inputs that take up no memory. Sizes that come from their values steer the choice of
    kernels, so scales and masks are 1, and lengths are full."""
    check_names(ports, shapes)
    longest = max((shape[1] for shape in shapes.values() if len(shape) > 1), default=0)

    def number(port: Port) -> Array:
        is_length = "length" in port.name and len(shapes[port.name]) == 1
        is_one = dtypes.is_float(port.dtype) or "mask" in port.name
        return np.array(longest if is_length else is_one).astype(port.dtype)

    return {port.name: np.broadcast_to(number(port), shapes[port.name]) for port in ports}


def uploaded(ports: Sequence[Port], tensors: Tensors, device: Device) -> dict[str, Memory | Extent]:
    memories = {name: x.place for name, x in tensors.items() if type(x) is DeviceArray}
    for port in ports if len(memories) < len(ports) else ():
        if not isinstance(x := tensors[port.name], DeviceArray):
            contents = port.layout(x.shape).pack(x)
            memories[port.name] = memory = device.allocate(contents.nbytes)
            device.write(memory, contents)
    return memories


def leaf_contents(tensors: Tensors, variable: Callable[[str], Array]) -> Callable[[Stored], Array]:
    """What NumPy's evaluator asks for."""
    return lambda x: np.asarray(tensors[x.name]) if isinstance(x, Input) else variable(x.name)


def dimension_names(port: Port, rank: int) -> list[int | str]:
    """The declared shape, with a name of its own for each dimension that has none."""
    declared = [None] * rank if port.shape is None else port.shape
    return [f"{port.name}[{axis}]" if size is None else size for axis, size in enumerate(declared)]


def _fits(declared: Sequence[int | str], shape: Sequence[int]) -> bool:
    return len(declared) == len(shape) and all(
        isinstance(wanted, str) or wanted == size
        for wanted, size in zip(declared, shape, strict=True)
    )


def _advice(declared: Sequence[int | str], shape: Sequence[int]) -> str:
    """For the two usual slips: a sample that is no batch, and channels at the other end."""
    is_sample = len(shape) == len(declared) - 1
    batch = (1, *shape) if is_sample else tuple(shape)
    fixes = {"": batch}
    if len(batch) == 4:
        b, first, second, third = batch
        fixes[".transpose(0, 3, 1, 2)"] = b, third, first, second
        fixes[".transpose(0, 2, 3, 1)"] = b, second, third, first
    fitting = [fix for fix, fixed in fixes.items() if _fits(declared, fixed)]
    return f"; x{'[None]' * is_sample}{fitting[0]} would fit" if fitting else ""


def _misfit(port: Port, shape: Sequence[int]) -> InputError:
    return InputError(
        f"the input {port.name!r} must have the shape {port.shape}, but it has {shape}"
        + _advice(dimension_names(port, len(shape)), shape)
    )


def dimensions(ports: Sequence[Port], tensors: Tensors) -> dict[str, int]:
    """Each named dimension's size. It calls nothing, since a decoder's every token needs it."""
    first_seen: dict[str, tuple[int, int, str]] = {}
    checked = set()
    for port in ports:
        x = tensors[port.name]
        shape: Any = x.layout.shape if type(x) is DeviceArray else x.shape
        if (port.shape, shape) in checked:  # as all the caches but the first are
            continue
        declared = (None,) * len(shape) if port.shape is None else port.shape
        if None not in declared:
            checked.add((declared, shape))
        if len(declared) != len(shape):
            raise _misfit(port, shape)
        for axis, size in enumerate(shape):
            name = f"{port.name}[{axis}]" if declared[axis] is None else declared[axis]
            if not isinstance(name, str):
                if name != size:
                    raise _misfit(port, shape)
            elif (first := first_seen.setdefault(name, here := (size, axis, port.name)))[0] != size:
                places = ("{} on axis {} of the input {!r}".format(*x) for x in (first, here))
                raise InputError(f"the dimension {name!r} is {', but '.join(places)}")
    return {name: size for name, (size, _, _) in first_seen.items()}

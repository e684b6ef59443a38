"""Checks and converts what the caller gives for a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from anydnn.errors import InputError
from anydnn.graph.topology import Port
from anydnn.runtime import Device, DeviceArray
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType

Tensor: TypeAlias = "Array | DeviceArray"
Shapes: TypeAlias = "Mapping[str, tuple[int, ...]]"


def converted(what: str, data: Any, dtype: DType) -> Array:
    """`data` as `dtype`, where the meaning is plain: floats round, but nothing else may change."""
    if type(data) is np.ndarray and data.dtype == dtype:
        return data
    try:
        array = np.asarray(data)
    except (ValueError, TypeError) as error:
        raise InputError(f"{what} must be an array of {dtype}: {error}") from None
    given = array.dtype.newbyteorder("=")
    # An array of integers where floats belong is more often raw pixels or ids than meant.
    is_literal = not hasattr(data, "dtype")
    is_plain = dtypes.is_float(given) == dtypes.is_float(dtype) or (
        is_literal and (dtypes.is_float(dtype) or not array.size)
    )
    if given not in dtypes.ALL or not is_plain:
        raise InputError(f"{what} must be {dtype}, but it is {array.dtype}")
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
    unknown, missing = [n for n in given if n not in names], [n for n in names if n not in given]
    if unknown:
        raise InputError(f"there is no input {unknown[0]!r}; the inputs are {names}")
    if missing:
        raise InputError(f"the input {missing[0]!r} is missing; the inputs are {names}")


def checked_feed(
    ports: Sequence[Port], feed: Mapping[str, Any], device: Device
) -> dict[str, Tensor]:
    check_names(ports, feed)
    tensors: dict[str, Tensor] = {}
    for port in ports:
        data = feed[port.name]
        if not isinstance(data, DeviceArray):
            data = converted(f"the input {port.name!r}", data, port.dtype)
        elif data.device is not device:
            raise InputError(
                f"the input {port.name!r} is on {data.device!r}, but this runs on {device!r}"
            )
        elif data.dtype != port.dtype:
            raise InputError(
                f"the input {port.name!r} must be {port.dtype}, but it is {data.dtype}"
            )
        tensors[port.name] = data
    return tensors


def dimension_names(port: Port, rank: int) -> list[int | str]:
    """The declared shape, with a name of its own for each dimension that has none."""
    declared = [None] * rank if port.shape is None else port.shape
    return [f"{port.name}[{axis}]" if size is None else size for axis, size in enumerate(declared)]


def dimensions(ports: Sequence[Port], shapes: Shapes) -> dict[str, int]:
    """The size of each named dimension."""
    sizes: dict[str, int] = {}
    first_seen: dict[str, str] = {}
    for port in ports:
        shape = shapes[port.name]
        declared = dimension_names(port, len(shape))
        if len(declared) != len(shape) or any(
            isinstance(wanted, int) and wanted != size
            for wanted, size in zip(declared, shape, strict=True)
        ):
            raise InputError(
                f"the input {port.name!r} must have the shape {port.shape}, but it has {shape}"
            )
        for axis, (name, size) in enumerate(zip(declared, shape, strict=True)):
            if isinstance(name, str):
                where = f"{size} on axis {axis} of the input {port.name!r}"
                if sizes.setdefault(name, size) != size:
                    raise InputError(f"the dimension {name!r} is {first_seen[name]}, but {where}")
                first_seen.setdefault(name, where)
    return sizes

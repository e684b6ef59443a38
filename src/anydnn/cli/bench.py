"""`anydnn bench`"""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Annotated

import numpy as np
import typer

from anydnn.cli import options
from anydnn.cli.files import read_inputs
from anydnn.cli.printing import device_record, format_bytes, print_json, print_table
from anydnn.errors import InputError
from anydnn.onnx import Model
from anydnn.runtime import DeviceArray, to_device
from anydnn.tensor.dtype import Array, DType, is_float

_WARM_UP_RUNS = 2


def bench(
    source: options.ModelArgument,
    inputs: options.InputsArgument = None,
    dimensions: Annotated[
        list[str] | None,
        typer.Option(
            "--dim", metavar="NAME=SIZE", help="The size of a named dimension. Default: 1."
        ),
    ] = None,
    runs: Annotated[int, typer.Option("--runs", "-n", min=1, help="How many runs to time.")] = 20,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    portable: options.PortableOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Time a model, with its inputs already on the device. Inputs not given are made up."""
    sizes = dict(map(_parse_dimension, dimensions or []))
    start = perf_counter()
    model = options.load_model(source, device, precision, portable)
    load_seconds = perf_counter() - start
    given = read_inputs(inputs or [], [port.name for port in model.inputs])
    arrays = given | _made_up_inputs(model, given, sizes)

    start = perf_counter()
    model.run(arrays)
    first_seconds = perf_counter() - start
    types = {port.name: port.dtype for port in model.inputs}
    feed = {n: to_device(np.asarray(a, types.get(n)), model.device) for n, a in arrays.items()}
    times = [_milliseconds(model, feed) for _ in range(_WARM_UP_RUNS + runs)][_WARM_UP_RUNS:]

    stats, median = model.stats, statistics.median(times)
    if as_json:
        record = {
            "device": device_record(model.device),
            "inputs": {name: list(array.shape) for name, array in arrays.items()},
            "load_seconds": load_seconds,
            "first_run_seconds": first_seconds,
            "runs": runs,
            "median_ms": median,
            "min_ms": min(times),
            "max_ms": max(times),
            "kernels": stats.kernels,
            "builds": stats.builds,
            "peak_bytes": stats.peak_bytes,
        }
        print_json(record)
        return
    rows = [
        *(("input", f"{name} {list(array.shape)}") for name, array in arrays.items()),
        ("load", f"{load_seconds:.2f} s"),
        ("first run", f"{first_seconds:.2f} s, with {stats.builds} kernels built"),
        ("median", f"{median:.3f} ms ({min(times):.3f} to {max(times):.3f} over {runs} runs)"),
        ("launches", stats.kernels),
        ("device memory", format_bytes(stats.peak_bytes)),
    ]
    print_table(("device", f"{model.device.name} ({model.device.driver})"), rows)


def _parse_dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise typer.BadParameter(f"{text!r} is not of the form batch=8", param_hint="--dim")
    return name, int(size)


def _made_up_inputs(
    model: Model, given: Mapping[str, Array], sizes: Mapping[str, int]
) -> dict[str, Array]:
    """Floats are seeded noise. Integers are 1, which suits an index, a mask and a size alike."""
    names = {size for port in model.inputs for size in port.shape or () if isinstance(size, str)}
    if unknown := sizes.keys() - names:
        raise InputError(f"the model has the dimensions {sorted(names)}, not {min(unknown)!r}")
    known: dict[object, int] = {}
    for port in model.inputs:
        if port.name in given:
            pairs = zip(port.shape or (), given[port.name].shape, strict=False)
            known |= {name: size for name, size in pairs if name in names}
    known |= sizes.items()

    random, arrays = np.random.default_rng(0), {}
    for port in (port for port in model.inputs if port.name not in given):
        if port.shape is None:
            raise InputError(f"the input {port.name!r} declares no shape, so give it as a file")
        shape = [size if isinstance(size, int) else known.get(size, 1) for size in port.shape]
        arrays[port.name] = _made_up(port.name, shape, np.dtype(port.dtype), random)
    return arrays


def _made_up(name: str, shape: Sequence[int], dtype: DType, random: np.random.Generator) -> Array:
    try:
        if is_float(dtype):
            return random.standard_normal(shape, np.float32).astype(dtype, copy=False)
        return np.ones(shape, dtype)
    except (MemoryError, ValueError):
        raise InputError(f"the input {name!r} is too large to make, at {list(shape)}") from None


def _milliseconds(model: Model, feed: Mapping[str, DeviceArray]) -> float:
    start = perf_counter()
    model.run(feed)
    model.device.synchronize()
    return (perf_counter() - start) * 1e3

"""`anydnn bench`"""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from time import perf_counter
from typing import Annotated

import numpy as np
import typer

from anydnn.cli import options
from anydnn.cli.feeds import example_feed
from anydnn.cli.printing import device_record, device_title, format_bytes, print_json, print_table
from anydnn.onnx import Model, load
from anydnn.runtime import to_device
from anydnn.tensor.dtype import Array

_WARM_UP_RUNS = 2

RunsOption = Annotated[int, typer.Option("--runs", "-n", min=1, help="How many runs to time.")]


def bench(
    source: options.ModelArgument,
    inputs: options.InputsArgument = None,
    dimensions: options.DimensionsOption = None,
    runs: RunsOption = 20,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    keep_float32: options.KeepOption = None,
    portable: options.PortableOption = False,
    tuning_file: options.TuningFileOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Time a model, with its inputs already on the device. Inputs not given are made up."""
    sizes = options.dimensions(dimensions)
    start = perf_counter()
    chosen = options.for_load(device, precision, portable, keep_float32)
    model = load(source, **chosen, tuning_file=tuning_file)
    load_seconds = perf_counter() - start
    arrays = example_feed(model, inputs or [], sizes)

    start = perf_counter()
    model.run(arrays)
    first_seconds = perf_counter() - start
    times = milliseconds(model, arrays, runs)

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
    print_table(("device", device_title(model.device)), rows)


def milliseconds(model: Model, arrays: Mapping[str, Array], runs: int) -> list[float]:
    types = {port.name: port.dtype for port in model.inputs}
    feed = {n: to_device(np.asarray(a, types.get(n)), model.device) for n, a in arrays.items()}
    times = []
    for _ in range(_WARM_UP_RUNS + runs):
        start = perf_counter()
        model.run(feed)
        model.device.synchronize()
        times.append((perf_counter() - start) * 1e3)
    return times[_WARM_UP_RUNS:]

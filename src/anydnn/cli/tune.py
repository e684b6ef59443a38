"""`anydnn tune`"""

from __future__ import annotations

import os
import statistics
from typing import Annotated

import typer

from anydnn.cli import options
from anydnn.cli.bench import RunsOption, milliseconds
from anydnn.cli.feeds import example_feed
from anydnn.cli.printing import device_record, device_title, print_facts, print_json
from anydnn.errors import InputError
from anydnn.network.options import USUAL_TUNING_SECONDS
from anydnn.network.tuning_file import TuningFile
from anydnn.onnx import load


def tune(
    source: options.ModelArgument,
    inputs: options.InputsArgument = None,
    dimensions: options.DimensionsOption = None,
    seconds: Annotated[float, typer.Option(min=0, help="The time budget.")] = USUAL_TUNING_SECONDS,
    tuning_file: options.TuningFileOption = None,
    runs: RunsOption = 20,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    keep_float32: options.KeepOption = None,
    portable: options.PortableOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Find the fastest kernels for these sizes on this device. Later runs use them unasked."""
    sizes = options.dimensions(dimensions)
    chosen = options.for_load(device, precision, portable, keep_float32)
    earlier = tuning_file if tuning_file and os.path.exists(tuning_file) else None  # noqa: PTH110
    model = load(source, **chosen, tuning_file=earlier)
    if model.device.kind == "reference":
        raise InputError("the reference device has no kernels to tune")
    feed = example_feed(model, inputs or [], sizes)
    model.run(feed)
    before = statistics.median(milliseconds(model, feed, runs))
    model = load(source, **chosen, tune=seconds, tuning_file=tuning_file)
    after = statistics.median(milliseconds(model, feed, runs))
    shapes = {name: list(x.shape) for name, x in feed.items()}
    path = TuningFile(model.device, tuning_file).path
    if as_json:
        times = {"before_ms": before, "after_ms": after, "tuned": model.tuned, "file": str(path)}
        print_json({"device": device_record(model.device), "inputs": shapes, **times})
        return
    print_facts(
        [
            ("device", device_title(model.device)),
            *(("input", f"{name} {shape}") for name, shape in shapes.items()),
            ("before", f"{before:.3f} ms"),
            ("after", f"{after:.3f} ms"),
            ("kernels tuned", len(model.tuned)),
            ("kept in", path),
        ]
    )

"""`anydnn prepare`"""

from __future__ import annotations

from typing import Annotated

import typer

from anydnn.cli import options
from anydnn.cli.feeds import declared_shapes
from anydnn.cli.printing import device_record, device_title, print_facts, print_json
from anydnn.errors import InputError, UnsupportedError
from anydnn.onnx import load


def prepare(
    source: options.ModelArgument,
    dimensions: Annotated[
        list[str] | None,
        typer.Option("--dim", metavar="NAME=SIZE", help="Fix a dimension. The others vary."),
    ] = None,
    tuning_file: options.TuningFileOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    keep_float32: options.KeepOption = None,
    portable: options.PortableOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Compile a model into the cache, so that later processes start at once."""
    sizes = options.dimensions(dimensions)
    chosen = options.for_load(device, precision, portable, keep_float32)
    model = load(source, **chosen, tuning_file=tuning_file)
    if not model.has_plain_inputs:
        raise UnsupportedError("a model with strings, sequences or optionals is compiled by a run")
    if unranked := [port.name for port in model.inputs if port.shape is None]:
        raise InputError(f"the input {unranked[0]!r} declares no shape, so only a run can compile")
    shapes = {
        name: [sizes.get(size, size) if isinstance(size, str) else size for size in shape]
        for name, shape in declared_shapes(model, sizes).items()
    }
    if error := model.runner.prepare(shapes):
        raise InputError(f"{error}\nThe model fits none of the sizes tried: fix some with --dim.")
    counts = {"programs": model.stats.compilations, "kernels": model.stats.builds}
    if as_json:
        print_json({"device": device_record(model.device), "inputs": shapes, **counts})
        return
    print_facts(
        [
            ("device", device_title(model.device)),
            *(("input", f"{name} {shape}") for name, shape in shapes.items()),
            *((f"new {what}", count) for what, count in counts.items()),
        ]
    )

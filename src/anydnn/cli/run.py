"""`anydnn run`"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from anydnn.cli import options
from anydnn.cli.files import read_inputs, write_outputs
from anydnn.cli.printing import device_record, print_json, print_table
from anydnn.errors import InputError
from anydnn.tensor.dtype import Array, is_float

_STATISTICS = ("min", "mean", "max")


def run(
    source: options.ModelArgument,
    inputs: options.InputsArgument = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Save the outputs as .npz, or the only one as .npy."),
    ] = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    portable: options.PortableOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Run a model once, and summarise its outputs."""
    if output and output.suffix not in (".npy", ".npz"):
        raise typer.BadParameter("it must end in .npy or .npz", param_hint="--output")
    model = options.load_model(source, device, precision, portable)
    if output and output.suffix == ".npy" and len(model.outputs) > 1:
        raise InputError(f"the model has {len(model.outputs)} outputs, so they need a .npz file")
    results = model.run(read_inputs(inputs or [], [port.name for port in model.inputs]))
    if output:
        write_outputs(output, results)

    summaries = [_summary(name, array) for name, array in results.items()]
    if as_json:
        print_json({"device": device_record(model.device), "outputs": summaries})
        return
    print(f"{model.device.name} ({model.device.driver})\n")
    headers = ("output", "type", "shape", *_STATISTICS, "not finite")
    print_table(headers, ([_cell(value) for value in item.values()] for item in summaries))
    if output:
        print(f"\nSaved to {output}")


def _summary(name: str, array: Array) -> dict[str, object]:
    """The statistics are of the finite elements, and None if there are none."""
    finite = array[np.isfinite(array)].astype(np.float64) if is_float(array.dtype) else array
    values = {key: getattr(finite, key)().item() if finite.size else None for key in _STATISTICS}
    return {
        "name": name,
        "dtype": str(array.dtype),
        "shape": list(array.shape),
        **{key: None if v is None or math.isinf(v) else v for key, v in values.items()},
        "not_finite": array.size - finite.size,
    }


def _cell(value: object) -> object:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else value

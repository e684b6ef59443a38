"""`anydnn run`"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import islice, zip_longest
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from anydnn.cli import options
from anydnn.cli.classes import Ranking, class_rows
from anydnn.cli.feeds import image_paths
from anydnn.cli.files import check_spares_inputs, read_inputs, write_outputs
from anydnn.cli.printing import (
    device_record,
    device_title,
    print_facts,
    print_json,
    print_table,
    printable,
)
from anydnn.cli.texts import run_on_texts
from anydnn.errors import InputError
from anydnn.images import Preprocessing, preprocessing_of
from anydnn.onnx import Model, load
from anydnn.progress import progress
from anydnn.tensor.dtype import Array, is_float
from anydnn.text.locating import located
from anydnn.text.settings import Keywords

_STATISTICS = ("min", "mean", "max")


def run(
    source: options.ModelArgument,
    inputs: options.InputsArgument = None,
    text: Annotated[
        list[str] | None,
        typer.Option(help="A text to continue, classify or embed. May be repeated."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Save the outputs as .npz, or the only one as .npy."),
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to show for each input.")] = 5,
    labels: Annotated[
        Path | None, typer.Option(help="The classes' names: lines of text, CSV, JSON or YAML.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Images in each run.")] = 8,
    image_size: options.SizeOption = None,
    resize: options.ResizeOption = None,
    stretch: options.StretchOption = None,
    mean: options.MeanOption = "",
    std: options.StdOption = "",
    bgr: options.BgrOption = None,
    variant: options.VariantOption = None,
    max_tokens: options.MaxTokensOption = None,
    temperature: options.TemperatureOption = None,
    seed: options.SeedOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    keep_float32: options.KeepOption = None,
    portable: options.PortableOption = False,
    tuning_file: options.TuningFileOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Run a model on images, texts or arrays.

    Preprocessing and labels come from the options, else from the model's metadata, else from a
    preprocessor_config.json and a config.json beside it.
    """
    if output and output.suffix not in (".npy", ".npz"):
        raise typer.BadParameter("it must end in .npy or .npz", param_hint="--output")
    if text and inputs:
        raise typer.BadParameter("it goes with no other input; quote it", param_hint="--text")
    settings = options.image_settings(image_size, resize, mean, std, bgr, stretch)
    inputs = inputs or []
    paths = image_paths(inputs)
    chosen = options.for_load(device, precision, portable, keep_float32)
    model = load(located(source, variant), **chosen, tuning_file=tuning_file)
    check_spares_inputs(output, model, [*inputs, *paths, labels, tuning_file])
    if text:
        keywords = Keywords(max_tokens=max_tokens, temperature=temperature, seed=seed)
        run_on_texts(model, text, keywords, labels, top, output, as_json)
        return
    if output and output.suffix == ".npy" and len(model.outputs) > 1:
        raise InputError(f"the model has {len(model.outputs)} outputs, so they need a .npz file")
    facts = {"device": device_title(model.device)}
    record: dict[str, Any] = {"device": device_record(model.device)}
    unreadable: list[str] = []
    table: tuple[Sequence[str], Sequence[Sequence[str]]] | None = None
    if paths:
        preprocessing, classes = preprocessing_of(model, **settings), Ranking(model, labels)
        read, results = _run_on_images(model, preprocessing, paths, batch_size, unreadable)
        first = next(iter(results.values()))
        ranked = [] if classes.are_numbers else classes.rank(first, top)
        facts["preprocessing"] = f"{preprocessing} ({preprocessing.origin})"
        facts |= {"labels": classes.origin} if ranked else {}
        record |= {
            "preprocessing": asdict(preprocessing),
            "images": [
                {"file": str(path), "classes": best} for path, best in zip_longest(read, ranked)
            ],
            "unreadable": unreadable,
        }
        if classes.are_numbers:
            table = classes.numbers(record["images"], "file", first)
        elif ranked:
            table = ("image", "probability", "class"), [*class_rows(record["images"], "file")]
    else:
        results = model.run(read_inputs(inputs, [port.name for port in model.inputs]))
    arrays = dict(_arrays_in(results))
    if output:
        write_outputs(output, arrays)

    record["outputs"] = [_summary(name, array) for name, array in arrays.items()]
    if as_json:
        print_json(record)
    else:
        print_facts(facts.items())
        print()
        if table:
            print_table(*table)
        else:
            headers = ("output", "type", "shape", *_STATISTICS, "not finite")
            print_table(headers, (list(map(_cell, item.values())) for item in record["outputs"]))
        if output:
            print(f"\nSaved to {printable(str(output))}")
    if unreadable:
        raise InputError("\n".join(unreadable))


def _run_on_images(
    model: Model,
    preprocessing: Preprocessing,
    paths: Sequence[Path],
    batch_size: int,
    unreadable: list[str],
) -> tuple[list[Path], dict[str, Any]]:
    """The files that could be read, and each output with a row for each of them."""
    read: list[Path] = []

    def samples(advance: Callable[[int], None]) -> Iterator[Array]:
        for path in paths:
            try:
                yield preprocessing.read([path])
                read.append(path)
            except InputError as error:
                unreadable.append(str(error))
            advance(1)

    port = model.inputs[0]
    fixed = (port.shape or (None,))[0]
    size = fixed if isinstance(fixed, int) else min(batch_size, len(paths))
    parts: dict[str, list[Array]] = {}
    with progress("running", len(paths)) as advance:
        supply = samples(advance)
        while batch := list(islice(supply, size)):
            # The last batch is filled up, so that one program serves them all.
            filled = np.concatenate(batch + batch[-1:] * (size - len(batch)))
            for name, result in _arrays_in(model.run({port.name: filled})):
                is_by_image = result.shape[:1] == (size,)
                parts.setdefault(name, []).append(result[: len(batch)] if is_by_image else result)
    if not read:
        raise InputError("\n".join(unreadable))
    try:
        return read, {n: x[0] if len(x) == 1 else np.concatenate(x) for n, x in parts.items()}
    except ValueError:
        raise InputError("the outputs of different batches do not stack; give one image") from None


def _arrays_in(results: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """A sequence gives an array for each element, and an empty optional gives none.

    Maps give a column for each key.
    """
    for name, result in results.items():
        if isinstance(result, list) and result and isinstance(result[0], dict):
            yield from ((f"{name}[{k}]", np.array([x[k] for x in result])) for k in result[0])
        elif isinstance(result, list):
            yield from ((f"{name}[{n}]", np.asarray(x)) for n, x in enumerate(result))
        elif result is not None:
            yield name, result.astype(str) if result.dtype == object else result


def _summary(name: str, array: Array) -> dict[str, object]:
    """The statistics are of the finite elements, and None if there are none."""
    finite = array[np.isfinite(array)].astype(np.float64) if is_float(array.dtype) else array
    has_numbers = finite.size and finite.dtype.kind in "biuf"
    values = {key: getattr(finite, key)().item() if has_numbers else None for key in _STATISTICS}
    return {
        "name": name,
        "dtype": str(array.dtype),
        "shape": list(array.shape),
        **{key: None if v is None or math.isinf(v) else v for key, v in values.items()},
        "not_finite": array.size - finite.size,
    }


def _cell(value: object) -> object:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else value

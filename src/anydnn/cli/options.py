"""The arguments and options that several commands share."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from anydnn.runtime import Device

Precision = StrEnum("Precision", ["float16", "bfloat16", "tf32"])

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://owner/repo/path.onnx.")
]
InputsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[INPUT]...",
        help="Images or folders of them; or NAME=FILE.npy, FILE.npy in the model's order, "
        "or FILE.npz with arrays by name.",
    ),
]
DimensionsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--dim",
        metavar="NAME=SIZE",
        help="The size of a named dimension in made-up inputs. Default: 1, or an image's usual.",
    ),
]
DeviceOption = Annotated[
    str | None,
    typer.Option("--device", "-d", help="A kind, an index or part of a name. Default: the best."),
]
PrecisionOption = Annotated[
    Precision | None,
    typer.Option("--precision", help="Store and multiply in 16 bits, or multiply as TF32."),
]
PortableOption = Annotated[
    bool, typer.Option("--portable", help="Use only the plain OpenCL C 1.2 GPU kernels.")
]
KeepOption = Annotated[
    list[str] | None,
    typer.Option(
        "--keep-float32",
        metavar="NODE",
        help="A node, or a pattern for nodes, that --precision leaves alone. May be repeated.",
    ),
]
TuningFileOption = Annotated[
    Path | None,
    typer.Option("--tuning-file", help="The file of tuning results, in place of the cache's."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
VariantOption = Annotated[
    str | None, typer.Option(help="Which of a folder's files: q4 picks model_q4.onnx.")
]
MaxTokensOption = Annotated[int | None, typer.Option(min=1, help="The most tokens to generate.")]
TemperatureOption = Annotated[
    float | None, typer.Option(min=0, help="0 always takes the likeliest token.")
]
SeedOption = Annotated[int | None, typer.Option(min=0, help="Makes sampled text repeatable.")]

# Each of these defaults to what the model's metadata or the files beside it say.
SizeOption = Annotated[
    int | None, typer.Option("--image-size", min=1, help="The side of the central crop.")
]
ResizeOption = Annotated[
    int | None, typer.Option("--resize", min=1, help="The shorter side before the crop.")
]
MeanOption = Annotated[str, typer.Option(metavar="R,G,B", help="Of pixels from 0 to 1.")]
StdOption = Annotated[str, typer.Option(metavar="R,G,B", help="Of pixels from 0 to 1.")]
BgrOption = Annotated[bool | None, typer.Option("--bgr/--rgb", help="The order of the channels.")]
StretchOption = Annotated[
    bool | None, typer.Option("--stretch/--crop", help="Whether resizing may change proportions.")
]


def image_settings(
    size: int | None,
    resize: int | None,
    mean: str,
    std: str,
    bgr: bool | None,
    stretch: bool | None,
) -> dict[str, Any]:
    """The keywords for `preprocessing_of`."""
    statistics = {"mean": _numbers(mean, "--mean"), "std": _numbers(std, "--std")}
    keeps = None if stretch is None else not stretch
    return {"size": size, "resize": resize, "bgr": bgr, "keep_proportions": keeps, **statistics}


def _numbers(text: str, option: str) -> list[float]:
    try:
        return [float(number) for number in text.strip("[]()").split(",")] if text else []
    except ValueError:
        raise typer.BadParameter("it must be numbers between commas", param_hint=option) from None


def dimensions(given: list[str] | None) -> dict[str, int]:
    sizes = {}
    for text in given or ():
        name, _, size = text.rpartition("=")
        if not name or not size.isdecimal():
            raise typer.BadParameter(f"{text!r} is not of the form batch=8", param_hint="--dim")
        sizes[name] = int(size)
    return sizes


def for_load(
    device: Device | str | None, precision: Precision | None, portable: bool, keep: list[str] | None
) -> dict[str, Any]:
    """The keywords for `load`."""
    narrowing = {"precision": precision and precision.value, "keep_float32": keep or ()}
    return {"device": device, "portable": portable, **narrowing}

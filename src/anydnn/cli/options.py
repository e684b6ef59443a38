"""The arguments and options that several commands share."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated

import typer

from anydnn.onnx import Model, load


class Precision(StrEnum):
    float16 = "float16"
    bfloat16 = "bfloat16"


ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://owner/repo/path.onnx.")
]
InputsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[INPUT]...",
        help="NAME=FILE.npy, FILE.npy in the model's order, or FILE.npz with arrays by name.",
    ),
]
DeviceOption = Annotated[
    str | None,
    typer.Option("--device", "-d", help="A kind, an index or part of a name. Default: the best."),
]
PrecisionOption = Annotated[
    Precision | None, typer.Option("--precision", help="Store and multiply in 16 bits.")
]
PortableOption = Annotated[
    bool, typer.Option("--portable", help="Use only the plain OpenCL C 1.2 GPU kernels.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def load_model(
    source: str, device: str | None, precision: Precision | None, portable: bool
) -> Model:
    return load(
        source, device=device, precision=precision.value if precision else None, portable=portable
    )

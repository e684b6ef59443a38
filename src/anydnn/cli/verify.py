"""`anydnn verify`"""

from __future__ import annotations

import math
import shlex
from dataclasses import asdict
from typing import Annotated, Any

import typer

from anydnn import report
from anydnn.cli import options
from anydnn.cli.feeds import example_feed
from anydnn.cli.printing import (
    device_record,
    device_title,
    print_facts,
    print_json,
    print_table,
    printable,
)
from anydnn.onnx import load
from anydnn.report.verification import Agreement


def verify(
    source: options.ModelArgument,
    inputs: options.InputsArgument = None,
    dimensions: options.DimensionsOption = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0, help="For the relative error. Default: 1e-4, float16 0.02, bfloat16 0.1."
        ),
    ] = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    keep_float32: options.KeepOption = None,
    portable: options.PortableOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Compare the device with the NumPy reference.

    If an output differs, it names the first node that diverges and exits with 1.
    Inputs not given are made up.
    """
    sizes = options.dimensions(dimensions)
    feed = example_feed(load(source, device="reference"), inputs or [], sizes)
    chosen = options.for_load(device, precision, portable, keep_float32)
    verdict = report.verify(source, feed, tolerance=tolerance, **chosen)
    if as_json:
        print_json(_as_json(verdict))
    else:
        shapes = (("input", f"{name} {list(x.shape)}") for name, x in feed.items())
        print_facts([("device", device_title(verdict.device)), *shapes])
        _print(verdict)
    raise typer.Exit(0 if verdict.agrees else 1)


def _as_json(verdict: Agreement) -> dict[str, Any]:
    """JSON has no infinity, so such an error is null."""
    first = verdict.first_divergence
    return {
        "device": device_record(verdict.device),
        "agrees": verdict.agrees,
        "tolerance": verdict.tolerance,
        "errors": {name: _finite(error) for name, error in verdict.errors.items()},
        "first_divergence": first and asdict(first) | {"error": _finite(first.error)},
        "overflows": verdict.overflows,
        "keep_float32": verdict.remedy,
    }


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _error(error: float) -> str:
    return f"{error:.2g}" if math.isfinite(error) else "infinite"


def _print(verdict: Agreement) -> None:
    print()
    print_table(("output", "relative error"), ((n, _error(x)) for n, x in verdict.errors.items()))
    word = "agrees with" if verdict.agrees else "differs from"
    print(f"\nThe device {word} the reference, at a tolerance of {verdict.tolerance:g}.")
    if first := verdict.first_divergence:
        print(
            f"The first node to diverge is {printable(f'{first.type} {first.node!r}')}, "
            f"with an error of {_error(first.error)} (kernel: {first.kernel})."
        )
        if first.only_when_fused:
            print("It is right when every node's value is stored, so the fault lies in fusion.")
    if verdict.overflows:
        print()
        rows = ((name, f"{peak:.3g}") for name, peak in verdict.overflows.items())
        print_table(("overflows float16", "largest magnitude"), rows)
    if verdict.remedy:
        words = (word for name in verdict.remedy for word in ("--keep-float32", name))
        print(f"\nThe outputs agree with: {printable(shlex.join(words))}")
    elif verdict.overflows and not verdict.agrees:
        print("\nKeeping these in float32 is not enough. Try --precision bfloat16.")

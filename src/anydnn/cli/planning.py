"""`anydnn inspect --target`: plans for a GPU that is not there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from anydnn.cli.printing import print_table, printable
from anydnn.errors import InputError, UnsupportedError
from anydnn.files import replacing
from anydnn.onnx import Model
from anydnn.program import Source, translation_unit
from anydnn.runtime.absent import AbsentDevice


def planned(model: Model, feed: Mapping[str, Any], folder: Path | None) -> dict[str, Any]:
    """The model's device is an absent one."""
    device = model.device
    assert isinstance(device, AbsentDevice)
    model.prepare({name: x.shape for name, x in feed.items()})
    if not model.runner.inspection:
        raise UnsupportedError("a model with nodes on the host is planned only by a run")
    if folder:
        _write(device.sources, folder)
    launches = Counter(kernel["kernel"] for kernel in model.plan()["kernels"])
    sources = Counter(source.template for source in device.sources)
    return {
        "family": device.target.family,
        "device": device.name,
        "instructions": [x.title for x in device.target.matrix_instructions],
        "templates": {
            name: {"launches": launches[name], "kernels": sources[name]}
            for name in launches | sources
        },
        "folder": folder and str(folder),
    }


def _write(sources: Iterable[Source], folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder} cannot be made a folder: {error.strerror}") from None
    for source in sources:
        with replacing(folder / f"{source.entry}.cl") as file:
            file.write(translation_unit([source]).encode())


def print_plan(plan: Mapping[str, Any]) -> None:
    print(f"\nPlanned for {plan['device']}.")
    print(f"Matrix instructions: {', '.join(plan['instructions']) or 'none'}\n")
    rows = ((name, x["launches"], x["kernels"]) for name, x in plan["templates"].items())
    print_table(("template", "launches", "kernels"), rows)
    if plan["folder"]:
        print(f"\nWrote the kernels to {printable(plan['folder'])}")

"""`anydnn.load`, which costs nothing until it is called. While its first call imports the reader,
another core loads the drivers, and then the kernels that the same file needed last time."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anydnn.network.collector import lasting

if TYPE_CHECKING:
    from anydnn.network.declaring import Shapes
    from anydnn.onnx import Model
    from anydnn.onnx.reading.source import Source


def load(
    source: Source,
    *,
    shapes: Shapes | None = None,
    adapter: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Model:
    """Loads a path, bytes, a ModelProto or "hf://owner/repo/path.onnx".

    With `shapes`, by input name, the model is compiled now and not at its first run. A string
    in a shape says that the axis varies: one program then serves every size.
    `adapter` is a file that a Trainer's `save_adapter` wrote for this model.
    """
    if "anydnn.onnx" not in sys.modules:
        lasting(_start)(source, options)
    from anydnn.onnx import load

    return load(source, shapes=shapes, adapter=adapter, **options)


def _start(source: Source, options: dict[str, Any]) -> None:
    from anydnn.network.options import Options
    from anydnn.runtime.selection import while_drivers_load

    parsed = Options.parse(**options)
    while_drivers_load(parsed.device, _import_plain_python)
    if isinstance(source, str | os.PathLike):
        parsed.chosen_device().anticipate(str(Path(source).absolute()))
    import_module("anydnn.onnx")


def _import_plain_python() -> None:
    """onnx's libraries could not load while a driver does."""
    import_module("anydnn.network.runner")
    import_module("anydnn.ops")

"""`anydnn.load`, which costs nothing until it is called. While its first call imports the reader,
another core loads the drivers, and tests the device or loads the kernels that the same file needed
last time."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anydnn.errors import Error
from anydnn.network.collector import lasting

if TYPE_CHECKING:
    from anydnn.network.declaring import Shapes
    from anydnn.onnx import Model
    from anydnn.onnx.reading.source import Source
    from anydnn.runtime import Background

_PLAIN_PYTHON = (
    *("anydnn.graph.movement", "anydnn.graph.compute", "anydnn.graph.evaluate"),
    *("anydnn.network.runner", "anydnn.ops"),
)
"""No library can load while a driver does, so these come meanwhile, and onnx's afterwards."""
_THEIR_LIBRARIES = ("json", "subprocess")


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
    opening = None if "anydnn.onnx" in sys.modules else lasting(_start)(source, options)
    try:
        from anydnn.onnx import load

        return load(source, shapes=shapes, adapter=adapter, **options)
    finally:
        if opening:
            opening.result()


def _start(source: Source, options: dict[str, Any]) -> Background[None]:
    from anydnn.network.options import Options
    from anydnn.runtime import Background
    from anydnn.runtime.selection import while_drivers_load

    def open_device() -> None:
        with suppress(Error):  # The model will meet it again.
            device = parsed.chosen_device()
            if isinstance(source, str | os.PathLike):
                device.anticipate(str(Path(source).absolute()))

    parsed = Options.parse(**options)
    for name in _THEIR_LIBRARIES:
        import_module(name)
    while_drivers_load(parsed.device, map(import_module, _PLAIN_PYTHON))
    opening = Background(open_device)
    import_module("anydnn.onnx")
    return opening

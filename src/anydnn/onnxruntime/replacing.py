"""Puts anydnn in onnxruntime's place.

The folder `stand_in` has a package and a distribution of that name. First on Python's path, it
answers imports, `find_spec` and `importlib.metadata` alike, and child processes inherit it.
"""

from __future__ import annotations

import os
import sys
import warnings
from pathlib import Path

STAND_IN = str(Path(__file__).with_name("stand_in"))


def replace_for_children() -> None:
    others = [x for x in os.environ.get("PYTHONPATH", "").split(os.pathsep) if x != STAND_IN]
    os.environ["PYTHONPATH"] = os.pathsep.join([STAND_IN, *(others if others != [""] else ())])


def replace_onnxruntime() -> None:
    """From now on, `import onnxruntime` gives anydnn, in this process and in those that it starts.

    Call it before the application's imports.
    """
    replace_for_children()
    sys.path[:] = [STAND_IN, *(entry for entry in sys.path if entry != STAND_IN)]
    present = sys.modules.get("onnxruntime")
    if str(getattr(present, "__file__", "")).startswith(STAND_IN):
        return
    if present:
        message = "onnxruntime was imported before it was replaced; whatever holds it keeps it"
        warnings.warn(message, stacklevel=2)
    for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
        del sys.modules[name]

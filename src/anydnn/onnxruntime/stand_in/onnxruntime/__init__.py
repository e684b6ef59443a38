"""anydnn, with onnxruntime's interface and under its name."""

import sys as _sys
from importlib.machinery import PathFinder as _PathFinder

from anydnn.onnxruntime import capi as capi
from anydnn.onnxruntime.environment import VERSION as _VERSION
from anydnn.onnxruntime.interface import *  # noqa: F403
from anydnn.onnxruntime.replacing import STAND_IN as _STAND_IN

__version__ = version = _VERSION
package_name, cuda_version = "onnxruntime", ""

_sys.modules.update({"onnxruntime.capi": capi} | {x.__name__: x for x in capi.MODULES})

# If onnxruntime is installed, its tools in plain Python stay within reach, such as quantisation.
_installed = _PathFinder.find_spec("onnxruntime", [x for x in _sys.path if x != _STAND_IN])
if _installed and _installed.submodule_search_locations:
    __path__[:0] = _installed.submodule_search_locations  # noqa: F405

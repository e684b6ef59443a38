"""The OpenCL calls that are made through ctypes, and the translation of OpenCL's errors.

pyopencl asks for an event on every launch, generates Python for every kernel, and reports compiler
output as warnings. Programs, kernels and transfers therefore call its loader directly.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_int32, c_size_t, c_uint32, c_void_p
from functools import cache
from pathlib import Path

from anydnn.errors import DeviceError, Error, OutOfMemoryError

_OUT_OF_MEMORY = (-4, -6)  # CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY
_SUBGROUP_SIZES = 0x4108

_TYPES = {"p": c_void_p, "u": c_uint32, "z": c_size_t, "i": c_int32}
_SIGNATURES = {  # The result, then the parameters, in the letters above.
    "clBuildProgram": "i pupppp",
    "clCreateKernel": "p ppp",
    "clCreateProgramWithBinary": "p puppppp",
    "clCreateProgramWithSource": "p puppp",
    "clEnqueueCopyBuffer": "i pppzzzupp",
    "clEnqueueCopyBufferRect": "i ppppppzzzzupp",
    "clEnqueueFillBuffer": "i pppzzzupp",
    "clEnqueueNDRangeKernel": "i",  # Gets ready-made ctypes objects, which are fastest undeclared.
    "clEnqueueReadBuffer": "i ppuzzpupp",
    "clEnqueueWriteBuffer": "i ppuzzpupp",
    "clFinish": "i p",
    "clFlush": "i p",
    "clGetDeviceInfo": "i puzpp",
    "clGetKernelInfo": "i puzpp",
    "clGetKernelWorkGroupInfo": "i ppuzpp",
    "clGetPlatformIDs": "i upp",
    "clGetProgramBuildInfo": "i ppuzpp",
    "clGetProgramInfo": "i puzpp",
    "clReleaseKernel": "i p",
    "clReleaseProgram": "i p",
    "clSetKernelArg": "i puzp",
}

forked = False
"""Whether this process was forked from one that had loaded the drivers."""


def _mark_forked() -> None:
    global forked
    forked = True


def refuse_if_forked() -> None:
    if forked:
        raise DeviceError(
            "OpenCL drivers do not survive a fork, and this process was forked after they were "
            "loaded; start workers with multiprocessing's 'spawn' method instead"
        )


@cache
def library() -> ctypes.CDLL:
    """The same entry points that pyopencl is linked to."""
    from pyopencl import _cl

    if sys.platform == "win32":
        loader = ctypes.CDLL(loader_on_windows(Path(_cl.__file__)))
    else:
        os.register_at_fork(after_in_child=_mark_forked)
        # A preloaded implementation, such as Oclgrind, outranks the one that pyopencl brings.
        preloaded = hasattr(ctypes.CDLL(None), "clFinish")
        loader = ctypes.CDLL(None if preloaded else _cl.__file__)
    for name, signature in _SIGNATURES.items():
        result, _, parameters = signature.partition(" ")
        function = getattr(loader, name)
        function.restype = _TYPES[result]
        if parameters:
            function.argtypes = [_TYPES[letter] for letter in parameters]
    return loader


def loader_on_windows(extension: Path) -> str:
    """A DLL does not export what it imports. pyopencl's wheels bring a renamed loader."""
    return str(next(extension.parents[1].glob("pyopencl.libs/[oO]pen[cC][lL]*.dll"), "OpenCL.dll"))


def intels_subgroup_sizes(device: int) -> tuple[int, ...]:
    """pyopencl does not know this question."""
    sizes = (c_size_t * 16)()
    status = library().clGetDeviceInfo(device, _SUBGROUP_SIZES, ctypes.sizeof(sizes), sizes, None)
    return () if status else tuple(filter(None, sizes))


def failure(status: int, action: str) -> Error:
    import pyopencl as cl

    names = {code: name for name, code in vars(cl.status_code).items() if name.isupper()}
    name = names.get(status, f"error {status}")
    kind = OutOfMemoryError if status in _OUT_OF_MEMORY else DeviceError
    return kind(f"the OpenCL driver reported {name} while {action}")


def check(status: int, action: str) -> None:
    if status:
        raise failure(status, action)


def create(function: Callable[..., int], *arguments: object, action: str) -> int:
    """Calls a function that returns a handle, and reports its status through a last argument."""
    status = c_int32()
    handle = function(*arguments, ctypes.byref(status))
    check(status.value, action)
    return handle


@contextmanager
def translated(action: str) -> Iterator[None]:
    """Turns pyopencl's errors into anydnn's."""
    import pyopencl as cl

    try:
        yield
    except cl.Error as error:
        raise failure(error.code, action) from error

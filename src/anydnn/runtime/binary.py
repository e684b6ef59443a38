"""Modules: OpenCL programs that the driver has built, from source or from a saved binary."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Callable
from ctypes import byref, c_char_p, c_size_t, c_uint32, c_void_p
from itertools import compress
from typing import TYPE_CHECKING, Any

from anydnn.errors import DeviceError
from anydnn.freeing import Finaliser
from anydnn.kernels.nvidia import HOPPER_MARK, RESIDENT_MARK
from anydnn.runtime import api
from anydnn.runtime.waiting import InLine

if TYPE_CHECKING:
    import pyopencl as cl

OPTIONS = "-cl-std=CL1.2 -w"

_PROGRAM_NUM_DEVICES = 0x1162
_PROGRAM_BINARY_SIZES = 0x1165
_PROGRAM_BINARIES = 0x1166
_PROGRAM_KERNEL_NAMES = 0x1168
_PROGRAM_BUILD_LOG = 0x1183


class BuildError(DeviceError):
    """The driver rejected a program. The message is its log."""


def releasing(release: Callable[[int], int], handle: int) -> Finaliser:
    """Only in this process: a driver does not survive a fork."""
    is_here = map(os.getpid().__eq__, iter(os.getpid, None))
    return Finaliser(map(release, compress([handle], is_here)))


class Module:
    """Kernels made from a module keep it alive in the driver."""

    def __init__(self, device: cl.Device, handle: int, options: str) -> None:
        self._api = api.library()
        self.handle, self._release = handle, releasing(self._api.clReleaseProgram, handle)
        self.device_handle = device.int_ptr
        devices = 1, byref(c_void_p(self.device_handle))
        if status := self._api.clBuildProgram(handle, *devices, options.encode(), None, None):
            raise BuildError(self._log() or str(api.failure(status, "building")))

    @staticmethod
    def from_source(
        context: cl.Context, device: cl.Device, text: str, options: str = OPTIONS
    ) -> Module:
        arguments = context.int_ptr, 1, byref(c_char_p(text.encode())), None
        create = api.library().clCreateProgramWithSource
        handle = api.create(create, *arguments, action="reading source")
        # Intel's CPU runtime loads its built-in functions anew, and keeps them, for each thread.
        module = InLine(Module, device, handle, options).result()
        if HOPPER_MARK in text:
            return Module.from_binary(context, device, retarget_to_sm90a(module.binary()))
        return module

    @staticmethod
    def from_binary(context: cl.Context, device: cl.Device, binary: bytes) -> Module:
        handle, size = c_void_p(device.int_ptr), c_size_t(len(binary))
        arguments = context.int_ptr, 1, byref(handle), byref(size), byref(c_char_p(binary)), None
        create = api.library().clCreateProgramWithBinary
        return Module(device, api.create(create, *arguments, action="reading a binary"), "")

    def binary(self) -> bytes:
        """A program has a place for each device of its context, and only ours is filled."""
        count = c_uint32()
        self._query(_PROGRAM_NUM_DEVICES, count)
        sizes = (c_size_t * count.value)()
        self._query(_PROGRAM_BINARY_SIZES, sizes)
        contents = [ctypes.create_string_buffer(size) for size in sizes]
        self._query(_PROGRAM_BINARIES, (c_void_p * count.value)(*map(ctypes.addressof, contents)))
        return max((buffer.raw for buffer in contents), key=len)

    def kernel_names(self) -> list[str]:
        size = c_size_t()
        self._api.clGetProgramInfo(self.handle, _PROGRAM_KERNEL_NAMES, 0, None, byref(size))
        self._query(_PROGRAM_KERNEL_NAMES, names := ctypes.create_string_buffer(size.value))
        return names.value.decode().split(";")

    def _query(self, name: int, value: c_uint32 | ctypes.Array[Any]) -> None:
        size = ctypes.sizeof(value)
        status = self._api.clGetProgramInfo(self.handle, name, size, byref(value), None)
        api.check(status, "fetching a binary")

    def _log(self) -> str:
        query, size = (self.handle, self.device_handle, _PROGRAM_BUILD_LOG), c_size_t()
        self._api.clGetProgramBuildInfo(*query, 0, None, byref(size))
        log = ctypes.create_string_buffer(size.value + 1)
        self._api.clGetProgramBuildInfo(*query, size.value, log, None)
        return log.value.decode(errors="replace").strip()


def retarget_to_sm90a(ptx: bytes) -> bytes:
    """No build option gives the target that `wgmma` needs, but NVIDIA's binaries are PTX text."""
    ptx = re.sub(rb"\.target sm_90\b", b".target sm_90a", ptx).replace(HOPPER_MARK.encode(), b"")
    return b".entry".join(map(_with_resident_groups, ptx.split(b".entry")))


def _with_resident_groups(kernel: bytes) -> bytes:
    """Nor can OpenCL C ask that so many groups fit a multiprocessor, which caps their registers."""
    if wanted := re.search(RESIDENT_MARK.encode() + rb"(\d+)", kernel):
        return re.sub(rb"\.(req|max)ntid.*", rb"\g<0>\n.minnctapersm " + wanted[1], kernel, count=1)
    return kernel

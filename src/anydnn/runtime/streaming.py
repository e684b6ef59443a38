"""A copy that bypasses the cores' caches. A GPU fetches what is left in those at a third of its
link's speed.

That takes non-temporal stores. NumPy has none, and the C library keeps them for tens of megabytes,
so for x86-64 Linux the loop is here as machine code.
"""

from __future__ import annotations

import ctypes
import mmap
import platform
import sys
from functools import cache
from typing import Any

import numpy as np

from anydnn.tensor.dtype import Array

_LINE = 64
# It takes a destination that starts on a line, a source, and the bytes of one or more whole lines.
_LOOP = (
    "f3 0f 1e fa",  #           endbr64
    "f3 0f 6f 06",  #    again: movdqu xmm0, [rsi]
    "f3 0f 6f 4e 10",  #        movdqu xmm1, [rsi + 16]
    "f3 0f 6f 56 20",  #        movdqu xmm2, [rsi + 32]
    "f3 0f 6f 5e 30",  #        movdqu xmm3, [rsi + 48]
    "66 0f e7 07",  #           movntdq [rdi], xmm0
    "66 0f e7 4f 10",  #        movntdq [rdi + 16], xmm1
    "66 0f e7 57 20",  #        movntdq [rdi + 32], xmm2
    "66 0f e7 5f 30",  #        movntdq [rdi + 48], xmm3
    "48 83 c6 40",  #           add rsi, 64
    "48 83 c7 40",  #           add rdi, 64
    "48 83 ea 40",  #           sub rdx, 64
    "75 cc",  #                 jnz again
    "0f ae f8",  #              sfence
    "c3",  #                    ret
)


@cache
def _loop() -> Any:
    """None on other systems, and where a process may not make code of its own."""
    if sys.platform != "linux" or platform.machine() != "x86_64" or sys.maxsize < 2**32:
        return None
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    page.write(bytes.fromhex(" ".join(_LOOP)))
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    span = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if ctypes.CDLL(None).mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
        return None
    loop: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(address)
    loop.page = page
    return loop


def stream(destination: Array, source: Array) -> None:
    """Of contiguous bytes, equally many."""
    address, loop = destination.ctypes.data, _loop()
    start = -address % _LINE
    nbytes = (len(source) - start) // _LINE * _LINE
    if not loop or nbytes <= 0:
        np.copyto(destination, source)
        return
    loop(address + start, source.ctypes.data + start, nbytes)
    destination[:start], destination[start + nbytes :] = source[:start], source[start + nbytes :]

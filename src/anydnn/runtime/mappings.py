"""PoCL 3.1 never unloads a kernel, and aborts the process once Linux refuses to map another."""

from __future__ import annotations

from pathlib import Path

from anydnn.errors import OutOfMemoryError

_LIMIT = Path("/proc/sys/vm/max_map_count")
_IN_USE = Path("/proc/self/maps")
_MAPPINGS_PER_KERNEL = 5
_RESERVE = 2000
"""For kernels that have been built and not yet launched, and for saving the user's work."""


def check_room_for(kernels: int) -> None:
    try:
        limit, in_use = int(_LIMIT.read_bytes()), _IN_USE.read_bytes().count(b"\n")
    except OSError:  # Other systems have no such limit.
        return
    if in_use + _MAPPINGS_PER_KERNEL * kernels + _RESERVE > limit:
        raise OutOfMemoryError(
            f"PoCL never unloads a kernel, and this process has {in_use:,} of the {limit:,} memory "
            "mappings that it may have; save your work and restart it, or raise vm.max_map_count"
        )

"""Device memory, and the pool that makes allocating it cheap."""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from weakref import ref

from anydnn.errors import OutOfMemoryError
from anydnn.freeing import WeakValues
from anydnn.runtime.locks import holding

_SMALLEST_BLOCK = 256

_serials = itertools.count()
_pools: WeakValues[Pool] = WeakValues()
_inherited: list[object] = []
"""Memory from before a fork. Releasing it could wait for a thread that is gone."""


def _keep_inherited() -> None:
    for pool in _pools.values():
        _inherited.extend([pool, *(memory() for memory in pool._in_use)])


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_keep_inherited)


class Block(SimpleNamespace):
    owner: object
    """The memory is released when this is dropped."""
    handle: int
    nbytes: int
    serial: int
    is_lent: bool = False


class Memory:
    """Bytes on a device, of undefined contents. They return to the pool with the last reference."""

    __slots__ = ("__weakref__", "_block", "handle", "nbytes", "offset", "serial", "start", "whole")

    def __init__(self, block: Block, nbytes: int, offset: int = 0) -> None:
        self._block = block
        self.nbytes = nbytes
        self.handle = block.handle
        self.serial = block.serial
        self.whole: Memory | None = None
        self.offset = offset
        """Where it starts in the driver's buffer."""
        self.start = block.serial, offset
        """Equal for two memories if a kernel takes the same arguments for both."""

    def part(self, offset: int, nbytes: int) -> Memory:
        """Some of its bytes, which keep them all alive."""
        self.check_range(offset, nbytes)
        part = Memory(self._block, nbytes, self.offset + offset)
        part.whole = self.whole or self
        return part

    @property
    def owner(self) -> object:
        """The driver's buffer, for use at once."""
        return self._block.owner

    def lend(self) -> object:
        """The driver's buffer. Its holder may outlive this object, so it is never reused."""
        self._block.is_lent = True
        return self._block.owner

    def check_range(self, offset: int, nbytes: int) -> None:
        if not 0 <= offset <= offset + nbytes <= self.nbytes:
            raise ValueError(f"bytes {offset} to {offset + nbytes} are not all within {self}")

    def __repr__(self) -> str:
        return f"Memory(nbytes={self.nbytes})"


class Pool:
    """Keeps the blocks that it handed out last, up to a bound, and reuses those that are free.

    Any other block goes back to the driver with its Memory. So freeing runs no Python, which
    matters because a Ctrl-C that lands in a finaliser is lost.

    A block may be handed out while kernels that used it are still queued: the queue is in order, so
    they end before anything that the next owner asks for begins.
    """

    def __init__(
        self,
        create: Callable[[Sequence[int]], list[tuple[object, int]]],
        *,
        total_bytes: int,
        max_block_bytes: int,
        max_spare_bytes: int,
    ) -> None:
        self._create = create
        self.total_bytes = total_bytes
        self._max_block_bytes = max_block_bytes
        self._max_spare_bytes = max_spare_bytes
        self.lock = threading.RLock()
        self._in_use: dict[ref[Memory], tuple[int, int]] = {}
        """The bytes and the serial number of each."""
        self._freed: list[ref[Memory]] = []
        self._start_afresh()
        self._is_changing = False
        _pools.add(self)

    def _start_afresh(self) -> None:
        """Everything else follows from the memories that are alive."""
        self._in_use = {memory: use for memory, use in self._in_use.items() if memory()}
        self._allocated_bytes = sum(nbytes for nbytes, _ in self._in_use.values())
        self._kept: OrderedDict[int, Block] = OrderedDict()
        """By serial number. The one handed out longest ago comes first."""
        self._kept_bytes = 0
        self._spare: defaultdict[int, dict[int, Block]] = defaultdict(dict)
        """Those of them that are free, by size class."""

    @property
    def allocated_bytes(self) -> int:
        return holding(self.lock, self._collect)

    def allocate(self, sizes: Sequence[int]) -> list[Memory]:
        """Many at once, as a decoder's outputs are, cost little more than one."""
        if (largest := max(sizes, default=0)) > self._max_block_bytes:
            raise OutOfMemoryError(
                f"a buffer of {largest:,} bytes is needed, and the largest available on this "
                f"device is {self._max_block_bytes:,} bytes"
            )
        return holding(self.lock, self._hand_out, sizes)

    def borrow(self, owner: object, handle: int, nbytes: int) -> Memory:
        """Memory that someone else allocated."""
        block = Block(
            owner=owner, handle=handle, nbytes=nbytes, serial=next(_serials), is_lent=True
        )
        return holding(self.lock, self._hand_out, [nbytes], [block])[0]

    def _collect(self) -> int:
        """Takes back what was freed, and gives the bytes that are still in use."""
        if self._is_changing:  # An exception cut the last change short.
            self._start_afresh()
        self._is_changing = True
        while self._freed:
            nbytes, serial = self._in_use.pop(self._freed.pop(), (0, -1))
            self._allocated_bytes -= nbytes
            if (block := self._kept.get(serial)) and not block.is_lent:
                self._spare[block.nbytes][serial] = block
        self._is_changing = False
        return self._allocated_bytes

    def _hand_out(self, sizes: Sequence[int], blocks: Sequence[Block] = ()) -> list[Memory]:
        self._collect()
        self._is_changing = True
        memories = list(map(Memory, blocks or self._take(sizes), sizes))
        for memory in memories:
            self._in_use[ref(memory, self._freed.append)] = memory.nbytes, memory.serial
        self._allocated_bytes += sum(sizes)
        self._is_changing = False
        return memories

    def _take(self, sizes: Sequence[int]) -> list[Block]:
        blocks: dict[int, Block] = {}
        missing: dict[int, int] = {}
        for place, nbytes in enumerate(sizes):
            if spare := self._spare.get(size := min(size_class(nbytes), self._max_block_bytes)):
                serial, blocks[place] = spare.popitem()
                self._kept.move_to_end(serial)
            else:
                missing[place] = size
        if missing:
            buffers = self._new_buffers(list(missing.values()), sum(sizes))
            for (place, size), (owner, handle) in zip(missing.items(), buffers, strict=True):
                blocks[place] = Block(
                    owner=owner, handle=handle, nbytes=size, serial=next(_serials)
                )
                if size <= self._max_spare_bytes:
                    self._kept[blocks[place].serial] = blocks[place]
                    self._kept_bytes += size
            self._trim(self._max_spare_bytes)
        return list(map(blocks.__getitem__, range(len(sizes))))

    def _trim(self, limit: int) -> None:
        while self._kept_bytes > limit:
            serial, block = self._kept.popitem(last=False)
            self._spare[block.nbytes].pop(serial, None)
            self._kept_bytes -= block.nbytes

    def _new_buffers(self, sizes: Sequence[int], needed: int) -> list[tuple[object, int]]:
        available = self.total_bytes - self._allocated_bytes
        # CPU drivers overcommit, and would leave it to the system to kill the process.
        if needed <= available:
            for spare_limit in (available - needed, 0):
                self._trim(spare_limit)
                try:
                    return self._create(sizes)
                except OutOfMemoryError:
                    continue
        raise OutOfMemoryError(
            f"{needed:,} bytes of device memory are needed, and at most {available:,} are "
            f"available: this process holds {self._allocated_bytes:,} of {self.total_bytes:,}"
        )


@lru_cache
def size_class(nbytes: int) -> int:
    """Rounds up by less than a sixteenth, so that similar sizes share blocks."""
    step = max(_SMALLEST_BLOCK, 1 << max(nbytes.bit_length() - 5, 0))
    return max(1, -(-nbytes // step)) * step

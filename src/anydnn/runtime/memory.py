"""Device memory, and the pool that makes allocating it cheap."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import NamedTuple

from anydnn.errors import OutOfMemoryError
from anydnn.runtime import api

_SMALLEST_BLOCK = 256

_serials = itertools.count()
_inherited: list[Block] = []
"""Blocks from before a fork. Releasing one could wait for a thread that is gone."""


class Block(NamedTuple):
    owner: object
    """The memory is released when this is dropped."""
    handle: int
    nbytes: int
    serial: int
    is_lent: bool = False


class Memory:
    """Bytes on a device, of undefined contents. They return to the pool with the last reference."""

    __slots__ = ("__weakref__", "_block", "_pool", "handle", "nbytes", "serial")

    def __init__(self, pool: Pool, block: Block, nbytes: int) -> None:
        self._pool = pool
        self._block = block
        self.nbytes = nbytes
        self.handle = block.handle
        self.serial = block.serial

    def lend(self) -> object:
        """The driver's buffer. Its holder may outlive this object, so the pool never gets it."""
        self._block = self._block._replace(is_lent=True)
        return self._block.owner

    def check_range(self, offset: int, nbytes: int) -> None:
        if not 0 <= offset <= offset + nbytes <= self.nbytes:
            raise ValueError(f"bytes {offset} to {offset + nbytes} are not all within {self}")

    def __repr__(self) -> str:
        return f"Memory(nbytes={self.nbytes})"

    def __del__(self) -> None:
        if api.forked:
            _inherited.append(self._block)
        else:
            self._pool.recycle(self._block, self.nbytes)


class Pool:
    """Keeps freed blocks by size class, up to a bound.

    A block may be handed out while kernels that used it are still queued: the queue is in order, so
    they end before anything that the next owner asks for begins.
    """

    def __init__(
        self,
        create: Callable[[int], tuple[object, int]],
        *,
        total_bytes: int,
        max_block_bytes: int,
        max_spare_bytes: int,
    ) -> None:
        self._create = create
        self._total_bytes = total_bytes
        self._max_block_bytes = max_block_bytes
        self._max_spare_bytes = max_spare_bytes
        self._spare: dict[int, list[Block]] = {}  # The class freed longest ago comes first.
        self.lock = threading.RLock()  # The garbage collector may recycle during an allocation.
        self.allocated_bytes = 0
        self.spare_bytes = 0

    def allocate(self, nbytes: int) -> Memory:
        if nbytes > self._max_block_bytes:
            raise OutOfMemoryError(
                f"a buffer of {nbytes:,} bytes is needed, and the largest available on this "
                f"device is {self._max_block_bytes:,} bytes"
            )
        size = min(size_class(nbytes), self._max_block_bytes)
        with self.lock:
            block = self._take(size) or self._new_block(size, nbytes)
            self.allocated_bytes += nbytes
        return Memory(self, block, nbytes)

    def borrow(self, owner: object, handle: int, nbytes: int) -> Memory:
        """Memory that someone else allocated."""
        with self.lock:
            self.allocated_bytes += nbytes
        return Memory(self, Block(owner, handle, nbytes, next(_serials), is_lent=True), nbytes)

    def recycle(self, block: Block, nbytes: int) -> None:
        with self.lock:
            self.allocated_bytes -= nbytes
            if block.nbytes <= self._max_spare_bytes and not block.is_lent:
                blocks = self._spare[block.nbytes] = self._spare.pop(block.nbytes, [])
                blocks.append(block)
                self.spare_bytes += block.nbytes
                self._trim(self._max_spare_bytes)

    def _take(self, size: int) -> Block | None:
        if blocks := self._spare.get(size):
            self.spare_bytes -= size
            return blocks.pop()
        return None

    def _trim(self, limit: int) -> None:
        if self.spare_bytes > limit:
            for size in list(self._spare):
                while self.spare_bytes > limit and self._take(size):
                    pass

    def _new_block(self, size: int, needed: int) -> Block:
        available = self._total_bytes - self.allocated_bytes
        # CPU drivers overcommit, and would leave it to the system to kill the process.
        if needed <= available:
            for spare_limit in (available - needed, 0):
                self._trim(spare_limit)
                try:
                    return Block(*self._create(size), size, next(_serials))
                except OutOfMemoryError:
                    continue
        raise OutOfMemoryError(
            f"{needed:,} bytes of device memory are needed, and at most {available:,} are "
            f"available: this process holds {self.allocated_bytes:,} of {self._total_bytes:,}"
        )


def size_class(nbytes: int) -> int:
    """Rounds up by less than a sixteenth, so that similar sizes share blocks."""
    step = max(_SMALLEST_BLOCK, 1 << max(nbytes.bit_length() - 5, 0))
    return max(1, -(-nbytes // step)) * step

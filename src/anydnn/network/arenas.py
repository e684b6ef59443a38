"""Large allocations that hold many buffers: of working memory, or of variables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import starmap

from anydnn.errors import OutOfMemoryError
from anydnn.program.memory import round_up
from anydnn.runtime import Device, Memory

_CHEAP_BYTES = 1 << 22


class Arenas:
    """Working memory, which a model's programs share because they never run at the same time."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._memories: dict[tuple[int, int], Memory] = {}
        self.generation = 0
        """Grows whenever an arena moves."""

    def get(self, stage: int, number: int, nbytes: int) -> Memory:
        """An arena of at least this size. Its contents are lost if it has to grow."""
        key = stage, number
        if key not in self._memories or self._memories[key].nbytes < nbytes:
            self.generation += 1
            # What has grown once will grow again, as a decoder's memory does with every token.
            if self._memories.pop(key, None):
                spare = max(nbytes // 16, min(nbytes // 4, _CHEAP_BYTES))
                roomy = min(nbytes + spare, self._device.target.max_buffer_bytes)
                with suppress(OutOfMemoryError):
                    self._memories[key] = self._device.allocate(roomy)
            if key not in self._memories:
                self._memories[key] = self._device.allocate(nbytes)
        return self._memories[key]

    def release(self) -> None:
        self.generation += 1
        self._memories.clear()

    @property
    def nbytes(self) -> int:
        return sum(memory.nbytes for memory in self._memories.values())


def side_by_side(sizes: Sequence[int], device: Device) -> Iterator[Memory]:
    """Memories of these sizes, in as few arenas as the device allows. Each keeps its own alive."""
    arenas: list[list[tuple[int, int]]] = []
    end = 0
    for nbytes in sizes:
        if not arenas or end + nbytes > device.target.max_buffer_bytes:
            arenas.append([])
            end = 0
        arenas[-1].append((end, nbytes))
        end += round_up(nbytes)
    for spans in arenas:
        yield from starmap(device.allocate(sum(spans[-1])).part, spans)

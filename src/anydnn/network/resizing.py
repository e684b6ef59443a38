"""Runs a loop's changing sizes, and gives the buffers that follow them memory as they grow."""

from __future__ import annotations

from collections.abc import Mapping
from operator import gt

from anydnn.expr.evaluation import compile_sizes
from anydnn.expr.index import Index
from anydnn.expr.size import Scope, compile_guards
from anydnn.program import CarriedSizes, Program
from anydnn.runtime import Device, Memory
from anydnn.runtime.launch import Use, bind

_FEWEST_BYTES = 1 << 14


class Resizer:
    """`values` and `memories` belong to a run, so an interrupted one leaves nothing to mend."""

    def __init__(
        self,
        sizes: CarriedSizes,
        program: Program,
        device: Device,
        uses: Mapping[int, list[Use]],
    ) -> None:
        self._symbols, self._device, self._uses = sizes.symbols, device, uses
        self._first, self._following = compile_sizes(sizes.first), compile_sizes(sizes.following)
        self._failed_guard = compile_guards(sizes.guards)
        self._buffers = [buffer.id for buffer in sizes.buffers]
        self._nbytes = compile_sizes([program.nbytes[buffer] for buffer in sizes.buffers])
        self._capacities: list[int] = []

    def start(self, values: dict[str, int], memories: dict[int, Memory]) -> None:
        """Before the kernels that write the initial values."""
        values.update(zip(self._symbols, self._first(values), strict=True))
        self._capacities = [max(nbytes, _FEWEST_BYTES) for nbytes in self._nbytes(values)]
        made = self._device.allocate_many(self._capacities)
        memories.update(zip(self._buffers, made, strict=True))
        bind((self._uses[buffer], memories[buffer], 0) for buffer in self._buffers)

    def admits_step(self, values: dict[str, int], memories: dict[int, Memory]) -> bool:
        """Whether the body serves these sizes. If so, its buffers now have room for them."""
        if self._failed_guard(values):
            return False
        if any(map(gt, needed := self._nbytes(values), self._capacities)):
            for place, (buffer, nbytes) in enumerate(zip(self._buffers, needed, strict=True)):
                if nbytes > (held := self._capacities[place]):
                    ample = max(nbytes, min(2 * held, self._device.target.max_buffer_bytes))
                    larger = self._device.allocate(ample)
                    self._device.copy(memories[buffer], larger, held)
                    memories[buffer], self._capacities[place] = larger, ample
                    bind([(self._uses[buffer], larger, 0)])
        return True

    def sizes_ahead(self, values: dict[str, int], most: int, stride: Index) -> list[dict[str, int]]:
        """The sizes after the step just admitted, and after each further one that can share its
        launch: whose guards hold, whose buffers have room already, and whose stride is not 1."""
        scope, ahead = Scope(dict(values)), list[dict[str, int]]()
        later = scope.values
        while True:
            ahead.append(dict(zip(self._symbols, self._following(later), strict=True)))
            later.update(ahead[-1])
            if len(ahead) == most or self._failed_guard(later) or scope.present(stride) == 1:
                return ahead
            if any(map(gt, self._nbytes(later), self._capacities)):
                return ahead

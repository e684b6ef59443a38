"""What a model may ask for. A small file must not be able to take endless time or memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from anydnn.errors import ModelError
from anydnn.expr.size import Size, present
from anydnn.graph.node import Value
from anydnn.onnx.importing.folding import is_known

NODES = 1_000_000
GRAPH_BYTES = 1 << 31
NESTING = 32
RANK = 32
ELEMENTS = 1 << 40
CONSTANT_ELEMENTS = 1 << 31
SPARSE_ELEMENTS = 1 << 30
LIST_LENGTH = 1 << 16
TRIPS = 1 << 20
EXPANSIONS = 10_000
ELIMINATIONS = 256
FOURIER_LENGTH = 1 << 26


class LimitError(ModelError):
    """The model is beyond a limit, so no other way of building it is tried."""


def check(amount: Size, limit: int, what: str) -> None:
    if present(amount) > limit:
        raise LimitError(f"{what} may be at most {limit:,}, but is {present(amount):,}")


class Budget:
    """What one compilation has used so far."""

    def __init__(self) -> None:
        self.constants: set[Value] = set()
        """The values that depend on no input and no weight."""
        self._nodes = self._expansions = 0
        self._trips = 1
        """The most steps that a loop at this level takes, times those of the loops inside it."""

    def are_constants(self, values: Sequence[Value]) -> bool:
        return all(x in self.constants or is_known(x) for x in values)

    def add_node(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self._nodes += 1
        check(self._nodes, NODES, "the number of nodes, with loops written out,")
        is_constant = self.are_constants(inputs)
        for value in outputs:
            check(value.ndim, RANK, "the rank of a tensor")
            check(max(map(present, value.shape), default=0), ELEMENTS, "the length of an axis")
            check(value.size, ELEMENTS, "the number of elements in a tensor")
            if is_constant:
                check(value.size, CONSTANT_ELEMENTS, "the number of elements in a constant")
                self.constants.add(value)

    def add_expansion(self) -> None:
        self._expansions += 1
        check(self._expansions, EXPANSIONS, "the number of times that subgraphs are written out")

    @contextmanager
    def repeating(self, trips: Size) -> Iterator[None]:
        """Around the tracing of a loop that takes all its steps."""
        outer, self._trips = self._trips, 1
        try:
            yield
            total = self._trips * present(trips)
            check(total, TRIPS, "the number of steps, times those of the loops inside,")
            outer = max(outer, total)
        finally:
            self._trips = outer

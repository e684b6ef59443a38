"""A graph for one set of input sizes, as the compiler receives it, and what builds it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import is_

import numpy as np

from anydnn.errors import UnsupportedError
from anydnn.expr.size import Scope, Size
from anydnn.graph import compute
from anydnn.graph.ambient import setting
from anydnn.graph.node import CoreOp, Label, Node, Value, in_order, labelled
from anydnn.records import record
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array
from anydnn.tensor.layout import Layout


@dataclass(frozen=True, eq=False)
class Reading:
    """Integers that the host waits for in mid-run, because sizes depend on them."""

    value: Value
    """An int64 vector."""
    meanings: tuple[str | int, ...]
    """For each element, the symbol that it defines, or the number that it must be."""


@record
class Graph:
    outputs: Mapping[str, Value]
    updates: Mapping[str, Value] = field(default_factory=dict)
    """Each updated variable's next value."""
    readings: Sequence[Reading] = ()
    scope: Scope = field(default_factory=Scope)
    variables: Mapping[str, Layout] = field(default_factory=dict)
    """How each updated variable is stored."""
    factors: Value | None = None
    """Those that the compiler has folded into weights without knowing them, in one vector."""

    @property
    def roots(self) -> list[Value]:
        """What must be computed. Readings come first, since later sizes wait for them."""
        read = (reading.value for reading in self.readings)
        return [*read, *self.outputs.values(), *self.updates.values()]

    def nodes(self) -> list[Node]:
        return list(self._nodes)

    @cached_property
    def _nodes(self) -> list[Node]:
        return in_order(self.roots)

    def with_roots(self, change: Callable[[Value], Value]) -> Graph:
        changed = replace(
            self,
            outputs={name: change(value) for name, value in self.outputs.items()},
            updates={name: change(value) for name, value in self.updates.items()},
            readings=[replace(reading, value=change(reading.value)) for reading in self.readings],
        )
        return self if all(map(is_, changed.roots, self.roots)) else changed


def _are_computed_alike(first: Value, second: Value) -> bool:
    pairs, seen = [(first, second)], set()
    while pairs:
        a, b = pairs.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        seen.add((id(a), id(b)))
        if a.node.expansion and b.node.expansion:
            pairs.append((a.node.expansion[a.position], b.node.expansion[b.position]))
        # Unequal hashes come first, since comparing sizes that differ would record a guard.
        elif isinstance(a.op, CoreOp) and hash(a.op) == hash(b.op) and a.op == b.op:
            if len(a.operands) != len(b.operands):
                return False
            pairs += zip(a.operands, b.operands, strict=True)
        else:
            return False
    return True


current_trace: ContextVar[Trace | None] = ContextVar("current_trace", default=None)


class Trace:
    """What a front end builds a Graph in.

    `measure` gives the contents of a graph's one output for the inputs at hand. It is None while a
    Topology is written, when there are no inputs yet.
    """

    def __init__(self, scope: Scope, measure: Callable[[Graph], Array] | None = None) -> None:
        self.scope, self.measure = scope, measure
        self.readings: list[Reading] = []
        self.differentiates = False
        """Whether gradients will be taken of what is traced now. A stretch has none."""
        self._facts: list[tuple[Value, bool]] = []
        self.dropout_keys: Iterator[Value] = iter(())
        """A Trainer's step has one for each dropout that has no key of its own."""
        self.weight_readers: Mapping[str, Callable[[], Array]] = {}
        """For the variables that may be read while building: Resize's scales may be a weight."""
        self.weights_read: dict[str, Array] = {}
        """The variables and named constants that planning read. It serves these contents alone."""
        self.results: dict[Label, Sequence[Value]] = {}
        """The user's nodes in order, each with the values that it gave."""

    @staticmethod
    def current() -> Trace:
        trace = current_trace.get()
        if trace is None:
            raise UnsupportedError("a size that depends on data needs an operand from a Topology")
        return trace

    def active(self) -> AbstractContextManager[None]:
        return setting(current_trace, self)

    @contextmanager
    def node(self, label: Label) -> Iterator[list[Value]]:
        """Ops called inside make up one node of the user's. Add its results to the list."""
        results: list[Value] = []
        with self.active(), labelled(label):
            yield results
        self.results[label] = results

    def finish(self, outputs: Mapping[str, Value], updates: Mapping[str, Value] = {}) -> Graph:
        return Graph(dict(outputs), dict(updates), tuple(self.readings), self.scope)

    def _measure(self, vector: Value) -> list[int]:
        if self.measure is None:
            return [1009 + 2 * len(self.scope.values)] * int(vector.size)
        return [int(number) for number in self.measure(self.finish({"measured": vector}))]

    def read_sizes(self, value: Value) -> list[Size]:
        """The elements of an integer value as sizes, which are symbolic unless negative."""
        vector = compute.cast(value, dtypes.int64).reshape(int(value.size))
        names = (f"read {len(self.readings)}.{position}" for position in range(int(value.size)))
        numbers = dict(zip(names, self._measure(vector), strict=True))
        meanings = tuple(name if number >= 0 else number for name, number in numbers.items())
        self.readings.append(Reading(vector, meanings))
        return [
            self.scope.symbol(name, n, lowest=0) if n >= 0 else n for name, n in numbers.items()
        ]

    def holds(self, condition: Value) -> bool:
        """A bool on which the graph depends. It is read once, however many layers spell it out."""
        for known, answer in self._facts:
            if _are_computed_alike(known, condition):
                return answer
        self._facts.append((condition, bool(self.read_array(condition))))
        return self._facts[-1][1]

    def read_array(self, value: Value) -> Array:
        """The contents of a small value. The graph built on them serves these contents alone."""
        bits = np.dtype(f"int{8 * value.dtype.itemsize}")
        as_integers = (
            value if value.dtype == dtypes.bool_ else compute.Bitcast(value.dtype, bits)(value)
        )
        vector = compute.cast(as_integers, dtypes.int64).reshape(int(value.size))
        numbers = self._measure(vector)
        self.readings.append(Reading(vector, tuple(numbers)))
        return np.array(numbers, bits).view(value.dtype).reshape([int(n) for n in value.shape])

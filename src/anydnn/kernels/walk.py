"""How one integer in a template covers several axes of a problem, a vector at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from anydnn.expr import index, scalar
from anydnn.expr.index import Atom, Coordinate, Index, ceil_divide
from anydnn.expr.printer import access_pattern
from anydnn.expr.scalar import Scalar
from anydnn.kernels.problems import Store


@dataclass(frozen=True)
class Walk:
    """A position counts elements of the flattened axes, and is a multiple of `width`.

    The axes from `line_start` on form lines. Each line is rounded up to whole vectors, so that no
    vector straddles two of them.
    """

    name: str
    axes: tuple[Coordinate, ...]
    width: int = 1
    line_start: int = 0
    tile: Index = 1
    """The template may overrun the last position, up to a multiple of this many elements."""

    @cached_property
    def lane(self) -> Coordinate | None:
        return Coordinate("lane", self.width) if self.width > 1 else None

    @cached_property
    def elements(self) -> Index:
        return index.product(axis.extent for axis in self.axes)

    @cached_property
    def line_length(self) -> Index:
        return index.product(axis.extent for axis in self.axes[self.line_start :])

    @cached_property
    def vectors(self) -> Index:
        lines = index.product(axis.extent for axis in self.axes[: self.line_start])
        return lines * ceil_divide(self.line_length, self.width)

    @cached_property
    def counter(self) -> Coordinate:
        """The position over the width."""
        per_tile = self.tile // self.width if self.tile != 1 else 1
        return Coordinate(self.name, ceil_divide(self.vectors, per_tile) * per_tile)

    @cached_property
    def _line_and_element(self) -> tuple[Index, Index]:
        counter, per_line = self.counter.index, ceil_divide(self.line_length, self.width)
        line, vector = (
            (counter // per_line, counter % per_line) if self.line_start else (0, counter)
        )
        return line, vector * self.width + (self.lane.index if self.lane else 0)

    @cached_property
    def coordinates(self) -> dict[Atom, Index]:
        extents = [axis.extent for axis in self.axes]
        line, element = self._line_and_element
        outer = index.unflatten(line, extents[: self.line_start])
        inner = index.unflatten(element, extents[self.line_start :])
        if self.lane and self.line_length == 1:
            inner = (*inner[:-1], element)  # the lanes past the first lie beyond the edge
        return dict(zip(self.axes, outer + inner, strict=True))

    @cached_property
    def edges(self) -> list[Index]:
        """The conditions for an element to exist."""
        conditions = [self.vectors - 1 - self.counter.index]
        if index.divide_exactly(self.line_length, self.width) is None:
            conditions.append(self.line_length - 1 - self._line_and_element[1])
        return [condition for condition in conditions if index.least(condition) < 0]


@dataclass(frozen=True)
class Access:
    offset: Index
    conditions: tuple[Index, ...]
    itemsize: int


def accesses(values: Iterable[Scalar], stores: Sequence[Store] = ()) -> list[Access]:
    loads = scalar.loads([*values, *(store.value for store in stores)])
    return [
        *(Access(x.indices[0], x.indices[1:], x.detail.dtype.itemsize) for x in loads),
        *(Access(store.offset, (), store.buffer.dtype.itemsize) for store in stores),
    ]


@lru_cache(maxsize=1 << 12)
def _price(walk: Walk, offset: Index, conditions: tuple[Index, ...], on_cpu: bool) -> float:
    width = walk.width
    prices = {
        "uniform": 1,
        "aligned": 1,
        "contiguous": 1.2 if on_cpu else width,
        "scattered": 2 * width,
    }
    pattern = access_pattern(index.substitute(offset, walk.coordinates), walk.lane)
    by_vector = (index.substitute(c, walk.coordinates) // width for c in conditions)
    return prices[pattern] + any(walk.lane in index.leaves(c) for c in by_vector) * width / 4


# A model has few shapes, and a walk that is met again has its coordinates worked out.
_known_walk = lru_cache(maxsize=1 << 10)(Walk)


def access_cost(walk: Walk, memory: Iterable[Access], on_cpu: bool) -> float:
    """Roughly the memory instructions for each element. A whole aligned vector takes one."""
    width = walk.width
    cost = sum(_price(walk, x.offset, x.conditions, on_cpu) for x in dict.fromkeys(memory))
    length = walk.line_length
    if isinstance(length, int) and length % width and length:
        # A line's last vector is finished one element at a time.
        vectors = -(-length // width)
        cost *= (vectors + length % width) * width / length
    return cost / width


def best_walk(
    name: str, axes: Sequence[Coordinate], width: int, memory: Sequence[Access], on_cpu: bool
) -> Walk:
    """The cheapest way to cut the axes into lines and vectors, of at most this width."""
    memory, axes = list(dict.fromkeys(memory)), tuple(axes)
    best, lowest = Walk(name, axes), float("inf")
    while width > 1 and axes:
        for line_start in range(len(axes)):
            walk = _known_walk(name, axes, width, line_start)
            if isinstance(walk.line_length, int) and walk.line_length < width:
                break
            cost = access_cost(walk, memory, on_cpu)
            if cost < lowest:
                best, lowest = walk, cost
            if cost <= len(memory) / width:
                return best
        if lowest <= 2 * len(memory) / width:
            break
        width //= 2
    return best

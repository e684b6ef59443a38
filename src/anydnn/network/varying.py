"""Which dimensions a program leaves symbolic.

The first shape has a program of its own. The second frees every dimension at once, except those
that the graph turns out to hold fixed, as a convolution does its channels. An input that is empty
will not stay so, and frees them from the first call.

A graph that extends a cache has a program of its own for adding one entry, since that is most of a
decoder's calls, and its products are then with vectors.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

from anydnn.expr.index import Index, Polynomial, Symbol
from anydnn.expr.size import Guard, Scope, indices_of
from anydnn.graph.leaves import Input
from anydnn.graph.trace import Graph

# A factor and an addend. An equation that survives one of them only relates sizes, or aligns them.
_GROWTHS = (2, 0), (3, 0), (1, 64)


@dataclass(eq=False)
class Origin:
    """What a program is compiled for. It is plain data, and decides the program's kernels."""

    shapes: dict[str, list[int]]
    """By input."""
    sizes: dict[str, int]
    """By dimension. The symbolic ones steer the choice of kernels."""
    lowest: dict[str, int]
    """For each symbolic dimension, 1, or 0 if it may be empty."""
    changed: list[str]
    """The dimensions that have shown two sizes."""
    last_used: int = 0
    steps: dict[str, list[str]] = field(default_factory=dict)
    """The dimensions that count what a cache gains, each with the cache's others, as its batch."""

    def failed_guard(self, sizes: Mapping[str, int]) -> str | None:
        for name, size in sizes.items():
            if name in self.lowest:
                if size < self.lowest[name]:
                    return f"the guard {name} >= 1 failed"
                if size == 1 and name in self.steps:
                    return f"the guard {name} != 1 failed"
            elif size != self.sizes.get(name, size):
                return f"the guard {name} == {self.sizes[name]} failed"
        return None


def next_origin(
    shapes: dict[str, list[int]],
    sizes: dict[str, int],
    earlier: Collection[Origin],
    promised: Mapping[str, int] | None,
) -> Origin:
    """`promised` has the sizes that the user fixed, if any others were declared to vary."""
    seen = [pair for origin in earlier for pair in origin.sizes.items()]
    changed = {name for origin in earlier for name in origin.changed}
    changed |= {name for name, size in seen if sizes.get(name, size) != size}
    if promised is not None and all(sizes.get(n, size) == size for n, size in promised.items()):
        free = [name for name in sizes if name not in promised]
        varied = set(free)
    else:
        free = list(sizes) if changed or promised or 0 in sizes.values() else []
        varied = changed
    empty = {name for name, size in (*seen, *sizes.items()) if not size}
    empty |= {name for origin in earlier for name, least in origin.lowest.items() if not least}
    steps = {name: others for origin in earlier for name, others in origin.steps.items()}
    single = _single(steps, sizes, varied)
    lowest = {name: int(name not in empty) for name in free if name not in single}
    return Origin(shapes, sizes, lowest, sorted(changed), steps=steps)


def _single(
    steps: Mapping[str, list[str]], sizes: Mapping[str, int], varied: Collection[str]
) -> set[str]:
    """What a program for one entry holds at 1: that count, and a batch that has had no other."""
    ones = {name for name, size in sizes.items() if size == 1}
    single = ones.intersection(steps)
    return single | {n for step in single for n in steps[step] if n in ones and n not in varied}


def with_single_steps(origin: Origin, sizes: Mapping[str, int]) -> dict[str, int]:
    """The sizes of a like call that adds one entry. What spans the whole cache shrinks too."""
    steps = {sizes[name] for name in origin.steps if name in origin.lowest}
    caches = {sizes[name] for name, least in origin.lowest.items() if not least}
    totals = {cache + step: cache + 1 for cache, step in product(caches, steps)}
    others = {name for names in origin.steps.values() for name in names}
    spanning = (name for name, least in origin.lowest.items() if least and name not in others)
    shrunk = {name: totals.get(sizes[name], sizes[name]) for name in spanning}
    return {**sizes, **shrunk, **{name: 1 for name in origin.steps if name in origin.lowest}}


def corrected(origin: Origin, graph: Graph) -> Origin:
    """In the light of the graph that was traced for it. The same object, if that graph serves.

    It notes the steps that it finds in `origin`.
    """
    if not origin.lowest:
        return origin
    held = {name for guard in graph.scope.guards for name in _held_by(guard, graph.scope)}
    found = list(_caches(graph, origin.lowest))
    caches = {cache.length for cache in found}
    steps = {x.step: x.others for x in found if x.step and x.step not in caches}
    single = _single(steps, origin.sizes, origin.changed)
    origin.steps = origin.steps | steps
    held = held.difference(origin.changed) | single
    lowest = {n: 0 if n in caches else least for n, least in origin.lowest.items() if n not in held}
    return origin if lowest == origin.lowest else replace(origin, lowest=lowest)


def _held_by(guard: Guard, scope: Scope) -> list[str]:
    """Kernels are much slower for not knowing these, and would serve no other size for it."""

    def can_grow(names: Collection[str]) -> bool:
        grown = ({name: scope.values[name] * a + b for name in names} for a, b in _GROWTHS)
        return any(
            Scope(scope.values | sizes).present(guard.left - guard.right) == 0
            for sizes in grown
            if any(sizes.values())
        )

    if guard.relation != "==" or not guard.symbols <= scope.values.keys():
        return []
    return [] if can_grow(guard.symbols) else [n for n in guard.symbols if not can_grow([n])]


class _Cache(NamedTuple):
    """By the dimensions' names."""

    length: str
    step: str | None
    """What it gains, if that is one dimension."""
    others: list[str]


def _caches(graph: Graph, lowest: Mapping[str, int]) -> Iterable[_Cache]:
    """The inputs of which an output is a longer form. Such an input starts empty."""
    scope = graph.scope
    names: dict[Index, str] = {Symbol(name, n).index: name for name, n in lowest.items()}
    inputs = {indices_of(x.results[0].shape) for x in graph.nodes() if isinstance(x.op, Input)}
    outputs = {indices_of(x.shape) for x in graph.outputs.values()}
    for before, after in product(inputs, outputs):
        pairs = [(a, b) for a, b in zip(before, after, strict=False) if a != b]
        if len(before) == len(after) and len(pairs) == 1:
            ((size, grown),) = pairs
            if isinstance(size, Polynomial) and size in names and not isinstance(grown, int):
                if_empty = Scope(scope.values | {names[size]: 0}).present(grown)
                if if_empty > 0 and scope.present(grown - size) > 0:
                    others = [names[n] for n in before if n in names and n != size]
                    yield _Cache(names[size], names.get(grown - size), others)

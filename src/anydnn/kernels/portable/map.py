"""Descriptor of map.cl."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.expr.index import Coordinate, Index, ceil_divide, leaves
from anydnn.kernels.problems import MapProblem
from anydnn.kernels.template import Parameters, Site, Template
from anydnn.kernels.walk import Access, Walk, accesses, best_walk
from anydnn.program import Kernel

_CPU_RUN_ELEMENTS = 8192


def vector_walk(
    name: str, axes: Sequence[Coordinate], memory: Sequence[Access], site: Site
) -> Walk:
    """Vectors as wide as suits the tensors that stream along the fastest axis."""
    streaming = [a.itemsize for a in memory if axes and axes[-1] in leaves(a.offset)] or [4]
    width = site.vector_width(max(streaming) if site.on_cpu else min(streaming))
    return best_walk(name, axes, width, memory, site.on_cpu)


def elementwise_dispatch(vectors: Index, width: int, site: Site) -> tuple[int, int]:
    """The threads in a group, and the vectors that each thread takes."""
    if site.on_cpu:
        run = _CPU_RUN_ELEMENTS // width
        return 1, min(run, vectors) if isinstance(vectors, int) else run
    return min(128, site.target.max_group_size), 1


class Map(Template[MapProblem]):
    name = family = "map"
    has_barriers = False

    def kernels(self, problem: MapProblem, parameters: Parameters, site: Site) -> list[Kernel]:
        builder, cases = site.builder(), []
        starts: list[Index] = [0]
        for n, part in enumerate([problem, *problem.siblings]):
            walk = vector_walk("position", part.axes, accesses((), part.stores), site)
            threads, run = elementwise_dispatch(walk.vectors, walk.width, site)
            builder.write(f"compute{n}", [walk], part.stores)
            sizes = map(builder.signature.size, (starts[-1], walk.vectors, walk.width, run))
            cases.append(f"PART(compute{n}, {', '.join(sizes)})")
            starts.append(starts[-1] + ceil_divide(walk.vectors, threads * run))
        firsts = list(map(builder.signature.size, starts[:-1]))
        builder.define(PARTS=bisecting("group", cases, firsts), BACKWARDS=not site.on_cpu)
        return [builder.kernel(self.name, ["portable/map.cl"], starts[-1], threads)]


def bisecting(number: str, cases: Sequence[str], starts: Sequence[Index | str]) -> str:
    """C that runs the last case whose start `number` has reached."""
    if not (half := len(cases) // 2):
        return cases[0]
    low = bisecting(number, cases[:half], starts[:half])
    high = bisecting(number, cases[half:], starts[half:])
    return f"if ({number} < {starts[half]}) {{ {low} }} else {{ {high} }}"

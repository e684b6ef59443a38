"""Descriptor of map.cl."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.expr.index import Index, Variable, ceil_divide
from anydnn.kernels.accessors import Kernel
from anydnn.kernels.problems import MapProblem
from anydnn.kernels.template import Context, Parameters, Template
from anydnn.kernels.walk import Access, Walk, accesses, best_walk

_CPU_RUN_ELEMENTS = 8192


def vector_walk(
    name: str, axes: Sequence[Variable], memory: Sequence[Access], context: Context
) -> Walk:
    """Vectors as wide as suits the tensors that stream along the fastest axis."""
    streaming = [a.itemsize for a in memory if axes and axes[-1] in getattr(a.offset, "leaves", ())]
    width = context.vector_width(
        max(streaming, default=4) if context.on_cpu else min(streaming, default=4)
    )
    return best_walk(name, axes, width, memory, context.on_cpu)


def elementwise_dispatch(vectors: Index, width: int, context: Context) -> tuple[int, int]:
    """The threads in a group, and the vectors that each thread takes."""
    if context.on_cpu:
        run = _CPU_RUN_ELEMENTS // width
        return 1, min(run, vectors) if isinstance(vectors, int) else run
    return min(128, context.target.max_group_size), 1


class Map(Template[MapProblem]):
    name = family = "map"

    def kernels(
        self, problem: MapProblem, parameters: Parameters, context: Context
    ) -> list[Kernel]:
        walk = vector_walk("position", problem.axes, accesses((), problem.stores), context)
        threads, run = elementwise_dispatch(walk.vectors, walk.width, context)
        builder = context.builder()
        builder.define(VECTORS=walk.vectors, WIDTH=walk.width, RUN=run)
        builder.write("compute", [walk], problem.stores)
        return [
            builder.kernel(self.name, ["map.cl"], ceil_divide(walk.vectors, threads * run), threads)
        ]

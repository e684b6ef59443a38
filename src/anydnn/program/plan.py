"""A program's kernels and memory as JSON-serialisable data, for given sizes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from anydnn.expr.scalar import Buffer
from anydnn.expr.size import Scope
from anydnn.program.memory import arena_offsets
from anydnn.program.program import Program
from anydnn.program.source import translation_unit
from anydnn.program.steps import Kernel, Repeat, ranged_kernels


def _kernel(kernel: Kernel, sizes: Mapping[Buffer, int], scope: Scope) -> dict[str, Any]:
    work = kernel.work
    # A kernel that picks rows from a table, or fills part of a buffer, does not move all of it.
    most = scope.present(work.points) if work else None
    moved = (min(sizes[b], most * b.dtype.itemsize) if most else sizes[b] for b in kernel.buffers)
    is_own = work and kernel.source.template.startswith(("gemm", "gemv")) == (work.family == "gemm")
    return {
        "kernel": kernel.source.template,
        "nodes": list(kernel.nodes),
        "reads": [buffer.id for buffer in kernel.buffers if buffer not in kernel.written],
        "writes": [buffer.id for buffer in kernel.buffers if buffer in kernel.written],
        "flops": scope.present(work.operations) if work and is_own else 0,
        "bytes": sum(moved),
        "kernels considered": dict(work.verdicts) if work else {},
        "source": translation_unit([kernel.source]),
    }


def _places(program: Program, scope: Scope) -> tuple[dict[Buffer, dict[str, Any]], list[int]]:
    places: dict[Buffer, dict[str, Any]] = {}
    arenas: list[int] = []
    for arena in (arena for stage in program.stages for arena in stage.arenas):
        offsets, nbytes = arena_offsets(arena, [scope.present(tenant.nbytes) for tenant in arena])
        for tenant, offset in zip(arena, offsets, strict=True):
            places[tenant.buffer] = {"kind": "activation", "arena": len(arenas), "offset": offset}
        arenas.append(nbytes)
    loops = (x for stage in program.stages for x in stage.steps if isinstance(x, Repeat))
    places |= {b: {"kind": "growing"} for x in loops if x.sizes for b in x.sizes.buffers}
    for kind, named in (("input", program.inputs), ("variable", program.variables)):
        places |= {buffer: {"kind": kind, "name": name} for name, buffer in named.items()}
    places |= {b: {"kind": "output", "name": name} for name, (b, _) in program.outputs.items()}
    for buffer, (recipe, _) in program.weights.items():
        places[buffer] = {"kind": "weights", "name": ", ".join(recipe.variables) or "constant"}
    return places, arenas


def plan(program: Program, scope: Scope) -> dict[str, Any]:
    launches = ranged_kernels([step for stage in program.stages for step in stage.steps])
    chosen = (k for k, ranges in launches if all(a < scope.present(x) <= b for x, a, b in ranges))
    kernels = [part for k in chosen for part in k.unchained if scope.present(part.groups) > 0]
    uses: dict[Buffer, list[int]] = {}
    for number, kernel in enumerate(kernels):
        for buffer in kernel.buffers:
            uses.setdefault(buffer, []).append(number)
    sizes = {buffer: scope.present(program.nbytes[buffer]) for buffer in uses}
    places, arenas = _places(program, scope)
    buffers = [
        {
            "id": buffer.id,
            "kind": "status",
            "name": program.contents.get(buffer, "scratch"),
            "dtype": str(buffer.dtype),
            "bytes": sizes[buffer],
            "first": numbers[0],
            "last": numbers[-1],
        }
        | places.get(buffer, {})
        for buffer, numbers in uses.items()
    ]
    described = [_kernel(kernel, sizes, scope) for kernel in kernels]
    return {"kernels": described, "buffers": buffers, "arenas": arenas}

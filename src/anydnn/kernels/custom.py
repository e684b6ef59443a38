"""A user's kernel, with the JIT constants of its tensors."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.errors import ShapeError
from anydnn.expr.index import product
from anydnn.expr.scalar import Buffer
from anydnn.expr.signature import c_type, stored_dtype
from anydnn.expr.size import map_sizes
from anydnn.graph.custom import Custom
from anydnn.program import Kernel, UserSource
from anydnn.tensor.dtype import float16
from anydnn.tensor.layout import Layout

_PREAMBLE = "#ifdef cl_khr_fp64\n#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n#endif\n"


def _constants(name: str, layout: Layout) -> str:
    axes, blocks = range(len(layout.shape)), dict(layout.format.blocks)
    placed = [f"((i{axis}) + {lower})" for axis, (lower, _) in enumerate(layout.margins)]
    digits = [
        f"{placed[a]} / {blocks[a]}" if a in blocks else placed[a] for a in layout.format.order
    ]
    digits += [f"{placed[axis]} % {size}" for axis, size in blocks.items()]
    extents = [int(extent) for extent in layout.physical_shape]
    pitches = [product(extents[place + 1 :]) for place in range(len(extents))]
    terms = [f"{digit} * {pitch}" for digit, pitch in zip(digits, pitches, strict=True)]
    constants = {
        "TYPE": "half" if layout.dtype == float16 else c_type(stored_dtype(layout.dtype)),
        "RANK": len(axes),
        "COUNT": product(map(int, layout.shape)),
        **{f"SIZE{axis}": layout.shape[axis] for axis in axes},
        f"INDEX({', '.join(f'i{axis}' for axis in axes)})": f"({' + '.join(terms) or 0})",
    }
    if not blocks:
        constants["OFFSET"] = layout.offset([0] * len(axes))
        constants |= {f"PITCH{a}": n for a, n in zip(layout.format.order, pitches, strict=True)}
    return "".join(f"#define {name}_{key} {value}\n" for key, value in constants.items())


def user_kernel(op: Custom, buffers: Sequence[Buffer]) -> Kernel:
    """Its sizes are constants, so it serves their present values alone."""
    op = map_sizes(op, int)
    grid = tuple(map(int, op.global_size))
    if op.local_size and any(n % part for n, part in zip(grid, op.local_size, strict=True)):
        raise ShapeError(f"{op.entry}: local_size {op.local_size} must divide global_size {grid}")
    constants = [
        _constants(f"{side}{n}", layout)
        for side, layouts in (("INPUT", op.inputs), ("OUTPUT", op.outputs))
        for n, layout in enumerate(layouts)
    ]
    text = "".join([_PREAMBLE, *constants, op.source])
    source = UserSource(
        "custom", text, op.entry, op.options, len(op.arguments), grid, op.local_size
    )
    arguments = tuple(buffers[position] for position in op.arguments)
    return Kernel(source, arguments, frozenset(buffers[len(op.inputs) :]), (), 0, int(all(grid)), 1)

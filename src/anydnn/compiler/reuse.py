"""A model repeats its layers. Problems that differ only in their buffers share one selection."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

from anydnn.expr.index import Index
from anydnn.expr.scalar import Buffer, Scalar, lookups, operands_first
from anydnn.kernels.problems import Problem
from anydnn.kernels.selector import Selection
from anydnn.kernels.template import Context, Memory
from anydnn.tensor.dtype import DType
from anydnn.tensor.layout import Layout


def _outline(problem: Problem, context: Context) -> tuple[Hashable, list[Buffer]]:
    """The problem with each buffer replaced by its number in order of use, and those buffers."""
    buffers: dict[Buffer, int] = {}
    numbers: dict[Scalar, int] = {}
    steps: list[Hashable] = []

    def of(item: Any) -> Any:
        if isinstance(item, Buffer):
            return buffers.setdefault(context.aliases.get(item, item), len(buffers)), item.dtype
        if isinstance(item, Scalar):
            for x in () if item in numbers else operands_first([item]):
                if numbers.setdefault(x, len(steps)) == len(steps):
                    # As text, because 0.0 and -0.0 are equal numbers but different literals.
                    detail = repr(of(x.detail))
                    steps.append(
                        (x.kind, x.dtype, detail, x.indices, *map(numbers.get, x.operands))
                    )
            return numbers[item]
        if is_dataclass(item):
            return type(item), *(of(getattr(item, part.name)) for part in fields(item))
        return tuple(map(of, item)) if isinstance(item, tuple) else item

    # An index that comes from data hides a buffer in its offset, so such a problem stands alone.
    outline = of(problem)
    has_lookups = any(lookups(position) for x in numbers for position in x.indices)
    return (outline, context.wide, has_lookups and object(), *steps), list(buffers)


@dataclass
class _Recording:
    """What a selection asked of the memory."""

    memory: Memory
    scratches: dict[Buffer, Index] = field(default_factory=dict)
    layouts: dict[Buffer, Layout] = field(default_factory=dict)

    def scratch(self, dtype: DType, count: Index) -> Buffer:
        buffer = self.memory.scratch(dtype, count)
        self.scratches[buffer] = count
        return buffer

    def counters(self) -> Buffer:
        return self.memory.counters()

    def pack(self, weights: Buffer, layout: Layout) -> None:
        self.layouts[weights] = layout
        self.memory.pack(weights, layout)


class Selections:
    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[Selection, list[Buffer], _Recording]] = {}

    def get(
        self,
        problem: Problem,
        context: Context,
        variant: str,
        select: Callable[[Context], Selection],
    ) -> Selection:
        outline, buffers = _outline(problem, context)
        if (outline, variant) not in self._made:
            recording = _Recording(context.memory)
            selection = select(replace(context, memory=recording))
            self._made[outline, variant] = selection, buffers, recording
            return selection
        selection, originals, recording = self._made[outline, variant]
        renamed = dict(zip(originals, buffers, strict=True))
        renamed |= {b: context.memory.scratch(b.dtype, n) for b, n in recording.scratches.items()}
        for weights, layout in recording.layouts.items():
            context.memory.pack(renamed[weights], layout)
        kernels = [
            replace(
                kernel,
                buffers=tuple(renamed.get(buffer, buffer) for buffer in kernel.buffers),
                written=frozenset(renamed.get(buffer, buffer) for buffer in kernel.written),
            )
            for kernel in selection.kernels
        ]
        return replace(selection, kernels=kernels)

"""Problems that differ only in their buffers share one selection: within a model, whose layers
repeat, and from one process to the next, where writing kernels would be a third of the start-up."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

from anydnn.compiler.settings import Cache
from anydnn.expr.index import Index, Polynomial
from anydnn.expr.scalar import Buffer, Scalar, lookups, operands_first
from anydnn.kernels.problems import Problem
from anydnn.kernels.selector import Selection
from anydnn.kernels.template import Site, Workspace
from anydnn.program import Kernel, Source
from anydnn.tensor.dtype import DType, as_dtype
from anydnn.tensor.layout import Format, Layout

Pattern = dict[str, Any]
"""A selection with numbers in place of buffers. If its sizes are fixed, it is JSON."""


def _outline(problem: Problem, site: Site) -> tuple[str | None, list[Buffer]]:
    """The problem as text, with each buffer replaced by its number, and those buffers."""
    buffers: dict[Buffer, int] = {}
    numbers: dict[Scalar, int] = {}
    steps: list[object] = []

    def of(item: Any) -> Any:
        if isinstance(item, Buffer):
            number = buffers.setdefault(site.aliases.get(item, item), len(buffers))
            return number, item.dtype
        if isinstance(item, Scalar):
            for x in () if item in numbers else operands_first([item]):
                if numbers.setdefault(x, len(steps)) == len(steps):
                    operands = [numbers[operand] for operand in x.operands]
                    steps.append((x.kind, x.dtype, of(x.detail), of(x.indices), operands))
            return numbers[item]
        if isinstance(item, Polynomial):
            return item.key
        if is_dataclass(item):
            return type(item).__name__, *(of(getattr(item, part.name)) for part in fields(item))
        return tuple(map(of, item)) if isinstance(item, tuple) else item

    text = repr((of(problem), site.wide, steps))
    # An index that comes from data hides a buffer in an offset, so such a problem stands alone.
    has_lookups = any(lookups(position) for x in numbers for position in x.indices)
    return None if has_lookups else text, list(buffers)


@dataclass
class _Recording(Workspace):
    """A Workspace that notes what a selection asks of it."""

    workspace: Workspace
    buffers: list[Buffer]
    requests: list[tuple[str, Index] | None] = field(default_factory=list)
    """A scratch buffer's type and size, or None for the counters."""
    layouts: dict[Buffer, Layout] = field(default_factory=dict)

    def scratch(self, dtype: DType, count: Index) -> Buffer:
        self.requests.append((dtype.name, count))
        self.buffers.append(self.workspace.scratch(dtype, count))
        return self.buffers[-1]

    def counters(self) -> Buffer:
        self.requests.append(None)
        self.buffers.append(self.workspace.counters())
        return self.buffers[-1]

    def pack(self, weights: Buffer, layout: Layout) -> None:
        self.layouts[weights] = layout
        self.workspace.pack(weights, layout)

    def pattern(self, selection: Selection) -> Pattern:
        number = self.buffers.index

        def numbered(k: Kernel) -> tuple[object, ...]:
            source = k.source.text, k.source.template, k.source.form
            arguments = [(number(buffer), buffer in k.written) for buffer in k.buffers]
            return source, arguments, k.sizes, k.size_bytes, k.groups, k.group_size

        return {
            "template": selection.template,
            "verdicts": selection.verdicts,
            "requests": self.requests,
            "layouts": [
                (number(buffer), x.shape, x.format.order, x.format.blocks, x.padding)
                for buffer, x in self.layouts.items()
            ],
            "ways": [list(map(numbered, way)) for way in selection.ways],
            "limits": selection.limits,
        }


def _instance(pattern: Pattern, own: Sequence[Buffer], workspace: Workspace) -> Selection:
    buffers = list(own)
    for request in pattern["requests"]:
        buffers.append(
            workspace.scratch(as_dtype(request[0]), request[1]) if request else workspace.counters()
        )
    for number, shape, order, blocks, padding in pattern["layouts"]:
        format, weights = Format(tuple(order), tuple(map(tuple, blocks))), buffers[number]
        workspace.pack(
            weights, Layout(weights.dtype, tuple(shape), format, tuple(map(tuple, padding)))
        )

    def kernel(numbered: Sequence[Any]) -> Kernel:
        (text, template, form), arguments, sizes, *dispatch = numbered
        used = tuple(buffers[number] for number, _ in arguments)
        written = frozenset(buffers[number] for number, is_written in arguments if is_written)
        return Kernel(Source(template, text, form=form), used, written, tuple(sizes), *dispatch)

    ways = [list(map(kernel, way)) for way in pattern["ways"]]
    return Selection(pattern["template"], ways, pattern["limits"], pattern["verdicts"])


class Selections:
    def __init__(self, cache: Cache | None) -> None:
        self._cache = cache
        self._patterns: dict[str, Pattern] = {}

    def get(
        self,
        problem: Problem,
        site: Site,
        variant: str,
        select: Callable[[Site], Selection],
    ) -> Selection:
        """`variant` spells out whatever else the selection depends on."""
        outline, buffers = _outline(problem, site)
        if outline is None:
            return select(site)
        key = f"{variant} {outline}"
        if key not in self._patterns and self._cache and (saved := self._cache.get(key)):
            self._patterns[key] = json.loads(saved)
        if key in self._patterns:
            return _instance(self._patterns[key], buffers, site.workspace)
        recording = _Recording(site.workspace, buffers)
        selection = select(replace(site, workspace=recording))
        self._patterns[key] = recording.pattern(selection)
        if self._cache and not site.scope.values:
            self._cache.put(key, json.dumps(self._patterns[key]).encode())
        return selection

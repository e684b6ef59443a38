"""Problems that differ only in their buffers share one selection: within a model, whose layers
repeat, and from one process to the next, where writing kernels would be a third of the start-up."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, NamedTuple

from anydnn.compiler.settings import Cache
from anydnn.expr.index import Index, Polynomial
from anydnn.expr.scalar import Buffer, Scalar, lookups, operands_first
from anydnn.kernels.problems import Problem
from anydnn.kernels.selector import Selection
from anydnn.kernels.template import Site, Workspace
from anydnn.program import Kernel, from_bytes, to_bytes
from anydnn.tensor.dtype import DType
from anydnn.tensor.layout import Layout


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
    requests: list[tuple[DType, Index] | None] = field(default_factory=list)
    """A scratch buffer's type and size, or None for the counters."""
    layouts: dict[Buffer, Layout] = field(default_factory=dict)

    def scratch(self, dtype: DType, count: Index) -> Buffer:
        self.requests.append((dtype, count))
        self.buffers.append(self.workspace.scratch(dtype, count))
        return self.buffers[-1]

    def counters(self) -> Buffer:
        self.requests.append(None)
        self.buffers.append(self.workspace.counters())
        return self.buffers[-1]

    def pack(self, weights: Buffer, layout: Layout) -> None:
        self.layouts[weights] = layout
        self.workspace.pack(weights, layout)


class _Pattern(NamedTuple):
    """A selection, and what a `_Recording` noted of it."""

    template: str
    ways: list[list[Kernel]]
    limits: list[int]
    verdicts: Mapping[str, str]
    buffers: list[Buffer]
    requests: list[tuple[DType, Index] | None]
    layouts: dict[Buffer, Layout]

    def instance(self, own: Sequence[Buffer], workspace: Workspace) -> Selection:
        granted = (workspace.scratch(*x) if x else workspace.counters() for x in self.requests)
        new = dict(zip(self.buffers, [*own, *granted], strict=True)).__getitem__
        for weights, layout in self.layouts.items():
            workspace.pack(new(weights), layout)

        def moved(k: Kernel) -> Kernel:
            buffers, written = tuple(map(new, k.buffers)), frozenset(map(new, k.written))
            return replace(k, buffers=buffers, written=written)

        ways = [list(map(moved, way)) for way in self.ways]
        return Selection(self.template, ways, self.limits, self.verdicts)


class Selections:
    def __init__(self, cache: Cache | None) -> None:
        self._cache = cache
        self._patterns: dict[str, _Pattern] = {}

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
            self._patterns[key] = _Pattern(*from_bytes(saved))
        if key in self._patterns:
            return self._patterns[key].instance(buffers, site.workspace)
        recording = _Recording(site.workspace, buffers)
        selection = select(replace(site, workspace=recording))
        notes = recording.buffers, recording.requests, recording.layouts
        self._patterns[key] = _Pattern(
            selection.template, selection.ways, selection.limits, selection.verdicts, *notes
        )
        if self._cache and not site.scope.values:
            self._cache.put(key, to_bytes(tuple(self._patterns[key])))
        return selection

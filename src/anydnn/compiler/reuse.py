"""Problems that share an outline share one selection: within a model, whose layers repeat, and from
one process to the next, where writing kernels would be a third of the start-up."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from anydnn.compiler.outlines import ProblemOutline, unknowns_of
from anydnn.compiler.settings import SourceCache
from anydnn.expr.index import Index, Substitution, substitute
from anydnn.expr.scalar import Buffer, Scalar
from anydnn.kernels.problems import Problem
from anydnn.kernels.selector import Selection
from anydnn.kernels.template import Site, Workspace
from anydnn.program import Kernel, from_bytes, to_bytes
from anydnn.tensor.dtype import DType
from anydnn.tensor.layout import Layout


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


def _filled_in(selection: Selection, values: Substitution) -> Selection:
    def kernel(k: Kernel) -> Kernel:
        sizes = tuple(replace(x, size=substitute(x.size, values)) for x in k.sizes)
        return replace(k, sizes=sizes, groups=substitute(k.groups, values))

    return replace(selection, ways=[list(map(kernel, way)) for way in selection.ways])


class Selections:
    def __init__(self, outlines: Iterable[ProblemOutline], cache: SourceCache | None) -> None:
        """It needs all of a program's outlines, to tell which of their numbers differ."""
        self._cache = cache
        self._patterns: dict[str, _Pattern] = {}
        alike: dict[str, list[ProblemOutline]] = {}
        for outline in outlines:
            alike.setdefault(outline.text, []).append(outline)
        self._unknowns = {text: unknowns_of(same) for text, same in alike.items()}

    def get(
        self,
        outline: ProblemOutline,
        site: Site,
        variant: str,
        select: Callable[[Problem, Site], Selection],
    ) -> Selection:
        """`variant` spells out whatever else the selection depends on."""
        unknowns, buffers = self._unknowns[outline.text], list(outline.buffers)
        known = (x.key if isinstance(x, Scalar) else x for x in outline.numbers)
        numbers = [unknowns[n].key if n in unknowns else x for n, x in enumerate(known)]
        key = f"{variant} {site.wide} {outline.text} {numbers}"
        if key not in self._patterns and self._cache and (saved := self._cache.get(key)):
            self._patterns[key] = _Pattern(*from_bytes(saved))
        if key in self._patterns:
            selection = self._patterns[key].instance(buffers, site.workspace)
        else:
            recording = _Recording(site.workspace, buffers)
            selection = select(outline.generalised(unknowns), replace(site, workspace=recording))
            notes = recording.buffers, recording.requests, recording.layouts
            self._patterns[key] = _Pattern(
                selection.template, selection.ways, selection.limits, selection.verdicts, *notes
            )
            if self._cache and not site.scope.values:
                self._cache.put(key, to_bytes(tuple(self._patterns[key])))
        return _filled_in(selection, outline.values_of(unknowns)) if unknowns else selection

"""Turns fused groups into kernels, through the selector."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from anydnn.compiler.description import Implementation
from anydnn.compiler.fusion import BranchItem, CustomItem, Fusion, LoopItem
from anydnn.compiler.groups import Group
from anydnn.compiler.outlines import ProblemOutline
from anydnn.compiler.reach import reach_of_product
from anydnn.compiler.reuse import Selections
from anydnn.errors import UnsupportedError
from anydnn.expr import scalar
from anydnn.expr.evaluation import symbols_in
from anydnn.expr.index import Index
from anydnn.expr.scalar import Buffer
from anydnn.expr.size import count, indices_of
from anydnn.graph.compute import Matmul
from anydnn.graph.custom import Custom
from anydnn.graph.node import Label, Value
from anydnn.kernels.custom import user_kernel
from anydnn.kernels.problems import AttentionProblem, GemmProblem, Problem, Store
from anydnn.kernels.roughness import roughened
from anydnn.kernels.selector import Override, Selection, family_of, select
from anydnn.kernels.template import Site
from anydnn.program import (
    Branch,
    CarriedSizes,
    Choose,
    Kernel,
    Read,
    Repeat,
    Step,
    Work,
    kernels_in,
)
from anydnn.program.growth import NARROW_INDEX_LIMIT
from anydnn.tensor import dtype as dtypes


@dataclass(frozen=True)
class TuningTask:
    """A choice of kernel that the tuner could improve on."""

    problem: Problem
    site: Site
    override: Override | None
    nbytes: Mapping[Buffer, Index]


def sequences(fusion: Fusion) -> Iterator[Fusion]:
    """This sequence of kernels, and every one nested in it."""
    yield fusion
    for item in fusion.items:
        if isinstance(item, LoopItem):
            yield from sequences(item.body)
        elif isinstance(item, BranchItem):
            for branch in item.branches:
                yield from sequences(branch)


def _needed_buffers(fusion: Fusion) -> Iterator[Buffer]:
    for sequence in sequences(fusion):
        yield from (home.buffer for home in sequence.updates.values())
        for item in sequence.items:
            if isinstance(item, Group):
                yield from (sequence.region.homes[value].buffer for value in item.reads)
            elif isinstance(item, CustomItem):
                yield from item.buffers
            elif not isinstance(item, LoopItem):
                yield item.buffer if isinstance(item, Read) else item.predicate


def _work(problem: Problem, selection: Selection) -> Work:
    facts = problem.family, problem.points, problem.operations, selection.verdicts
    if isinstance(problem, GemmProblem):
        return Work(*facts, (problem.a.dtype, problem.b.dtype), problem.b.weights)
    return Work(*facts, (problem.dtype,) if isinstance(problem, AttentionProblem) else (), None)


def _labels(group: Group) -> list[Label]:
    return sorted(group.labels, key=lambda label: label.serial)


def _products(group: Group) -> set[str]:
    return {x.node.label.id for x in group.members if isinstance(x.op, Matmul) and x.node.label}


@contextmanager
def _blaming(group: Group) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"{', '.join(map(str, _labels(group)[:3]))}: {error}") from None


class Emitter:
    def __init__(self, fusion: Fusion, outputs: Iterable[Buffer]) -> None:
        self.settings = fusion.settings
        self.scope = fusion.scope
        self.buffers = fusion.region.buffers
        self.needed = {*outputs, *self.buffers.aliases, *_needed_buffers(fusion)}
        self.implementations: dict[Label, Implementation] = {}
        self.tasks: dict[str, TuningTask] = {}
        self.contents: dict[Buffer, str] = {}
        self._overridden: set[str] = set()
        groups = (x for each in sequences(fusion) for x in each.items if isinstance(x, Group))
        self._stores = {group: group.stores(self.needed) for group in groups}
        self._outlines = {x: self._outline(x) for x, stores in self._stores.items() if stores}
        self._products = {name for group in self._outlines for name in _products(group)}
        self._selections = Selections(self._outlines.values(), self.settings.cache)

    def steps(self, fusion: Fusion) -> tuple[Step, ...]:
        steps: list[Step] = []
        for item in fusion.items:
            if isinstance(item, Group):
                steps += self._kernels(item)
            elif isinstance(item, LoopItem):
                steps.append(self._repeat(item))
            elif isinstance(item, BranchItem):
                steps.append(Branch(item.predicate, *map(self.steps, item.branches)))
            elif isinstance(item, CustomItem):
                steps.append(self._custom(item))
            else:
                steps.append(item)
        self.contents |= {
            home.buffer: value.node.label.id
            for value, home in fusion.region.homes.items()
            if value.node.label
        }
        return tuple(steps)

    def check_overrides(self) -> None:
        for label, implementation in self.implementations.items():
            if label.id in self.settings.kernels.keys() - self._overridden:
                raise UnsupportedError(
                    f"{label}: the kernel {self.settings.kernels[label.id]} cannot take the place "
                    f"of {implementation.name}"
                )

    def _repeat(self, item: LoopItem) -> Repeat:
        body, sizes = self.steps(item.body), None
        if resizing := item.op.resizing:
            names, nbytes = resizing.names, self.buffers.nbytes
            used = dict.fromkeys(x for kernel in kernels_in(body) for x in kernel.buffers)
            sizes = CarriedSizes(
                names,
                indices_of(resizing.first),
                indices_of(resizing.following),
                self.scope.guards_of(item.op.loop),
                tuple(x for x in used if not symbols_in([nbytes[x]]).isdisjoint(names)),
            )
        return Repeat(item.count, item.counter, body, item.until, sizes)

    def _custom(self, item: CustomItem) -> Kernel:
        op, label = item.node.op, item.node.label
        assert isinstance(op, Custom) and label
        self.implementations[label.written] = Implementation("custom", op.outputs)
        return replace(user_kernel(op, item.buffers), nodes=(label.id,))

    def _outline(self, group: Group) -> ProblemOutline:
        with _blaming(group):
            problem = group.problem(self._stores[group])
        if self.settings.target.has_rough_functions:
            problem = roughened(problem)
        return ProblemOutline(problem, self.buffers.aliases, loose=group.is_in_a_crowd)

    def _kernels(self, group: Group) -> Sequence[Step]:
        homes, stores = group.region.homes, self._stores[group]
        if not stores:
            return []
        labels, problem = _labels(group), self._outlines[group].problem
        with _blaming(group):
            selection = self._select(group, problem, stores)
        layouts = tuple(homes[value].layout for value in stores)
        for label in (label.written for label in labels):
            # A node that spans several kernels is known by the first that is more than a map.
            if label not in self.implementations or self.implementations[label].name == "map":
                self.implementations[label] = Implementation(
                    selection.template, layouts, selection.verdicts
                )
        ids = tuple(label.id for label in labels)
        work = _work(problem, selection)
        ways = tuple(tuple(replace(k, nodes=ids, work=work) for k in way) for way in selection.ways)
        if isinstance(problem, GemmProblem) and selection.limits:
            return [Choose(problem.m.extent, tuple(selection.limits), ways)]
        return ways[0]

    def _select(self, group: Group, problem: Problem, stores: Mapping[Value, Store]) -> Selection:
        settings, homes = self.settings, group.region.homes
        elements = [*group.shared_elements(), *(store.value for store in stores.values())]
        types = {x.dtype for x in scalar.operands_first(elements)}
        if dtypes.float64 in types and not settings.target.float64:
            raise UnsupportedError(f"{settings.target.name} has no float64; cast to float32")
        stored_sizes = (count(homes[x].layout.physical_shape) for x in (*group.reads, *stores))
        sizes = group.sizes
        is_vast = any(isinstance(size, int) and size >= NARROW_INDEX_LIMIT for size in sizes)
        if is_vast and isinstance(problem, GemmProblem) and settings.target.kind == "gpu":
            sizes = set() if reach_of_product(problem, elements) < NARROW_INDEX_LIMIT else sizes
        is_wide = any(size >= NARROW_INDEX_LIMIT for size in dict.fromkeys([*sizes, *stored_sizes]))
        site = Site(settings.target, self.scope, self.buffers, is_wide, self.buffers.aliases)
        # A node's views and casts may lie in other kernels, for which its template is not meant.
        own = _products(group)
        ids = (x.id for x in group.labels if not own or x.id in own or x.id not in self._products)
        keys = [
            k
            for k in (*ids, problem.family)
            if k in settings.kernels
            and (k == problem.family or family_of(settings.kernels[k]) == problem.family)
        ]
        override = settings.kernels[keys[0]] if keys else None
        self._overridden.update(keys)
        measured = None
        if key := problem.tuning_key():
            self.tasks.setdefault(key, TuningTask(problem, site, override, self.buffers.nbytes))
            measured = settings.tuned(key)
        choose = partial(select, override=override, measured=measured)
        return self._selections.get(self._outlines[group], site, repr((override, measured)), choose)

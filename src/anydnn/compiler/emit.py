"""Turns fused groups into kernels, through the selector."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from anydnn.compiler.fusion import BranchItem, Fusion, LoopItem
from anydnn.compiler.groups import Group
from anydnn.compiler.program import Branch, Implementation, Read, Repeat, Step
from anydnn.errors import UnsupportedError
from anydnn.expr import scalar
from anydnn.expr.scalar import Buffer
from anydnn.expr.size import count, same
from anydnn.graph.node import Label
from anydnn.kernels.accessors import Kernel
from anydnn.kernels.problems import Store
from anydnn.kernels.selector import select
from anydnn.kernels.template import Context
from anydnn.tensor import dtype as dtypes

# Half the range of an int, which leaves room for tiles that overrun an edge.
_NARROW_INDEX_LIMIT = 2**30


def sequences(fusion: Fusion) -> Iterator[Fusion]:
    """This sequence of kernels, and every one nested in it."""
    yield fusion
    for item in fusion.items:
        nested = (
            [item.body]
            if isinstance(item, LoopItem)
            else item.branches
            if isinstance(item, BranchItem)
            else []
        )
        for inner in nested:
            yield from sequences(inner)


def _needed_buffers(fusion: Fusion) -> Iterator[Buffer]:
    for sequence in sequences(fusion):
        yield from (update.destination.buffer for update in sequence.updates)
        for item in sequence.items:
            if isinstance(item, Group):
                yield from (sequence.region.homes[value].buffer for value in item.reads)
            elif not isinstance(item, LoopItem):
                yield item.buffer if isinstance(item, Read) else item.predicate


class Emitter:
    def __init__(self, fusion: Fusion, outputs: Iterable[Buffer]) -> None:
        self.settings, self.scope, self.buffers = (
            fusion.settings,
            fusion.scope,
            fusion.region.buffers,
        )
        self.needed = {*outputs, *self.buffers.aliases, *_needed_buffers(fusion)}
        self.implementations: dict[Label, Implementation] = {}

    def steps(self, fusion: Fusion) -> tuple[Step, ...]:
        steps: list[Step] = []
        for item in fusion.items:
            if isinstance(item, Group):
                steps += self._kernels(item)
            elif isinstance(item, LoopItem):
                steps.append(Repeat(item.count, item.counter, self.steps(item.body), item.until))
            elif isinstance(item, BranchItem):
                steps.append(Branch(item.predicate, *map(self.steps, item.branches)))
            else:
                steps.append(item)
        return tuple(steps)

    def _kernels(self, group: Group) -> list[Kernel]:
        homes, target = group.region.homes, self.settings.target
        stores = {
            value: Store(homes[value].buffer, homes[value].offset(member.at), member.element)
            for value, member in group.members.items()
            if homes[value].buffer in self.needed and not same(value.size, 0)
        }
        if not stores:
            return []
        where = ", ".join(map(str, list(group.labels)[:3]))
        elements = [*group.shared_elements(), *(store.value for store in stores.values())]
        if not target.float64 and any(
            x.dtype == dtypes.float64 for x in scalar.operands_first(elements)
        ):
            raise UnsupportedError(f"{where}: {target.name} has no float64; cast to float32")
        extents = {
            *group.sizes,
            *(count(homes[x].layout.physical_shape) for x in (*group.reads, *stores)),
        }
        wide = any(extent >= _NARROW_INDEX_LIMIT for extent in sorted(extents, key=str))
        problem, overrides = group.problem(stores), self.settings.kernels
        keys = (
            key
            for key in (*(label.id for label in group.labels), problem.family)
            if key in overrides
        )
        context = Context(target, self.scope, self.buffers, wide, self.buffers.aliases)
        try:
            selection = select(problem, context, overrides.get(next(keys, "")))
        except UnsupportedError as error:
            raise UnsupportedError(f"{where}: {error}") from None
        layouts = tuple(homes[value].layout for value in stores)
        implementation = Implementation(selection.template, layouts, selection.verdicts)
        for label in (label.written for label in group.labels):
            # A node that spans several kernels is known by the first that is more than a map.
            if label not in self.implementations or self.implementations[label].name == "map":
                self.implementations[label] = implementation
        nodes = tuple(label.id for label in sorted(group.labels, key=lambda label: label.serial))
        return [replace(kernel, nodes=nodes) for kernel in selection.kernels]

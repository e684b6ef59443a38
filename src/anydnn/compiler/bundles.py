"""Puts small maps that do not depend on each other into one launch, as an optimiser's are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from anydnn.compiler.fusion import Fusion
from anydnn.compiler.groups import Group
from anydnn.compiler.outlines import ProblemOutline
from anydnn.expr.index import Index, product
from anydnn.expr.scalar import Buffer
from anydnn.graph.node import Value
from anydnn.kernels.problems import MapProblem, Problem, Store

# Beyond this many elements a launch costs next to nothing beside the work.
_MOST_ELEMENTS = 2**22
_MOST_BUFFERS = 128
# A driver takes some 40 ms to build each map, so more slices of one buffer than this are a crowd.
_CROWD = 64
_PARTS_IN_A_CROWD = 8


class Bundle(Group):
    def __init__(self, first: Group) -> None:
        super().__init__(first.region)
        self.parts: list[Group] = []
        self.take(first)

    def take(self, part: Group) -> None:
        self.parts.append(part)
        self.members |= part.members
        self.take_over(part)

    def problem(self, stores: Mapping[Value, Store]) -> Problem:
        owned = ((tuple(stores[x] for x in p.members if x in stores), p.axes) for p in self.parts)
        first, *others = (MapProblem(*part) for part in owned if part[0])
        return replace(first, siblings=tuple(others))


def _is_small_map(group: Group) -> bool:
    elements = product(axis.extent for axis in group.axes)
    return type(group) is Group and isinstance(elements, int) and elements <= _MOST_ELEMENTS


def bundle_maps(fusion: Fusion) -> None:
    """Maps that read variables alone, such as the weights' casts, move up to join the first of
    their kind. Any other joins only the one just before it, so that no buffer lives longer."""
    _bundle(fusion, moves_up=True)
    _bundle(fusion, moves_up=False)
    _regroup_crowds(fusion)


def _bundle(fusion: Fusion, moves_up: bool) -> None:
    buffers, homes = fusion.region.buffers, fusion.region.homes
    variables = set(buffers.variables.values())
    room = min(fusion.settings.target.buffers_per_kernel, _MOST_BUFFERS)

    def memory(values: Iterable[Value]) -> set[Buffer]:
        return {buffers.aliases.get(homes[x].buffer, homes[x].buffer) for x in values}

    items, fusion.items = fusion.items, []
    bundle: Bundle | None = None
    held: set[Buffer] = set()
    read_since: set[Buffer] = set()
    written_since: set[Buffer] = set()
    for item in items:
        if not isinstance(item, Group):
            fusion.items.append(item)
            bundle = None
            continue
        reads, writes = memory(item.reads), memory(item.members)
        reads |= set() if writes.isdisjoint(variables) else {buffers.fault_word}
        writes |= {buffers.fault_word} if item.checks_indices else set()
        if not _is_small_map(item) or (moves_up and not (reads and reads <= variables)):
            fusion.items.append(item)
            bundle = bundle if moves_up else None
        elif (
            bundle
            and reads.isdisjoint(written_since)
            and writes.isdisjoint(read_since)
            and len(held | reads | writes) <= room
        ):
            bundle.take(item)
            held |= reads | writes
        else:
            fusion.items.append(bundle := Bundle(item))
            held, read_since, written_since = reads | writes, set(), set()
        read_since |= reads
        written_since |= writes


def _maps_of(item: object) -> list[Group]:
    if isinstance(item, Bundle):
        return item.parts
    return [item] if type(item) is Group else []


def _crowded(fusion: Fusion) -> set[Group]:
    """The maps that use a buffer at one of very many places."""
    users: dict[Buffer, list[Group]] = {}
    for part in (part for item in fusion.items for part in _maps_of(item)):
        for buffer in {fusion.region.homes[x].buffer for x in (*part.reads, *part.members)}:
            users.setdefault(buffer, []).append(part)

    def places(buffer: Buffer, part: Group) -> set[Index]:
        return part.offsets_read(buffer) | {x.offset for x in part.stores([buffer]).values()}

    return {
        part
        for buffer, parts in users.items()
        if len(parts) > _CROWD and len({x for p in parts for x in places(buffer, p)}) > _CROWD
        for part in parts
    }


def _regroup_crowds(fusion: Fusion) -> None:
    """The parts of a wide concatenation or split differ in their sizes and offsets alone. They are
    bundled with their like, always as many, so that a few small sources serve them all."""
    buffers, crowded = fusion.region.buffers, _crowded(fusion)

    def kind_of(part: Group) -> str:
        return ProblemOutline(
            part.problem(part.stores(buffers.nbytes)), buffers.aliases, loose=True
        ).text

    items, fusion.items = fusion.items, []
    for item in items:
        if crowded.isdisjoint(parts := _maps_of(item)):
            fusion.items.append(item)
            continue
        kinds: dict[str | None, list[Group]] = {}
        for part in parts:
            kinds.setdefault(kind_of(part) if part in crowded else None, []).append(part)
        for kind, alike in kinds.items():
            while alike:
                taken = _PARTS_IN_A_CROWD if len(alike) >= _PARTS_IN_A_CROWD else 1
                bundle = Bundle(alike.pop(0))
                for _ in range(taken - 1 if kind else len(alike)):
                    bundle.take(alike.pop(0))
                bundle.is_in_a_crowd = bool(kind)
                fusion.items.append(bundle)

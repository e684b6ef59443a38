"""Lets a variable's next value take the variable's own buffer, where every reader can go first."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from anydnn.compiler.fusion import Fusion, Update
from anydnn.compiler.groups import Group
from anydnn.expr import scalar
from anydnn.expr.scalar import Buffer
from anydnn.graph.movement import Arrange
from anydnn.graph.node import Node, Value, labelled

Followers = Mapping[Group, set[Group]]


def _reaches(start: Group, targets: set[Group], followers: Followers) -> bool:
    seen, stack = {start}, [start]
    while stack:
        for follower in followers[stack.pop()] - seen:
            if follower in targets:
                return True
            seen.add(follower)
            stack.append(follower)
    return False


def _reads_only_what_it_writes(group: Group, update: Update) -> bool:
    destination, own = update.destination, group.members[update.value]
    if any(load.detail == destination.buffer for load in scalar.loads(group.shared_elements())):
        return False
    loads = scalar.loads(member.element for member in group.members.values())
    return all(
        load.indices[0] == destination.offset(own.at)
        for load in loads
        if load.detail == destination.buffer
    )


def _in_dependency_order(groups: list[Group], followers: Followers) -> list[Group]:
    places = {group: place for place, group in enumerate(groups)}
    waiting = dict.fromkeys(groups, 0)
    for group in groups:
        for follower in followers[group]:
            waiting[follower] += 1
    ready, order = [places[group] for group in groups if not waiting[group]], []
    while ready:
        order.append(groups[heapq.heappop(ready)])
        for follower in followers[order[-1]]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, places[follower])
    return order


def _copy(fusion: Fusion, update: Update) -> tuple[Group, Value]:
    region, layout = fusion.region, update.destination.layout
    with labelled(update.value.node.label):
        (copy,) = Node(
            Arrange(layout.format), [update.value], [(layout.shape, layout.dtype)]
        ).results
    region.buffers.formats[copy], region.homes[copy] = layout.format, update.destination
    group = Group(region)
    group.start(copy)
    return group, copy


def _unless_faulted(group: Group, value: Value, update: Update) -> None:
    """A run that met a bad index leaves every variable as it was."""
    member, destination, fault_word = (
        group.members[value],
        update.destination,
        group.region.buffers.fault_word,
    )
    is_sound = scalar.call("equal", scalar.load(fault_word, 0), scalar.literal(0, fault_word.dtype))
    previous = scalar.load(destination.buffer, destination.offset(member.at))
    group.members[value] = replace(
        member, element=scalar.select(is_sound, member.element, previous)
    )


def update_in_place(fusion: Fusion, may_fault: bool) -> None:
    """Reorders the open kernels to that end. A cycle or a cross-element read costs a copy instead."""
    homes = fusion.region.homes
    groups = [item for item in fusion.items[fusion.first_open :] if isinstance(item, Group)]
    writer_of = {value: group for group in groups for value in group.members}
    readers: dict[Buffer, set[Group]] = defaultdict(set)
    for group in groups:
        for value in group.reads:
            readers[homes[value].buffer].add(group)
    followers = {
        g: {r for value in g.members for r in readers[homes[value].buffer]} - {g} for g in groups
    }
    checkers = {group for group in groups if group.checks_indices and may_fault}

    copies = []
    for update in fusion.updates:
        writer, value = writer_of.get(update.value), update.value
        earlier = (readers[update.destination.buffer] | checkers) - {writer}
        if (
            writer
            and writer not in checkers
            and _reads_only_what_it_writes(writer, update)
            and not _reaches(writer, earlier, followers)
        ):
            fusion.region.buffers.aliases[homes[value].buffer] = update.destination.buffer
            for reader in earlier:
                followers[reader].add(writer)
        else:
            writer, value = _copy(fusion, update)
            copies.append(writer)
        if may_fault:
            _unless_faulted(writer, value, update)
    fusion.items[fusion.first_open :] = [*_in_dependency_order(groups, followers), *copies]

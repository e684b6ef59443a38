"""Lets a variable's next value take the variable's own buffer, where every reader can go first.

If it replaces a slice, only that slice is written, after all else.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from anydnn.compiler.anchors import new_group
from anydnn.compiler.fusion import Fusion
from anydnn.compiler.groups import Group, Region
from anydnn.compiler.homes import Home
from anydnn.compiler.markers import Patch
from anydnn.expr import scalar
from anydnn.expr.scalar import Buffer
from anydnn.expr.size import same_shape
from anydnn.graph.compute import Replace
from anydnn.graph.movement import Arrange
from anydnn.graph.node import Label, Value, labelled, loops_of

Followers = Mapping[Group, set[Group]]

_MOST_COPIES = 16


def _reaches(start: Group, targets: set[Group], followers: Followers) -> bool:
    seen, stack = {start}, [start]
    while stack:
        for follower in followers[stack.pop()] - seen:
            if follower in targets:
                return True
            seen.add(follower)
            stack.append(follower)
    return False


def _growing_twin(group: Group, value: Value, destination: Home) -> Buffer | None:
    """Where the same map stores a loop's growing state a second time, for the rest of the step."""
    x, members, homes = value.operands[0], group.members, group.region.homes
    if type(group) is not Group or x not in members or not loops_of(value.shape):
        return None
    is_alike = replace(homes[x], buffer=destination.buffer) == destination
    return homes[x].buffer if is_alike and members[x].place == members[value].place else None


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
    assert len(order) == len(groups)
    return order


def _copy(
    region: Region, value: Value, destination: Home, copies: list[Group]
) -> tuple[Group, Value]:
    """Copies of one shape share a kernel, as far as its arguments go."""
    source = value.node.label.id if value.node.label else ""
    with labelled(Label(f"{source}:copy", "copy")):
        copy = Arrange(destination.layout.format)(value)
    region.buffers.formats[copy], region.homes[copy] = destination.layout.format, destination
    most = min(_MOST_COPIES, region.settings.target.buffers_per_kernel // 2)
    for group in copies:
        other, member = next(iter(group.members.items()))
        is_alike = same_shape(other.shape, copy.shape) and other.op == copy.op
        if is_alike and len(group.members) < most:
            group.add(copy, member.at)
            return group, copy
    copies.append(new_group(copy, region))
    return copies[-1], copy


def _patch(region: Region, value: Value, whole: Home) -> tuple[Group, Value]:
    """Copies a `Replace`'s slice to its place."""
    assert isinstance(value.op, Replace)
    (x, part, start), axis = value.operands, value.op.axis
    with labelled(value.node.label):
        patch = Patch(axis, x.shape[axis])(part, start)
    region.buffers.formats[patch], region.homes[patch] = whole.layout.format, whole
    return new_group(patch, region), patch


def _unless_faulted(group: Group, value: Value, destination: Home) -> None:
    """A run that met a bad index leaves every variable as it was."""
    member, word = group.members[value], group.region.buffers.fault_word
    is_sound = scalar.call("equal", scalar.load(word, 0), scalar.literal(0, word.dtype))
    previous = scalar.load(destination.buffer, destination.offset(member.place))
    element = scalar.select(is_sound, member.element, previous)
    group.members[value] = replace(member, element=element)


def update_in_place(fusion: Fusion, may_fault: bool) -> None:
    """Reorders the open kernels to that end. A cycle or a cross-element read costs a copy."""
    homes = fusion.region.homes
    groups = [item for item in fusion.items[fusion.first_open :] if isinstance(item, Group)]
    writer_of = {value: group for group in groups for value in group.members}
    readers: dict[Buffer, set[Group]] = defaultdict(set)
    for group in groups:
        for value in group.reads:
            readers[homes[value].buffer].add(group)
    # An earlier reader of a buffer reads only the start of a concatenation that goes on.
    places = {group: place for place, group in enumerate(groups)}
    followers = {
        g: {r for x in g.members for r in readers[homes[x].buffer] if places[r] > places[g]}
        for g in groups
    }
    checkers = {group for group in groups if group.checks_indices and may_fault}

    copies: list[Group] = []
    patches: list[Group] = []
    for value, destination in fusion.updates.items():
        writer = writer_of.get(value)
        earlier = (readers[destination.buffer] | checkers) - {writer}
        if isinstance(value.op, Replace):
            writer, value = _patch(fusion.region, value, destination)
            patches.append(writer)
        elif (
            writer is not None
            and writer not in checkers
            and writer.may_overwrite(destination, value)
            and not _reaches(writer, earlier, followers)
        ):
            fusion.region.buffers.aliases[homes[value].buffer] = destination.buffer
            if twin := _growing_twin(writer, value, destination):
                fusion.region.buffers.aliases.setdefault(twin, destination.buffer)
            for reader in earlier:
                followers[reader].add(writer)
        else:
            writer, value = _copy(fusion.region, value, destination, copies)
        if may_fault:
            _unless_faulted(writer, value, destination)
    fusion.items[fusion.first_open :] = _in_dependency_order(groups, followers) + copies + patches

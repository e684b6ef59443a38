"""Puts each stored value into a kernel.

Values are taken in order, and one may join only the latest kernel that it depends on, or a later
one. Kernels can therefore run in the order in which they were started, and no cycle can arise.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from anydnn.compiler.anchors import ReduceGroup, new_group
from anydnn.compiler.few_rows import add_twin
from anydnn.compiler.groups import Group, MisalignedError, Region
from anydnn.compiler.homes import Home
from anydnn.compiler.inline import step_counter
from anydnn.compiler.markers import Part, Weight, is_written_in_parts
from anydnn.compiler.prefixes import longer_concatenations
from anydnn.compiler.rewrite import ANCHORS, inlined_nodes
from anydnn.compiler.settings import Settings
from anydnn.expr.index import Index, maximum
from anydnn.expr.scalar import Buffer
from anydnn.expr.size import Scope, index_of, present, running_totals, same
from anydnn.graph.compute import Matmul, Reduce, Replace
from anydnn.graph.control import Carried, Cond, Loop
from anydnn.graph.custom import Custom
from anydnn.graph.movement import Concat
from anydnn.graph.node import Node, Value, in_written_order
from anydnn.program import Read

_MOST_BUFFERS = 40
# Rows of these lengths stay in the cache from one pass to the next, or are too short to share out.
_CACHED_ROW, _SHORT_ROW, _SMALL_TENSOR = 32768, 256, 65536


@dataclass
class LoopItem:
    count: Index
    counter: str
    body: Fusion
    until: Buffer | None
    op: Loop


@dataclass
class BranchItem:
    predicate: Buffer
    branches: list[Fusion]


@dataclass
class CustomItem:
    node: Node
    buffers: list[Buffer]
    """Those of its operands, then those of its results."""


@dataclass
class Fusion:
    """One sequence of kernels: the whole program, a loop's body or a branch."""

    region: Region
    settings: Settings
    scope: Scope
    items: list[Group | Read | LoopItem | BranchItem | CustomItem] = field(default_factory=list)
    updates: dict[Value, Home] = field(default_factory=dict)
    """Values that become the contents of these homes when the sequence ends."""
    assigned: dict[Value, Home] = field(default_factory=dict)
    """Homes that were fixed before their values were placed."""
    first_open: int = 0
    """Nothing joins a kernel before this one, since the host waits or steers in between."""
    _ready_after: dict[Value, int] = field(default_factory=dict)
    _last_reader: dict[Value, int] = field(default_factory=dict)
    _parts_at: dict[Home, Value] = field(default_factory=dict)

    def place(self, values: Sequence[Value], shares_prefixes: bool = False) -> None:
        """It may share them only if no later call has a value that needs a buffer of its own."""
        homes = self.region.homes

        def needs(node: Node) -> Sequence[Value]:
            return () if node.results[0] in homes else node.op.eager_operands(node)

        # The author's order frees a gradient's memory early; a depth-first one would not.
        nodes = in_written_order(values, needs)
        unplaced = [node for node in nodes if node.results[0] not in homes] * shares_prefixes
        longer = longer_concatenations(unplaced, self.region.buffers, set(values))
        for node in reversed(nodes):
            if node.results[0] not in homes and is_written_in_parts(node):
                self._assign_parts(node, longer.get(node.results[0]))
        for node in nodes:
            if node.results[0] in self.region.stored and node.results[0] not in homes:
                self._place(node)

    def wait_for(self, value: Value, meanings: tuple[str | int, ...]) -> None:
        self.place([value])
        self._close(Read(self.region.homes[value].buffer, meanings))

    def _close(self, item: Read | LoopItem | BranchItem | CustomItem) -> None:
        self.items.append(item)
        self.first_open = len(self.items)

    def _home(self, value: Value) -> Home:
        return self.assigned.pop(value, None) or self.region.buffers.new_home(value)

    def _assign_parts(self, node: Node, longer: Value | None) -> None:
        assert isinstance(node.op, Concat)
        axis, (value,) = node.op.axis, node.results
        if longer is not None:
            self.assigned[value] = self.assigned[longer].part(axis, 0, value.shape[axis])
        whole = self.assigned[value] = self._home(value)
        sizes = [part.shape[axis] for part in node.operands]
        for part, start, size in zip(node.operands, running_totals(sizes), sizes, strict=False):
            self.assigned[part] = whole.part(axis, start, size)

    def _place(self, node: Node) -> None:
        value = node.results[0]
        if isinstance(node.op, Loop):
            self._place_loop(node, node.op)
        elif isinstance(node.op, Cond):
            self._place_branches(node, node.op)
        elif isinstance(node.op, Custom):
            homes = self.region.homes
            homes.update((x, self._home(x)) for x in node.results)
            self._close(
                CustomItem(node, [homes[x].buffer for x in (*node.operands, *node.results)])
            )
        elif (same_part := self._same_part(value)) is not value:
            self.region.homes[value] = self._home(value)
            self._ready_after[value] = self._ready_after[same_part]
        elif not node.operands or is_written_in_parts(node) or isinstance(node.op, Replace):
            self.region.homes[value] = self._home(value)
            self._ready_after[value] = max(
                (self._ready_after.get(x, -1) for x in node.operands), default=-1
            )
        else:
            place = self._join(value) if self.settings.optimize else None
            if place is None:
                place = len(self.items)
                self.items.append(self._start(value))
            group = self.items[place]
            assert isinstance(group, Group)
            for x in node.results:
                self.region.homes[x], self._ready_after[x] = self._home(x), place
            self._last_reader |= {x: max(place, self._last_reader.get(x, -1)) for x in group.reads}

    def _same_part(self, value: Value) -> Value:
        """The first to be placed where it lies, if it is a part."""
        is_part = isinstance(value.op, Part) and value in self.assigned
        return self._parts_at.setdefault(self.assigned[value], value) if is_part else value

    def _start(self, value: Value) -> Group:
        group = new_group(value, self.region)
        if isinstance(group, ReduceGroup):
            rows, elements = present(group.row_count), present(group.domain.size)
            length = elements // max(rows, 1)
            is_contiguous = group.axes[-len(group.columns) :] == group.columns
            is_shared_out = length <= _CACHED_ROW or rows >= 2 * self.settings.target.compute_units
            is_small = isinstance(group.domain.size, int) and elements <= _SMALL_TENSOR
            is_short = length <= _SHORT_ROW and all(
                isinstance(axis.extent, int) for axis in group.columns
            )
            group.may_revisit_rows = (is_contiguous and is_shared_out) or is_short or is_small
        return group

    def _sources(self, value: Value) -> list[Value]:
        stored = self.region.stored
        inlined = (n for n in inlined_nodes(value.operands, stored) if n.results[0] not in stored)
        used = (x for node in (value.node, *inlined) for x in node.operands)
        return [x for x in dict.fromkeys(used) if x in stored]

    def _join(self, value: Value) -> int | None:
        """Joins the kernel that makes its last operand, or a later one that reads the same data."""
        if isinstance(value.op, ANCHORS) and not isinstance(value.op, Reduce | Matmul):
            return None
        sources = self._sources(value)
        latest = max((self._ready_after.get(x, -1) for x in sources), default=-1)
        room = min(self.settings.target.buffers_per_kernel, _MOST_BUFFERS)
        if isinstance(value.op, Matmul):
            return self._join_as_twin(value, sources, latest, room)
        size = (value.operands[0] if isinstance(value.op, Reduce) else value).size
        streams = [x for x in sources if same(x.size, size) and not isinstance(x.op, Weight)]
        neighbour = max((self._last_reader.get(x, -1) for x in streams), default=-1)
        # The last steps of two-step sums, such as two moments, are small enough to share a launch.
        is_small_sum = all(isinstance(x.op, Reduce) for x in (value, *value.operands))
        for place in dict.fromkeys(
            [latest, max(neighbour, latest), *[len(self.items) - 1] * is_small_sum]
        ):
            group = self.items[place] if place >= self.first_open else None
            if not isinstance(group, Group):
                continue
            if len({*group.reads, *group.members, *sources}) >= room:
                continue
            if any(self._ready_after.get(x) == place and x not in group.members for x in sources):
                continue  # a concatenation, of which this kernel writes a part
            if value in self.updates and group.shares(self.updates[value].buffer):
                continue  # in a kernel of its own it can be written in place
            if self._add(group, value, is_dependent=place == latest):
                return place
        return None

    def _join_as_twin(
        self, value: Value, sources: Sequence[Value], latest: int, room: int
    ) -> int | None:
        place = max((self._last_reader.get(x, -1) for x in sources), default=-1)
        group = self.items[place] if place > latest and place >= self.first_open else None
        fits = isinstance(group, Group) and len({*group.reads, *group.members, *sources}) + 2 < room
        return place if fits and add_twin(group, value, self.scope) else None

    def _add(self, group: Group, value: Value, is_dependent: bool) -> bool:
        try:
            if isinstance(value.op, Reduce):
                if not group.fits(value):
                    return False
                group.add_reduction(value)
                return True
            # Work that does not need an anchor's result would only weigh its epilogue down.
            is_welcome = (is_dependent or type(group) is Group) and group.admits(value)
            at = group.locate(value) if is_welcome else None
            if at is not None:
                group.add(value, at)
        except MisalignedError:
            return False
        return at is not None

    def _nested(self) -> Fusion:
        return Fusion(
            replace(self.region, homes=dict(self.region.homes)), self.settings, self.scope
        )

    def _place_loop(self, node: Node, op: Loop) -> None:
        initial, following, outputs = op.split(node.operands)
        homes, body = self.region.homes, self._nested()
        carried = after = [homes[x] for x in initial]
        if op.resizing:
            carried = list(map(Home.reshaped, after, op.resizing.shapes))
            after = [home.reshaped(x.shape) for home, x in zip(after, following, strict=True)]
            for both in zip(carried, after, strict=True):
                sizes = (index_of(home.layout.nbytes) for home in both)
                self.region.buffers.nbytes[both[0].buffer] = maximum(*sizes)
        counter = step_counter(op.loop, self.region.loops)
        self.scope.values[counter.name] = 0
        for leaf in op.body(node):
            if isinstance(leaf.op, Carried) and leaf.op.loop is op.loop and leaf.op.position:
                body.region.homes[leaf.results[0]] = carried[leaf.op.position - 1]
        stacked = [self._home(x) for x in node.results[op.carried :]]
        body.assigned = {
            x: replace(home, row=(counter.index,)) for x, home in zip(outputs, stacked, strict=True)
        }
        body.updates = dict(zip(following, after, strict=True))
        body.place([*following, *outputs])
        homes.update(zip(node.results, carried + stacked, strict=True))
        until = None if op.until is None else carried[op.until].buffer
        self._close(LoopItem(index_of(op.count), counter.name, body, until, op))

    def _place_branches(self, node: Node, op: Cond) -> None:
        results, branches = [self._home(x) for x in node.results], []
        for values in op.branches(node.operands):
            branches.append(self._nested())
            branches[-1].assigned = dict(zip(values, results, strict=True))
            branches[-1].place(values)
        self.region.homes.update(zip(node.results, results, strict=True))
        self._close(BranchItem(self.region.homes[node.operands[0]].buffer, branches))

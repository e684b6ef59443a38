"""Decides which values are computed once, in a place of their own. All others are recomputed
wherever they are used. A chosen value whose users all land in its own kernel never reaches memory.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from anydnn.compiler.formats import lie_alike
from anydnn.compiler.markers import Redone, Weight, is_written_in_parts
from anydnn.compiler.rewrite import (
    ANCHORS,
    SEALED,
    decoded_weights,
    factors_of,
    inlined_nodes,
    keeps_elements,
    recomputed_scores,
    users_of,
)
from anydnn.compiler.settings import Settings
from anydnn.expr.functions import FUNCTIONS
from anydnn.expr.size import count, present, same
from anydnn.graph.compute import (
    CheckIndex,
    Elementwise,
    Gather,
    Map,
    Matmul,
    Replace,
    Scatter,
    Select,
)
from anydnn.graph.control import Carried
from anydnn.graph.leaves import Iota, Stored
from anydnn.graph.movement import (
    Arrange,
    Broadcast,
    Concat,
    Permute,
    Reshape,
    Unwindow,
    View,
    Window,
)
from anydnn.graph.node import Node, Value
from anydnn.graph.trace import Graph
from anydnn.kernels.bands import LONG_BAND
from anydnn.tensor.dtype import DType, float16
from anydnn.tensor.layout import Format

_MOST_COST, _MOST_SOURCES, _MOST_DEPTH = 200, 12, 40
_CHEAP = 4
# Up to here, as for a GELU, computing a value again costs less than writing and reading it.
_CHEAP_ENOUGH_TO_REPEAT = 24
_CHEAP_FOR_ONE_NUMBER = 40
_LONGEST_EPILOGUE = 64
# From here, what the copy engine saves is more than storing an operand a second time takes.
_LONG_SIDE = 512


@dataclass(frozen=True)
class _Inlined:
    """What it takes to compute one element of a value from the stored ones."""

    cost: int = 0
    sources: frozenset[Value] = frozenset()
    depth: int = 0

    def streams(self, value: Value) -> int:
        """The sources that are about as large as the value."""
        return sum(
            4 * present(x.size) > present(value.size) and not isinstance(x.op, Weight)
            for x in self.sources
        )


def _own_cost(node: Node) -> int:
    if isinstance(node.op, Map):
        return FUNCTIONS[node.op.function].cost
    if isinstance(node.op, Concat | Gather):
        return _CHEAP + 1
    return int(isinstance(node.op, Elementwise))


class _Materializer:
    def __init__(
        self,
        graph: Graph,
        formats: Mapping[Value, Format],
        types: Mapping[Value, DType],
        settings: Settings,
    ) -> None:
        self.nodes, self.users = graph.nodes(), users_of(graph)
        self.formats, self.types, self.settings = formats, types, settings
        self.places = {node: place for place, node in enumerate(self.nodes)}
        self.stored: set[Value] = set()
        self.inlined: dict[Value, _Inlined] = {}
        self.latest_anchor: dict[Node, int] = {}
        self.has_updates = bool(graph.updates)
        # A kernel may inline four operands, as a short concatenation has.
        self.most_sources = min(_MOST_SOURCES, (settings.target.buffers_per_kernel - 1) // 4)
        self.decoded = decoded_weights(self.nodes)
        self.scores = recomputed_scores(self.nodes)

    def run(self) -> set[Value]:
        for node in self.nodes:
            earlier = max((self.latest_anchor[x.node] for x in node.operands), default=-1)
            self.latest_anchor[node] = (
                self.places[node] if isinstance(node.op, ANCHORS) else earlier
            )
            if self._must_store(node):
                self.stored.update(node.results)
        for node in self.nodes:
            if isinstance(node.op, ANCHORS) and not isinstance(node.op, SEALED):
                self.stored.add(self._end_of_epilogue(node.results[0]))
            for position, operand in enumerate(node.operands):
                self._consider_operand(node, position, operand)
            self._consider_result(node)
        return self.stored

    def _must_store(self, node: Node) -> bool:
        op, value = node.op, node.results[0]
        if isinstance(op, Arrange):
            return op.required or not lie_alike(
                self.formats[node.operands[0]], op.format, value.shape
            )
        if is_written_in_parts(node) or isinstance(op, Replace):
            return True
        if isinstance(op, CheckIndex) and self.has_updates:
            # Checked again later, it would hold back every update.
            return len(self.users[value]) > 1
        if isinstance(op, Carried):
            return op.position > 0
        is_work = bool(node.operands) and not isinstance(op, View)
        return isinstance(op, (*ANCHORS, Stored, Weight)) or (
            is_work and not self.settings.optimize
        )

    def _end_of_epilogue(self, anchor: Value) -> Value:
        """The last value through which all of an anchor's result flows, element for element."""
        end, unused = anchor, {anchor: len(self.users[anchor])}
        waiting = [self.places[user] for user in self.users[anchor] if user]
        heapq.heapify(waiting)
        for _ in range(_LONGEST_EPILOGUE):
            if not waiting:
                break
            node = self.nodes[heapq.heappop(waiting)]
            value = node.results[0]
            operands = [x for x in dict.fromkeys(node.operands) if x in unused]
            is_latest = self.latest_anchor[node] == self.places[anchor.node]
            is_aligned = all(keeps_elements(node, x) for x in operands)
            if not (is_latest and is_aligned and node.loops == anchor.node.loops):
                break
            for x in operands:
                unused[x] -= 1
            unused = {x: n for x, n in unused.items() if n} | {value: len(self.users[value])}
            if len(unused) == 1 and value in self.stored:
                return value
            is_no_wider = self.types[value].itemsize <= self.types[end].itemsize
            if len(unused) == 1 and isinstance(node.op, Elementwise | Redone) and is_no_wider:
                end = value
            for user in self.users[value]:
                if user and self.places[user] not in waiting:
                    heapq.heappush(waiting, self.places[user])
        return end

    def _summary(self, value: Value) -> _Inlined:
        if value in self.stored:
            return _Inlined(0, frozenset([value]))
        if isinstance(value.op, View) and self._base(value) in self.stored:
            return _Inlined(0, frozenset([self._base(value)]), self.inlined[value].depth)
        return self.inlined[value]

    def _base(self, value: Value) -> Value:
        while isinstance(value.op, View) and value not in self.stored:
            value = value.operands[0]
        return value

    def _store_base(self, value: Value) -> None:
        if self._base(value).operands and value not in self.scores:
            self.stored.add(self._base(value))

    def _consider_operand(self, node: Node, position: int, operand: Value) -> None:
        op, summary = node.op, self._summary(operand)
        is_trivial = summary.cost <= _CHEAP and summary.streams(operand) <= 1
        if isinstance(op, Window | Unwindow) and summary.cost > 1 and len(summary.sources) > 3:
            is_trivial = False  # Each tap would load a norm's statistics again.
        if any(operand is factor for factor in factors_of(node)):
            self._consider_factor(node, operand, is_trivial and len(summary.sources) <= 2)
        elif same(operand.size, 1) and not node.loops:
            if summary.cost > _CHEAP_FOR_ONE_NUMBER:
                self._store_base(operand)
        elif not (is_trivial or self._may_be_a_band(node, position, operand)):
            is_broadcast = isinstance(op, Elementwise) and not keeps_elements(node, operand)
            is_looked_up = (
                isinstance(op, Gather | Scatter)
                and position == 1
                and summary.cost > _CHEAP_FOR_ONE_NUMBER
            )
            is_invariant = node.loops != operand.node.loops
            if (
                is_broadcast
                or is_looked_up
                or is_invariant
                or isinstance(op, Broadcast | Window | Unwindow)
            ):
                self._store_base(operand)

    def _may_be_a_band(self, node: Node, position: int, mask: Value) -> bool:
        """Whether it compares positions in attention. Stored, it would hide what to skip."""
        if not (isinstance(node.op, Select) and position == 0 and node.results[0] in self.scores):
            return False
        summary, dtype = self._summary(mask), self.settings.precision or float16
        if summary.cost > _CHEAP_ENOUGH_TO_REPEAT or summary.streams(mask):
            return False
        is_large = all(not isinstance(n, int) or n >= LONG_BAND for n in mask.shape[-2:])
        has_positions = any(isinstance(n.op, Iota) for n in inlined_nodes([mask], self.stored))
        return is_large and has_positions and self.settings.product_needs(dtype).stored_operands

    def _consider_factor(self, node: Node, operand: Value, is_trivial: bool) -> None:
        """A product reads each element many times, and matrix units want plain bytes."""
        if operand in self.decoded:
            return
        views = [operand]
        while views[-1] is not self._base(operand):
            views.append(views[-1].operands[0])
        base, wanted = views[-1], self.settings.precision_of(node.label) or self.types[operand]
        wants_bytes = self.settings.product_needs(wanted).stored_operands
        if (
            wants_bytes
            or not is_trivial
            or any(isinstance(view.op, Window | Unwindow) for view in views)
        ):
            self._store_base(operand)
        if wants_bytes and (flattened := self._scattering(node, views)) is not None:
            self.stored.add(flattened)
        elif wants_bytes and self.types[base] != wanted:
            for view in reversed(views[:-1]):
                if isinstance(view.op, Window | Unwindow | Broadcast):
                    break
                if self.types[view] == wanted:
                    self.stored.add(view)
                    break

    def _suits_a_copy_engine(self, node: Node, views: Sequence[Value]) -> bool:
        return (
            type(node.op) is Matmul
            and self.settings.product_needs(self.types[views[0]]).plain_matrices
            and same(views[0].shape[0], 1)
            and all(present(n) >= _LONG_SIDE for x in node.operands for n in x.shape[1:])
            and self.decoded.isdisjoint(node.operands)
            and not any(isinstance(view.op, Window) for view in views)
        )

    def _scattering(self, node: Node, views: Sequence[Value]) -> Value | None:
        """The last reshape, if one merges axes that do not lie together. Then the operand is no
        plain matrix, and if the fastest axis is among them, it has no vectors either."""
        if present(views[0].size) > present(views[-1].size):
            return None  # Stored, it would be larger.
        wants_a_matrix, reshapes = self._suits_a_copy_engine(node, views), []
        for view, x in pairwise(views):
            if not isinstance(view.op, Reshape | Permute):
                break
            if isinstance(view.op, Reshape):
                reshapes.append(view)
                order = [axis for axis in self.formats[x].order if not same(x.shape[axis], 1)]
                ends = [count(view.shape[axis:]) for axis in range(view.ndim + 1)]
                for axis, following in pairwise(sorted(order)):
                    is_merged = not any(same(count(x.shape[following:]), n) for n in ends)
                    is_apart = order.index(following) != order.index(axis) + 1
                    if is_merged and is_apart and (wants_a_matrix or axis == order[-1]):
                        return reshapes[0]
        return None

    def _consider_result(self, node: Node) -> None:
        value = node.results[0]
        parts = [self._summary(x) for x in dict.fromkeys(node.operands)]
        summary = _Inlined(
            _own_cost(node) + sum(part.cost for part in parts),
            frozenset().union(*(part.sources for part in parts)),
            1 + max((part.depth for part in parts), default=0),
        )
        self.inlined[value] = summary
        if value in self.stored or value in self.decoded or value in self.scores:
            return
        is_too_large = summary.cost > _MOST_COST or len(summary.sources) > self.most_sources
        is_shared = len(self.users[value]) > 1 and not same(value.size, 1)
        if is_too_large or summary.depth > _MOST_DEPTH:
            self.stored.add(value)
        elif is_shared and (summary.cost > _CHEAP_ENOUGH_TO_REPEAT or summary.streams(value) > 1):
            self._store_base(value)


def choose_stored(
    graph: Graph, formats: Mapping[Value, Format], types: Mapping[Value, DType], settings: Settings
) -> set[Value]:
    return _Materializer(graph, formats, types, settings).run()

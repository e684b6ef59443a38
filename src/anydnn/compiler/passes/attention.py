"""Finds softmax(f(Q @ K)) @ V and its gradients, however spelled, so that no score is stored.

The scores are everything that follows element by element from one or two thin products. If all
that leaves them is a product or a sum along the rows, each of those can compute them again.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from anydnn.compiler.markers import Attend, Recomputed
from anydnn.compiler.rewrite import known_before_the_run, rebuilt, rewrite, users_of
from anydnn.compiler.settings import Settings
from anydnn.expr.size import Shape, present, same, same_shape
from anydnn.graph import movement
from anydnn.graph.compute import (
    Cast,
    CheckIndex,
    Elementwise,
    Map,
    Matmul,
    Reduce,
    Select,
    cast,
    reduce,
    select,
)
from anydnn.graph.leaves import as_value, constant, single_number
from anydnn.graph.movement import Broadcast, Permute, Reshape, View
from anydnn.graph.node import Node, Value, in_order
from anydnn.graph.trace import Graph
from anydnn.tensor.dtype import HALVES, float32, is_float

Users = Mapping[Value, Sequence["Node | None"]]
Behind = Mapping[Node, Sequence[Value]]

MOST_DEPTH = 128
_MOST_PRODUCTS, _MOST_SCORE_NODES = 2, 96
# The CPU's vectors run across the rows, and for so few the scores are no burden.
_FEWEST_ROWS_ON_A_CPU = 8
_TRANSPOSE = Permute((0, 2, 1))


class _MismatchError(Exception):
    """It is not attention, or not a kind that the kernels serve."""


def _require(condition: object) -> None:
    if not condition:
        raise _MismatchError


def _is(x: Value, *functions: str) -> bool:
    return isinstance(x.op, Map) and x.op.function in functions


def _is_thin(size: object) -> bool:
    return isinstance(size, int) and size <= MOST_DEPTH


def _keeps_rows(node: Node, x: Value) -> bool:
    y = node.results[0]
    is_pointwise = isinstance(node.op, Elementwise | Reshape) and not isinstance(
        node.op, CheckIndex
    )
    return is_pointwise and same(x.size, y.size) and same_shape(x.shape[-1:], y.shape[-1:])


def _reduces_rows(node: Node, combine: str) -> bool:
    return node.op == Reduce(combine, (node.operands[0].ndim - 1,))  # type: ignore[arg-type]


def _gathered(values: Iterable[Value], behind: Behind) -> list[Value]:
    products = dict.fromkeys(product for x in values for product in behind[x.node])
    return list(products)[: _MOST_PRODUCTS + 1]


def _products_behind(nodes: Iterable[Node]) -> Behind:
    """Those from which each node follows element by element. One too many is enough to know."""
    behind: dict[Node, list[Value]] = {}
    for node in nodes:
        sources = (x for x in node.operands if behind[x.node] and _keeps_rows(node, x))
        is_product = isinstance(node.op, Matmul)
        behind[node] = list(node.results) if is_product else _gathered(sources, behind)
    return behind


@dataclass
class _Attention:
    maximum: Node
    shape: Shape = ()
    products: list[Value] = field(default_factory=list)
    scores: set[Value] = field(default_factory=set)
    exits: list[Node] = field(default_factory=list)
    """The products and sums that read scores."""
    total: Node | None = None
    """The softmax's sum."""
    after_softmax: list[tuple[Node, int]] = field(default_factory=list)
    """The steps that scale its result, each with the operand that carries it."""
    zeroes_nan_rows: bool = False
    forward: Node | None = None

    def match(self, users: Users, behind: Behind) -> None:
        self._spread(_gathered(self.maximum.operands, behind), users)
        self._spread(_gathered([*self.products, *self.scores], behind), users)
        _require(self.maximum.operands[0].dtype == float32)
        for node in self.exits:
            if isinstance(node.op, Matmul):
                self.sides(node)
            else:
                _require(node is self.maximum or _reduces_rows(node, "add"))
        self.forward = next((node for node in self.exits if self._is_forward(node)), None)
        _require(self.forward)

    def _spread(self, products: list[Value], users: Users) -> None:
        _require(1 <= len(products) <= _MOST_PRODUCTS)
        self.products, self.shape, self.scores, self.exits = products, products[0].shape, set(), []
        for x in products:
            _require(same_shape(x.shape, self.shape) and _is_thin(x.operands[0].shape[2]))
            _require(x.dtype in (float32, *HALVES))
        waiting = list(products)
        while waiting:
            self.scores.add(x := waiting.pop())
            _require(len(self.scores) <= _MOST_SCORE_NODES)
            for user in users[x]:
                _require(user)
                assert user is not None
                if _keeps_rows(user, x):
                    waiting += [] if user.results[0] in self.scores else user.results
                elif user.op == _TRANSPOSE:
                    readers = users[user.results[0]]
                    _require(all(node and isinstance(node.op, Matmul) for node in readers))
                    self.exits += filter(None, readers)
                else:
                    self.exits.append(user)
        _require(not any(node.results[0] in self.scores for node in self.exits))

    def sides(self, node: Node) -> tuple[int, Value, bool]:
        """Which of a product's operands holds scores, those, and whether they come transposed."""
        plain = [
            x.operands[0] if x.op == _TRANSPOSE and x.operands[0] in self.scores else x
            for x in node.operands
        ]
        holding = [x in self.scores for x in plain]
        _require(sum(holding) == 1)
        side = holding.index(True)
        _require(
            same_shape(plain[side].shape, self.shape) and _is_thin(node.results[0].shape[2 - side])
        )
        _require(node.results[0].dtype in (float32, *HALVES))
        return side, plain[side], plain[side] is not node.operands[side]

    def _is_forward(self, node: Node) -> bool:
        """Follows a product's left operand back to the softmax, through what only scales it."""
        if not isinstance(node.op, Matmul) or node.operands[0] not in self.scores:
            return False
        x, self.after_softmax, self.zeroes_nan_rows = node.operands[0], [], False
        while not self._is_softmax(x):
            carrying = [n for n, operand in enumerate(x.operands) if operand in self.scores]
            is_else_zero = isinstance(x.op, Select) and any(
                single_number(y) == 0 for y in x.operands[1:]
            )
            if is_else_zero and carrying == [0, 2] and _is_nan_test(*x.operands[::2]):
                self.zeroes_nan_rows = True
            elif len(carrying) == 1 and (
                isinstance(x.op, Reshape)
                or (isinstance(x.op, Cast) and is_float(x.dtype))
                or (is_else_zero and carrying != [0])
                or _is(x, "multiply")
                or (_is(x, "divide") and carrying == [0])
            ):
                self.after_softmax.insert(0, (x.node, carrying[0]))
            else:
                return False
            x = x.operands[carrying[-1]]
        return True

    def _is_softmax(self, x: Value) -> bool:
        if not _is(x, "multiply", "divide"):
            return False
        powers, total = x.operands
        if _is(x, "multiply"):
            if not (_is(total, "divide") and single_number(total.operands[0]) == 1):
                return False
            total = total.operands[1]
        self.total = total.node
        return (
            _is(powers, "exp")
            and _is(below := powers.operands[0], "subtract")
            and below.operands[0] is self.maximum.operands[0]
            and below.operands[1].node is self.maximum
            and total.node in self.exits
            and total.operands[0] is powers
        )

    def forward_needs(self) -> list[Value]:
        assert self.forward is not None
        others = (
            x
            for node, n in self.after_softmax
            for x in (*node.operands[:n], *node.operands[n + 1 :])
        )
        return [self.maximum.operands[0], self.forward.operands[1], *others]

    def attend(self, scores: Value, values: Value, *others: Value) -> Sequence[Value]:
        """The product, the maximum and the sum, from the replacements of `forward_needs`."""
        assert self.forward is not None
        operands, supply = [movement.reshape(scores, self.shape), values], iter(others)
        live_rows = []
        if others:
            factor = movement.broadcast(constant(1, float32), scores.shape)
            for node, carrying in self.after_softmax:
                given = [
                    factor if n == carrying else next(supply) for n in range(len(node.operands))
                ]
                (factor,) = rebuilt(node, given)
                if isinstance(node.op, Select):
                    kept = given[0] if carrying == 1 else ~given[0]
                    live_rows.append(self._rows_with_any(kept, factor.shape))
            operands.append(factor)
        op = Attend(
            self.forward.results[0].dtype, softmax=True, zeroes_nan_rows=self.zeroes_nan_rows
        )
        product, *statistics = _without_scales(op, operands, [1])
        # Selecting zeros hides the NaN of a row that is all masked, which a factor cannot do.
        for is_live in live_rows:
            product = select(is_live, product, as_value(0))
        return [product, *statistics]

    def _rows_with_any(self, flags: Value, shape: Shape) -> Value:
        found = reduce("maximum", flags, range(flags.ndim)[-1:])
        return movement.reshape(movement.broadcast(found, (*shape[:-1], 1)), (*self.shape[:2], 1))


def _is_nan_test(condition: Value, x: Value) -> bool:
    return _is(condition, "not_equal") and all(operand is x for operand in condition.operands)


def _without_scales(
    op: Attend | Recomputed, operands: Sequence[Value], which: Sequence[int]
) -> Sequence[Value]:
    """The op, with single numbers that scale these operands applied to its first result instead."""
    operands, scales = list(operands), []
    for position in which:
        x = operands[position]
        views: list[View] = []
        while isinstance(x.op, Reshape | Permute | Broadcast):
            views.insert(0, x.op)
            x = x.operands[0]
        if _is(x, "multiply", "divide") and same(x.operands[1].size, 1):
            unscaled = x.operands[0]
            if unscaled.dtype == x.dtype and same_shape(unscaled.shape, x.shape):
                assert isinstance(x.op, Map)
                scales.append((Map(x.op.function, op.dtype), movement.reshape(x.operands[1], ())))
                for view in views:
                    unscaled = view(unscaled)
                operands[position] = unscaled
    first, *others = op.apply(*operands)
    for scaling, number in scales:
        first = scaling(first, number)
    return [first, *others]


def _found(graph: Graph, settings: Settings) -> list[_Attention]:
    nodes = graph.nodes()
    maxima = [node for node in nodes if node.operands and _reduces_rows(node, "maximum")]
    if not maxima:
        return []
    users, known, behind = users_of(graph), known_before_the_run(graph), _products_behind(nodes)
    places, found = {node: place for place, node in enumerate(nodes)}, []
    for maximum in maxima:
        attention = _Attention(maximum)
        try:
            attention.match(users, behind)
        except _MismatchError:
            continue
        rows, first = attention.shape[1], places[maximum]
        has_few_rows = isinstance(rows, int) and present(rows) < _FEWEST_ROWS_ON_A_CPU
        earlier = in_order(
            attention.forward_needs(),
            lambda n, first=first: n.operands if places[n] > first else (),  # type: ignore[misc]
        )
        if not (
            maximum in earlier
            or known.intersection(attention.products)
            or (has_few_rows and settings.target.kind == "cpu")
        ):
            found.append(attention)
    return found


def fuse_attention(graph: Graph, settings: Settings) -> Graph:
    owners = {
        node: attention
        for attention in _found(graph, settings)
        for node in (*attention.exits, *(x.node for x in attention.products))
    }
    if not owners:
        return graph
    results: dict[Node, Sequence[Value]] = {}

    def needs(node: Node) -> Sequence[Value]:
        attention = owners.get(node)
        if attention is None or node not in attention.exits:
            return node.operands
        assert attention.forward is not None
        if node is attention.forward:
            return attention.forward_needs()
        if node in (attention.maximum, attention.total):
            return attention.forward.results
        if isinstance(node.op, Reduce):
            return node.operands
        side, scores, _ = attention.sides(node)
        return scores, node.operands[1 - side]

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        attention, value = owners.get(node), node.results[0]
        if attention is None:
            return None
        if node not in attention.exits:
            return _without_scales(Recomputed(value.dtype), operands, [0, 1])[0]
        if node is attention.forward:
            results[node] = attention.attend(*operands)
            return results[node][0]
        if node in (attention.maximum, attention.total):
            assert attention.forward is not None
            statistic = results[attention.forward][1 if node is attention.maximum else 2]
            return movement.reshape(statistic, value.shape)
        if isinstance(node.op, Reduce):
            batch, _, columns = attention.shape
            ones = movement.broadcast(constant(1, attention.products[0].dtype), (batch, columns, 1))
            (sums,) = Attend(float32).apply(movement.reshape(operands[0], attention.shape), ones)
            return cast(movement.reshape(sums, value.shape), value.dtype)
        (scores, other), (side, _, is_transposed) = operands, attention.sides(node)
        if side == 0:
            return _without_scales(Attend(value.dtype, is_transposed), operands, [1])[0]
        swapped = [scores, _TRANSPOSE(other)]
        return _TRANSPOSE(_without_scales(Attend(value.dtype, not is_transposed), swapped, [1])[0])

    return rewrite(graph, rule, needs)

"""Finds softmax(f(Q @ K)) @ V and its gradients, however spelled.

The scores are everything that follows element by element from one or two thin products. If all
that leaves them is a product or a sum along the rows, each of those can compute them again.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from anydnn.compiler.formats import choose_formats
from anydnn.compiler.passes.attention.forms import is_served
from anydnn.compiler.rewrite import Users, is_map, known_before_the_run, users_of
from anydnn.compiler.settings import Settings
from anydnn.expr.size import Shape, same, same_shape
from anydnn.graph.compute import Cast, CheckIndex, Elementwise, Matmul, Reduce, Select
from anydnn.graph.leaves import single_number
from anydnn.graph.movement import Permute, Reshape
from anydnn.graph.node import Node, Value, in_order
from anydnn.graph.trace import Graph
from anydnn.tensor.dtype import float32, is_float
from anydnn.tensor.layout import Format

Behind = Mapping[Node, Sequence[Value]]

_MOST_PRODUCTS, _MOST_SCORE_NODES = 2, 96
_FEWEST_ROWS_ON_A_CPU = 8
TRANSPOSE = Permute((0, 2, 1))


class _MismatchError(Exception):
    """It is not attention, or not a kind that the kernels serve."""


def _require(condition: object) -> None:
    if not condition:
        raise _MismatchError


def _keeps_rows(node: Node, x: Value) -> bool:
    y = node.results[0]
    if not isinstance(node.op, Elementwise | Reshape) or isinstance(node.op, CheckIndex):
        return False
    return same(x.size, y.size) and same_shape(x.shape[-1:], y.shape[-1:])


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
class Match:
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

    @property
    def rewritten(self) -> list[Node]:
        return [*self.exits, *(x.node for x in self.products)]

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
            _require(same_shape(x.shape, self.shape) and is_served(x.operands[0].shape[2], x.dtype))
        waiting = list(products)
        while waiting:
            self.scores.add(x := waiting.pop())
            _require(len(self.scores) <= _MOST_SCORE_NODES)
            for user in users[x]:
                _require(user)
                assert user is not None
                if _keeps_rows(user, x):
                    waiting += [] if user.results[0] in self.scores else user.results
                elif user.op == TRANSPOSE:
                    readers = users[user.results[0]]
                    _require(all(node and isinstance(node.op, Matmul) for node in readers))
                    self.exits += filter(None, readers)
                else:
                    self.exits.append(user)
        _require(not any(node.results[0] in self.scores for node in self.exits))

    def sides(self, node: Node) -> tuple[int, Value, bool]:
        """Which of a product's operands holds scores, those, and whether they come transposed."""
        plain = [
            x.operands[0] if x.op == TRANSPOSE and x.operands[0] in self.scores else x
            for x in node.operands
        ]
        holding = [x in self.scores for x in plain]
        _require(sum(holding) == 1)
        side = holding.index(True)
        _require(same_shape(plain[side].shape, self.shape))
        _require(is_served(node.results[0].shape[2 - side], node.results[0].dtype))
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
            is_scaled = is_map(x.op, "multiply") or (is_map(x.op, "divide") and carrying == [0])
            if is_else_zero and carrying == [0, 2] and _is_nan_test(*x.operands[::2]):
                self.zeroes_nan_rows = True
            elif len(carrying) == 1 and (
                isinstance(x.op, Reshape)
                or (isinstance(x.op, Cast) and is_float(x.dtype))
                or (is_else_zero and carrying != [0])
                # A test for NaN that comes later would hide the factor's NaNs too.
                or (is_scaled and not self.zeroes_nan_rows)
            ):
                self.after_softmax.insert(0, (x.node, carrying[0]))
            else:
                return False
            x = x.operands[carrying[-1]]
        return True

    def _is_softmax(self, x: Value) -> bool:
        if not is_map(x.op, "multiply", "divide"):
            return False
        powers, total = x.operands
        if is_map(x.op, "multiply"):
            if not (is_map(total.op, "divide") and single_number(total.operands[0]) == 1):
                return False
            total = total.operands[1]
        self.total = total.node
        return (
            is_map(powers.op, "exp")
            and is_map((below := powers.operands[0]).op, "subtract")
            and below.operands[0] is self.maximum.operands[0]
            and below.operands[1].node is self.maximum
            and total.node in self.exits
            and total.operands[0] is powers
        )

    def gradient_behind(self, node: Node) -> Value | None:
        """If this sum is the weights' mean of their gradient: the gradient of the result.

        That mean is also the inner product of the result and its gradient, which needs no scores.
        """
        assert self.forward is not None
        terms, (weights, values) = _unwrapped(node.operands[0]), self.forward.operands
        has_factors = any(not isinstance(x.op, Reshape | Cast) for x, _ in self.after_softmax)
        if has_factors or not is_map(terms.op, "multiply"):
            return None
        of_weights, guarded = map(_unwrapped, terms.operands)
        if not (isinstance(guarded.op, Select) and _unwrapped(guarded.operands[1]) is of_weights):
            return None
        pair = of_weights, _unwrapped(weights)
        found = _before_zeroing(*pair) if self.zeroes_nan_rows else pair
        if not (found and _is_guard(*guarded.operands)):
            return None
        product, softmax = found
        if softmax is not _unwrapped(guarded.operands[2]) or product not in set(self.products):
            return None
        grad, other = product.operands
        return grad if _are_transposes(other, values) else None

    def forward_needs(self) -> list[Value]:
        assert self.forward is not None
        others = (
            x
            for node, n in self.after_softmax
            for x in (*node.operands[:n], *node.operands[n + 1 :])
        )
        return [self.maximum.operands[0], self.forward.operands[1], *others]


def _unwrapped(x: Value) -> Value:
    while isinstance(x.op, Reshape) or (isinstance(x.op, Cast) and is_float(x.operands[0].dtype)):
        x = x.operands[0]
    return x


def _before_zeroing(of_weights: Value, weights: Value) -> tuple[Value, Value] | None:
    """If the gradient is zeroed by the same test as the weights."""
    if not isinstance(of_weights.op, Select):
        return None
    (test, zero, product), (own_test, _, softmax) = of_weights.operands, weights.operands
    is_alike = test is own_test and single_number(zero) == 0
    return (_unwrapped(product), _unwrapped(softmax)) if is_alike else None


def _is_guard(condition: Value, grad: Value, weights: Value) -> bool:
    """The one with which a softmax's gradient spares the rows that send nothing back."""
    if not is_map(condition.op, "and"):
        return False
    is_zero, is_nan = condition.operands
    tests_zero = is_map(is_zero.op, "equal") and single_number(is_zero.operands[1]) == 0
    return tests_zero and is_zero.operands[0] is grad and _is_nan_test(is_nan, weights)


def _are_transposes(a: Value, b: Value) -> bool:
    (base, axes), (other, (batch, rows, columns)) = (
        (x.operands[0], x.op.axes) if isinstance(x.op, Permute) else (x, (0, 1, 2)) for x in (a, b)
    )
    return base is other and axes == (batch, columns, rows)


def _is_nan_test(condition: Value, x: Value) -> bool:
    return is_map(condition.op, "not_equal") and all(operand is x for operand in condition.operands)


def _waits_for_itself(attention: Match, found: Sequence[Match], places: Mapping[Node, int]) -> bool:
    """Once fused, a maximum comes with the forward product, and so after all that this reads."""
    first, fused = places[attention.maximum], {x.maximum: x for x in found}
    for other in reversed(found):
        if other.forward and places[other.forward] > first:
            first = places[other.maximum]

    def needs(node: Node) -> Sequence[Value]:
        if node is attention.maximum or places[node] < first:
            return ()
        return fused[node].forward_needs() if node in fused else node.operands

    return attention.maximum in in_order(attention.forward_needs(), needs)


def _has_few_rows(attention: Match, settings: Settings) -> bool:
    rows = attention.shape[1]
    return settings.target.kind == "cpu" and isinstance(rows, int) and rows < _FEWEST_ROWS_ON_A_CPU


def _lies_by_key(attention: Match, formats: Mapping[Value, Format]) -> bool:
    """A CPU's form for few rows streams each key and value. Otherwise plain products are faster."""
    assert attention.forward is not None
    keys, values = (node.operands[1] for node in (attention.products[0].node, attention.forward))
    return (formats[keys].order[-1], formats[values].order[-1]) == (1, 2)


def matches_in(graph: Graph, settings: Settings) -> list[Match]:
    nodes = graph.nodes()
    maxima = [node for node in nodes if node.operands and _reduces_rows(node, "maximum")]
    if not maxima:
        return []
    users, known, behind = users_of(graph), known_before_the_run(graph), _products_behind(nodes)
    places = {node: place for place, node in enumerate(nodes)}
    formats = cache(lambda: choose_formats(nodes))
    found: list[Match] = []
    taken: set[Node] = set()
    for maximum in maxima:
        attention = Match(maximum)
        try:
            attention.match(users, behind)
        except _MismatchError:
            continue
        # A product that ends one attention has to be stored, and so cannot begin or end another.
        if (
            taken.isdisjoint(attention.rewritten)
            and known.isdisjoint(attention.products)
            and (not _has_few_rows(attention, settings) or _lies_by_key(attention, formats()))
            and not _waits_for_itself(attention, found, places)
        ):
            found.append(attention)
            taken.update(attention.rewritten)
    return found

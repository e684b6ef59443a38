"""Low-rank adapters beside quantised layers, on tensor cores. An adapter has next to no arithmetic,
so its time is that of the wide tensors that it writes, reads and keeps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from anydnn.compiler.markers import Later, TwoProducts
from anydnn.compiler.rewrite import (
    Users,
    base_of,
    decoded_weights,
    is_map,
    keeps_elements,
    rebuilt,
    rewrite,
    through_views,
    users_of,
)
from anydnn.compiler.settings import Settings
from anydnn.expr.size import same, same_shape
from anydnn.graph.compute import Cast, Elementwise, Map, Matmul
from anydnn.graph.movement import Reshape
from anydnn.graph.node import Node, Value, in_order, labelled
from anydnn.graph.trace import Graph
from anydnn.kernels.problems import SEAM_MULTIPLE
from anydnn.tensor.dtype import is_float

_HIGHEST_RANK = 64
# Fewer rows would not pay for unpacking the weights.
_MANY_ROWS = 512


def _is_low(size: object) -> bool:
    return isinstance(size, int) and size <= _HIGHEST_RANK


def _is_sum(node: Node) -> bool:
    is_of_two = is_map(node.op, "add") and node.operands[0] is not node.operands[1]
    return is_of_two and all(same_shape(x.shape, node.results[0].shape) for x in node.operands)


def _keeps_terms(node: Node) -> bool:
    if isinstance(node.op, Cast):
        return is_float(node.op.dtype) and is_float(node.operands[0].dtype)
    return isinstance(node.op, Reshape) or _is_sum(node)


def _place_as_a_term(x: Value, users: Users) -> tuple[Node, Value] | None:
    """The addition that alone uses it, and its operand there."""
    while len(users[x]) == 1 and (user := users[x][0]) and _keeps_terms(user):
        if _is_sum(user):
            return user, x
        x = user.results[0]
    return None


def _terms(x: Value, users: Users) -> Iterator[Node]:
    """Of a sum, those that nothing else uses. The latest comes first."""
    waiting = [x]
    while waiting:
        if len(users[x := waiting.pop()]) == 1:
            waiting += x.operands if _keeps_terms(x.node) else ()
            yield x.node


def join_adapters(graph: Graph, settings: Settings) -> Graph:
    """x @ W + h @ B is one product, of [x, h] by [W; B]. So nothing is stored for h @ B."""
    if not (decoded := decoded_weights(nodes := graph.nodes())):
        return graph
    users = users_of(graph)
    adapter_of: dict[Node, Node] = {}
    dropped: dict[Node, Value] = {}

    def suits(layer: Node, adapter: Node) -> bool:
        if layer.op != adapter.op or layer in adapter_of or layer.loops or adapter.loops:
            return False
        (x, weights), (batch, rows, _) = layer.operands, layer.results[0].shape
        return (
            weights in decoded
            and all(isinstance(size, int) for size in (*x.shape, *weights.shape))
            and same_shape(layer.results[0].shape, adapter.results[0].shape)
            and (batch, x.shape[2] % SEAM_MULTIPLE) == (1, 0)
            and rows >= _MANY_ROWS
            and len({y.dtype for y in (*layer.operands, *adapter.operands)}) == 1
            and settings.precision_of(layer.label) == settings.precision_of(adapter.label)
            and settings.wants_stored_factors(layer.label, x.dtype)
        )

    for node in nodes:
        if type(node.op) is not Matmul or not decoded.isdisjoint(node.operands):
            continue
        place = _is_low(node.operands[0].shape[2]) and _place_as_a_term(node.results[0], users)
        if place and place[0] not in dropped:
            addition, own = place
            rest = addition.operands[addition.operands[0] is own]
            if layer := next((x for x in _terms(rest, users) if suits(x, node)), None):
                adapter_of[layer], dropped[addition] = node, rest

    def needs(node: Node) -> Sequence[Value]:
        if node in dropped:
            return [dropped[node]]
        return [*node.operands, *(adapter_of[node].operands if node in adapter_of else ())]

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if node in adapter_of:
            return TwoProducts(node.results[0].dtype)(*operands)
        return operands[0] if node in dropped else None

    return rewrite(graph, rule, needs) if adapter_of else graph


def _epilogue(product: Node, users: Users) -> set[Node]:
    """What follows from it element for element."""
    found, waiting = set[Node](), [product.results[0]]
    for x in waiting:
        for user in filter(None, users[x]):
            is_pointwise = isinstance(user.op, Elementwise | Reshape) and keeps_elements(user, x)
            if is_pointwise and user not in found:
                found.add(user)
                waiting += user.results
    return found


def remake_gated_inputs(graph: Graph, settings: Settings) -> Graph:
    """A gated layer's result would be kept for the next adapter's gradient alone. The backward pass
    reads both its operands in an epilogue, which can as well multiply them again."""
    nodes = graph.nodes()
    if not (graph.updates and (layers := [x for x in nodes if isinstance(x.op, TwoProducts)])):
        return graph
    users = users_of(graph)
    inputs = {base_of(layer.operands[0]) for layer in layers}
    places = {node: place for place, node in enumerate(nodes)}
    makers: dict[Value, Node] = {}
    for layer in layers:
        epilogue = _epilogue(layer, users)
        read = {x for node in epilogue for x in node.operands if x.node not in epilogue}
        read = {x for x in read if x.node is not layer and same(x.size, layer.results[0].size)}
        for user in (y for x in read for y in users[x] if y and places[y] < places[layer]):
            is_gated = isinstance(user.op, Map) and len(set(user.operands)) > 1
            if is_gated and user.results[0] in inputs and read.issuperset(user.operands):
                makers[user.results[0]] = layer

    # A factor's gradient sums over the rows, and nothing but updates waits for it.
    remade: dict[Node, tuple[int, Value]] = {}
    feeding = set(in_order([x.results[0] for x in layers]))
    for node in (x for x in nodes if type(x.op) is Matmul and x not in feeding):
        for side, x in enumerate(map(base_of, node.operands)):
            if x in makers and _is_low(node.results[0].shape[2 - side]) and not node.loops:
                remade[node] = side, x

    def needs(node: Node) -> Sequence[Value]:
        if node not in remade:
            return node.operands
        side, x = remade[node]
        return [node.operands[1 - side], makers[x].results[0], *x.operands]

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if node not in remade:
            return None
        (side, x), (other, product, first, *rest) = remade[node], operands
        with labelled(x.node.label):
            (again,) = rebuilt(x.node, [Later()(first, Reshape(first.shape)(product)), *rest])
        factor = through_views(node.operands[side], again)
        return rebuilt(node, (other, factor) if side else (factor, other))[0]

    return rewrite(graph, rule, needs) if remade else graph

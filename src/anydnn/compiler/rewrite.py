"""The walk that every pass shares, and the questions that several of them ask."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from operator import is_
from types import UnionType
from typing import Any, TypeGuard

from anydnn.compiler.markers import Attend, Blanked, KernelEnd, Recomputed, Redone, Weight
from anydnn.expr.size import has_symbols, same
from anydnn.graph.compute import Elementwise, Gather, Map, Matmul, Reduce, Scan, Scatter, Sort
from anydnn.graph.control import Cond, Loop
from anydnn.graph.custom import Custom
from anydnn.graph.forest import Forest
from anydnn.graph.leaves import Constant, Iota, Variable
from anydnn.graph.movement import Arrange, Concat, Packed, Permute, Reshape, View
from anydnn.graph.node import Label, Node, Op, Value, current_label, in_order, labelled
from anydnn.graph.primitive import Call, Primitive
from anydnn.graph.trace import Graph

Rule = Callable[[Node, Sequence[Value]], "Value | Sequence[Value] | None"]
"""From a node and its operands' replacements to its results' replacements; None keeps the op."""
Users = Mapping[Value, Sequence[Node | None]]

SEALED = (Loop, Cond, Custom)
"""Ops that take stored operands and give stored results: nothing fuses into them."""
ANCHORS = (Matmul, Attend, Reduce, Scan, Sort, Scatter, Forest, *SEALED)
"""Ops that have a kernel's shape of their own. All others fuse into one of these, or into a map."""

MOST_GROWTH = 4
"""An op whose result is more times as large as its operands is not computed before the run."""

_WITHOUT_RECIPE = (Attend, Recomputed, Blanked, Redone, KernelEnd)
"""A recipe is followed without the compiler, so it can hold none of the compiler's own ops."""
_UNLABELLED = Label("", "data")


def rebuilt(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
    if len(operands) == len(node.operands) and all(map(is_, operands, node.operands)):
        return node.results
    return Node(node.op, operands, [(x.shape, x.dtype) for x in node.results]).results


def rewrite(
    graph: Graph, rule: Rule, needs: Callable[[Node], Sequence[Value]] | None = None
) -> Graph:
    """Rebuilds the graph from its roots, so whatever they do not need is gone. Unless `needs` says
    otherwise, a node needs its operands."""
    replaced: dict[Value, Value] = {}
    with labelled(_UNLABELLED):
        for node in in_order(graph.roots, needs) if needs else graph.nodes():
            operands = [*map(replaced.__getitem__, needs(node) if needs else node.operands)]
            current_label.set(node.label or _UNLABELLED)  # A block for each costs more than a rule.
            results = rule(node, operands)
            if results is None:
                results = rebuilt(node, operands)
            elif isinstance(results, Value):
                results = [results]
            for old, new in zip(node.results, results, strict=True):
                assert old is new or (old.dtype == new.dtype and old.ndim == new.ndim), (
                    f"{node.label}: {old} became {new}"
                )
                replaced[old] = new
    return graph.with_roots(replaced.__getitem__)


def is_map(op: Op, *functions: str) -> TypeGuard[Map]:
    return isinstance(op, Map) and op.function in functions


def is_call(op: Op, *primitives: Primitive[Any]) -> TypeGuard[Call]:
    return isinstance(op, Call) and op.primitive in primitives


def users_of(graph: Graph) -> Users:
    """Each value's distinct users, in order. None stands for the graph itself."""
    users: dict[Value, list[Node | None]] = defaultdict(list)
    for node in graph.nodes():
        for operand in dict.fromkeys(node.operands):
            users[operand].append(node)
    for root in graph.roots:
        users[root].append(None)
    return users


def downstream(nodes: Iterable[Node], is_start: Callable[[Node], object]) -> set[Value]:
    """The results of such nodes, and all that is computed from them. The nodes are in order."""
    found: set[Value] = set()
    for node in nodes:
        if is_start(node) or not found.isdisjoint(node.operands):
            found.update(node.results)
    return found


def inlined_nodes(values: Iterable[Value], stored: Container[Value]) -> list[Node]:
    """Those that a kernel goes through for these values, down to the stored ones that it reads."""
    return in_order(values, lambda node: () if node.results[0] in stored else node.operands)


def known_before_the_run(graph: Graph) -> set[Value]:
    """Constants, variables that the graph does not update, and cheap functions of those alone."""
    known: set[Value] = set()
    from_constants: set[Value] = set()
    for node in graph.nodes():
        op, value = node.op, node.results[0]
        if not isinstance(value.size, int) or isinstance(op, (*SEALED, Packed, *_WITHOUT_RECIPE)):
            continue
        if isinstance(op, Variable):
            is_known = op.name not in graph.updates
        elif not node.operands:
            is_known = isinstance(op, Constant | Iota)
        else:
            # The host computes nothing heavy from a variable: that might be the user's real work.
            is_light = isinstance(op, View | Elementwise | Concat | Gather)
            is_known = (
                (known if is_light else from_constants).issuperset(node.operands)
                and value.size <= MOST_GROWTH * sum(int(x.size) for x in node.operands) + 64
                and is_concrete(node)
            )
        if is_known:
            known.add(value)
            if not isinstance(op, Variable) and from_constants.issuperset(node.operands):
                from_constants.add(value)
    return known


def is_concrete(node: Node) -> bool:
    """Whether no size in the node's parameters or results may change."""
    return not has_symbols((node.op, *(value.shape for value in node.results)))


def keeps_elements(node: Node, operand: Value) -> bool:
    """Whether each element of the result stands for exactly one element of this operand."""
    if isinstance(node.op, Elementwise):
        return same(operand.size, node.results[0].size)
    if isinstance(node.op, Redone):
        return operand is node.operands[0]
    return isinstance(node.op, Reshape | Permute | Arrange | Packed)


def base_of(x: Value, through: type | UnionType = View) -> Value:
    """What it is a view of, or else itself."""
    while isinstance(x.op, through):
        x = x.operands[0]
    return x


def through_views(view: Value, base: Value) -> Value:
    """The same view, of another base."""
    views = []
    while isinstance(view.op, View):
        views.append(view.node)
        view = view.operands[0]
    for node in reversed(views):
        (base,) = rebuilt(node, [base])
    return base


def decoded_weights(nodes: Sequence[Node]) -> set[Value]:
    """What is computed, element by element, from packed weights and other fixed numbers alone."""
    fixed: set[Value] = set()
    decoded: set[Value] = set()
    for node in nodes:
        is_pointwise = isinstance(node.op, View | Elementwise | Gather) and fixed.issuperset(
            node.operands
        )
        # Whole matrices, as experts' are, may be picked by data.
        is_picked = (
            node.op == Gather(0) and node.operands[0] in decoded and node.operands[0].ndim > 2
        )
        if is_pointwise or is_picked or isinstance(node.op, Weight | Constant | Iota):
            fixed.update(node.results)
            if isinstance(node.op, Packed) or not decoded.isdisjoint(node.operands):
                decoded.update(node.results)
    return decoded


def factors_of(node: Node) -> Sequence[Value]:
    """The operands that a product reads from memory as matrices."""
    if isinstance(node.op, Attend):
        return node.operands[1:2]
    return node.operands if isinstance(node.op, Matmul | Recomputed) else ()


def recomputed_scores(nodes: Sequence[Node]) -> set[Value]:
    scores: set[Value] = set()
    for node in nodes:
        follows = not scores.isdisjoint(node.operands) and not isinstance(node.op, Attend)
        if follows or isinstance(node.op, Recomputed):
            scores.update(node.results)
    return scores

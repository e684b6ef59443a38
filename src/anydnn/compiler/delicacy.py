"""Finds the values that 16 bits would spoil, by what each is and where it goes.

An activation may lose its last digits. An angle, an index or a coordinate may not, since what
follows needs its absolute value; and a sum or a square may not fit, though what follows would.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import Flag, auto
from functools import cached_property

from anydnn.compiler.gates import gates
from anydnn.compiler.markers import Attend, Weight
from anydnn.compiler.rewrite import base_of, downstream, factors_of, is_call, is_map, keeps_elements
from anydnn.expr.functions import FUNCTIONS
from anydnn.expr.size import count, same
from anydnn.graph.compute import (
    Cast,
    Elementwise,
    Gather,
    Map,
    Reduce,
    Replace,
    Scan,
    Scatter,
    Select,
    Sort,
)
from anydnn.graph.control import Carried, Cond, Loop
from anydnn.graph.leaves import Constant, Input, Iota, SizeValue, Variable, is_weak
from anydnn.graph.movement import Arrange, Concat, Packed, Slice, Unwindow, View, Window
from anydnn.graph.node import Node, Value
from anydnn.graph.primitive import Call
from anydnn.graph.trace import Graph
from anydnn.ops.attention import attention_part, attention_result
from anydnn.ops.convolution import correlate, correlate_with_gradient
from anydnn.tensor import dtype as dtypes

_AMPLIFYING = ("exp", "expm1", "power", "sinh", "cosh")
_DIVIDING = ("divide", "divide_to_nearest")
_ROOTS = ("sqrt", "sqrt_to_nearest", "rsqrt")
_LOGARITHMS = ("log", "log1p", "log2")
_TAMING = (*_DIVIDING, *_ROOTS, *_LOGARITHMS, "tanh", "erf", "erf_plus_one")
_PERIODIC = ("sin", "cos", "tan", "fmod")
_ROUNDING = ("floor", "ceil", "trunc", "round")
_ON_BITS = ("and", "or", "xor", "shift_left", "shift_right")
_WHOLE_PRODUCTS = correlate, correlate_with_gradient, attention_result, attention_part

# A product of so few terms is geometry, not a layer: it spreads positions over rates, or moves
# points. Before or after all layers, it counts up to the four coordinates of a point in space.
_FEW_TERMS, _COORDINATES = 16, 4
_MANY_TERMS = 64


class _Origin(Flag):
    """What a value is made from, besides single numbers."""

    NUMBERS = 0
    COUNTS = auto()
    TABLES = auto()
    DATA = auto()


def _is_pointwise(node: Node) -> bool:
    return isinstance(node.op, Elementwise | View | Loop | Cond | Carried)


def _is_wide_integer(x: Value) -> bool:
    return dtypes.is_integer(x.dtype) and x.dtype.itemsize >= 4


def has_halves(nodes: Sequence[Node]) -> bool:
    return any(x.dtype in dtypes.HALVES for node in nodes for x in node.results)


def factors(node: Node) -> Sequence[Value]:
    """As `factors_of`, but also of a convolution or an attention that is still whole."""
    if is_call(node.op, *_WHOLE_PRODUCTS):
        return node.operands[:3]
    return factors_of(node)


def _terms(node: Node) -> float:
    """In each sum of a product or a reduction."""
    if isinstance(node.op, Reduce):
        terms = count(node.operands[0].shape[axis] for axis in node.op.axes)
    elif isinstance(node.op, Call):
        terms = count(node.operands[1].shape[1:])
    else:
        terms = node.operands[1].shape[1]
    return terms if isinstance(terms, int) else math.inf


def _is_layer(node: Node) -> bool:
    return bool(factors(node)) and _terms(node) > _FEW_TERMS


def _base(x: Value) -> Value:
    return base_of(x, View | Cast)


def _slots(nodes: Iterable[Node]) -> list[tuple[list[Value], list[Value]]]:
    """For each place through which a loop or a branch hands on: what enters, and what leaves."""
    slots: list[tuple[list[Value], list[Value]]] = []
    leaves: dict[tuple[object, int], list[Value]] = defaultdict(list)
    for node in nodes:
        if isinstance(node.op, Carried):
            leaves[node.op.loop, node.op.position - 1] += node.results
        elif isinstance(node.op, Loop):
            initial, following, outputs = node.op.split(node.operands)
            entering = [*map(list, zip(initial, following, strict=True)), *([x] for x in outputs)]
            slots += [
                (given, [result, *leaves[node.op.loop, n]])
                for n, (given, result) in enumerate(zip(entering, node.results, strict=True))
            ]
        elif isinstance(node.op, Cond):
            chosen = zip(*node.op.branches(node.operands), node.results, strict=True)
            slots += [([a, b], [result]) for a, b, result in chosen]
    return slots


class Delicacy:
    def __init__(self, graph: Graph) -> None:
        self._graph, self.nodes = graph, graph.nodes()
        self.slots = _slots(self.nodes)
        self._entering = {x: entering for entering, leaving in self.slots for x in leaving}
        self._values = [value for node in self.nodes for value in node.results]

    @cached_property
    def values(self) -> set[Value]:
        """Those that keep float32's range and precision, even through a cast to 16 bits."""
        found = self._positions | self._steering | self._statistics
        found |= self._outsized | self._undersized
        return {x for x in found if x in self.computed_on or not isinstance(x.op, Cast)}

    @cached_property
    def products(self) -> set[Node]:
        """Those that multiply such values, and are no layers of a network."""

        def is_delicate(node: Node) -> bool:
            result, terms = node.results[0], _terms(node)
            return (
                any(self._origins[x] == _Origin.COUNTS for x in factors(node))
                or (result in self._steering and terms <= _FEW_TERMS)
                or (result in self._angles and self._is_first(node))
                or (terms <= _COORDINATES and (result in self.results or self._is_first(node)))
            )

        return {node for node in self.nodes if factors(node) and is_delicate(node)}

    @cached_property
    def outsized_products(self) -> set[Node]:
        """Those whose factor float16 may not hold: a long sum that nothing has divided, as in
        linear attention, or squares on their way to a root or a logarithm, as in a spectrogram."""

        def is_linear(x: Value) -> bool:
            data = [y for y in x.operands if _Origin.DATA in self._origins[y]]
            is_plain = is_map(x.op, "add", "multiply", "maximum", "minimum", *_DIVIDING)
            return isinstance(x.op, View | Cast) or (is_plain and len(data) == 1)

        ends = (n.operands[0] for n in self.nodes if is_map(n.op, *_ROOTS, *_LOGARITHMS))
        reduced = self._behind(ends, is_linear)

        def is_outsized(x: Value, node: Node) -> bool:
            if x in self._amplified and node.results[0] in reduced:
                return True
            if isinstance(x.op, Reduce):
                is_sum = x.op.combine == "add" and x in self._statistics
                is_spread = isinstance(x.operands[0].op, Unwindow)
                return is_sum and not is_spread and _terms(x.node) >= _MANY_TERMS
            return self._multiplies_data(x.node) and self._multiplies_data(node)

        return {n for n in self.nodes if any(is_outsized(_base(x), n) for x in factors(n))}

    @cached_property
    def scores(self) -> set[Value]:
        """A softmax's, in which a mask's lowest float must survive until the maximum is taken."""
        powers = (
            x for x in self._summed if is_map(x.op, "exp") and is_map(x.operands[0].op, "subtract")
        )
        return self._behind(
            (x.operands[0] for x in powers), lambda x: _is_pointwise(x.node) and bool(x.operands)
        )

    @cached_property
    def results(self) -> set[Value]:
        """What goes on to outputs alone, past every layer: a detector's coordinates, for one."""
        layers = (n for n in self.nodes if factors(n) and _terms(n) > _COORDINATES)
        feeding = [*(x for node in layers for x in node.operands), *self._graph.updates.values()]
        return set(self._values) - self._behind(feeding, lambda x: True)

    @cached_property
    def computed_on(self) -> set[Value]:
        """What arithmetic reads, as it is or after it has been moved and cast."""
        moving = (View, Cast, Concat, Replace, Gather, Loop, Cond, Carried)
        read = (x for n in self.nodes if not isinstance(n.op, moving) for x in n.operands)
        truncated = (x for x in self._values if isinstance(x.op, Cast) and _is_wide_integer(x))
        return self._behind([*read, *truncated], lambda x: isinstance(x.op, moving))

    def _sources(self, x: Value) -> Sequence[Value]:
        return self._entering.get(x, x.operands)

    def _behind(self, ends: Iterable[Value], passes: Callable[[Value], bool]) -> set[Value]:
        """These values, and the sources of each one found that `passes`."""
        found = set(ends)
        waiting = list(found)
        while waiting:
            if passes(x := waiting.pop()):
                new = set(self._sources(x)) - found
                found |= new
                waiting += new
        return found

    def _origin(self, x: Value, origins: dict[Value, _Origin]) -> _Origin:
        op = x.op
        if x.dtype == dtypes.bool_:
            return _Origin.NUMBERS
        if isinstance(op, Constant | Variable | Weight):
            if x.dtype == dtypes.int64 and not is_weak(x):
                return _Origin.COUNTS
            return _Origin.NUMBERS if same(x.size, 1) else _Origin.TABLES
        is_counter = isinstance(op, Input | Carried | Scan | Reduce) and _is_wide_integer(x)
        if is_counter or isinstance(op, Iota | SizeValue | Sort):
            return _Origin.COUNTS
        if isinstance(op, Gather):
            is_position = _Origin.COUNTS in origins[x.operands[0]]
            return origins[x.operands[0]] if is_position else _Origin.DATA
        if not x.operands or isinstance(op, Packed) or is_map(x.op, *_ON_BITS):
            return _Origin.DATA
        origin = _Origin.NUMBERS
        for source in self._sources(x):
            origin |= origins[source]
        if origin and (_is_layer(x.node) or is_map(x.op, *_PERIODIC[:3])):
            return _Origin.DATA
        return origin

    @cached_property
    def _origins(self) -> dict[Value, _Origin]:
        origins: dict[Value, _Origin] = {}
        for x in self._values:
            origins[x] = self._origin(x, origins)
        return origins

    @cached_property
    def _positions(self) -> set[Value]:
        """What is computed from counts and tables, and has met no data."""
        return {
            x
            for x, origin in self._origins.items()
            if _Origin.DATA not in origin
            and (_Origin.COUNTS in origin or (origin and isinstance(x.op, Map)))
        }

    @cached_property
    def _after_layers(self) -> set[Value]:
        return downstream(self.nodes, _is_layer)

    def _is_first(self, product: Node) -> bool:
        return self._after_layers.isdisjoint(product.operands)

    def _multiplies_data(self, node: Node) -> bool:
        is_product = bool(factors_of(node)) and not isinstance(node.op, Attend)
        return is_product and all(
            _Origin.DATA in self._origins[x]
            and not isinstance(_base(x).op, Variable | Weight)
            and x not in self._decoded
            for x in node.operands
        )

    @cached_property
    def _decoded(self) -> set[Value]:
        """Quantised weights: what is made from packed numbers, and from no input."""
        given = downstream(self.nodes, lambda n: isinstance(n.op, Input | Carried) or factors(n))
        return downstream(self.nodes, lambda n: isinstance(n.op, Packed)) - given

    @cached_property
    def _angles(self) -> set[Value]:
        turning = (x for node in self.nodes if is_map(node.op, *_PERIODIC) for x in node.operands)
        return self._behind(turning, lambda x: not _is_layer(x.node) or self._is_first(x.node))

    @cached_property
    def _steering(self) -> set[Value]:
        """Angles, and all that decides an index, a size or a rounding, back to the layers."""
        ends = [reading.value for reading in self._graph.readings]
        compared: set[Value] = set()
        for node in self.nodes:
            op, result = node.op, node.results[0]
            if isinstance(op, Gather | Scatter):
                ends.append(node.operands[1])
            elif isinstance(op, Replace):
                ends.append(node.operands[2])
            elif isinstance(op, Sort) or is_map(node.op, *_ROUNDING):
                ends += node.operands
            elif isinstance(op, Cast) and _is_wide_integer(result):
                ends += filter(lambda x: dtypes.is_float(x.dtype), node.operands)
            elif isinstance(op, Map) and FUNCTIONS[op.function].is_predicate:
                # A number has been rounded as the 16-bit value that it is compared with was.
                compared.update(x for x in node.operands if isinstance(x.op, Cast))
        found = self._behind(ends, lambda x: not _is_layer(x.node))
        return (found | self._angles) - compared

    @cached_property
    def _gates(self) -> set[Value]:
        return gates(self._values)

    def _grows(self, node: Node) -> bool:
        if is_map(node.op, "multiply"):
            first, second = node.operands
            is_of_data = all(_Origin.DATA in self._origins[x] for x in node.operands)
            is_gated = not self._gates.isdisjoint(node.operands)
            return first is second or (
                is_of_data and same(first.size, second.size) and not is_gated
            )
        if is_map(node.op, *_DIVIDING):  # A square over a count, as in a mean of one term.
            square, divisor = node.operands
            return _is_square(square) and _Origin.DATA not in self._origins[divisor]
        return is_map(node.op, *_AMPLIFYING) or self._multiplies_data(node)

    @cached_property
    def _amplified(self) -> set[Value]:
        """Squares, exponentials and products of data, until something brings them down again."""
        found: set[Value] = set()
        for x in self._values:
            follows = _is_pointwise(x.node) and not is_map(x.op, *_TAMING)
            if self._grows(x.node) or (follows and found.intersection(self._sources(x))):
                found.add(x)
        return found

    def _leading_to(self, is_end: Callable[[Node], bool]) -> set[Value]:
        """The amplified values on their way to such nodes."""
        ends = (x for node in filter(is_end, self.nodes) for x in node.operands)
        found = self._behind(ends, lambda x: x in self._amplified and _is_pointwise(x.node))
        return found & self._amplified

    @cached_property
    def _summed(self) -> set[Value]:
        return self._leading_to(lambda node: isinstance(node.op, Reduce | Scan))

    @cached_property
    def _read_by_products(self) -> set[Value]:
        """It has to fit 16 bits in any case."""
        return self._behind(
            (x for node in self.nodes for x in factors(node)),
            lambda x: isinstance(x.op, View | Concat | Replace | Cast | Select),
        )

    @cached_property
    def _outsized(self) -> set[Value]:
        tamed = self._leading_to(lambda node: is_map(node.op, *_TAMING))
        found = (self._summed | tamed) - self._read_by_products
        return found | self._leading_to(self.outsized_products.__contains__)

    @cached_property
    def _undersized(self) -> set[Value]:
        """What an outsized value or its root has divided, until that value's slope multiplies it.

        Such is its gradient. Where a sum lies between the two, that is a statistic already.
        """
        outsized, roots, shrunk = self._outsized, set[Value](), set[Value]()
        for x in filter(lambda x: _is_pointwise(x.node), self._values):
            if is_map(x.op, *_ROOTS) and x.operands[0] in outsized:
                (shrunk if is_map(x.op, "rsqrt") else roots).add(x)
            elif isinstance(x.op, View | Cast) and x.operands[0] in roots:
                roots.add(x)
            elif shrunk.intersection(self._sources(x)) or (
                is_map(x.op, *_DIVIDING) and (x.operands[1] in roots or x.operands[1] in outsized)
            ):
                shrunk.add(x)
        slopes = outsized | {_base(x).operands[0] for x in outsized if _is_square(x)}
        pairs = (node.operands for node in self.nodes if is_map(node.op, "multiply"))
        ends = (x for pair in pairs if slopes.intersection(pair) for x in pair)
        found = self._behind(ends, shrunk.__contains__) & shrunk
        return found - self._read_by_products

    @cached_property
    def _statistics(self) -> set[Value]:
        """Sums and extremes, but for those of pooling windows, and what is made of them alone."""
        windowed: set[Value] = set()
        found: set[Value] = set()
        for node in self.nodes:
            op, value, is_pointwise = node.op, node.results[0], _is_pointwise(node)
            if isinstance(op, Window) or (is_pointwise and windowed.intersection(node.operands)):
                windowed.add(value)
            if isinstance(op, Reduce | Scan):
                (x,) = node.operands
                if x not in windowed or is_map(x.op, *_AMPLIFYING) or _is_square(x):
                    found.add(value)
            elif isinstance(op, Attend):
                found.update(x for x in node.results if same(x.shape[2], 1))
            elif isinstance(op, Slice | Concat | Gather | Loop | Cond):
                for x in node.results:
                    moved = x.operands[:1] if isinstance(op, Gather) else self._sources(x)
                    found.update([x] * found.issuperset(moved))
            elif isinstance(op, Cast | Arrange) and _base(value) in found:
                found.add(value)  # It may have been broadcast, as a statistic's gradient is.
            elif is_pointwise:
                aligned = [x for x in node.operands if keeps_elements(node, x) and x.operands]
                data = (x for x in aligned if _Origin.DATA in self._origins[x])
                if found.intersection(aligned) and found.issuperset(data):
                    found.add(value)
            # A maximum that is compared with its candidates must equal one of them.
            if is_map(node.op, "equal"):
                found.update(x for x in node.operands if isinstance(x.op, Reduce))
        return found


def _is_square(x: Value) -> bool:
    x = _base(x)
    return is_map(x.op, "multiply") and x.operands[0] is x.operands[1]

"""Where the chain rule would multiply zero by infinity, though the gradient is plainly zero.

Exporters spell out ops, such as `std` and `cosine_similarity`, for which PyTorch has a rule that
stays finite. So these cases are known by their form, not by the op that they came from.
"""

from __future__ import annotations

from anydnn.graph.compute import Cast, Map, Reduce, Select
from anydnn.graph.leaves import Constant, SizeValue, single_number
from anydnn.graph.movement import View
from anydnn.graph.node import Value

_LOGARITHMS = ("log", "log2", "log1p")
_UNBOUNDED = (
    *_LOGARITHMS,
    *("sqrt", "rsqrt", "power", "expm1", "sinh", "cosh", "asin", "acos", "acosh", "atanh"),
)
_DEEPEST_SUM, _DEEPEST_MASK = 12, 3


def _source(x: Value) -> Value:
    """What `x` is, behind primitives, views, casts and sums."""
    while x.node.expansion or isinstance(x.op, View | Cast) or _is_sum(x):
        x = x.node.expansion[x.position] if x.node.expansion else x.operands[0]
    return x


def _is_sum(x: Value) -> bool:
    return isinstance(x.op, Reduce) and x.op.combine == "add"


def _function(x: Value) -> str | None:
    return x.op.function if isinstance(x.op, Map) else None


def is_least_at_zero(x: Value, depth: int = _DEEPEST_SUM) -> bool:
    """Whether it is a sum of squares or the like. Its root is then a norm, for which 0 is a
    subgradient at 0."""
    x = _source(x)
    function, inner = _function(x), (is_least_at_zero(y, depth - 1) for y in x.operands)
    if not depth:
        return False
    if function == "multiply":
        return x.operands[0] is x.operands[1] or any(inner)
    if function == "add":
        return all(inner)
    if function == "divide":
        return next(inner)
    if function == "power":
        return (single_number(_source(x.operands[1])) or 0) > 1
    return function == "maximum" and any(single_number(_source(y)) == 0 for y in x.operands)


def _is_masked(g: Value, depth: int = _DEEPEST_MASK) -> bool:
    g = _source(g)
    if depth and _function(g) in ("multiply", "divide", "negative"):
        return any(_is_masked(x, depth - 1) for x in g.operands)
    return isinstance(g.op, Select)


def may_meet_infinity(y: Value, g: Value) -> bool:
    """Whether zeros in the gradient `g` of a map's result have to be kept from its derivative.

    That takes a further reading of `g`, so the commonest functions get it only behind a mask.
    """
    function = _function(y)
    if function == "divide":
        return not isinstance(_source(y.operands[1]).op, Constant | SizeValue) and _is_masked(g)
    if function == "multiply":
        return any(_function(_source(x)) in _LOGARITHMS for x in y.operands) and _is_masked(g)
    return function in _UNBOUNDED or (function == "exp" and _is_masked(g))

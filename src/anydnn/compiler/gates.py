"""Finds the values that lie between -1 and 1 whatever the data, as a sigmoid's do. What such a gate
multiplies, as in SiLU, needs no more range than it had."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from anydnn.graph.compute import Cast, Map
from anydnn.graph.leaves import single_number
from anydnn.graph.node import Value
from anydnn.tensor import dtype as dtypes

_Range = tuple[float, float]
_ANY: _Range = -math.inf, math.inf
_OF_ANY_OPERAND = {"exp": (0, math.inf), "tanh": (-1, 1), "erf": (-1, 1)}


def _of_function(name: str, operands: Sequence[_Range]) -> _Range:
    if len(operands) != 2:
        return _OF_ANY_OPERAND.get(name, _ANY)
    (low, high), (other_low, other_high) = operands
    if name == "add":
        return low + other_low, high + other_high
    if name in ("minimum", "maximum"):
        pick = min if name == "minimum" else max
        return pick(low, other_low), pick(high, other_high)
    if name == "divide" and other_low > 0:
        return min(low / other_low, 0), max(high / other_low, 0)
    return _ANY


def gates(values: Iterable[Value]) -> set[Value]:
    """Of values that are in order."""
    ranges: dict[Value, _Range] = {}
    for x in (x for x in values if dtypes.is_float(x.dtype)):
        if isinstance(x.op, Map):
            ranges[x] = _of_function(x.op.function, [ranges.get(y, _ANY) for y in x.operands])
        elif isinstance(x.op, Cast):
            ranges[x] = ranges.get(x.operands[0], _ANY)
        elif (number := single_number(x)) is not None and math.isfinite(number):
            ranges[x] = number, number
    return {x for x, (low, high) in ranges.items() if low >= -1 and high <= 1}

"""Takes attention's score apart, so that a kernel can tell which columns are hidden from its rows
before it multiplies them. It works on the expression, however the graph spelled its mask."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from anydnn.expr import scalar
from anydnn.expr.index import Coordinate
from anydnn.expr.scalar import Scalar

Step = tuple[Scalar, int]
"""A function on the way from the product to the score, and which operand carries the product."""


class Mask(NamedTuple):
    """The score is at most bias + |core|, but for rounding."""

    bias: Scalar
    """It does not depend on the product. With no core, it is +inf wherever the product shows."""
    core: Scalar | None
    """Where a mask is added: a function of the product alone, whose size grows with that."""
    is_rounded: bool
    """Whether a score passes through 16 bits."""


def _calls(x: Scalar, carrier: int, on_any: Sequence[str], on_first: str) -> bool:
    return x.kind == "call" and (x.detail in on_any or (x.detail, carrier) == (on_first, 0))


def _masks(x: Scalar, carrier: int) -> bool:
    is_choice = x.kind == "select" and carrier > 0
    return is_choice or x.kind == "round" or _calls(x, carrier, ("add", "maximum"), "subtract")


def _scales(x: Scalar, carrier: int) -> bool:
    others = (leaf for n, y in enumerate(x.operands) if n != carrier for leaf in y.leaves)
    is_growing = x.kind == "round" or _calls(x, carrier, ("multiply", "tanh"), "divide")
    return is_growing and not any(isinstance(leaf, Coordinate) for leaf in others)


def _followed(
    x: Scalar, dependent: set[Scalar], accepts: Callable[[Scalar, int], bool]
) -> tuple[Sequence[Step], Scalar]:
    """The accepted steps from x towards the product, and what lies behind the last."""
    steps: list[Step] = []
    while True:
        carriers = [n for n, y in enumerate(x.operands) if y in dependent]
        if len(carriers) != 1 or not accepts(x, carriers[0]):
            return steps, x
        steps.append((x, carriers[0]))
        x = x.operands[carriers[0]]


def mask_of(score: Scalar, product: Scalar) -> Mask | None:
    dependent = {product}
    for x in scalar.operands_first([score]):
        if not dependent.isdisjoint(x.operands):
            dependent.add(x)
    steps, core = _followed(score, dependent, _masks)
    is_added = any(x.kind == "call" for x, _ in steps)
    if is_added and _followed(core, dependent, _scales)[1] != product:
        return None
    bias = scalar.literal(0 if is_added else math.inf, score.dtype)
    for x, carrier in reversed(steps):
        operands = [bias if n == carrier else y for n, y in enumerate(x.operands)]
        bias = Scalar(x.kind, x.dtype, operands, x.indices, x.detail)
    return Mask(bias, core if is_added else None, any(x.kind == "round" for x, _ in steps))

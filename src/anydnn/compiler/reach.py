"""How large the integers in a product's kernel can be. The windows of a convolution over large
images have more elements than 32 bits can count, yet no index into them is ever formed."""

from __future__ import annotations

import math
from collections.abc import Iterable

from anydnn.expr import index, scalar
from anydnn.expr.index import Atom, Binary, Coordinate, Index
from anydnn.expr.scalar import Scalar
from anydnn.kernels.problems import GemmProblem


def _of_atom(atom: Atom) -> tuple[float, float]:
    """Its greatest magnitude, and that of anything on the way to it."""
    if not isinstance(atom, Binary | Coordinate):
        return math.inf, math.inf
    own = max(abs(x) if isinstance(x, int) else math.inf for x in atom.bounds())
    return own, max(map(reach, (atom.left, atom.right))) if isinstance(atom, Binary) else own


def reach(x: Index) -> float:
    """A bound on all that is computed for it. Infinity if it depends on a symbol or on data."""
    whole, inner = 0.0, 0.0
    for atoms, weight in index.terms_of(x):
        found = list(map(_of_atom, atoms))
        whole += abs(weight) * math.prod(max(own, 1) for own, _ in found)
        inner = max([inner, *(on_the_way for _, on_the_way in found)])
    return max(whole, inner)


def reach_of_product(problem: GemmProblem, elements: Iterable[Scalar]) -> float:
    batch, m, n, k = (x.extent for x in (problem.batch, problem.m, problem.n, problem.k))
    positions = [x for element in scalar.operands_first(elements) for x in element.indices]
    positions += [store.offset for store in problem.stores + problem.block_sums]
    return max(map(reach, [batch * m * n, batch * k * n, *positions]))

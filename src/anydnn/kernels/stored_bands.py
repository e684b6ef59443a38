"""Finds the band of a mask that lies in memory, as transformers' exports have it.

An earlier launch goes once through each of the mask's rows, for all the heads that share it. It
notes from where to where the row is visible, and whether the mask leaves those scores as they are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from anydnn.expr import index, scalar
from anydnn.expr.index import Coordinate, Index
from anydnn.expr.scalar import Scalar, call, select
from anydnn.kernels.bands import LARGEST_PRODUCT, LONG_BAND, Band, Banded
from anydnn.kernels.masks import mask_of
from anydnn.kernels.problems import AttentionProblem, ReduceProblem, Reduction, Store
from anydnn.kernels.template import Site
from anydnn.tensor.dtype import float32, int64


def _float(number: float) -> Scalar:
    return scalar.literal(number, float32)


# While a score is within the reach before its mask is added, one that is hidden has no weight
# beside one that is plain. The lowest float32 and bfloat16 both hide.
_HIDDEN, _PLAIN, _REACH = _float(-(2.0**127)), _float(-(2.0**124)), _float(2.0**124)
_ZERO, _ONE, _NOTHING = _float(0), _float(1), _float(-math.inf)
_EXACT_COLUMNS = 2**24


class StoredMask(NamedTuple):
    bias: Scalar
    """What it adds to a score."""
    clear: Scalar
    """The score without it."""
    is_added: bool
    heads: Index
    """So many neighbours in the batch share it."""


def _taken_apart(score: Scalar, product: Scalar) -> tuple[Scalar, Scalar, bool] | None:
    if score.kind == "select" and _NOTHING in score.operands[1:]:
        condition, chosen, other = score.operands
        if product not in scalar.operands_first([condition]):
            biases = (_NOTHING if x == _NOTHING else _ZERO for x in (chosen, other))
            return select(condition, *biases), other if chosen == _NOTHING else chosen, False
    mask = mask_of(score, product)
    if mask and mask.core in score.operands and score.detail == "add" and not mask.is_rounded:
        return score.operands[score.operands[0] == mask.core], mask.core, True
    return None


def _for_heads(bias: Scalar, batch: Coordinate, heads: Index) -> tuple[Coordinate, Scalar] | None:
    if not (masks := index.divide_exactly(batch.extent, heads)):
        return None
    mask, head = Coordinate("mask", masks), Coordinate("head", heads)
    place = index.coordinate("mask", masks) * heads + head.index
    (shared,) = scalar.substitute([bias], {batch: place})
    return None if head in shared.leaves else (mask, shared)


def stored_mask(problem: AttentionProblem, site: Site) -> StoredMask | None:
    """If a softmax has one, over columns enough to pay for the launch."""
    batch, columns = problem.batch, site.present(problem.column.extent)
    if not (problem.statistics and len(problem.products) == 1 and columns >= LONG_BAND):
        return None
    parts = _taken_apart(problem.score, problem.products[0].result)
    steps = list(scalar.operands_first([problem.score]))
    if not parts or any(x.kind == "check" for x in steps):
        return None
    terms = (term for x in steps for at in x.indices for term in index.by_coordinate(at))
    quotients = (atom for term in terms for atom in term if isinstance(atom, index.Quotient))
    counts = [batch.extent, *(x.right for x in quotients if x.left == batch.index)]
    heads = next((n for n in counts if _for_heads(parts[0], batch, n)), None)
    is_matrix = {problem.row, problem.column} <= parts[0].leaves
    return StoredMask(*parts, heads) if heads and is_matrix else None


def _band(results: Sequence[Scalar], columns: Scalar) -> list[Scalar]:
    """A row with no plain score is taken whole."""
    start, end, plain, highest = results
    is_known = call(
        "and", call("less", _PLAIN, highest), call("less", columns, _float(_EXACT_COLUMNS))
    )
    is_clear = call("and", is_known, call("equal", plain, call("subtract", end, start)))
    seen = select(is_known, start, _ZERO), select(is_known, end, _float(2.0**62))
    clear = select(is_clear, start, _ZERO), select(is_clear, end, _ZERO)
    return [scalar.convert(x, int64) for x in (*seen, *clear)]


def measured_band(
    problem: AttentionProblem, mask: StoredMask, site: Site
) -> tuple[Banded, ReduceProblem]:
    """The band, and the work that must come before it is read."""
    row, column, product = problem.row, problem.column, problem.products[0].result
    found = _for_heads(mask.bias, problem.batch, mask.heads)
    assert found
    masks, bias = found
    place, is_hidden = scalar.from_index(column.index, float32), call("less_equal", bias, _HIDDEN)
    terms = [
        ("minimum", math.inf, select(is_hidden, _float(math.inf), place)),
        ("maximum", -math.inf, select(is_hidden, _NOTHING, call("add", place, _ONE))),
        ("add", 0, select(call("equal", bias, _ZERO), _ONE, _ZERO)),
        ("maximum", -math.inf, bias),
    ]
    results = [scalar.parameter(f"end{n}", float32, [masks.index, row.index]) for n in range(4)]
    stage = tuple(Reduction(result, *term) for result, term in zip(results, terms, strict=True))
    buffer = site.scratch(int64, masks.extent * row.extent * 4)
    last = scalar.from_index(column.extent, int64)
    written, read = (
        4 * (x * row.extent + row.index) for x in (masks.index, problem.batch.index // mask.heads)
    )
    ends = _band(results, scalar.from_index(column.extent, float32))
    stores = tuple(Store(buffer, written + n, call("minimum", x, last)) for n, x in enumerate(ends))
    band = Band(*(scalar.load(buffer, read + n) for n in range(4)))
    reach = call("abs", scalar.replaced(mask.clear, {product: _float(LARGEST_PRODUCT)}))
    extremes = [select(call("less", reach, _REACH), _NOTHING, _ZERO)] * mask.is_added
    banded = Banded(band, column.extent, mask.clear, extremes, [product] * mask.is_added)
    return banded, ReduceProblem(stores, (masks, row), (column,), (stage,))

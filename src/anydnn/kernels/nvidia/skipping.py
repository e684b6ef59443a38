"""What attention.cl needs to leave out the steps beyond a band, with no change to any result.

That takes weights that are exactly zero, and finite values for those zeros to meet. A *doubt* is a
number that is zero where this is sure. The kernel works out its rows' doubts itself. Those of the
columns are the same for every group, so an earlier launch sums them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import reduce

from anydnn.expr import index, scalar
from anydnn.expr.index import Coordinate, ceil_divide
from anydnn.expr.scalar import Scalar, call
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.attention import ScoreTile, has_few_rows, padded
from anydnn.kernels.bands import LONG_BAND, Banded, band_of, period_of
from anydnn.kernels.portable.reduce import finishing_kernel
from anydnn.kernels.problems import AttentionProblem, ReduceProblem, Reduction, Store
from anydnn.kernels.stored_bands import StoredMask, stored_mask
from anydnn.kernels.template import Site
from anydnn.kernels.walk import Walk
from anydnn.program import Kernel
from anydnn.tensor.dtype import float32

# Times this, a factor is finite only below 2^56, and 256 of their products are below 2^120.
_OVERFLOWING = 2.0**72
_ZERO, _ONE = (scalar.literal(x, float32) for x in (0, 1))


def banded(problem: AttentionProblem, site: Site) -> Banded | StoredMask | None:
    """If skipping steps may save more than the launches that it takes."""
    is_short = isinstance(columns := problem.column.extent, int) and columns < LONG_BAND
    if problem.factor is not None or is_short or has_few_rows(problem):
        return None
    products = [product.result for product in problem.products]
    solved = band_of(problem.score, products, problem.row, problem.column)
    return solved or stored_mask(problem, site)


def _doubts(
    problem: AttentionProblem, found: Banded, axis: Coordinate
) -> tuple[Coordinate, Scalar]:
    """Of one row or one column, over a new axis along its operands."""
    products = [product for product in problem.products if product.result in found.products]
    is_row = axis == problem.row
    operands = [(p.depth, p.left if is_row else p.right, _OVERFLOWING) for p in products]
    operands += [] if is_row else [(problem.feature, problem.values, 1)]
    along = Coordinate("along", padded((x for x, _, _ in operands), 1) if operands else 1)
    nothing = scalar.literal(-math.inf if problem.statistics else 0, float32)

    def terms() -> Iterator[Scalar]:
        for depth, x, factor in operands:
            (x,) = scalar.substitute([x], {depth: index.minimum(along.index, depth.extent - 1)})
            x = call("multiply", scalar.convert(x, problem.dtype), scalar.literal(factor, float32))
            yield call("multiply", x, _ZERO)
        for x in found.extremes:
            if x != nothing and is_row == (problem.column not in x.leaves):
                yield scalar.select(call("equal", x, nothing), _ZERO, _ONE)

    return along, reduce(lambda a, b: call("add", a, b), terms(), _ZERO)


def define_band(
    builder: KernelBuilder, problem: AttentionProblem, found: Banded, tile: ScoreTile, site: Site
) -> Kernel:
    """Gives the earlier launch."""
    batch, rows, columns = problem.batch, problem.row.extent, problem.column.extent
    step, line = Coordinate("step", ceil_divide(columns, tile.step)), Coordinate("line", tile.step)
    builder.define(
        BATCH=batch.extent,
        STEPS=step.extent,
        PERIOD=found.period,
        REPEATS=found.period != columns,
        HEADS=index.divide_exactly(rows, period_of(problem.row, found.band)) or 1,
        LAST_FIRST=problem.row in found.band.end.leaves,
    )
    by_row = [Walk("batch", (batch,)), Walk("row", (problem.row,))]
    builder.read_many("load_band", by_row, found.band)
    along, doubt = _doubts(problem, found, problem.row)
    builder.define(ROW_DOUBTS=along.extent * (doubt != _ZERO))
    builder.read("load_row_doubts", [*by_row, Walk("along", (along,), tile.load_width)], doubt)

    along, doubt = _doubts(problem, found, problem.column)
    column = index.minimum(step.index * tile.step + line.index, columns - 1)
    (doubt,) = scalar.substitute([doubt], {problem.column: column})
    total = scalar.parameter("doubt", float32, [batch.index, step.index])
    buffer = site.scratch(float32, batch.extent * step.extent)
    offset = batch.index * step.extent + step.index
    builder.read("load_doubt", [by_row[0], Walk("step", (step,))], scalar.load(buffer, offset))
    stage = (Reduction(total, "add", 0, doubt),)
    sums = ReduceProblem((Store(buffer, offset, total),), (batch, step), (line, along), (stage,))
    return finishing_kernel(sums, site)

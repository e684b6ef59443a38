"""Descriptors of the three forms of attention."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from anydnn.expr import scalar
from anydnn.expr.index import Variable, ceil_divide
from anydnn.expr.printer import encode
from anydnn.expr.scalar import Scalar
from anydnn.expr.signature import c_type
from anydnn.kernels.accessors import Kernel, KernelBuilder
from anydnn.kernels.nvidia import define_fetch, define_types
from anydnn.kernels.problems import AttentionProblem
from anydnn.kernels.template import Context, Parameters, Template
from anydnn.kernels.walk import Walk
from anydnn.tensor.dtype import HALVES, float32

_AMPLE = 128


@dataclass(frozen=True)
class _Tile:
    rows: int
    step: int
    depth: int
    features: int
    threads: int
    load_width: int
    store_width: int
    scores_run_across_rows: bool = False


def _padded(axes: Iterable[Variable], multiple: int) -> int:
    extents = [axis.extent for axis in axes if isinstance(axis.extent, int)]
    return math.ceil(max(extents) / multiple) * multiple


def _depth(problem: AttentionProblem, multiple: int) -> int:
    return _padded((product.depth for product in problem.products), multiple)


def _define_score(
    builder: KernelBuilder, name: str, problem: AttentionProblem, tile: _Tile, column: Variable
) -> None:
    """`column` stands in for the problem's own, of which it may cover only the first."""
    down, across = (tile.load_width, 1) if tile.scores_run_across_rows else (1, tile.load_width)
    walks = [
        Walk("batch", (problem.batch,)),
        Walk("row", (problem.row,), down, tile=tile.rows),
        Walk("column", (column,), across, tile=tile.step),
    ]
    values, given = (
        scalar.substitute(roots, {problem.column: column.index})
        for roots in (
            [problem.score, *filter(None, [problem.factor])],
            [product.result for product in problem.products],
        )
    )
    fills = [-math.inf if problem.statistics else 0, 0]
    builder.read_many(name, walks, values, fills[: len(values)], given)


class _Form(Template[AttentionProblem]):
    family = "attention"
    files: ClassVar[tuple[str, ...]]

    def tile(self, problem: AttentionProblem, parameters: Parameters, context: Context) -> _Tile:
        raise NotImplementedError

    def work(self, problem: AttentionProblem, tile: _Tile, context: Context) -> float:
        """Multiply-adds on the busiest compute unit, those beyond the edges included."""
        rows, columns = (
            axis.extent if isinstance(axis.extent, int) else _AMPLE
            for axis in (problem.row, problem.column)
        )
        groups = max(context.present(problem.batch.extent), 1) * math.ceil(rows / tile.rows)
        each = tile.rows * math.ceil(columns / tile.step) * tile.step
        depth = len(problem.products) * tile.depth + tile.features
        return math.ceil(groups / context.target.compute_units) * each * depth

    def define_operand(
        self,
        builder: KernelBuilder,
        name: str,
        walks: list[Walk],
        value: Scalar,
        problem: AttentionProblem,
    ) -> None:
        builder.read(f"load_{name}", walks, value)

    def define_own(self, builder: KernelBuilder, problem: AttentionProblem, tile: _Tile) -> None:
        raise NotImplementedError

    def kernels(
        self, problem: AttentionProblem, parameters: Parameters, context: Context
    ) -> list[Kernel]:
        tile, builder = self.tile(problem, parameters, context), context.builder()
        row_tiles, is_softmax = ceil_divide(problem.row.extent, tile.rows), bool(problem.statistics)
        builder.define(
            ROWS=tile.rows,
            STEP=tile.step,
            DEPTH=tile.depth,
            FEATURES=tile.features,
            ROW_TILES=row_tiles,
            COLUMNS=problem.column.extent,
            PRODUCTS=len(problem.products),
            SOFTMAX=is_softmax,
            HAS_FACTOR=problem.factor is not None,
            ZEROES_NAN_ROWS=problem.zeroes_nan_rows,
        )
        self.define_own(builder, problem, tile)

        batch, width = Walk("batch", (problem.batch,)), tile.load_width
        rows = [batch, Walk("row", (problem.row,), tile=tile.rows)]
        columns = [batch, Walk("column", (problem.column,), tile=tile.step)]
        for p, product in enumerate(problem.products):
            depth = Walk("depth", (product.depth,), width, tile=tile.depth)
            self.define_operand(builder, f"left{p}", [*rows, depth], product.left, problem)
            self.define_operand(builder, f"right{p}", [*columns, depth], product.right, problem)
        features = Walk("feature", (problem.feature,), width, tile=tile.features)
        self.define_operand(builder, "values", [*columns, features], problem.values, problem)

        _define_score(builder, "score", problem, tile, problem.column)
        features = Walk("feature", (problem.feature,), tile.store_width, tile=tile.features)
        builder.write("store", [*rows, features], problem.stores, [problem.total])
        storing = ""
        if problem.row_stores:
            builder.write("store_row", rows, problem.row_stores, problem.statistics)
            storing = "const float both[] = {highest, sum}; store_row(batch, row, both);"
        builder.macro("store_statistics(batch, row, highest, sum)", f"{{ {storing} }}")
        files = ["attention/common.cl", *self.files]
        return [builder.kernel(self.name, files, problem.batch.extent * row_tiles, tile.threads)]


def _by_product(builder: KernelBuilder, verb: str, arguments: str, count: int) -> None:
    """`verb_left(p, ...)` and `verb_right(p, ...)`, for a constant p."""
    for name in (f"{verb}_left", f"{verb}_right"):
        others = "".join(f"(p) == {p} ? {name}{p}({arguments}) : " for p in range(1, count))
        builder.macro(f"{name}(p, {arguments})", f"({others}{name}0({arguments}))")


class PortableAttention(_Form):
    name, files = "attention_portable", ("attention/portable.cl",)

    def candidates(self, problem: AttentionProblem, context: Context) -> Iterator[Parameters]:
        target = context.target
        is_roomy = target.max_group_size >= 256 and target.local_bytes >= 32 * 1024
        sides = (16, 8) if is_roomy else (8,) if target.max_group_size >= 64 else (4,)
        return ({"side": side} for side in sides)

    def tile(self, problem: AttentionProblem, parameters: Parameters, context: Context) -> _Tile:
        side = parameters["side"]
        features = _padded([problem.feature], 4 * side)
        return _Tile(4 * side, 4 * side, _depth(problem, side), features, side * side, 4, 4)

    def estimate(
        self, problem: AttentionProblem, parameters: Parameters, context: Context
    ) -> float:
        tile = self.tile(problem, parameters, context)
        return (
            self.work(problem, tile, context)
            * (1 + 32 / tile.rows)
            / (1e-3 if context.on_cpu else 64)
        )

    def define_own(self, builder: KernelBuilder, problem: AttentionProblem, tile: _Tile) -> None:
        builder.define(SIDE=tile.rows // 4)
        _by_product(builder, "load", "batch, line, depth", len(problem.products))


class CpuAttention(_Form):
    name, files = "attention_cpu", ("attention/cpu.cl",)

    def refusal(self, problem: AttentionProblem, context: Context) -> str | None:
        return None if context.on_cpu else "it is written for a CPU"

    def candidates(self, problem: AttentionProblem, context: Context) -> Iterator[Parameters]:
        """As many as leave room in 32 registers, or in 16, for four times as many sums."""
        most = 5 if context.target.vector_width >= 16 else 2
        return ({"vectors": vectors} for vectors in range(1, most + 1))

    def tile(self, problem: AttentionProblem, parameters: Parameters, context: Context) -> _Tile:
        width = max(context.vector_width(4), 4)
        rows, features = parameters["vectors"] * width, _padded([problem.feature], width)
        return _Tile(rows, 64, _depth(problem, width), features, 1, width, width, True)

    def estimate(
        self, problem: AttentionProblem, parameters: Parameters, context: Context
    ) -> float:
        tile = self.tile(problem, parameters, context)
        loads = tile.load_width / tile.rows
        return self.work(problem, tile, context) * (1 + loads) / tile.load_width / 2

    def define_own(self, builder: KernelBuilder, problem: AttentionProblem, tile: _Tile) -> None:
        width = tile.load_width
        builder.define(vector_t=c_type(float32, width), WIDTH=width, VECTORS=tile.rows // width)
        _by_product(builder, "load", "batch, line, depth", len(problem.products))


class MmaAttention(_Form):
    name, files = "attention_mma", ("fragments.cl", "attention/mma.cl")

    def refusal(self, problem: AttentionProblem, context: Context) -> str | None:
        if context.target.nvidia_sm < 80:
            return "it needs an NVIDIA GPU from sm_80, and `portable` off"
        if problem.dtype not in HALVES:
            return f"it multiplies float16 or bfloat16, not {problem.dtype}"
        return None if list(self.candidates(problem, context)) else "it lacks the local memory"

    def candidates(self, problem: AttentionProblem, context: Context) -> Iterator[Parameters]:
        choices = [4, 2]  # Rows that change may be few, and four warps fit a chain.
        if isinstance(problem.row.extent, int):
            needed = math.ceil(problem.row.extent / 16)
            choices = [4, 8, 2, max(math.ceil(needed / max(math.ceil(needed / 8), 1)), 4)]
        for warps in dict.fromkeys(choices):
            tile = self.tile(problem, {"warps": warps}, context)
            lines = len(problem.products) * (tile.rows + 2 * tile.step)
            nbytes = lines * (2 * tile.depth + 16) + 2 * tile.step * (2 * tile.features + 16)
            if nbytes <= context.target.local_bytes:
                yield {"warps": warps}

    def tile(self, problem: AttentionProblem, parameters: Parameters, context: Context) -> _Tile:
        warps, features = parameters["warps"], _padded([problem.feature], 32)
        return _Tile(16 * warps, 64, _depth(problem, 16), features, 32 * warps, 8, 8)

    def estimate(
        self, problem: AttentionProblem, parameters: Parameters, context: Context
    ) -> float:
        """Fewer than four warps leave tensor cores idle, and more share the columns' fetching."""
        tile, warps = self.tile(problem, parameters, context), int(parameters["warps"])
        return self.work(problem, tile, context) * (2.1 if warps < 4 else 0.9 + 0.4 / warps) / 512

    def define_operand(
        self,
        builder: KernelBuilder,
        name: str,
        walks: list[Walk],
        value: Scalar,
        problem: AttentionProblem,
    ) -> None:
        define_fetch(builder, name, walks, value, problem.dtype)

    def define_own(self, builder: KernelBuilder, problem: AttentionProblem, tile: _Tile) -> None:
        define_types(builder, problem.dtype, problem.dtype)
        columns = problem.column.extent
        whole, rest = divmod(columns, tile.step) if isinstance(columns, int) else (0, tile.step)
        builder.define(WHOLE_COLUMNS=whole * tile.step, LAST_RUNS=math.ceil(rest / 32))
        inside = Variable("inside", whole * tile.step) if whole else problem.column
        _define_score(builder, "score_inside", problem, tile, inside)
        builder.macro("NARROW(x)", encode("x", problem.dtype, 8))
        _by_product(builder, "fetch", "to, batch, line, depth", len(problem.products))

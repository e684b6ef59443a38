"""The members that multiply float32 on tensor cores: rounded to TF32, or split in two of those."""

from __future__ import annotations

from typing import ClassVar

from anydnn.expr import scalar
from anydnn.expr.index import ceil_divide
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.gemm import Needs, Side
from anydnn.kernels.nvidia.copy_engine import (
    FORM,
    GATHERING,
    THREADS,
    Feeding,
    PlainMatrix,
    WgmmaWithCopyEngine,
)
from anydnn.kernels.nvidia.instructions import (
    B_AND_WORDS_OF_A,
    refusal_without,
    register_list,
    wgmma,
)
from anydnn.kernels.nvidia.tensor_cores import MmaGemm, TensorCoreGemm, slice_depth
from anydnn.kernels.problems import GemmProblem, MapProblem, Store
from anydnn.kernels.template import Parameters, Site
from anydnn.target import Target
from anydnn.tensor.dtype import DType, float32

_SHORTEST_AXIS, _FEWEST_TERMS = 32, 2**26
_SCALE = 2.0**23
_MOST_SPLIT_BEFORE = 2**25
"""Elements of a matrix whose two parts are written to working memory."""


class _OfFloat32(TensorCoreGemm):
    def refusal(self, problem: GemmProblem, site: Site) -> str | None:
        if refusal := refusal_without(self.instruction, site.target):
            return refusal
        types = {problem.a.dtype, problem.b.dtype, problem.total.dtype}
        return None if types == {float32} else f"it multiplies float32, not {problem.a.dtype}"

    def needs(self, target: Target, dtype: DType) -> Needs | None:
        return None

    def reluctance(self, problem: GemmProblem, site: Site) -> str | None:
        return (
            None if problem.allows_tf32 else "it rounds to TF32, which `precision` does not allow"
        )

    def rounded_lines(self, problem: GemmProblem, p: Parameters) -> int:
        is_left_to_do = self.parts > 1 or not (problem.is_rounded or p.get("form") == FORM)
        return int(self.parts * (p["rows"] + p["columns"])) * is_left_to_do


class _WgmmaOfFloat32(_OfFloat32, WgmmaWithCopyEngine):
    def multiplying_files(self, problem: GemmProblem, parameters: Parameters) -> tuple[str, ...]:
        rounds = self.rounded_lines(problem, parameters)
        return ("wgmma_operands", "wgmma_float32") if rounds else self.multiplying

    def registers(self, p: Parameters) -> int:
        return super().registers(p) + int(32 * self.parts * p["rows"] - 16 * p["threads"])

    def define_instruction(
        self, builder: KernelBuilder, problem: GemmProblem, columns: int, a: Side, b: Side
    ) -> None:
        super().define_instruction(builder, problem, columns, a, b)
        count, kind = columns // 2, "k8.f32.tf32.tf32"
        for name, adds in (("SET_PRODUCTS", 0), ("ADD_PRODUCTS", 1)):
            operands = f"{register_list(count + 1, 4)}, %{count}, {adds}, 1, 1"
            text = wgmma(columns, kind, operands, "REGISTERS(totals)", B_AND_WORDS_OF_A)
            builder.macro(f"{name}(totals, a, b)", text)


class MmaTf32(_OfFloat32, MmaGemm):
    name = "gemm_mma_tf32"


class WgmmaTf32(_WgmmaOfFloat32):
    name = "gemm_wgmma_tf32"
    # The other example's factors are not rounded beforehand, so they would not be gathered.
    self_checks: ClassVar = {
        **_WgmmaOfFloat32.self_checks,
        GATHERING: _WgmmaOfFloat32.self_checks[FORM],
    }
    tiles = (
        (128, 256, 256, 4, 1),
        (256, 128, 256, 4, 1),
        (128, 192, 256, 5, 1),
        (128, 128, 256, 3, 0),
        (128, 128, 256, 6, 1),
        (256, 64, 256, 2, 0),
        (128, 64, 256, 3, 0),
        (128, 64, 128, 3, 0),
        (64, 128, 128, 3, 0),
        (64, 64, 128, 4, 0),
        (64, 32, 128, 8, 1),
    )

    def may_gather(self, problem: GemmProblem, a: Side, site: Site) -> bool:
        return problem.is_rounded and super().may_gather(problem, a, site)


class WgmmaSplit(_WgmmaOfFloat32):
    name, parts, rate = "gemm_wgmma_split", 2, 550.0
    tiles = (
        (128, 128, 256, 4, 1),
        (128, 96, 256, 5, 1),
        (128, 64, 256, 6, 1),
        (128, 64, 128, 3, 0),
        (64, 128, 128, 2, 0),
        (64, 64, 128, 3, 0),
        (64, 64, 128, 4, 1),
        (64, 32, 128, 6, 1),
    )
    engine_tiles = (
        (128, 128, THREADS, 4, 0),
        (128, 96, THREADS, 5, 0),
        (128, 64, THREADS, 6, 0),
    )
    large_tiles = ()

    def reluctance(self, problem: GemmProblem, site: Site) -> str | None:
        """Weights are judged by their own sizes, so that one layout serves every batch."""
        batch, m, n, k = self.sizes(problem, site)
        is_large = problem.b.weights is not None or batch * m * n * k >= _FEWEST_TERMS
        return None if is_large and min(n, k) >= _SHORTEST_AXIS else "it is for larger matrices"

    def right_feeding(self, problem: GemmProblem, b: Side, site: Site) -> Feeding | None:
        """A map splits it once, where the other form's groups would for each tile of rows."""
        lines, length, depth = b.outer.extent, b.k.extent, slice_depth(problem)
        pitch = ceil_divide(length, depth) * depth
        count = lines * pitch
        if problem.seam or not isinstance(count, int) or count > _MOST_SPLIT_BEFORE:
            return None
        (value,) = scalar.substitute([b.value], {b.batch: 0})
        # Rounding leaves alone what it would overflow, so the last doubling comes after it.
        half = scalar.call("multiply", value, scalar.literal(_SCALE / 2, float32))
        rounded = scalar.call("round_to_tf32", half)
        halves = {"B": rounded, "RESTS": scalar.call("subtract", half, rounded)}
        parts = {name: scalar.call("add", x, x) for name, x in halves.items()}
        matrices = {
            name: PlainMatrix(site.scratch(float32, count), 0, length, lines, pitch)
            for name in parts
        }
        offset = b.outer.index * pitch + b.k.index
        stores = tuple(Store(matrices[name].buffer, offset, x) for name, x in parts.items())
        return Feeding(matrices, (MapProblem(stores, (b.outer, b.k)),))

    def define_multiplication(
        self, builder: KernelBuilder, problem: GemmProblem, p: Parameters, a: Side, b: Side
    ) -> None:
        super().define_multiplication(builder, problem, p, a, b)
        builder.define(SCALE=f"{_SCALE}f")
        for side, tile in ((a, p["rows"]), (b, p["columns"])):
            walks = side.walks(4, tile, slice_depth(problem))
            builder.read(f"terms_of_{side.which}", walks, side.value)

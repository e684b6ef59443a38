"""The members that multiply float32 on tensor cores: rounded to TF32, or split in two of those."""

from __future__ import annotations

from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.gemm import Needs, Side
from anydnn.kernels.nvidia import HOPPER_MARK
from anydnn.kernels.nvidia.copy_engine import FORM, WgmmaWithCopyEngine
from anydnn.kernels.nvidia.tensor_cores import MmaGemm, TensorCoreGemm, WgmmaGemm
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.template import Parameters, Site
from anydnn.target import Target
from anydnn.target.instructions import TF32
from anydnn.tensor.dtype import DType, float32


class _OfFloat32(TensorCoreGemm):
    def refusal(self, problem: GemmProblem, site: Site) -> str | None:
        if not site.target.matrix_instruction(self.instruction, TF32):
            return f"it needs an NVIDIA GPU {self.cards}, and `portable` off"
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


class _WgmmaOfFloat32(_OfFloat32, WgmmaGemm):
    def multiplying_files(self, problem: GemmProblem, parameters: Parameters) -> tuple[str, ...]:
        rounds = self.rounded_lines(problem, parameters)
        return ("wgmma_operands", "wgmma_float32") if rounds else self.multiplying

    def registers(self, p: Parameters) -> int:
        return super().registers(p) + int(32 * self.parts * p["rows"] - 16 * p["threads"])

    def define_instruction(
        self, builder: KernelBuilder, problem: GemmProblem, columns: int, a: Side, b: Side
    ) -> None:
        super().define_instruction(builder, problem, columns, a, b)
        count = columns // 2
        totals = ", ".join(f"%{n}" for n in range(count))
        words = ", ".join(f"%{count + 1 + n}" for n in range(4))
        given = ", ".join(['"l"(b)', *(f'"r"((a).s{n})' for n in range(4))])
        for name, adds in (("SET_PRODUCTS", 0), ("ADD_PRODUCTS", 1)):
            instruction = (
                f"{HOPPER_MARK}wgmma.mma_async.sync.aligned.m64n{columns}k8.f32.tf32.tf32 "
                f"{{{totals}}}, {{{words}}}, %{count}, {adds}, 1, 1;"
            )
            text = f'asm volatile("{instruction}" : REGISTERS(totals) : {given})'
            builder.macro(f"{name}(totals, a, b)", text)


class MmaTf32(_OfFloat32, MmaGemm):
    name = "gemm_mma_tf32"


class WgmmaTf32(_WgmmaOfFloat32, WgmmaWithCopyEngine):
    name = "gemm_wgmma_tf32"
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

    def reluctance(self, problem: GemmProblem, site: Site) -> str | None:
        return "factors below 1e-33 would lose bits, since their second parts underflow"

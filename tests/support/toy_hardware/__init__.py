"""A kind of hardware that the package has never heard of: its instructions and a GEMM template."""

from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from anydnn.kernels.examples import SelfCheck, product
from anydnn.kernels.gemm import OPERANDS, GemmMember, Needs, Tile, computed_side, packed_side

HEADER, TEMPLATE = (str(Path(__file__).with_name(x)) for x in ("instructions.cl", "gemm.cl"))


def as_toy(target):
    return replace(target.portable(), header=HEADER, groups_see_writes=True, compute_units=64)


class ToyGemm(GemmMember):
    name = "gemm_toy"
    self_checks = MappingProxyType({"": SelfCheck(product, {})})
    error = 0

    def refusal(self, problem, site):
        return super().refusal(problem, site) if site.target.header == HEADER else "it is a toy"

    def needs(self, target, dtype):
        return Needs(stored_operands=True) if target.header == HEADER else None

    def kernels(self, problem, parameters, site):
        builder, tile = site.builder(), Tile(16, 8, 8, splits=1, threads=128, store_width=1)
        builder.define(ERROR=self.error)
        for which, extent in zip(OPERANDS, (tile.rows, tile.columns), strict=True):
            side = computed_side(problem, which, 1, site) or packed_side(problem, which, site)
            builder.read(f"load_{which}", side.walks(1, extent, tile.depth), side.value)
        return self.finish(builder, [TEMPLATE], problem, tile, site)

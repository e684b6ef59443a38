"""Descriptor of attention.cl."""

from __future__ import annotations

from collections.abc import Iterator

from anydnn.expr.signature import c_type
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.attention import AttentionForm, Tile, padded, padded_depth
from anydnn.kernels.problems import AttentionProblem
from anydnn.kernels.template import Parameters, Site
from anydnn.tensor.dtype import float32


class CpuAttention(AttentionForm):
    name, files = "attention_cpu", ("cpu/attention.cl",)

    def refusal(self, problem: AttentionProblem, site: Site) -> str | None:
        return None if site.on_cpu else "it is written for a CPU"

    def candidates(self, problem: AttentionProblem, site: Site) -> Iterator[Parameters]:
        """As many as leave room in 32 registers, or in 16, for four times as many sums."""
        most = 5 if site.target.vector_width >= 16 else 2
        return ({"vectors": vectors} for vectors in range(1, most + 1))

    def tile(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> Tile:
        width = max(site.vector_width(4), 4)
        rows, features = parameters["vectors"] * width, padded([problem.feature], width)
        return Tile(rows, 64, padded_depth(problem, width), features, 1, width, width, True)

    def estimate(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> float:
        tile = self.tile(problem, parameters, site)
        loads = tile.load_width / tile.rows
        return self.work(problem, tile, site) * (1 + loads) / tile.load_width / 2

    def define_own(self, builder: KernelBuilder, problem: AttentionProblem, tile: Tile) -> None:
        width = tile.load_width
        builder.define(vector_t=c_type(float32, width), WIDTH=width, VECTORS=tile.rows // width)
        super().define_own(builder, problem, tile)

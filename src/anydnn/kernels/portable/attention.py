"""Descriptor of attention.cl."""

from __future__ import annotations

from collections.abc import Iterator

from anydnn.kernels.attention import AttentionForm, Tile, padded, padded_depth
from anydnn.kernels.problems import AttentionProblem
from anydnn.kernels.template import Parameters, Site


class PortableAttention(AttentionForm):
    name, files = "attention_portable", ("portable/attention.cl",)
    joins_chains = False

    def candidates(self, problem: AttentionProblem, site: Site) -> Iterator[Parameters]:
        target = site.target
        is_roomy = target.max_group_size >= 256 and target.local_bytes >= 32 * 1024
        sides = (16, 8) if is_roomy else (8,) if target.max_group_size >= 64 else (4,)
        return ({"side": side} for side in sides)

    def tile(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> Tile:
        side = parameters["side"]
        features = padded([problem.feature], 4 * side)
        return Tile(4 * side, 4 * side, padded_depth(problem, side), features, side * side, 4, 4)

    def estimate(self, problem: AttentionProblem, parameters: Parameters, site: Site) -> float:
        tile = self.tile(problem, parameters, site)
        return self.work(problem, tile, site) * (1 + 32 / tile.rows) / (1e-3 if site.on_cpu else 64)

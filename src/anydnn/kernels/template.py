"""What a template's descriptor declares, and what it may ask of the compiler."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from anydnn.expr.index import Index
from anydnn.expr.scalar import Buffer
from anydnn.expr.signature import Signature
from anydnn.expr.size import Scope
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.examples import SelfCheck
from anydnn.kernels.problems import Problem
from anydnn.program import COUNTERS, Kernel
from anydnn.target import Target
from anydnn.tensor.dtype import DType, int32
from anydnn.tensor.layout import Layout

P = TypeVar("P", bound=Problem)
Parameters = Mapping[str, Any]


class Workspace:
    """What a template may ask for. This one grants all and keeps nothing, to look at a problem."""

    def scratch(self, dtype: DType, count: Index) -> Buffer:
        """Space that lives for this problem's kernels alone."""
        return Buffer(-1, dtype)

    def counters(self) -> Buffer:
        """`COUNTERS` int32 zeros, which a kernel must leave as it found them."""
        return self.scratch(int32, COUNTERS)

    def pack(self, weights: Buffer, layout: Layout) -> None:
        """Asks for the weights in this layout."""


@dataclass(frozen=True)
class Site:
    """Where one problem's kernels will run."""

    target: Target
    scope: Scope
    workspace: Workspace
    wide: bool = False
    """Whether indices need 64 bits."""
    aliases: Mapping[Buffer, Buffer] = field(default_factory=dict)
    """Buffers that are written in place of another."""
    in_use: Index = 1
    """1 at the sizes for which these kernels run, and 0 at others."""

    def scratch(self, dtype: DType, count: Index) -> Buffer:
        return self.workspace.scratch(dtype, count * self.in_use)

    @property
    def on_cpu(self) -> bool:
        return self.target.kind == "cpu"

    def present(self, size: Index) -> int:
        return self.scope.present(size)

    def builder(self) -> KernelBuilder:
        return KernelBuilder(Signature(self.wide, self.aliases), self.target)

    def vector_width(self, itemsize: int) -> int:
        """A register on a CPU; on a GPU, the 16 bytes that a thread loads at once."""
        if self.on_cpu:
            return max(self.target.vector_width * 4 // max(itemsize, 4), 1)
        return min(16 // itemsize, 8)


class Template(Generic[P]):
    name: ClassVar[str]
    family: ClassVar[str]
    joins_chains: ClassVar[bool] = True
    has_barriers: ClassVar[bool] = True
    """Without any, its groups can run inside the larger ones of a chain."""
    self_checks: ClassVar[Mapping[str, SelfCheck]] = {}
    """By form. A template that rests on more than OpenCL C 1.2 must pass one before it is used."""
    needs_a_trial: ClassVar[bool] = False
    """Whether it is for hardware on which it has never run. Its `trial` then names the proof."""

    def refusal(self, problem: P, site: Site) -> str | None:
        """Why it cannot serve the problem, if it cannot."""
        return None

    def reluctance(self, problem: P, site: Site) -> str | None:
        """Why it serves the problem only if it is asked for."""
        return None

    def candidates(self, problem: P, site: Site) -> Iterable[Parameters]:
        """The values of its tunable parameters that are worth considering."""
        return [{}]

    def estimate(self, problem: P, parameters: Parameters, site: Site) -> float:
        """A positive cost that ranks candidates within the family."""
        return 1

    def tile_name(self, parameters: Parameters) -> str:
        """What a trial's measurement holds for, whatever the problem."""
        return " ".join([self.name, *(str(x) for key, x in parameters.items() if key != "splits")])

    def trial(self, kernel: Kernel, target: Target) -> str | None:
        """The one that must be held before this kernel of its is used, if the target lists it."""
        return None

    def kernels(self, problem: P, parameters: Parameters, site: Site) -> list[Kernel]:
        raise NotImplementedError


def power_of_two_below(limit: float) -> int:
    """The greatest power of two that is at most `limit`, and at least 1."""
    return 1 << max(int(limit).bit_length() - 1, 0)

"""What steers one compilation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Protocol

from anydnn.graph.node import Label
from anydnn.kernels.gemm import Needs
from anydnn.kernels.selector import Choice, Override, family_of, product_needs
from anydnn.target import Target
from anydnn.tensor.dtype import HALVES, DType, float32


class SourceCache(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None: ...


@dataclass(frozen=True)
class Settings:
    target: Target
    precision: DType | None = None
    """The 16-bit type in which float32 activations and weights are stored, if any."""
    optimize: bool = True
    kernels: Mapping[str, Override] = field(default_factory=dict)
    """Templates to force, by a node's id or by family."""
    keep_float32: Sequence[str] = ()
    """Patterns for the ids of nodes that `precision` leaves alone."""
    tuned: Callable[[str], Choice | None] = field(default=lambda key: None)
    """From a problem's tuning key to the choice that was measured to be fastest."""
    cache: SourceCache | None = None
    """Keeps written kernels from one process to the next, for this target and these sources."""
    chains: bool = True
    """Whether small kernels may share a launch, in which they cannot be timed apart."""
    memory_limits: Sequence[tuple[int, float]] = ()
    """Bytes to keep within, each with the share of the work that may be repeated to that end."""
    wide_products: frozenset[str] = frozenset()
    """The ids of the products that the compiler has found to need float32."""
    tf32: bool = False
    """Whether float32 products may round their factors to TF32."""
    has_outsized_factor: bool = False
    """Whether a factor that is not known while planning has ever been too large to fold."""

    @property
    def forced_templates(self) -> set[str]:
        return {x if isinstance(x, str) else x[0] for x in self.kernels.values()}

    def _may_narrow(self, label: Label | None) -> bool:
        name = label.id.removesuffix(":grad") if label else ""
        is_kept = any(name == p or fnmatchcase(name, p) for p in self.keep_float32)
        return not (is_kept or (label is not None and label.id in self.wide_products))

    def precision_of(self, label: Label | None) -> DType | None:
        return self.precision if self._may_narrow(label) else None

    def allows_tf32(self, label: Label | None) -> bool:
        return self.tf32 and self._may_narrow(label)

    def forces_product(self, label: Label | None) -> bool:
        return "gemm" in self.kernels or (label is not None and label.id in self.kernels)

    def product_needs(self, dtype: DType) -> Needs:
        return product_needs(self.target, dtype, self.kernels.get("gemm"))

    def wants_stored_factors(self, label: Label | None, declared: DType) -> bool:
        """Whether such a product goes to matrix units that want plain 16-bit numbers."""
        dtype = (self.precision_of(label) if declared == float32 else None) or declared
        return dtype in HALVES and self.product_needs(dtype).stored_operands

    def sums_in_epilogues(self, label: Label | None) -> bool:
        """Whether any member that a product may get can."""
        dtype, forced = self.precision_of(label), self.kernels.values()
        members = [None, *(override for override in forced if family_of(override) == "gemm")]
        return dtype is not None and all(
            product_needs(self.target, dtype, x).sums_rows for x in members
        )

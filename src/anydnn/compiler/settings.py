"""What steers one compilation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from anydnn.kernels.selector import Override, Tuned
from anydnn.target import Target
from anydnn.tensor.dtype import DType


@dataclass(frozen=True)
class Settings:
    target: Target
    precision: DType | None = None
    """The 16-bit type in which float32 activations and weights are stored, if any."""
    optimize: bool = True
    kernels: Mapping[str, Override] = field(default_factory=dict)
    """Templates to force, by a node's id or by family."""
    tuned: Tuned = field(default=lambda key: None)

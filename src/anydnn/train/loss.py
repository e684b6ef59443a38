"""A step's loss, which the device may still be computing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from anydnn.tensor.dtype import Array


class Loss:
    """`float(loss)` waits, and raises the step's fault if it had one."""

    def __init__(self, parts: Sequence[Mapping[str, Any]]) -> None:
        self._parts = parts
        """The mean `loss` of each part of the batch, and the `terms` in that mean."""

    def totals(self) -> tuple[float, float]:
        """The sum that the loss is the mean of, and the number of its terms."""
        self._parts = [{k: float(np.asarray(x)) for k, x in part.items()} for part in self._parts]
        total = sum(part["loss"] * part["terms"] for part in self._parts)
        return float(total), float(sum(part["terms"] for part in self._parts))

    def __float__(self) -> float:
        total, terms = self.totals()
        return total / max(terms, 1)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(float(self), dtype)

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __repr__(self) -> str:
        return f"Loss({self:.6g})"

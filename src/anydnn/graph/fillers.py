"""What a variable holds before it is trained."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from anydnn.errors import ShapeError
from anydnn.tensor.dtype import Array, DType, is_float

Filler = Literal["zero", "one", "xavier"]


def filled(filler: Filler, shape: Sequence[int], dtype: DType, seed: int, name: str) -> Array:
    """Xavier's filler is uniform within ±sqrt(3 / n), n being the size of one output's weights."""
    for what, numbers in (("shape", shape), ("seed", [seed])):
        if np.ndim(numbers) != 1 or not all(
            isinstance(n, int | np.integer) and n >= 0 for n in numbers
        ):
            raise ShapeError(f"the {what} must be made of whole numbers from 0, got {numbers}")
    if filler in ("zero", "one"):
        return np.full(shape, filler == "one", dtype)
    if filler != "xavier":
        raise ShapeError(f"filler must be 'zero', 'one' or 'xavier', got {filler!r}")
    if not is_float(dtype):
        raise ShapeError(f"the xavier filler makes floats, not {dtype}")
    bound = math.sqrt(3 / max(math.prod(shape[1:]), 1))
    random = np.random.default_rng([seed, *name.encode()])
    return random.uniform(-bound, bound, shape).astype(dtype)

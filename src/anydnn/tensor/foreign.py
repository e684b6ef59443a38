"""Other libraries' arrays as NumPy's."""

from __future__ import annotations

from typing import Any

import numpy as np

from anydnn.errors import InputError
from anydnn.tensor.dtype import Array, bfloat16


def host_array(data: Any, what: str = "the array") -> Array:
    """Takes lists, buffers, NumPy's array protocols and DLPack, and copies only if it must."""
    try:
        if hasattr(data, "detach"):  # PyTorch hands over no tensor that records gradients.
            data = data.detach()
            if str(data.dtype) == "torch.bfloat16":
                return np.asarray(data.float()).astype(bfloat16)
        if hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
            return np.from_dlpack(data)
        return np.asarray(data)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{what} cannot be made from this {type(data).__name__}: {error}"
        ) from None

"""ATen's operators, written with `ops`."""

from anydnn.torch.converters import indexing, layers, pointwise, reductions, shapes  # noqa: F401
from anydnn.torch.converters.registry import CONVERTERS, convert, is_random

__all__ = ["CONVERTERS", "convert", "is_random"]

"""How a tensor that is too large for one buffer is divided."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from anydnn.tensor.dtype import DType, is_float

_MARK = "\0part "
# A whole number of any template's tiles, and of any quantiser's blocks.
_MULTIPLE = 256


class Span(NamedTuple):
    axis: int
    start: int
    size: int


def _nbytes(shape: Sequence[int], dtype: DType) -> int:
    """16-bit weights count as their gradients and moments do, so that all are divided alike."""
    return math.prod(shape) * max(dtype.itemsize, 4 * is_float(dtype))


def is_too_large(shape: Sequence[int], dtype: DType, limit: int) -> bool:
    """A little room is left for padding."""
    return _nbytes(shape, dtype) > limit - limit // 16


def spans_of(shape: Sequence[int], limit: int) -> list[Span]:
    """Along its longest axis, each about half the limit in float32."""
    length = max(shape)
    size = math.ceil(length / math.ceil(8 * math.prod(shape) / limit))
    size += -size % _MULTIPLE if size > 2 * _MULTIPLE else 0
    axis = list(shape).index(length)
    return [Span(axis, start, min(size, length - start)) for start in range(0, length, size)]


def parts_of(name: str, shape: Sequence[int], limit: int) -> dict[str, Span]:
    """Of a variable, by the names under which programs know them."""
    return {f"{name}{_MARK}{n}": span for n, span in enumerate(spans_of(shape, limit))}


def whole_of(name: str) -> str:
    return name.partition(_MARK)[0]

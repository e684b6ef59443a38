"""Changing how a tensor is stored."""

from __future__ import annotations

from typing import Literal

from numpy.typing import DTypeLike

from anydnn.errors import ShapeError
from anydnn.expr.size import same
from anydnn.graph import compute, operators
from anydnn.graph.compute import typed_like, widen
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops.channels import one_or_per_channel
from anydnn.ops.choices import check_choice
from anydnn.tensor.layout import Format, PaddingLike

_MEAN_MODES = {"none": "", "subtract": "subtract", "mul": "multiply", "div": "divide"}


def _fitted_mean(mean: Value, x: Value) -> Value:
    if mean.ndim <= 1:
        return one_or_per_channel("the mean", mean, x)
    sizes = zip(mean.shape[::-1], x.shape[::-1], strict=False)
    if mean.ndim not in (x.ndim - 1, x.ndim) or not all(same(n, 1) or n == m for n, m in sizes):
        raise ShapeError(f"the mean {mean.shape} must broadcast to {x.shape}, or to a sample of it")
    return mean


@primitive
def reorder(
    x: Value,
    format: str | Format | None = None,
    padding: PaddingLike = None,
    dtype: DTypeLike | None = None,
    mean: Value | None = None,
    mean_mode: Literal["subtract", "mul", "div", "none"] = "subtract",
) -> Value:
    """x stored in the given format, padding and type, with a mean taken off on the way.

    `mean` is a number, a vector with one for each feature, or an image. The arithmetic is at least
    float32, and integers then give float32 unless `dtype` says otherwise.
    """
    check_choice("mean_mode", mean_mode, _MEAN_MODES)
    y = x
    if mean is not None and mean_mode != "none":
        y = compute.elementwise(_MEAN_MODES[mean_mode], widen(x), _fitted_mean(mean, x))
    y = typed_like(y, x) if dtype is None else y.astype(dtype)
    return operators.reorder(y, format, padding)

"""What the predictors share: rows of features in, and transformed scores and labels out."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anydnn import ops
from anydnn.errors import ModelError, ShapeError
from anydnn.graph.compute import Gather
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.onnx.importing.items import STRING, Narrow, Tensor, carried
from anydnn.onnx.registry import choose
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array

LARGEST_TABLE = 1 << 28
"""The most elements that an operator's attributes may unfold into."""
_NEGLIGIBLE = 1e-7
_WINITZKI = 0.147


def as_rows(x: Value) -> Value:
    """A vector is one row."""
    if x.ndim not in (1, 2):
        raise ShapeError(f"the input must be a vector or a matrix, got {x.shape}")
    return x[None] if x.ndim == 1 else x


def floats(name: str, given: Any, *shape: int) -> Array:
    """A list attribute as an array of this shape."""
    array = np.asarray(() if given is None else given, np.float32)
    if array.size != math.prod(shape):
        raise ShapeError(
            f"{name} must have {' x '.join(map(str, shape))} numbers, not {array.size}"
        )
    return array.reshape(shape)


def listed(what: str, *alternatives: Any) -> Array:
    """The one attribute that is given, of several that differ in type. Strings are objects."""
    given = [x for x in alternatives if x is not None and len(x)]
    if len(given) != 1:
        raise ModelError(f"it needs one list of {what}, but has {len(given)}")
    return np.asarray(given[0], object if isinstance(given[0][0], str) else None)


def picked(items: Array, positions: Value) -> Tensor:
    chosen = Gather(0)(constant(carried(items)), positions.astype(dtypes.int32))
    return Narrow(chosen, STRING) if items.dtype == object else chosen


def _softmax_zero(x: Value) -> Value:
    """Scores of about zero give zero."""
    greatest = ops.max(x, 1, keepdims=True)
    powers = ops.where(abs(x) <= _NEGLIGIBLE, 0, ops.exp(x - greatest))
    return powers / ops.sum(powers, 1, keepdims=True)


def _probit(p: Value) -> Value:
    """By Winitzki's approximation of the inverse error function, as in onnxruntime."""
    x = 2 * p - 1
    log = ops.where(abs(x) < 0.5, ops.log1p(-x * x), ops.log((1 - x) * (1 + x)))
    half, term = 2 / (math.pi * _WINITZKI) + log / 2, -log / _WINITZKI
    root = ops.sqrt(half * half + term)
    return ops.sign(x) * ops.sqrt(2 * ops.where(half > 0, term / (root + half), root - half))


TRANSFORMS: dict[str, Callable[[Value], Value]] = {
    "NONE": lambda x: x,
    "SOFTMAX": ops.softmax,
    "LOGISTIC": ops.sigmoid,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}
"""In the order of TreeEnsemble's codes."""


def transformed(scores: Value, post_transform: str) -> Value:
    """onnxruntime applies none but PROBIT to a single column."""
    transform = choose("post_transform", post_transform, TRANSFORMS)
    return transform(scores) if scores.shape[1] != 1 or post_transform == "PROBIT" else scores


def for_both_classes(score: Value, post_transform: str, is_probability: bool) -> Value:
    """Two columns from the second class's, which is a probability or a margin."""
    transform = choose("post_transform", post_transform, TRANSFORMS)
    is_probability = post_transform != "LOGISTIC" and (is_probability or post_transform == "PROBIT")
    both = ops.concatenate([1 - score if is_probability else -score, score], 1)
    return transform(both) if post_transform in ("LOGISTIC", "PROBIT") else both

"""Random operators. A seed makes a series of runs repeatable, not equal to another runtime's."""

from __future__ import annotations

import math
from typing import Any

from anydnn import ops
from anydnn.errors import ShapeError
from anydnn.graph.node import Value
from anydnn.onnx.importing.parameters import Sizes
from anydnn.onnx.importing.randomness import RandomStream
from anydnn.onnx.reading.tensors import code_of, dtype_of
from anydnn.onnx.registry import converts


@converts("RandomUniform")
def random_uniform(
    *,
    shape: Sizes,
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    stream: RandomStream,
) -> Value:
    return (stream.uniform(shape, seed) * (high - low) + low).astype(dtype_of(dtype))


# The two that are like x name `shape` only so that it is not required of them.
@converts("RandomUniformLike", forwards_to=random_uniform)
def random_uniform_like(
    x: Value, *, dtype: int = 0, shape: None = None, **attributes: Any
) -> Value:
    return random_uniform(shape=[*x.shape], dtype=dtype or code_of(x.dtype), **attributes)


@converts("RandomNormal")
def random_normal(
    *,
    shape: Sizes,
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    stream: RandomStream,
) -> Value:
    radius = ops.sqrt(-2 * ops.log(stream.uniform(shape, seed)))  # Box and Muller's transform
    angle = 2 * math.pi * stream.uniform(shape, seed)
    return (radius * ops.cos(angle) * scale + mean).astype(dtype_of(dtype))


@converts("RandomNormalLike", forwards_to=random_normal)
def random_normal_like(x: Value, *, dtype: int = 0, shape: None = None, **attributes: Any) -> Value:
    return random_normal(shape=[*x.shape], dtype=dtype or code_of(x.dtype), **attributes)


@converts("Bernoulli")
def bernoulli(
    x: Value, *, dtype: int = 0, seed: float | None = None, stream: RandomStream
) -> Value:
    return (stream.uniform(x.shape, seed) < x).astype(dtype_of(dtype) if dtype else x.dtype)


@converts("Multinomial")
def multinomial(
    logits: Value,
    *,
    dtype: int = 6,
    sample_size: int = 1,
    seed: float | None = None,
    stream: RandomStream,
) -> Value:
    batch, classes = logits.shape
    gumbel = -ops.log(-ops.log(stream.uniform((batch, sample_size, classes), seed)))
    return ops.argmax(logits[:, None] + gumbel, 2).astype(dtype_of(dtype))


@converts("Dropout")
def dropout(
    x: Value,
    ratio: float = 0.5,
    training_mode: bool = False,
    *,
    seed: int | None = None,
    stream: RandomStream,
    opset: int,
) -> tuple[Value, Value]:
    if not training_mode or ratio == 0:
        return x, ops.ones(x.shape, "bool" if opset >= 10 else x.dtype)
    if not 0 < ratio < 1:
        raise ShapeError(f"the ratio must be at least 0 and below 1, got {ratio}")
    is_kept = stream.uniform(x.shape, seed) >= ratio
    return x * is_kept / (1 - ratio), is_kept

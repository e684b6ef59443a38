"""Activations, with PyTorch's meanings. None overflows on the way to a finite result."""

from __future__ import annotations

import math
from typing import Literal

from anydnn.graph.compute import typed_like, widen
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops.choices import check_choice
from anydnn.ops.elementwise import clip, erf, exp, expm1, log1p, maximum, tanh, where


@primitive
def relu(x: Value) -> Value:
    """max(x, 0)."""
    return maximum(x, 0)


@relu.define_gradient
def _(grad: Value, result: Value, x: Value) -> dict[str, Value]:
    return {"x": where(result > 0, grad, 0)}


@primitive
def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    """x, times `negative_slope` where it is negative."""
    return where(x > 0, x, x * negative_slope)


@primitive
def prelu(x: Value, slope: Value) -> Value:
    """x, times `slope` where it is negative. A vector holds one slope for each feature (axis 1)."""
    if slope.ndim == 1 and x.ndim > 2:
        slope = slope.reshape(slope.shape[0], *[1] * (x.ndim - 2))
    return where(x > 0, x, x * slope)


@primitive
def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x))."""
    return typed_like(1 / (1 + exp(-widen(x))), x)


@sigmoid.define_gradient
def _(grad: Value, result: Value, x: Value) -> dict[str, Value]:
    return {"x": grad * result * (1 - result)}


@primitive
def log_sigmoid(x: Value) -> Value:
    """log(sigmoid(x)), without its underflow."""
    return typed_like(-softplus(-widen(x)), x)


@primitive
def silu(x: Value) -> Value:
    """x * sigmoid(x)."""
    return typed_like(widen(x) * sigmoid(widen(x)), x)


@primitive
def gelu(x: Value, approximate: Literal["none", "tanh"] = "none") -> Value:
    """x times the normal distribution function of x, or the tanh approximation of that."""
    check_choice("approximate", approximate, ("none", "tanh"))
    wide = widen(x)
    if approximate == "none":
        return typed_like(0.5 * wide * (1 + erf(wide * math.sqrt(0.5))), x)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the lower tail.
    doubled = math.sqrt(8 / math.pi) * wide * (1 + 0.044715 * wide * wide)
    return typed_like(wide * sigmoid(doubled), x)


def _up_to_zero(x: Value) -> Value:
    """At 0 `minimum` would pass on half of the gradient."""
    return where(x > 0, 0, x)


@primitive
def elu(x: Value, alpha: float = 1.0) -> Value:
    """x, or alpha * (exp(x) - 1) where it is negative."""
    return where(x > 0, x, alpha * expm1(_up_to_zero(x)))


@primitive
def celu(x: Value, alpha: float = 1.0) -> Value:
    """x, or alpha * (exp(x / alpha) - 1) where it is negative."""
    return where(x > 0, x, alpha * expm1(_up_to_zero(x) / alpha))


@primitive
def selu(x: Value, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805) -> Value:
    """scale * elu(x, alpha)."""
    return scale * elu(x, alpha)


@primitive
def softplus(x: Value) -> Value:
    """log(1 + exp(x))."""
    wide = widen(x)
    return typed_like(maximum(wide, 0) + log1p(exp(-abs(wide))), x)


@primitive
def softsign(x: Value) -> Value:
    """x / (1 + |x|)."""
    return x / (1 + abs(x))


@primitive
def mish(x: Value) -> Value:
    """x * tanh(softplus(x))."""
    return typed_like(widen(x) * tanh(softplus(widen(x))), x)


@primitive
def hard_sigmoid(x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    """alpha * x + beta, kept between 0 and 1."""
    return clip(x * alpha + beta, 0, 1)


@primitive
def hard_swish(x: Value) -> Value:
    """x * hard_sigmoid(x)."""
    return x * hard_sigmoid(x)

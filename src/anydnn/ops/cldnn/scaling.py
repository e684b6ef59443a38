"""Scaling by a broadcast tensor, and its two gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

from anydnn.errors import ShapeError
from anydnn.expr.size import same
from anydnn.graph import compute
from anydnn.graph.compute import typed_like, widen
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops.channels import other_axes, per_channel, require_same_shape

_AXIS_NAMES = {2: "bf", 3: "bfx", 4: "bfyx", 5: "bfzyx"}
_WORDS = {"b": "batch", "f": "feature", "z": "z", "y": "y", "x": "x"}


def _fitted(name: str, operand: Value, x: Value) -> Value:
    """Checks that each axis has size 1 or the input's. A vector counts features."""
    if operand.ndim <= 1 and operand.size == 1:
        return operand.reshape([1] * x.ndim)
    if operand.ndim == 1 and x.ndim > 1:
        return per_channel(name, operand, x)
    if operand.ndim != x.ndim:
        raise ShapeError(f"{name} {operand.shape} must have the rank of the input {x.shape}")
    letters = _AXIS_NAMES.get(x.ndim)
    misfits = [
        f"its {_WORDS[letters[axis]] if letters else axis} size (axis {axis}) "
        f"is {size}, not 1 or {full}"
        for axis, (size, full) in enumerate(zip(operand.shape, x.shape, strict=True))
        if not same(size, 1) and size != full and size != 1
    ]
    if misfits:
        raise ShapeError(
            f"{name} {operand.shape} does not fit the input {x.shape}: {'; '.join(misfits)}"
        )
    return operand


@primitive
def scale(x: Value, scale: Value, bias: Value | None = None) -> Value:
    """x * scale + bias. Each axis of `scale` is 1 or x's size, and `bias` has its shape."""
    factor = _fitted("scale", scale, x)
    if bias is None:
        return typed_like(x * factor, x)
    offset = _fitted("bias", bias, x)
    require_same_shape("bias", offset, "scale", factor)
    return typed_like(x * factor + offset, x)


@scale.define_info
def _(x: str, scale: str, bias: str | None) -> dict[str, Any]:
    return {"scale info": {"input": x, "scale input": scale} | ({"bias": bias} if bias else {})}


@primitive
def scale_grad_input(grad: Value, scale: Value) -> Value:
    """The gradient of `scale`'s input: grad * scale."""
    return typed_like(grad * _fitted("scale", scale, grad), grad)


@scale_grad_input.define_info
def _(grad: str, scale: str) -> dict[str, Any]:
    return {"scale_grad_input info": {"input": grad, "scale input": scale}}


class ScaleGradients(NamedTuple):
    dscale: Value
    dbias: Value


@primitive
def scale_grad_weights(grad: Value, x: Value) -> ScaleGradients:
    """The gradients of a per-feature scale and bias, each (F,) and at least float32."""
    require_same_shape("x", x, "grad", grad)
    axes, wide = other_axes(grad), widen(grad)
    sums = (compute.reduce("add", term, axes) for term in (wide * widen(x), wide))
    return ScaleGradients(*(total.reshape(grad.shape[1]) for total in sums))


@scale_grad_weights.define_info
def _(grad: str, x: str) -> dict[str, Any]:
    return {"scale_grad_weights info": {"input": x, "input gradient": grad}}

"""Operands and statistics that have one number for each feature."""

from __future__ import annotations

from anydnn.errors import ShapeError
from anydnn.expr.size import Shape, same
from anydnn.graph import movement
from anydnn.graph.node import Value


def _channel_shape(x: Value) -> Shape:
    return (1, x.shape[1], *[1] * (x.ndim - 2))


def other_axes(x: Value) -> list[int]:
    """Every axis but the features."""
    if x.ndim < 2:
        raise ShapeError(f"the input must be (batch, features, ...), got {x.shape}")
    return [0, *range(2, x.ndim)]


def per_channel(name: str, operand: Value, x: Value) -> Value:
    """An operand of shape (F,) or (1, F, 1...), ready to broadcast against `x`."""
    other_axes(x)
    if operand.shape not in ((x.shape[1],), _channel_shape(x)):
        raise ShapeError(
            f"{name} must have one element for each feature of {x.shape}, as ({x.shape[1]},) or "
            f"{_channel_shape(x)}; got {operand.shape}"
        )
    return operand.reshape(_channel_shape(x))


def require_same_shape(name: str, operand: Value, other_name: str, other: Value) -> None:
    if operand.shape != other.shape:
        raise ShapeError(
            f"{name} {operand.shape} must have the shape of {other_name} {other.shape}"
        )


def one_or_per_channel(name: str, operand: Value, x: Value) -> Value:
    """As `per_channel`, or one number for all features."""
    if same(operand.size, 1):
        return movement.reshape(operand, ())
    return per_channel(name, operand, x)

"""Layers and formulas that come down to a matrix product."""

from __future__ import annotations

from anydnn.errors import ShapeError
from anydnn.expr.size import count
from anydnn.graph import movement
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops.shapes import flatten, swapaxes


@primitive
def linear(x: Value, weights: Value, bias: Value | None = None) -> Value:
    """x (..., in) times the transpose of weights (out, in), plus bias (out,)."""
    if weights.ndim != 2 or x.ndim == 0 or x.shape[-1] != weights.shape[1]:
        raise ShapeError(
            f"an input {x.shape} needs weights (out, its last size), got {weights.shape}"
        )
    if bias is not None and bias.shape != weights.shape[:1]:
        raise ShapeError(f"the bias must have the shape {weights.shape[:1]}, got {bias.shape}")
    y = x @ weights.T
    return y if bias is None else y + bias


def flat_weights(weights: Value, x: Value) -> Value:
    if min(x.ndim, weights.ndim) < 2 or count(x.shape[1:]) != count(weights.shape[1:]):
        raise ShapeError(
            f"each row of the weights {weights.shape} must be as large as a sample of {x.shape}"
        )
    return flatten(weights, 1)


@primitive
def fully_connected(x: Value, weights: Value, bias: Value | None = None) -> Value:
    """`linear` on whole samples: (batch, ...) and weights (out, ...) give (batch, out)."""
    weights = flat_weights(weights, x)
    return linear(flatten(x, 1), weights, None if bias is None else flatten(bias))


@primitive
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Value:
    """alpha * a @ b + beta * c, with a or b transposed first. A beta of 0 leaves c unread."""
    y = (swapaxes(a, -1, -2) if transpose_a else a) @ (swapaxes(b, -1, -2) if transpose_b else b)
    y = y if alpha == 1 else y * alpha
    if c is None or beta == 0:
        return y
    if movement.broadcast_shapes(y.shape, c.shape) != y.shape:
        raise ShapeError(f"c {c.shape} does not broadcast to the product {y.shape}")
    return y + (c if beta == 1 else c * beta)

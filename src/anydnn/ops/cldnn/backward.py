"""Backward passes to wire by hand, as in clDNN. `anydnn.grad` derives the same by itself."""

from __future__ import annotations

from typing import NamedTuple

from anydnn.errors import ShapeError
from anydnn.expr.size import Shape
from anydnn.graph import compute
from anydnn.graph.compute import widen
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops import reductions, spatial
from anydnn.ops.channels import other_axes
from anydnn.ops.convolution import convolution, correlate_with_gradient, input_gradient
from anydnn.ops.linear import flat_weights
from anydnn.ops.losses import IGNORED, checked_labels
from anydnn.ops.shapes import arange, flatten, zeros
from anydnn.ops.spatial import PerAxis, SpatialPadding


class WeightGradients(NamedTuple):
    dweights: Value
    dbias: Value


def _check_gradient(grad: Value, result: Shape) -> None:
    if grad.shape != result:
        raise ShapeError(f"grad {grad.shape} must have the shape of the forward result {result}")


def _in_one_type(*operands: Value) -> list[Value]:
    dtype = compute.common_dtype(*operands)
    return [compute.cast(operand, dtype) for operand in operands]


def _bias_gradient(grad: Value) -> Value:
    return reductions.sum(widen(grad), other_axes(grad))


@primitive
def convolution_grad_input(
    grad: Value,
    weights: Value,
    stride: PerAxis = 1,
    padding: SpatialPadding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_size: PerAxis | None = None,
) -> Value:
    """The gradient of `convolution`'s input, from its result's gradient and its own parameters.

    Under a stride, several sizes of input give the same size of result. `output_size` says which;
    by default it is the smallest.
    """
    rank = spatial.spatial_rank(grad)
    if weights.ndim != grad.ndim:
        raise ShapeError(f"the weights {weights.shape} must have the rank of grad {grad.shape}")
    geometry = spatial.geometry(rank, stride, padding, dilation)
    extents = geometry.covered(grad.shape[2:], weights.shape[2:], output_size)
    x = zeros((grad.shape[0], weights.shape[1] * groups, *extents))
    _check_gradient(grad, convolution(x, weights, None, *geometry, groups).shape)
    grad, weights = _in_one_type(grad, weights)
    return input_gradient(grad, weights, extents, *geometry, groups)


@primitive
def convolution_grad_weights(
    grad: Value,
    x: Value,
    size: PerAxis,
    stride: PerAxis = 1,
    padding: SpatialPadding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> WeightGradients:
    """The gradients of `convolution`'s weights, whose window is `size`, and of its bias.

    `dbias` is at least float32.
    """
    rank = spatial.spatial_rank(x)
    if grad.ndim != x.ndim or groups < 1:
        raise ShapeError(f"grad {grad.shape} does not fit {groups} group(s) of {x.shape}")
    taps = spatial.per_axis("size", size, rank)
    geometry = spatial.geometry(rank, stride, padding, dilation)
    weights = zeros((grad.shape[1], x.shape[1] // groups, *taps))
    _check_gradient(grad, convolution(x, weights, None, *geometry, groups).shape)
    dweights = correlate_with_gradient(*_in_one_type(x, grad), taps, *geometry, groups)
    return WeightGradients(dweights, _bias_gradient(grad))


def _as_rows(grad: Value, x: Value) -> Value:
    if min(grad.ndim, x.ndim) < 2 or grad.shape[0] != x.shape[0]:
        raise ShapeError(f"grad {grad.shape} must be (batch, out) for an input {x.shape}")
    return flatten(grad, 1)


@primitive
def fully_connected_grad_input(grad: Value, x: Value, weights: Value) -> Value:
    """The gradient of `fully_connected`'s input: grad @ weights. Of x it uses the shape alone."""
    rows, weights = _as_rows(grad, x), flat_weights(weights, x)
    _check_gradient(rows, (x.shape[0], weights.shape[0]))
    return (rows @ weights).reshape(x.shape)


@primitive
def fully_connected_grad_weights(grad: Value, x: Value) -> WeightGradients:
    """The gradients of `fully_connected`'s weights, as (out, a sample's shape...), and its bias."""
    rows = _as_rows(grad, x)
    dweights = (rows.T @ flatten(x, 1)).reshape(rows.shape[1], *x.shape[1:])
    return WeightGradients(dweights, _bias_gradient(rows))


@primitive
def softmax_loss_grad(probabilities: Value, labels: Value) -> Value:
    """probabilities - one_hot(labels): the gradient of the summed cross-entropy's logits.

    The classes are on the last axis. A label of -100 gives zeros, as `cross_entropy` ignores it.
    """
    labels = checked_labels(probabilities, labels)[..., None]
    difference = probabilities - (labels == arange(probabilities.shape[-1]))
    return compute.select(labels != IGNORED, difference, zeros((), difference.dtype))

"""Activations that have attributes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anydnn import ops
from anydnn.expr.size import count
from anydnn.graph.compute import Map, Reduce, typed_like, widen
from anydnn.graph.node import Value, normalize_axis
from anydnn.onnx.registry import converts
from anydnn.tensor.dtype import HALVES


@converts("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.leaky_relu(x, alpha)


@converts("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return ops.where(x > 0, x, x * slope)  # unlike in ops.prelu, a vector lies along the last axis


@converts("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x > alpha, x, 0)


@converts("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.elu(x, alpha)


@converts("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.celu(x, alpha)


@converts("Selu")
def selu(
    x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Value:
    return ops.selu(x, alpha, gamma)


@converts("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return ops.gelu(x, approximate)


@converts("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.silu(x) if alpha == 1 else x * ops.sigmoid(x * alpha)


@converts("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.hard_sigmoid(x, alpha, beta)


@converts("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return ops.where(x < -lambd, x + bias, ops.where(x > lambd, x - bias, 0)).astype(x.dtype)


def _over_axis(op: Callable[[Value, int], Value], x: Value, axis: int | None, opset: int) -> Value:
    """Before opset 13 these operators take all the axes from `axis` on as one."""
    if opset >= 13:
        return op(x, -1 if axis is None else axis)
    axis = normalize_axis(1 if axis is None else axis, x.ndim)
    return op(x.reshape(*x.shape[:axis], count(x.shape[axis:])), -1).reshape(x.shape)


@converts("Softmax")
def softmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
    return _over_axis(ops.softmax, x, axis, opset)


def _log_of_powers(shifted: Value, axes: int | Sequence[int]) -> Value:
    """log(sum(exp(shifted))), for rows whose greatest element is 0.

    That element's 1 is kept out of the sum, where it would swamp what log1p needs.
    """
    is_greatest = shifted == 0
    others = ops.sum(ops.where(is_greatest, shifted, ops.exp(shifted)), axes, keepdims=True)
    ties = ops.sum(is_greatest.astype(shifted.dtype), axes, keepdims=True) - 1
    return ops.log1p(others + ties)


def precise_log_softmax(x: Value, axis: int) -> Value:
    shifted = widen(x) - ops.max(widen(x), axis, keepdims=True)
    return typed_like(shifted - _log_of_powers(shifted, axis), x)


@converts("Log")
def log(x: Value) -> Value:
    """A LogSoftmax that is spelled out is as precise as the operator."""
    if isinstance(total := x.op, Reduce) and total.combine == "add" and x.dtype not in HALVES:
        (powers,) = x.operands
        if powers.op == Map("exp", x.dtype) and powers.operands[0].op == Map("subtract", x.dtype):
            (shifted,) = powers.operands
            scores, greatest = shifted.operands
            if greatest.op == Reduce("maximum", total.axes) and greatest.operands[0] is scores:
                return _log_of_powers(shifted, total.axes)
    return ops.log(x)


@converts("LogSoftmax")
def log_softmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
    return _over_axis(precise_log_softmax, x, axis, opset)


@converts("Hardmax")
def hardmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
    def first_greatest(x: Value, axis: int) -> Value:
        return ops.one_hot(ops.argmax(x, axis), x.shape[axis], axis, x.dtype)

    return _over_axis(first_greatest, x, axis, opset)

"""Losses, and the gradients and optimisers of the training domain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anydnn import ops
from anydnn.errors import ModelError
from anydnn.graph import autodiff
from anydnn.graph.compute import typed_like, widen
from anydnn.graph.node import Value
from anydnn.graph.trace import Trace
from anydnn.onnx.importing.converters.activations import precise_log_softmax
from anydnn.onnx.importing.items import Subgraph
from anydnn.onnx.registry import TRAINING, choose, converts


@converts("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    counts = ops.full(labels.shape, True) if ignore_index is None else labels != ignore_index
    labels = ops.where(counts, labels, 0)
    weight = ops.where(counts, 1.0 if weights is None else widen(weights)[labels], 0)
    losses = ops.where(counts, -widen(ops.take_along_axis(x, labels[:, None], 1)[:, 0]) * weight, 0)
    reductions = {"none": losses, "sum": ops.sum(losses), "mean": ops.sum(losses) / ops.sum(weight)}
    return typed_like(choose("reduction", reduction, reductions), x)


@converts("SoftmaxCrossEntropyLoss", forwards_to=negative_log_likelihood)
def softmax_cross_entropy(
    scores: Value, labels: Value, weights: Value | None = None, **attributes: Any
) -> tuple[Value, Value]:
    logs = precise_log_softmax(scores, 1)
    return negative_log_likelihood(logs, labels, weights, **attributes), logs


@converts("Gradient", domain=TRAINING)
def gradient(
    *inputs: Value, y: Subgraph, xs: list[str], zs: list[str] | None = None
) -> tuple[Value, ...]:
    # Each gets a node of its own, though it be given twice or be a constant that would fold away.
    variables = [x * 1 for x in inputs[: len(xs)]]
    trace = Trace.current()
    outer, trace.differentiates = trace.differentiates, True
    try:
        (target,) = y(*variables, *inputs[len(xs) :])
    finally:  # A loop or a branch around it may try again, in another way.
        trace.differentiates = outer
    return autodiff.grad(ops.sum(target), variables)


def _for_each(
    step: Callable[..., Sequence[Value]], tensors: Sequence[Value], kinds: int
) -> tuple[Value, ...]:
    """Inputs and outputs alike list all the weights, then all of the next kind, and so on."""
    if len(tensors) % kinds:
        raise ModelError(f"it needs {kinds} tensors for each weight, but has {len(tensors)} in all")
    weights = len(tensors) // kinds
    results = [step(*tensors[first::weights]) for first in range(weights)]
    return tuple(value for kind in zip(*results, strict=True) for value in kind)


@converts("Momentum", domain=TRAINING)
def momentum(
    rate: Value,
    steps: Value,
    *tensors: Value,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> tuple[Value, ...]:
    looks_ahead = choose("mode", mode, {"standard": False, "nesterov": True})

    def step(x: Value, grad: Value, velocity: Value) -> tuple[Value, Value]:
        grad = grad + norm_coefficient * x
        velocity = alpha * velocity + ops.where(steps > 0, beta * grad, grad)
        direction = grad + alpha * velocity if looks_ahead else velocity
        return typed_like(x - rate * direction, x), velocity

    return _for_each(step, tensors, 3)


@converts("Adagrad", domain=TRAINING)
def adagrad(
    rate: Value,
    steps: Value,
    *tensors: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Value, ...]:
    def step(x: Value, grad: Value, squares: Value) -> tuple[Value, Value]:
        grad = grad + norm_coefficient * x
        squares = squares + grad * grad
        change = rate / (1 + steps * decay_factor) * grad / (ops.sqrt(squares) + epsilon)
        return typed_like(x - change, x), squares

    return _for_each(step, tensors, 3)


@converts("Adam", domain=TRAINING)
def adam(
    rate: Value,
    steps: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Value, ...]:
    # With powers of zero there is no correction of the bias, which is what step 0 asks for.
    powers = [ops.where(steps > 0, decay ** steps.astype(rate.dtype), 0) for decay in (alpha, beta)]

    def step(x: Value, grad: Value, m: Value, v: Value) -> tuple[Value, Value, Value]:
        x, m, v = ops.apply_adam(
            x, grad + norm_coefficient * x, m, v, *powers, rate, alpha, beta, epsilon
        )
        return x * (1 - norm_coefficient_post), m, v

    return _for_each(step, tensors, 4)

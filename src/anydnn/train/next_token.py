"""The loss of a language model, which holds the logits of one chunk of tokens at a time.

Each chunk is differentiated as soon as its logits are there, so they are never computed twice.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anydnn import ops
from anydnn.errors import UnsupportedError
from anydnn.graph.autodiff import pull_back
from anydnn.graph.compute import Gather, widen
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops.losses import IGNORED
from anydnn.tensor.dtype import computed_as


@primitive
def _detached(x: Value) -> Value:
    return x.reshape(x.shape)


@_detached.define_gradient
def _(grad: Value, result: Value, x: Value) -> dict[str, Value]:
    return {}


@primitive
def _sloped(total: Value, x: Value, slope: Value) -> Value:
    """`total`, whose gradient with respect to x is known."""
    return total.reshape(total.shape)


@_sloped.define_gradient
def _(grad: Value, result: Value, total: Value, x: Value, slope: Value) -> dict[str, Value]:
    return {"total": grad, "x": widen(slope) * grad}


def next_token_loss(
    tokens: Value,
    hidden: Value,
    places: Value,
    labels: Value,
    *weights: Value,
    head: Callable[..., Sequence[Any]],
    learns: bool,
) -> Value:
    """The mean cross-entropy of `head(hidden state, *weights)` at some places of the batch.

    `places` and `labels` are (chunks, rows). `weights` are those that learn in the head.
    """
    if hidden.shape[:-1] != tokens.shape:
        raise UnsupportedError("the model gives no logits for each token, so it cannot be trained")
    states = Gather(0)(hidden.reshape(tokens.size, hidden.shape[-1]), places)

    def chunk(step: Value, total: Value, *sums: Value) -> tuple[list[Value], list[Value]]:
        rows, own = Gather(0)(states, step), Gather(0)(labels, step)
        count, means = ops.sum(own != IGNORED).astype(total.dtype), []

        def mean(rows: Value, *weights: Value) -> Value:
            (logits,) = head(rows[None], *weights)
            means.append(ops.cross_entropy(ops.flatten(logits, 0, -2), own))
            return means[0]

        if not learns:
            return [total + mean(rows) * count], []
        # The gradients are those of the sum: a mean's would underflow in float16.
        of_rows, *others = pull_back(mean, [rows, *weights], count)
        return [total + means[0] * count, *map(ops.add, sums, others)], [of_rows]

    zeros = [ops.zeros(x.shape, computed_as(x.dtype)) for x in weights]
    zero = constant(0, computed_as(hidden.dtype))
    (total, *sums), stacked = ops.loop(places.shape[0], chunk, [zero, *zeros])
    if learns:
        total = _detached(total)
        for x, slope in zip([states, *weights], [*stacked, *sums], strict=True):
            total = _sloped(total, x, slope)
    return total / ops.maximum(ops.sum(labels != IGNORED), 1)

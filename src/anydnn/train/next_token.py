"""The loss of a language model, which holds the logits of one chunk of tokens at a time.

Each chunk is differentiated as soon as its logits are there, so they are never computed twice.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anydnn import ops
from anydnn.errors import UnsupportedError
from anydnn.expr.size import same
from anydnn.graph.autodiff import pull_back
from anydnn.graph.compute import Gather, reduce, widen
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops.losses import IGNORED, checked_labels
from anydnn.tensor.dtype import computed_as

_BLOCKS = range(1024, 127, -32)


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


def _log_total(logits: Value) -> Value:
    """log(sum(exp(row))). Its two passes go by blocks, so that the second reads no memory."""
    (rows, classes), lowest = logits.shape, np.finfo(logits.dtype).min
    size = next((n for n in _BLOCKS if same(classes % n, 0)), classes)
    blocks = logits.reshape(rows, classes // size, size)
    tops = ops.maximum(reduce("maximum", blocks, (2,)), constant(lowest, logits.dtype))
    sums = reduce("add", ops.exp(blocks - tops), (2,))
    top = reduce("maximum", tops, (1,))
    return (top + ops.log(reduce("add", sums * ops.exp(tops - top), (1,)))).reshape(rows)


@primitive
def _surprise(logits: Value, labels: Value) -> Value:
    """The sum of the rows' cross-entropies, for logits (rows, classes)."""
    labels, (rows, classes) = checked_labels(logits, labels), logits.shape
    picked = Gather(0)(logits.reshape(logits.size), ops.arange(rows) * classes + labels)
    return ops.sum(ops.where(labels != IGNORED, _log_total(logits) - picked, 0.0))


@_surprise.define_gradient
def _(grad: Value, result: Value, logits: Value, labels: Value) -> dict[str, Value]:
    chances = ops.exp(logits - _log_total(logits)[:, None])
    is_label = labels[:, None] == ops.arange(logits.shape[1])
    weights = ops.where(labels != IGNORED, grad, 0.0)[:, None]
    return {"logits": ops.where(is_label, chances - 1, chances) * weights}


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
        found = []

        def summed(rows: Value, *weights: Value) -> Value:
            (logits,) = head(rows[None], *weights)
            found.append(_surprise(widen(ops.flatten(logits, 0, -2)), own))
            return found[0]

        if not learns:
            return [total + summed(rows)], []
        # The gradients are those of the sum: a mean's would underflow in float16.
        of_rows, *others = pull_back(summed, [rows, *weights], constant(1, total.dtype))
        return [total + found[0], *map(ops.add, sums, others)], [of_rows]

    zeros = [ops.zeros(x.shape, computed_as(x.dtype)) for x in weights]
    zero = constant(0, computed_as(hidden.dtype))
    (total, *sums), stacked = ops.loop(places.shape[0], chunk, [zero, *zeros])
    if learns:
        total = _detached(total)
        for x, slope in zip([states, *weights], [*stacked, *sums], strict=True):
            total = _sloped(total, x, slope)
    return total / ops.maximum(ops.sum(labels != IGNORED), 1)

"""Finds the logits behind an output that is probabilities, however those are spelled.

The arithmetic after the last layer is tried on made-up scores. If every result is from 0 to 1, the
output is probabilities, and its logarithm is worked back to the exponentials that made it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np

from anydnn import ops
from anydnn.errors import ModelError
from anydnn.expr.functions import FUNCTIONS
from anydnn.expr.size import count, present, same
from anydnn.graph.compute import Cast, Gather, Map, Reduce, Select, widen
from anydnn.graph.control import Cond
from anydnn.graph.leaves import Constant, SizeValue, Variable
from anydnn.graph.movement import Arrange, Broadcast, Concat, Pad, Permute, Reshape, Slice, Window
from anydnn.graph.node import Node, Value, in_order, labelled
from anydnn.graph.primitive import Call
from anydnn.graph.trace import Graph, Trace
from anydnn.network.store import WeightStore
from anydnn.tensor.dtype import Array, is_float
from anydnn.train.checks import behind
from anydnn.train.cross_entropy import CHANNEL_SOFTMAX

Frozen = Callable[[str], Array | None]
"""The contents of a variable, unless it learns."""

_MOVING = (Reshape, Permute, Broadcast, Slice, Window, Arrange, Gather)
_SPREADS = np.repeat([0.1, 1, 3, 10, 100, 1e4], 64)[:, None]
"""Of the made-up scores, by row. Two columns stand for the classes, or whatever is reduced."""
_SLACK = 0.02
"""Quantised probabilities may exceed 1 by a step."""


class _NotFoundError(Exception):
    pass


def with_logits(
    graph: Graph, trace: Trace, activation: str | None, store: WeightStore, trained: Collection[str]
) -> Graph:
    """With the first output as a loss must get it that applies `activation` itself."""
    name, output = next(iter(graph.outputs.items()), ("", None))
    if activation is None or output is None or not is_float(output.dtype):
        return graph
    with trace.active(), labelled(output.node.label):
        frozen = partial(frozen_number, store, trained)
        if activation == CHANNEL_SOFTMAX and output.ndim > 1:
            logits = ops.moveaxis(_logits_of(ops.moveaxis(output, 1, -1), "softmax", frozen), -1, 1)
        else:
            logits = _logits_of(output, activation, frozen)
    return replace(graph, outputs={**graph.outputs, name: logits})


def frozen_number(store: WeightStore, trained: Collection[str], variable: str) -> Array | None:
    """Only single numbers, so that no table is fetched from the device."""
    is_single = count(store.layout(variable).shape) == 1
    return store.contents(variable) if is_single and variable not in trained else None


def _logits_of(output: Value, activation: str, frozen: Frozen) -> Value:
    if isinstance(output.op, Call) and output.op.primitive.name == activation:
        if output.op.arguments(output.operands).get("axis", -1) in (-1, output.ndim - 1):
            return output.operands[0]
        if output.op.primitive is ops.softmax and output.shape[-1] != 1:
            _check_axes(output)
    with np.errstate(all="ignore"):
        # A pooling or a resizing, if taken for a sum over the classes, makes them all alike.
        tail = _Tail(output, frozen, 0)
        for early in range(1, tail.reductions):
            if tail.is_constant:
                tail = _Tail(output, frozen, early)
        return tail.logits(activation)


def _check_axes(output: Value) -> None:
    assert isinstance(output.op, Call)
    axes = np.atleast_1d(output.op.arguments(output.operands)["axis"]) % output.ndim
    if output.ndim - 1 not in axes:
        raise ModelError(
            f"the first output is a softmax over axis {axes[0]}, but cross_entropy has the classes "
            "on the last axis. Give the Trainer CrossEntropy(axis=1), or a function, as its loss"
        )


def _sources(node: Node) -> Sequence[Value]:
    """The operands whose elements the trial follows. A node with none starts the tail."""
    if node.expansion:
        return node.expansion
    if isinstance(node.op, (*_MOVING, Pad)):
        return node.operands[:1]
    if isinstance(node.op, Cond):
        return node.operands[1:]
    is_followed = isinstance(node.op, Map | Select | Cast | Reduce | Concat)
    return node.operands if is_followed else ()


class _Tail:
    def __init__(self, output: Value, frozen: Frozen, early: int) -> None:
        """The first `early` reductions are taken to be over other axes than the classes'."""
        self._output, self._frozen, self._early = output, frozen, early
        self.reductions = 0
        self._random = np.random.default_rng(0)
        self._trials: dict[Value, Array] = {}
        self._log = cache(self._log_of)
        for node in in_order([output], _sources):
            arrays = [self._trials[x] for x in _sources(node)]
            for place, value in enumerate(node.results):
                self._trials[value] = self._tried(value, place, arrays)

    @property
    def is_constant(self) -> bool:
        tried = self._trials[self._output][np.isfinite(self._trials[self._output])]
        return not tried.size or np.ptp(tried) <= 1e-12 * abs(tried).max()

    def _tried(self, value: Value, place: int, arrays: Sequence[Array]) -> Array:
        op = value.op
        if value.node.expansion:
            return arrays[place]
        if isinstance(op, Concat | Cond):
            options = arrays[place :: len(value.node.results)]
            chosen = self._random.integers(len(options), size=(len(_SPREADS), 2))
            return np.select([chosen == n for n in range(len(options))], options, options[0])
        if isinstance(op, Reduce):
            x = np.broadcast_to(arrays[0], (len(_SPREADS), 2))
            self.reductions += 1
            a, b = (x, x) if self.reductions <= self._early else (x[:, :1], x[:, 1:])
            total = FUNCTIONS[op.combine].numpy(a, b)
            others = present(count(value.operands[0].shape[axis] for axis in op.axes)) - 2
            if op.combine == "add" and is_float(value.dtype):
                total = total + max(others, 0) * np.minimum(a, b)
            return np.asarray(total)
        if isinstance(op, Map | Select) or (isinstance(op, Cast) and not is_float(op.dtype)):
            return op.evaluate(*arrays)
        if arrays:
            return arrays[0].astype(np.float64) if is_float(value.dtype) else arrays[0]
        return self._start(value)

    def _start(self, value: Value) -> Array:
        op, shape = value.op, (len(_SPREADS), 2)
        known = op.array if isinstance(op, Constant) else None
        known = self._frozen(op.name) if isinstance(op, Variable) else known
        if isinstance(op, SizeValue):
            known = np.asarray(present(op.size))
        if known is None or not known.size:
            known = self._random.standard_normal(shape) * _SPREADS
        else:
            known = known.flat[self._random.integers(known.size, size=shape)]
        return np.asarray(known, np.float64 if is_float(value.dtype) else value.dtype)

    def logits(self, activation: str) -> Value:
        output = self._output
        tried = self._trials[output][np.isfinite(self._trials[output])]
        if self.is_constant:
            return output
        are_logs = tried.max() <= 1e-6
        if not are_logs and not (tried.min() >= -_SLACK and tried.max() <= 1 + _SLACK):
            return output
        if (scores := self._before_sigmoid(output, are_logs)) is not None:
            return scores
        if activation == "sigmoid":
            raise ModelError(
                "the first output is probabilities or their logarithms, but no sigmoid's, and "
                "binary_cross_entropy takes logits. For a softmax use cross_entropy; otherwise "
                "export the model without its last activation, or give a function as the loss"
            )
        with suppress(_NotFoundError):
            return _unshifted(self._exact_logs(output) if are_logs else self._log(output))
        if are_logs:  # A softmax of logarithms gives the probabilities back.
            return _unshifted(output)
        raise ModelError(
            "the first output is probabilities, and the logits that cross_entropy takes cannot be "
            "found behind it. Export the model without its last activation, or give the Trainer "
            "a function as its loss"
        )

    def _exact_logs(self, logs: Value) -> Value:
        """log(softmax(x)) as it is written is infinite where a probability underflows."""
        if isinstance(logs.op, Map) and logs.op.function == "log":
            return self._log(logs.operands[0])
        if logs.node.expansion:
            return self._exact_logs(logs.node.expansion[logs.position])
        if isinstance(logs.op, (*_MOVING, Cast)):
            return _moved(logs, self._exact_logs(logs.operands[0]))
        raise _NotFoundError

    def _before_sigmoid(self, y: Value, are_logs: bool = False) -> Value | None:
        """The x, laid out as y is, of which y is the sigmoid."""
        p = np.exp(self._trials[y]) if are_logs else self._trials[y]
        p = np.broadcast_to(p, (len(_SPREADS), 2))
        wanted, x = np.log(p / (1 - p)), y
        moves: list[Value] = []
        is_exact = np.abs(wanted) < 10
        while is_exact.sum() > len(_SPREADS) / 8:
            tried = np.broadcast_to(self._trials[x], p.shape)[is_exact]
            factor = float(tried @ wanted[is_exact] / (tried @ tried))
            if np.abs(factor * tried - wanted[is_exact]).max() < 1e-5:
                x = widen(x) if abs(factor - 1) < 1e-6 else widen(x) * factor
                for move in reversed(moves):
                    x = _moved(move, x)
                return x
            if x.node.expansion:
                x = x.node.expansion[x.position]
            elif isinstance(x.op, _MOVING):
                moves.append(x)
                x = x.operands[0]
            elif isinstance(x.op, Map | Select | Cast) and (varying := self._varying(x)):
                x = varying[0]
            else:
                break
        return None

    def _varying(self, x: Value) -> list[Value]:
        floats = (operand for operand in x.operands if is_float(operand.dtype))
        return [v for v in floats if np.ptp(self._trials[v]) != 0 and v.shape == x.shape]

    def _log_of(self, p: Value) -> Value:
        """log(p), by a way on which nothing overflows or underflows."""
        op, operands, tried = p.op, p.operands, self._trials[p]
        if isinstance(op, Constant | Variable | SizeValue) and (tried >= 0).all():
            return ops.log(widen(p))
        if isinstance(op, Call) and op.primitive is ops.softmax:
            return ops.log_softmax(widen(operands[0]), op.arguments(operands)["axis"])
        if isinstance(op, (*_MOVING, Cast)) and (is_float(p.dtype) or np.ptp(tried) == 0):
            return _moved(p, self._log(operands[0]))
        if is_float(p.dtype) and (x := self._before_sigmoid(p)) is not None:
            return -ops.softplus(-x)
        if p.node.expansion:
            return self._log(p.node.expansion[p.position])
        if isinstance(op, Concat):
            return op(*map(self._log, operands))
        if isinstance(op, Reduce) and op.combine == "add":
            return ops.logsumexp(self._log(operands[0]), op.axes, keepdims=True)
        if isinstance(op, Map) and op.function == "exp":
            return widen(operands[0])
        if isinstance(op, Map) and op.function in _ON_LOGS:
            return _ON_LOGS[op.function](*map(self._log, operands))
        raise _NotFoundError


def _is_same_for_all_classes(x: Value) -> bool:
    x = behind(x)
    if isinstance(x.op, Broadcast | Map | Cast) and x.ndim and not same(x.shape[-1], 1):
        return all(map(_is_same_for_all_classes, x.operands))
    return not x.ndim or same(x.shape[-1], 1)


def _unshifted(logs: Value) -> Value:
    """Without the terms that normalise them, which the loss would only work out again."""
    while isinstance((x := behind(logs)).op, Map) and x.op.function in ("add", "subtract"):
        a, b = x.operands
        if x.op.function == "add" and _is_same_for_all_classes(a):
            a, b = b, a
        if a.shape != x.shape or not _is_same_for_all_classes(b):
            break
        logs = a
    return logs


def _moved(like: Value, x: Value) -> Value:
    return x if isinstance(like.op, Cast) else like.op.apply(x, *like.operands[1:])[0]


def _log_of_sum(a: Value, b: Value) -> Value:
    peak = ops.maximum(a, b)
    return peak + ops.log(ops.exp(a - peak) + ops.exp(b - peak))


_ON_LOGS: dict[str, Callable[..., Value]] = {
    "multiply": ops.add,
    "divide": ops.subtract,
    "add": _log_of_sum,
    "maximum": ops.maximum,
    "minimum": ops.minimum,
}

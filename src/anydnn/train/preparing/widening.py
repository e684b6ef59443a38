"""Lets a graph that was exported for a batch of one take larger batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from anydnn import ops
from anydnn.errors import Error
from anydnn.graph.node import Value
from anydnn.graph.topology import Port
from anydnn.network.runner import Runner
from anydnn.onnx.importing.converters.shapes import reshape
from anydnn.onnx.importing.parameters import Sizes
from anydnn.onnx.reading.parsing import Body, Step
from anydnn.tensor.dtype import Array, computed_as, is_float
from anydnn.train.preparing.steps import converted_by

_TRIAL_BATCH = 3


def is_for_one_sample(ports: Sequence[Port]) -> bool:
    return bool(ports) and all(port.shape and port.shape[0] == 1 for port in ports)


def widened_ports(ports: Sequence[Port]) -> list[Port]:
    return [replace(port, shape=("the batch", *(port.shape or ())[1:])) for port in ports]


def _reshape(first: Value, x: Value, shape: Sizes, *, allowzero: int = 0) -> Value:
    if shape and shape[0] > 0:
        shape = [shape[0] * first.shape[0], *shape[1:]]
    return reshape(x, shape, allowzero=allowzero)


def _concat(first: Value, *parts: Value, axis: int) -> Value:
    if axis % parts[0].ndim:
        grown = (first.shape[0] if part.shape[0] == 1 else part.shape[0] for part in parts)
        parts = tuple(
            ops.broadcast(x, (n, *x.shape[1:])) for x, n in zip(parts, grown, strict=True)
        )
    return ops.concatenate(parts, axis)


def widened(body: Body) -> Body:
    """A guess, which `serves_batches` must confirm: the batch is the slowest part of axis 0."""
    data, varying = set(body.inputs), set(body.inputs)
    """What is computed from the inputs' contents, and from their contents or their shapes."""
    steps: list[Step] = []
    for step in body.steps:
        inputs = [body.inputs[0], *step.inputs]
        if step.operator == "Reshape" and step.inputs[0] in data and step.inputs[1] not in varying:
            steps.append(converted_by(step, _reshape, inputs=inputs))
        elif step.operator == "Concat" and not data.isdisjoint(step.inputs):
            steps.append(converted_by(step, _concat, inputs=inputs))
        else:
            steps.append(step)
        if not varying.isdisjoint(step.needs):
            varying.update(step.outputs)
        if not data.isdisjoint(step.needs) and step.operator not in ("Shape", "Size"):
            data.update(step.outputs)
    return replace(body, steps=steps)


def serves_batches(wide: Runner, single: Runner, feed: Mapping[str, Array]) -> bool:
    """Whether a batch of three, made from `feed`, gives what three single runs give."""
    random = np.random.default_rng(0)
    trial = {}
    for name, array in feed.items():
        trial[name] = array[np.arange(_TRIAL_BATCH) % len(array)]
        if is_float(array.dtype):  # Samples that are alike would hide a graph that mixes them.
            trial[name] += random.uniform(0, 0.1, trial[name].shape).astype(array.dtype)
    singles = [single.run({k: x[n : n + 1] for k, x in trial.items()}) for n in range(_TRIAL_BATCH)]
    try:
        together = wide.run(trial)
    except Error:
        return False
    return all(_agree(got, [run[name] for run in singles]) for name, got in together.items())


def _agree(got: Array, singles: Sequence[Array]) -> bool:
    if got.ndim == 0 or got.shape != (wanted := np.concatenate(singles)).shape:
        return False
    tolerance = 1e-4 if computed_as(got.dtype) == got.dtype else 1e-2
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    return bool(np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted))

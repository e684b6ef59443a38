"""Steps that the training form of an ONNX graph has in place of the file's own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from anydnn import ops
from anydnn.graph.node import Value
from anydnn.onnx.reading.parsing import Body, Step
from anydnn.onnx.registry import Converter
from anydnn.ops.normalization import running_averages
from anydnn.tensor.dtype import Array


def computing(output: str, function: Callable[..., Value], *inputs: str, **attributes: Any) -> Step:
    """A step of the Trainer's own."""
    return Step(output, "Trainer", 1, inputs, [output], attributes, Converter(function))


def between(body: Body, inputs: Sequence[str], outputs: Sequence[str]) -> Body:
    """Only the steps that lead from these values to those."""
    needed, steps = set(outputs), []
    for step in reversed(body.steps):
        if any(name in needed and name not in inputs for name in step.outputs):
            needed.update(step.needs)
            steps.append(step)
    return replace(body, inputs=inputs, outputs=outputs, steps=steps[::-1])


def stored_tensors(body: Body) -> dict[str, Array]:
    """The main graph's initializers, and the values of its Constant nodes."""
    nodes = (x for x in body.steps if x.operator == "Constant" and "value" in x.attributes)
    return {**body.initializers, **{x.outputs[0]: x.attributes["value"] for x in nodes}}


def converted_by(step: Step, function: Callable[..., Any], **changes: Any) -> Step:
    return replace(step, definition=Converter(function), **changes)


def _batch_normalization(
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> tuple[Value, ...]:
    if x.size == x.shape[1]:
        # One number has no variance: the layer would give its shift, and its averages decay.
        return ops.batch_norm(x, mean, variance, scale, shift, epsilon), mean, variance
    batch = ops.batch_norm_training(x, scale, shift, epsilon)
    # The variance is unbiased as in PyTorch, and unlike in ONNX's own training mode.
    return batch.output, *running_averages(batch, mean, variance, 1 - momentum, unbiased=True)


def with_batch_statistics(body: Body, variables: Collection[str]) -> tuple[Body, dict[str, str]]:
    """Batch norm from the batch, and for each running average the name of its next value."""
    latest: dict[str, str] = {}
    steps = []
    for step in body.steps:
        if step.operator == "BatchNormalization" and step.attributes.get("spatial", 1):
            averages = step.inputs[3:]
            if all(name in variables for name in averages):
                inputs = [*step.inputs[:3], *(latest.get(name, name) for name in averages)]
                declared = [*step.outputs[1:3], "", ""]
                following = [
                    own or f"{name} after {step.outputs[0]}"
                    for name, own in zip(averages, declared, strict=False)
                ]
                latest.update(zip(averages, following, strict=True))
                outputs = [step.outputs[0], *following]
                step = converted_by(step, _batch_normalization, inputs=inputs, outputs=outputs)
        steps.append(step)
    return replace(body, steps=steps), latest


def _dropout(x: Value, ratio: float = 0.5, training_mode: Value | None = None) -> Value:
    return ops.dropout(x, ratio)


def with_dropout(body: Body) -> Body:
    """Dropout as `ops.dropout`, which a Trainer's steps switch on. One whose mask is used stays."""
    used = {*body.outputs, *(name for step in body.steps for name in step.needs)}
    steps = [
        converted_by(step, _dropout, outputs=step.outputs[:1])
        if step.operator == "Dropout" and used.isdisjoint(step.outputs[1:])
        else step
        for step in body.steps
    ]
    return replace(body, steps=steps)


def with_computed_weights(body: Body, steps: Sequence[Step]) -> Body:
    """The outputs of `steps` take the place of the initializers of the same names."""
    computed = {name for step in steps for name in step.outputs}
    initializers = {name: x for name, x in body.initializers.items() if name not in computed}
    return replace(body, steps=[*steps, *body.steps], initializers=initializers)

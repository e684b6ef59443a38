"""What a Trainer minimises, and the targets that it takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from anydnn import ops
from anydnn.errors import InputError, ShapeError
from anydnn.expr.size import Size
from anydnn.graph.compute import widen
from anydnn.graph.leaves import as_array, as_value
from anydnn.graph.node import Value
from anydnn.network.feed import Tensor
from anydnn.ops.losses import IGNORED
from anydnn.runtime import DeviceArray
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType

LossFunction: TypeAlias = "Callable[[dict[str, Value], Any], Value]"

_NAMED = {
    "cross_entropy": ops.cross_entropy,
    "mse": ops.mse,
    "binary_cross_entropy": ops.binary_cross_entropy,
}
_ACTIVATIONS = {"cross_entropy": "softmax", "binary_cross_entropy": "sigmoid"}
TARGETS = "the targets"
NEXT_TOKEN, LOSS = "next_token", "the loss"
"""This loss is part of the forward pass, and its one output."""


def as_inputs(targets: Any, floats: DType) -> dict[str, Tensor]:
    """Targets as further inputs of a step. They are an array, a dict of arrays, or None."""
    if isinstance(targets, Mapping):
        given = {f"{TARGETS}/{key}": data for key, data in targets.items()}
    else:
        given = {} if targets is None else {TARGETS: targets}
    return {name: _tensor(name, data, floats) for name, data in given.items()}


def _tensor(name: str, data: Any, floats: DType) -> Tensor:
    if isinstance(data, DeviceArray):
        return data
    try:
        array = as_array(data)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    return array.astype(floats) if array.dtype == np.float64 else array


def _targets_among(inputs: Mapping[str, Value]) -> Value | dict[str, Value] | None:
    prefix = f"{TARGETS}/"
    several = {name[len(prefix) :]: x for name, x in inputs.items() if name.startswith(prefix)}
    return several or inputs.get(TARGETS)


@dataclass(frozen=True)
class Objective:
    loss: str | LossFunction

    def __post_init__(self) -> None:
        names = [*_NAMED, NEXT_TOKEN]
        if not callable(self.loss) and not (isinstance(self.loss, str) and self.loss in names):
            raise InputError(f"loss must be a function or one of {names}, not {self.loss!r}")

    @property
    def activation(self) -> str | None:
        """The function that the loss itself applies, so that a model must not end in it too."""
        return _ACTIVATIONS.get(self.loss) if isinstance(self.loss, str) else None

    def of(self, outputs: Mapping[str, Value], inputs: Mapping[str, Value]) -> Value:
        targets = _targets_among(inputs)
        try:
            if not isinstance(self.loss, str):
                loss = self.loss(dict(outputs), targets)
            elif self.loss == NEXT_TOKEN:
                if (loss := outputs.get(LOSS)) is None:
                    raise ShapeError(f"{NEXT_TOKEN} needs a decoder that was loaded from a file")
            elif isinstance(targets, Value):
                loss = _NAMED[self.loss](next(iter(outputs.values())), targets)
            else:
                raise ShapeError(f"{self.loss} needs one array of targets")
            if not isinstance(loss, Value) or loss.size != 1 or not dtypes.is_float(loss.dtype):
                raise ShapeError(f"it must be a graph value of one float, not {loss!r}")
        except ShapeError as error:
            raise ShapeError(f"the loss: {error}") from None
        return widen(loss).reshape(())

    def terms(self, inputs: Mapping[str, Value], batch: Size) -> Value:
        """How much a batch's loss counts beside another's."""
        is_labelled = self.loss in ("cross_entropy", NEXT_TOKEN)
        count = ops.sum(inputs[TARGETS] != IGNORED) if is_labelled else as_value(batch)
        return count.astype(np.float32)

    def correct(self, outputs: Mapping[str, Value], inputs: Mapping[str, Value]) -> Value | None:
        """How many of the labels are the highest-scoring class. None for other losses."""
        if self.loss != "cross_entropy":
            return None
        return ops.sum(ops.argmax(next(iter(outputs.values())), -1) == inputs[TARGETS])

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
from anydnn.train.cross_entropy import CrossEntropy

LossFunction: TypeAlias = "Callable[[dict[str, Value], Any], Value]"

_NAMED = {
    "mse": ops.mse,
    "binary_cross_entropy": ops.binary_cross_entropy,
}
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
    loss: str | CrossEntropy | LossFunction

    def __post_init__(self) -> None:
        names = ["cross_entropy", *_NAMED, NEXT_TOKEN]
        is_named = isinstance(self.loss, str) and self.loss in names
        if not (is_named or callable(self.loss) or isinstance(self.loss, CrossEntropy)):
            raise InputError(f"loss must be a function or one of {names}, not {self.loss!r}")

    @property
    def cross_entropy(self) -> CrossEntropy | None:
        if isinstance(self.loss, CrossEntropy):
            return self.loss
        return CrossEntropy() if self.loss == "cross_entropy" else None

    @property
    def activation(self) -> str | None:
        """The function that the loss itself applies, so that a model must not end in it too."""
        if self.cross_entropy:
            return self.cross_entropy.activation
        return "sigmoid" if self.loss == "binary_cross_entropy" else None

    def of(self, outputs: Mapping[str, Value], inputs: Mapping[str, Value]) -> Value:
        targets = _targets_among(inputs)
        try:
            if callable(self.loss):
                loss: Value | None = self.loss(dict(outputs), targets)
            elif self.loss == NEXT_TOKEN:
                if (loss := outputs.get(LOSS)) is None:
                    raise ShapeError(f"{NEXT_TOKEN} needs a decoder that was loaded from a file")
            elif isinstance(targets, Value):
                function = self.cross_entropy.of if self.cross_entropy else _NAMED[str(self.loss)]
                loss = function(_first(outputs), targets)
            else:
                raise ShapeError(f"{self.loss} needs one array of targets")
            if not isinstance(loss, Value) or loss.size != 1 or not dtypes.is_float(loss.dtype):
                raise ShapeError(f"it must be a graph value of one float, not {loss!r}")
        except ShapeError as error:
            raise ShapeError(f"the loss: {error}") from None
        return widen(loss).reshape(())

    def terms(
        self, outputs: Mapping[str, Value], inputs: Mapping[str, Value], batch: Size
    ) -> Value:
        """How much a batch's loss counts beside another's."""
        if self.cross_entropy:
            return self.cross_entropy.terms(_first(outputs), inputs[TARGETS])
        is_labelled = self.loss == NEXT_TOKEN
        count = ops.sum(inputs[TARGETS] != IGNORED) if is_labelled else as_value(batch)
        return count.astype(np.float32)

    def correct(self, outputs: Mapping[str, Value], inputs: Mapping[str, Value]) -> Value | None:
        """How many of the labels are the highest-scoring class. None for other losses."""
        if not self.cross_entropy:
            return None
        return self.cross_entropy.correct(_first(outputs), inputs[TARGETS])


def _first(outputs: Mapping[str, Value]) -> Value:
    return next(iter(outputs.values()))

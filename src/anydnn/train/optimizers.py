"""Optimisers, with PyTorch's defaults and numbers. Their state is a Trainer's."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TypeAlias

from anydnn import ops
from anydnn.errors import InputError
from anydnn.graph.node import Value
from anydnn.tensor.dtype import float32
from anydnn.train.checks import largest_gradient

Schedule: TypeAlias = "Callable[[int], float]"
"""The learning rate for each step. The first step is 0."""
Rule: TypeAlias = "Callable[[Value, Value, Sequence[Value]], Sequence[Value]]"
"""From a weight, its gradient and its moments to the next weight and moments."""


def check_range(name: str, number: object, below: float = math.inf) -> None:
    if not isinstance(number, Real) or not 0 <= float(number) < below:
        bound = "finite" if below == math.inf else f"below {below}"
        raise InputError(f"{name} must be a number, at least 0 and {bound}; got {number!r}")


def _decaying(weight: Value) -> Value:
    """What weight decay acts on. It leaves a mask's lowest floats and infinities as they are."""
    return ops.where(abs(weight) < largest_gradient(weight.dtype), weight, 0.0)


@dataclass(frozen=True)
class Optimizer(ABC):
    """What the optimisers share. `lr` is a number, or a function of the step."""

    lr: float | Schedule = 1e-3

    def __post_init__(self) -> None:
        if not callable(self.lr):
            check_range("lr", self.lr)

    def lr_at(self, step: int) -> float:
        """The learning rate after this many steps."""
        lr = self.lr(step) if callable(self.lr) else self.lr
        check_range(f"the learning rate of step {step}", lr)
        return float(lr)

    @property
    @abstractmethod
    def moments(self) -> tuple[str, ...]:
        """What it keeps for each weight. They start as zeros."""

    @abstractmethod
    def rule(self, lr: Value, step: Value) -> Rule:
        """The update of step number `step`, a float that counts from 1."""

    def reach(self, lr: float) -> float:
        """A bound on how much a step can add to a weight's magnitude, given gradients that pass
        their check. Infinity if there is none, or if a moment could overflow."""
        return math.inf


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, with PyTorch's defaults and numbers."""

    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("momentum", self.momentum)
        check_range("weight_decay", self.weight_decay)
        if self.nesterov and not self.momentum:
            raise InputError("nesterov=True needs a momentum above 0")

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum",) if self.momentum else ()

    def rule(self, lr: Value, step: Value) -> Rule:
        def update(weight: Value, grad: Value, moments: Sequence[Value]) -> Sequence[Value]:
            if self.weight_decay:
                grad = grad + _decaying(weight) * self.weight_decay
            if not self.momentum:
                return [weight - lr * grad]
            velocity = moments[0] * self.momentum + grad
            direction = grad + velocity * self.momentum if self.nesterov else velocity
            return [weight - lr * direction, velocity]

        return update

    def reach(self, lr: float) -> float:
        if self.momentum >= 1 or type(self).rule is not SGD.rule:
            return math.inf
        velocity = largest_gradient(float32) * (1 + self.weight_decay) / (1 - self.momentum)
        return max(lr, 1) * velocity


@dataclass(frozen=True)
class Adam(Optimizer):
    """Its weight decay is added to the gradient."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise InputError(f"betas must be two numbers, got {self.betas!r}")
        for beta in self.betas:
            check_range("each of betas", beta, below=1)
        check_range("eps", self.eps)
        check_range("weight_decay", self.weight_decay)

    @property
    def moments(self) -> tuple[str, ...]:
        return ("adam m", "adam v")

    def _decayed(self, weight: Value, grad: Value, lr: Value) -> tuple[Value, Value]:
        return weight, grad + _decaying(weight) * self.weight_decay

    def rule(self, lr: Value, step: Value) -> Rule:
        # In float32, 1 - 0.999 ** t has four digits left. So the bias corrections come from expm1,
        # and reach apply_adam through the rate and epsilon, with powers of zero.
        first, second = (-ops.expm1(step * math.log(beta or 1e-300)) for beta in self.betas)
        root = ops.sqrt(second)
        rate, epsilon = lr * root / first, root * self.eps

        def update(weight: Value, grad: Value, moments: Sequence[Value]) -> Sequence[Value]:
            if self.weight_decay:
                weight, grad = self._decayed(weight, grad, lr)
            return ops.apply_adam(weight, grad, *moments, 0.0, 0.0, rate, *self.betas, epsilon)

        return update

    def reach(self, lr: float) -> float:
        first, second = self.betas
        is_usual = first**2 < second and self.weight_decay <= 2 and lr * self.weight_decay <= 2
        # Epsilon has to stand in for the root of squares that are too small for float32.
        if not is_usual or self.eps < 1e-16 or type(self).rule is not Adam.rule:
            return math.inf
        # By Cauchy and Schwarz, on the sums that the two moments are.
        return lr / math.sqrt((1 - second) * (1 - first**2 / second))


@dataclass(frozen=True)
class AdamW(Adam):
    """Its weight decay shrinks the weight itself."""

    weight_decay: float = 0.01

    def _decayed(self, weight: Value, grad: Value, lr: Value) -> tuple[Value, Value]:
        return weight - _decaying(weight) * (lr * self.weight_decay), grad

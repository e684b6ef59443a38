"""Optimiser steps as pure functions. `Topology.update` makes their results the next state."""

from __future__ import annotations

from typing import Any, NamedTuple

from anydnn.errors import ShapeError
from anydnn.graph.compute import elementwise, typed_like, widen
from anydnn.graph.leaves import single_number
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops.channels import require_same_shape


class AdamState(NamedTuple):
    var: Value
    m: Value
    v: Value


def _scalar_or_like(name: str, operand: Value, var: Value) -> Value:
    if operand.shape == var.shape:
        return widen(operand)
    if operand.size != 1:
        raise ShapeError(f"{name} {operand.shape} must have one element or var's shape {var.shape}")
    return widen(operand.reshape(()))


@primitive
def apply_adam(
    var: Value,
    grad: Value,
    m: Value,
    v: Value,
    beta1_power: Value,
    beta2_power: Value,
    lr: Value | float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: Value | float = 1e-8,
) -> AdamState:
    """One step of Adam, computed in float32 whatever the tensors' types.

    The powers are beta ** t, t starting at 1; the caller advances them. Epsilon is added to the
    root of the uncorrected v, as in TensorFlow and ONNX: PyTorch's times sqrt(1 - beta2_power).
    """
    for name, operand in (("grad", grad), ("m", m), ("v", v)):
        require_same_shape(name, operand, "var", var)
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ShapeError(f"beta1 and beta2 must be in [0, 1), got {beta1} and {beta2}")
    if single_number(beta1_power) == 1:
        raise ShapeError("beta1_power is 1, which divides by zero: the first step has beta1 ** 1")
    power1 = _scalar_or_like("beta1_power", beta1_power, var)
    power2 = _scalar_or_like("beta2_power", beta2_power, var)
    lr = _scalar_or_like("lr", lr, var) if isinstance(lr, Value) else lr
    epsilon = _scalar_or_like("epsilon", epsilon, var) if isinstance(epsilon, Value) else epsilon

    g = widen(grad)
    next_m = widen(m) * beta1 + g * (1 - beta1)
    next_v = widen(v) * beta2 + g * g * (1 - beta2)
    rate = elementwise("sqrt", 1 - power2) * lr / (1 - power1)
    next_var = widen(var) - rate * next_m / (elementwise("sqrt", next_v) + epsilon)
    return AdamState(typed_like(next_var, var), typed_like(next_m, m), typed_like(next_v, v))


@apply_adam.define_info
def _(var: str, grad: str, **arguments: Any) -> dict[str, Any]:
    ids = {f"{name}_id": arguments.pop(name) for name in ("m", "v", "beta1_power", "beta2_power")}
    return {"apply adam info": {"var_id": var, "grad_id": grad, **ids, **arguments}}

"""clDNN's activations, chosen by name, and their gradients."""

from __future__ import annotations

from collections.abc import Callable

from anydnn.errors import ShapeError
from anydnn.graph import compute
from anydnn.graph.autodiff import pull_back
from anydnn.graph.compute import typed_like
from anydnn.graph.leaves import as_value, single_number
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops import activations, elementwise
from anydnn.ops.channels import one_or_per_channel, require_same_shape
from anydnn.ops.choices import check_choice

_PLAIN = ("square", "sqrt", "sin", "asin", "sinh", "cos", "acos", "cosh", "log", "log2", "exp")

FUNCTIONS: dict[str, Callable[..., Value]] = {
    "none": lambda x: x,
    "logistic": activations.sigmoid,
    "hyperbolic_tan": elementwise.tanh,
    "relu": activations.relu,
    "relu_negative_slope": activations.leaky_relu,
    "clamp": elementwise.clip,
    "softrelu": activations.softplus,
    "abs": abs,
    "linear": lambda x, a, b: x * a + b,
    "elu": activations.elu,
    **{name: getattr(elementwise, name) for name in _PLAIN},
}
# What a and b are when they are left out. None means that the caller must give one.
_DEFAULTS: dict[str, dict[str, float | None]] = {
    "relu_negative_slope": {"a": None},
    "clamp": {"a": None, "b": None},
    "linear": {"a": 1, "b": 0},
    "elu": {"a": 1},
}


def parameters_of(x: Value, function: str, **given: Value | float | None) -> list[Value]:
    """The function's a and b, as many as it takes, ready to broadcast against x."""
    check_choice("the function", function, FUNCTIONS)
    defaults, found = _DEFAULTS.get(function, {}), []
    for name, parameter in given.items():
        if name in defaults:
            parameter = defaults[name] if parameter is None else parameter
            if parameter is None:
                raise ShapeError(f"{function} needs the parameter {name}")
            found.append(one_or_per_channel(name, as_value(parameter, compute.widen(x).dtype), x))
        elif parameter is not None:
            raise ShapeError(f"{function} has no parameter {name}")
    numbers = [single_number(parameter) for parameter in found]
    if function == "clamp" and None not in numbers and numbers[0] > numbers[1]:
        raise ShapeError(f"clamp needs a <= b, got {numbers[0]} and {numbers[1]}")
    return found


@primitive
def activation(
    x: Value, function: str, a: Value | float | None = None, b: Value | float | None = None
) -> Value:
    """One of 21 functions. `a` and `b` are numbers, or have one element for each feature.

    "relu_negative_slope" is x, or a * x where x is negative; "clamp" keeps x within [a, b];
    "linear" is a * x + b; "elu" is x, or a * (exp(x) - 1) where x is negative. Without parameters:
    "none", "logistic", "hyperbolic_tan", "relu", "softrelu" (log(1 + exp(x))), "abs", "square",
    "sqrt", "sin", "asin", "sinh", "cos", "acos", "cosh", "log", "log2" and "exp".
    """
    parameters = parameters_of(x, function, a=a, b=b)
    return typed_like(FUNCTIONS[function](x, *parameters), x)


@primitive
def activation_grad(
    grad: Value,
    x: Value,
    function: str,
    a: Value | float | None = None,
    b: Value | float | None = None,
) -> Value:
    """The gradient of `activation`'s input `x`, for any of its functions."""
    require_same_shape("x", x, "grad", grad)
    wide = [compute.widen(x)]
    (found,) = pull_back(lambda x: activation(x, function, a, b), wide, compute.widen(grad))
    return typed_like(found, grad)

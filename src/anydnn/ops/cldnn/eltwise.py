"""clDNN's elementwise primitives of several operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from anydnn.errors import ShapeError
from anydnn.graph import compute, operators
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops import elementwise, spatial
from anydnn.ops.choices import check_choice
from anydnn.ops.spatial import PerAxis

MODES: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operators.add,
    "sub": operators.subtract,
    "max": elementwise.maximum,
    "prod": operators.multiply,
    "div": partial(compute.elementwise, "divide"),
    "min": elementwise.minimum,
    "pow": operators.power,
    "mod": elementwise.fmod,
    "eq": operators.equal,
    "ne": operators.not_equal,
    "lt": operators.less,
    "le": operators.less_equal,
    "gt": operators.greater,
    "ge": operators.greater_equal,
    "logic_and": elementwise.logical_and,
    "logic_or": elementwise.logical_or,
}


def _strided(x: Value, stride: PerAxis) -> Value:
    steps = spatial.per_axis("a stride", stride, spatial.spatial_rank(x))
    return x[(..., *(slice(None, None, step) for step in steps))]


@primitive
def eltwise(
    operands: Sequence[Value],
    mode: str = "sum",
    coefficients: Sequence[float] | None = None,
    strides: Sequence[PerAxis] | None = None,
) -> Value:
    """Folds two or more operands from the left, with broadcasting.

    The modes are "sum", "sub", "prod", "div", "mod", "pow", "max" and "min", and, giving bools,
    "eq", "ne", "lt", "le", "gt", "ge", "logic_and" and "logic_or". "div" and "mod" follow C:
    integers divide toward zero, and a remainder has the dividend's sign. `coefficients` weights
    each term of a sum, and `strides` steps through each operand's spatial axes.
    """
    check_choice("mode", mode, MODES)
    if len(operands) < 2:
        raise ShapeError(f"there must be at least two operands, got {len(operands)}")
    for name, given in (("coefficients", coefficients), ("strides", strides)):
        if given is not None and len(given) != len(operands):
            raise ShapeError(f"{len(operands)} operands need as many {name}, got {given}")
    if strides is not None:
        operands = list(map(_strided, operands, strides))
    if coefficients is not None:
        if mode != "sum":
            raise ShapeError(f"only a sum takes coefficients, not {mode!r}")
        operands = [x * factor for x, factor in zip(operands, coefficients, strict=True)]
    return reduce(MODES[mode], operands)


@primitive
def select(a: Value, b: Value, mask: Value) -> Value:
    """a where the mask is not zero, and b elsewhere. The three broadcast."""
    return compute.select(mask, a, b)

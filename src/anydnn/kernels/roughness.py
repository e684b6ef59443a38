"""Where 16 bits hide the difference, exponentials take the hardware's own two instructions.

A driver's take dozens, with branches. In a product's epilogue they can cost more than the product.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from anydnn.expr import scalar
from anydnn.expr.scalar import Scalar, call
from anydnn.kernels.problems import GemmProblem, Problem, ReduceProblem, Store
from anydnn.tensor.dtype import HALVES, float32, is_float

_ZERO, _ONE, _TWO = (scalar.literal(x, float32) for x in range(3))
# Below this, tanh(x) is x to within 2e-5, and its formula has cancelled as much.
_NEARLY_LINEAR = scalar.literal(2.0**-7, float32)


def _beside_one(x: Scalar, function: str) -> Scalar | None:
    """The y of 1 + function(y)."""
    if x.kind == "call" and x.detail == "add" and _ONE in x.operands:
        other = x.operands[x.operands[0] == _ONE]
        if other.kind == "call" and other.detail == function:
            return other.operands[0]
    return None


def _tanh_plus_one(x: Scalar) -> Scalar:
    power = call("rough_exp", call("multiply", x, scalar.literal(-2, float32)))
    return call("multiply", _TWO, call("rough_reciprocal", call("add", _ONE, power)))


def rough(root: Scalar) -> Scalar:
    done: dict[Scalar, Scalar] = {}
    for x in scalar.operands_first([root]):
        operands = [done[y] for y in x.operands]
        function = x.detail if x.kind == "call" and x.dtype == float32 else None
        if function == "exp":
            done[x] = call("rough_exp", *operands)
        elif function == "erf_plus_one":
            (y,) = operands
            tail = call("rough_erfc", call("abs", y))
            done[x] = scalar.select(call("less", _ZERO, y), call("subtract", _TWO, tail), tail)
        elif function == "divide" and operands[0] == _ONE:
            done[x] = call("rough_reciprocal", operands[1])
        elif function == "divide" and _beside_one(x.operands[1], "exp"):
            done[x] = call("multiply", operands[0], call("rough_reciprocal", operands[1]))
        elif function and (inner := _beside_one(x, "tanh")):
            done[x] = _tanh_plus_one(done[inner])
        elif function == "tanh":
            (y,) = operands
            is_small = call("less", call("abs", y), _NEARLY_LINEAR)
            done[x] = scalar.select(is_small, y, call("subtract", _tanh_plus_one(y), _ONE))
        elif all(new is old for new, old in zip(operands, x.operands, strict=True)):
            done[x] = x
        else:
            done[x] = Scalar(x.kind, x.dtype, operands, x.indices, x.detail)
    return done[root]


def _roughly(stores: Iterable[Store]) -> tuple[Store, ...]:
    return tuple(store._replace(value=rough(store.value)) for store in stores)


def _are_narrow(stores: Iterable[Store]) -> bool:
    types = {store.buffer.dtype for store in stores if is_float(store.buffer.dtype)}
    return bool(types) and types <= set(HALVES)


def roughened(problem: Problem) -> Problem:
    """A sum counts as narrow if its terms are, since its own rounding comes later."""
    if isinstance(problem, ReduceProblem):
        loads = scalar.loads(reduction.term for reduction in problem.reductions)
        is_narrow = any(load.detail.dtype in HALVES for load in loads)
        if _are_narrow(problem.element_stores) if problem.element_stores else is_narrow:
            stages = tuple(
                tuple(replace(x, term=rough(x.term)) for x in stage) for stage in problem.stages
            )
            problem = replace(
                problem, stages=stages, element_stores=_roughly(problem.element_stores)
            )
    if not _are_narrow(problem.stores):
        return problem
    if isinstance(problem, GemmProblem):
        problem = replace(problem, block_sums=_roughly(problem.block_sums))
    return replace(problem, stores=_roughly(problem.stores))

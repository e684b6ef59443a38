"""The index simplifier against Python's own integers, and guards."""

import itertools
import operator
import random

import pytest

from anydnn.expr import index, size
from anydnn.expr.index import Coordinate, Symbol
from anydnn.expr.signature import SizeArgument, numbers_of

N = Symbol("n")
I, J = Coordinate("i", 4 * N.index), Coordinate("j", 6)  # noqa: E741


def _random_expression(draw, depth):
    """An expression, and a function that computes it with no simplifying at all."""
    if depth == 0:
        number = draw.randint(-7, 9)
        return draw.choice(
            [
                (I.index, lambda i, j, n: i),
                (J.index, lambda i, j, n: j),
                (N.index, lambda i, j, n: n),
                (number, lambda i, j, n: number),
            ]
        )
    left, of_left = _random_expression(draw, depth - 1)
    apply = draw.choice(
        [operator.add, operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    )
    if apply in (operator.add, operator.sub):
        right, of_right = _random_expression(draw, depth - 1)
    else:
        a, b = draw.choice(
            [(0, 2), (0, 3), (0, 4), (0, 6), (0, 12), (1, 0), (4, 0), (1, 1), (2, 2)]
        )
        right, of_right = a * N.index + b, lambda i, j, n: a * n + b
    return index.recombine(apply(left, right)), lambda *at: apply(of_left(*at), of_right(*at))


@pytest.mark.parametrize("seed", range(4))
def test_simplified_expressions_keep_their_values_and_bounds(seed):
    draw = random.Random(seed)
    for _ in range(100):
        expression, exact = _random_expression(draw, draw.randint(2, 4))
        for n in (1, 3):
            low, high = (index.substitute(bound, {N: n}) for bound in index.bounds(expression))
            for i, j in itertools.product({0, 1, 3, 4 * n - 1}, (0, 2, 5)):
                assert index.substitute(expression, {I: i, J: j, N: n}) == exact(i, j, n), (
                    expression
                )
                assert index.least(expression) <= exact(i, j, n)
                assert low <= exact(i, j, n) <= high, expression


@pytest.mark.parametrize(
    "shape", [(3, 1, 5, 8), (N.index, 7, 4), (2, N.index + 1, N.index, 3)], ids=str
)
def test_splitting_and_joining_an_index_leaves_nothing_to_compute(shape):
    flat = Coordinate("flat", index.product(shape)).index
    assert index.flatten(index.unflatten(flat, shape), shape) == flat
    at = tuple(index.coordinate(f"i{axis}", extent) for axis, extent in enumerate(shape))
    assert index.unflatten(index.flatten(at, shape), shape) == at


def test_only_what_cannot_be_proved_becomes_a_guard():
    scope = size.Scope()
    n, m = scope.symbol("n", 5), scope.symbol("m", 5)
    assert n * m * 6 // (2 * m) == 3 * n
    assert n + 1 > 1
    assert n != 0
    assert not scope.guards
    assert n == m
    assert n < 512
    assert [*range(m)] == [0, 1, 2, 3, 4]
    assert list(map(str, scope.guards)) == ["n == m", "511 >= n", "m == 5"]


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 640, 12345, 2**20 + 1, 2**30 - 1])
def test_multiply_and_shift_divides_exactly(divisor):
    multiplier, shift = numbers_of(
        [SizeArgument(N.index, role) for role in ("multiplier", "shift")], [divisor] * 2
    )
    assert multiplier < 2**32
    last_multiple = (2**31 - 1) // divisor * divisor
    for x in (0, divisor - 1, divisor, last_multiple - 1, last_multiple, 2**31 - 1):
        assert (2 * x * multiplier >> 32) >> shift == x // divisor

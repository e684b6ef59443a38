"""A mask's band, against the mask at every row and column."""

import math
from functools import reduce

import numpy as np
import pytest

from anydnn.expr import index, scalar
from anydnn.expr.functions import FUNCTIONS
from anydnn.expr.index import Coordinate
from anydnn.expr.scalar import call, select
from anydnn.kernels.bands import band_of
from anydnn.tensor.dtype import float32, int64

ROW, COLUMN = Coordinate("row", 12), Coordinate("column", 20)
PRODUCT = scalar.parameter("product", float32, [ROW.index, COLUMN.index])
HIDDEN = scalar.literal(-math.inf, float32)
QUERY, KEY = (scalar.from_index(x.index, int64) for x in (ROW, COLUMN))


def number(n):
    return scalar.literal(n, int64)


def everywhere(x):
    """(rows, columns)"""
    grid = dict(zip((ROW, COLUMN), np.indices((ROW.extent, COLUMN.extent)), strict=True))
    positions = [
        sum(weight * math.prod(grid[a] for a in atoms) for atoms, weight in index.terms_of(p))
        for p in x.indices
    ]
    operands = list(map(everywhere, x.operands))
    found = {
        "literal": lambda: x.detail,
        "parameter": lambda: 1,
        "index": lambda: positions[0],
        "holds": lambda: reduce(np.logical_and, (p >= 0 for p in positions)),
        "select": lambda: np.where(*operands),
        "call": lambda: FUNCTIONS[x.detail].numpy(*operands),
    }[x.kind]()
    return np.full(grid[ROW].shape, found, x.dtype)


def runs(score):
    """Where it may be seen, and where it is surely seen, by its band."""
    band, _, clear, extremes, _ = band_of(score, [PRODUCT], ROW, COLUMN)
    assert (clear, extremes) == (PRODUCT, [HIDDEN])
    (start, end, clear_start, clear_end), key = map(everywhere, band), everywhere(KEY)
    return (start <= key) & (key < end), (clear_start <= key) & (key < clear_end)


def random_condition(random, depth):
    if depth:
        function = ["and", "or", "not"][random.integers(3)]
        operands = (random_condition(random, depth - 1) for _ in range(1 + (function != "not")))
        return call(function, *operands)
    offset = int(random.integers(-8, 9))
    if random.integers(4) == 0:
        return scalar.holds([ROW.index - COLUMN.index + offset, COLUMN.index - 2])
    shift = number([offset, offset, offset, 2**63 - 9, 9 - 2**63][random.integers(5)])
    sides = [KEY, QUERY, call("subtract", QUERY, KEY), call("multiply", KEY, KEY), number(offset)]
    a, b = (sides[n] for n in random.integers(len(sides), size=2))
    return call(["less", "less_equal", "equal"][random.integers(3)], call("add", a, shift), b)


def test_a_band_never_contradicts_its_mask():
    random, narrowed = np.random.default_rng(0), 0
    for _ in range(400):
        choices = [PRODUCT, HIDDEN][:: random.choice([1, -1])]
        score = select(random_condition(random, random.integers(3)), *choices)
        if band_of(score, [PRODUCT], ROW, COLUMN):
            (outer, inner), is_seen = runs(score), everywhere(score) == 1
            assert (inner <= is_seen).all() and (is_seen <= outer).all(), score
            narrowed += not outer.all() and inner.any()
    assert narrowed > 30


@pytest.mark.parametrize("length", [5, 30])
def test_a_decoders_band_is_exact(length):
    place, end = call("add", QUERY, number(3)), number(length)
    is_near = call("less_equal", call("subtract", place, KEY), number(4))
    conditions = (
        call("less", KEY, end),
        call("less_equal", call("subtract", KEY, place), number(0)),
        call("or", is_near, call("less_equal", end, place)),
    )
    score = select(reduce(lambda a, b: call("and", a, b), conditions), PRODUCT, HIDDEN)
    for run in runs(score):
        assert (run == (everywhere(score) == 1)).all()


def test_padding_alone_is_no_band():
    score = select(call("less", KEY, number(7)), PRODUCT, HIDDEN)
    assert band_of(score, [PRODUCT], ROW, COLUMN) is None


@pytest.mark.parametrize("function", ["tanh", "sin"])
def test_a_hidden_score_is_bounded_only_if_it_is_monotonic(function):
    weight = call("exp", select(call("less", KEY, QUERY), PRODUCT, HIDDEN))
    found = band_of(call("multiply", weight, call(function, PRODUCT)), [PRODUCT], ROW, COLUMN)
    assert (found and found.products) == ([PRODUCT] if function == "tanh" else None)

"""The gradient of attention that a graph spells out."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import Case, noise
from tests.support.products import by_formula, wide


@pytest.mark.parametrize(("form", "launches"), [("plain", 4), ("zeroed", 4), ("dropped", 5)])
def test_the_rows_means_come_from_the_result_unless_weights_are_scaled(device, form, launches):
    case, (q, k, v, grad) = Case(), noise(4, 2, 3, 40, 16)
    factor = (noise(40, 40) > 0) * np.float32(2) if form == "dropped" else 1.0
    given = [*map(case.input, (q, k, v))]
    weights = ops.softmax(given[0] @ given[1].transpose(0, 1, 3, 2) * 0.25, -1)
    if form == "zeroed":
        weights = ops.where(weights != weights, 0, weights)
    if form == "dropped":
        weights = weights * case.input(factor)
    case.expect(result := weights @ given[2], by_formula(q, k, v, 0, factor), 1e-5)
    found = anydnn.grad(ops.sum(result * case.input(grad)), given)
    for value, wanted in zip(found, by_formula(q, k, v, 0, factor, wide(grad)), strict=True):
        case.expect(value, wanted, 1e-5)
    kernels = [x["kernel"] for x in case.check(device=device).plan()["kernels"]]
    assert sum(name.startswith("attention") for name in kernels) == launches

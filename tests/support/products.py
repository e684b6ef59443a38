"""What the tests of matrix products and of attention share."""

import numpy as np

from tests.support import Case, error, kernels_of, noise

# Operands are rounded before the reference sees them, so only the result's own rounding is left.
TOLERANCES = {"float32": 2e-6, "float16": 5e-4, "bfloat16": 4e-3, "float64": 1e-14}


def wide(array):
    return array.astype(np.float64)


def force(case, device, member, **parameters):
    network = case.check(device=device, kernels={"gemm": (member, parameters)})
    assert member in kernels_of(network)
    return network


def check_ragged_tiles(device, member, dtype, **parameters):
    """Tiles may overlap to avoid an edge, but not where an element would be added to twice."""
    a, b, rest = (noise(*shape, dtype=dtype) for shape in [(136, 64), (64, 264), (136, 264)])
    case, wanted = Case(), wide(a) @ wide(b) + wide(rest)
    case.expect(case.input(a) @ b + case.input(rest), wanted, TOLERANCES[dtype])
    total = case.topology.variable("total", rest)
    case.topology.update(total, case.input(a) @ b + total)
    assert (
        error(force(case, device, member, **parameters).read("total"), wanted) <= TOLERANCES[dtype]
    )


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def by_formula(q, k, v, bias=0.0, factor=1.0, grad=None):
    """softmax(q kᵀ / sqrt(depth) + bias) * factor @ v, and with `grad` the three gradients."""
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    scale = q.shape[-1] ** -0.5
    scores = q @ k.mT * scale + bias
    with np.errstate(invalid="ignore"):
        powers = np.exp(scores - scores.max(-1, keepdims=True))
    weights = np.nan_to_num(powers / powers.sum(-1, keepdims=True))
    if grad is None:
        return weights * factor @ v
    of_weights = grad @ v.mT * factor
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdims=True)) * scale
    return of_scores @ k, of_scores.mT @ q, (weights * factor).mT @ grad

"""What every GEMM member must compute, against float64 NumPy."""

import itertools

import numpy as np

import anydnn
from anydnn import ops
from tests.support import Case, convolve, error, noise
from tests.support.products import TOLERANCES, force, wide


def factor(case, array, transposed):
    """The array as a value whose contiguous axis is its last, or the one before."""
    if transposed:
        return case.input(array.swapaxes(-1, -2).copy()).transpose(0, 2, 1)
    return case.input(array)


def check_either_axis(device, member, dtype, m=67, n=45, k=131):
    case, a, b = Case(), noise(3, m, k, dtype=dtype), noise(3, k, n, dtype=dtype)
    for flips in itertools.product((False, True), repeat=2):
        product = factor(case, a, flips[0]) @ factor(case, b, flips[1])
        case.expect(product, wide(a) @ wide(b), TOLERANCES[dtype], name=str(flips))
    force(case, device, member)


def check_split_k(device, member, dtype, splits=3):
    case, a, b = Case(), noise(2, 72, 1608, dtype=dtype), noise(2, 1608, 40, dtype=dtype)
    bias = noise(40, dtype=dtype)
    product = factor(case, a, True) @ factor(case, b, False)
    case.expect(
        ops.relu(product + bias), np.maximum(wide(a) @ wide(b) + wide(bias), 0), TOLERANCES[dtype]
    )
    network = force(case, device, member, splits=splits)
    first, *later = (network.run(case.feed)["y 0"].tobytes() for _ in range(5))
    assert later == [first] * 4


def check_known_operands(device, member, dtype):
    case, tolerance = Case(), TOLERANCES[dtype]
    x, weights = noise(5, 19, 70, dtype=dtype), noise(70, 33, dtype=dtype)
    left, vector = noise(21, 19, dtype=dtype), noise(70, dtype=dtype)
    value = case.input(x)
    case.expect(value @ weights, wide(x) @ wide(weights), tolerance)
    case.expect(left @ value[0], wide(left) @ wide(x[0]), tolerance)
    case.expect(value @ vector, wide(x) @ wide(vector), tolerance)
    case.expect(case.input(vector) @ weights, wide(vector) @ wide(weights), tolerance)
    case.expect(abs(value) @ weights, np.abs(wide(x)) @ wide(weights), tolerance)
    force(case, device, member)


CONVOLUTIONS = [
    # input, weights, stride, padding, dilation, groups
    ((2, 64, 9, 11), (72, 64, 3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 1),
    ((3, 3, 23, 18), (20, 3, 7, 7), (2, 2), ((3, 3), (3, 3)), (1, 1), 1),
    ((1, 3, 8, 8), (5, 3, 3, 3), (2, 2), ((0, 1), (0, 1)), (1, 1), 1),
    ((2, 48, 13, 10), (30, 16, 3, 2), (2, 3), ((2, 0), (1, 3)), (2, 3), 3),
    ((2, 37, 7, 5), (19, 37, 1, 1), (2, 1), ((0, 0), (0, 0)), (1, 1), 1),
    ((2, 10, 41), (6, 5, 5), (3,), ((4, 2),), (2,), 2),
    ((1, 8, 5, 6, 7), (9, 8, 2, 3, 2), (1, 2, 1), ((1, 0), (1, 1), (0, 1)), (1, 1, 2), 1),
]


def check_convolutions(device, member, dtype):
    case = Case()
    for input_shape, weight_shape, stride, padding, dilation, groups in CONVOLUTIONS:
        x, weights = noise(*input_shape, dtype=dtype), noise(*weight_shape, dtype=dtype)
        y = ops.convolution(case.input(x), weights, None, stride, padding, dilation, groups)
        wanted = convolve(x, weights, stride, padding, dilation, groups)
        case.expect(y, wanted, TOLERANCES[dtype], name=str(weight_shape))
    force(case, device, member)


def check_changing_sizes(device, member, dtype):
    topology, weights = anydnn.Topology(), noise(96, 72, dtype=dtype)
    a, b = topology.input("a", ("b", "m", 96), dtype), topology.input("b", ("b", "n", 96), dtype)
    topology.output("rows", a @ weights)
    topology.output("scores", a @ b.transpose(0, 2, 1))
    topology.output("sums", a.transpose(0, 2, 1) @ a)
    network = anydnn.Network(topology, device=device, kernels={"gemm": member})
    for batch, m, n in [(2, 5, 7), (3, 70, 33), (1, 1, 1), (2, 257, 64), (9, 1500, 3)]:
        x, y = noise(batch, m, 96, dtype=dtype), noise(batch, n, 96, dtype=dtype, seed=1)
        results = network.run({"a": x, "b": y})
        x, y = wide(x), wide(y)
        for name, wanted in [("rows", x @ wide(weights)), ("scores", x @ y.mT), ("sums", x.mT @ x)]:
            assert error(results[name], wanted) <= TOLERANCES[dtype], (name, batch, m, n)
    assert network.stats.compilations == 2

"""Every GEMM member that a device can run, against float64 NumPy."""

import itertools

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.kernels.nvidia import tensor_cores
from anydnn.kernels.portable import gemm as portable
from tests.support import Case, convolve, error, members, noise, short_id
from tests.support.products import TOLERANCES, check_ragged_tiles, force, wide

each_member = pytest.mark.parametrize(
    ("device", "member", "dtype"),
    [
        (device, member, dtype)
        for device, member in members("gemm")
        for dtype in (["float16", "bfloat16"] if "mma" in member else ["float32"])
    ],
    ids=short_id,
)


def factor(case, array, transposed):
    """The array as a value whose contiguous axis is its last, or the one before."""
    if transposed:
        return case.input(array.swapaxes(-1, -2).copy()).transpose(0, 2, 1)
    return case.input(array)


@each_member
@pytest.mark.parametrize(("m", "n", "k"), [(136, 200, 328), (67, 45, 131)])
def test_each_operand_along_either_axis(device, member, dtype, m, n, k):
    case, a, b = Case(), noise(3, m, k, dtype=dtype), noise(3, k, n, dtype=dtype)
    for flips in itertools.product((False, True), repeat=2):
        product = factor(case, a, flips[0]) @ factor(case, b, flips[1])
        case.expect(product, wide(a) @ wide(b), TOLERANCES[dtype], name=str(flips))
    force(case, device, member)


@each_member
@pytest.mark.parametrize("splits", [3, 12])
def test_split_k_is_right_and_repeats_exactly(device, member, dtype, splits):
    case, a, b = Case(), noise(2, 72, 1608, dtype=dtype), noise(2, 1608, 40, dtype=dtype)
    bias = noise(40, dtype=dtype)
    product = factor(case, a, True) @ factor(case, b, False)
    case.expect(
        ops.relu(product + bias), np.maximum(wide(a) @ wide(b) + wide(bias), 0), TOLERANCES[dtype]
    )
    network = force(case, device, member, splits=splits)
    first, *later = (network.run(case.feed)["y 0"].tobytes() for _ in range(5))
    assert later == [first] * 4


@each_member
def test_known_operands_vectors_and_prologues(device, member, dtype):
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


@each_member
def test_convolutions(device, member, dtype):
    case = Case()
    for input_shape, weight_shape, stride, padding, dilation, groups in CONVOLUTIONS:
        x, weights = noise(*input_shape, dtype=dtype), noise(*weight_shape, dtype=dtype)
        y = ops.convolution(case.input(x), weights, None, stride, padding, dilation, groups)
        wanted = convolve(x, weights, stride, padding, dilation, groups)
        case.expect(y, wanted, TOLERANCES[dtype], name=str(weight_shape))
    force(case, device, member)


@each_member
def test_a_residual_and_an_update_in_place_on_ragged_tiles(device, member, dtype):
    check_ragged_tiles(device, member, dtype)


def _tiles(member):
    if member == "gemm_portable":
        return [dict(zip(portable.PARAMETERS, tile, strict=True)) for tile in portable.TILES]
    if member == "gemm_cpu":
        return [{"strip": 6, "rows": 54}, {"strip": 5, "rows": 100}]
    tiles = (tensor_cores.MmaGemm if member == "gemm_mma" else tensor_cores.WgmmaGemm).tiles
    return [dict(zip(tensor_cores.PARAMETERS, tile, strict=True)) for tile in tiles]


@each_member
def test_every_declared_tile(device, member, dtype):
    case, a, b = Case(), noise(300, 840, dtype=dtype), noise(840, 280, dtype=dtype)
    overrides = {}
    for tile in _tiles(member):
        case.expect(
            ops.matmul(case.input(a), b, name=str(tile)),
            wide(a) @ wide(b),
            TOLERANCES[dtype],
            str(tile),
        )
        overrides[str(tile)] = member, tile
    case.check(device=device, kernels=overrides)


@each_member
def test_sizes_that_change(device, member, dtype):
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


@pytest.mark.parametrize("portable", [False, True])
def test_other_types(each_device, portable):
    case, random = Case(), np.random.default_rng(0)
    floats = ["float16", "bfloat16", *["float64"] * each_device.target.float64]
    for dtype in floats:
        a, b = noise(37, 50, dtype=dtype), noise(50, 21, dtype=dtype)
        case.expect(case.input(a) @ b, wide(a) @ wide(b), TOLERANCES[dtype], dtype)
    for dtype in ("int32", "int64", "uint8"):
        a, b = (random.integers(0, 100, shape).astype(dtype) for shape in [(37, 50), (50, 21)])
        case.expect(case.input(a) @ case.input(b), a @ b, 0, dtype)
    case.check(device=each_device, portable=portable)


def test_a_member_that_cannot_serve_says_why(device):
    case = Case()
    case.expect(case.input(noise(4, 4)) @ noise(4, 4), 0)
    with pytest.raises(anydnn.UnsupportedError, match=r"matmul.*gemm_mma refused"):
        case.check(device=device, kernels={"gemm": "gemm_mma"})
    with pytest.raises(anydnn.InputError, match="not one of"):
        case.check(device=device, kernels={"gemm": "gemm_fastest"})


@pytest.mark.parametrize(("device", "member"), list(members("gemm")), ids=short_id)
def test_batch_statistics_after_a_convolution(device, member, **parameters):
    case, x, weights = (
        Case(),
        noise(3, 16, 16, 12, dtype="float16"),
        noise(72, 16, 3, 3, dtype="float16"),
    )
    y = ops.convolution(
        case.input(x.astype("f"), format="byxf"), weights.astype("f"), noise(72), padding=1
    )
    wanted = convolve(x, weights, (1, 1), [(1, 1)] * 2, (1, 1), 1) + noise(72)[:, None, None]
    norm, axes = ops.batch_norm_training(y), (0, 2, 3)
    case.expect(norm.mean, wanted.mean(axes), 1e-4)
    case.expect(norm.variance, wanted.var(axes), 1e-4)
    centred = wanted - wanted.mean(axes, keepdims=True)
    case.expect(norm.output, centred / centred.std(axes, keepdims=True), 1e-3)
    network = case.check(device=device, precision="float16", kernels={"gemm": (member, parameters)})
    (product,) = (kernel for kernel in network.plan()["kernels"] if kernel["kernel"] == member)
    assert ("store_sums_" in product["source"]) == ("mma" in member)


@pytest.mark.parametrize("precision", [None, "float16"])
def test_products_with_vectors(each_device, precision):
    t, weights = anydnn.Topology(), noise(300, 70, dtype="float16").astype("f")
    x, matrix = t.input("x", ("m", 300)), t.input("matrix", (2, 33, 300))
    t.output("rows", ops.relu(x @ weights), None)
    t.output("columns", matrix @ weights[:, 0])
    network = anydnn.Network(
        t, device=each_device, portable=each_device.kind == "cpu", precision=precision, profile=True
    )
    for m in (1, 40, 2, 3, 1):
        feed = {"x": noise(m, 300), "matrix": noise(2, 33, 300)}
        results, tolerance = network.run(feed), 1e-3 if precision else 1e-6
        assert error(results["rows"], np.maximum(wide(feed["x"]) @ weights, 0)) < tolerance
        assert error(results["columns"], wide(feed["matrix"]) @ weights[:, 0]) < tolerance
        assert [launch["kernel"] for launch in network.profile()].count("gemv") == 1 + (m <= 2)


@pytest.mark.large
def test_sums_in_the_epilogue_of_emulated_tensor_cores(emulated):
    test_batch_statistics_after_a_convolution(emulated, "gemm_mma", rows=128, columns=64)

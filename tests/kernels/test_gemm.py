"""Every GEMM member that a device can run, against float64 NumPy."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.kernels.nvidia import tensor_cores
from anydnn.kernels.portable import gemm as portable
from tests.support import Case, convolve, error, gemm_cases, members, noise, short_id
from tests.support.products import TOLERANCES, check_ragged_tiles, wide

each_member = pytest.mark.parametrize(
    ("device", "member", "dtype"),
    [
        (device, member, dtype)
        for device, member in members("gemm")
        for dtype in (["float16", "bfloat16"] if "mma" in member else ["float32"])
    ],
    ids=short_id,
)


@each_member
@pytest.mark.parametrize(("m", "n", "k"), [(136, 200, 328), (67, 45, 131)])
def test_each_operand_along_either_axis(device, member, dtype, m, n, k):
    gemm_cases.check_either_axis(device, member, dtype, m, n, k)


@each_member
@pytest.mark.parametrize("splits", [3, 12])
def test_split_k_is_right_and_repeats_exactly(device, member, dtype, splits):
    gemm_cases.check_split_k(device, member, dtype, splits)


@each_member
def test_known_operands_vectors_and_prologues(device, member, dtype):
    gemm_cases.check_known_operands(device, member, dtype)


@each_member
def test_left_operands_that_are_views_of_a_matrix(device, member, dtype):
    case, a, b = Case(), noise(2, 70, 256, dtype=dtype), noise(224, 48, dtype=dtype)
    views = {
        "every other row": np.s_[:, 1::2, 32:],
        "rows backwards": np.s_[:, ::-1, :224],
        "off a vector's start": np.s_[0, :, 3:227],
        "some rows of each matrix": np.s_[:, 5:44, 16:240],
    }
    for name, view in views.items():
        product = ops.matmul(case.input(a)[view], b)
        case.expect(product, wide(a[view]) @ wide(b), TOLERANCES[dtype], name)
    case.check(device=device, kernels={"gemm": member})


def test_a_template_that_is_forced_on_one_product_spares_another_of_the_same_input():
    device = anydnn.runtime.select_device("cpu")
    case, a = Case(), noise(70, 64)
    x = case.input(a)
    for name, b in (("first", noise(64, 48)), ("second", noise(64, 40))):
        case.expect(ops.matmul(x, b, name=name), wide(a) @ wide(b))
    nodes = case.check(device=device, kernels={"first": "gemm_portable"}).describe()
    assert [x["id"] for x in nodes if x["implementation"] == "gemm_portable"] == ["first"]


@each_member
def test_convolutions(device, member, dtype):
    gemm_cases.check_convolutions(device, member, dtype)


@each_member
def test_sizes_that_change(device, member, dtype):
    gemm_cases.check_changing_sizes(device, member, dtype)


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


def test_splits_that_would_give_wrong_numbers_are_refused(pretended):
    with pytest.raises(anydnn.UnsupportedError, match="cannot sum over rows with 9 splits"):
        test_batch_statistics_after_a_convolution(pretended, "gemm_mma", splits=9)
    case = Case()
    case.expect(ops.softmax(case.input(np.zeros((4, 300), "f")), -1), np.full((4, 300), 1 / 300))
    with pytest.raises(anydnn.UnsupportedError, match="row cannot split"):
        case.check(device=pretended, kernels={"reduce": ("row", {"splits": 2})})


@pytest.mark.parametrize("splits", [0, -1, 1.5, "2"])
def test_splits_are_a_whole_number(device, splits):
    with pytest.raises(anydnn.InputError, match="splits must be a whole number from 1"):
        test_batch_statistics_after_a_convolution(device, "gemm_portable", splits=splits)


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

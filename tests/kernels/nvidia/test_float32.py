"""float32 on tensor cores, against float64 NumPy."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.kernels.nvidia import float32
from anydnn.kernels.nvidia.tensor_cores import PARAMETERS
from anydnn.target import Target
from tests.support import Case, convolve, error, gemm_cases, kernels_of, noise
from tests.support.products import TOLERANCES, check_ragged_tiles, force, integers, wide

SPLIT = "gemm_wgmma_split"
each_form = pytest.mark.parametrize("form", ["pipeline", "copy_engine"])


@pytest.fixture
def hopper(device):
    if not device.target.matrix_instruction("wgmma"):
        pytest.skip("it needs a GPU with wgmma")
    return device


def products_of(network):
    return [name for name in kernels_of(network) if name.startswith("gemm")]


def product(a, b, device, **options):
    topology = anydnn.Topology()
    topology.output("y", topology.input("a", a.shape) @ b)
    network = anydnn.Network(topology, device=device, **options)
    return network.run({"a": a})["y"], products_of(network)


def as_tf32(x):
    mantissa, exponent = np.frexp(wide(x))
    return np.ldexp(np.rint(mantissa * 2**11), exponent - 11)


CHECKS = [
    gemm_cases.check_either_axis,
    gemm_cases.check_split_k,
    gemm_cases.check_known_operands,
    gemm_cases.check_convolutions,
    gemm_cases.check_changing_sizes,
    check_ragged_tiles,
]


@pytest.mark.parametrize("check", CHECKS)
def test_split_numbers_pass_the_tests_of_float32(hopper, check):
    check(hopper, SPLIT, "float32")


@pytest.mark.parametrize("check", CHECKS)
def test_tf32_passes_them_with_the_tolerance_of_its_11_bits(hopper, check, monkeypatch):
    monkeypatch.setitem(TOLERANCES, "float32", TOLERANCES["float16"])
    check(hopper, "gemm_wgmma_tf32", "float32")


@pytest.mark.parametrize(
    ("member", "tolerance"), [(float32.WgmmaSplit, 5e-7), (float32.WgmmaTf32, 4e-4)]
)
def test_every_tile(hopper, member, tolerance):
    case, a, b, kernels = Case(), noise(300, 840), noise(840, 288), {}
    for tile in member.tiles + member.engine_tiles + member.large_tiles:
        case.expect(ops.matmul(case.input(a), b, name=str(tile)), wide(a) @ wide(b), tolerance)
        kernels[str(tile)] = member.name, dict(zip(PARAMETERS, tile, strict=True))
    case.check(device=hopper, kernels=kernels)


def _spread(shape, decades, *axes):
    sizes = [n if axis in axes else 1 for axis, n in enumerate(shape)]
    return (
        noise(*shape) * 10 ** np.random.default_rng(sizes).uniform(-decades, decades, sizes)
    ).astype("f")


FACTORS = {
    "normal": lambda m, k, n: (noise(m, k), noise(k, n)),
    "positive": lambda m, k, n: (abs(noise(m, k)), abs(noise(k, n))),
    "rectified": lambda m, k, n: (np.maximum(noise(m, k), 0), noise(k, n)),
    "tiny by huge": lambda m, k, n: (noise(m, k) * 1e-30, noise(k, n) * 1e30),
    "huge by tiny": lambda m, k, n: (noise(m, k) * 1e37, noise(k, n) * 1e-30),
    "least normal by huge": lambda m, k, n: (noise(m, k) * 2e-38, noise(k, n) * 1e20),
    "huge by subnormal": lambda m, k, n: (noise(m, k) * 1e20, noise(k, n) * 1e-42),
    "subnormal results": lambda m, k, n: (noise(m, k) * 1e-20, noise(k, n) * 1e-21),
    "huge results": lambda m, k, n: (noise(m, k) * 1e12, noise(k, n) * 1e12),
    "where scaling overflows": lambda m, k, n: (
        noise(m, k) * 1e-30,
        np.where(noise(k, n) > 2.5, 2.0**105, 2.0**70).astype("f")
        * (1 + noise(k, n, seed=1) / 1e4),
    ),
    "rows and columns apart": lambda m, k, n: (_spread((m, k), 15, 0), _spread((k, n), 15, 1)),
    "terms apart": lambda m, k, n: (_spread((m, k), 15, 1), noise(k, n)),
    "elements apart": lambda m, k, n: (_spread((m, k), 8, 0, 1), _spread((k, n), 8, 0, 1)),
}


@pytest.mark.parametrize("k", [32, 256, 4096])
@pytest.mark.parametrize("kind", FACTORS)
@each_form
def test_the_split_errs_at_most_four_times_as_much_as_float32_arithmetic(hopper, form, kind, k):
    a, b = FACTORS[kind](512, k, 256)
    exact, scale = wide(a) @ wide(b), np.sqrt(wide(a) ** 2 @ wide(b) ** 2)
    ours, kernels = product(a, b, hopper, kernels={"gemm": (SPLIT, {"form": form})})
    plain, _ = product(a, b, hopper, portable=True)
    errors = [np.sqrt(np.mean(((x - exact) / scale) ** 2)) for x in (ours, plain)]
    print(form, kind, k, *errors)
    assert kernels == [SPLIT]
    assert errors[0] <= 4 * errors[1]


@pytest.mark.parametrize("width", [64, 512])
@each_form
def test_nor_does_its_error_mount_up_over_fifty_layers(hopper, form, width):
    topology, x = anydnn.Topology(), noise(256, width)
    y, exact = topology.input("x", x.shape), wide(x)
    for seed in range(50):
        weights = noise(width, width, seed=seed + 1) * np.float32(2 / width) ** 0.5
        y, exact = ops.relu(y @ weights), np.maximum(exact @ wide(weights), 0)
    topology.output("y", y)
    ours = anydnn.Network(topology, device=hopper, kernels={"gemm": (SPLIT, {"form": form})})
    plain = anydnn.Network(topology, device=hopper, portable=True)
    errors = [error(network.run({"x": x})["y"], exact) for network in (ours, plain)]
    print("layers", form, width, *errors)
    assert products_of(ours) == [SPLIT]
    assert errors[0] <= 4 * errors[1]


@pytest.mark.parametrize("splits", [1, 4])
def test_the_copy_engine_takes_windows_and_any_right_operand(hopper, splits):
    case, x, w = Case(), noise(9, 21, 19, 36), noise(70, 36, 3, 3)
    x[1, 0, 0, 0] = 1e35  # Its neighbours are summed again.
    y = ops.convolution(case.input(x).transpose(0, 3, 1, 2), w, None, 1, 1)
    wanted = convolve(x.transpose(0, 3, 1, 2), w, (1, 1), ((1, 1), (1, 1)), (1, 1), 1)
    sizes = np.maximum(abs(wanted), 100).astype("f")
    case.expect(y / case.input(sizes), wanted / sizes, 2e-6)
    a, b = noise(700, 300), noise(300, 192)
    for right in (case.input(b), case.input(b.T.copy()).T):
        case.expect(case.input(a) @ right, wide(a) @ wide(b), 5e-7)
    force(case, hopper, SPLIT, form="copy_engine", rows=128, columns=64, splits=splits)


def test_whole_numbers_stay_exact(hopper):
    a, b = integers("uint8", 200, 256).astype("f"), integers("uint8", 256, 96).astype("f")
    got, kernels = product(a, b, hopper)
    assert kernels == [SPLIT]
    np.testing.assert_array_equal(got, wide(a) @ wide(b))


@pytest.mark.parametrize("member", [SPLIT, "gemm_wgmma_tf32"])
@pytest.mark.parametrize("splits", [1, 2])
@each_form
def test_infinities_and_nans_reach_just_their_outputs(hopper, form, splits, member):
    a, b = noise(200, 64) * 1e4, noise(64, 96) * 1e4
    a[:50], b[:, :20] = np.rint(a[:50] / 1e4), np.rint(b[:, :20] / 1e4)  # With zeros, and no rests.
    a[3, 5], a[70, 5], a[80, 9], b[5, 7], b[11, 30], b[12, 40] = [np.inf, -np.inf, np.nan] * 2
    is_rounded_by_the_engine = form == "copy_engine" and member != SPLIT
    largest = float.fromhex("0x1.ffcp127") if is_rounded_by_the_engine else np.finfo("f").max
    a[90], a[90, 0], b[0] = 0, largest, noise(96) / 8
    with np.errstate(invalid="ignore"):
        wanted = (wide(a)[:, :, None] * wide(b)).sum(1)
    forced = {"gemm": (member, {"form": form, "splits": splits})}
    got, kernels = product(a, b, hopper, kernels=forced)
    assert kernels == [member]
    is_finite = np.isfinite(wanted)
    np.testing.assert_array_equal(np.where(is_finite, 0, got), np.where(is_finite, 0, wanted))
    for rows in (slice(90), slice(90, 91), slice(91, None)):
        kept = is_finite[rows]
        assert error(got[rows][kept], wanted[rows][kept]) < (5e-7 if member == SPLIT else 1e-3)


@each_form
def test_tf32_rounds_to_nearest(hopper, form):
    """Cut off, as by the tensor cores alone, positive factors would come out 7e-4 low."""
    case, a, b = Case(), abs(noise(300, 256)), abs(noise(256, 160))
    case.expect(case.input(a) @ b, as_tf32(a) @ as_tf32(b), 1e-5)
    force(case, hopper, "gemm_wgmma_tf32", form=form)


def test_tf32_on_cards_without_wgmma(cores):
    case, a, b = Case(), abs(noise(70, 72)), abs(noise(72, 40))
    case.expect(case.input(a) @ b, as_tf32(a) @ as_tf32(b), 1e-5)
    case.expect(case.input(a.T.copy()).T @ case.input(b), as_tf32(a) @ as_tf32(b), 1e-5)
    force(case, cores[0], "gemm_mma_tf32", rows=64, columns=64, stages=3)


def test_a_convolution_has_its_factors_rounded_beforehand(device, monkeypatch):
    """With that done, any device's product is the one of tensor cores."""
    monkeypatch.setattr(Target, "multiplies_tf32", True)
    case, x, w = Case(), noise(2, 64, 9, 9), noise(40, 64, 3, 3)
    y = ops.convolution(ops.relu(case.input(x)), w, None, 1, 1)
    rounded = (((y.view("u4") + 0x1000) >> 13 << 13).view("f") for y in (np.maximum(x, 0), w))
    case.expect(y, convolve(*rounded, (1, 1), ((1, 1), (1, 1)), (1, 1), 1), 5e-6)
    case.check(device=device, precision="tf32")


def planned(device, rows, depth, **options):
    topology = anydnn.Topology()
    topology.output(
        "y", ops.matmul(topology.input("a", (rows, depth)), noise(depth, 256), name="p")
    )
    return products_of(anydnn.Network(topology, device=device, **options))


def test_tf32_serves_only_where_it_is_asked_for(pretended):
    assert planned(pretended, 4096, 512) == [SPLIT]
    assert planned(pretended, 4096, 512, precision="tf32") == ["gemm_wgmma_tf32"]
    assert planned(pretended, 4096, 512, precision="tf32", keep_float32=["p"]) == [SPLIT]
    assert planned(pretended, 4096, 512, precision="tf32", portable=True) == ["gemm_portable"]
    assert planned(pretended, 4096, 8) == ["gemm_portable"]


def test_tf32_changes_nothing_without_tensor_cores(device):
    a, b = noise(40, 64), noise(64, 48)
    got, _ = product(a, b, device, precision="tf32", portable=True)
    np.testing.assert_array_equal(got, product(a, b, device, portable=True)[0])

"""The form of gemm_wgmma that the copy engine feeds. Without sm_90, only its plans are checked."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.kernels.nvidia import copy_engine
from anydnn.kernels.nvidia.tensor_cores import PARAMETERS
from anydnn.network.tuning import Tuner
from tests.support import Case, convolve, error, noise
from tests.support.products import TOLERANCES, by_formula, check_ragged_tiles, force, integers, wide

FORCED = {"gemm": ("gemm_wgmma", {"threads": copy_engine.THREADS})}

TILES = [dict(zip(PARAMETERS, tile, strict=True)) for tile in copy_engine.TILES]
FOR_MATRICES = TILES + [dict(zip(PARAMETERS, x, strict=True)) for x in copy_engine.LARGE_TILES]
FOR_ANY_OPERANDS = [tile for tile in FOR_MATRICES if tile["columns"] % 64 == 0]
each_tile = pytest.mark.parametrize("tile", FOR_ANY_OPERANDS, ids=str)


@pytest.fixture
def hopper(device):
    if not device.target.copy_engine:
        pytest.skip("it needs an NVIDIA GPU of sm_90")
    return device


def copying(network):
    """For each launch, whether the copy engine feeds it."""
    return ["make_map" in kernel["source"] for kernel in network.plan()["kernels"]]


def gathering(network):
    """For each launch, whether the copy engine leaves its left operand to threads."""
    return ["#define GATHERS 1" in kernel["source"] for kernel in network.plan()["kernels"]]


@pytest.mark.parametrize("tile", FOR_MATRICES, ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(72, 40, 24), (4104, 2080, 456)])
def test_each_tile_with_weights(hopper, tile, m, n, k):
    """float32 results are stored in runs of four."""
    case, a, b, rest = Case(), noise(m, k, dtype="f2"), noise(k, n, dtype="f2"), noise(m, n)
    case.expect(case.input(a) @ b, wide(a) @ wide(b), TOLERANCES["float16"])
    wanted = wide(a) @ wide(b) + rest
    case.expect((case.input(a) @ b).astype("f") + case.input(rest), wanted, TOLERANCES["float16"])
    assert all(copying(force(case, hopper, "gemm_wgmma", **tile)))


def test_an_operand_whose_rows_are_permuted_is_stored_as_a_matrix(pretended):
    t = anydnn.Topology()
    x = ops.relu(t.input("x", (32, 200, 1024), "float16"))
    t.output("x again", x)
    t.output("y", x.transpose(1, 0, 2).reshape(6400, 1024) @ noise(1024, 1024, dtype="float16"))
    assert copying(anydnn.Network(t, device=pretended)) == [False, True]


def small_product():
    t = anydnn.Topology()
    t.output("y", t.input("x", (128, 64), "float16") @ t.input("w", (64, 64), "float16"))
    return t


@pytest.mark.parametrize("parameters", [{"form": "copy_engine"}, {"threads": 384}], ids=str)
def test_it_is_forced_by_its_name_or_its_threads(pretended, parameters):
    assert copying(anydnn.Network(small_product(), device=pretended)) == [False]
    forced = {"gemm": ("gemm_wgmma", parameters)}
    assert copying(anydnn.Network(small_product(), device=pretended, kernels=forced)) == [True]


def test_a_tuned_choice_that_names_no_form_still_takes_it(pretended, monkeypatch):
    tile = {"rows": 128, "columns": 64, "threads": 384, "stages": 8, "in_flight": 1}
    saved = "gemm_wgmma", tile | {"splits": 1, "persistent": True}
    monkeypatch.setattr(Tuner, "lookup", lambda self, key: saved)
    assert copying(anydnn.Network(small_product(), device=pretended)) == [True]


@pytest.mark.parametrize(
    ("view", "is_plain"),
    [
        (lambda x: x[:, :1024], True),
        (lambda x: x[1::2, 8:1032], True),
        (lambda x: x[:1024].T, True),
        (lambda x: x[:, 4:1028], False),
        (lambda x: x[:, ::2], False),
        (lambda x: ops.flip(x, 0)[:, :1024], False),
        (lambda x: x.reshape(-1)[: 8000 * 1028].reshape(8000, 1028)[:, :1024], False),
        (lambda x: ops.pad(x[:, :1016], [(0, 0), (0, 8)]), False),
    ],
)
def test_only_aligned_lines_at_a_fixed_pitch_are_copied(pretended, view, is_plain):
    t = anydnn.Topology()
    t.output("y", view(t.input("x", (8192, 2048), "float16")) @ t.input("w", (1024, 2048), "f2"))
    network = anydnn.Network(t, device=pretended)
    assert (any(copying(network)) and not any(gathering(network))) == is_plain
    pretended.target = replace(pretended.target, copy_engine=False)
    assert not any(copying(anydnn.Network(t, device=pretended)))


@pytest.mark.parametrize("has_residual", [False, True])
def test_many_rows_that_change_are_copied(pretended, has_residual):
    t = anydnn.Topology()
    x = t.input("x", ("rows", 256), "float16")
    y = x @ noise(256, 256, dtype="float16")
    t.output("y", y + x if has_residual else y)
    network = anydnn.Network(t, device=pretended)
    for rows in (50_000, 60_000):
        network.prepare({"x": (rows, 256)})
    assert any(copying(network))


def attention_and_projection(batch):
    case, weights = Case(), noise(256, 256, dtype="float16")
    arrays = [noise(batch, 4, 197, 64, dtype="float16", seed=n) for n in range(3)]
    heads = ops.scaled_dot_product_attention(*map(case.input, arrays))
    wanted = by_formula(*arrays).transpose(0, 2, 1, 3).reshape(-1, 256) @ wide(weights)
    case.expect(heads.transpose(0, 2, 1, 3).reshape(-1, 256) @ weights, wanted, 2e-3)
    return case


def test_joining_heads_takes_no_launch(pretended):
    topology = attention_and_projection(2).topology
    assert copying(anydnn.Network(topology, device=pretended, kernels=FORCED)) == [False, True]


def test_joined_heads_are_right(device, monkeypatch):
    """On any device: it is only a layout."""
    monkeypatch.setattr(device, "target", replace(device.target, copy_engine=True))
    attention_and_projection(3).check(device=device)


@each_tile
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"), [(72, 40, 24, "float16"), (4104, 2080, 456, "bfloat16")]
)
def test_each_operand_along_either_axis(hopper, tile, m, n, k, dtype):
    case, a, b = Case(), noise(m, k, dtype=dtype), noise(k, n, dtype=dtype, seed=1)
    for left in (case.input(a), case.input(a.T.copy()).T):
        for right in (case.input(b), case.input(b.T.copy()).T):
            case.expect(left @ right, wide(a) @ wide(b), TOLERANCES[dtype])
    assert all(copying(force(case, hopper, "gemm_wgmma", **tile)))


@each_tile
def test_nothing_beyond_a_slice_is_read(hopper, tile):
    case, whole = Case(), np.full((2 * 1111, 128), np.nan, np.float16)
    a, b = noise(1111, 77, dtype="float16"), noise(77, 301, dtype="float16")
    whole[1::2, 16:93] = a
    case.expect(case.input(whole)[1::2, 16:93] @ b, wide(a) @ wide(b), TOLERANCES["float16"])
    a, b = integers("uint8", 3001, 400), integers("int8", 400, 1003)
    for columns in (b, b[:, :992]):
        wanted = a.astype(float) @ columns
        case.expect(ops.integer_matmul(case.input(a), columns), wanted, 0)
    assert all(copying(force(case, hopper, "gemm_wgmma", **tile)))


@each_tile
def test_epilogues(hopper, tile):
    check_ragged_tiles(hopper, "gemm_wgmma", "float16", **tile)
    case, a, b = Case(), noise(64 * 601, 136, dtype="float16"), noise(136, 328, dtype="float16")
    y, wanted = case.input(a.astype("f")) @ b.astype("f") + 1, wide(a) @ wide(b) + 1
    case.expect(y, wanted, 1e-3)
    case.expect(ops.sum(y, 0), wanted.sum(0), 1e-3)
    case.expect(ops.sum(y * y, 0), (wanted**2).sum(0), 1e-3)
    network = case.check(device=hopper, precision="float16", kernels={"gemm": ("gemm_wgmma", tile)})
    assert any("store_sums_" in kernel["source"] for kernel in network.plan()["kernels"])


def test_products_in_turn_repeat_exactly_as_sizes_change(hopper):
    """Each writes its maps where the one before had others."""
    widths, t = (256, 1024, 72, 512, 256), anydnn.Topology()
    weights = [noise(*shape, dtype="float16") / 16 for shape in pairwise(widths)]
    y = t.input("x", ("rows", 256), "float16")
    for matrix in weights:
        y = ops.tanh(y @ matrix)
    t.output("y", y)
    network = anydnn.Network(t, device=hopper, kernels=FORCED)
    for rows in (300, 20_000, 1, 4097):
        wanted = x = noise(rows, 256, dtype="float16")
        for matrix in weights:
            wanted = np.tanh(wide(wanted) @ wide(matrix))
        feed = {"x": anydnn.to_device(x, hopper)}
        first, *others = [network.run(feed)["y"] for _ in range(100)]
        assert error(first.numpy(), wanted) <= 2e-3
        assert {y.numpy().tobytes() for y in others} == {first.numpy().tobytes()}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "uint8"])
def test_a_large_product_takes_it_and_passes_the_self_check(hopper, dtype):
    case = Case()
    if "int" in dtype:
        a, b = integers(dtype, 8192, 1024), integers("int8", 1024, 1024)
        case.expect(ops.integer_matmul(case.input(a), b), wide(a) @ wide(b), 0)
    else:
        a, b = noise(8192, 1024, dtype=dtype), noise(1024, 1024, dtype=dtype)
        case.expect(case.input(a) @ b, wide(a) @ wide(b), TOLERANCES[dtype])
    assert copying(case.check(device=hopper)) == [True]


@pytest.mark.parametrize("seed", range(4))
def test_random_slices_of_any_size(hopper, seed):
    random, case, overrides = np.random.default_rng(seed), Case(), {}

    def among_nans(x):
        if random.integers(2):
            return among_nans(x.T).T
        top, left = 8 * random.integers(3, size=2)
        whole = np.full((top + len(x) + 1, left + x.shape[1] // 8 * 8 + 8), np.nan, x.dtype)
        part = slice(int(top), int(top) + len(x)), slice(int(left), int(left) + x.shape[1])
        whole[part] = x
        return case.input(whole)[part]

    for name in map(str, range(10)):
        m, n, k = random.choice([2, 7, 32, 63, 64, 65, 129, 200, 512, 1000, 2049], 3).tolist()
        a, b = noise(m, k, dtype="float16"), noise(k, n, dtype="float16", seed=1)
        y = ops.matmul(among_nans(a), among_nans(b), name=name)
        case.expect(y, wide(a) @ wide(b), TOLERANCES["float16"], f"{m} x {n} x {k}")
        overrides[name] = "gemm_wgmma", FOR_ANY_OPERANDS[random.integers(len(FOR_ANY_OPERANDS))]
    assert sum(copying(case.check(device=hopper, kernels=overrides))) == 10


def convolution_case(dtype, batch=9):
    case, x, w = Case(), noise(batch, 72, 21, 19, dtype=dtype), noise(96, 72, 3, 3, dtype=dtype)
    channels_last = case.input(np.ascontiguousarray(x.transpose(0, 2, 3, 1))).transpose(0, 3, 1, 2)
    for stride, dilation in ((1, 1), (2, 3)):
        y = ops.convolution(channels_last, w, None, stride, 1, dilation)
        wanted = convolve(x, w, (stride,) * 2, ((1, 1),) * 2, (dilation,) * 2, 1)
        case.expect(y, wanted, TOLERANCES[dtype])
    return case


def test_threads_gather_a_convolutions_windows(pretended):
    network = anydnn.Network(convolution_case("float16").topology, device=pretended, kernels=FORCED)
    assert gathering(network) == [True, True]


@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.parametrize("splits", [1, 4])
def test_each_tile_with_windows(hopper, tile, splits):
    network = force(convolution_case("float16"), hopper, "gemm_wgmma", **tile, splits=splits)
    assert gathering(network) == [True, True]


@pytest.mark.parametrize("tile", [TILES[0], TILES[2], TILES[-1], FOR_MATRICES[-2]], ids=str)
@pytest.mark.parametrize(
    ("dtype", "k", "splits"), [("float16", 840, 4), ("float16", 72, 3), ("int8", 1040, 2)]
)
def test_tiles_that_are_cut_are_right_and_repeat_exactly(hopper, tile, dtype, k, splits):
    """The rows make fewer tiles than there are groups, exactly as many, and several rounds."""
    numbers = integers if dtype == "int8" else lambda dtype, *shape: noise(*shape, dtype=dtype)
    t, weights = anydnn.Topology(), numbers(dtype, k, tile["columns"])
    x = t.input("x", ("rows", k), dtype)
    t.output("y", ops.integer_matmul(x, weights) if dtype == "int8" else x @ weights)
    forced = {"gemm": ("gemm_wgmma", {**tile, "splits": splits})}
    network = anydnn.Network(t, device=hopper, kernels=forced)
    one_round = hopper.target.compute_units * tile["rows"]
    for rows in (one_round + 1, 1, 700, one_round * 2 // 3, one_round, 3 * one_round + 999):
        x = numbers(dtype, rows, k)
        feed = {"x": anydnn.to_device(x, hopper)}
        first, *others = [network.run(feed)["y"].numpy() for _ in range(10)]
        assert error(first, wide(x) @ wide(weights)) <= TOLERANCES.get(dtype, 0), rows
        assert {y.tobytes() for y in others} == {first.tobytes()}


def overlapping_case(shape, taps, padding, dtype="float16", **options):
    """`shape` has its features last."""
    case, x, w = Case(), noise(*shape, dtype=dtype), noise(96, shape[-1], *taps, dtype=dtype)
    order, ones = (0, x.ndim - 1, *range(1, x.ndim - 1)), (1,) * len(taps)
    stride, dilation = options.get("stride", ones), options.get("dilation", ones)
    y = ops.convolution(case.input(x).transpose(*order), w, None, stride, padding, dilation)
    wanted = convolve(x.transpose(order), w, stride, padding, dilation, 1)
    rest = noise(*np.moveaxis(wanted, 1, -1).shape, dtype=dtype)
    y, wanted = y + case.input(rest).transpose(*order), wanted + wide(rest).transpose(order)
    case.expect(y, wanted, TOLERANCES[dtype])
    return case


OVERLAPPING = {
    "padded": ((9, 21, 19, 128), (3, 3), ((1, 1), (1, 1))),
    "one image": ((1, 8, 8, 64), (3, 3), ((1, 1), (1, 1))),
    "not padded": ((3, 30, 17, 64), (3, 3), ((0, 0), (0, 0))),
    "causal": ((5, 300, 192), (3,), ((2, 0),)),
    "a volume": ((2, 5, 9, 20, 64), (2, 3, 3), ((1, 0), (1, 1), (1, 2))),
}


@pytest.mark.parametrize("name", OVERLAPPING)
def test_overlapping_windows_are_found(pretended, name):
    topology, forced = overlapping_case(*OVERLAPPING[name]).topology, {"form": "overlapping"}
    network = anydnn.Network(topology, device=pretended, kernels={"gemm": ("gemm_wgmma", forced)})
    assert "#define TAPS 3" in network.plan()["kernels"][-1]["source"]


@pytest.mark.parametrize(
    ("taps", "options"),
    [((3, 3), {"stride": (1, 2)}), ((3, 3), {"dilation": (1, 2)}), ((3, 2), {})],
)
def test_others_do_not_overlap_so(pretended, taps, options):
    topology = overlapping_case((2, 20, 20, 64), taps, ((1, 1), (1, 1)), **options).topology
    with pytest.raises(anydnn.UnsupportedError, match="no candidate"):
        anydnn.Network(
            topology, device=pretended, kernels={"gemm": ("gemm_wgmma", {"form": "overlapping"})}
        )


@pytest.mark.parametrize("name", OVERLAPPING)
@pytest.mark.parametrize("splits", [1, 3])
def test_overlapping_windows(hopper, name, splits):
    case = overlapping_case(*OVERLAPPING[name], dtype="bfloat16" if splits > 1 else "float16")
    force(case, hopper, "gemm_wgmma", form="overlapping", splits=splits)


@pytest.mark.parametrize("tile", copy_engine.OVERLAPPING_TILES, ids=str)
def test_each_tile_keeps_a_nan_to_its_own_windows_as_the_batch_changes(hopper, tile):
    t, w = anydnn.Topology(), noise(96, 64, 3, 3, dtype="float16")
    x = t.input("x", ("batch", 13, 30, 64), "float16").transpose(0, 3, 1, 2)
    t.output("y", ops.convolution(x, w, padding=1))
    forced = {"gemm": ("gemm_wgmma", dict(zip(PARAMETERS, tile, strict=True), form="overlapping"))}
    network = anydnn.Network(t, device=hopper, kernels=forced)
    for batch in (2, 100, 1):
        x = noise(batch, 13, 30, 64, dtype="float16")
        x[0, 4, 0, 0] = x[-1, 12, 29, 5] = np.nan
        wanted = convolve(x.transpose(0, 3, 1, 2), w, (1, 1), ((1, 1), (1, 1)), (1, 1), 1)
        got = network.run({"x": x})["y"]
        np.testing.assert_array_equal(np.isnan(got), np.isnan(wanted))
        assert error(np.nan_to_num(got), np.nan_to_num(wanted)) <= TOLERANCES["float16"]

"""What the passes achieve, seen from outside: launches, memory, and results that do not change."""

import numpy as np
import pytest

from anydnn import ops
from anydnn.compiler import emit
from anydnn.compiler.rewrite import base_of, through_views
from anydnn.graph import movement
from anydnn.graph.leaves import constant
from anydnn.graph.node import in_order
from tests.support import Case, convolve, error, noise

SAME = (1, 1), ((1, 1), (1, 1)), (1, 1), 1


def launches(network):
    return [launch["kernel"].split("_")[0] for launch in network.profile()]


def channels(vector):
    return vector.reshape(1, -1, 1, 1)


def test_a_residual_block_is_one_launch_for_each_convolution(device):
    case, x = Case(), noise(2, 16, 9, 7)
    first, second = noise(16, 16, 3, 3) / 12, noise(16, 16, 3, 3, seed=1) / 12
    mean, variance, scale = noise(16), abs(noise(16, seed=1)), noise(16, seed=2)
    value, t = case.input(x, format="byxf"), case.topology
    y = ops.convolution(value, t.variable("first", first), padding=1)
    y = ops.relu(ops.batch_norm(y, mean, t.variable("variance", variance), scale, name="norm"))
    y = ops.relu(ops.convolution(y, second, padding=1) + value)

    def wanted(first):
        hidden = (convolve(x, first, *SAME) - channels(mean)) * channels(
            scale / np.sqrt(variance + 1e-5)
        )
        return np.maximum(convolve(np.maximum(hidden, 0), second, *SAME) + x, 0)

    case.expect(y, wanted(first), format="byxf")
    network = case.check(device=device, profile=True)
    assert launches(network) == ["gemm", "gemm"]
    assert case.check(device=device, optimize=False).stats.kernels > 6

    builds = network.stats.builds
    network.write("first", -first)  # its folded and packed copy must follow
    assert error(network.run(case.feed)["y 0"], wanted(-first)) < 1e-5
    assert (network.stats.compilations, network.stats.builds) == (1, builds)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1, 300])
def test_16_bit_shifts_and_scales_of_a_float32_product_fold_in_float32(device, size):
    case, x, weights = Case(), noise(4, 32), noise(32, 16)
    first, second, scale = ((size * noise(16, seed=n)).astype(np.float16) for n in range(3))
    case.expect(
        (case.input(x) @ weights + first - second) * scale,
        (x.astype(np.float64) @ weights + first - second) * scale,
    )
    case.check(device=device)


def test_constants_fold_equal_nodes_merge_and_dead_ones_go(device):
    case, x, table = Case(), noise(5, 7), noise(7, 7)
    value, t = case.input(x), case.topology
    folded = ops.softmax(t.constant(table) @ table, name="folded")
    ops.sort(value, name="dead")
    powers = np.exp(table @ table)
    case.expect(
        ops.cumsum(value, 1) * ops.cumsum(value, 1) + folded[0],
        x.cumsum(1) ** 2 + powers[0] / powers[0].sum(),
    )
    network = case.check(device=device, profile=True)
    assert launches(network) == ["scan"]
    nodes = {node["id"]: node["implementation"] for node in network.describe()}
    assert nodes["folded"].startswith("none: folded")
    assert nodes["dead"] == "none: no output needs it"


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 1e-3)])
def test_a_layer_norm_spelled_out_is_one_launch_and_does_not_overflow(
    each_device, portable, dtype, tolerance
):
    case, x = Case(), (noise(3, 5, 200) * 100).astype(dtype)
    value, wide = case.input(x), x.astype(np.float64)
    centered = value - ops.mean(value, -1, True)
    y = centered / ops.sqrt(ops.mean(centered**2, -1, True) + 1e-5)
    case.expect(y, (wide - wide.mean(-1, keepdims=True)) / wide.std(-1, keepdims=True), tolerance)
    assert launches(case.check(device=each_device, portable=portable, profile=True)) == ["row"]
    case.check(device=each_device, portable=portable, optimize=False)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 2e-3), ("bfloat16", 2e-2)])
def test_attention_at_16_bits_survives_a_wholly_masked_row(device, precision, tolerance, optimize):
    case, (q, k, v) = Case(), (noise(2, 9, 16, seed=seed) for seed in range(3))
    mask = np.zeros((9, 9), np.float32)
    mask[4], mask[:, 7] = (np.finfo(np.float32).min,) * 2
    y = ops.softmax(case.input(q) @ case.input(k).transpose(0, 2, 1) / 4 + mask) @ case.input(v)
    scores = q @ k.mT / 4 + mask
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    case.expect(y, powers / powers.sum(-1, keepdims=True) @ v, tolerance)
    case.check(device=device, precision=precision, optimize=optimize)


def test_16_bit_precision_halves_the_weights_and_keeps_the_declared_types(device):
    case, x, weights = Case(), noise(4, 512), noise(512, 512) / 23
    case.expect(
        ops.relu(case.input(x) @ weights) @ weights.T, np.maximum(x @ weights, 0) @ weights.T, 1e-3
    )
    full, half = (
        case.check(device=device, precision=p).stats.peak_bytes for p in (None, "float16")
    )
    assert half < 0.55 * full


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("format", ["bfyx", "byxf"])
def test_pooling_and_depthwise(each_device, portable, format):
    case, x, weights = Case(), noise(2, 20, 9, 12), noise(20, 1, 3, 5)
    value = case.input(x, format=format)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]
    case.expect(ops.pooling(value, "max", 3, 2, 1, name="max"), windows.max((4, 5)), 0)
    case.expect(
        ops.pooling(value, "average_no_padding", 3, 2, 1),
        np.ma.masked_invalid(windows).mean((4, 5)),
    )
    case.expect(ops.pooling(value, "average"), x.mean((2, 3), keepdims=True))
    geometry = (1, 1), ((1, 1), (2, 2)), (1, 1), 20
    case.expect(
        ops.convolution(value, weights, None, *geometry, name="each"),
        convolve(x, weights, *geometry),
    )
    nodes = {
        node["id"]: node["implementation"]
        for node in case.check(device=each_device, portable=portable).describe()
    }
    assert (nodes["max"], nodes["each"]) == ("pooling", "depthwise")


@pytest.mark.parametrize("portable", [False, True])
def test_long_sums_stay_accurate_and_a_nan_is_never_lost(each_device, portable):
    case, x = Case(), noise(300_001, 7) + 100
    for axis in (None, 0, 1):
        case.expect(ops.sum(case.input(x), axis), x.sum(axis, np.float64), 3e-7)
    holed = noise(5, 1001)
    holed[3, 500] = np.nan
    case.expect(ops.isnan(ops.max(ops.relu(case.input(holed)), 1)), np.arange(5) == 3, 0)
    case.check(device=each_device, portable=portable)


def test_branches_write_straight_into_their_concatenation(device):
    case, x = Case(), noise(2, 16, 5, 5)
    value, weights = case.input(x, format="byxf"), [noise(n, 16, 3, 3) for n in (8, 24, 5)]
    joined = ops.concatenate([ops.relu(ops.convolution(value, w, padding=1)) for w in weights], 1)
    case.expect(
        joined,
        np.concatenate([np.maximum(convolve(x, w, *SAME), 0) for w in weights], 1),
        format="byxf",
    )
    assert launches(case.check(device=device, profile=True)) == ["gemm"] * 3


def test_sibling_products_keep_their_own_types(device):
    case, x = Case(), (noise(5, 32) * 40).astype(np.int8)
    value, codes = case.input(x), (noise(32, 32, seed=1) * 40).astype(np.int8)

    def heads(y):
        return y.reshape(5, 2, 16).transpose(1, 0, 2)

    for weights in (codes, codes.view(np.uint8)):
        case.expect(heads(ops.integer_matmul(value, weights)), heads(x.astype(int) @ weights), 0)
    case.expect(heads(value @ codes), heads(x @ codes), 0)
    case.check(device=device)


def test_a_chain_needs_room_for_only_two_of_its_values(device):
    case, x, weights = Case(), noise(4096, 32), np.eye(32, dtype=np.float32)[::-1]
    y = case.input(x)
    for _ in range(12):
        y = y @ weights
    case.expect(y, x)
    assert (
        case.check(device=device).stats.peak_bytes < 4.1 * x.nbytes
    )  # with the input and the output


def test_a_later_compilation_finds_its_kernels_written(device, monkeypatch):
    case, x, weights = Case(), noise(3, 9000), noise(9000, 5)
    case.expect(case.input(x) @ weights, x.astype(np.float64) @ weights)
    options = {
        "device": device,
        "portable": True,
        "kernels": {"gemm": ("gemm_portable", {"splits": 4})},
    }
    case.check(**options)
    monkeypatch.setattr(emit, "select", lambda *_, **__: pytest.fail("it was written again"))
    assert case.check(**options).stats.kernels == 2


def test_a_long_graph_needs_no_deep_recursion(device):
    case, x = Case(), np.arange(8)
    y = case.input(x)
    for _ in range(1500):
        y = y + 1
    case.expect(y, x + 1500, 0)
    case.check(device=device)


def test_a_long_chain_of_views_needs_no_deep_recursion():
    x, other = constant(noise(2, 3)), constant(noise(2, 3, seed=1))
    view = x
    for _ in range(1500):
        view = movement.permute(view, (1, 0))
    moved = through_views(view, other)
    assert base_of(moved) is other and len(in_order([moved])) == 1501


@pytest.mark.parametrize("portable", [False, True])
def test_every_template_with_64_bit_indices(device, portable, monkeypatch):
    monkeypatch.setattr(emit, "NARROW_INDEX_LIMIT", 0)
    case, x, weights = Case(), noise(2, 8, 5, 6), noise(8, 8, 3, 3)
    value = case.input(x)
    case.expect(ops.convolution(value, weights, padding=1), convolve(x, weights, *SAME))
    case.expect(ops.pooling(value, "average", (1, 2)), (x[..., ::2] + x[..., 1::2]) / 2)
    case.expect(
        ops.cumsum(ops.sort(value), 3) - ops.sum(value, 3, True),
        np.sort(x).cumsum(3) - x.sum(3, keepdims=True),
    )
    case.check(device=device, portable=portable)

"""What a long prompt takes on tensor cores: attention in a band, and weights that are unpacked."""

from dataclasses import replace

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.expr.size import Scope
from anydnn.kernels import accessors
from anydnn.kernels.nvidia.attention import WgmmaAttention
from anydnn.program.plan import plan as plan_of
from tests.support import Case, assert_alike, error, noise
from tests.support.attention_cases import CAUSAL, Decoder, decoder_feed
from tests.support.packed_products import Quantised
from tests.support.products import TOLERANCES, by_formula, wide

LENGTHS = "queries", "keys"


def decoder(cores, scoring, feed, varying=LENGTHS, **parameters):
    device, instruction = cores
    kernels = {"attention": (f"attention_{instruction}", parameters)}
    found = Decoder(scoring, feed, {"device": device, "kernels": kernels}, varying)
    if varying:
        shapes = {name: [*x.shape] for name, x in feed.items()}
        shapes["query"][2], shapes["key"][2], shapes["value"][2] = "queries", "keys", "keys"
        found.network.prepare(shapes)
    return found


def test_a_band_changes_no_result(cores):
    def feed_of(queries, lengths):
        return decoder_feed(queries, lengths[0], lengths, (2, 1), 16, "float16")

    windowed = decoder(cores, replace(CAUSAL, before=150), feed_of(70, [330, 100]))
    for queries, lengths in [(130, [130, 130]), (20, [21, 3]), (70, [330, 100])]:
        windowed.check(feed := feed_of(queries, lengths), 2e-3)
    assert windowed.kernels[-2:] == ["reduce", f"attention_{cores[1]}"]
    feed["key"][0, 0, 5] = feed["key"][1, 0, 100:] = feed["value"][1, 0, 100:] = np.nan
    assert np.isfinite(windowed.check(feed, 2e-3)).all()
    feed["value"][0, 0, 5, 2], feed["value"][1, 0, 99, 3] = np.inf, np.nan
    wanted = windowed.check(feed, 2e-3)
    assert np.isnan(wanted[0, :, :, 2]).all() and np.isnan(wanted[1, :, :, 3]).all()


def test_steps_outside_the_band_are_skipped(cores, monkeypatch, tmp_path):
    """With no word of it from the earlier launch, a NaN shows which rows take its step."""
    working = accessors.template_text
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        accessors, "template_text", lambda f: working(f).replace("load_doubt(batch, step)", "0")
    )
    feed = decoder_feed(256, 512, [512], (1, 1), 16, "float16")
    feed["value"][0, 0, 200, 0] = feed["value"][0, 0, 511, 1] = np.nan
    y = decoder(cores, replace(CAUSAL, before=100), feed, ()).network.run(feed)["y"][0, 0]
    assert np.isnan(y[0, 0]) and np.isnan(y[255, 1])
    assert np.isfinite(y[128:, 0]).all() and np.isfinite(y[:128, 1]).all()


def stored_masks(length=520):
    """A causal one; and a window over a sample that is padded on the left, with some biases."""
    row, column = np.ogrid[:length, :length]
    visible = np.stack([column <= row, (column <= row) & (column > row - 150) & (column >= 70)])
    bias = np.zeros(visible.shape, np.float32)
    bias[1, 300:310] = noise(10, length)
    return visible[:, None], bias[:, None]


def masked(cores, mask, arrays):
    """As exporters spell it out."""
    t, (device, instruction) = anydnn.Topology(), cores
    q, k, v = (t.input(name, x.shape) for name, x in zip("qkv", arrays, strict=True))
    scores, given = q @ k.transpose(0, 1, 3, 2) * 0.25, t.input("mask", mask.shape, mask.dtype)
    scores = ops.where(given, scores, -np.inf) if mask.dtype == bool else scores + given
    t.output("y", ops.softmax(scores, -1) @ v)
    forced = {"attention": f"attention_{instruction}"}
    network = anydnn.Network(t, device=device, kernels=forced, precision="float16")
    assert [x["kernel"] for x in network.plan()["kernels"]][-3:-1] == ["reduce"] * 2
    return network.run({"mask": mask, **dict(zip("qkv", arrays, strict=True))})["y"]


@pytest.mark.parametrize("hidden", [np.finfo("f").min, -np.inf, None])
def test_a_stored_mask_changes_no_result(cores, hidden):
    """Rows that the lowest float hides whole get the mean of all the values."""
    (visible, bias), arrays = stored_masks(), noise(3, 2, 2, 520, 16, dtype="float16").astype("f")
    arrays[2, 0, 1, 500, 3] = np.nan
    mask = visible if hidden is None else np.where(visible, bias, np.float32(hidden))
    wanted = by_formula(*arrays, np.where(visible, 0, -np.inf) if hidden is None else mask)
    wanted[1, :, :70] = (
        arrays[2, 1].mean(1, keepdims=True) if hidden and hidden > -np.inf else np.nan
    )
    np.testing.assert_allclose(masked(cores, mask, arrays), wanted, atol=4e-3)


def test_steps_that_a_stored_mask_hides_are_skipped(cores, monkeypatch, tmp_path):
    working = accessors.template_text
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        accessors, "template_text", lambda f: working(f).replace("load_doubt(batch, step)", "0")
    )
    arrays = noise(3, 2, 2, 520, 16)
    arrays[2, 0, :, 519, 0] = arrays[2, 1, :, 100, 0] = np.nan
    y = masked(cores, np.where(stored_masks()[0], np.float32(0), np.finfo("f").min), arrays)
    assert np.isfinite(y[0, :, :384]).all() and np.isnan(y[0, :, 519, 0]).all()
    assert np.isfinite(y[1, :, 448:]).all() and np.isnan(y[1, :, 120, 0]).all()


def test_an_added_mask_lets_a_hidden_key_spoil_its_rows(cores):
    scoring = replace(CAUSAL, hides_by_adding=True)
    feed = decoder_feed(130, 130, [130], (1, 1), 16, "bfloat16")
    feed["query"][0, 0, 3] = 0
    added = decoder(cores, scoring, feed)
    added.check(feed, 1.5e-2)
    assert added.kernels[-2:] == ["reduce", f"attention_{cores[1]}"]
    feed["query"][0, 0, 3, 0], feed["key"][0, 0, 129, 0] = 2.0**100, 2.0**50  # float32 overflows
    assert np.isnan(added.network.run(feed)["y"][0, 0, 3].astype(np.float32)).all()
    feed["query"][0, 0, 3], feed["key"][0, 0, 129, 0] = 0, np.inf
    assert not np.isfinite(added.network.run(feed)["y"][0, 0, 3].astype(np.float32)).any()


def test_gradients_in_a_band(cores):
    t, names = anydnn.Topology(), ["q", "k", "v", "grad"]
    shapes = {x: (1, 1 if x in "kv" else 2, "tokens", 16) for x in names}
    *values, grad = (t.input(name, shape, "float16") for name, shape in shapes.items())
    loss = ops.sum(ops.scaled_dot_product_attention(*values, is_causal=True) * grad)
    for name, found in zip(names, anydnn.grad(loss, values), strict=False):
        t.output(f"of {name}", found)
    form = f"attention_{cores[1]}"
    network = anydnn.Network(t, device=cores[0], kernels={"attention": form})
    network.prepare(shapes)
    kernels = network.plan()["kernels"]
    assert ["BANDED 1" in x["source"] for x in kernels if x["kernel"] == form] == [True] * 4

    # A NaN also reaches the gradients of what its row does not see.
    for tokens, spoilt in (20, None), (200, None), (200, "grad"), (200, "v"):
        feed = {x: noise(1, shapes[x][1], tokens, 16, dtype="f2", seed=ord(x[0])) for x in names}
        if spoilt:
            feed[spoilt][0, 0, 199 if spoilt == "v" else 0, 5] = np.nan
        future = np.triu(np.full((tokens, tokens), -np.inf), 1)
        of_q, *shared = by_formula(*map(feed.get, "qkv"), future, grad=wide(feed["grad"]))
        results = network.run(feed)
        wanted = of_q, *(x.sum(1, keepdims=True) for x in shared)
        for name, expected in zip(names, wanted, strict=False):
            assert_alike(results[f"of {name}"], expected, 3e-3)


@pytest.mark.parametrize("cores", ["mma", "wgmma"], indirect=True)
def test_gradients_in_a_band_of_a_fixed_length(cores):
    case, (k, v) = Case(), noise(2, 2, 1, 640, 64, dtype="bfloat16")
    q, grad = noise(2, 2, 3, 640, 64, dtype="bfloat16")
    values = [*map(case.input, (q, k, v))]
    loss = ops.sum(ops.scaled_dot_product_attention(*values, is_causal=True) * case.input(grad))
    of_q, *shared = by_formula(q, k, v, np.triu(np.full((640, 640), -np.inf), 1), grad=wide(grad))
    wanted = of_q, *(x.sum(1, keepdims=True) for x in shared)
    for found, expected in zip(anydnn.grad(loss, values), wanted, strict=True):
        case.expect(found, expected, 1.5e-2)
    case.check(device=cores[0], kernels={"attention": f"attention_{cores[1]}"})


@pytest.mark.parametrize("cores", ["wgmma"], indirect=True)
@pytest.mark.parametrize(
    ("warps", "step", "depth", "dtype"),
    [
        *((*tile, 64, "float16") for tile in WgmmaAttention.costs),
        *((*tile, 80, "bfloat16") for tile in WgmmaAttention.costs),
        (4, 64, 256, "float16"),
    ],
)
def test_each_tile_of_wgmma(cores, warps, step, depth, dtype):
    feed = decoder_feed(333, 900, [900, 333], (6, 2), depth, dtype)
    found = decoder(cores, CAUSAL, feed, warps=warps, step=step)
    found.check(feed, 2e-3 if dtype == "float16" else 1.5e-2)


@pytest.mark.parametrize("cores", ["mma", "wgmma"], indirect=True)
def test_a_band_with_a_stored_mask_and_a_bias(cores):
    case, arrays = Case(), noise(3, 2, 3, 700, 64, dtype="float16")
    for mask in noise(2, 1, 1, 700), (noise(700, 700) > 0) | np.eye(700, dtype=bool):
        y = ops.scaled_dot_product_attention(*map(case.input, [*arrays, mask]), is_causal=True)
        bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
        case.expect(y, by_formula(*arrays, bias + np.triu(np.full((700, 700), -np.inf), 1)), 2e-3)
    case.check(device=cores[0], kernels={"attention": f"attention_{cores[1]}"})


@pytest.mark.parametrize(
    ("k", "n", "dtype"),
    [(128, 64, "float16"), pytest.param(75, 37, "bfloat16", marks=pytest.mark.large)],
)
def test_unpacked_weights_and_their_transpose(cores, k, n, dtype):
    case, weights = Case(), Quantised(k, n, zeros="packed", dtype=dtype)
    x, grad = noise(70, k, dtype=dtype), noise(70, n, dtype=dtype)
    y = weights.times(value := case.input(x))
    case.expect(y, wide(x) @ weights.numbers, 2 * TOLERANCES[dtype])
    (found,) = anydnn.grad(ops.sum(y * case.input(grad)), [value])
    case.expect(found, wide(grad) @ weights.numbers.T, 2 * TOLERANCES[dtype])
    forced = {"gemm": (f"gemm_{cores[1]}", {"unpacks": True})}
    plan = case.check(device=cores[0], kernels=forced).plan()
    unpacking = [x["kernel"] for x in plan["kernels"] if "field_uint8(" in x["source"]]
    assert unpacking == ["map", "map"]


def gated_layer(width, inner):
    t, gate, down = anydnn.Topology(), Quantised(width, inner), Quantised(inner, width)
    x = t.input("x", ("rows", width), "float16")
    t.output("y", x + down.times(ops.tanh(gate.times(x))))
    return t, lambda x: x + np.tanh(wide(x) @ gate.numbers) @ down.numbers


@pytest.mark.parametrize("cores", ["wgmma"], indirect=True)
def test_packed_weights_with_any_number_of_rows(cores):
    topology, formula = gated_layer(1024, 2048)
    network = anydnn.Network(topology, device=cores[0])
    for rows in (1000, 1100, 17, 56, 129, 167, 499, 2049):
        x = noise(rows, 1024, dtype="float16")
        x[-1, 3] = np.nan
        assert_alike(network.run({"x": x})["y"], formula(x), 2e-3)


@pytest.mark.parametrize("is_gate_kept", [False, True])
def test_a_gate_is_overwritten_once_it_is_spent(cores, is_gate_kept):
    (device, instruction), t = cores, anydnn.Topology()
    width, inner = (32, 72) if device.kind == "cpu" else (512, 2048)
    gate, up = (Quantised(width, inner, dtype="float16", seed=n) for n in (0, 1))
    down = noise(inner, 16, dtype="float16")
    gates = ops.tanh(gate.times(rows := t.input("x", ("rows", width), "float16")))
    t.output("y", (gates * up.times(rows)) @ down)
    if is_gate_kept:
        t.output("gates", gates)
    forced = {"gemm": "gemm_mma"} if instruction == "mma" else {}
    network = anydnn.Network(t, device=device, kernels=forced)
    network.prepare({"x": ("rows", width)})
    for count in (3, 70, 171) if device.kind == "cpu" else (1, 9, 70, 171, 2049):
        x = noise(count, width, dtype="float16")
        results, wanted = network.run({"x": x}), np.tanh(wide(x) @ gate.numbers)
        assert error(results["y"], wanted * (wide(x) @ up.numbers) @ wide(down)) < 2e-3
        assert not is_gate_kept or error(results["gates"], wanted) < 2e-3
    kernels = network.runner.inspection.executable.program.kernels
    assert any("load_results_" in x.source.text for x in kernels) != is_gate_kept


def test_many_rows_unpack_one_matrix_at_a_time(pretended):
    network = anydnn.Network(gated_layer(1024, 2048)[0], device=pretended)
    network.prepare({"x": ("rows", 1024)})
    program = network.runner.inspection.executable.program
    plan, few = (plan_of(program, Scope({"rows": rows})) for rows in (4100, 20))
    assert [x["kernel"] for x in plan["kernels"]] == ["map", "gemm_wgmma"] * 2
    assert all("make_map" in x["source"] for x in plan["kernels"][1::2])
    assert sum(plan["arenas"]) < 1.1 * 2 * (4100 + 1024) * 2048
    assert "map" not in [x["kernel"] for x in few["kernels"]]


def test_a_last_tile_of_rows_that_change_moves_back(cores):
    t, weights = anydnn.Topology(), noise(16, 32, dtype="float16")
    rows = t.input("x", ("rows", 32), "float16")
    t.output("y", rows + rows[:, :16] @ weights)
    network = anydnn.Network(t, device=cores[0], kernels={"gemm": f"gemm_{cores[1]}"})
    network.prepare({"x": ("rows", 32)})
    for count in (57, 167, 501):
        x = noise(count, 32, dtype="float16")
        assert error(network.run({"x": x})["y"], x + wide(x[:, :16]) @ wide(weights)) < 1e-3
    kernels = network.runner.inspection.executable.program.kernels
    assert any("M_START(x) min(x, (index_t)size" in x.source.text for x in kernels)

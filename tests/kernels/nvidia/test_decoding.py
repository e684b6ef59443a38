"""The kernels of a decoder's token, on an NVIDIA GPU or else over the emulation of one."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.runtime.binary import OPTIONS, Module
from tests.support import Case, assert_alike, noise
from tests.support.attention_cases import CAUSAL, Decoder, decoder_feed
from tests.support.packed_products import Quantised, templates_of

TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3}
TYPES = [
    pytest.param("float16", marks=pytest.mark.peers),
    pytest.param("bfloat16", marks=pytest.mark.large),
]


@pytest.fixture
def nvidia(device, request, monkeypatch):
    if device.target.nvidia_sm >= 80:
        return device
    # A driver's optimiser takes minutes over the emulation.
    plainly = partial(Module.from_source, options=f"{OPTIONS} -cl-opt-disable")
    monkeypatch.setattr(Module, "from_source", plainly)
    stand_in = request.getfixturevalue("emulated")
    stand_in.target = replace(stand_in.target, compute_units=8, max_group_size=1024)
    return stand_in


@pytest.mark.parametrize("dtype", TYPES)
def test_every_form_of_weights(nvidia, dtype):
    case = Case()
    for m, *form in [
        (1, 512, 48, 4, 32, None),
        (3, 160, 38, 4, 16, "packed"),
        (11, 192, 20, 8, 64, "float"),
        (8, 1056, 32, 2, 128, "packed"),
    ]:
        weights, x = Quantised(*form, dtype), noise(m, form[0], dtype=dtype)
        bias = noise(form[1], dtype=dtype)
        y, wanted = weights.times(case.input(x)) + bias, x.astype(float) @ weights.numbers
        case.expect(y, wanted + bias.astype(float), TOLERANCES[dtype], str(form))
    x, w = noise(7, 672, dtype=dtype), noise(672, 203, dtype=dtype)
    case.expect(case.input(x) @ w, x.astype(float) @ w.astype(float), TOLERANCES[dtype])
    assert templates_of(case.check(device=nvidia)) == ["gemv_mma"] * 5


@pytest.mark.large
@pytest.mark.parametrize("is_packed", [True, False])
def test_a_gated_layer_takes_two_launches(nvidia, is_packed):
    case, x, (scale, shift) = Case(), noise(2, 352, dtype="f2"), noise(2, 352, seed=1, dtype="f2")
    shapes = (352, 384), (352, 384), (384, 352)
    layers = [Quantised(*shape, dtype="float16", seed=n) for n, shape in enumerate(shapes)]
    gate, up, down = (
        y.times if is_packed else lambda rows, y=y: rows @ y.numbers.astype("f2") for y in layers
    )
    value = case.input(x)
    rows = ops.layer_norm(value, scale, shift)
    y = value + down(ops.silu(gate(rows)) * up(rows))
    centred = x - x.mean(1, float, keepdims=True)
    rows = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * scale + shift
    gates, ups = (rows @ layer.numbers for layer in layers[:2])
    case.expect(y, x + (gates / (1 + np.exp(-gates)) * ups) @ layers[2].numbers, 1e-3)
    assert templates_of(case.check(device=nvidia)) == ["gemv_mma"] * 2


@pytest.mark.peers
def test_layers_of_a_few_rows_share_a_launch(nvidia):
    topology, layers = anydnn.Topology(), [Quantised(96, 96, dtype="f2", seed=n) for n in range(3)]
    y = topology.input("x", (5, 96), "float16")
    for layer in layers:
        y = ops.flip(y, 0) + layer.times(ops.rms_norm(y, epsilon=0))
    topology.output("y", y)
    network = anydnn.Network(topology, device=nvidia)
    for seed in range(3):
        got, x = (
            network.run({"x": (x := noise(5, 96, dtype="f2", seed=seed))})["y"],
            x.astype(float),
        )
        for layer in layers:
            x = x[::-1] + x / np.sqrt(np.square(x).mean(1, keepdims=True)) @ layer.numbers
        assert_alike(got, x, 1e-3)
    assert (network.stats.kernels, templates_of(network)) == (1, ["gemv_mma"] * 3)


@pytest.mark.large
def test_what_is_not_finite_stays_in_its_row_and_column(nvidia):
    x, w, topology = noise(5, 544, dtype="f2"), noise(544, 250, dtype="f2"), anydnn.Topology()
    x[1, 543], x[4, 0], w[540, 249], w[7, 3] = np.inf, np.nan, np.inf, np.nan
    topology.output("y", topology.input("x", x.shape, x.dtype) @ w)
    network = anydnn.Network(topology, device=nvidia)
    with np.errstate(invalid="ignore"):
        wanted = (x.astype(float)[..., None] * w).sum(1)
    assert_alike(network.run({"x": x})["y"], wanted, 1e-3)
    assert templates_of(network) == ["gemv_mma"]


@pytest.mark.peers
def test_one_query_with_any_number_of_keys(nvidia):
    feed_of = partial(decoder_feed, heads=(6, 2), depth=40, dtype="float16")
    scoring = replace(CAUSAL, before=900, softcap=3)
    decoder = Decoder(scoring, feed_of(1, 3, [3, 2]), {"device": nvidia}, ("batch", "keys"))
    for lengths in [3, 2], [1], [257, 64], [520] * 5, [1300, 600]:
        decoder.check(feed := feed_of(1, lengths[0], lengths), 1e-3)
    assert [x for x in decoder.kernels if x != "map"] == ["attention_split_mma"]

    feed["key"][1, :, 600:] = feed["value"][1, :, 600:] = feed["key"][0, 0, 70] = np.nan
    assert np.isfinite(decoder.check(feed, 1e-3)).all()
    feed["value"][0, 0, 70, 3] = feed["value"][0, 1, 1200, 5] = np.inf
    feed["key"][1, 1, 500, 0] = np.nan
    wanted = decoder.check(feed, 1e-3)
    assert np.isnan(wanted[0, 0, 0, 3]) and np.isinf(wanted[0, 3, 0, 5])


@pytest.mark.large
@pytest.mark.parametrize(
    ("queries", "depth", "dtype"), [(3, 256, "float16"), (1, 128, "bfloat16"), (2, 20, "float16")]
)
def test_other_heads_with_sinks(nvidia, queries, depth, dtype):
    feed = decoder_feed(queries, 600, [600, 1], (4, 1), depth, dtype) | {"sinks": noise(4)}
    decoder = Decoder(replace(CAUSAL, before=200), feed, {"device": nvidia})
    decoder.check(feed, TOLERANCES[dtype])
    assert "attention_split_mma" in decoder.kernels

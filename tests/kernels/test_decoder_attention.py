"""Attention with lengths, windows and sinks, against a float64 loop."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.compiler import emit
from anydnn.kernels import accessors
from anydnn.network import self_check
from anydnn.runtime.binary import OPTIONS, Module
from anydnn.runtime.opencl import OpenCLDevice
from anydnn.target import Target
from tests.support import Case, assert_alike, members, noise, short_id, smallest_target
from tests.support.attention_cases import CAUSAL, Decoder, by_rule, decoder_attention, decoder_feed
from tests.support.emulation import Unbuilt
from tests.support.guards import GuardedDevice, guarded
from tests.support.products import by_formula
from tests.support.template_cases import add_decoders_attention, softmax

TOLERANCE = 3e-6
LOWEST = np.finfo(np.float32).min
WINDOW = replace(CAUSAL, before=20)

# The first driver serves for each run of the tests, and the others with `-m large`.
FORMS = [
    pytest.param(device, form, marks=[pytest.mark.large] * (device is not anydnn.devices()[0]))
    for device, form in members("attention")
    if not form.endswith("mma")
]
each_form = pytest.mark.parametrize(("device", "form"), FORMS, ids=short_id)


def split(form):
    return form.replace("attention", "attention_split")


def forcing(device, form):
    return {"device": device, "kernels": {"attention": form}}


@each_form
def test_one_query_with_any_number_of_keys(device, form):
    like = decoder_feed(1, 3, [3, 2], (6, 2), 40)
    options = {"device": device, "portable": form == "attention_portable"}
    decoder = Decoder(replace(CAUSAL, before=300, softcap=3), like, options, ("batch", "keys"))
    for lengths in [3, 2], [1], [64, 63], [129, 1], [513, 130, 2], [600] * 9, [4096, 1000]:
        decoder.check(feed := decoder_feed(1, lengths[0], lengths, (6, 2), 40), TOLERANCE)
    assert [x for x in decoder.kernels if x != "map"] == [split(form)] * 2

    feed["key"][1, :, 1000:] = feed["value"][1, :, 1000:] = feed["key"][0, 0, 70] = np.nan
    assert np.isfinite(decoder.check(feed, TOLERANCE)).all()
    feed["value"][0, 0, 70, 3] = feed["value"][0, 1, 4000, 5] = np.inf
    feed["key"][1, 1, 900, 0] = np.nan
    wanted = decoder.check(feed, TOLERANCE)
    assert np.isnan(wanted[0, 0, 0, 3]) and np.isinf(wanted[0, 3, 0, 5])


@each_form
@pytest.mark.peers
@pytest.mark.parametrize("queries", [3, 70])
def test_heads_of_256_store_no_score(device, form, queries):
    feed = decoder_feed(queries, 600, [600], (4, 1), 256, "float16") | {"sinks": noise(4)}
    form = split(form) if queries == 3 else form
    decoder = Decoder(replace(CAUSAL, before=200), feed, forcing(device, form))
    decoder.check(feed, 1e-3)
    assert set(decoder.kernels) == {"map", form}


@each_form
def test_repeated_keys_are_read_once(device, form):
    case, (k, v) = Case(), noise(2, 2, 2, 70, 16)
    q, mask = noise(2, 6, 1, 16), noise(2, 6, 1, 70)
    keys, values = (
        ops.broadcast(case.input(x)[:, :, None], (2, 2, 3, 70, 16)).reshape(2, 6, 70, 16)
        for x in (k, v)
    )
    weights = ops.softmax(case.input(q) @ keys.transpose(0, 1, 3, 2) / 4 + case.input(mask))
    case.expect(weights @ values, by_formula(q, k.repeat(3, 1), v.repeat(3, 1), mask), TOLERANCE)
    network = case.check(device=device, portable=form == "attention_portable")
    (kernel,) = network.runner.inspection.executable.program.kernels
    assert (kernel.source.template, kernel.groups) == (split(form), 4)


def spoil_skipped_steps(monkeypatch):
    """A step that is skipped then leaves its rows NaN."""
    working = accessors.template_text
    spoilt = "{ highest[0] = INFINITY, sums[0] = NAN; continue; }"
    monkeypatch.setattr(
        accessors, "template_text", lambda f: working(f).replace("continue;", spoilt)
    )


MASKS = {
    "selected": lambda module, x, is_seen: module.where(is_seen, x, -np.inf),
    "added": lambda module, x, is_seen: x + module.where(is_seen, 0.0, -np.inf),
    "the lowest float": lambda module, x, is_seen: x + module.where(is_seen, 0.0, LOWEST),
    "a finite penalty": lambda module, x, is_seen: x - module.where(is_seen, 0.0, 1e4),
}


def masked_network(name, device, form):
    t = anydnn.Topology()
    q, k, v = (t.input(x, (200, 8)) for x in "qkv")
    t.output("y", ops.softmax(MASKS[name](ops, q @ k.T * 0.25, t.input("m", (200, 200), bool))) @ v)
    return anydnn.Network(t, **forcing(device, form))


def causal_feed():
    return dict(zip("qkv", noise(3, 200, 8), strict=True), m=np.tri(200, dtype=bool))


@each_form
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.peers] * (name != "added")) for name in MASKS]
)
def test_skipping_changes_nothing(device, form, name):
    network = masked_network(name, device, form)
    for operand, place, number in [
        ("q", (0, 0), 1.0),
        *((x, (150, 1), n) for x in "kv" for n in (np.nan, np.inf)),
        ("q", (3, 1), np.inf),
        ("k", (150, 1), 1e8),  # It outweighs a finite penalty.
        ("m", (5, 140), True),
        ("m", 7, False),
    ]:
        feed = causal_feed()
        feed[operand][place] = number
        if name == "a finite penalty" and place == 7:
            continue  # float32 keeps few digits of that row's scores.
        q, k, v = (feed[x].astype(np.float64) for x in "qkv")
        with np.errstate(invalid="ignore"):
            wanted = softmax(MASKS[name](np, q @ k.T * 0.25, feed["m"])) @ v
        assert_alike(network.run(feed)["y"], wanted, TOLERANCE)


@pytest.mark.peers
@each_form
def test_hidden_steps_are_skipped(device, form, monkeypatch, tmp_path):
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path))
    spoil_skipped_steps(monkeypatch)
    for name in MASKS:
        y = masked_network(name, device, form).run(causal_feed())["y"]
        assert np.isnan(y[0]).all() and np.isfinite(y[192:]).all(), name
    for queries, own in ((1, split(form)), (70, form)):
        feed = decoder_feed(queries, 300, [300, 70])
        y = Decoder(WINDOW, feed, forcing(device, own)).network.run(feed)["y"]
        assert np.isnan(y[0, 0, 0]).all()


@pytest.mark.peers
@pytest.mark.parametrize("portable", [False, True])
def test_between_guards_with_64_bit_indices(device, portable, monkeypatch):
    monkeypatch.setattr(emit, "NARROW_INDEX_LIMIT", 0)
    case, target = Case(), smallest_target(device.target) if portable else device.target
    add_decoders_attention(case, "float32", TOLERANCE)
    with guarded():
        case.check(device=GuardedDevice(device, target))


@each_form
def test_a_ragged_prompt_with_a_window(device, form):
    feed = decoder_feed(70, 300, [300, 130], (2, 1), 24)
    feed["key"][1, :, 130:] = feed["value"][1, :, 130:] = np.nan
    decoder = Decoder(WINDOW, feed, forcing(device, form))
    assert np.isfinite(decoder.check(feed, TOLERANCE)).all()
    feed["value"][0, 0, 9, 2] = np.inf
    assert np.isnan(decoder.check(feed, TOLERANCE)[0, :, :, 2]).all()


@pytest.mark.peers
@pytest.mark.parametrize("depth", [16, 256])
def test_tensor_cores_read_no_value_beyond_a_length(emulated, monkeypatch, depth):
    # A driver's optimiser takes minutes over the emulation of so wide a head.
    plainly = partial(Module.from_source, options=f"{OPTIONS} -cl-opt-disable")
    monkeypatch.setattr(Module, "from_source", plainly)
    feed = decoder_feed(20, 80, [80, 33], (2, 1), depth, "float16") | {"sinks": noise(2)}
    feed["key"][1, :, 33:] = feed["value"][1, :, 33:] = np.nan
    decoder = Decoder(WINDOW, feed, {"device": emulated})
    assert np.isfinite(decoder.check(feed, 2e-3)).all()
    assert "attention_mma" in decoder.kernels


@pytest.mark.parametrize(
    ("queries", "depth", "dtype", "form"),
    [
        (200, 64, "float16", "attention_mma"),
        (1, 64, "float16", "attention_split_mma"),
        (200, 256, "float16", "attention_portable"),
        (1, 256, "float16", "attention_split_mma"),
        (1, 64, "float32", "attention_split_portable"),
    ],
)
def test_what_tensor_cores_keep(device, monkeypatch, queries, depth, dtype, form):
    target = Target("a GeForce", "gpu", 80, 1024, 99 * 1024).as_nvidia(86)
    monkeypatch.setattr(device, "target", target)
    monkeypatch.setattr(OpenCLDevice, "build", lambda self, sources: 0)
    monkeypatch.setattr(OpenCLDevice, "kernel", lambda self, source: Unbuilt())
    monkeypatch.setattr(self_check, "_pending", lambda *arguments: ())
    feed = decoder_feed(queries, 200, [200], depth=depth, dtype=dtype)
    kernels = Decoder(WINDOW, feed, {"device": device}).network.plan()["kernels"]
    (found,) = (x for x in kernels if x["kernel"] != "map")
    assert found["kernel"] == form
    assert ("address_values" in found["source"]) == form.endswith("mma")  # a plain copy


@pytest.mark.parametrize("optimize", [True, pytest.param(False, marks=pytest.mark.peers)])
def test_sinks(device, optimize):
    feed = decoder_feed(9, 40, [40, 7]) | {"sinks": np.array([2, -1, 120, -np.inf], "f")}
    decoder = Decoder(replace(CAUSAL, before=5), feed, {"device": device, "optimize": optimize})
    wanted = decoder.check(feed, TOLERANCE)
    assert not wanted[1, :3, :2].any() and np.isnan(wanted[1, 3, :2]).all()  # they see no key
    feed["key"][0, 0, 39, 0] = feed["value"][1, 0, 3, 2] = np.nan
    decoder.check(feed, TOLERANCE)


def test_sinks_meet_large_scores_in_float32(device):
    feed = decoder_feed(1, 40, [40])
    feed["query"][..., 0], feed["key"][..., 0], feed["sinks"] = 20, 20, noise(4) + 103
    feed = {name: x.astype("float16").astype(x.dtype) for name, x in feed.items()}
    Decoder(CAUSAL, feed, {"device": device, "precision": "float16"}).check(feed, 1e-3)


@pytest.mark.peers
def test_gradients_with_sinks_match_finite_differences(device):
    feed, grad = decoder_feed(9, 20, [20, 12]) | {"sinks": noise(4)}, noise(2, 4, 9, 16, seed=7)
    feed["key"][1, :, 12:] = feed["value"][1, :, 12:] = np.nan
    t, names = anydnn.Topology(), ["query", "key", "value", "sinks"]
    values = {name: t.input(name, x.shape, x.dtype) for name, x in feed.items()}
    loss = ops.sum(decoder_attention(CAUSAL, **values) * grad)
    for name, found in zip(names, anydnn.grad(loss, [values[n] for n in names]), strict=True):
        t.output(f"of {name}", found)
    results = anydnn.Network(t, device=device).run(feed)
    for name in names:
        step = noise(*feed[name].shape, seed=20).astype(np.float64) * 1e-6
        ahead, behind = (by_rule(CAUSAL, **feed | {name: feed[name] + x}) for x in (step, -step))
        wanted = ((ahead - behind) * grad).sum() / 2
        assert (results[f"of {name}"] * step).sum() == pytest.approx(wanted, rel=1e-4), name


@pytest.mark.parametrize("zeroes", ["masked", "empty"])
def test_a_query_that_sees_no_key_still_weighs_every_value_by_zero(device, zeroes):
    feed = decoder_feed(9, 20, [20, 7])
    feed["value"][1, 0, 3, 2], feed["value"][1, 1, 4, 5] = np.nan, np.inf
    feed["query"][0, 1, 4, 0] = np.nan
    scoring = replace(CAUSAL, zeroes=zeroes, hides_by_adding=zeroes == "masked")
    wanted = Decoder(scoring, feed, {"device": device}).check(feed, TOLERANCE)
    assert np.isnan(wanted[1, 0, 0, 2]) and wanted[1, 0, 0, 3] == 0

"""Attention with lengths, windows and sinks, against a float64 loop."""

from dataclasses import replace

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import noise
from tests.support.attention_cases import CAUSAL, Decoder, by_rule, decoder_attention, decoder_feed

TOLERANCE = 3e-6


@pytest.mark.parametrize("optimize", [True, False])
def test_sinks(device, optimize):
    feed = decoder_feed(9, 40, [40, 7]) | {"sinks": np.array([2, -1, 120, -np.inf], "f")}
    decoder = Decoder(replace(CAUSAL, before=5), feed, {"device": device, "optimize": optimize})
    wanted = decoder.check(feed, TOLERANCE)
    assert not wanted[1, :3, :2].any() and np.isnan(wanted[1, 3, :2]).all()  # they see no key
    feed["key"][0, 0, 39, 0] = feed["value"][1, 0, 3, 2] = np.nan
    decoder.check(feed, TOLERANCE)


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

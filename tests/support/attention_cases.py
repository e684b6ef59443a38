"""Our attention op with all that a decoder gives it, beside a loop that spells out its rules."""

from dataclasses import dataclass, field

import numpy as np

import anydnn
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops.attention import Scoring, attend
from tests.support import assert_alike, noise

CAUSAL = Scoring(after=0)


@primitive
def decoder_attention(
    scoring: Scoring,
    query: "Value",
    key: "Value",
    value: "Value",
    lengths: "Value",
    sinks: "Value | None" = None,
) -> Value:
    """The queries are each sample's last."""
    return attend(query, key, value, None, scoring, lengths - query.shape[2], lengths, sinks=sinks)


def by_rule(scoring, query, key, value, lengths, sinks=None):
    query, key, value = (x.astype(np.float64) for x in (query, key, value))
    batch, heads, count, depth = query.shape
    y = np.zeros((batch, heads, count, value.shape[3]))
    for sample, head in np.ndindex(batch, heads):
        read = slice(None if scoring.hides_by_adding else lengths[sample])
        k, v = (x[sample, head * key.shape[1] // heads, read] for x in (key, value))
        scores = query[sample, head] @ k.T * (scoring.scale or depth**-0.5)
        scores = np.tanh(scores / scoring.softcap) * scoring.softcap if scoring.softcap else scores
        behind = np.arange(lengths[sample] - count, lengths[sample])[:, None] - np.arange(len(k))
        is_seen = (behind >= 0) & (behind <= (np.inf if scoring.before is None else scoring.before))
        hidden = scores - np.inf if scoring.hides_by_adding else -np.inf
        sink = np.full((count, 1), -np.inf if sinks is None else sinks[head])
        scores = np.hstack([np.where(is_seen, scores, hidden), sink])
        powers = np.exp(scores - scores.max(1, keepdims=True))
        weights = (powers / powers.sum(1, keepdims=True))[:, :-1]
        if scoring.zeroes:
            weights[
                ~is_seen.any(1) if scoring.zeroes == "masked" else np.isneginf(scores).all(1)
            ] = 0
        y[sample, head] = weights @ v
    return y


def decoder_feed(queries, keys, lengths, heads=(4, 2), depth=16, dtype="float32"):
    shapes = {"query": (heads[0], queries), "key": (heads[1], keys), "value": (heads[1], keys)}
    feed = {
        name: noise(len(lengths), *shape, depth, dtype=dtype, seed=n)
        for n, (name, shape) in enumerate(shapes.items())
    }
    return feed | {"lengths": np.array(lengths)}


@dataclass
class Decoder:
    """One network, for feeds like the first in all but the sizes that are named in `varying`."""

    scoring: Scoring
    like: dict
    options: dict = field(default_factory=dict)
    varying: tuple = ()

    def __post_init__(self):
        t, values = anydnn.Topology(), {}
        for name, x in self.like.items():
            shape, length = list(x.shape), "queries" if name == "query" else "keys"
            if x.ndim == 4 and length in self.varying:
                shape[2] = length
            if name != "sinks" and "batch" in self.varying:
                shape[0] = "batch"
            values[name] = t.input(name, shape, x.dtype)
        t.output("y", decoder_attention(self.scoring, **values))
        self.network = anydnn.Network(t, **self.options)

    def check(self, feed, tolerance):
        with np.errstate(invalid="ignore"):
            wanted = by_rule(self.scoring, **feed)
        assert_alike(self.network.run(feed)["y"].astype(np.float32), wanted, tolerance)
        return wanted

    @property
    def kernels(self):
        return [kernel["kernel"] for kernel in self.network.plan()["kernels"]]

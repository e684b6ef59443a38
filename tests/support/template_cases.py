"""One small topology that needs every template, with ragged edges, and NumPy's answers."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import anydnn
from anydnn import ops
from anydnn.graph.forest import Forest
from anydnn.graph.leaves import constant
from anydnn.ops.attention import Scoring
from tests.support import Case, convolve, noise
from tests.support.attention_cases import by_rule, decoder_attention, decoder_feed
from tests.support.packed_products import add_gated_layer


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def add_products(case, dtype, tolerance):
    a, b = noise(37, 45, dtype=dtype), noise(45, 22, dtype=dtype)
    wanted = a.astype(float) @ b
    case.expect(ops.relu(case.input(a) @ b), np.maximum(wanted, 0), tolerance)
    case.expect(case.input(a.T.copy()).T @ case.input(b.T.copy()).T, wanted, tolerance)
    case.expect(case.input(a[:1]) @ b, wanted[:1], tolerance)


def add_windows(case, dtype, tolerance):
    x = noise(2, 6, 7, 9, dtype=dtype)
    for features, groups in ((10, 1), (6, 6)):
        weights = noise(features, 6 // groups, 3, 3, dtype=dtype)
        geometry = (2, 1), [(1, 1), (1, 0)], (1, 1), groups
        y = ops.convolution(case.input(x, format="byxf"), weights, None, *geometry)
        case.expect(y, convolve(x, weights, *geometry), tolerance)
    wide, weights = noise(1, 8, 6, 7, dtype=dtype), noise(3, 8, 3, 1, dtype=dtype)
    geometry = geometry[:3]
    y = ops.convolution(case.input(wide, format="byxf"), weights, None, *geometry)
    case.expect(y, convolve(wide, weights, *geometry, 1), tolerance)
    windows = sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2]
    case.expect(ops.pooling(case.input(x), "max", 3, 2), windows.max((4, 5)), 0)


def add_reductions(case, dtype, tolerance):
    x, long = noise(5, 301, dtype=dtype), noise(70_001, dtype=dtype)
    for axis in (0, 1):
        case.expect(ops.sum(case.input(x), axis), x.astype(float).sum(axis), tolerance)
    case.expect(ops.max(case.input(long)), long.max(), 0)
    case.expect(ops.softmax(case.input(x), -1), softmax(x.astype(float)), tolerance)


def add_orderings(case, dtype, tolerance):
    x, keys = noise(3, 301, dtype=dtype), np.random.default_rng(0).integers(0, 301, (3, 301))
    case.expect(ops.cumsum(case.input(x), 1), x.astype(float).cumsum(1), tolerance)
    case.expect(ops.sort(case.input(x), 1), np.sort(x, 1), 0)
    added = x.astype(float)
    np.add.at(added, (np.arange(3)[:, None], keys), x)
    scattered = ops.scatter(case.input(x), case.input(keys), case.input(x), 1, "add")
    case.expect(scattered, added, tolerance)


def add_forests(case, dtype, tolerance):
    """Ragged rounds of trees, over a few features and over more than local memory holds."""
    random = np.random.default_rng(0)
    for rows, features, groves, width in ((35, 5, 1, 3), (2, 33_000, 2, 1)):
        keys = random.integers(-9, 9, (rows, features), np.int32)
        children = np.arange(20)[:, None] + random.integers(1, 12, (20, 2))
        tests = random.integers((0, -9), (features, 9), (20, 2))
        nodes = np.hstack([tests, np.where(children < 20, children, 19 - children)])
        roots, leaves = random.integers(-2, 9, (groves, 37), np.int32), noise(11, width)
        wanted = np.zeros((rows, groves, width))
        for row, grove, tree in np.ndindex(rows, *roots.shape):
            at = roots[grove, tree]
            while at >= 0:
                at = nodes[at, 2 if keys[row, nodes[at, 0]] <= nodes[at, 1] else 3]
            wanted[row, grove] += leaves[~at]
        tables = map(constant, (nodes.astype(np.int32), roots, leaves))
        totals = Forest("add")(case.input(keys), *tables)
        case.expect(ops.relu(totals), np.maximum(wanted, 0).reshape(rows, -1), tolerance)


def add_attention(case, dtype, tolerance):
    q, k, v = arrays = noise(3, 2, 37, 12, dtype=dtype).astype(float)
    queries, keys, values = (case.input(x.astype(dtype)) for x in arrays)
    y = ops.softmax(queries @ keys.transpose(0, 2, 1) * 0.25, -1) @ values
    weights = softmax(q @ k.mT * 0.25)
    case.expect(y, weights @ v, tolerance)
    by_weights = 2 * weights @ v @ v.mT
    by_scores = weights * (by_weights - (weights * by_weights).sum(-1, keepdims=True))
    (gradient,) = anydnn.grad(ops.sum(y * y), [queries])
    case.expect(gradient, by_scores @ k * 0.25, 4 * tolerance)


def add_decoders_attention(case, dtype, tolerance):
    """A prompt and one query, with steps to skip, and for that one enough keys to split."""
    scoring = Scoring(before=20, after=0, hides_by_adding=dtype == "float16")
    for queries, lengths in ((19, [135]), (1, [530, 70])):
        feed = decoder_feed(queries, lengths[0], lengths, (2, 1), 12, dtype)
        y = decoder_attention(scoring, *map(case.input, feed.values()))
        case.expect(y, by_rule(scoring, **feed), tolerance)


def every_template(dtype="float32"):
    case = Case()
    products = add_products, add_gated_layer
    attention = add_attention, add_decoders_attention
    for add in (*products, add_windows, add_reductions, add_orderings, add_forests, *attention):
        add(case, dtype, {"float32": 1e-5, "float16": 2e-3}[dtype])
    return case

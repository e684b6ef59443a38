"""Shape arithmetic folds on the host, and sizes stay symbolic through it."""

import numpy as np
import pytest

import anydnn
from tests.onnx_helpers import assert_same, ints, normal, onnxruntime_session, parse

CONSTANTS = {
    "zero": ints(0),
    "one": ints(1),
    "two": ints(2),
    "last": ints(-1),
    "nought": np.int64(0),
    "unit": np.int64(1),
    "half": np.float32(0.5),
    "table": normal(64, 4),
    "scales": np.float32([1, 2, 1]),
}

FOLDED = {
    "split heads": """
        outer = Shape <end = 2> (x)
        shape = Concat <axis = 0> (outer, two, last)
        heads = Reshape(x, shape)
        y = Transpose <perm = [0, 2, 1, 3]> (heads)""",
    "expand as PyTorch exports it": """
        batch = Shape <end = 1> (x)
        wanted = Concat <axis = 0> (batch, last, last, two)
        rank = Shape(wanted)
        ones = ConstantOfShape <value = int64[1] {1}> (rank)
        is_kept = Equal(wanted, last)
        shape = Where(is_kept, ones, wanted)
        column = Unsqueeze(x, last)
        y = Expand(column, shape)""",
    "position table": """
        length = Shape <start = 1, end = 2> (x)
        rows = Slice(table, zero, length)
        y = Add(x, rows)""",
    "range as data": """
        shape = Shape(x)
        length = Gather(shape, unit)
        places = Range(nought, length, unit)
        rows = Gather(table, places)
        y = Mul(x, rows)""",
    "size as data": """
        size = Size(x)
        real = Cast <to = 1> (size)
        root = Sqrt(real)
        y = Div(x, root)""",
    "size scaled as a float": """
        length = Shape <start = 1, end = 2> (x)
        real = Cast <to = 1> (length)
        scaled = Mul(real, half)
        rounded = Ceil(scaled)
        end = Cast <to = 7> (rounded)
        y = Slice(x, zero, end, one)""",
    "last token": """
        shape = Shape(x)
        length = Gather(shape, unit)
        place = Sub(length, unit)
        y = Gather <axis = 1> (x, place)""",
    "resize": 'y = Resize(x, "", scales)',
}
FROM_DATA = {
    "compress": """
        sums = ReduceSum <keepdims = 0> (x, last)
        is_high = Greater(sums, half)
        mask = Reshape(is_high, last)
        rows = Flatten <axis = 2> (x)
        kept = Compress <axis = 0> (rows, mask)
        y = Relu(kept)""",
    "range": """
        magnitudes = Abs(x)
        total = ReduceSum <keepdims = 0> (magnitudes)
        limit = Cast <to = 7> (total)
        places = Range(nought, limit, unit)
        y = Cast <to = 1> (places)""",
}


def run_over_shapes(nodes, device):
    proto = parse(f"g (float[batch, length, 4] x) => (float[] y) {{ {nodes} }}", **CONSTANTS)
    model, oracle = anydnn.load(proto, device=device), onnxruntime_session(proto)
    for batch, length in [(2, 5), (3, 8), (1, 1), (4, 7), (1, 30), (6, 1), (4, 4)]:
        x = normal(batch, length, 4)
        assert_same([model(x)], oracle.run(None, {"x": x}))
    return model.stats


@pytest.mark.parametrize("case", FOLDED)
def test_one_symbolic_program_of_one_kernel_serves_every_shape(case, device):
    stats = run_over_shapes(FOLDED[case], device)
    assert (stats.compilations, stats.kernels) == (2, 1)


@pytest.mark.parametrize("case", FROM_DATA)
def test_a_size_from_data_stays_symbolic(case, device):
    assert run_over_shapes(FROM_DATA[case], device).compilations == 2


def test_a_decoder_step_with_a_growing_cache(device):
    graph = """g (float[1, 2, new, 4] x, float[1, 2, past, 4] cache) => (float[] y, float[] keys) {
        keys = Concat <axis = 2> (cache, x)
        past_length = Shape <start = 2, end = 3> (cache)
        total_length = Shape <start = 2, end = 3> (keys)
        visible = Slice(triangle, past_length, total_length, zero)
        mask = Slice(visible, zero, total_length, one)
        turned = Transpose <perm = [0, 1, 3, 2]> (keys)
        scores = MatMul(x, turned)
        masked = Where(mask, scores, lowest)
        weights = Softmax(masked)
        y = MatMul(weights, keys)
    }"""
    proto = parse(graph, triangle=np.tri(32, dtype=bool), lowest=np.float32(-1e9), **CONSTANTS)
    model, oracle = anydnn.load(proto, device=device), onnxruntime_session(proto)
    cache = normal(1, 2, 0, 4)
    for new in [5, 1, 1, 1, 3, 1]:
        feed = {"x": normal(1, 2, new, 4) + cache.shape[2] / 9, "cache": cache}
        y, cache = model(**feed)
        assert_same([y, cache], oracle.run(None, feed))
    assert model.stats.compilations == 2


def test_the_standards_attention_serves_every_batch_and_length(device):
    graph = """g (float[batch, new, 16] x, int64[batch, new] places, float[batch, 2, past, 4] cache)
            => (float[] y, float[] keys) {
        normal = RMSNormalization(x, gain)
        turned = RotaryEmbedding <num_heads = 4> (normal, cos, sin, places)
        key, value = Split <axis = 2, num_outputs = 2> (turned)
        y, keys, values = Attention <q_num_heads = 4, kv_num_heads = 2, is_causal = 1> (
            turned, key, value, "", cache, cache)
    }"""
    angles = normal(40, 2)
    proto = parse(graph, opset=23, gain=normal(16), cos=np.cos(angles), sin=np.sin(angles))
    model, oracle = anydnn.load(proto, device=device), onnxruntime_session(proto)
    for batch, new, past in [(2, 5, 3), (3, 8, 6), (1, 1, 9), (4, 7, 1), (5, 2, 2)]:
        places = np.tile(np.arange(new) + past, (batch, 1))
        feed = {"x": normal(batch, new, 16), "places": places, "cache": normal(batch, 2, past, 4)}
        assert_same(model(**feed), oracle.run(None, feed))
    assert model.stats.compilations == 2


def test_one_mask_is_searched_once(device):
    graph = (
        """g (bool[6] mask) => (int64[] y) { a = NonZero(mask) b = NonZero(mask) y = Add(a, b) }"""
    )
    twice = anydnn.load(parse(graph), device=device)
    once = anydnn.load(parse(graph.replace("b = NonZero(mask)", "b = Identity(a)")), device=device)
    mask = np.arange(6) % 3 == 1
    assert twice(mask).tolist() == once(mask).tolist() == [[2, 8]]
    assert twice.stats.kernels == once.stats.kernels


def test_parameters_given_at_run_time_may_change(device):
    graph = """g (float[4, 6] x, int64[2] shape, int64[1] axes) => (float[] y) {
        reshaped = Reshape(x, shape)
        y = ReduceSum(reshaped, axes)
    }"""
    model, x = anydnn.load(parse(graph), device=device), normal(4, 6)
    for shape, axis in [((2, 12), 0), ((8, 3), 0), ((8, 3), 1), ((-1, 2), 1), ((0, 6), 1)]:
        expected = x.reshape([size or 4 for size in shape]).sum(axis, keepdims=True)
        assert_same([model(x, shape, [axis])], [expected])

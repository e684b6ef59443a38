"""A rotary table that starts again holds LongRoPE's long angles after its short ones."""

import numpy as np
import pytest

import anydnn
from tests.support.onnx_helpers import by_onnxruntime, normal, parse

SHORT = 5


def attention(*angles):
    graph = """g (float[1, T, 64] x, int32[1] last, int32 total) => (float[1, T, 32] y) {
        y, keys, values = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1, do_rotary = 1> (x, "", "", "", "", last, total, c, s)
    }"""
    table = np.concatenate(angles, dtype=np.float32)
    return parse(graph, c=np.cos(table), s=np.sin(table))


@pytest.mark.parametrize("tokens", [SHORT, SHORT + 1, 11])
def test_a_prompt_takes_the_angles_for_its_length(tokens, device):
    rates = 100.0 ** -(np.arange(8) / 8)
    short, long = np.outer(range(SHORT), rates), np.outer(range(11), rates / 3)
    feed = {"x": normal(1, tokens, 64), "last": np.int32([tokens - 1])}
    feed["total"] = np.array(tokens, np.int32)
    (wanted,) = by_onnxruntime(attention(long if tokens > SHORT else short), feed)
    y = anydnn.load(attention(short, long), device=device)(**feed)
    np.testing.assert_allclose(y, wanted, atol=1e-5)

import pytest

import anydnn
from tests.support.onnx_helpers import assert_same, by_onnxruntime, normal, parse


def test_nodes_that_are_nearly_alike_keep_their_own_meanings(device):
    proto = parse("""g (float[6] x) => (float[] y) {
        y = Concat<axis = 0>(c, d, e, f)
        a = LeakyRelu<alpha = 0.5>(x)  b = LeakyRelu<alpha = 0.25>(a)  c = LeakyRelu<alpha = 0.5>(b)
        d, p = Split<num_outputs = 2>(x)  e, q, r = Split<num_outputs = 3>(x)
        f = Elu<alpha = 0.5>(x)
    }""")
    feed = {"x": -abs(normal(6))}
    assert_same(anydnn.load(proto, device=device)(**feed), by_onnxruntime(proto, feed)[0])


def test_a_sound_node_does_not_vouch_for_one_with_other_operands(device):
    proto = parse("g (float[6] x) => (float[] y) { a = Add(x, x)  y = Add(a, x, x) }")
    with pytest.raises(anydnn.ModelError, match=r"Add:1.*cannot have 3 inputs"):
        anydnn.load(proto, device=device)

"""What exporters mean by an attribute at zero or an empty list, which is what onnxruntime does."""

import io

import numpy as np
import pytest
from onnx import AttributeProto, helper

import anydnn
from tests.support.onnx_helpers import (
    assert_same,
    by_anydnn,
    by_onnxruntime,
    ints,
    normal,
    one_node,
    side_by_side,
)
from tests.support.template_cases import softmax

X = normal(2, 1, 5, 7)


def recurrent(operator, gates, **attributes):
    inputs = [normal(5, 2, 3), normal(1, 4 * gates, 3), normal(1, 4 * gates, 4)]
    return one_node(operator, inputs, 2, hidden_size=4, **attributes)


def test_a_clip_of_zero_clips_nothing(device):
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}
    plain, at_zero = (
        side_by_side(recurrent(*kind, **clip) for kind in gates.items())
        for clip in ({}, {"clip": 0.0})
    )
    actual = by_anydnn(*at_zero, device)
    assert_same(actual, by_onnxruntime(*plain))
    x, weights = (at_zero[1][name][0] for name in ("0.x0", "0.x1"))
    assert_same([actual[0][0, 0]], [np.tanh(x @ weights.T)])


def test_a_negative_clip_is_refused():
    with pytest.raises(anydnn.ModelError, match="clip must be positive"):
        by_anydnn(*recurrent("GRU", 3, clip=-1.0), "reference")


def causal(queries, keys, past=0, mask=None):
    cache = [normal(2, 3, past, 4), -normal(2, 3, past, 4)] if past else []
    inputs = [2 * normal(2, queries, 12), normal(2, keys, 12), np.cos(normal(2, keys, 12))]
    return one_node(
        "com.microsoft.MultiHeadAttention",
        [*inputs, None, mask, None, *cache],
        3 if past else 1,
        num_heads=3,
        unidirectional=1,
    )


def test_one_causal_query_attends_to_every_key(each_device):
    model, feed = causal(1, 5)
    query, key, value = (x.reshape(2, -1, 3, 4).swapaxes(1, 2) for x in feed.values())
    wanted = (softmax(query @ key.swapaxes(2, 3) / 2) @ value).reshape(2, 1, 12)
    actual = by_anydnn(model, feed, each_device)
    assert_same(actual, [wanted])
    assert_same(actual, by_onnxruntime(model, feed))


def test_causal_attention_with_any_lengths(device):
    lengths = [(1, 5, 6), (7, 5, 0), (5, 7, 0), (5, 7, 6), (5, 5, 6), (1, 1, 6)]
    masks = [None, np.int32([4, 2])]
    case = side_by_side(causal(*three, mask) for three in lengths for mask in masks)
    assert_same(by_anydnn(*case, device), by_onnxruntime(*case))


def grouped(**attributes):
    inputs = [normal(2, 5, 64), normal(2, 5, 32), -normal(2, 5, 32), None, None]
    inputs += [np.int32([4, 4]), np.int32(5)]
    operator = "com.microsoft.GroupQueryAttention"
    return one_node(operator, inputs, 3, num_heads=4, kv_num_heads=2, **attributes)


@pytest.mark.parametrize("attribute", [{"local_window_size": 0}, {"softcap": -1.0}], ids=str)
def test_settings_of_grouped_attention_that_mean_none(attribute):
    assert_same(by_anydnn(*grouped(**attribute), "reference"), by_onnxruntime(*grouped()))


def with_no_axes(case):
    empty = helper.make_attribute("axes", [], attr_type=AttributeProto.INTS)
    case[0].graph.node[0].attribute.append(empty)
    return case


def resized(*scales, **attributes):
    return one_node("Resize", [X, None, np.float32([1, 1, *scales])], constant=[2], **attributes)


EDGES = {
    "Squeeze of an empty input": (one_node("Squeeze", [X, ints()]), X[:, 0]),
    "Squeeze of an empty attribute": (with_no_axes(one_node("Squeeze", [X], opset=11)), X[:, 0]),
    "Resize of no axes": (with_no_axes(resized(2, 1)), X.repeat(2, 2)),
    "Resize to the same sizes": (resized(1.05, 1.1, mode="linear"), X),
}


@pytest.mark.parametrize("name", EDGES)
def test_edges_that_the_standard_leaves_open(name, device):
    case, wanted = EDGES[name]
    assert_same(by_anydnn(*case, device), [wanted], 0)
    assert_same(by_onnxruntime(*case), [wanted], 0)


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [9, 10])
def test_pytorchs_resize_to_another_tensors_size(opset, device):
    torch = pytest.importorskip("torch")

    class Fit(torch.nn.Module):
        def forward(self, x, like):
            return torch.nn.functional.interpolate(x, size=like.shape[2:])

    file, free = io.BytesIO(), {"x": {2: "h", 3: "w"}, "like": {2: "a", 3: "b"}}
    examples = torch.zeros(1, 2, 7, 13), torch.zeros(1, 1, 13, 25)
    options = {"input_names": list(free), "dynamic_axes": free, "opset_version": opset}
    torch.onnx.export(Fit(), examples, file, dynamo=False, **options)
    model = anydnn.load(file.getvalue(), device=device)
    for old, new in [((7, 13), (13, 25)), ((9, 11), (17, 23)), ((41, 15), (47, 31))]:
        x, like = normal(1, 2, *old), normal(1, 1, *new)
        assert_same([model(x, like)], [Fit()(torch.tensor(x), torch.tensor(like)).numpy()], 0)
        assert model.stats.kernels == 1

"""Operators and attributes that the standard's suite leaves out, against other implementations."""

import numpy as np
import pytest
from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

import anydnn
from anydnn.onnx.registry import CONVERTERS, MICROSOFT
from tests.support.onnx_examples import CASES, codes, microsoft, noise
from tests.support.onnx_helpers import (
    assert_same,
    by_anydnn,
    by_onnx_reference,
    by_onnxruntime,
    normal,
    one_node,
    parse,
    side_by_side,
)


@pytest.mark.parametrize("case", CASES)
def test_on_the_reference_device(case):
    assert_same(by_anydnn(*CASES[case], "reference"), by_onnxruntime(*CASES[case]))


@pytest.mark.peers
@pytest.mark.parametrize("case", CASES)
def test_on_opencl(case, device):
    assert_same(by_anydnn(*CASES[case], device), by_onnxruntime(*CASES[case]))


def test_each_of_onnxruntimes_operators_has_a_case():
    tested = {(n.domain, n.op_type) for model, _ in CASES.values() for n in model.graph.node}
    untested = {key[1] for key in CONVERTERS.keys() - tested if key[0] == MICROSOFT}
    assert untested == {"DynamicQuantizeLSTM", "Tokenizer"}  # They have the next tests.


@pytest.mark.parametrize(
    "rule",
    [
        {"separators": [" ", ", ?"], "mark": 0, "mincharnum": 2},
        {"separators": [""], "mark": 1, "mincharnum": 1},
        {"tokenexp": "[a-z]+|[0-9]", "mark": 1, "mincharnum": 1},
    ],
)
def test_tokenizer_splits_as_onnxruntimes_does(rule, device):
    texts = np.array([["a cat, 42 dogs", "één"], ["", "no  end "]], object)
    case = microsoft("Tokenizer", texts, pad_value="#", **rule)
    assert by_anydnn(*case, device)[0].tolist() == by_onnxruntime(*case)[0].tolist()


def test_dynamic_quantize_lstm_is_an_lstm_on_decoded_weights(device):
    # Seven bits, because onnxruntime's products of eight saturate on some processors.
    weights, recurrence = codes(1, 4, 24, dtype=np.int8) // 2, codes(1, 6, 24, dtype=np.int8) // 2
    x, scales, zero = noise(5, 3, 4), np.abs(noise(2, 1, 24)) / 100, np.zeros((1, 24), np.int8)
    inputs = x, weights, recurrence, *[None] * 5, scales[0], zero, scales[1], zero
    quantized = microsoft("DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=6)
    decoded = [(w * s).swapaxes(1, 2) for w, s in zip((weights, recurrence), scales, strict=True)]
    actual = by_anydnn(*quantized, device)
    assert_same(actual, by_onnxruntime(*one_node("LSTM", [x, *decoded], 3, hidden_size=6)))
    assert_same(actual, by_onnxruntime(*quantized), tolerance=0.01)  # it rounds x and h to 8 bits


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize("length", [-1, 6])
def test_a_length_outside_the_time_axis_is_an_error(operator, gates, length, device):
    operands = noise(5, 2, 4), noise(1, gates * 6, 4), noise(1, gates * 6, 6)
    model = one_node(operator, [*operands, None, np.int32([5, length])], hidden_size=6)
    with pytest.raises(anydnn.InputError, match=f"{operator} 'node'.*exceeds the time axis"):
        by_anydnn(*model, device)


def test_packed_inputs_of_attention_mean_the_same_as_separate_ones(device):
    packed = noise(2, 5, 3, 3, 4)
    query, key, value = np.moveaxis(packed, 3, 0).reshape(3, 2, 5, 12)
    expected = by_onnxruntime(*microsoft("MultiHeadAttention", query, key, value, num_heads=3))
    for inputs in ([packed], [query, packed[:, :, :, 1:]]):
        assert_same(
            by_anydnn(*microsoft("MultiHeadAttention", *inputs, num_heads=3), device), expected
        )


def test_batch_norm_before_opset_14_also_gives_the_batch_statistics(device):
    x = noise(4, 3, 5)
    actual = by_anydnn(*one_node("BatchNormalization", [x, *abs(noise(4, 3))], 5, opset=9), device)
    assert_same(actual[3:], [x.mean((0, 2)), x.var((0, 2))])


NEEDS_A_CODEBOOK = ("gguf:iq1", "gguf:iq2", "gguf:iq3")


def packed_blocks(format):
    elements, length = GGUF_BLOCK_SIZES[GGUF_FORMATS[format]]
    blocks = np.random.default_rng(length).integers(0, 256, 6 * length, np.uint8)
    return one_node("DequantizePacked", [blocks], opset=29, format=format, shape=[3, 2 * elements])


@pytest.mark.parametrize("on_opencl", [False, pytest.param(True, marks=pytest.mark.peers)])
@pytest.mark.filterwarnings("ignore:.* encountered in")
def test_gguf_formats(on_opencl, device):
    formats = [name for name in GGUF_FORMATS if not name.startswith(NEEDS_A_CODEBOOK)]
    model = side_by_side(map(packed_blocks, formats))
    actual = by_anydnn(*model, device if on_opencl else "reference")
    for name, mine, theirs in zip(formats, actual, by_onnx_reference(*model), strict=True):
        np.testing.assert_allclose(mine, theirs, 1e-5, 1e-37, err_msg=name)
    with pytest.raises(anydnn.UnsupportedError, match="got 'gguf:iq2_xs'"):
        by_anydnn(*packed_blocks("gguf:iq2_xs"), "reference")


def test_gradient_at_other_values_than_the_graph_has(device):
    graph = """g (float[3] a, float[3] b, float[3] at) => (float[3] y, float[3] da, float[3] db) {
        product = Mul(a, b)
        wave = Sin(product)
        y = Mul(wave, w)
        da, db = ai.onnx.preview.training.Gradient <xs = ["a", "b"], y = "y"> (at, fixed)
    }"""
    (a, b, at, fixed, w) = normal(5, 3)
    actual = anydnn.load(parse(graph, w=w, fixed=fixed), device=device)(a, b, at)
    slope = np.cos(at * fixed) * w
    assert_same(actual, [np.sin(a * b) * w, slope * fixed, slope * at])


def test_text_goes_in_and_a_label_comes_out(device, tmp_path):
    graph = """g (string[1] text) => (string[1] label, float[1, 2] scores, string[] words) {
        parts, count = StringSplit(text)
        row = Flatten <axis = 0> (parts)
        words = StringNormalizer <case_change_action = "LOWER",
            stopwords = ["a"], locale = "C"> (row)
        counts = TfIdfVectorizer <mode = "TF", min_gram_length = 1, max_gram_length = 2,
            max_skip_count = 0, ngram_counts = [0, 2], ngram_indexes = [0, 1, 2],
            pool_strings = ["good", "bad", "not", "good"]> (words)
        scores = MatMul(counts, w)
        best = ArgMax <axis = 1, keepdims = 0> (scores)
        label = Gather(labels, best)
    }"""
    labels = np.array(["négatif", "positif"], object)
    proto = parse(graph, w=np.float32([[0, 1], [1, 0], [3, 0]]), labels=labels)
    model = anydnn.load(proto, device=device)
    model.save(tmp_path / "saved.onnx")
    for text, label in [("A GOOD film", "positif"), ("Not a good film, no", "négatif")]:
        expected = by_onnxruntime(tmp_path / "saved.onnx", {"text": np.array([text], object)})
        assert_same(model([text]), expected)
        assert expected[0].tolist() == [label]
        assert model.stats.host_nodes == 2
    assert [port.name for port in model.inputs] == ["text"]
    assert "MatMul" in {node["type"] for node in model.describe()}
    with pytest.raises(anydnn.InputError, match="'text' must be an array of strings"):
        model([1.5])

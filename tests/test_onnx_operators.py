"""Operators and attributes that the standard's suite leaves out, against onnxruntime."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from anydnn.onnx.parsing import CONVERTERS
from anydnn.onnx.registry import MICROSOFT
from tests.onnx_helpers import assert_same, by_anydnn, by_onnxruntime, ints, normal, one_node

rng = np.random.default_rng(0)


def noise(*shape):
    return rng.standard_normal(shape, np.float32) / 2


def codes(*shape, dtype=np.uint8):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def recurrent(operator, gates, *more, **attributes):
    operands = [
        noise(5, 3, 4),
        noise(2, gates * 6, 4),
        noise(2, gates * 6, 6),
        noise(2, gates * 12),
    ]
    inputs = [*operands, np.int32([5, 2, 3]), noise(2, 3, 6), *more]
    outputs = 3 if operator == "LSTM" else 2
    return one_node(
        operator, inputs, outputs, hidden_size=6, direction="bidirectional", **attributes
    )


def microsoft(operator, *inputs, **attributes):
    return one_node(f"com.microsoft.{operator}", inputs, **attributes)


def grouped(length, past, **attributes):
    inputs = [
        noise(1, length, 64),
        noise(1, length, 32),
        noise(1, length, 32),
        *noise(2, 1, 2, past, 16),
    ]
    inputs += [np.int32([past + length - 1]), np.int32(past + length)]
    inputs += [np.cos(ANGLES), np.sin(ANGLES)] * attributes.get("do_rotary", 0)
    return microsoft(
        "GroupQueryAttention", *inputs, outputs=3, num_heads=4, kv_num_heads=2, **attributes
    )


def n_bits(bits, zero_points):
    inputs = (
        noise(2, 3, 40),
        codes(5, 3, 2 * bits),
        noise(5, 3) / 2**bits,
        zero_points,
        None,
        noise(5),
    )
    return microsoft(
        "MatMulNBits", *inputs, constant=[1, 2, 3], K=40, N=5, block_size=16, bits=bits
    )


X, IMAGE, ANGLES = noise(2, 3, 8), noise(2, 4, 5, 6), 4 * noise(20, 8)
BOXES = np.float32([[0, 0, 4, 3], [1.5, -2, 9, 4.5], [2, 2, 2.2, 2.1]])

CASES = {
    "Softmax before opset 13": one_node("Softmax", [IMAGE], opset=11, axis=2),
    "Hardmax before opset 13": one_node("Hardmax", [IMAGE], opset=11),
    "Clip with attributes": one_node("Clip", [X], opset=10, min=-0.25),
    "Slice with attributes": one_node(
        "Slice", [X], opset=9, starts=[1, -3], ends=[9, -1], axes=[1, 2]
    ),
    "Pad with attributes": one_node("Pad", [X], opset=10, pads=[0, 1, -2, 0, -1, 3], value=2.0),
    "Pad cropping at an edge": one_node("Pad", [X, ints(0, 1, -2, 0, -1, 3)], mode="edge"),
    "Split with an attribute": one_node("Split", [X], 2, opset=11, split=[5, 3], axis=-1),
    "TopK with an attribute": one_node("TopK", [X], 2, opset=9, k=2),
    "Upsample": one_node("Upsample", [IMAGE], opset=7, scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
    "Resize in opset 10": one_node("Resize", [IMAGE, np.float32([1, 1, 0.6, 1.5])], opset=10),
    "Resize by a scale that rounds down": one_node("Resize", [noise(10), None, np.float32([0.7])]),
    "BatchNormalization by element": one_node(
        "BatchNormalization", [X, *np.abs(noise(4, 3, 8))], opset=7, spatial=0
    ),
    "Div of integers": one_node("Div", [np.int32([7, -7, 7, -7]), np.int32([2, 2, -2, -2])]),
    "ReduceMean of integers": one_node("ReduceMean", [ints(2**40 + 1, 2**40 + 4, -2)]),
    "GlobalLpPool": one_node("GlobalLpPool", [IMAGE], p=3),
    "ConvTranspose in groups": one_node(
        "ConvTranspose", [IMAGE, noise(4, 3, 2, 3)], group=2, strides=[2, 1]
    ),
    "Det": one_node("Det", [normal(3, 5, 5)]),
    "DFT of a shorter length": one_node("DFT", [noise(2, 9, 2), np.int64(6)], inverse=1),
    "RoiAlign, adaptive": one_node("RoiAlign", [IMAGE, BOXES, ints(1, 0, 1)], output_height=2),
    "RNN": recurrent("RNN", 1, activations=["LeakyRelu", "Relu"], activation_alpha=[0.3]),
    "GRU": recurrent("GRU", 3, clip=0.7),
    "GRU, linear before reset": recurrent("GRU", 3, linear_before_reset=1),
    "LSTM with peepholes": recurrent("LSTM", 4, noise(2, 3, 6), noise(2, 18), clip=0.7),
    "LSTM with coupled gates": recurrent("LSTM", 4, input_forget=1),
    "DynamicQuantizeLinear of zeros": one_node("DynamicQuantizeLinear", [0 * X], 3),
    "MatMulInteger by column": one_node(
        "MatMulInteger", [codes(2, 3, 8), codes(8, 5), np.uint8(9), codes(5)]
    ),
    "SimplifiedLayerNormalization": one_node("SimplifiedLayerNormalization", [X, noise(8)]),
    "BiasGelu": microsoft("BiasGelu", X, noise(8)),
    "FastGelu": microsoft("FastGelu", X),
    "QuickGelu": microsoft("QuickGelu", X, alpha=1.5),
    "FusedMatMul": microsoft(
        "FusedMatMul",
        noise(8, 2, 3),
        noise(5, 2, 8),
        alpha=0.5,
        transA=1,
        transB=1,
        transBatchA=1,
        transBatchB=1,
    ),
    "FusedConv": microsoft(
        "FusedConv",
        *(IMAGE, noise(4, 4, 1, 1), noise(4), IMAGE),
        activation="Clip",
        activation_params=[-0.5, 0.25],
    ),
    "SkipLayerNormalization": microsoft(
        "SkipLayerNormalization", X, X[::-1], *noise(3, 8), outputs=4
    ),
    "SkipSimplifiedLayerNormalization": microsoft(
        "SkipSimplifiedLayerNormalization", X, X[::-1], noise(8), outputs=4
    ),
    "EmbedLayerNormalization": microsoft(
        "EmbedLayerNormalization",
        *(np.int32([[4, 0, 6]]), np.int32([[0, 1, 1]]), noise(7, 8), noise(9, 8), noise(2, 8)),
        *(*noise(2, 8), np.int32([[1, 1, 0]])),
        outputs=3,
    ),
    "DynamicQuantizeMatMul": microsoft(
        "DynamicQuantizeMatMul", X, codes(8, 5), np.abs(noise(5)) / 100, codes(5), noise(5)
    ),
    "MatMulNBits": n_bits(4, None),
    "MatMulNBits with zero points": n_bits(4, codes(5, 2)),
    "MatMulNBits with 8 bits": n_bits(8, codes(5, 3)),
    "GatherBlockQuantized": microsoft(
        "GatherBlockQuantized", codes(7, 24), ints([6, -2]), noise(7, 3), codes(7, 2), block_size=16
    ),
    "GatherBlockQuantized about the middle": microsoft(
        "GatherBlockQuantized", codes(7, 24), ints(3), noise(7, 3), block_size=16
    ),
    "Attention with lengths": microsoft(
        "Attention", X, noise(8, 24), noise(24), np.int32([3, 2]), num_heads=2
    ),
    "Attention with a past": microsoft(
        "Attention",
        *(X, noise(8, 24), noise(24), np.int32([[0, 1, 1, 1, 1], [1] * 5]), noise(2, 2, 2, 2, 4)),
        outputs=2,
        num_heads=2,
        unidirectional=1,
    ),
    "MultiHeadAttention": microsoft(
        "MultiHeadAttention",
        *(X, noise(2, 5, 8), noise(2, 5, 6), noise(22), np.int32([[1, 1, 0, 1, 0], [1] * 5])),
        noise(1, 2, 3, 5),
        num_heads=2,
        scale=0.3,
    ),
    "RotaryEmbedding": microsoft(
        "RotaryEmbedding", noise(2, 3, 32), ints(4), np.cos(ANGLES), np.sin(ANGLES)
    ),
    "RotaryEmbedding of a part": microsoft(
        "RotaryEmbedding",
        *(noise(1, 2, 3, 24), ints([7, 1, 3]), np.cos(ANGLES), np.sin(ANGLES)),
        interleaved=1,
        num_heads=2,
        rotary_embedding_dim=16,
    ),
    "GroupQueryAttention on a prompt": grouped(5, 0, do_rotary=1),
    "GroupQueryAttention on a token": grouped(1, 6, do_rotary=1, softcap=0.5),
    "GroupQueryAttention in a window": grouped(3, 4, local_window_size=3),
}


@pytest.mark.parametrize("case", CASES)
def test_on_the_reference_device(case):
    assert_same(by_anydnn(*CASES[case]), by_onnxruntime(*CASES[case]))


@pytest.mark.large
@pytest.mark.parametrize("case", CASES)
def test_on_opencl(case, device):
    assert_same(by_anydnn(*CASES[case], device), by_onnxruntime(*CASES[case]))


def test_dynamic_quantize_lstm_is_an_lstm_on_decoded_weights():
    # Seven bits, because onnxruntime's products of eight saturate on some processors.
    weights, recurrence = codes(1, 4, 24, dtype=np.int8) // 2, codes(1, 6, 24, dtype=np.int8) // 2
    x, scales, zero = noise(5, 3, 4), np.abs(noise(2, 1, 24)) / 100, np.zeros((1, 24), np.int8)
    inputs = x, weights, recurrence, *[None] * 5, scales[0], zero, scales[1], zero
    quantized = microsoft("DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=6)
    decoded = [(w * s).swapaxes(1, 2) for w, s in zip((weights, recurrence), scales, strict=True)]
    actual = by_anydnn(*quantized)
    assert_same(actual, by_onnxruntime(*one_node("LSTM", [x, *decoded], 3, hidden_size=6)))
    assert_same(actual, by_onnxruntime(*quantized), tolerance=0.01)  # it rounds x and h to 8 bits


def test_the_manual_lists_what_is_missing_and_what_is_extra():
    manual = (Path(__file__).parents[1] / "docs/onnx.md").read_text()

    def listed(heading):
        (row,) = (line for line in manual.splitlines() if line.startswith(f"| {heading} |"))
        return set(re.findall(r"\w+", row.split("|")[2]))

    missing = {
        schema.name
        for schema in onnx.defs.get_all_schemas()
        if schema.domain != "ai.onnx.ml"
        and (schema.domain, schema.name) not in CONVERTERS
        and not (schema.has_function or schema.has_context_dependent_function)
    }
    assert listed("standard, not supported") == missing
    assert listed("com.microsoft") == {name for domain, name in CONVERTERS if domain == MICROSOFT}

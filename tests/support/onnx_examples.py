"""Nodes with the operators and attributes that the standard's suite leaves out."""

import ml_dtypes
import numpy as np
from onnx import helper

from tests.support.onnx_helpers import ints, normal, one_node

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


def grouped(length, past, *more, **attributes):
    inputs = [
        noise(1, length, 64),
        noise(1, length, 32),
        noise(1, length, 32),
        *noise(2, 1, 2, past, 16),
    ]
    inputs += [np.int32([past + length - 1]), np.int32(past + length)]
    inputs += [np.cos(ANGLES), np.sin(ANGLES)] * attributes.get("do_rotary", 0)
    return microsoft(
        "GroupQueryAttention", *inputs, *more, outputs=3, num_heads=4, kv_num_heads=2, **attributes
    )


def rotated_in_space(**attributes):
    places, tables = rng.integers(8, size=(3, 2, 3)), (np.cos(ANGLES), np.sin(ANGLES))
    sections = {"mrope_section": [4, 3, 1], "num_heads": 2}
    return microsoft("MRotaryEmbedding", noise(2, 3, 32), places, *tables, **sections, **attributes)


def linear(length, heads, *more, **attributes):
    """`heads` counts those of the query, the key and the value."""
    inputs = (noise(2, length, n * depth) for n, depth in zip(heads, (4, 4, 3), strict=True))
    counts = {"q_num_heads": heads[0], "kv_num_heads": heads[2]}
    return microsoft("LinearAttention", *inputs, *more, outputs=2, **counts, **attributes)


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


def quantized(*shape):
    """Codes with their scale and zero point."""
    return codes(*shape), np.float32(rng.uniform(0.01, 0.02)), np.uint8(rng.integers(100, 150))


def with_attribute(case, name, value):
    case[0].graph.node[0].attribute.append(helper.make_attribute(name, value))
    return case


def bnb4(kind):
    inputs = noise(3, 24), codes(60), noise(8)
    return microsoft(
        "MatMulBnb4", *inputs, constant=[1, 2], K=24, N=5, block_size=16, quant_type=kind
    )


def grams(mode, **pool):
    tokens = rng.integers(1, 4, (3, 12))
    return one_node(
        "TfIdfVectorizer",
        [tokens if "pool_int64s" in pool else tokens.astype(str).astype(object)],
        mode=mode,
        min_gram_length=1,
        max_gram_length=3,
        max_skip_count=2,
        ngram_counts=[0, 2, 6],
        ngram_indexes=[0, 1, 2, 3, 4, 5],
        weights=[0.5, 2.0, 3.0, 0.25, 5.0, 7.0],
        **pool,
    )


WORDS = np.array([["één", "", "Two words"], ["a b  c", "Two words", "A"]], object)
POOL = [3, 1, 1, 2, 3, 3, 2, 1, 3, 2, 1, 1]
RESULT = np.float32(0.023), np.uint8(120)
X, IMAGE, ANGLES = noise(2, 3, 8), noise(2, 4, 5, 6), 4 * noise(20, 8)
BOXES = np.float32([[0, 0, 4, 3], [1.5, -2, 9, 4.5], [2, 2, 2.2, 2.1]])
ROUTES = np.float32([np.roll([0, 1.5, 0.5, 1], n) for n in range(6)])

CASES = {
    "Softmax before opset 13": one_node("Softmax", [IMAGE], opset=11, axis=2),
    "Hardmax before opset 13": one_node("Hardmax", [IMAGE], opset=11),
    "Clip with attributes": one_node("Clip", [np.where(X > 0.5, np.inf, X)], opset=10, min=-0.25),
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
    "OneHot in opset 9": one_node(
        "OneHot", [ints(2, 0, 7), np.int64(3), np.float32([2, 5])], opset=9
    ),
    "Cast of floats": one_node("Cast", [X], to=11),
    "CumSum of float32": one_node("CumSum", [X, np.int64(1)], exclusive=1, reverse=1),
    "Range": one_node("Range", [np.float32(0.5), np.float32(-2), np.float32(-0.75)]),
    "Resize in opset 11": one_node(
        "Resize", [IMAGE, noise(0), noise(0), ints(2, 4, 7, 3)], opset=11, mode="linear"
    ),
    "Conv with a bias": one_node("Conv", [IMAGE, noise(3, 4, 2, 3), noise(3)], pads=[0, 0, 1, 1]),
    "CastLike of floats": one_node("CastLike", [X, np.float64(0)]),
    "Div of integers": one_node("Div", [np.int32([7, -7, 7, -7]), np.int32([2, 2, -2, -2])]),
    "ReduceMean of integers": one_node("ReduceMean", [ints(2**40 + 1, 2**40 + 4, -2)]),
    "GlobalLpPool": one_node("GlobalLpPool", [IMAGE], p=3),
    "ConvTranspose in groups": one_node(
        "ConvTranspose", [IMAGE, noise(4, 3, 2, 3), noise(6)], group=2, strides=[2, 1]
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
    "GroupQueryAttention with positions and a bias": grouped(
        1, 6, ints([11]), noise(1, 4, 1, 7), do_rotary=1
    ),
    "GroupQueryAttention with a prompt's positions": grouped(3, 0, ints([2, 3, 4]), do_rotary=1),
    "Gelu": microsoft("Gelu", X),
    "FusedGemm": microsoft(
        "FusedGemm",
        X[0],
        noise(5, 8),
        noise(5),
        transB=1,
        activation="LeakyRelu",
        activation_alpha=0.3,
    ),
    "QuantizeLinear": microsoft("QuantizeLinear", X, np.float32([0.1, 0.2, 0.01]), codes(3)),
    "DequantizeLinear": microsoft("DequantizeLinear", codes(2, 3, 8), noise(3), codes(3)),
    "DequantizeLinear of weights in blocks": one_node(
        "DequantizeLinear",
        [codes(7, 20).astype(ml_dtypes.int4), noise(7, 3), codes(7, 3).astype(ml_dtypes.int4)],
        constant=[0, 1, 2],
        block_size=8,
    ),
    "MatMulIntegerToFloat": microsoft(
        "MatMulIntegerToFloat",
        *(codes(2, 3, 8), codes(8, 5), np.float32(0.01), noise(5) / 50),
        *(np.uint8(9), codes(5), noise(5)),
    ),
    "MatMulNBits with 2 bits": n_bits(2, None),
    "MatMulBnb4 with small floats": bnb4(0),
    "MatMulBnb4 with quantiles": bnb4(1),
    "GatherBlockQuantized of int4": microsoft(
        "GatherBlockQuantized",
        *(codes(7, 32).astype(ml_dtypes.int4), ints(3, 0), noise(7, 2)),
        constant=[0, 2],
        block_size=16,
    ),
    "QAttention": microsoft(
        "QAttention",
        *(codes(2, 3, 8), codes(8, 24), noise(24), np.float32(0.01), np.float32(0.003)),
        *(np.int32([3, 2]), np.uint8(120), np.uint8(130)),
        num_heads=2,
    ),
    "QGemm": microsoft(
        "QGemm", *quantized(3, 8), *quantized(5, 8), np.int32([9, -800, 0, 5, 70]), transB=1
    ),
    "QGemm to bytes": microsoft(
        "QGemm", *quantized(3, 8), *quantized(8, 5), None, *RESULT, alpha=0.5
    ),
    "QLinearAdd": microsoft("QLinearAdd", *quantized(3, 8), *quantized(8), *RESULT),
    "QLinearMul": microsoft("QLinearMul", *quantized(3, 8), *quantized(3, 1), *RESULT),
    "QLinearSigmoid": microsoft("QLinearSigmoid", *quantized(3, 8), *RESULT),
    "QLinearLeakyRelu": microsoft("QLinearLeakyRelu", *quantized(3, 8), *RESULT, alpha=0.2),
    "QLinearWhere": microsoft(
        "QLinearWhere", X[0] > 0, *quantized(3, 8), *quantized(3, 8), *RESULT
    ),
    "QLinearConcat": microsoft(
        "QLinearConcat", *RESULT, *quantized(3, 8), *quantized(3, 2), axis=1
    ),
    "QLinearGlobalAveragePool": microsoft(
        "QLinearGlobalAveragePool", *quantized(2, 3, 4, 5), *RESULT, channels_last=1
    ),
    "QLinearAveragePool": microsoft(
        "QLinearAveragePool",
        *quantized(2, 3, 4, 5),
        *RESULT,
        kernel_shape=[2, 3],
        pads=[1, 0, 0, 1],
    ),
    "QLinearSoftmax": with_attribute(
        microsoft(
            "QLinearSoftmax",
            *quantized(3, 8),
            np.float32(1 / 256),
            np.uint8(0),
            constant=range(1, 5),
        ),
        "opset",
        13,
    ),
    "QEmbedLayerNormalization": microsoft(
        "QEmbedLayerNormalization",
        *(np.int32([[4, 0, 6]]), np.int32([[0, 1, 1]]), codes(7, 8), codes(9, 8), codes(2, 8)),
        *(*codes(2, 8), np.int32([[1, 1, 0]]), *abs(noise(5)) / 50, *codes(5)),
        outputs=2,
    ),
    "ConvInteger with padding": one_node(
        "ConvInteger",
        [codes(2, 4, 5, 6), codes(6, 2, 3, 2), np.uint8(77), np.uint8(130)],
        group=2,
        pads=[1, 0, 2, 1],
    ),
    "MaxRoiPool": one_node(
        "MaxRoiPool",
        [
            IMAGE,
            np.float32([[1, 0, 1, 9, 7], [0, -5, 3, 5, 20], [1, 30, 2, 35, 3], [0, 4, 4, 4, 4]]),
        ],
        pooled_shape=[2, 3],
        spatial_scale=0.5,
    ),
    "TfIdfVectorizer": grams("TFIDF", pool_int64s=POOL),
    "TfIdfVectorizer on strings": grams("IDF", pool_strings=[str(n) for n in POOL]),
    "Gather of strings": one_node("Gather", [WORDS, ints(2, 0, -2)], constant=[0], axis=1),
    "Where of strings": one_node("Where", [X[0, :2, :3] > 0, WORDS, WORDS[0]]),
    "Concat of strings": one_node("Concat", [WORDS, WORDS[::-1]], constant=[1], axis=0),
    "StringSplit": one_node("StringSplit", [WORDS], 2, delimiter=" "),
    "RegexFullMatch": one_node("RegexFullMatch", [WORDS], pattern=r"\pL[[:alpha:]é]*"),
    "GroupQueryAttention in a window": grouped(3, 4, local_window_size=3),
    "GroupQueryAttention with sinks": grouped(3, 4, None, None, noise(4), do_rotary=1),
    "MRotaryEmbedding": rotated_in_space(),
    "MRotaryEmbedding in turn": rotated_in_space(mrope_layout=1, interleaved=1),
    "MoE": microsoft(
        "MoE",
        X,
        ROUTES,
        noise(4, 6, 8),
        noise(4, 6),
        noise(4, 8, 6),
        noise(4, 8),
        k=2,
        activation_type="silu",
    ),
    "QMoE": microsoft(
        "QMoE",
        *(X, ROUTES, codes(4, 16, 4), noise(4, 16) / 4, noise(4, 16)),
        *(codes(4, 8, 4), noise(4, 8) / 4, noise(4, 8)),
        k=2,
        activation_type="swiglu",
        swiglu_fusion=1,
        normalize_routing_weights=1,
        constant=[2, 3, 5, 6],
    ),
    "CausalConvWithState": microsoft(
        "CausalConvWithState",
        X,
        noise(3, 1, 4),
        noise(3),
        noise(2, 3, 3),
        outputs=2,
        activation="silu",
    ),
    "CausalConvWithState from nothing": microsoft(
        "CausalConvWithState", X[..., :2], noise(3, 1, 3), outputs=2, dilation=2
    ),
    "LinearAttention": linear(
        3, (2, 2, 4), noise(2, 4, 4, 3), -abs(noise(2, 3, 4)), noise(2, 3, 4)
    ),
    "LinearAttention on a token": linear(
        1, (4, 2, 2), noise(2, 2, 4, 3), noise(2, 1, 8), update_rule="gated", scale=0.7
    ),
    "LinearAttention by the delta rule": linear(
        3, (2, 2, 2), None, None, noise(2, 3, 1), update_rule="delta"
    ),
    "LinearAttentionGate": microsoft("LinearAttentionGate", X, *noise(2, 8), -X, outputs=2),
    "GatedRMSNorm": microsoft("GatedRMSNorm", X, noise(4), noise(2, 3, 8), epsilon=0.1),
    "GatedAdd": microsoft("GatedAdd", X, noise(2, 3, 8), noise(2, 3, 1)),
}

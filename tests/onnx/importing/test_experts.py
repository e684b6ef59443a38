"""Mixtures of experts, beside onnxruntime and the formulas that only its GPU providers follow."""

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import anydnn
from tests.support import error
from tests.support.onnx_helpers import (
    assert_same,
    by_anydnn,
    by_onnxruntime,
    normal,
    one_node,
    side_by_side,
)

EXPERTS, WIDTH, INNER = 5, 64, 32
SWIGLU = {
    "activation_type": "swiglu",
    "swiglu_fusion": 1,
    "activation_alpha": 1.702,
    "activation_beta": 1.0,
    "swiglu_limit": 0.7,
}
FUSED, DOWN = (EXPERTS, 2 * INNER, WIDTH), (EXPERTS, WIDTH, INNER)


def bytes_of(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)


def plain(tokens, first=None, third=None, logits=None, second=None, **attributes):
    rows = INNER * (2 if attributes.get("swiglu_fusion") else 1)
    first = normal(EXPERTS, rows, WIDTH) / 8 if first is None else first
    second = normal(*DOWN) / 8 if second is None else second
    logits = normal(tokens, EXPERTS) if logits is None else logits
    inputs = [normal(1, tokens, WIDTH), logits, first, normal(EXPERTS, rows), second]
    inputs += [normal(*DOWN[:2]), third]
    return one_node("com.microsoft.MoE", inputs, constant=range(2, 7), **{"k": 2, **attributes})


def quantised(tokens, bits=4, block=32, has_zero_points=False, more=(), **attributes):
    inputs, zero_points = [normal(1, tokens, WIDTH), normal(tokens, EXPERTS)], []
    for *rows, depth in FUSED, DOWN:
        blocks = [*rows, depth // block] if block else rows
        inputs += [bytes_of(*rows, depth * bits // 8), normal(*blocks) / 2**bits / 2, normal(*rows)]
        zero_points += [bytes_of(*blocks[:-1], -(-blocks[-1] * bits // 8))]
    inputs += [None] * 3 + (zero_points if has_zero_points else [None] * 2) + [None, *more]
    settings = {"k": 2, "normalize_routing_weights": 1, "expert_weight_bits": bits, **SWIGLU}
    settings |= {"block_size": block or None, **attributes}
    return one_node("com.microsoft.QMoE", inputs, constant=range(2, 14), **settings)


ALL_TO_TWO = np.float32([[0, 3, 0, 0, 2]] * 23)
CASES = {
    **{name: plain(3, activation_type=name) for name in ("relu", "gelu", "silu", "identity")},
    "a token": plain(1, normalize_routing_weights=1, **SWIGLU),
    "no limit": plain(2, activation_type="swiglu", swiglu_fusion=1),
    "a prompt": plain(37, **SWIGLU),
    "a prompt beyond the largest tile": plain(700, **SWIGLU),
    "idle experts": plain(23, logits=ALL_TO_TWO),
    "ties": plain(23, logits=ALL_TO_TWO, k=3),
    "every expert": plain(9, k=EXPERTS),
    "the older shapes": plain(2, second=normal(EXPERTS, INNER, WIDTH), first=normal(*DOWN) / 8),
    "4 bits for a token": quantised(1),
    "4 bits in a prompt": quantised(37, block=16, has_zero_points=True),
    "4 bits by row": quantised(3, block=0, has_zero_points=True),
    "8 bits by row": quantised(3, 8, block=0),
    "2 bits": quantised(3, 2),
    "routing weights": quantised(3, more=[abs(normal(3, EXPERTS)) + 1]),
    "bare routing weights": quantised(
        3, more=[abs(normal(3, EXPERTS))], normalize_routing_weights=0
    ),
}
ON_OPENCL = ["4 bits for a token", "4 bits in a prompt"]


@pytest.mark.parametrize("name", CASES)
def test_on_the_reference_device(name):
    assert_same(by_anydnn(*CASES[name], "reference"), by_onnxruntime(*CASES[name]))


def test_on_opencl(device):
    case = side_by_side(CASES[name] for name in ON_OPENCL)
    assert_same(by_anydnn(*case, device), by_onnxruntime(*case))


@pytest.mark.large
@pytest.mark.parametrize("name", CASES)
def test_each_on_opencl(name, each_device):
    assert_same(by_anydnn(*CASES[name], each_device), by_onnxruntime(*CASES[name]))


@pytest.mark.peers
@pytest.mark.parametrize("tokens", [1, 40])
def test_weights_stay_packed_and_none_is_copied(tokens, device):
    inputs = [normal(tokens, 1024), normal(tokens, 8)]
    for _ in range(2):
        inputs += [bytes_of(8, 1024, 512), normal(8, 1024, 32) / 128, None]
    settings = {"k": 2, "normalize_routing_weights": 1, "block_size": 32}
    proto, feed = one_node("com.microsoft.QMoE", inputs, constant=range(2, 8), **settings)
    model = anydnn.load(proto, device=device)
    assert error(model.run(feed)["y0"], by_onnxruntime(proto, feed)[0]) < 1e-5
    assert model.stats.peak_bytes < 1.15 * proto.ByteSize()


def test_gates_may_lie_in_a_half_or_in_a_matrix_of_their_own():
    gates, factors = normal(2, EXPERTS, INNER, WIDTH) / 8
    cases = [
        plain(3, np.stack([gates, factors], 2).reshape(FUSED), **SWIGLU),
        plain(3, np.concatenate([gates, factors], 1), **SWIGLU | {"swiglu_fusion": 2}),
        plain(3, gates, factors, **SWIGLU | {"swiglu_fusion": 0}),
    ]
    for model, _ in cases:
        model.graph.node[0].input[3] = ""
    for case in cases[1:]:
        assert_same(by_anydnn(*case, "reference"), by_onnxruntime(*cases[0]))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def by_formula(case, activate, weights_of):
    """Every expert on every token. `weights_of` gives one token's weights of all the experts."""
    held = {x.name: numpy_helper.to_array(x) for x in case[0].graph.initializer}
    x, logits = case[1].values()
    hidden = activate(np.einsum("td,end->ten", x[0], held["x2"]) + held["x3"])
    y = np.einsum("ten,edn->ted", hidden, held["x4"]) + held["x5"]
    weights = np.array([weights_of(row) for row in logits])
    return [np.einsum("ted,te->td", y, weights)[None].astype(np.float32)]


def softmax_of_the_best(row):
    return np.exp(row) / np.exp(row).sum() * (row >= np.sort(row)[-2])


def geglu(y):
    gate = y[..., ::2]
    return gate * sigmoid(2 * np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)) * y[..., 1::2]


def limited_after(y):
    gate, factor = y[..., ::2], y[..., 1::2]
    return np.minimum(gate * sigmoid(1.702 * gate), 0.7) * (factor.clip(-0.7, 0.7) + 1)


@pytest.mark.parametrize(
    ("attributes", "activate"),
    [
        ({"activation_type": "relu2"}, lambda y: np.maximum(y, 0) ** 2),
        (SWIGLU | {"activation_type": "geglu"}, geglu),
        (SWIGLU | {"swiglu_limit_after_activation": 1}, limited_after),
    ],
)
def test_activations_of_the_gpu_providers(attributes, activate):
    case = plain(3, **attributes)
    assert_same(by_anydnn(*case, "reference"), by_formula(case, activate, softmax_of_the_best))


@pytest.mark.peers
def test_the_sparse_mixer_routes_as_transformers_does():
    import torch
    from transformers.models.phimoe.modeling_phimoe import sparsemixer

    def weights_of(row):
        weights, chosen = sparsemixer(torch.tensor(row[None]), jitter_eps=0.01, training=False)
        return np.bincount(chosen[0], weights[0], EXPERTS)

    logits = normal(20, 1) * 3 + normal(20, EXPERTS) / 20
    case = plain(20, logits=logits, activation_type="identity", use_sparse_mixer=1)
    assert_same(by_anydnn(*case, "reference"), by_formula(case, lambda y: y, weights_of))


@pytest.mark.parametrize(
    ("kind", "block", "scale_type", "by_row"),
    [
        ("fp4", 32, "float8_e8m0fnu", 0),
        ("nvfp4", 16, "float8_e4m3fn", 0),
        ("nvfp4", 16, "float8_e4m3fn", 1),
    ],
)
def test_weights_of_4_bit_floats(kind, block, scale_type, by_row):
    inputs, matrices, factors = [normal(1, 3, WIDTH), normal(3, EXPERTS)], [], normal(2, EXPERTS)
    for (_, rows, depth), factor in zip((FUSED, DOWN), factors, strict=True):
        codes = bytes_of(EXPERTS, rows, depth) % 16
        scales = (abs(normal(EXPERTS, rows, depth // block)) / 32).astype(scale_type)
        lying = codes if by_row else codes.swapaxes(1, 2)
        packed = (lying[..., ::2] | lying[..., 1::2] << 4).reshape(EXPERTS, depth, rows // 2)
        inputs += [packed, scales, normal(EXPERTS, rows)]
        numbers = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        matrices += [numbers * scales.astype(np.float32).repeat(block, 2) * factor[:, None, None]]
    inputs += [*[None] * 7, *factors]
    settings = {"k": 2, "quant_type": kind, "weights_prepacked": by_row, **SWIGLU}
    case = one_node("com.microsoft.QMoE", inputs, constant=range(2, 17), **settings)
    wanted = by_onnxruntime(*plain(3, matrices[0], second=matrices[1], **SWIGLU))
    assert_same(by_anydnn(*case, "reference"), wanted)


def test_an_expert_that_is_not_chosen_spoils_nothing():
    first = normal(EXPERTS, INNER, WIDTH) / 8
    first[[0, 2, 3]] = np.nan
    case = plain(23, first, logits=ALL_TO_TWO)
    assert_same(by_anydnn(*case, "reference"), by_onnxruntime(*CASES["idle experts"]))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (plain(3, k=EXPERTS + 1), "k must be from 0 to"),
        (plain(3, logits=normal(2, EXPERTS)), "cannot choose 2 experts"),
        (plain(3, activation_type="swiglu"), r"fc1 must hold 5 matrices of \(64, 64\)"),
        (plain(3, activation_type="mish"), "activation_type must be one of"),
        (quantised(3, block_size=16), "the scales .* do not fit"),
        (quantised(3, quant_type="fp8"), "quant_type must be one of"),
        (quantised(3, expert_weight_bits=3), "expert_weight_bits must be one of"),
    ],
)
def test_what_does_not_fit_is_an_error(case, message):
    with pytest.raises(anydnn.Error, match=message):
        by_anydnn(*case, "reference")


@pytest.mark.peers
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_weights_that_the_builder_shuffled_for_cuda(bits):
    from onnxruntime_genai.models.quantization.cuda_quantizer import CudaQuantizer

    def shuffled(matrix):
        rows, depth = len(matrix), matrix.shape[1] * 8 // bits
        flat = CudaQuantizer.prepack_matmulnbits_weight(matrix, rows, depth, bits, 80)
        return np.asarray(flat).view(np.uint8).reshape(depth, -1)

    def mixture(prepare):
        inputs = [normal(3, 128), normal(3, EXPERTS)]
        for rows, depth in (64, 128), (128, 64):
            codes = [prepare(x) for x in bytes_of(EXPERTS, rows, depth * bits // 8)]
            inputs += [np.stack(codes), normal(EXPERTS, rows) / 2**bits / 4, None]
        settings = {"k": 2, "normalize_routing_weights": 1, "expert_weight_bits": bits}
        return one_node("com.microsoft.QMoE", inputs, constant=range(2, 8), **settings)

    assert_same(by_anydnn(*mixture(shuffled), "reference"), by_onnxruntime(*mixture(np.asarray)))

"""What onnxruntime accepts in its own operators: written defaults, shared caches, activations."""

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import anydnn
from anydnn.onnx.registry import CONVERTERS, MICROSOFT
from tests.support.onnx_examples import CASES, microsoft
from tests.support.onnx_helpers import assert_same, by_anydnn, by_onnxruntime, ints, normal

SCHEMAS = {
    schema.name: schema
    for schema in get_all_operator_schema()
    if schema.domain == MICROSOFT and (MICROSOFT, schema.name) in CONVERTERS
}


def test_every_attribute_is_known():
    unknown = [
        (operator, name)
        for operator, schema in SCHEMAS.items()
        for name in schema.attributes
        if not CONVERTERS[MICROSOFT, operator].takes(name)
    ]
    assert unknown == []


def test_attributes_written_at_their_defaults_change_nothing():
    firsts = {
        model.graph.node[0].op_type: (model, feed)
        for model, feed in reversed(CASES.values())
        if model.graph.node[0].domain
    }
    written = set()
    for operator, (original, feed) in firsts.items():
        model = onnx.ModelProto.FromString(original.SerializeToString())
        attributes = model.graph.node[0].attribute
        for name in SCHEMAS[operator].attributes.keys() - {x.name for x in attributes}:
            default = AttributeProto.FromString(SCHEMAS[operator].attributes[name]._default_value)
            attributes.extend([default] * bool(default.type))
            written.add(default.name)
        assert_same(by_anydnn(model, feed, "reference"), by_anydnn(original, feed, "reference"))
    assert written >= {"qk_output", "sliding_window_cache", "weight_prepacked", "training_mode"}


GEMM_ACTIVATIONS = """Celu Elu HardSigmoid LeakyRelu ParametricSoftplus Relu ScaledTanh Selu Sigmoid
    Softplus Softsign Tanh ThresholdedRelu""".split()  # noqa: SIM905
CONV_ACTIVATIONS = {
    "Clip": [-0.3, 0.6],
    "HardSigmoid": [0.3, 0.6],
    "HardSwish": None,
    "LeakyRelu": [0.3],
}


@pytest.mark.parametrize("name", GEMM_ACTIVATIONS)
def test_activations_of_a_product(name):
    given = {"activation_alpha": 0.4, "activation_beta": 0.7, "activation_gamma": 1.3}
    case = microsoft("FusedGemm", normal(5, 3), normal(3, 4), activation=name, **given)
    assert_same(by_anydnn(*case, "reference"), by_onnxruntime(*case))


@pytest.mark.parametrize(("name", "parameters"), CONV_ACTIVATIONS.items())
def test_activations_of_a_convolution(name, parameters):
    operands = normal(1, 2, 5, 5), normal(3, 2, 2, 2)
    case = microsoft("FusedConv", *operands, activation=name, activation_params=parameters)
    assert_same(by_anydnn(*case, "reference"), by_onnxruntime(*case))


def multi_head(length, filled=None, beams=None, mask=None):
    caches, filled = normal(2, 4, 2, 6, 8), None if filled is None else np.int32([filled])
    inputs = *normal(3, 4, length, 16), None, mask, None, *caches, filled, beams
    model, feed = microsoft("MultiHeadAttention", *inputs, outputs=4, num_heads=2, unidirectional=1)
    model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    return model, feed


BEAMS = np.random.default_rng(0).integers(2, size=(2, 2, 6), dtype=np.int32)
MULTI_HEAD = {
    "scores": multi_head(2),
    "a prompt": multi_head(3, 0, BEAMS),
    "a later prompt": multi_head(2, 3, BEAMS),
    "a token": multi_head(1, 2, mask=np.int32([[0, 1, 1]] * 4)),
    "a token of beams": multi_head(1, 5, BEAMS),
}


@pytest.mark.parametrize("name", MULTI_HEAD)
def test_multi_head_attention_with_a_shared_buffer(name):
    assert_same(by_anydnn(*MULTI_HEAD[name], "reference"), by_onnxruntime(*MULTI_HEAD[name]))


@pytest.mark.peers
def test_beams_on_opencl(device):
    case = MULTI_HEAD["a token of beams"]
    assert_same(by_anydnn(*case, device), by_onnxruntime(*case))


def test_a_full_shared_buffer_is_an_error():
    with pytest.raises(anydnn.Error, match="no room after its first 5 rows"):
        by_anydnn(*multi_head(2, 5), "reference")


X, WEIGHTS, BIAS, PAST = normal(2, 3, 8), normal(8, 96) / 3, normal(96), normal(2, 2, 2, 9, 16)


def attention(past, *more, **attributes):
    inputs = X, WEIGHTS, BIAS, None, past, None, *more
    return microsoft("Attention", *inputs, outputs=2, num_heads=2, unidirectional=1, **attributes)


def test_attention_with_a_shared_buffer():
    y, present = by_onnxruntime(*attention(PAST[..., :4, :]))
    actual = by_anydnn(*attention(PAST, np.int32([4]), past_present_share_buffer=1), "reference")
    assert_same(actual, [y, np.concatenate([present, PAST[..., 7:, :]], 3)])


@pytest.mark.parametrize("width", [0, 8])
def test_attention_rotates_as_gpt_neox_does(width):
    """Only onnxruntime's GPU providers rotate here, so its other operators do that for it."""
    angles = np.outer(range(16), 1e4 ** -np.linspace(0, 1, (width or 16) // 2, endpoint=False))
    tables = np.float32([np.cos(angles), np.sin(angles)])
    *turning, value = np.split(X @ WEIGHTS + BIAS, 3, 2)
    settings = {"num_heads": 2, "rotary_embedding_dim": width}
    query, key = (
        by_onnxruntime(*microsoft("RotaryEmbedding", x, ints(9), *tables, **settings))[0]
        for x in turning
    )
    inputs = query, key, value, None, None, None, *PAST
    y, *present = by_onnxruntime(
        *microsoft("MultiHeadAttention", *inputs, outputs=3, num_heads=2, unidirectional=1)
    )
    case = attention(PAST, do_rotary=1, rotary_embedding_dim=width)
    assert_same(by_anydnn(*case, "reference"), [y, np.stack(present)])

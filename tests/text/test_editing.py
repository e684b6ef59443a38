"""The changes to a decoder's graph, against onnxruntime on the file as it is."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import anydnn
from anydnn.text.editing import with_projections_joined
from tests.support.toy_decoders import WIDTH, toy_decoder

BLOCK = 16


def quantised_decoder(zero_points=(), biases=(), bits=(4, 4, 4)):
    """Its query has two heads, and its key and value one."""
    model, noise = toy_decoder("grouped"), np.random.default_rng(2)
    graph = model.graph
    for name, columns, own_bits in zip("qkv", (2 * WIDTH, WIDTH, WIDTH), bits, strict=True):
        arrays = {
            "codes": noise.integers(0, 256, (columns, 1, BLOCK * own_bits // 8), np.uint8),
            "scales": noise.random(columns, np.float32) / 2**own_bits,
            "zeros": noise.integers(0, 16, columns, np.uint8) if name in zero_points else None,
            "groups": None,
            "bias": noise.random(columns, np.float32) if name in biases else None,
        }
        names = ["" if x is None else f"{name}_{key}" for key, x in arrays.items()]
        pairs = zip(arrays.values(), names, strict=True)
        graph.initializer.extend(numpy_helper.from_array(x, own) for x, own in pairs if own)
        sizes = {"K": WIDTH, "N": columns, "bits": own_bits, "block_size": BLOCK}
        node = helper.make_node(
            "MatMulNBits", ["x", *names], [name], domain="com.microsoft", **sizes
        )
        next(x for x in graph.node if x.output[0] == name).CopyFrom(node)
    place, attention = next((n, x) for n, x in enumerate(graph.node) if x.output[0] == "y")
    attention.output[0], next(x for x in attention.attribute if x.name == "num_heads").i = (
        "two y",
        2,
    )
    graph.node.insert(place + 1, helper.make_node("MatMul", ["two y", "wo"], ["y"]))
    mixing = noise.normal(0, 1, (2 * WIDTH, WIDTH)).astype(np.float32)
    graph.initializer.append(numpy_helper.from_array(mixing, "wo"))
    return model


def their_tokens(model: onnx.ModelProto, prompt, count):
    session, tokens = onnxruntime.InferenceSession(model.SerializeToString()), list(prompt)
    empty = dict.fromkeys(("past_key", "past_value"), np.zeros((1, 1, 0, WIDTH), np.float32))
    for _ in range(count):
        places = np.arange(len(tokens))[None]
        feed = {"input_ids": [tokens], "position_ids": places, "attention_mask": places * 0 + 1}
        tokens.append(int(session.run(["logits"], feed | empty)[0][0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize(
    ("form", "products"),
    [
        ({"zero_points": "qkv", "biases": "qkv"}, 1),
        pytest.param({}, 1, marks=pytest.mark.large),
        pytest.param({"zero_points": "k"}, 3, marks=pytest.mark.large),
        pytest.param({"biases": "qv"}, 3, marks=pytest.mark.large),
        pytest.param({"bits": (4, 4, 8)}, 3, marks=pytest.mark.large),
    ],
    ids=str,
)
def test_quantised_projections_are_joined_if_they_are_alike(form, products, device):
    generator = anydnn.Generator(model := quantised_decoder(**form), device=device)
    steps = with_projections_joined(generator.model.body).steps
    assert sum(step.operator == "MatMulNBits" for step in steps) == products
    assert list(generator.tokens([5, 80, 7], max_tokens=12)) == their_tokens(model, [5, 80, 7], 12)

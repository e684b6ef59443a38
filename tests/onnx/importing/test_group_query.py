"""GroupQueryAttention and its caches, beside onnxruntime."""

import ml_dtypes
import numpy as np
import pytest

import anydnn
from tests.support.onnx_helpers import (
    assert_same,
    by_anydnn,
    by_onnxruntime,
    normal,
    one_node,
    side_by_side,
)

INPUTS = """query key value past_key past_value last_places total cos sin positions bias sinks
    key_scale value_scale query_norm key_norm query_lengths""".split()  # noqa: SIM905
HEADS, GROUPS, DEPTH = 4, 2, 16
ANGLES = normal(32, DEPTH // 2)


def grouped(length, held, ends, new=None, outputs=3, **given):
    """`held` is the past's length, and `ends` counts each sample's tokens after this step."""
    batch, new = len(ends), length if new is None else new
    key, value = normal(2, batch, new, GROUPS * DEPTH)
    past_key, past_value = normal(2, batch, GROUPS, held, DEPTH)
    inputs = [normal(batch, length, HEADS * DEPTH), key, value, past_key, past_value]
    inputs += [np.int32(ends) - 1, np.int32(max(ends)), np.cos(ANGLES), np.sin(ANGLES)]
    named = dict(zip(INPUTS, inputs, strict=False))
    inputs = [given.pop(name, named.get(name)) for name in INPUTS]
    attributes = {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": 1, **given}
    return one_node("com.microsoft.GroupQueryAttention", inputs, outputs, **attributes)


def windowed(*arguments, window=4, **given):
    return grouped(*arguments, local_window_size=window, sliding_window_cache=1, **given)


def quantised(length, held, ends, bits, kind, make=grouped):
    shape = 2, len(ends), GROUPS, held, DEPTH * bits // 8
    past = np.random.default_rng(0).integers(256, size=shape).astype("int8" if bits == 8 else "u1")
    scales = abs(normal(2, 1, GROUPS, 1, DEPTH)) + 1 if kind == "PER_CHANNEL" else [[1], [2]]
    scales = np.float32(scales) / 2 ** (bits - 2)
    caches = dict(zip(INPUTS[3:5] + INPUTS[12:14], [*past, *scales], strict=True))
    kinds = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    return make(length, held, ends, **caches, **kinds)


def specified(case, results):
    """The results without the rows that the operator leaves open."""
    (node,), feed = case[0].graph.node, case[1]
    settings = {attribute.name: attribute.i for attribute in node.attribute}
    ends, capacity = feed["x5"] + 1, results[1].shape[2]
    kept = []
    for sample, (end, queries) in enumerate(zip(ends, feed.get("x16", ends), strict=True)):
        while end > capacity:
            end -= capacity - settings["local_window_size"] + 1
        kept += [results[0][sample, :queries], *(x[sample, :, :end] for x in results[1:3])]
        kept += [x[sample, :, :queries] for x in results[3:]]
    return kept


SINKS = normal(HEADS) * 2
CASES = {
    "sinks in a ragged prompt": grouped(6, 0, [6, 2], sinks=SINKS, local_window_size=3),
    "sinks for a token": grouped(1, 6, [7, 3], sinks=SINKS, smooth_softmax=1),
    "a smooth softmax": grouped(3, 2, [5], smooth_softmax=1),
    "a shared buffer in a prompt": grouped(3, 9, [3, 2]),
    "a shared buffer for a token": grouped(1, 9, [7, 3], bias=normal(2, 1, 1, 7)),
    "no keys of its own for a token": grouped(1, 7, [7, 3], new=0),
    "no keys of its own in a prompt": grouped(5, 8, [5, 3], new=0, local_window_size=2),
    "no keys of its own in a later prompt": grouped(3, 7, [7], new=0),
    "both directions": grouped(4, 0, [4, 3], causal=0),
    "padded chunks": grouped(3, 9, [7, 4, 2], query_lengths=np.int32([3, 1, 0])),
    "padded chunks in a window": windowed(3, 5, [9, 6, 7], query_lengths=np.int32([3, 1, 0])),
    "scores": grouped(4, 6, [4, 3], outputs=4, qk_output=1, softcap=0.5, local_window_size=2),
    "weights": grouped(1, 6, [7, 3], outputs=4, qk_output=2, sinks=SINKS),
    "a window's prompt": windowed(11, 4, [11, 11]),
    "a roomy window's prompt": windowed(11, 6, [11, 3, 7], query_lengths=np.int32([11, 3, 7])),
    "a window's token": windowed(1, 4, [3, 4, 5, 12]),
    "a roomy window's token": windowed(1, 6, [3, 6, 7, 8, 9, 10], bias=normal(1, HEADS, 1, 10)),
    "a window's later prompt": windowed(5, 6, [13], bias=normal(1, 1, 5, 13)),
    "8 bits": quantised(1, 6, [7, 3], 8, "PER_TENSOR"),
    "8 bits in a window": quantised(6, 4, [6], 8, "PER_CHANNEL", windowed),
    "4 bits": quantised(3, 4, [7], 4, "PER_CHANNEL"),
}
ON_OPENCL = ["sinks for a token", "a roomy window's prompt", "a roomy window's token", "4 bits"]


def check(names, device):
    cases = [CASES[name] for name in names]
    results = iter(by_anydnn(*side_by_side(cases), device))
    for case in cases:
        wanted = by_onnxruntime(*case)
        actual = [next(results) for _ in wanted]
        assert [x.shape for x in actual] == [x.shape for x in wanted]
        assert_same(specified(case, actual), specified(case, wanted))


@pytest.mark.parametrize("name", CASES)
def test_on_the_reference_device(name):
    check([name], "reference")


def test_on_opencl(device):
    check(ON_OPENCL, device)


@pytest.mark.large
def test_the_rest_on_opencl(each_device):
    check(sorted(CASES.keys() - ON_OPENCL), each_device)


@pytest.mark.parametrize("own", [{}, {"k_norm_epsilon": 2.0}])
def test_queries_and_keys_are_normalised_before_they_turn(own):
    def normalised(x, weights, epsilon):
        heads = x.reshape(*x.shape[:2], -1, DEPTH)
        y = heads / np.sqrt(np.mean(heads**2, -1, keepdims=True) + epsilon) * weights
        return y.reshape(x.shape)

    for_query, for_key = normal(2, DEPTH)
    fused = grouped(3, 2, [5], query_norm=for_query, key_norm=for_key, qk_norm_epsilon=0.5, **own)
    query = normalised(fused[1]["x0"], for_query, 0.5)
    key = normalised(fused[1]["x1"], for_key, own.get("k_norm_epsilon", 0.5))
    wanted = by_onnxruntime(*grouped(3, 2, [5], query=query, key=key))
    assert_same(by_anydnn(*fused, "reference"), wanted)


def test_a_cache_of_8_bit_floats():
    def rounded(x):
        return (x * 4).astype(ml_dtypes.float8_e4m3fn)

    plain, scale = grouped(2, 3, [5], do_rotary=0)[1], np.float32([0.25])
    codes = {name: rounded(plain[f"x{n}"]) for n, name in enumerate(INPUTS[1:5], 1)}
    exact = {name: x.astype(np.float32) / 4 for name, x in codes.items()}
    y, *present = by_onnxruntime(*grouped(2, 3, [5], do_rotary=0, **exact))
    kinds = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
    caches = {name: codes[name] for name in INPUTS[3:5]} | dict.fromkeys(INPUTS[12:14], scale)
    actual = by_anydnn(*grouped(2, 3, [5], do_rotary=0, **caches, **kinds), "reference")
    assert_same(actual[:1], [y])
    np.testing.assert_array_equal(np.float32(actual[1:]), np.float32(present) * 4)


def test_a_window_may_start_from_an_empty_past_and_a_ragged_prompt():
    case = windowed(7, 4, [7, 2], query_lengths=np.int32([7, 2]))
    actual = by_anydnn(*windowed(7, 0, [7, 2]), "reference")
    assert_same(specified(case, actual), specified(case, by_onnxruntime(*case)))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (windowed(1, 2, [9]), "the past lacks tokens of the window"),
        (grouped(1, 4, [7]), "total_sequence_length is 7, but there are 4 past keys and 1 new"),
        (grouped(3, 4, [6], new=2), "there must be 3 new keys, or none"),
        (grouped(1, 4, [5], sliding_window_cache=1), "needs a local_window_size"),
        (grouped(1, 4, [5], key_norm=normal(DEPTH)), "q_norm_weight with k_norm_weight"),
        (grouped(1, 4, [5], k_quant_type="PER_TENSOR"), "needs a past and a scale"),
    ],
)
def test_what_does_not_fit_is_an_error(case, message):
    with pytest.raises(anydnn.Error, match=message):
        by_anydnn(*case, "reference")

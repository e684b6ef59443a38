"""Shape arithmetic folds on the host, and sizes stay symbolic through it."""

import numpy as np
import pytest

import anydnn
from anydnn.expr.functions import FUNCTIONS
from tests.support.onnx_helpers import (
    assert_same,
    by_anydnn,
    by_onnxruntime,
    ints,
    normal,
    one_node,
    onnxruntime_session,
    parse,
    side_by_side,
)

CONSTANTS = {
    "zero": ints(0),
    "one": ints(1),
    "two": ints(2),
    "last": ints(-1),
    "nought": np.int64(0),
    "unit": np.int64(1),
    "half": np.float32(0.5),
    "table": normal(64, 4),
    "scales": np.float32([1, 2, 1]),
}

FOLDED = {
    "split heads": """
        outer = Shape <end = 2> (x)
        shape = Concat <axis = 0> (outer, two, last)
        heads = Reshape(x, shape)
        y = Transpose <perm = [0, 2, 1, 3]> (heads)""",
    "expand as PyTorch exports it": """
        batch = Shape <end = 1> (x)
        wanted = Concat <axis = 0> (batch, last, last, two)
        rank = Shape(wanted)
        ones = ConstantOfShape <value = int64[1] {1}> (rank)
        is_kept = Equal(wanted, last)
        shape = Where(is_kept, ones, wanted)
        column = Unsqueeze(x, last)
        y = Expand(column, shape)""",
    "position table": """
        length = Shape <start = 1, end = 2> (x)
        rows = Slice(table, zero, length)
        y = Add(x, rows)""",
    "range as data": """
        shape = Shape(x)
        length = Gather(shape, unit)
        places = Range(nought, length, unit)
        rows = Gather(table, places)
        y = Mul(x, rows)""",
    "size as data": """
        size = Size(x)
        real = Cast <to = 1> (size)
        root = Sqrt(real)
        y = Div(x, root)""",
    "size scaled as a float": """
        length = Shape <start = 1, end = 2> (x)
        real = Cast <to = 1> (length)
        scaled = Mul(real, half)
        rounded = Ceil(scaled)
        end = Cast <to = 7> (rounded)
        y = Slice(x, zero, end, one)""",
    "last token": """
        shape = Shape(x)
        length = Gather(shape, unit)
        place = Sub(length, unit)
        y = Gather <axis = 1> (x, place)""",
    "resize": 'y = Resize(x, "", scales)',
}
FROM_DATA = {
    "compress": """
        sums = ReduceSum <keepdims = 0> (x, last)
        is_high = Greater(sums, half)
        mask = Reshape(is_high, last)
        rows = Flatten <axis = 2> (x)
        kept = Compress <axis = 0> (rows, mask)
        y = Relu(kept)""",
    "range": """
        magnitudes = Abs(x)
        total = ReduceSum <keepdims = 0> (magnitudes)
        limit = Cast <to = 7> (total)
        places = Range(nought, limit, unit)
        y = Cast <to = 1> (places)""",
}


def run_over_shapes(nodes, device):
    proto = parse(f"g (float[batch, length, 4] x) => (float[] y) {{ {nodes} }}", **CONSTANTS)
    model, oracle = anydnn.load(proto, device=device), onnxruntime_session(proto)
    for batch, length in [(2, 5), (3, 8), (1, 1), (4, 7), (1, 30), (6, 1), (4, 4)]:
        x = normal(batch, length, 4)
        assert_same([model(x)], oracle.run(None, {"x": x}))
    return model.stats


@pytest.mark.parametrize("case", FOLDED)
def test_one_symbolic_program_of_one_kernel_serves_every_shape(case, device):
    stats = run_over_shapes(FOLDED[case], device)
    assert (stats.compilations, stats.kernels) == (2, 1)


@pytest.mark.parametrize("case", FROM_DATA)
def test_a_size_from_data_stays_symbolic(case, device):
    assert run_over_shapes(FROM_DATA[case], device).compilations == 2


def test_a_decoder_step_with_a_growing_cache(device):
    graph = """g (float[1, 2, new, 4] x, float[1, 2, past, 4] cache) => (float[] y, float[] keys) {
        keys = Concat <axis = 2> (cache, x)
        past_length = Shape <start = 2, end = 3> (cache)
        total_length = Shape <start = 2, end = 3> (keys)
        visible = Slice(triangle, past_length, total_length, zero)
        mask = Slice(visible, zero, total_length, one)
        turned = Transpose <perm = [0, 1, 3, 2]> (keys)
        scores = MatMul(x, turned)
        masked = Where(mask, scores, lowest)
        weights = Softmax(masked)
        y = MatMul(weights, keys)
    }"""
    proto = parse(graph, triangle=np.tri(32, dtype=bool), lowest=np.float32(-1e9), **CONSTANTS)
    model, oracle = anydnn.load(proto, device=device), onnxruntime_session(proto)
    cache = normal(1, 2, 0, 4)
    for new in [5, 1, 1, 1, 3, 1]:
        feed = {"x": normal(1, 2, new, 4) + cache.shape[2] / 9, "cache": cache}
        y, cache = model(**feed)
        assert_same([y, cache], oracle.run(None, feed))
    assert model.stats.compilations == 2


def test_the_standards_attention_serves_every_batch_and_length(device):
    graph = """g (float[batch, new, 16] x, int64[batch, new] places, float[batch, 2, past, 4] cache)
            => (float[] y, float[] keys) {
        normal = RMSNormalization(x, gain)
        turned = RotaryEmbedding <num_heads = 4> (normal, cos, sin, places)
        key, value = Split <axis = 2, num_outputs = 2> (turned)
        y, keys, values = Attention <q_num_heads = 4, kv_num_heads = 2, is_causal = 1> (
            turned, key, value, "", cache, cache)
    }"""
    angles = normal(40, 2)
    proto = parse(graph, opset=23, gain=normal(16), cos=np.cos(angles), sin=np.sin(angles))
    model, oracle = anydnn.load(proto, device=device), onnxruntime_session(proto)
    for batch, new, past in [(2, 5, 3), (3, 8, 6), (1, 1, 9), (4, 7, 1), (5, 2, 2)]:
        places = np.tile(np.arange(new) + past, (batch, 1))
        feed = {"x": normal(batch, new, 16), "places": places, "cache": normal(batch, 2, past, 4)}
        assert_same(model(**feed), oracle.run(None, feed))
    assert model.stats.compilations == 3  # the first shape, any shape, and a single token


def test_one_mask_is_searched_once(device):
    graph = (
        """g (bool[6] mask) => (int64[] y) { a = NonZero(mask) b = NonZero(mask) y = Add(a, b) }"""
    )
    twice = anydnn.load(parse(graph), device=device)
    once = anydnn.load(parse(graph.replace("b = NonZero(mask)", "b = Identity(a)")), device=device)
    mask = np.arange(6) % 3 == 1
    assert twice(mask).tolist() == once(mask).tolist() == [[2, 8]]
    assert twice.stats.kernels == once.stats.kernels


def test_parameters_given_at_run_time_may_change(device):
    graph = """g (float[4, 6] x, int64[2] shape, int64[1] axes) => (float[] y) {
        reshaped = Reshape(x, shape)
        y = ReduceSum(reshaped, axes)
    }"""
    model, x = anydnn.load(parse(graph), device=device), normal(4, 6)
    for shape, axis in [((2, 12), 0), ((8, 3), 0), ((8, 3), 1), ((-1, 2), 1), ((0, 6), 1)]:
        expected = x.reshape([size or 4 for size in shape]).sum(axis, keepdims=True)
        assert_same([model(x, shape, [axis])], [expected])


def over_lengths(nodes, lengths, device, **constants):
    """Each length with its results, which are onnxruntime's; and then the model."""
    outputs = ", ".join(f"{kind}[] {name}" for name, (kind, _) in nodes.items())
    text = "\n".join(text for _, text in nodes.values())
    graph = f"g (bool[length] x) => ({outputs}) {{ n = Size(x) real = Cast <to = 1> (n) {text} }}"
    proto = parse(graph, **CONSTANTS, **constants)
    model, oracle = anydnn.load(proto, device=device), onnxruntime_session(proto)
    results = {}
    for length in lengths:
        feed = {"x": np.zeros(length, bool)}
        results[length] = model.run(feed)
        for name, wanted in zip(nodes, oracle.run(None, feed), strict=True):
            np.testing.assert_array_equal(
                results[length][name], wanted, f"{name} {length}", strict=True
            )
    return results, model


def test_a_size_as_data_has_64_bits(each_device):
    nodes = {
        "samples": ("int64", "samples = Mul(n, rate)"),
        "square": ("int64", "square = Mul(samples, n)"),
        "below": ("int64", "below = Sub(unit, square)"),
        "near_the_top": ("int64", "near_the_top = Sub(top, n)"),
        "quotient": ("int64", "quotient = Div(below, seven)"),
        "rest": ("int64", "rest = Mod(below, seven)"),
        "signed_rest": ("int64", "signed_rest = Mod <fmod = 1> (below, seven)"),
        "as_float": ("float", "as_float = Cast <to = 1> (below)"),
        "unsigned": ("uint64", "unsigned = Cast <to = 13> (below)"),
        "steps": ("int64", "far = Mul(samples, seven) steps = Range(below, far, square)"),
        "places": ("int64", "all = Range(nought, n, rate) places = Mul(all, samples)"),
    }
    numbers = {"rate": np.int64(16000), "seven": np.int64(7), "top": np.int64(2**63 - 1)}
    results, model = over_lengths(nodes, [16000, 32000, 160000, 300001], each_device, **numbers)
    assert [x["samples"] for x in results.values()] == [n * 16000 for n in results]
    assert [x["below"] for x in results.values()] == [1 - n * n * 16000 for n in results]
    assert model.stats.compilations == 2


def test_a_size_wraps_and_rounds_as_its_type_does(device):
    nodes = {
        "narrow": ("int32", "samples = Mul(n, rate) narrow = Cast <to = 6> (samples)"),
        "back": ("int64", "back = Cast <to = 7> (narrow)"),
        "halved": ("int64", "pair = Add(unit, unit) halved = Div(back, pair)"),
        "byte": ("int8", "byte = Cast <to = 3> (n)"),
        "over": ("bool", "past = Add(top, n) over = Less(past, nought)"),
        "rounded": ("int64", "big = Mul(real, odd) rounded = Cast <to = 7> (big)"),
    }
    numbers = {"rate": np.int64(16000), "top": np.int64(2**63 - 99), "odd": np.float32(16001)}
    results, _ = over_lengths(nodes, [5, 7, 160001, 300001, 9], device, **numbers)
    assert results[160001]["back"] == 160001 * 16000 - 2**32
    assert results[160001]["rounded"] == int(np.float32(160001 * 16001)) != 160001 * 16001


def test_a_small_part_of_a_tensor_that_outgrows_32_bits(device):
    graph = """g (bool[length] x) => (int64[] y) {
        n = Size(x) square = Mul(n, n) all = Range(nought, square, unit)
        length = Shape(x) shape = Concat <axis = 0> (length, length) rows = Reshape(all, shape)
        y = Gather <axis = 1> (rows, unit)
    }"""
    proto = parse(graph, **CONSTANTS)
    model = anydnn.load(proto, device=device)
    for length in (5, 7, 46000, 70001):
        assert np.array_equal(model(np.zeros(length, bool)), np.arange(length) * length + 1)


def test_slices_with_the_greatest_integers(device):
    top = 2**63 - 1
    cuts = [(1, top, top), (-1, -top - 1, -top), (-1, top, -1), (-2, 2**31 - 1, -2), (-top, top, 2)]
    nodes = [f"y{n} = Slice(x, s{n}, e{n}, one, by{n})" for n in range(len(cuts))]
    numbers = {
        f"{name}{n}": ints(x)
        for n, cut in enumerate(cuts)
        for name, x in zip(("s", "e", "by"), cut, strict=True)
    }
    outputs = ", ".join(f"float[] y{n}" for n in range(len(cuts)))
    graph = f"g (float[a, b] x) => ({outputs}) {{ {' '.join(nodes)} }}"
    proto = parse(graph, **numbers, **CONSTANTS)
    model, oracle = anydnn.load(proto, device=device), onnxruntime_session(proto)
    for x in (normal(2, 5), normal(3, 19), normal(4, 33)):
        assert_same(model(x), oracle.run(None, {"x": x}), 0)
        assert_same(model(x), [x[:, 1:2], x[:, -1:], x[:, ::-1], x[:, -2::-2], x[:, ::2]], 0)


@pytest.fixture(params=["as it is", "approximate"])
def any_gpu(request, device, monkeypatch, tmp_path):
    """Options for the default device, and then for a GPU whose quotients and roots fall short."""
    if request.param == "as it is":
        return {"device": device}
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path))
    for name in ("divide", "divide_to_nearest", "sqrt", "sqrt_to_nearest"):
        form = FUNCTIONS[name].forms["f"].replace("/ {1}", "* (1 / {1})")
        form = form.replace("sqrt({0})", "(sqrt({0}) * 0.9999999f)")
        monkeypatch.setitem(FUNCTIONS[name].forms, "f", form)
    return {"device": device, "portable": True}


# As PyTorch exports interpolate(x, size=like.shape[2:]).
RESIZE_TO_FIT = """g (float[1, 2, h, w] x, {given}) => (float[] y) {{
    {wanted}
    real = Cast <to = 1> (wanted)
    shape = Shape(x)
    own = Slice{cut}
    real_own = Cast <to = 1> (own)
    ratios = Div(real, real_own)
    ones = Constant <value = float[2] {{1, 1}}> ()
    scales = Concat <axis = 0> (ones, ratios)
    y = {operator} <mode = "nearest"> (x, scales)
}}"""


@pytest.mark.parametrize("case", ["opset 9", "opset 10", "sizes from an input"])
def test_scales_from_float_arithmetic_are_alike_on_every_device(case, any_gpu):
    opset, from_shape = 9 if case == "opset 9" else 10, case != "sizes from an input"
    cut = "<starts = [2], ends = [4]> (shape)" if opset == 9 else "(shape, two, four)"
    graph = RESIZE_TO_FIT.format(
        given="float[1, 1, a, b] like" if from_shape else "int64[2] wanted",
        wanted=f"whole = Shape(like) wanted = Slice{cut.replace('shape', 'whole')}" * from_shape,
        cut=cut,
        operator="Upsample" if opset == 9 else "Resize",
    )
    proto = parse(graph, opset, two=ints(2), four=ints(4))
    model, oracle = anydnn.load(proto, **any_gpu), onnxruntime_session(proto)
    for old, new in [((7, 13), (13, 25)), ((9, 11), (17, 23)), ((3, 15), (10, 31))]:
        x = normal(1, 2, *old)
        feed = {"x": x} | ({"like": normal(1, 1, *new)} if from_shape else {"wanted": ints(*new)})
        rows, columns = (np.arange(b) * a // b for a, b in zip(old, new, strict=True))
        assert_same([model(**feed)], oracle.run(None, feed), 0)
        assert_same([model(**feed)], [x[:, :, rows][..., columns]], 0)
        assert model.stats.kernels == 1 or not from_shape


FLOAT_SIZES = {
    "scaled": ("a = Mul(real, share) whole = Floor(a)", lambda n: np.floor(n * np.float32(0.7))),
    "divided": ("a = Div(real, seven) whole = Ceil(a)", lambda n: np.ceil(n / 7)),
    "root": ("whole = Sqrt(real)", np.sqrt),
    "power": ("a = Pow(real, share) whole = Round(a)", lambda n: np.rint(n**0.7)),
    "there and back": ("a = Div(seven, real) whole = Mul(a, real)", lambda n: 7 / n * n),
}


@pytest.mark.parametrize("case", FLOAT_SIZES)
def test_sizes_from_float_arithmetic_need_no_device_and_stay_symbolic(case, any_gpu):
    nodes, formula = FLOAT_SIZES[case]
    graph = f"""g (float[length] x) => (float[] y) {{
        n = Shape(x) real = Cast <to = 1> (n) {nodes} end = Cast <to = 7> (whole)
        part = Slice(x, zero, end) count = Cast <to = 1> (end) y = Add(part, count)
    }}"""
    proto = parse(graph, share=np.float32(0.7), seven=np.float32(7), **CONSTANTS)
    model, oracle = anydnn.load(proto, **any_gpu), onnxruntime_session(proto)
    for length in range(9, 200):
        x, end = normal(length), int(formula(np.float32(length)))
        assert_same([model(x)], oracle.run(None, {"x": x}), 0)
        assert_same([model(x)], [x[:end] + end], 0)
    assert (model.stats.compilations, model.stats.kernels) == (2, 1)


def test_a_rounded_root_of_data_is_right_on_every_device(any_gpu):
    proto = parse("g (float[n] x) => (float[] y) { root = Sqrt(x) y = Floor(root) }")
    x = np.float32([*range(5000), np.inf, np.nan, -1, 1e-40, 3e38])
    with np.errstate(invalid="ignore"):
        assert_same([anydnn.load(proto, **any_gpu)(x)], [np.floor(np.sqrt(x))], 0)


def test_a_fine_ratio_of_lengths_gives_the_length_that_was_meant():
    for new in range(24001, 24040):
        case = one_node(
            "Resize", [normal(16001), np.float32([new / 16001])], opset=10, constant=[1]
        )
        assert by_onnxruntime(*case)[0].size <= by_anydnn(*case, "reference")[0].size == new


def test_a_range_of_floats_is_as_long_as_onnxruntimes(device):
    bounds = np.float32([(0, 0.3, 0.1), (0.1, 1.3, 0.4), (-0.9, 1.2, 0.7), (0, 1, 0.1)])
    case = side_by_side(one_node("Range", list(row), constant=[0, 1, 2]) for row in bounds)
    assert_same(by_anydnn(*case, device), by_onnxruntime(*case))


@pytest.mark.parametrize("on_opencl", [False, True], ids=["reference", "opencl"])
def test_a_parameter_follows_the_weight_that_it_comes_from(on_opencl, device):
    proto = parse('g (float[2, 5, 4] x) => (float[] y) { y = Resize(x, "", scales) }', **CONSTANTS)
    model, x = anydnn.load(proto, device=device if on_opencl else "reference"), normal(2, 5, 4)
    for copies in (2, 3, 3, 2):
        model.write("scales", [1, copies, 1])
        assert_same([model(x)], [x.repeat(copies, 1)], 0)
    assert model.stats.compilations == 2


def test_a_parameter_that_the_device_rounds_in_its_own_way(device, monkeypatch, tmp_path):
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(FUNCTIONS["exp"].forms, "f", "(exp({0}) * 1.0000002f)")
    graph = """g (float[5] x, float[1] logs) => (float[] y) {
        scales = Exp(logs) y = Resize <nearest_mode = "floor"> (x, "", scales)
    }"""
    proto, feed = parse(graph), {"x": normal(5), "logs": np.float32([1])}
    assert_same(by_anydnn(proto, feed, device), by_onnxruntime(proto, feed), 0)

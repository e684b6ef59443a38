"""If, Loop, Scan, functions and randomness."""

import numpy as np
import pytest

import anydnn
from tests.support.onnx_helpers import assert_same, by_onnxruntime, normal, one_node, parse

CONSTANTS = {"zero": np.float32(0), "limit": np.float32(100), "yes": np.True_}

DOUBLING = """(float[] y, float[] all) {
    y, all = Loop(TRIPS, yes, x) <body =
        b (int64 i, bool c, float[3] a) => (bool d, float[3] s, float[3] r) {
            s = Add(a, a)
            r = Neg(s)
            size = ReduceL1 <keepdims = 0> (s)
            d = Less(size, limit)
        }>
}"""

GRAPHS = {
    "a branch on the device": """(float[] y) {
        total = ReduceSum <keepdims = 0> (x)
        is_positive = Greater(total, zero)
        y = If(is_positive) <then_branch = t () => (float[] z) { z = Exp(x) },
                             else_branch = e () => (float[] z) { z = Neg(x) }>
    }""",
    "branches of different shapes": """(float[] y) {
        total = ReduceSum <keepdims = 0> (x)
        is_positive = Greater(total, zero)
        y = If(is_positive) <then_branch = t () => (float[] z) { z = Concat <axis = 0> (x, x) },
                             else_branch = e () => (float[] z) { z = Neg(x) }>
    }""",
    "a counted loop": """(float[] y, float[] all) {
        y, all = Loop(n, yes, x) <body =
            b (int64 i, bool c, float[3] a) => (bool d, float[3] s, float[] r) {
                d = Identity(c)
                real = Cast <to = 1> (i)
                scaled = Mul(x, real)
                s = Add(a, scaled)
                r = ReduceMax <keepdims = 0> (s)
            }>
    }""",
    "a loop that stops, bounded": DOUBLING.replace("TRIPS", "n"),
    "a loop that stops, unbounded": DOUBLING.replace("TRIPS", '""'),
    "a break, as onnxscript writes it": DOUBLING.replace("TRIPS, yes", 'n, ""'),
    "a break in a loop with no count": DOUBLING.replace("TRIPS, yes", '"", ""'),
    "a break in the first step": """(float[] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[3] a) => (bool d, float[3] s) {
            d = Not(yes)
            s = Add(a, a)
        }>
    }""",
    "a break while a value grows": """(float[] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[k] a) => (bool d, float[m] s) {
            total = ReduceL1(a)
            s = Concat <axis = 0> (a, total)
            size = ReduceL1 <keepdims = 0> (s)
            d = Less(size, limit)
        }>
    }""",
    "a loop whose value grows": """(float[] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[k] a) => (bool d, float[m] s) {
            d = Identity(c)
            total = ReduceSum(a)
            s = Concat <axis = 0> (a, total)
        }>
    }""",
    "a scan backward": """(float[] y, float[] all) {
        y, all = Scan(x, x) <num_scan_inputs = 1, scan_input_directions = [1],
                scan_output_axes = [1], body = b (float[3] a, float e) => (float[3] s, float[3] r) {
            s = Mul(a, e)
            r = Sin(s)
        }>
    }""",
    "a function with attributes": """(float[] y) {
        z = local.Leak <slope = 0.25> (x)
        y = local.Leak(z)
    }
    <domain: "local", opset_import: ["" : 21]>
    Leak <slope: float = 3.0> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }""",
}


@pytest.mark.parametrize("on_opencl", [False, True], ids=["reference", "opencl"])
@pytest.mark.parametrize("case", GRAPHS)
def test_against_onnxruntime(case, on_opencl, device):
    proto = parse(f"g (float[3] x, int64 n) => {GRAPHS[case]}", **CONSTANTS)
    model = anydnn.load(proto, device=device if on_opencl else "reference")
    for x, trips in [([1, -2, 4], 3), ([-9, 20, -30], 4), ([0.5, 0.25, 2], 9)]:
        feed = {"x": np.float32(x), "n": np.array(trips)}
        assert_same(list(model.run(feed).values()), by_onnxruntime(proto, feed))
    if on_opencl and not case.endswith("different shapes"):
        assert model.stats.compilations == 1


def test_a_loop_with_a_count_and_no_condition_stops_when_its_body_says(each_device):
    graph = GRAPHS["a break, as onnxscript writes it"]
    model = anydnn.load(
        parse(f"g (float[3] x, int64 n) => {graph}", **CONSTANTS), device=each_device
    )
    x = np.float32([1, -2, 4])
    assert_same(model(x, 9), [x * 16, np.stack([-x * 2**step for step in range(1, 5)])])


def test_random_numbers_have_the_right_distribution(device):
    graph = """g (float[2, 3] logits) => (float[] even, float[] bell, int32[] picks) {
        even = RandomUniform <shape = [40000], low = 1.0, high = 3.0, seed = 1.0> ()
        bell = RandomNormalLike <mean = 5.0, scale = 2.0, seed = 1.0> (even)
        picks = Multinomial <sample_size = 20000, seed = 2.0> (logits)
    }"""
    chances = np.array([[0.1, 0.2, 0.7], [0.5, 0.25, 0.25]])
    even, bell, picks = anydnn.load(parse(graph), device=device)(np.log(chances))
    np.testing.assert_allclose(np.quantile(even, [0, 0.25, 0.5, 1]), [1, 1.5, 2, 3], atol=0.02)
    np.testing.assert_allclose(np.quantile(bell, [0.1587, 0.5, 0.9772]), [3, 5, 9], atol=0.1)
    np.testing.assert_allclose([np.bincount(row) / len(row) for row in picks], chances, atol=0.015)
    assert abs(np.corrcoef(even, bell)[0, 1]) < 0.02


@pytest.mark.parametrize("seed", [{"seed": 7}, {}], ids=["seeded", "unseeded"])
def test_each_run_draws_afresh_and_a_seed_repeats_the_series(seed, device, tmp_path):
    inputs = [np.ones(500, np.float32), np.float32(0.75), np.True_]
    proto, feed = one_node("Dropout", inputs, constant=[1, 2], **seed)
    first, second = (anydnn.load(proto, device=device) for _ in range(2))
    runs = [first(**feed), first(**feed), second(**feed)]
    assert set(runs[0]) == {0, 4}
    assert not np.array_equal(runs[0], runs[1])
    assert np.array_equal(runs[0], runs[2]) == bool(seed)
    first.save(tmp_path / "saved.onnx")
    assert (tmp_path / "saved.onnx").read_bytes() == proto.SerializeToString()


def test_each_step_of_a_loop_draws_afresh(device):
    graph = """g (float[5, 2] x) => (float[] y) {
        y = Scan(x) <num_scan_inputs = 1,
                     body = b (float[2] e) => (float[2] r) { r = RandomUniformLike(e) }>
    }"""
    assert len(np.unique(anydnn.load(parse(graph), device=device)(normal(5, 2)))) == 10


@pytest.mark.parametrize("other", ["Neg(x)", "Concat <axis = 0> (w, w)"], ids=["device", "host"])
def test_a_condition_on_a_weight_follows_the_weight(other, device):
    graph = f"""g (float[1] x) => (float[] y) {{
        is_positive = Greater(w, zero)
        y = If(is_positive) <then_branch = t () => (float[] z) {{ z = Identity(x) }},
                             else_branch = e () => (float[] z) {{ z = {other} }}>
    }}"""
    model = anydnn.load(parse(graph, w=np.float32([1]), **CONSTANTS), device=device)
    assert model([5])[0] == 5
    model.write("w", [-5])
    assert model([5])[0] == -5

"""Loops whose values change shape, or whose count is only a bound."""

import os
import signal
import threading

import numpy as np
import pytest

import anydnn
from tests.support.onnx_helpers import (
    assert_same,
    by_anydnn,
    by_onnxruntime,
    ints,
    normal,
    parse,
    with_gradient,
)

FOREVER = 2**63 - 1
CONSTANTS = {
    "yes": np.True_,
    "zero": ints(0),
    "one": ints(1),
    "last": ints(-1),
    "window": ints(-5),
    "end": ints(FOREVER),
    "three": np.int64(3),
    "table": normal(50, 16),
    "head": normal(16, 50),
    "nothing": np.zeros((0, 16), np.float32),
}


def looping(step, condition="Identity(c)", start="x", output="ReduceSum <keepdims = 0> (s)"):
    return parse(
        f"""g (float[2, 16] x, int64 n, int64 stop) => (float[] y, float[] all) {{
            y, all = Loop(n, yes, {start}) <body =
                b (int64 i, bool c, float[k, m] a) => (bool d, float[] s, float[] r) {{
                    {step}  d = {condition}  r = {output}
                }}>
        }}""",
        **CONSTANTS,
    )


NEW_ROW = "mean = ReduceMean(a, zero) real = Cast <to = 1> (i) t = Add(mean, real) row = Sin(t)"
GROWS = f"{NEW_ROW} s = Concat <axis = 0> (a, row)"
STOPS = "Less(i, stop)"
LOOPS = {
    "rows are added": looping(GROWS),
    "rows are added until it stops": looping(GROWS, STOPS),
    "columns are put in front": looping(
        "top = ReduceMax(a, one) new = Sin(top) s = Concat <axis = 1> (new, a)", STOPS
    ),
    "it starts empty": looping(
        "total = ReduceSum(a, zero) t = Add(total, x) new = Sin(t) "
        "row = Slice(new, zero, one) s = Concat <axis = 0> (a, row)",
        start="nothing",
        output="Cast <to = 1> (i)",
    ),
    "a window fills and slides": looping(
        f"{NEW_ROW} long = Concat <axis = 0> (a, row) s = Slice(long, window, end)", STOPS
    ),
    "it shrinks to nothing": looping("s = Slice(a, one, end)", start="table"),
    "its length ends it": looping(
        f"{GROWS} shape = Shape(s) k2 = Gather(shape, zero) limit = Mul(three, three)",
        "Less(k2, limit)",
    ),
    "the step bounds a slice": looping(
        "at = Unsqueeze(i, zero) next = Add(at, one) seen = Slice(table, zero, next) "
        "top = ReduceMax(seen, zero) s = Max(a, top)"
    ),
    "a loop and a branch inside follow its length": looping(
        """shape = Shape(a) rows = Gather(shape, zero) seed = Slice(x, zero, one)
        folded = Loop(rows, yes, seed) <body =
            f (int64 j, bool e, float[1, 16] u) => (bool g, float[1, 16] v) {
                g = Identity(e) each = Gather(a, j) sum = Add(u, each) v = Tanh(sum)
            }>
        is_early = Less(i, three)
        s = If(is_early) <
            then_branch = p () => (float[] z) { z = Concat <axis = 0> (a, folded) },
            else_branch = q () => (float[] z) { z = Concat <axis = 0> (folded, a) }>"""
    ),
    "only its outputs grow": looping("s = Sin(a)", STOPS, output="Identity(s)"),
}


def feeds(*counts):
    for trips, stop in counts:
        yield {"x": normal(2, 16), "n": np.array(trips), "stop": np.array(stop)}


@pytest.mark.parametrize("on_opencl", [False, True], ids=["reference", "opencl"])
@pytest.mark.parametrize("case", LOOPS)
def test_one_program_serves_every_count(case, on_opencl, device):
    model = anydnn.load(LOOPS[case], device=device if on_opencl else "reference")
    for feed in feeds((12, 9), (10, 40), (45, 30)):
        assert_same(list(model.run(feed).values()), by_onnxruntime(LOOPS[case], feed), 1e-4)
    assert not on_opencl or model.stats.compilations == 1


@pytest.mark.parametrize("case", ["a window fills and slides", "it shrinks to nothing"])
def test_counts_on_either_side_of_a_guard(case, device):
    model = anydnn.load(LOOPS[case], device=device)
    for feed in feeds((2, 9), (60, 55), (1, 0)):
        assert_same(list(model.run(feed).values()), by_onnxruntime(LOOPS[case], feed), 1e-4)


GREEDY = """g (int64[1, 1] first, int64 n) => (int64[] tokens, float[] keys) {
    tokens, keys = Loop(n, yes, first, nothing) <body =
        b (int64 i, bool c, int64[1, t] before, float[p, 16] past)
            => (bool d, int64[] after, float[] present) {
            token = Slice(before, last, end, one)
            flat = Reshape(token, one)
            query = Gather(table, flat)
            present = Concat <axis = 0> (past, query)
            turned = Transpose(present)
            scores = MatMul(query, turned)
            weights = Softmax(scores)
            recalled = MatMul(weights, present)
            step = Cast <to = 1> (i)
            shifted = Add(recalled, step)
            mixed = Sin(shifted)
            logits = MatMul(mixed, head)
            best = ArgMax <axis = 1> (logits)
            after = Concat <axis = 1> (before, best)
            d = Less(best, end)
        }>
}"""


def test_greedy_decoding_with_a_cache(each_device):
    proto, feed = parse(GREEDY, **CONSTANTS), {"first": ints(7)[None], "n": np.array(300)}
    wanted = by_onnxruntime(proto, feed)
    assert len(np.unique(wanted[0])) > 3
    model = anydnn.load(proto, device=each_device)
    assert_same(list(model.run(feed).values()), wanted)
    assert len(model.plan()["kernels"]) < 30
    growing = [x for x in model.plan()["buffers"] if x["kind"] == "growing"]
    assert sum(x["bytes"] >= wanted[1].nbytes for x in growing) == 1  # The cache is held once.


def test_state_that_grows_in_place_is_read_before_and_after(device):
    graph = """g (float[1, 16] x, int64 n) => (float[] y, float[] z, float[] w) {
        y, z, w = Loop(n, yes, x, x, x) <body =
            b (int64 i, bool c, float[k, 16] a, float[l, 16] older, float[m, 16] same)
                => (bool d, float[] s, float[] kept, float[] again) {
                before = ReduceMean(a, zero)  also = ReduceMax(older, zero)  t = Add(before, also)
                row = Sin(t)  s = Concat <axis = 0> (a, row)  d = Identity(c)
                turned = Transpose(s)  mixed = MatMul(s, turned)  more = MatMul(mixed, s)
                kept = Tanh(more)  again = Identity(s)
            }>
    }"""
    proto = parse(graph, **CONSTANTS)
    feed = {"x": normal(1, 16) / 8, "n": np.array(20)}
    assert_same(by_anydnn(proto, feed, device), by_onnxruntime(proto, feed), 1e-3)


def test_outputs_take_memory_for_the_steps_run(device):
    proto = LOOPS["only its outputs grow"]
    model = anydnn.load(proto, device=device)
    for feed in feeds((2**20, 299), (FOREVER, 299)):
        assert_same(list(model.run(feed).values()), by_onnxruntime(proto, feed), 1e-4)
        assert model.stats.peak_bytes < 4 * 300 * feed["x"].nbytes


UNCOUNTED = parse(
    """g (int64 stop) => (int64[] y) {
        y = Loop("", yes, zero) <body = b (int64 i, bool c, int64[1] a) => (bool d, int64[1] s) {
            s = Add(a, i)
            d = Less(i, stop)
        }>
    }""",
    **CONSTANTS,
)


def test_a_condition_may_hold_for_very_many_steps(device):
    assert anydnn.load(UNCOUNTED, device=device)(70_000) == 70_000 * 70_001 // 2


def test_ctrl_c_ends_an_endless_loop(device):
    model = anydnn.load(UNCOUNTED, device=device)
    assert model(3) == 6
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        model(FOREVER)
    assert model(4) == 10


def test_a_bad_index_ends_a_loop_that_it_would_keep_going(device):
    graph = """g (float[2] x) => (float[] y) {
        y = Loop("", yes, x) <body = b (int64 i, bool c, float[2] a) => (bool d, float[2] s) {
            element = Gather(x, i)
            d = Cast <to = 9> (element)
            s = Neg(a)
        }>
    }"""
    model = anydnn.load(parse(graph, **CONSTANTS), device=device)
    with pytest.raises(anydnn.InputError, match="out of range"):
        model([1, 1])
    assert_same([model([1, 0])], [np.float32([1, 0])])


@pytest.mark.parametrize("trips", [5, FOREVER])
@pytest.mark.parametrize("step", ["s = Sin(a)", GROWS], ids=["fixed", "growing"])
def test_such_loops_still_have_gradients(step, trips):
    (feed,) = feeds((trips, 2))
    proto, direction = looping(step, STOPS), normal(1, 2, 16)[0]
    ahead, behind = (
        by_onnxruntime(proto, feed | {"x": feed["x"] + h * direction})[0].sum()
        for h in (1e-2, -1e-2)
    )
    with_gradient(proto, ["x"], np.float32(1))
    (gradient,) = (node for node in proto.graph.node if node.op_type == "Gradient")
    gradient.input.extend(["n", "stop"])
    gradient.attribute.add(name="zs", type="STRINGS", strings=[b"n", b"stop"])
    slope = by_anydnn(proto, feed, "reference")[-1]
    assert np.vdot(slope, direction) == pytest.approx((ahead - behind) / 2e-2, rel=1e-2)

"""On a CPU, a small loop takes many steps in each launch."""

import numpy as np

import anydnn
from anydnn import ops
from tests.support.onnx_helpers import assert_same, by_onnxruntime, normal, parse


def test_a_recurrence_of_any_length_and_batch(cpu):
    graph = """g (float[time, batch, 16] x) => (float[] y, float[] h, float[] c) {
        y, h, c = LSTM <hidden_size = 32, direction = "bidirectional"> (x, w, r)
    }"""
    proto = parse(graph, w=normal(2, 128, 16) / 4, r=normal(2, 128, 32) / 6)
    model = anydnn.load(proto, device=cpu)
    for time, batch, launches in [(1000, 1, 12), (257, 2, 12), (256, 3, 12), (20, 200, 100)]:
        feed = {"x": normal(time, batch, 16)}
        assert_same(list(model.run(feed).values()), by_onnxruntime(proto, feed))
        assert model.stats.kernels <= launches
    assert model.stats.kernels > 40  # A large batch has all the cores.


def test_state_that_grows_along_an_inner_axis(cpu):
    """Its rows move at each step, and kernels divide by their length."""
    graph = """g (float[3, 1] x, int64 stop) => (float[] y, float[] sums) {
        y, sums = Loop(most, yes, x) <body =
            b (int64 i, bool c, float[3, n] a) => (bool d, float[] s, float[] r) {
                flat = Reshape(a, all)  halves = Slice(flat, zero, end, zero, two)
                r = ReduceMean <keepdims = 0> (halves)
                mean = ReduceMean(a, one)  real = Cast <to = 1> (i)  t = Add(mean, real)
                u = Add(t, r)  new = Sin(u)  s = Concat <axis = 1> (new, a)  d = Less(i, stop)
            }>
    }"""
    numbers = {"all": -1, "zero": 0, "one": 1, "two": 2, "end": 2**62}
    constants = {name: np.array([number]) for name, number in numbers.items()}
    proto = parse(graph, most=np.int64(1500), yes=np.True_, **constants)
    model = anydnn.load(proto, device=cpu)
    for stop in (5, 0, 254, 255, 256, 1400, 9999):
        feed = {"x": normal(3, 1), "stop": np.array(stop)}
        assert_same(list(model.run(feed).values()), by_onnxruntime(proto, feed), 1e-3)
        assert model.stats.kernels < 25


def test_large_steps_get_all_the_cores_and_no_memory_ahead(cpu):
    graph = """g (float[1] x, int64 stop) => (float[] y) {
        y = Loop(most, yes, x) <body = b (int64 i, bool c, float[n] a) => (bool d, float[] s) {
            more = Sin(a)  s = Concat <axis = 0> (a, more)  d = Less(i, stop)
        }>
    }"""
    proto = parse(graph, most=np.int64(1000), yes=np.True_)
    model = anydnn.load(proto, device=cpu)
    for stop in (3, 13, 20):
        feed = {"x": normal(1), "stop": np.array(stop)}
        assert_same([model(**feed)], by_onnxruntime(proto, feed))
        assert model.stats.peak_bytes < 2**20 + 8 * 4 * 2 ** (stop + 1)


def test_it_stops_at_the_right_step(cpu):
    t = anydnn.Topology()
    last = t.input("last", (), "int64")

    def step(number, total, count, stopped):
        return [total + number, count + 1.0, number >= last], [total]

    start = [np.int64(0), np.float32(0), np.False_]
    (total, count, _), (totals,) = ops.loop(700, step, start, until=2)
    for name, value in {"total": total, "count": count, "totals": totals}.items():
        t.output(name, value)
    network = anydnn.Network(t, device=cpu)
    for last, steps in [(0, 1), (255, 256), (256, 257), (1000, 700)]:
        found = {n: np.asarray(x) for n, x in network.run({"last": np.array(last)}).items()}
        sums = np.cumsum([0, *range(steps)])
        assert (found["total"], found["count"]) == (sums[-1], steps)
        np.testing.assert_array_equal(found["totals"], sums[:-1])
        assert network.stats.kernels < 10

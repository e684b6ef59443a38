"""What a warm call costs the host. These tests count, and time nothing."""

import gc
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

import anydnn
from anydnn import ops
from anydnn.network.runner import Runner
from anydnn.runtime import api
from anydnn.tensor.layout import Layout
from tests.support import error, noise
from tests.support.guards import GuardedDevice, guarded
from tests.support.onnx_helpers import parse
from tests.support.train_helpers import batch_of, perceptron

LAYERS, HEADS, HEAD = 30, 3, 16
WIDTH = HEADS * HEAD
CACHES = [f"{kind}{n}" for n in range(LAYERS) for kind in "kv"]
WEIGHTS = {
    f"w{kind}{n}": noise(WIDTH, WIDTH, seed=[n, ord(kind)]) / 16
    for n in range(LAYERS)
    for kind in "qkv"
}
LAYER = """
    q{n} = MatMul(x{n}, wq{n})  qs{n} = Reshape(q{n}, heads)
    k{n} = MatMul(x{n}, wk{n})  ks{n} = Reshape(k{n}, heads)
    v{n} = MatMul(x{n}, wv{n})  vs{n} = Reshape(v{n}, heads)
    present_k{n} = Concat<axis = 2>(past_k{n}, ks{n})
    present_v{n} = Concat<axis = 2>(past_v{n}, vs{n})
    keys{n} = Transpose<perm = [0, 1, 3, 2]>(present_k{n})
    scores{n} = MatMul(qs{n}, keys{n})  shares{n} = Softmax(scores{n})
    mixed{n} = MatMul(shares{n}, present_v{n})  joined{n} = Reshape(mixed{n}, row)
    x{following} = Add(x{n}, joined{n})
"""


def decoder():
    past = ", ".join(f"float[1, {HEADS}, past, {HEAD}] past_{name}" for name in CACHES)
    present = ", ".join(f"float[1, {HEADS}, all, {HEAD}] present_{name}" for name in CACHES)
    layers = "".join(LAYER.format(n=n, following=n + 1) for n in range(LAYERS))
    ends = f"(float[1, {WIDTH}] x0, {past}) => (float[1, {WIDTH}] x{LAYERS}, {present})"
    shapes = {"heads": np.array([1, HEADS, 1, HEAD]), "row": np.array([1, WIDTH])}
    return parse(f"g {ends} {{ {layers} }}", **WEIGHTS, **shapes)


def token_by_hand(x, caches):
    for n in range(LAYERS):
        q, k, v = ((x @ WEIGHTS[f"w{kind}{n}"]).reshape(1, HEADS, 1, HEAD) for kind in "qkv")
        for name, row in ((f"k{n}", k), (f"v{n}", v)):
            caches[name] = np.concatenate([caches[name], row], 2)
        shares = np.exp(q @ caches[f"k{n}"].mT)
        x = x + (shares / shares.sum(-1, keepdims=True) @ caches[f"v{n}"]).reshape(1, WIDTH)
    return x


@contextmanager
def python_calls():
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        yield calls
    finally:
        sys.setprofile(None)


@pytest.fixture
def arguments_set(monkeypatch):
    """The kernel, position and bytes of each argument that is set."""
    calls, real = [], api.library().clSetKernelArg

    def record(kernel, position, nbytes, contents):
        calls.append((kernel.value, position, contents))
        return real(kernel, position, nbytes, contents)

    monkeypatch.setattr(api.library(), "clSetKernelArg", record)
    return calls


@pytest.fixture(scope="module")
def warm_decoder(device):
    model = anydnn.load(decoder(), device=device)
    device.mark()  # For a process's first marker, pyopencl compiles a regular expression.
    for length in (1, 2):
        model.prepare(
            {"x0": (1, WIDTH)} | {f"past_{name}": (1, HEADS, length, HEAD) for name in CACHES}
        )
    return model


def tokens(model, start, count, around):
    """Feeds each token's cache to the next, and waits only at the end. `around` wraps each call."""
    x = noise(1, WIDTH)
    caches = {name: noise(1, HEADS, start, HEAD, seed=n) for n, name in enumerate(CACHES)}
    feed = {f"past_{name}": anydnn.to_device(y, model.device) for name, y in caches.items()}
    feed["x0"], results = anydnn.to_device(x, model.device), []
    for _ in range(count):
        with around():
            outputs = model.run(feed)
        feed |= {f"past_{name}": outputs[f"present_{name}"] for name in CACHES}
        results.append(outputs[f"x{LAYERS}"])
    for result in results:
        assert error(result, token_by_hand(x.astype(float), caches)) < 1e-4
    assert model.stats.compilations == 2


def test_a_new_cache_length_takes_at_most_300_calls(warm_decoder):
    counts = []

    @contextmanager
    def counting():
        with python_calls() as calls:
            yield
        counts.append(len(calls))

    # On the way, the caches outgrow their blocks many times, and the tenants and arenas grow too.
    tokens(warm_decoder, 60, 40, counting)
    assert max(counts[1:]) <= 300


def test_a_new_cache_length_sets_only_the_buffers_that_changed(warm_decoder, arguments_set):
    tokens(warm_decoder, 400, 1, python_calls)  # After this the arenas are large enough.
    held, wrong = {}, []

    @contextmanager
    def watching():
        held.update({(kernel, position): x for kernel, position, x in arguments_set})
        arguments_set.clear()
        yield
        wrong.extend(x for *at, x in arguments_set if len(x) != 8 or held[tuple(at)] == x)

    tokens(warm_decoder, 100, 1, python_calls)
    tokens(warm_decoder, 330, 20, watching)
    assert len({x for *_, x in arguments_set}) == 1  # the one output that is no cache
    assert wrong == []


def test_a_new_size_in_the_same_buffers_sets_nothing_and_waits_for_nothing(device, arguments_set):
    t = anydnn.Topology()
    x = t.input("x", ("n",))
    t.output("y", ops.sum(ops.softmax(x[:, None] * x) * x))
    network, whole = anydnn.Network(t, device=device), noise(200)
    on_device = anydnn.to_device(whole, device)

    def feed(n):
        layout = Layout.plain(whole.dtype, (n,))
        return {"x": anydnn.DeviceArray(device, layout, on_device.memory)}

    for n in (3, 200, 200):
        network.run(feed(n))
    arguments_set.clear()
    for n in (5, 150, 17):
        network.run(feed(n))
    assert arguments_set == []

    gate = cl.UserEvent(device.queue.context)
    try:
        held_up = {n: network.submit(feed(n), after=[gate]) for n in (7, 180, 33)}
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    for n, pending in held_up.items():
        shares = np.exp(np.outer(whole[:n], whole[:n]).astype(float))
        wanted = (shares / shares.sum(1, keepdims=True) * whole[:n]).sum()
        assert error(pending.result()["y"], wanted) < 1e-4


def test_64_bit_sizes_cross_the_table_whole(device, monkeypatch):
    monkeypatch.setattr("anydnn.compiler.emit.NARROW_INDEX_LIMIT", 0)
    t = anydnn.Topology()
    x = t.input("x", ("rows", "columns"))
    t.output("y", ops.softmax(x.transpose(1, 0)[::-1]) * x.shape[0])
    network = anydnn.Network(t, device=device)
    for shape in [(2, 3), (5, 4), (33, 7)]:
        shares = np.exp((x := noise(*shape)).T[::-1])
        assert error(network.run({"x": x})["y"], shares / shares.mean(1, keepdims=True)) < 1e-5
    assert network.stats.compilations == 2


def descent(count):
    t, starts = anydnn.Topology(), [noise(100 + n) for n in range(count)]
    for n, start in enumerate(starts):
        w, m = t.variable(f"w{n}", start), t.variable(f"m{n}", 0 * start)
        speed = 0.5 * m + t.input(f"g{n}", start.shape)
        t.update(m, speed)
        t.update(w, w - speed)
    return t, {f"g{n}": start / 4 for n, start in enumerate(starts)}


def assert_two_steps(network, feed):
    for _ in range(2):
        network.run(feed)
    for n, gradient in enumerate(feed.values()):
        assert error(network.read(f"w{n}"), 1.5 * np.asarray(gradient)) < 1e-6


def test_a_kernel_takes_the_arena_of_its_variables_once(device, arguments_set):
    t, feed = descent(12)
    network = anydnn.Network(t, device=device)
    arguments_set.clear()
    assert_two_steps(network, {name: anydnn.to_device(x, device) for name, x in feed.items()})
    memories = [x for _, _, x in arguments_set if len(x) == 8]
    assert len(memories) == len(feed) + network.stats.kernels < 2 * len(feed)


def test_a_kernel_takes_many_offsets_as_vectors(device, arguments_set):
    t, feed = descent(12)
    network = anydnn.Network(t, device=device)
    arguments_set.clear()
    assert_two_steps(network, feed)
    sizes = {(kernel, position): len(x) for kernel, position, x in arguments_set if len(x) != 8}
    assert sorted(sizes.values()) == [4] * 4 + [64] * 2  # 36 buffers


def test_an_offset_in_a_vector_follows_its_input(device):
    t, feed = descent(12)
    network, block = anydnn.Network(t, device=device), device.allocate(2**14)
    for order in (list(feed), list(feed)[::-1]):
        moved = {}
        for place, name in enumerate(order):
            device.write(memory := block.part(512 * place, feed[name].nbytes), x := feed[name])
            moved[name] = anydnn.DeviceArray(device, Layout.plain(x.dtype, x.shape), memory)
        network.run(moved)
    for n, gradient in enumerate(feed.values()):
        assert error(network.read(f"w{n}"), 1.5 * gradient) < 1e-6


def test_variables_take_several_arenas_where_buffers_are_small(device):
    t, feed = descent(6)
    small = GuardedDevice(device, replace(device.target, max_buffer_bytes=2**14))
    with guarded():
        network = anydnn.Network(t, device=small)
        assert_two_steps(network, feed)
    assert 1 < len({network.store.resident(name, small).handle for name in t.variables}) < 12


def test_a_custom_kernel_reads_a_variable_inside_an_arena(device):
    t = anydnn.Topology()
    a, b = t.variable("a", noise(70)), t.variable("b", noise(50))
    t.update(a, a + 1)
    t.update(b, b + 1)
    first = anydnn.Network(t, device=device)
    twice = """__kernel void twice(__global const float *x, __global float *y) {
        y[get_global_id(0)] = 2 * x[get_global_id(0)];
    }"""
    t.output("y", ops.custom_gpu_primitive([b], twice, "twice"))
    second = Runner(lambda _: ([], t.build), first.store, first.options)
    assert first.store.resident("b", device).offset
    for step in range(2):
        assert error(second.run({})["y"], 2 * (noise(50) + step)) < 1e-6


def test_a_trainer_takes_its_arena_with_it(device):
    model = anydnn.load(perceptron(), device=device)

    def bytes_with_and_after():
        trainer = anydnn.Trainer(model)
        float(trainer.step(*batch_of(4)))
        names = set(model.store.names) - set(model.weights)
        own = {model.store.resident(name, device).handle for name in names if "trainer" in name}
        assert own.isdisjoint(model.store.resident(name, device).handle for name in model.weights)
        gc.collect()  # What other tests have left counts too.
        during = device.allocated_bytes
        del trainer
        gc.collect()
        return during, device.allocated_bytes

    (during, after), again = bytes_with_and_after(), bytes_with_and_after()
    assert after < during
    assert again == (during, after)

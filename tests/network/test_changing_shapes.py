"""Symbolic sizes, sizes that come from data, loops and branches."""

import gc
import logging
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import anydnn
from anydnn import ops
from anydnn.network.programs import MOST_PROGRAMS
from tests.support import error, noise

WEIGHTS = noise(16, 16) / 4


def attention(**options):
    t = anydnn.Topology()
    x, mask = t.input("x", ("batch", "tokens", 16)), t.input("mask", ("batch", "tokens"))
    scores = (x @ WEIGHTS) @ x.transpose(0, 2, 1) + mask[:, None]
    t.output("y", ops.mean(ops.softmax(scores) @ x, 1))
    return anydnn.Network(t, **options)


def check_attention(network, batch, tokens):
    x, mask = noise(batch, tokens, 16), noise(batch, tokens)
    powers = np.exp((x @ WEIGHTS).astype(np.float64) @ x.mT + mask[:, None])
    wanted = (powers / powers.sum(-1, keepdims=True) @ x).mean(1)
    assert error(network.run({"x": x, "mask": mask})["y"], wanted) < 1e-5


@pytest.mark.parametrize("portable", [False, True])
def test_every_dimension_turns_symbolic_with_the_second_shape(each_device, portable, caplog):
    network = attention(device=each_device, portable=portable)
    with caplog.at_level(logging.DEBUG, "anydnn"):
        for batch, tokens in [(2, 7), (2, 7), (2, 9), (2, 40), (3, 5)]:
            check_attention(network, batch, tokens)
    reasons = [
        record.getMessage() for record in caplog.records if "compiling for" in record.getMessage()
    ]
    assert len(reasons) == network.stats.compilations == 2
    assert "guard tokens == 7 failed" in reasons[1]

    builds = network.stats.builds
    for batch, tokens in [(1, 1), (16, 3), (1, 257), (5, 64), (2, 7)]:
        check_attention(network, batch, tokens)
    assert (network.stats.compilations, network.stats.builds) == (2, builds)


def test_declared_axes_need_one_program(device):
    network = attention(device=device)
    network.prepare({"x": ("n", "length", 16)})
    assert network.stats.compilations == 1
    for batch, tokens in [(1, 1), (2, 7), (5, 64)]:
        check_attention(network, batch, tokens)
    assert network.stats.compilations == 1


def test_a_declared_size_is_exact_until_it_changes(device):
    network = attention(device=device)
    network.prepare({"mask": (2, "tokens")})
    for batch, tokens, programs in [(2, 7, 1), (2, 1, 1), (3, 7, 2), (1, 9, 2)]:
        check_attention(network, batch, tokens)
        assert network.stats.compilations == programs


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": ("b", "t", "width")}, "must have the shape"),
        ({"x": ("b", "t")}, "must have the shape"),
        ({"x": ("b", 7, 16), "mask": ("b", "t")}, "'tokens' is 7, but 't' in the input 'mask'"),
        ({"x": ("b", -1, 16)}, "whole numbers or names"),
        ({"x": "batch"}, "must be a tuple"),
        ({"y": ("b",)}, "there is no input 'y'"),
        ([("b", "t", 16)], "must be a dict"),
    ],
)
def test_a_wrong_declaration_is_refused(shapes, message):
    with pytest.raises(anydnn.InputError, match=message):
        attention(device="reference").prepare(shapes)


@pytest.mark.parametrize("is_declared", [False, True])
def test_channels_that_the_weights_fix_stay_exact(device, is_declared):
    weight = noise(4, 3, 3, 3)
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w"], ["y"])],
        "convolution",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [None] * 4)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(weight, "w")],
    )
    shapes = {"x": ("batch", "channels", "height", "width")} if is_declared else None
    model = anydnn.load(helper.make_model(graph), device=device, shapes=shapes)
    for shape in [(1, 3, 8, 8), (1, 3, 8, 9), (1, 3, 5, 9), (2, 3, 3, 3)]:
        windows = np.lib.stride_tricks.sliding_window_view(x := noise(*shape), (3, 3), (2, 3))
        assert error(model(x), np.einsum("bchwij,ocij->bohw", windows, weight)) < 1e-5
    assert model.stats.compilations == 2 - is_declared
    *_, last = model.runner.programs.family().programs
    assert list(last.lowest) == ["x[0]", "x[2]", "x[3]"]


@pytest.mark.parametrize("is_declared", [False, True])
def test_an_empty_cache_needs_no_program_of_its_own(device, is_declared):
    t = anydnn.Topology()
    new = t.input("new", ("tokens", 4))
    t.output("present", cache := ops.concatenate([t.input("past", ("steps", 4)), new], 0))
    t.output("y", ops.softmax(new @ cache.T) @ cache)
    network = anydnn.Network(t, device=device)
    if is_declared:
        network.prepare({"past": ("steps", 4)})
    for steps, tokens in [(2, 3), (5, 1), (0, 7), (0, 1)]:
        rows = noise(steps + tokens, 4)
        powers = np.exp(rows[steps:] @ rows.T)
        y = network.run({"past": rows[:steps], "new": rows[steps:]})["y"]
        assert error(y, powers / powers.sum(1, keepdims=True) @ rows) < 1e-5
    assert network.stats.compilations == 2 - is_declared


def test_exact_shapes_and_the_bound_on_programs(device):
    t, table = anydnn.Topology(), noise(512, 512)
    t.output("y", t.variable("table", table)[t.input("ids", ("n",), "int64")][:1, :1])
    network = anydnn.Network(t, device=device, exact_shapes=True)
    before = device.allocated_bytes
    for n in range(1, MOST_PROGRAMS + 2):
        assert network.run({"ids": np.full(n, n)})["y"] == table[n, 0]
    assert network.stats.compilations == MOST_PROGRAMS + 1
    assert device.allocated_bytes - before < 1.1 * table.nbytes  # they share one copy of it
    network.run({"ids": [0] * 2})
    assert network.stats.compilations == MOST_PROGRAMS + 1
    network.run({"ids": [0]})  # the oldest was dropped
    assert network.stats.compilations == MOST_PROGRAMS + 2


def test_inputs_that_disagree_are_both_named(device):
    with pytest.raises(
        anydnn.InputError,
        match="'tokens' is 7 on axis 1 of the input 'x', but 8 on axis 1 of the input 'mask'",
    ):
        attention(device=device).run({"x": noise(2, 7, 16), "mask": noise(2, 8)})


def test_what_the_author_assumed_is_checked():
    t = anydnn.Topology()
    x = t.input("x", ("n",))
    t.output("y", x[3] if x.shape[0] > 3 else x[0])
    network = anydnn.Network(t, device="reference")
    assert network.run({"x": [0.0, 1, 2, 3]})["y"] == 3
    with pytest.raises(anydnn.InputError, match="assuming that n >= 4, but n is 2"):
        network.run({"x": [0.0, 1]})


def test_memory_stays_flat_over_5000_changing_shapes(device):
    network, random = attention(device=device), np.random.default_rng(0)
    x, mask = noise(8, 64, 16), noise(8, 64)

    def call(batch, tokens):
        network.run({"x": x[:batch, :tokens], "mask": mask[:batch, :tokens]})

    def after(calls):
        for batch, tokens in random.integers(1, (9, 65), (calls, 2)):
            call(batch, tokens)
        gc.collect()
        return sys.getallocatedblocks(), device.allocated_bytes

    for shape in [(2, 2), (3, 3), (8, 64)]:
        call(*shape)
    (blocks, held), (later_blocks, later_held) = after(1000), after(4000)
    assert later_held == held
    assert later_blocks - blocks < 400  # one Python object in ten calls


def test_a_growing_cache_stays_on_the_device(device, monkeypatch):
    t = anydnn.Topology()
    cache = ops.concatenate([t.input("past", ("steps", 4)), t.input("new", (1, 4)) * 2], 0)
    t.output("present", cache)
    network, rows = anydnn.Network(t, device=device), noise(20, 4)
    past, *news = (anydnn.to_device(x, device) for x in (rows[:0], *rows[:, None]))
    with monkeypatch.context() as patch:
        for transfer in ("read", "write"):
            patch.setattr(device, transfer, lambda *arguments: pytest.fail("a copy by the host"))
        for new in news:
            past = network.run({"past": past, "new": new})["present"]
    assert np.array_equal(past.numpy(), rows * 2)
    assert network.stats.compilations == 1


@pytest.mark.parametrize("length", [40, 9000])
def test_the_graph_goes_on_after_a_size_that_comes_from_data(device, length):
    t = anydnn.Topology()
    x = t.input("x", (length, 16))
    kept = ops.compress(x[:, 0] > t.input("limit", ()), x, 0) @ WEIGHTS
    t.output("kept", kept)
    t.output("total", ops.sum(ops.compress(kept[:, 1] > 0, kept, 0), 0))
    network, x = anydnn.Network(t, device=device), noise(length, 16)
    for limit in (0.0, 1.0, -9.0, 9.0, 0.5):
        wanted, results = x[x[:, 0] > limit] @ WEIGHTS, network.run({"x": x, "limit": limit})
        assert error(results["kept"], wanted) < 1e-5
        assert error(results["total"], wanted[wanted[:, 1] > 0].sum(0)) < 1e-5
    assert network.stats.compilations <= 2
    assert network.stats.host_nodes == 0


def test_a_loop_of_symbolic_length_runs_without_waiting(each_device, monkeypatch):
    t = anydnn.Topology()
    x = t.input("x", ("steps", 3, 16))
    projected = x @ WEIGHTS.T

    def step(i, state, previous):
        return [ops.tanh(state @ WEIGHTS + projected[i]), state], [state - previous, 1.5]

    (last, _), (changes, constants) = ops.loop(
        x.shape[0], step, [np.zeros((3, 16), np.float32)] * 2
    )
    for name, value in [("last", last), ("changes", changes), ("constants", constants)]:
        t.output(name, value)
    network = anydnn.Network(t, device=each_device)
    for steps in (2, 5, 1, 9):
        x, states = noise(steps, 3, 16), [np.zeros((3, 16))] * 2
        for row in x:
            states.append(np.tanh(states[-1] @ WEIGHTS + row @ WEIGHTS.T))
        with monkeypatch.context() as patch:
            patch.setattr(each_device, "read", lambda *arguments: pytest.fail("a wait"))
            results = network.run({"x": anydnn.to_device(x, each_device)})
        assert error(results["last"].numpy(), states[-1]) < 1e-5
        assert error(results["changes"].numpy(), np.diff(states[:-1], axis=0)) < 1e-5
        assert results["constants"].numpy().tolist() == [1.5] * steps
    assert network.stats.compilations == 2


@pytest.mark.parametrize("optimize", [True, False])
def test_a_loop_that_ends_itself_with_a_branch_inside(device, optimize):
    t = anydnn.Topology()

    def collatz(i, n, done):
        (following,) = ops.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)
        return [following, following == 1], [following]

    start = t.input("n", (), "int64")
    t.output("path", ops.loop(100, collatz, [start, start == 1], until=1)[1][0])
    network = anydnn.Network(t, device=device, optimize=optimize)
    assert network.run({"n": 6})["path"].tolist() == [3, 10, 5, 16, 8, 4, 2, 1]
    assert network.run({"n": 4})["path"].tolist() == [2, 1]
    assert network.run({"n": 1})["path"].tolist() == []


def test_a_loop_may_stack_the_single_number_that_it_carries(each_device):
    t = anydnn.Topology()
    t.output("y", ops.loop(3, lambda i, a: ([a + 2], [a]), [t.input("x", ())])[1][0])
    assert anydnn.Network(t, device=each_device).run({"x": 1.0})["y"].tolist() == [1, 3, 5]


def test_the_branch_that_is_not_taken_does_not_run(device):
    t = anydnn.Topology()
    x, i = t.input("x", (4,)), t.input("i", (), "int64")
    t.output("y", ops.cond(i < 4, lambda: x[i], lambda: ops.sum(x))[0])
    network = anydnn.Network(t, device=device)
    assert [network.run({"x": [1.0, 2, 3, 4], "i": i})["y"] for i in (2, 99)] == [3, 10]

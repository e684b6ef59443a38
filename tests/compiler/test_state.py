"""Variables: updates in place, their fall-backs, and faults."""

import threading

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import error, noise

# Each gives the next a and b. It is written once and run on graph values and on NumPy arrays.
UPDATES = {
    "in place": (lambda a, b: (a * 0.5 + b, b + 1), 1),
    "swap": (lambda a, b: (b, a), None),
    "across elements": (lambda a, b: (a.T, b[::-1] + a), None),
    "old value read late": (lambda a, b: (a + 1, (a @ b) * 0.01), None),
    "a cycle through a product": (lambda a, b: (a * 0.5, ((a * 0.5) @ a) * 0.01), None),
    "its own factor": (lambda a, b: (a @ b * 0.1, b), None),
    "one value for both": (lambda a, b: (a * b * 0.1,) * 2, None),
}


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", UPDATES)
def test_every_reader_sees_the_old_value(device, name, optimize):
    (step, kernels), t = UPDATES[name], anydnn.Topology()
    state = [noise(70, 70, seed=1), noise(70, 70, seed=2)]
    a, b = t.variable("a", state[0]), t.variable("b", state[1], format="fb", padding=1)
    for variable, following in zip((a, b), step(a, b), strict=True):
        t.update(variable, following)
    network = anydnn.Network(t, device=device, optimize=optimize)
    for _ in range(3):
        assert network.run({}) == {}
        state = step(*state)
    assert error(network.read("a"), state[0]) < 1e-5
    assert error(network.read("b"), state[1]) < 1e-5
    assert not (optimize and kernels) or network.stats.kernels == kernels


def test_a_scatter_into_the_variables_own_transpose(device):
    t, start, rows = anydnn.Topology(), noise(70, 70), np.array([[3], [9]])
    a = t.variable("a", start)
    t.update(a, ops.scatter_nd(a.T, rows, np.zeros((2, 70), np.float32)))
    network, wanted = anydnn.Network(t, device=device), start.T.copy()
    network.run({})
    wanted[[3, 9]] = 0
    assert np.array_equal(network.read("a"), wanted)


def test_master_weights_keep_float32_at_16_bit_precision(device):
    t, start = anydnn.Topology(), noise(16, 8)
    w, x = t.variable("w", start), t.input("x", (4, 16))
    t.update(w, w - 1e-5 * anydnn.grad(ops.sum(x @ w), [w])[0])
    network = anydnn.Network(t, device=device, precision="bfloat16", optimize=False)
    network.run({"x": np.ones((4, 16))})
    np.testing.assert_allclose(network.read("w"), start - 4e-5, rtol=0, atol=3e-7)


def _counting_lookups(device):
    t = anydnn.Topology()
    calls = t.variable("calls", np.zeros(1, np.float32))
    t.update(calls, calls + 1)
    t.output("rows", ops.take(noise(5, 3), t.input("ids", (2,), "int64"), 0, name="lookup"))
    return anydnn.Network(t, device=device)


@pytest.mark.parametrize("bad", [5, -6, 2**32 + 1, -(2**63)])
def test_a_bad_index_names_its_node_and_updates_nothing(each_device, bad):
    network = _counting_lookups(each_device)
    with pytest.raises(anydnn.InputError, match=r"'lookup'.*out of range.*size 5"):
        network.run({"ids": [0, bad]})
    assert network.read("calls") == 0
    assert np.array_equal(network.run({"ids": [-5, 4]})["rows"], noise(5, 3)[[0, 4]])
    assert network.read("calls") == 1


def test_with_device_arrays_a_fault_is_raised_at_the_next_wait(device):
    network = _counting_lookups(device)
    network.run({"ids": anydnn.to_device(np.array([0, 7]), device)})
    with pytest.raises(anydnn.InputError, match="'lookup'"):
        device.synchronize()
    device.synchronize()


def test_threads_share_a_network(device):
    t, weights = anydnn.Topology(), noise(8, 8)
    t.output("y", ops.relu(t.input("x", ("n", 8)) @ weights) @ weights)
    network, errors = anydnn.Network(t, device=device), []

    def work(rows):
        x = noise(rows, 8)
        errors.extend(
            error(network.run({"x": x})["y"], np.maximum(x @ weights, 0) @ weights)
            for _ in range(30)
        )

    threads = [threading.Thread(target=work, args=(rows,)) for rows in range(1, 9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(errors) == 240
    assert max(errors) < 1e-5


def by_slice(table, row, at):
    return ops.update_slice(table, row, at)


def by_scatter(table, row, at):
    return ops.scatter_nd(table, at.reshape(1, 1), row)


@pytest.mark.parametrize("written", [by_slice, by_scatter])
def test_updating_one_row_moves_one_row(device, written):
    t, wanted = anydnn.Topology(), noise(4096, 64)
    table, at = t.variable("table", wanted), t.variable("at", np.array(4093))
    t.update(table, written(table, t.input("x", (1, 64)) + ops.take(table, at - 1, 0), at))
    t.update(at, at + 1)
    network, wanted = anydnn.Network(t, device=device), wanted.copy()
    for at in range(4093, 4096):
        network.run({"x": (x := noise(1, 64, seed=at))})
        wanted[at] = x + wanted[at - 1]
    assert sum(kernel["bytes"] for kernel in network.plan()["kernels"]) < 8 * 64 * 4
    with pytest.raises(anydnn.InputError, match="size 4096"):
        network.run({"x": x})
    assert np.array_equal(network.read("table"), wanted)
    assert network.read("at") == 4096


def test_a_loop_fills_what_it_carries_a_row_at_a_time(device):
    t, x = anydnn.Topology(), noise(500, 32)

    def body(step, rows):
        return [ops.update_slice(rows, rows[:1] + ops.take(rows, step, 0), step + 1)], []

    t.output("y", ops.loop(6, body, [t.input("x", x.shape)])[0][0])
    network = anydnn.Network(t, device=device)
    y = network.run({"x": x})["y"]
    assert error(y, np.concatenate([x[:1] * np.arange(1, 8)[:, None], x[7:]])) < 1e-6
    assert sum(kernel["bytes"] > 1000 for kernel in network.plan()["kernels"]) == 2  # in and out

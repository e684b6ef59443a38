"""Small calls that keep coming are recorded, and must give what the ordinary way does."""

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

import anydnn
from anydnn import ops
from anydnn.network.shortcut import FIRST_PATIENCE
from anydnn.runtime.script import Script, immediate_queue
from tests.support import error, noise
from tests.support.onnx_helpers import parse

WEIGHTS, TABLE = noise(16, 16) / 4, noise(5, 16, seed=1)
ENOUGH = 2 * FIRST_PATIENCE + 4


@pytest.fixture(params=["shared", "copied"])
def plays(request, monkeypatch):
    """Whether each script played to its end. A GPU's memory is not the host's."""
    if request.param == "copied":
        monkeypatch.setattr("anydnn.runtime.script.shares_memory", lambda device: False)
    ends, play = [], Script.play
    monkeypatch.setattr(Script, "play", lambda self: ends.append(play(self)) or ends[-1])
    return ends


def cell(device):
    text = """g (float[n, 16] state, int64[n] ids) => (float[n, 16] next, float[n, 16] rows) {
        rows = Gather(table, ids)  mixed = MatMul(state, w)  sum = Add(mixed, rows)
        next = Tanh(sum)
    }"""
    return anydnn.load(parse(text, w=WEIGHTS, table=TABLE), device=device)


def stream(model, count, rows=1, weights=WEIGHTS, seed=0):
    state, results = noise(rows, 16, seed=seed), []
    for step in range(count):
        ids = np.full(rows, step % 5)
        outputs = model.run({"ids": ids if step % 3 else ids.tolist(), "state": state})
        results.append((outputs, np.tanh(state @ weights + TABLE[ids]), TABLE[ids]))
        state = outputs["next"]
    for outputs, following, gathered in results:  # No later call has changed them.
        assert list(outputs) == ["next", "rows"]
        assert error(outputs["next"], following) < 1e-5
        assert np.array_equal(outputs["rows"], gathered)


def test_a_stream_follows_new_weights_and_shapes(each_device, plays):
    model = cell(each_device)
    stream(model, 30)
    assert plays.count(True) > 20
    model.write("w", WEIGHTS.T)
    for rows in (1, 3, 1, 2):
        stream(model, ENOUGH, rows, WEIGHTS.T)


def test_a_bad_index_fails_its_own_call_alone(each_device, plays):
    model = cell(each_device)
    for _ in range(2):
        stream(model, ENOUGH)
        assert plays[-1]
        with pytest.raises(anydnn.InputError, match="ind"):
            model(noise(1, 16), np.array([5]))
    stream(model, 2)
    each_device.synchronize()


def test_a_wrong_feed_is_still_refused(device, plays):
    stream(model := cell(device), ENOUGH)
    state, ids = noise(1, 16), np.array([0])
    for feed in (
        {"state": state, "id": ids},
        {"state": state, "ids": ids, "more": ids},
        {"state": state[0], "ids": ids},
        {"state": state, "ids": ids + 0.5},
    ):
        with pytest.raises(anydnn.InputError):
            model.run(feed)


def test_branches_and_sizes_that_come_from_data(each_device, plays):
    t = anydnn.Topology()
    x = t.input("x", (8,))
    (y,) = ops.cond(x[0] > 0, lambda: [x * 2], lambda: [x - 1])
    t.output("kept", ops.compress(y > 0, y, 0) + 1)
    network = anydnn.Network(t, device=each_device)
    for signs in ([1] * 8, [-1] + [1] * 7, [1] * 7 + [-1], [1] * 8):
        plays.clear()
        for step in range(2 * ENOUGH):
            x = np.float32(signs) * np.arange(step + 2, step + 10, dtype=np.float32)
            y = x * 2 if x[0] > 0 else x - 1
            assert np.array_equal(network.run({"x": x})["kept"], y[y > 0] + 1)
        assert plays[-1]


def test_threads_share_a_recording(device, plays):
    model, ended = cell(device), []
    workers = [
        threading.Thread(target=lambda n=n: ended.append(stream(model, 100, seed=n)))
        for n in range(3)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(ended) == 3
    assert plays.count(True) > 300 - ENOUGH


@pytest.mark.parametrize("is_tiny", [False, True])
def test_a_script_comes_after_queued_work(each_device, is_tiny):
    queue, script = each_device.queue, each_device.script(is_tiny=is_tiny)
    array = anydnn.to_device(np.zeros(4, np.uint8), each_device)
    script.expect(array.memory, 0, b"\7" * 4)
    assert not script.play()

    gate = cl.UserEvent(queue.context)
    cl.enqueue_fill_buffer(queue, array.buffer, np.uint8(7), 0, 4, wait_for=[gate])
    threading.Timer(0.2, gate.set_status, [cl.command_execution_status.COMPLETE]).start()
    assert script.play()


def test_an_immediate_queue_has_done_a_command_when_it_takes_it(device):
    if "cl_intel_exec_by_local_thread" not in device.queue.device.extensions:
        pytest.skip("the driver has no such queue")
    array = anydnn.to_device(np.zeros(2**26, np.uint8), device)
    device.synchronize()
    event = cl.enqueue_fill_buffer(
        immediate_queue(device.queue), array.buffer, np.uint8(7), 0, 2**26
    )
    assert event.command_execution_status == cl.command_execution_status.COMPLETE


def test_threads_caps_a_cpu(each_device):
    model = anydnn.load(
        parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), device=each_device, threads=1
    )
    assert model([1.0, 2.0]).tolist() == [-1, -2]
    cores = 1 if each_device.kind == "cpu" else each_device.target.compute_units
    assert model.device.queue.device.max_compute_units == model.device.target.compute_units == cores
    assert each_device.with_threads(1) is model.device
    assert each_device.with_threads(10**6) is each_device


@pytest.mark.skipif(sys.platform != "linux", reason="it reads each thread's time from /proc")
def test_one_thread_does_the_work_of_a_capped_cpu(each_device):
    if each_device.kind != "cpu":
        pytest.skip("only a CPU has cores to cap")
    t = anydnn.Topology()
    t.output("y", t.input("x", (2048, 1024)) @ noise(1024, 1024))
    network = anydnn.Network(t, device=each_device, threads=1)
    feed = {"x": anydnn.to_device(noise(2048, 1024), network.device)}

    def seconds_after(runs):
        for _ in range(runs):
            network.run(feed)
        network.device.synchronize()
        by_thread = {}
        for path in Path("/proc/self/task").glob("*/stat"):
            with suppress(OSError):  # A thread may end meanwhile.
                ticks = sum(map(int, path.read_text().rpartition(")")[2].split()[11:13]))
                by_thread[path] = ticks / os.sysconf("SC_CLK_TCK")
        return time.process_time(), by_thread

    (start, before), (end, after) = seconds_after(1), seconds_after(10)
    assert max(after[path] - before.get(path, 0) for path in after) > 0.75 * (end - start)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True])
def test_threads_must_be_a_count(threads):
    with pytest.raises(anydnn.InputError, match="threads must be a whole number"):
        anydnn.load(b"", threads=threads)

"""What happens when memory or the disk runs out, a process is killed, or threads share a model."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.runtime.opencl import OpenCLDevice
from anydnn.runtime.staging import StagingRing
from tests.support import ROOT, error, noise
from tests.support.lookups import MATRIX, TABLE, lookups
from tests.support.onnx_helpers import by_onnxruntime
from tests.support.train_helpers import assert_weights, batch_of, load, perceptron


@contextmanager
def python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    options = {"env": os.environ | environment, "cwd": ROOT, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_full_device_gives_the_bytes_and_carries_on(device):
    small = OpenCLDevice(device._listing, device.target)
    small._pool.total_bytes = 2**22
    t = anydnn.Topology()
    x = t.input("x", ("n", 4))
    t.output("y", ops.relu(x @ noise(4, 256)) @ noise(256, 4))
    network = anydnn.Network(t, device=small)
    for _ in range(2):
        with pytest.raises(anydnn.OutOfMemoryError, match=r"[\d,]+ bytes .* needed.* available"):
            network.run({"x": noise(50_000, 4)})
        wanted = np.maximum(noise(9, 4) @ noise(4, 256), 0) @ noise(256, 4)
        assert error(network.run({"x": noise(9, 4)})["y"], wanted) < 1e-5


def test_eight_threads_share_a_model_and_a_bad_index_fails_only_its_own(each_device):
    model = load(lookups(), each_device)
    (rows,) = by_onnxruntime(lookups(), {"ids": np.arange(50)})

    def work(number):
        random = np.random.default_rng(number)
        for step in range(100):
            ids = random.integers(50, size=random.integers(1, 40))
            is_bad = number < 2 and step % 3 == 0
            ids[0] += 50 * is_bad
            given = anydnn.to_device(ids, each_device) if number % 2 else ids
            if is_bad:
                with pytest.raises(anydnn.InputError, match="'lookup'"):
                    np.asarray(model(given))
            else:
                np.testing.assert_allclose(np.asarray(model(given)), rows[ids], atol=1e-5)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_threads_that_upload_first_share_one_staging_ring(device, monkeypatch):
    rings = []

    def slow_ring(*arguments):
        time.sleep(0.1)
        rings.append(StagingRing(*arguments))
        return rings[-1]

    monkeypatch.setattr("anydnn.runtime.opencl.StagingRing", slow_ring)
    unopened, arrays = OpenCLDevice(device._listing, device.target.portable()), noise(8, 100)
    with ThreadPoolExecutor(8) as pool:
        copies = list(pool.map(lambda x: anydnn.to_device(x, unopened).numpy(), arrays))
    assert len(rings) == 1
    assert np.array_equal(copies, arrays)


def test_what_was_computed_from_a_bad_index_raises_each_time_it_is_read(device):
    t = anydnn.Topology()
    t.output("z", t.input("y", (1, 16)) * 2)
    model, doubling = load(lookups(), device), anydnn.Network(t, device=device)
    bad = doubling.run({"y": model(anydnn.to_device(np.array([50]), device))})["z"]
    for _ in range(2):
        with pytest.raises(anydnn.InputError, match="'lookup'"):
            bad.numpy()
    assert model([3]).sum() == pytest.approx(1)


def test_processes_share_an_empty_cache(tmp_path):
    script = """
from tests.support.lookups import lookups
from tests.support.train_helpers import load
model = load(lookups(), None)
print(model([1, 2, 3]).argmax(1).tolist(), model.stats.builds > 0)
"""
    wanted, cache = (TABLE[1:4] @ MATRIX).argmax(1).tolist(), {"ANYDNN_CACHE_DIR": str(tmp_path)}
    with python(script, **cache) as a, python(script, **cache) as b, python(script, **cache) as c:
        assert all(x.stdout.read().startswith(str(wanted)) for x in (a, b, c))
    with python(script, **cache) as later:
        assert later.stdout.read() == f"{wanted} False\n"


@pytest.mark.parametrize("saver", ["trainer.model", "trainer"])
def test_a_save_that_fails_partway_leaves_the_old_file_and_no_other(saver, tmp_path):
    script = f"""
import resource, sys, anydnn
from tests.support.train_helpers import load, perceptron
trainer = anydnn.Trainer(load(perceptron(), "reference"))
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
try:
    {saver}.save(sys.argv[1])
except anydnn.InputError as error:
    print(error)
"""
    (path := tmp_path / "saved").write_bytes(b"old")
    with python(script, path) as process:
        assert "saved cannot be written: File too large" in process.stdout.read()
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_a_full_cache_costs_only_time(monkeypatch, tmp_path, device):
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path))

    def no_space(self, contents):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", no_space)
    ids = np.arange(37)
    assert error(load(lookups(), device)(ids), by_onnxruntime(lookups(), {"ids": ids})[0]) < 1e-5


def test_a_model_is_saved_onto_its_own_file(tmp_path):
    path, (x, _) = tmp_path / "model.onnx", batch_of(4)
    path.write_bytes(perceptron().SerializeToString())
    path.chmod(0o640)
    changed, untouched = load(path, "reference"), load(path, "reference")
    changed.write("b2", np.zeros(3))
    changed.save(path)
    assert error(by_onnxruntime(path, {"x": x})[0], changed(x)) < 1e-6
    assert_weights(untouched.weights, load(perceptron(), "reference").weights, 0)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_save_that_is_killed_leaves_a_whole_file(tmp_path):
    script = """
import itertools, sys, numpy as np
from tests.support.train_helpers import load, perceptron
model = load(perceptron(w1=np.zeros((5, 200_000), "f"), b1=np.zeros(200_000, "f"),
                        w2=np.zeros((3, 200_000), "f")), "reference")
for number in itertools.count():
    for name, array in model.weights.items():
        model.write(name, np.full_like(array, number))
    model.save(sys.argv[1])
    print(flush=True)
"""
    path = tmp_path / "model.onnx"
    with python(script, path) as process:
        process.stdout.readline()
        while not any(tmp_path.glob(".*.partial")):
            assert process.poll() is None
    assert len(np.unique(np.concatenate(list(load(path, "reference").weights.values()), None))) == 1


def test_ctrl_c_leaves_a_long_run_while_the_device_is_still_at_work():
    script = """
import numpy as np, anydnn
t = anydnn.Topology()
y = x = t.input("x", (4096, 4096))
for _ in range(200):
    y = anydnn.ops.tanh(y @ x)
t.output("y", y)
network = anydnn.Network(t, device="cpu")
try:
    pending = network.submit({"x": np.ones((4096, 4096), "f")})
    print(flush=True)
    pending.result()
except KeyboardInterrupt:
    print("done" if pending.done else "left early", flush=True)
    import sys; sys.excepthook = lambda *_: None
    raise
"""
    with python(script) as process:
        process.stdout.readline()
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[0] == "left early\n"
        assert process.returncode == -signal.SIGINT

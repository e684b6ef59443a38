"""Devices that we cannot test on: those with the smallest limits, and drivers that fail us."""

import subprocess
import sys
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.expr.functions import FUNCTIONS
from anydnn.kernels import accessors
from anydnn.network.building import SMALLEST_GROUP
from anydnn.program.source import FOR_EVERY_DRIVER
from anydnn.runtime.absent import AbsentDevice
from anydnn.runtime.opencl import OpenCLDevice
from anydnn.target import description
from anydnn.target.families import target_named
from tests.support import (
    ROOT,
    Case,
    error,
    kernels_of,
    noise,
    smallest_target,
    toolchains,
    train_helpers,
)
from tests.support.guards import COMMENT, DOUBLE, GuardedDevice, guarded
from tests.support.light_models import light_model
from tests.support.onnx_helpers import by_anydnn, one_node
from tests.support.template_cases import add_reductions, every_template, softmax


@pytest.fixture
def smallest(device):
    with guarded():
        yield GuardedDevice(device, smallest_target(device.target))


@pytest.mark.peers
def test_resnet50_within_the_smallest_limits(smallest):
    proto, feed, expected = light_model("resnet50")
    assert error(by_anydnn(proto, feed, smallest)[0], expected) < 1e-4


def test_a_concat_of_500_inputs_within_the_smallest_limits(smallest):
    parts = [noise(2, 1 + n % 3, seed=n) for n in range(500)]
    (joined,) = by_anydnn(*one_node("Concat", parts, axis=1), smallest)
    assert np.array_equal(joined, np.concatenate(parts, 1))


def test_a_training_step_within_the_smallest_limits(smallest):
    x, labels = train_helpers.batch_of(6, (3, 6, 5))
    models = [train_helpers.load(train_helpers.convnet(), d) for d in (smallest, "reference")]
    trainers = [anydnn.Trainer(model, optimizer=anydnn.Adam(0.01)) for model in models]
    for trainer in trainers:  # Each one's variables go with it.
        trainer.step(x, labels)
    ours, wanted = ({n: model.read(n) for n in model.store.names} for model in models)
    train_helpers.assert_weights(ours, wanted, 1e-4)


@pytest.mark.parametrize("threads", [16, 256])
def test_reductions_in_intels_subgroups(each_device, threads):
    if "cl_intel_subgroups" not in each_device._listing.device.extensions:
        pytest.skip("the driver lacks them")
    gpu = replace(each_device.target.portable().as_intel(), max_group_size=threads)
    case = Case()
    add_reductions(case, "float32", 1e-5)
    for length in (7, 64, 5000):
        x = noise(9, length)
        case.expect(ops.softmax(case.input(x), -1), softmax(x.astype(float)))
        case.expect(ops.argmax(case.input(x), -1), x.argmax(-1), 0)
    network = case.check(device=OpenCLDevice(each_device._listing, gpu))
    assert sum("#define SHUFFLES 1" in k["source"] for k in network.plan()["kernels"]) >= 5


def test_the_prelude_has_no_double():
    assert not DOUBLE.search(COMMENT.sub("", FOR_EVERY_DRIVER))


def limited(device, threads):
    """A device on which each kernel, once built, turns out to allow only so many threads."""

    class Limited(OpenCLDevice):
        def kernel(self, source):
            launch = super().kernel(source)
            launch.max_group_size = threads
            return launch

    return Limited(device._listing, replace(device.target.portable(), sure_group_size=0))


@pytest.mark.peers
def test_groups_shrink_to_what_the_built_kernels_allow(device):
    network = every_template().check(device=limited(device, SMALLEST_GROUP))
    groups = {kernel.group_size for kernel in network.runner.inspection.executable.program.kernels}
    assert max(groups) == SMALLEST_GROUP


def test_a_device_that_allows_no_groups_says_so(device):
    with pytest.raises(anydnn.DeviceError, match=r"cannot run the kernel gemm.* groups of 16"):
        product().check(device=limited(device, 1))


def product():
    case, a, b = Case(), noise(40, 48, dtype="float16"), noise(48, 24, dtype="float16")
    case.expect(ops.relu(case.input(a) @ b), np.maximum(a.astype(float) @ b, 0), 1e-3)
    return case


def test_a_tensor_core_kernel_that_fails_to_build_gives_way():
    cpu = anydnn.runtime.select_device("cpu")
    target = replace(cpu.target.portable().as_nvidia(80), local_bytes=99 * 1024)
    claims_ptx = OpenCLDevice(cpu._listing, target)
    with pytest.warns(RuntimeWarning, match="gemm_mma.* failed to build.*portable") as caught:
        assert kernels_of(product().check(device=claims_ptx)) >= {"gemm_portable"}
    assert len(caught) == 1
    with pytest.raises(anydnn.DeviceError, match="failed to build"):
        product().check(device=claims_ptx, kernels={"gemm": "gemm_mma"})


@pytest.mark.peers
def test_a_tensor_core_kernel_that_fails_its_self_check_gives_way(emulated, monkeypatch):
    working = accessors.template_text
    with monkeypatch.context() as patch:
        patch.setattr(accessors, "template_text", lambda f: working(f).replace("[4 + w", "[3 + w"))
        with pytest.warns(RuntimeWarning, match="gemm_mma for float16 by float16 gave a wrong"):
            assert kernels_of(product().check(device=emulated)) >= {"gemm_portable"}
    emulated.target = replace(emulated.target, name="the same with a better driver")
    assert kernels_of(product().check(device=emulated)) >= {"gemm_mma"}


def test_a_rounded_quotient_is_right_where_division_is_approximate(device, monkeypatch, tmp_path):
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path))
    for name in ("divide", "divide_to_nearest"):
        forms = FUNCTIONS[name].forms
        by_reciprocal = forms["f"].replace("/ {1}", "* (1 / {1})")
        monkeypatch.setitem(forms, "f", by_reciprocal)
    whole = np.arange(1, 129, dtype=np.float32)
    a, b = np.outer(whole, whole), np.tile(whole, (128, 1))
    a[0, :6], b[0, :6] = (np.inf, 1, 1, 0, -0.0, 3e38), (2, np.inf, 0, 0, 5, 0.5)
    t = anydnn.Topology()
    x, y, other = (t.input(name, a.shape) for name in ("x", "y", "other"))
    t.output("floor", ops.floor(x / y))
    t.output("plain", other / y)
    results = anydnn.Network(t, device=device, portable=True).run({"x": a, "y": b, "other": a})
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(results["floor"], np.floor(a / b))
    assert (np.floor(results["plain"][1:]) != results["floor"][1:]).any()


def test_groups_go_straight_to_the_reported_limit(device, caplog):
    case, x = Case(), noise(5000)
    case.expect(case.input(x) * 2, x * 2)
    with caplog.at_level("INFO", "anydnn"):
        case.check(device=limited(device, 24))
    assert caplog.messages == ["compiling again, for groups of at most 16 threads"]


@pytest.mark.peers
@pytest.mark.parametrize("family", ["intel-xe-lp", "amd-rdna2", "nvidia-sm75"])
def test_every_template_with_each_familys_registers(device, family):
    card = replace(target_named(family).portable(), untried=(), compute_units=2)
    every_template().check(device=OpenCLDevice(device._listing, card))


@pytest.mark.peers
@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_a_network_and_a_training_step_on_rusticl(kind, tmp_path):
    command = [sys.executable, "-m", "tests.support.on_rusticl", kind]
    environment = toolchains.with_rusticl(kind, tmp_path)
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "all agree\n", done.stderr  # Mesa 22 can crash as the process ends.


def test_a_long_launch_is_cut_for_a_watchdog(each_device, monkeypatch):
    monkeypatch.setattr(description, "_OPERATIONS_OF_A_LANE", 1000)
    card = replace(each_device.target.portable(), has_watchdog=True, compute_units=1)
    gpu, queued = OpenCLDevice(each_device._listing, card), []
    monkeypatch.setattr(gpu, "replay", partial(noting, gpu.replay, queued))
    t, weights = anydnn.Topology(), noise(100, 260)
    t.output("product", t.input("x", ("rows", 100)) @ weights)
    t.output("map", ops.tanh(t.input("z", (700, 700))) * 2)
    network, z = anydnn.Network(t, device=gpu), noise(700, 700)
    for rows in (700, 1, 333):
        queued.clear()
        results = network.run({"x": (x := noise(rows, 100)), "z": z})
        assert error(results["product"], x.astype(float) @ weights) < 1e-6
        assert error(results["map"], 2 * np.tanh(z)) < 1e-6
        products, maps = (sum(x.name.startswith(name) for x in queued) for name in ("gem", "map"))
        assert (products > 2, maps > 2) == (rows > 1, True)
    profiled = anydnn.Network(t, device=gpu, profile=True)
    profiled.run({"x": x, "z": z})
    assert len(profiled.profile()) == 2


def noting(replay, queued, launches, effects):
    queued += launches
    replay(launches, effects)


def test_no_kernel_for_apple_takes_more_than_30_buffers():
    apple, t = AbsentDevice(target_named("apple-m")), anydnn.Topology()
    inputs = [t.input(f"x{n}", ("n", 8)) for n in range(72)]
    sums = [reduce(ops.add, inputs[start : start + 12]) for start in range(0, 72, 12)]
    t.output("chosen", ops.where(sums[0] > 0, sums[1], sums[2]))
    t.output("joined", ops.concatenate([ops.relu(x) for x in inputs], 1))
    t.output("summed", ops.sum(ops.concatenate(sums[2:], 1), 0))
    for n, x in enumerate(inputs):
        t.output(f"y{n}", x * inputs[0])
        state = t.variable(f"state{n}", noise(8))
        t.update(state, t.variable(f"other{n}", noise(8)) if n % 2 else ops.flip(state, 0))
    anydnn.Network(t, device=apple).prepare({f"x{n}": ("n", 8) for n in range(72)})
    assert 20 < toolchains.most_buffers(apple.sources) <= 30

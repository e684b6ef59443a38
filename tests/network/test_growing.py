"""An output that extends an input shares its memory, and no array that anyone holds changes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.errors import InputError
from anydnn.runtime.device import Device
from tests.support import error, noise
from tests.support.guards import GuardedDevice, guarded
from tests.support.interrupting import at_every_point, points_in
from tests.support.onnx_helpers import parse


def appender(axis=1, dtype="float32"):
    """Two caches of three axes, and a sum that reads all of both."""
    t = anydnn.Topology()

    def shape(length):
        return (*(3, 4)[:axis], length, *(3, 4)[axis:])

    new, total = t.input("new", shape("added"), dtype), 0
    for name, factor in (("a", 2), ("b", 3)):
        whole = ops.concatenate([t.input(name, shape("past"), dtype), new * factor], axis)
        t.output(f"longer {name}", whole)
        total = total + ops.sum(whole.astype("float32"), axis)
    t.output("total", total)
    return t


class Cache:
    """Device arrays, beside what they must hold."""

    def __init__(self, network, axis=1, arrays=None, wanted=None):
        self.network, self.axis = network, axis
        empty = self.entries(0, 0)
        self.arrays = arrays or {"a": empty, "b": empty}
        self.wanted = wanted or dict(self.arrays)

    def entries(self, count, seed):
        shape = np.insert([3, 4], self.axis, count)
        return (8 * noise(*shape, seed=seed)).round().astype(self.network.inputs[0].dtype)

    def extended(self, count=1, seed=0):
        new = self.entries(count, [seed, self.wanted["a"].size])
        results = self.network.run({"new": new, **self.arrays}, on_device=True)
        wanted = {
            name: np.concatenate([self.wanted[name], new * factor], self.axis)
            for name, factor in (("a", 2), ("b", 3))
        }
        total = sum(x.astype(float).sum(self.axis) for x in wanted.values())
        assert error(results["total"], total) < 1e-6
        return Cache(self.network, self.axis, {x: results[f"longer {x}"] for x in "ab"}, wanted)

    def cut(self, length):
        arrays = {name: x.prefix(length, self.axis) for name, x in self.arrays.items()}
        wanted = {name: x.take(range(length), self.axis) for name, x in self.wanted.items()}
        return Cache(self.network, self.axis, arrays, wanted)

    def check(self):
        for name, wanted in self.wanted.items():
            assert self.arrays[name].layout.is_plain
            np.testing.assert_array_equal(self.arrays[name].numpy(), wanted)


@pytest.fixture(scope="module")
def network(device):
    network = anydnn.Network(appender(), device=device)
    Cache(network).extended(2).extended(3).extended()
    return network


@pytest.fixture
def copied(monkeypatch):
    """The bytes of each copy of lines."""
    sizes, real = [], Device.copy_lines

    def record(device, *arguments):
        sizes.append(arguments[-2] * arguments[-1])
        real(device, *arguments)

    monkeypatch.setattr(Device, "copy_lines", record)
    return sizes


@pytest.mark.parametrize(("axis", "dtype"), [(0, "int32"), (1, "float16"), (2, "float32")])
def test_kernels_keep_to_what_is_added(each_device, axis, dtype, monkeypatch):
    monkeypatch.setattr("anydnn.network.growing._SPARE_BYTES", 200)
    with guarded():
        network = anydnn.Network(appender(axis, dtype), device=GuardedDevice(each_device))
        caches = [Cache(network, axis)]
        for count in (2, 3, 2, 17, 2, 4):
            caches.append(caches[-1].extended(count))
    for cache in caches[1:]:
        cache.check()


def test_only_the_new_entries_move(network, copied):
    cache = Cache(network).extended(500).extended()
    copied.clear()
    for _ in range(20):
        cache = cache.extended()
    assert copied == []
    writers = [x for x in network.plan()["kernels"] if x["kernel"] == "map"]
    assert 0 < sum(x["bytes"] for x in writers) < 1000
    cache.check()


def test_a_long_cache_has_an_eighth_to_spare_and_is_seldom_copied(network, copied):
    cache = Cache(network).extended(40_000)
    for _ in range(30):
        cache = cache.extended(500)
        held = sum(x.place.room.memory.nbytes for x in cache.arrays.values())
        assert held <= 1.16 * sum(x.nbytes for x in cache.wanted.values())
    assert len([n for n in copied if n]) == 2 * 2
    cache.check()


def test_branches_and_their_common_start_keep_their_contents(network):
    start = Cache(network).extended(4).extended()
    first, second = start.extended(seed=1), start.extended(3, seed=2)
    later = [x.extended(seed=n) for n, x in enumerate([second, first, start, first])]
    for cache in (start, first, second, *later):
        cache.check()


def test_one_array_given_for_two_caches_becomes_two(network):
    start = Cache(network).extended(4).extended()
    twice = [{"a": x["a"], "b": x["a"]} for x in (start.arrays, start.wanted)]
    Cache(network, 1, *twice).extended().extended().check()
    start.check()


def test_a_cache_is_cut_back_with_no_copy_once_the_longer_one_is_dropped(network, copied):
    longer = Cache(network).extended(4).extended(5)
    shorter = longer.cut(6)
    shorter.extended(2, seed=1).check()
    longer.check()
    del longer
    copied.clear()
    again = shorter.extended(2, seed=2)
    assert copied == []
    again.check()
    shorter.cut(0).extended().check()
    again.check()


def test_room_can_be_reserved(network, copied):
    cache = Cache(network).extended(2)
    cache.arrays = {name: x.with_room(9000, 1) for name, x in cache.arrays.items()}
    copied.clear()
    cache = cache.extended(8000).extended(998)
    assert copied == []
    cache.extended().check()


def test_spare_room_never_takes_a_buffer_beyond_its_kernels_indices(network, monkeypatch):
    monkeypatch.setattr("anydnn.network.growing.NARROW_INDEX_LIMIT", 12 * 50)
    cache = Cache(network).extended(2)
    cache.arrays = {name: x.with_room(50, 1) for name, x in cache.arrays.items()}
    cache = cache.extended()
    assert {x.place.room.capacity for x in cache.arrays.values()} == {49}
    cache.check()


def test_threads_that_extend_one_array_with_two_networks_each_get_their_own(network, device):
    start, other = Cache(network).extended(4).extended(), anydnn.Network(appender(), device=device)

    def branch(seed):
        own = Cache([network, other][seed % 2], 1, start.arrays, start.wanted)
        own.extended(seed=seed).extended(seed=seed).check()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(branch, range(60)))
    start.check()


def test_a_grown_array_serves_wherever_a_plain_one_does(network, device):
    cache = Cache(network).extended(4).extended()
    t = anydnn.Topology()
    t.output("y", -t.input("x", (3, 5, 4)))
    negated = anydnn.Network(t, device=device).run({"x": cache.arrays["a"]})["y"]
    np.testing.assert_array_equal(negated.numpy(), -cache.wanted["a"])
    wrapped = device.wrap(cache.arrays["b"].buffer, (3, 5, 4))
    longer = cache.extended()
    np.testing.assert_array_equal(wrapped.numpy(), cache.wanted["b"])
    np.testing.assert_array_equal(longer.arrays["a"].prefix(2, -1), longer.wanted["a"][..., :2])
    longer.check()


def test_arrays_on_the_host_share_the_programs(network):
    cache, before = Cache(network).extended(6), network.stats.compilations
    for seed in range(8):  # often enough to be recorded, if it could be
        new = cache.entries(1, seed)
        results = network.run({"new": new, **cache.wanted})
        assert np.array_equal(results["longer b"], np.concatenate([cache.wanted["b"], 3 * new], 1))
    assert network.stats.compilations == before


def test_a_cache_that_is_also_read_alone_and_in_a_branch(device):
    t = anydnn.Topology()
    past, new = t.input("past", (2, "n", 4)), t.input("new", (2, 1, 4))
    whole = ops.concatenate([past, new], 1)
    (chosen,) = ops.cond(new[0, 0, 0] > 0, lambda: ops.sum(whole, 1), lambda: ops.sum(past, 1))
    (count,) = ops.nonzero(chosen[0] > 0)[:1]
    for name, value in {"count": count, "chosen": chosen, "whole": whole, "again": whole}.items():
        t.output(name, value)
    network, cache = anydnn.Network(t, device=device), noise(2, 3, 4)
    wanted = cache
    for step in range(5):
        new = (-1) ** step * abs(noise(2, 1, 4, seed=step))
        results = network.run({"past": cache, "new": new}, on_device=True)
        cache, wanted = results["whole"], np.concatenate([wanted, new], 1)
        assert error(results["chosen"], wanted[:, : -1 if step % 2 else None].sum(1)) < 1e-6
        np.testing.assert_array_equal(cache, wanted)
        np.testing.assert_array_equal(results["again"], wanted)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("count", [1, 3000], ids=["in place", "copied"])
def test_an_interrupted_call_changes_no_array_and_can_be_repeated(network, count):
    start = Cache(network).extended(4).extended()
    feed = {"new": start.entries(count, 1), **start.arrays}

    def call():
        network.run(feed, on_device=True)

    call()
    for _ in at_every_point(call, points_in(call) // 60):
        start.extended(count, seed=2).check()
        start.check()


@pytest.mark.parametrize("name", ["reference", None])
def test_prefixes_of_plain_arrays(name, device):
    x = noise(2, 5, 3)
    array = anydnn.to_device(x, name or device)
    np.testing.assert_array_equal(array.prefix(2, 1).prefix(1, -1), x[:, :2, :1])
    np.testing.assert_array_equal(array.with_room(9, 2).prefix(1, 0), x[:1])
    assert array.prefix(0, 1).numpy().shape == (2, 0, 3)
    for length, axis, message in [(6, 1, "no prefix"), (-1, 1, "whole number"), (1, 3, "axis 3")]:
        with pytest.raises(InputError, match=message):
            array.prefix(length, axis)
    with pytest.raises(InputError, match="row-major"):
        anydnn.to_device(x, name or device, padding=1).prefix(1, 0)


def projecting_decoder():
    return parse(
        """g (
            float[batch, tokens, 512] x, float[batch, past, 576] past, float[batch, 1, total] mask
        ) => (float[batch, total, 576] present, float[batch, 1, 576] y) {
            new = MatMul(x, w)  present = Concat<axis = 1>(past, new)  y = MatMul(mask, present)
        }""",
        w=noise(512, 576),
    )


def converse(network, batch, counts):
    past = wanted = np.zeros((batch, 0, 576), np.float32)
    for count in counts:
        x, mask = noise(batch, count, 512), noise(batch, 1, wanted.shape[1] + count)
        results = network.run({"x": x, "past": past, "mask": mask}, on_device=True)
        past, wanted = results["present"], np.concatenate([wanted, x @ noise(512, 576)], 1)
        assert error(results["y"], mask @ wanted) < 1e-5


def symbols_of(network):
    programs = network.runner.programs.usual.programs
    return [sorted(origin.lowest) for origin in programs]


def test_single_entries_have_a_program_of_their_own_and_the_same_weights(device):
    network = anydnn.load(projecting_decoder(), device=device)
    converse(network, 1, [5, 1, 1, 3, 1])
    converse(network, 1, [1, 1, 40, 1])
    assert symbols_of(network) == [["batch", "past", "tokens", "total"], ["past", "total"]]
    converse(network, 3, [4, 1, 1])
    converse(network, 2, [1, 2, 1])
    assert symbols_of(network)[2:] == [["batch", "past", "total"]]
    assert len(network.store.copies) == 1


def test_declared_shapes_prepare_both_programs(device):
    network = anydnn.load(projecting_decoder(), device=device)
    network.prepare({"x": ("batch", "tokens", 512)})
    assert network.stats.compilations == 2
    converse(network, 1, [1, 4, 1])
    converse(network, 2, [3, 1])
    assert network.stats.compilations == 2

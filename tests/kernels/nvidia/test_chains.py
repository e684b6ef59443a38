"""Small kernels that share a launch, on an NVIDIA GPU or else over the emulation of one."""

from dataclasses import replace

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import error, noise


@pytest.fixture
def nvidia(device, request):
    if device.target.nvidia_sm >= 80:
        return device
    stand_in = request.getfixturevalue("emulated")
    stand_in.target = replace(stand_in.target, compute_units=16)
    return stand_in


def layers(rows, width, depth):
    """Each reads what every group of the one before wrote, in bytes that are used over and over."""
    t, weights = anydnn.Topology(), noise(depth, width, width, dtype="float16") / 8
    y = t.input("x", (rows, width), "float16")
    for matrix in weights:
        y = ops.layer_norm(ops.flip(y, 0) @ matrix + y)
    t.output("y", y)

    def formula(x):
        for matrix in weights.astype(float):
            x = x[::-1] @ matrix + x
            x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x

    return t, formula


@pytest.mark.peers
def test_a_chain_is_right_each_time_that_it_runs(nvidia):
    t, formula = layers(24, 64, 3)
    network = anydnn.Network(t, device=nvidia)
    for seed in range(3):
        x = noise(24, 64, dtype="float16", seed=seed)
        assert error(network.run({"x": x})["y"], formula(x.astype(float))) < 2e-3
    assert (network.stats.kernels, len(network.plan()["kernels"])) == (1, 6)


@pytest.mark.peers
def test_links_that_share_a_source_keep_their_own_numbers(nvidia):
    t, x = anydnn.Topology(), noise(24, 64)
    y, expected = t.input("x", x.shape), x.astype(float)
    for scale in (0.3, -1.7, 2.5):
        y = ops.softmax(ops.flip(y, 0) * scale)
        expected = np.exp(expected[::-1] * scale)
        expected /= expected.sum(1, keepdims=True)
    t.output("y", y)
    network = anydnn.Network(t, device=nvidia)
    assert error(network.run({"x": x})["y"], expected) < 1e-5
    assert network.stats.kernels == 1


@pytest.mark.peers
def test_sizes_that_change_take_the_chain_while_they_fit_it(nvidia):
    t, formula = layers("rows", 64, 2)
    small_tiles = {"gemm": ("gemm_mma", {"rows": 64, "columns": 32})}
    network = anydnn.Network(t, device=nvidia, kernels=small_tiles)
    network.runner.programs.declare({})  # every dimension varies
    too_many = 32 * nvidia.target.compute_units + 1
    for rows, launches in [(5, 1), (1, 1), (too_many, 4), (61, 1)]:
        x = noise(rows, 64, dtype="float16")
        assert error(network.run({"x": x})["y"], formula(x.astype(float))) < 2e-3
        assert (network.stats.kernels, len(network.plan()["kernels"])) == (launches, 4)
    assert network.stats.compilations == 1


@pytest.mark.peers
def test_a_profile_times_the_kernels_apart(nvidia):
    t, _ = layers(24, 64, 3)
    feed = {"x": noise(24, 64, dtype="float16")}
    chained, apart = (anydnn.Network(t, device=nvidia, profile=x) for x in (False, True))
    assert np.array_equal(chained.run(feed)["y"], apart.run(feed)["y"])
    assert len(apart.profile()) == 6


@pytest.mark.large
def test_a_long_chain_on_every_unit_never_reads_stale_numbers(device):
    if device.target.nvidia_sm < 80:
        pytest.skip("only a GPU has caches that could hold them")
    t, formula = layers(256, 1024, 24)
    chained, apart = (anydnn.Network(t, device=device, profile=x) for x in (False, True))
    inputs = [noise(256, 1024, dtype="float16", seed=seed) for seed in range(4)]
    wanted = [apart.run({"x": x})["y"] for x in inputs]
    assert error(wanted[0], formula(inputs[0].astype(float))) < 2e-2
    feeds = [{"x": anydnn.to_device(x, device)} for x in inputs]
    results = [chained.run(feeds[n % 4])["y"] for n in range(2000)]
    assert chained.stats.kernels < apart.stats.kernels / 10
    assert all(np.array_equal(y.numpy(), wanted[n % 4]) for n, y in enumerate(results))

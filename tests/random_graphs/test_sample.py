"""A sample of the random graphs, and proof that their checks can fail."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import anydnn
from anydnn.compiler.delicacy import Delicacy
from anydnn.compiler.markers import Blanked
from anydnn.kernels import accessors
from tests.random_graphs.checking import check, shrunk, unambiguous_feed
from tests.random_graphs.recipes import Recipe
from tests.random_graphs.twins import Twins
from tests.support.guards import DOUBLE, OverrunError

SIZES = [(3, 5), (4, 18), (1, 1), (33, 1), (1, 7), (17, 32), (0, 4), (2, 0)]
SUM = Recipe((7, 19), (("transpose", 1), ("smooth", 2), ("sum_", 3), ("binary", 4)))


@pytest.mark.parametrize("seed", range(8))
def test_every_way_agrees_with_numpy(each_device, seed):
    assert check(Recipe.draw(seed + 100 * anydnn.devices().index(each_device)), each_device)


@pytest.mark.parametrize("seed", range(16))
def test_symbolic_and_specialised_programs_agree(device, seed):
    shape = [("n", "m"), ("n", 8, "m"), ("n", 3, "m", 5), (4, "m", "n")][seed % 4]
    graph = Twins(Recipe(shape, Recipe.draw(seed).steps, has_layouts=seed % 2, seed=seed))
    options = {"device": device, "portable": seed % 3 == 1}
    changing = anydnn.Network(graph.topology, **options)
    exact = anydnn.Network(graph.topology, exact_shapes=True, **options)
    random, compared = np.random.default_rng(seed), 0
    for place, (n, m) in enumerate(SIZES):
        feed, known = unambiguous_feed(graph, {"n": n, "m": m}, {}, random)
        for network in [changing, *[exact] * (place == 2 + seed % 6)] if feed else []:
            wanted, compared = known[graph.outputs["y0"]], compared + 1
            allowed = 1e-4 * np.abs(wanted).max(initial=1)
            got = network.run(feed)["y0"]
            assert got.shape == wanted.shape
            np.testing.assert_allclose(got, wanted, 0, allowed)
    assert compared >= 6


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Spoils each kernel of a template."""

    def planting(template, old, new):
        def spoiled(self, name, *arguments):
            kernel = real(self, name, *arguments)
            text = kernel.source.text.replace(old, new) if name == template else kernel.source.text
            return replace(kernel, source=replace(kernel.source, text=text))

        monkeypatch.setattr(accessors.KernelBuilder, "kernel", spoiled)

    real = accessors.KernelBuilder.kernel
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path))
    return planting


def test_a_wrong_number_is_found_and_shrunk(device, plant):
    plant("reduce", "return a + b", "return a + b + 1")
    with pytest.raises(AssertionError, match="is off by") as caught:
        check(SUM, device)
    smallest = shrunk(SUM, device, caught.value)
    assert [name for name, _ in smallest.steps] == ["sum_"]
    assert np.prod(smallest.shape) <= 4


def test_a_write_past_the_end_is_found(device, plant):
    plant("map", "BUFFER1[", "BUFFER1[1 + ")
    with pytest.raises(OverrunError):
        check(Recipe((1,), (("smooth", 2),)), device)


def test_a_read_of_unwritten_memory_is_found(device, plant):
    plant("map", "BUFFER0[", "BUFFER0[1 + ")
    with pytest.raises(AssertionError, match="off by nan"):
        check(Recipe((1,), (("smooth", 2),)), device)


@pytest.mark.parametrize("move", ["spelled_norm", "rotate", "look_up_at_a_coordinate"])
def test_a_value_that_16_bits_spoil_is_found(device, monkeypatch, move):
    recipe = Recipe((7, 19), ((move, 1),), "float16")
    assert check(recipe, device)
    monkeypatch.setattr(Delicacy, "values", set())
    with pytest.raises(AssertionError, match="is off by"):
        check(recipe, device)


def test_a_float16_norm_over_one_term(device):
    assert check(Recipe((1,), (("spelled_norm", 766255),), "float16"), device)


def test_the_gradient_of_a_float16_norm(device):
    steps = (("tile", 610025), ("split_axis", 531710), ("spelled_norm", 766255))
    assert check(Recipe((3, 8, 8), steps, "float16", has_gradient=True, seed=33622), device)


def test_a_nan_that_spreads_is_found(monkeypatch):
    device = anydnn.runtime.select_device("cpu")  # Its form gives this convolution a spare tap.
    recipe = Recipe((3, 1, 64), (("plain_convolution", 1),), is_spoilt=True)
    assert check(recipe, device)
    monkeypatch.setattr(Blanked, "conditions", lambda *_: ())
    with pytest.raises(AssertionError, match="off by nan"):
        check(recipe, device)


def test_the_long_run_starts():
    command = [sys.executable, "-m", "tests.random_graphs", "1", "2", "--optimiser-every", "2"]
    assert "2 agree, 0 fail" in subprocess.check_output(command, text=True)


def test_doubles_are_told_from_floats():
    assert all(map(DOUBLE.search, ["(double4)x", "x * 0.5", "x + 1e-3;", "f(.5)", "2.5e3 * x"]))
    assert not any(map(DOUBLE.search, ["0.5f", "1e-3f", "2.5e3f", "v1.s0", "0x1e5u", "b[10]"]))

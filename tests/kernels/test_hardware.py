"""Hardware is data: a target says what it can do, and one folder serves it."""

import ast
import re
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.kernels import selector
from anydnn.network import self_check
from anydnn.runtime import select_device
from anydnn.target import Target
from tests.support import error, noise, toy_hardware

PACKAGE = Path(anydnn.__file__).parent
VENDORS_WORD = re.compile(r"nvidia|hopper|\bsm_?\d\d|(\b|_)(wg)?mma\b|ptx", re.IGNORECASE)


def vendors_words(text):
    """In names, imports and strings, but not in comments or docstrings."""
    nodes = list(ast.walk(ast.parse(text)))
    prose = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    words = (x for node in nodes if id(node) not in prose for _, x in ast.iter_fields(node))
    return [word for word in words if isinstance(word, str) and VENDORS_WORD.search(word)]


def test_only_its_folder_the_runtime_and_the_target_know_nvidia():
    assert vendors_words("target.nvidia_sm > 0 or name == 'gemm_mma'  # PTX") == [
        "nvidia_sm",
        "gemm_mma",
    ]
    found = {
        (name, word)
        for path in PACKAGE.rglob("*.py")
        if not (name := path.relative_to(PACKAGE).as_posix()).startswith(
            ("kernels/nvidia/", "runtime/", "target/")
        )
        for word in vendors_words(path.read_text("utf-8"))
    }
    # The list of templates has to import them.
    imported = {word for name, word in found if name == "kernels/selector.py"}
    assert {word.rpartition(".")[0] for word in imported} == {"anydnn.kernels.nvidia"}
    # onnxruntime's interface has a name for each vendor's number.
    assert {x for x in found if x[0] != "kernels/selector.py"} == {
        (f"onnxruntime/{name}.py", "NVIDIA") for name in ("enums", "places")
    }


@pytest.fixture
def toy(monkeypatch, tmp_path):
    device = select_device("cpu")
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(device, "target", toy_hardware.as_toy(device.target))
    selector.TEMPLATES.append(toy_hardware.ToyGemm())
    yield device
    selector.TEMPLATES.pop()


def layers(rows):
    """Each reads what other groups of the one before wrote."""
    t, weights = anydnn.Topology(), noise(3, 20, 20) / 4
    y = t.input("x", (rows, 20))
    for matrix in weights:
        y = ops.tanh(ops.flip(y, 0) @ matrix)
    t.output("y", y)

    def formula(x):
        for matrix in weights.astype(float):
            x = np.tanh(x[::-1] @ matrix)
        return x

    return t, formula


def templates_of(network):
    return [kernel["kernel"] for kernel in network.plan()["kernels"]]


def test_a_template_from_outside_is_selected_checked_and_chained(toy, monkeypatch):
    passed = []
    monkeypatch.setattr(self_check.DiskCache, "put", lambda self, key, value: passed.append(key))
    t, formula = layers(40)
    network = anydnn.Network(t, device=toy)
    for seed in range(3):
        x = noise(40, 20, seed=seed)
        assert error(network.run({"x": x})["y"], formula(x)) < 1e-5
    assert (network.stats.kernels, templates_of(network)) == (1, ["gemm_toy"] * 3)
    assert {"gemm_toy for float32 by float32", "chain for float16"} <= set(passed)


@pytest.mark.parametrize("chains", [True, False])
def test_each_run_chooses_its_kernels_by_its_sizes(toy, chains):
    t, formula = layers("rows")
    network = anydnn.Network(t, device=toy, profile=not chains)
    network.run({"x": noise(7, 20)})
    # A tile has 16 rows, and 21 rows of 3 tiles fit the 64 units.
    for rows in (5, 1, 2, 3, 21 * 16, 21 * 16 + 1, 2, 5):
        x, is_chained = noise(rows, 20), chains and rows <= 21 * 16
        assert error(network.run({"x": x})["y"], formula(x)) < 1e-5
        assert network.stats.kernels == (1 if is_chained else 3)
        assert templates_of(network) == ["gemm_toy" if is_chained or rows > 2 else "gemv"] * 3
    assert network.stats.compilations == 2


def test_a_template_from_outside_that_is_wrong_gives_way(toy, monkeypatch):
    monkeypatch.setattr(toy_hardware.ToyGemm, "error", 1)
    (t, formula), x = layers(40), noise(40, 20)
    with pytest.warns(RuntimeWarning, match="gemm_toy for float32 by float32 gave a wrong"):
        network = anydnn.Network(t, device=toy)
    assert error(network.run({"x": x})["y"], formula(x)) < 1e-5
    assert templates_of(network) == ["gemm_portable"] * 3


def test_a_limit_on_buffers_holds_for_every_kernel(toy):
    toy.target = replace(toy.target.portable(), max_buffers=16)
    t, feed = anydnn.Topology(), {f"x{n}": noise(8, seed=n) for n in range(24)}
    for name in feed:
        t.output(f"y{name}", t.input(name, (8,)) * 2)
    network = anydnn.Network(t, device=toy)
    assert all(np.array_equal(y, 2 * feed[name[1:]]) for name, y in network.run(feed).items())
    assert max(len(k["reads"] + k["writes"]) for k in network.plan()["kernels"]) in range(9, 17)


def place(fragment, lane, element):
    assert max(lane >> len(fragment.lane_steps), element >> len(fragment.element_steps)) == 0
    moves = [
        step
        for number, steps in zip((lane, element), fragment, strict=True)
        for bit, step in enumerate(steps)
        if number >> bit & 1
    ]
    return tuple(np.sum([(0, 0), *moves], axis=0))


@pytest.mark.parametrize(("dtype", "word"), [("float16", 2), ("bfloat16", 2), ("uint8", 4)])
def test_nvidias_lanes_hold_what_the_ptx_manual_says(dtype, word):
    hopper = Target().as_nvidia(90)
    mma, wgmma = (hopper.matrix_instruction(name, dtype) for name in ("mma", "wgmma"))
    assert mma.shape == (16, 8, 8 * word)
    for lane, i in product(range(32), range(4 * word)):
        group, k = lane // 4, lane % 4 * word + i % word
        row = group + 8 * (i // word % 2)
        assert place(mma.a, lane, i) == (row, k + 4 * word * (i >= 2 * word))
        if i < 2 * word:
            assert place(mma.b, lane, i) == (k + 4 * word * (i >= word), group)
    for lane, i in product(range(128), range(4)):
        wanted = lane // 32 * 16 + lane % 32 // 4 + 8 * (i // 2), lane % 4 * 2 + i % 2
        assert place((mma if lane < 32 else wgmma).totals, lane, i) == wanted

"""A path that has never run on its hardware is tried on the device, in another process."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import anydnn
from anydnn.network import trial_main, trials
from anydnn.network.trials import Measurement, Trials, judge
from anydnn.target import SUBGROUPS, TILES
from tests.support import Case, kernels_of, noise
from tests.support.emulation import emulating, with_a_wrong_lane
from tests.support.onnx_helpers import one_node
from tests.support.products import wide

DOT = "dot for float16"


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path / "cache"))


def product():
    case, a, b = Case(), noise(200, 256, dtype="float16"), noise(256, 128, dtype="float16")
    case.expect(case.input(a) @ b, wide(a) @ wide(b), 5e-4)
    return case


def on_trial(family, folder):
    device = emulating(family, folder)
    device.target = replace(device.target, untried=(device.target.matrix_instructions[0].title,))
    return device


def answering(monkeypatch, own_seconds):
    """No test may depend on what is faster."""
    asked, found = (
        [],
        [Measurement("own", False, True, own_seconds), Measurement("", True, True, 2)],
    )

    def ask(*request):
        asked.append(request)
        return 0, trials.msgspec.json.encode(found)

    monkeypatch.setattr(trials, "ask", ask)
    return asked


@pytest.mark.parametrize(("seconds", "kernel"), [(1, "gemm_matrix"), (3, "gemm_portable")])
def test_only_what_is_faster_serves_and_the_verdict_is_kept(seconds, kernel, monkeypatch, tmp_path):
    device, asked = on_trial("amd-rdna2", tmp_path), answering(monkeypatch, seconds)
    for _ in range(2):
        assert kernel in kernels_of(product().check(device=device))
    assert len(asked) == 1


def test_nothing_is_tried_that_a_model_does_not_use_or_forces(monkeypatch, tmp_path):
    device, asked = on_trial("amd-rdna2", tmp_path), answering(monkeypatch, 3)
    product().check(device=device, portable=True)
    product().check(device=device, kernels={"gemm": "gemm_matrix"})
    assert asked == []


def test_a_cached_program_does_not_outlive_a_later_verdict(monkeypatch, tmp_path, cached_programs):
    device, a = on_trial("amd-rdna2", tmp_path), noise(256, 256, dtype="float16")
    proto, feed = one_node("MatMul", [a, a])
    for seconds, kernel in ((1, "gemm_matrix"), (3, "gemm_portable")):
        answering(monkeypatch, seconds)
        Trials(device).hold(DOT)
        (model := anydnn.load(proto, device=device)).run(feed)
        assert kernel in kernels_of(model)


def test_the_tile_that_was_measured_fastest_serves(monkeypatch, tmp_path):
    device = emulating("intel-xe-lp", tmp_path, untried=(TILES,))
    monkeypatch.setattr(trial_main, "_SIDE", 64)
    found = trial_main.measure(TILES, device)
    assert [x.is_right and x.seconds > 0 for x in found] == [True] * 6
    t = anydnn.Topology()
    t.output("y", t.input("x", (512, 512)) @ noise(512, 512))
    for winner in (found[0], found[-1]):
        times = [replace_seconds(x, 1 if x is winner else 100) for x in found]
        monkeypatch.setattr(Trials, "_held", lambda *_, times=times: (judge(times), False))
        (source,) = (x["source"] for x in anydnn.Network(t, device=device).plan()["kernels"])
        names = "ROWS", "COLUMNS", "DEPTH", "BLOCK_ROWS", "BLOCK_COLUMNS"
        tile = [re.search(rf"#define {name} (\d+)", source)[1] for name in names]
        assert tile == winner.tile.split()[1:]


def replace_seconds(measurement, seconds):
    return trials.msgspec.structs.replace(measurement, seconds=seconds)


@pytest.mark.peers
@pytest.mark.parametrize("family", ["intel-arc-a", "amd-rdna3", "amd-cdna2", "nvidia-sm75"])
def test_a_planted_error_in_a_lane_table_is_caught(family, tmp_path):
    device = on_trial(family, tmp_path)
    device.target = with_a_wrong_lane(device.target, "totals")
    with pytest.warns(RuntimeWarning, match="ragged product of float16 by float16 gave a wrong"):
        assert "gemm_portable" in kernels_of(product().check(device=device))


@pytest.mark.peers
def test_what_is_right_is_timed(tmp_path):
    device = emulating("intel-xe-lp", tmp_path)
    for name in (SUBGROUPS, "dot for int8 and uint8"):
        assert "times as fast as the plain kernel" in Trials(device).hold(name).summary


FAULTS = {
    "failed to build": "no such thing;",
    "ended with status": "*(volatile __global int *)8 = 0;",
    "hung for 8 s": "for (volatile int always = 1; always;) {}",
    # It takes subnormal numbers for zeros.
    "wrong result": "uint flushed = a[0] & (a[0] & 0x7C00 ? ~0u : 0xFFFF0000u); a = &flushed;",
}


@pytest.mark.parametrize(
    "fault", [pytest.param(x, marks=[pytest.mark.peers] * ("status" not in x)) for x in FAULTS]
)
def test_a_faulty_driver_costs_only_the_instruction(fault, monkeypatch, tmp_path):
    device = on_trial("amd-rdna2", tmp_path)
    file = Path(device.target.matrix_instructions[0].file)
    file.write_text(
        file.read_text().replace("const uint *b) {", f"const uint *b) {{{FAULTS[fault]}")
    )
    if "hung" in fault:
        monkeypatch.setattr(trials, "MOST_SECONDS", 8)
    with pytest.warns(RuntimeWarning, match=fault):
        assert "gemm_portable" in kernels_of(product().check(device=device))
    assert Trials(device).failed == [DOT]


def test_a_program_with_no_interpreter_does_without(monkeypatch, tmp_path):
    device = on_trial("amd-rdna2", tmp_path)
    monkeypatch.setattr("sys.frozen", True, raising=False)
    assert "gemm_portable" in kernels_of(product().check(device=device))
    assert Trials(device).verdicts == {}

"""The tuner keeps only candidates that are right, and later programs find its choices."""

import dataclasses
import json
import logging
from types import SimpleNamespace

import pytest

from anydnn import ops
from anydnn.kernels.nvidia import copy_engine
from anydnn.kernels.nvidia.tensor_cores import MmaGemm, WgmmaGemm
from anydnn.kernels.portable import gemm as portable
from anydnn.kernels.portable.gemm import PortableGemm
from anydnn.network import tuning
from anydnn.network.tuning_file import shipped_table
from anydnn.target import Target
from tests.support import Case, noise


@pytest.fixture
def case(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "MOST_CANDIDATES", 3)
    case, x, weights = Case(), noise(70, 96), noise(96, 50)
    case.expect(ops.matmul(case.input(x), weights, name="product"), x @ weights)
    return case


def verdict(network):
    (node,) = (node for node in network.describe() if node["id"] == "product")
    return node["kernels considered"][node["implementation"]]


def test_a_tuned_choice_serves_later_networks(device, case):
    assert "estimated cost" in verdict(case.check(device=device))
    tuned = verdict(case.check(device=device, tune=True))
    assert "tuned" in tuned
    assert verdict(case.check(device=device)) == tuned


def test_the_shipped_table_names_candidates_for_its_own_card():
    hopper = Target("H100", "gpu", 132, 1024, 226 * 1024, 2**34, 4096).as_nvidia(90)
    table = shipped_table(hopper)
    tiles = {"gemm_portable": portable.TILES, "gemm_mma": MmaGemm.tiles}
    tiles["gemm_wgmma"] = WgmmaGemm.tiles + copy_engine.TILES
    products = [x for x in table.values() if x.kernel in tiles]
    assert products
    assert all(tuple(x.parameters.values())[:5] in tiles[x.kernel] for x in products)
    assert shipped_table(hopper.portable()) == {}


def test_a_fast_but_wrong_candidate_is_not_chosen(device, case, monkeypatch, caplog):
    default = verdict(case.check(device=device, portable=True)).split(", with ")[1]
    honest = PortableGemm.kernels

    def skipping_work(self, problem, parameters, context):
        kernels = honest(self, problem, parameters, context)
        return (
            kernels if str(parameters) == default else [dataclasses.replace(kernels[0], groups=1)]
        )

    monkeypatch.setattr(PortableGemm, "kernels", skipping_work)
    with caplog.at_level(logging.WARNING, "anydnn"):
        assert (
            verdict(case.check(device=device, portable=True, tune=True))
            == f"chosen: tuned, with {default}"
        )
    assert "disagrees" in caplog.text


def test_the_budget_ends_tuning_and_the_next_go_takes_up_the_rest(
    device, case, monkeypatch, tmp_path
):
    case.expect(ops.matmul(case.input(noise(9, 20)), noise(20, 7)), noise(9, 20) @ noise(20, 7))
    now, measure = [0], tuning.Tuner.measure

    def taking_a_minute(*arguments):
        now[0] += 60
        return measure(*arguments)

    monkeypatch.setattr(tuning, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(tuning.Tuner, "measure", taking_a_minute)
    options = {"device": device, "tune": 30, "tuning_file": tmp_path / "tuned.json"}
    assert [len(case.check(**options).tuned) for _ in range(3)] == [1, 1, 0]
    assert len(json.loads(options["tuning_file"].read_text())["results"]) == 2

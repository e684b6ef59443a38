"""The standard's node suite, through the `onnx.backend` interface and at its own tolerances."""

import random
import warnings
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import anydnn
from anydnn.onnx import backend

SAMPLE = 40


def read_expected_failures():
    """Each pattern, with the error that it must fail with."""
    kinds = {
        "refused": anydnn.UnsupportedError,
        "differs": AssertionError,
        "marginal": AssertionError | None,
        "uncheckable": TypeError,
    }
    lines = Path(__file__).with_name("onnx_expected_failures.txt").read_text().splitlines()
    entries = (line.split() for line in lines if line and not line.startswith("#"))
    return {pattern: kinds[kind] for kind, pattern in entries}


EXPECTED_FAILURES = read_expected_failures()


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def as_array(item):
    return numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


def failure_of(case, device):
    try:
        prepared = backend.prepare(case.model, device)
        for inputs, expected in case.data_sets:
            actual = prepared.run([as_array(item) for item in inputs])
            Runner.assert_similar_outputs([*map(as_array, expected)], actual, case.rtol, case.atol)
            assert device == "reference" or prepared.model.stats.host_nodes == 0
    except Exception as error:
        return error
    return None


def expected_failure(name):
    return next(
        (kind for pattern, kind in EXPECTED_FAILURES.items() if fnmatch(name, pattern)), None
    )


def surprises(cases, names, device):
    found = []
    for name in names:
        failure, expected = failure_of(cases[name], device), expected_failure(name)
        if not isinstance(failure, expected or type(None)):
            found.append(f"{name}: {failure!r:.300}" if failure else f"{name} passes")
    return found


def test_every_case_on_the_reference_device(cases):
    assert surprises(cases, cases, "reference") == []


def test_a_sample_on_opencl(cases, each_device):
    passing = sorted(name for name in cases if expected_failure(name) is None)
    sample = random.Random(each_device.kind).sample(passing, SAMPLE)
    assert surprises(cases, sample, each_device) == []


@pytest.mark.large
def test_every_case_on_opencl(cases, device):
    assert (
        surprises(cases, [name for name in cases if expected_failure(name) is None], device) == []
    )


def test_every_listed_failure_names_a_case(cases):
    assert [p for p in EXPECTED_FAILURES if not any(fnmatch(name, p) for name in cases)] == []


def test_run_node():
    node = helper.make_node("Split", ["x"], ["low", "high"], num_outputs=2)
    outputs = backend.run_node(node, [np.arange(4.0)], "reference")
    assert (outputs["low"].tolist(), outputs[1].tolist()) == ([0, 1], [2, 3])

"""The standard's node suite, through the `onnx.backend` interface and at its own tolerances."""

import random
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from anydnn.onnx import backend
from anydnn.onnx.registry import ON_HOST
from tests.support import ROOT
from tests.support.onnx_suite import (
    EXPECTED_FAILURES,
    OtherDrawsError,
    as_array,
    cases,
    expected_failure,
)

SAMPLE = 24
SHARDS = 96
RANDOM = {"Bernoulli", "Dropout", "RandomUniformLike"}
ORDINARY = {TensorProto.BFLOAT16, *range(TensorProto.FLOAT, TensorProto.UINT64 + 1)} - {
    TensorProto.STRING
}


def needs_the_host(case):
    return any(node.op_type in ON_HOST for node in case.model.graph.node)


def compare(case, expected, actual):
    try:
        Runner.assert_similar_outputs(expected, actual, case.rtol, case.atol)
    except AssertionError as error:
        is_random = any(node.op_type in RANDOM for node in case.model.graph.node)
        if is_random and forms_of(actual) == forms_of(expected):
            raise OtherDrawsError(error) from None
        raise


def forms_of(arrays):
    return [(x.dtype, x.shape) for x in arrays]


def failure_of(case, device):
    try:
        prepared = backend.prepare(case.model, device)
        for inputs, expected in case.data_sets:
            actual = prepared.run([as_array(item) for item in inputs])
            compare(case, [*map(as_array, expected)], actual)
    except Exception as error:
        return error
    assert device == "reference" or bool(prepared.model.stats.host_nodes) == needs_the_host(case)
    return None


def surprises(names, device):
    found = []
    for name in names:
        failure, expected = failure_of(cases()[name], device), expected_failure(name)
        if not isinstance(failure, expected or type(None)):
            found.append(f"{name}: {failure!r:.300}" if failure else f"{name} passes")
    return found


def test_every_case_on_the_reference_device():
    assert surprises(cases(), "reference") == []


def test_a_sample_on_opencl(each_device):
    assert (
        surprises(random.Random(each_device.driver).sample([*cases()], SAMPLE), each_device) == []
    )


@pytest.mark.peers
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_case_on_opencl(shard, device):
    found = surprises([*cases()][shard::SHARDS], device)
    assert not found, "\n".join(found)


def test_the_standards_small_models():
    """Several nodes each: Gradient, sequences and strings."""
    models = load_model_tests(kind="simple")
    for case in models:
        folder = Path(case.model_dir)
        inputs, outputs = (
            [as_array(onnx.load_tensor(path)) for path in sorted(folder.glob(f"*_0/{side}_*.pb"))]
            for side in ("input", "output")
        )
        actual = backend.run_model(onnx.load(folder / "model.onnx"), inputs, "reference")
        Runner.assert_similar_outputs(outputs, actual, case.rtol, case.atol)
    assert models


def test_every_listed_failure_names_a_case():
    assert [p for p in EXPECTED_FAILURES if not any(fnmatch(name, p) for name in cases())] == []


def test_the_manual_has_the_counts():
    def is_ordinary(case):
        ports = (*case.model.graph.input, *case.model.graph.output)
        return all(port.type.tensor_type.elem_type in ORDINARY for port in ports)

    passing = [case for name, case in cases().items() if expected_failure(name) is None]
    on_device = [case for case in passing if is_ordinary(case) and not needs_the_host(case)]
    manual = (ROOT / "docs/onnx.md").read_text("utf-8")
    assert f"| {len(passing):,} of {len(cases()):,} |" in manual
    assert f"| {len(on_device):,} of {sum(map(is_ordinary, cases().values())):,} |" in manual


def test_run_node():
    node = helper.make_node("Split", ["x"], ["low", "high"], num_outputs=2)
    outputs = backend.run_node(node, [np.arange(4.0)], "reference")
    assert (outputs["low"].tolist(), outputs[1].tolist()) == ([0, 1], [2, 3])

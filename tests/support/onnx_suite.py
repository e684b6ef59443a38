"""The standard's node suite, and the list of the cases that do not pass."""

import warnings
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import anydnn


class OtherDrawsError(AssertionError):
    """The types and shapes are right, and the random numbers are not the case's."""


def read_expected_failures():
    """Each pattern, with the error that it must fail with."""
    kinds = {
        "refused": anydnn.UnsupportedError,
        "differs": AssertionError,
        "marginal": AssertionError | None,
        "random": OtherDrawsError | None,
        "uncheckable": TypeError,
    }
    lines = Path(__file__).with_name("onnx_expected_failures.txt").read_text().splitlines()
    entries = (line.split() for line in lines if line and not line.startswith("#"))
    return {pattern: kinds[kind] for kind, pattern in entries}


EXPECTED_FAILURES = read_expected_failures()


def expected_failure(name):
    kinds = (kind for pattern, kind in EXPECTED_FAILURES.items() if fnmatch(name, pattern))
    return next(kinds, None)


@cache
def cases():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        found = {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}
    return dict(sorted(found.items()))


def as_array(item):
    return numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


def feed_of(case):
    inputs = zip(case.model.graph.input, case.data_sets[0][0], strict=True)
    return {port.name: as_array(item) for port, item in inputs}

"""Ops that take another algorithm when they are large."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support.onnx_helpers import assert_same, by_onnxruntime, ints, one_node


def computed(function, device, *arrays):
    t = anydnn.Topology()
    inputs = [t.input(f"x{n}", x.shape, x.dtype) for n, x in enumerate(arrays)]
    t.output("y", function(*inputs))
    feed = {f"x{n}": x for n, x in enumerate(arrays)}
    return np.asarray(anydnn.Network(t, device=device).run(feed)["y"])


def with_ties(dtype):
    """Rows of which all but a few elements are the best or the worst that the type has."""
    random = np.random.default_rng(0)
    is_real = np.dtype(dtype).kind == "f"
    ends = [-np.inf, np.inf, np.nan] if is_real else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    rows = [np.full(1001, end, dtype) for end in ends for _ in ends]
    for row, end in zip(rows, ends * len(ends), strict=True):
        row[[*random.choice(1000, 2), 1000]] = end
    return np.stack([*rows, random.integers(0, 100, 1001).astype(dtype)])


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    ("dtype", "on_opencl"),
    [("float32", True), ("float16", False), ("int64", False), ("uint8", False)],
)
def test_a_few_of_many_are_those_of_a_stable_sort(dtype, on_opencl, largest, device):
    x = with_ties(dtype).T
    order = 1000 - np.argsort(x[::-1], 0, "stable")[::-1] if largest else np.argsort(x, 0, "stable")
    found = computed(
        lambda x: ops.top_k(x, 7, 0, largest).indices, device if on_opencl else "reference", x
    )
    np.testing.assert_array_equal(found, order[:7])


@pytest.mark.parametrize("reduction", ["replace", "add"])
def test_a_scatter_applies_unsorted_updates_in_order(reduction, each_device):
    random = np.random.default_rng(0)
    x, updates = random.standard_normal((2, 3000, 3), np.float32)
    rows, wanted = random.integers(-3000, 3000, (3000, 1)), x.copy()
    for (row,), update in zip(rows, updates, strict=True):
        wanted[row] = update + (wanted[row] if reduction == "add" else 0)
    found = computed(lambda *x: ops.scatter_nd(*x, reduction), each_device, x, rows, updates)
    np.testing.assert_array_equal(found, wanted)


def test_suppression_among_any_number_of_candidates(device):
    random = np.random.default_rng(0)
    corners = random.uniform(0, 100, (2, 300, 2))
    boxes = np.float32(np.dstack([corners, corners + random.uniform(10, 60, corners.shape)]))
    scores = random.random((2, 8, 300), np.float32)
    scores[0, 3] = 0
    proto, feed = one_node(
        "NonMaxSuppression", [boxes, scores, ints(20), np.float32([0.3]), np.float32([0.9])]
    )
    model = anydnn.load(proto, device=device)
    for least in (0.9, 0.99, -1, 0.5):
        feed["x4"] = np.float32([least])
        assert_same([model(**feed)], by_onnxruntime(proto, feed))
    assert model.stats.compilations == 1
    assert model(**feed | {"x4": np.float32([2])}).shape == (0, 3)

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


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "uint16", "int64"])
def test_sorting_on_either_side_of_a_short_row(dtype, each_device):
    if dtype == "float64" and not each_device.target.float64:
        pytest.skip("the device has no float64")
    random, t = np.random.default_rng(0), anydnn.Topology()
    x = t.input("x", (3, "n"), dtype)
    t.output("up", ops.argsort(x))
    t.output("down", ops.argsort(x, descending=True))
    network = anydnn.Network(t, device=each_device)
    network.prepare({"x": (3, "n")})
    pool = np.frombuffer(random.bytes(100 * np.dtype(dtype).itemsize), dtype)
    if np.dtype(dtype).kind == "f":
        pool = np.append(pool, np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan] * 5, dtype))
    for n in (1, 2, 48, 49, 700):
        rows = np.stack(
            [random.choice(pool, n), random.integers(0, 3, n).astype(dtype), [pool[0]] * n]
        )
        ranks = np.unique(rows, return_inverse=True)[1].reshape(rows.shape)
        found = network.run({"x": rows})
        np.testing.assert_array_equal(found["up"], np.argsort(ranks, kind="stable"))
        np.testing.assert_array_equal(found["down"], np.argsort(-ranks, kind="stable"))


def test_suppression_looks_beyond_the_best_few_only_if_it_must(device):
    random = np.random.default_rng(0)
    corners = random.uniform(0, 100, (1, 600, 2))
    boxes = np.float32(np.dstack([corners, corners + random.uniform(10, 60, corners.shape)]))
    scores = random.random((1, 3, 600), np.float32)
    proto, feed = one_node(
        "NonMaxSuppression", [boxes, scores, ints(10), np.float32([0.5]), np.float32([-1])]
    )
    model, launches = anydnn.load(proto, device=device), []
    # So many of one class's best boxes are the same box, and so high is the threshold.
    for alike, least in [(1, -1), (11, -1), (21, -1), (600, -1), (1, 0.99), (30, 0.96)]:
        feed["x0"], feed["x4"] = boxes.copy(), np.float32([least])
        feed["x0"][0, np.argsort(-scores[0, 1])[:alike]] = boxes[0, 0]
        assert_same([model(**feed)], by_onnxruntime(proto, feed))
        launches.append(model.stats.kernels)
    assert launches[0] < launches[2]
    assert model.stats.compilations == 1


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

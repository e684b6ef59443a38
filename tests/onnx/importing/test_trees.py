"""Tree ensembles, against onnxruntime."""

import numpy as np
import pytest

import anydnn
from tests.support.onnx_helpers import by_anydnn, by_onnxruntime, side_by_side
from tests.support.onnx_ml import (
    EDGES,
    MODES,
    assert_like_onnxruntime,
    edge_rows,
    ml_node,
    random_trees,
)

TARGETS = {
    "all": lambda tree, leaf: range(3),
    "by tree": lambda tree, leaf: [tree % 3],
    "by leaf": lambda tree, leaf: [leaf % 3],
    "one never": lambda tree, leaf: [tree % 2],
}


def regressor(x, targets="all", trees=7, drawn=(), **attributes):
    nodes = random_trees("target", trees, TARGETS[targets], **dict(drawn))
    return ml_node("TreeEnsembleRegressor", [x], **{"n_targets": 3} | nodes | attributes)


def classifier(targets_of, labels, trees=4, least=-1, **attributes):
    attributes |= random_trees("class", trees, targets_of, least=least)
    kind = "strings" if isinstance(labels[0], str) else "int64s"
    attributes[f"classlabels_{kind}"] = labels
    return ml_node("TreeEnsembleClassifier", [edge_rows(60)], 2, **attributes)


def stump(x, mode, threshold):
    """1 where the test holds."""
    return ml_node(
        "TreeEnsembleRegressor",
        [x],
        n_targets=1,
        nodes_treeids=[0] * 3,
        nodes_nodeids=[0, 1, 2],
        nodes_featureids=[0] * 3,
        nodes_modes=[mode, "LEAF", "LEAF"],
        nodes_values_as_tensor=np.float64([threshold, 0, 0]),
        nodes_truenodeids=[1, 0, 0],
        nodes_falsenodeids=[2, 0, 0],
        target_treeids=[0],
        target_nodeids=[1],
        target_ids=[0],
        target_weights=[1.0],
    )


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_at_ties_zeros_infinities_and_missing_values(mode):
    assert_like_onnxruntime(*regressor(edge_rows(200), drawn={"modes": [mode]}), "reference")


@pytest.mark.parametrize("targets", TARGETS)
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_aggregates(targets, aggregate):
    base = np.float32([0.5, -1, 2])
    (wanted,) = by_onnxruntime(*regressor(edge_rows(50), targets, 3, aggregate_function=aggregate))
    case = regressor(edge_rows(50), targets, 3, aggregate_function=aggregate, base_values=[*base])
    np.testing.assert_allclose(by_anydnn(*case, "reference")[0], wanted + base, atol=1e-6)


@pytest.mark.parametrize("transform", ["SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"])
def test_transforms(transform):
    attributes = {"post_transform": transform, "aggregate_function": "AVERAGE"}
    case = regressor(edge_rows(50), "one never", drawn={"least": 0}, **attributes)
    assert_like_onnxruntime(*case, "reference", 1e-4)


def test_a_device_gives_the_bits_of_a_sum_in_order(each_device):
    cases = [regressor(edge_rows(300), "all", 41), regressor(edge_rows(1), "by tree", 50)]
    model, feed = side_by_side(cases)
    ours, theirs = by_anydnn(model, feed, each_device), by_onnxruntime(model, feed)
    assert [x.tobytes() for x in ours] == [x.tobytes() for x in theirs]


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64])
def test_other_types_of_features(dtype, device):
    x = edge_rows(40, dtype=dtype) if dtype == np.float64 else np.arange(-3, 12, dtype=dtype)
    model, feed = regressor(x.reshape(-1, 5), aggregate_function="MAX")
    wanted = by_onnxruntime(*regressor(np.float32(feed["x0"]), aggregate_function="MAX"))
    np.testing.assert_array_equal(by_anydnn(model, feed, device), wanted, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("threshold", [0.1, -0.1, 0.7, 1e-60, -1e300, 1e300, 3.0])
def test_double_thresholds_are_compared_exactly(dtype, threshold):
    with np.errstate(over="ignore"):
        near = dtype(threshold)
    x = np.array([near, *(np.nextafter(near, dtype(end)) for end in (-np.inf, np.inf))])[:, None]
    tests = np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal
    for mode, holds in zip(MODES, tests, strict=True):
        (y,) = by_anydnn(*stump(x, mode, threshold), "reference")
        np.testing.assert_array_equal(y, holds(x.astype(np.float64), threshold), mode)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("least", [0, -1])
@pytest.mark.parametrize(
    ("voted", "base"), [(0, None), (0, [-0.4]), (0, [0.1, 0.3]), (1, None), (1, [-0.4])]
)
def test_two_classes_with_weights_for_one(voted, base, least, transform):
    attributes = {"base_values": base, "post_transform": transform}
    case = classifier(lambda *_: [voted], ["no", "yes"], 1, least, **attributes)
    assert_like_onnxruntime(*case, "reference")


def test_two_classes_with_weights_for_both_get_the_greater_ones_label():
    case = classifier(lambda *_: [0, 1], [5, 7], least=0)
    labels, scores = by_anydnn(*case, "reference")
    np.testing.assert_array_equal(scores, by_onnxruntime(*case)[1])
    assert labels.tolist() == [(5, 7)[n] for n in scores.argmax(1)] and {*labels} == {5, 7}


@pytest.mark.parametrize("targets", TARGETS)
@pytest.mark.parametrize("base", [None, [0.1, -0.2, 0.3]])
def test_three_classes(targets, base):
    case = classifier(TARGETS[targets], [4, -1, 9], 2, base_values=base, post_transform="SOFTMAX")
    assert_like_onnxruntime(*case, "reference")


def with_sets(x, sets, **changes):
    """The newest operator. Tree n gives 2**n for a member of set n. Odd ones take NaN too."""
    count = len(sets)
    attributes = {
        "n_targets": 1,
        "tree_roots": list(range(count)),
        "nodes_featureids": [0] * count,
        "nodes_modes": np.full(count, 6, np.uint8),
        "nodes_splits": np.zeros(count, x.dtype),
        "nodes_truenodeids": list(range(count)),
        "nodes_falsenodeids": [count] * count,
        "nodes_trueleafs": [1] * count,
        "nodes_falseleafs": [1] * count,
        "nodes_missing_value_tracks_true": [n % 2 for n in range(count)],
        "membership_values": np.array([x for one in sets for x in (*one, np.nan)], x.dtype),
        "leaf_targetids": [0] * (count + 1),
        "leaf_weights": np.array([*2 ** np.arange(count), 0], x.dtype),
    }
    return ml_node("TreeEnsemble", [x], version=5, **attributes | changes)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_membership(dtype):
    x = np.array([*EDGES, *range(100)], dtype)[:, None]
    sets = [[3, -2, 0.1, np.inf], [0], range(0, 100, 3), [], [-np.inf, 1, 1]]
    wanted = sum(
        2**n * (np.isin(x, np.array(one, dtype)) | (np.isnan(x) & (n % 2 == 1)))
        for n, one in enumerate(sets)
    )
    (y,) = by_anydnn(*with_sets(x, sets), "reference")
    np.testing.assert_array_equal(y, wanted.astype(dtype), strict=True)


def test_a_forest_is_one_kernel_whose_source_and_memory_do_not_grow_with_it(device):
    plans = []
    for trees in (40, 400):
        proto, _ = regressor(edge_rows(1), "all", trees, {"modes": MODES[:1]})
        proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
        model = anydnn.load(proto, device=device, shapes={"x0": ("rows", 5)})
        for rows in (3, 1000):
            feed = {"x0": edge_rows(rows)}
            np.testing.assert_array_equal(model(**feed), by_onnxruntime(proto, feed)[0])
        assert model.stats.compilations <= 1
        plans.append(model.plan())
        assert model(edge_rows(0)).shape == (0, 3)
    (small,), (large,) = (plan["kernels"] for plan in plans)
    assert large["kernel"] == "forest" and len(large["source"]) < len(small["source"]) + 50
    assert {x["kind"] for x in plans[1]["buffers"]} == {"input", "output", "weights"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_trueleafs": [0, 0], "nodes_truenodeids": [1, 0]}, "form a cycle"),
        ({"nodes_truenodeids": [0, 3]}, "a leaf's number must be from 0 to 2, got 3"),
        ({"tree_roots": [0, -1]}, "a node's number must be from 0 to 1, got -1"),
        ({"nodes_featureids": [0, 1]}, "a feature must be from 0 to 0, got 1"),
        ({"nodes_featureids": [0]}, "describe its nodes differ in length"),
        ({"leaf_targetids": [0, 1, 0]}, "a target or class must be from 0 to 0, got 1"),
        ({"n_targets": 1 << 40}, "the number of targets may be at most"),
        ({"membership_values": np.float32([1, np.nan])}, "fewer sets"),
        ({"post_transform": 5}, "post_transform must be one of"),
    ],
)
def test_a_damaged_ensemble_is_refused(changes, message):
    with pytest.raises(anydnn.ModelError, match=message):
        by_anydnn(*with_sets(edge_rows(2, 1), [[1], [2]], **changes), "reference")


def test_a_child_that_does_not_exist_is_named():
    model, feed = stump(edge_rows(2, 1), MODES[0], 0)
    next(a for a in model.graph.node[0].attribute if a.name == "nodes_truenodeids").ints[0] = 8
    with pytest.raises(anydnn.ModelError, match="its tree 0 has no node 8"):
        by_anydnn(model, feed, "reference")

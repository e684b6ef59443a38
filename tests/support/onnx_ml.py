"""Models of the domain ai.onnx.ml, and seeded trees for them."""

import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.support.onnx_helpers import (
    assert_same,
    by_anydnn,
    by_onnxruntime,
    ints,
    normal,
    one_node,
)

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TINY = float(np.finfo(np.float32).smallest_subnormal)
# Features and thresholds come from the same few numbers, so that they often tie.
EDGES = np.float32([-np.inf, -2, -TINY, -0.0, 0, TINY, 0.1, 1, 3, np.inf, np.nan])


def ml_node(operator, inputs, outputs=1, version=3, **attributes):
    attributes = {
        name: numpy_helper.from_array(x) if isinstance(x, np.ndarray) else x
        for name, x in attributes.items()
    }
    model, feed = one_node(f"ai.onnx.ml.{operator}", inputs, outputs, **attributes)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", version))
    return model, feed


def edge_rows(rows, features=5, dtype=np.float32):
    return np.random.default_rng(rows).choice(EDGES, (rows, features)).astype(dtype)


def random_trees(prefix, trees, targets_of, modes=MODES, features=5, least=-1, depth=4):
    """The older operators' attributes. `targets_of(tree, leaf)` lists a leaf's targets."""
    random, nodes, votes = np.random.default_rng(trees), [], []
    for tree in range(trees):
        waiting, count = [(0, 0)], 1
        for node, level in waiting:
            if level == depth or random.random() < 0.15:
                nodes.append((tree, node, 0, "LEAF", 0.0, 0, 0, 0))
                weights = ((x, random.uniform(least, 1)) for x in targets_of(tree, node))
                votes += [(tree, node, *pair) for pair in weights]
                continue
            test = random.integers(features), str(random.choice(modes)), random.choice(EDGES)
            nodes.append((tree, node, *test, count + 1, count, random.integers(2)))
            waiting += [(count, level + 1), (count + 1, level + 1)]
            count += 2
    names = "treeids nodeids featureids modes values truenodeids falsenodeids"
    columns = [f"nodes_{name}" for name in (*names.split(), "missing_value_tracks_true")]
    columns += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    lists = (*zip(*nodes, strict=True), *zip(*votes, strict=True))
    return {name: np.array(x).tolist() for name, x in zip(columns, lists, strict=True)}


def assert_like_onnxruntime(model, feed, device, tolerance=1e-5):
    """Maps must have the same keys, of the same types."""
    ours, theirs = by_anydnn(model, feed, device), by_onnxruntime(model, feed)
    for mine, wanted in zip(ours, theirs, strict=True):
        if isinstance(wanted, list):
            assert repr([sorted(row) for row in mine]) == repr([sorted(row) for row in wanted])
            mine, wanted = (
                np.array([[r[k] for k in sorted(r)] for r in x]) for x in (mine, wanted)
            )
        assert_same([mine], [wanted], tolerance)


X = normal(20, 4)
WORDS = np.array([["b", "", "zebra"], ["é", "a", "b"]], object)
TEXTS = np.array(["a cat,  an élan;7 x", "", " 日本 語 "], object)


def numbers(*shape):
    return normal(*shape).ravel().tolist()


def svm(classes, kernel="RBF", probabilities=False, x=X, **attributes):
    pairs, counts = math.comb(classes, 2), [3, 1, 4, 2][:classes]
    if probabilities:
        attributes |= {"prob_a": [-1.5] * pairs, "prob_b": numbers(1, pairs)}
    return ml_node(
        "SVMClassifier",
        [x],
        2,
        classlabels_strings=list("dcba"[:classes]),
        vectors_per_class=counts,
        support_vectors=numbers(sum(counts), 4),
        coefficients=numbers(classes - 1, sum(counts)),
        rho=[0.1 * x for x in numbers(pairs)],
        kernel_type=kernel,
        kernel_params=[0.2, 0.5, 3.0],
        **attributes,
    )


def linear(x, rows, labels, transform):
    weights = {"coefficients": numbers(rows, 4), "intercepts": numbers(rows)}
    attributes = weights | {"classlabels_ints": labels, "post_transform": transform}
    return ml_node("LinearClassifier", [x], 2, **attributes)


def first(tree, leaf):
    return [0]


def svr(**attributes):
    return ml_node("SVMRegressor", [X], rho=[0.1], kernel_params=[0.2, 0.5, 2.0], **attributes)


SUPPORTED = {"n_supports": 5, "support_vectors": numbers(5, 4), "coefficients": numbers(5)}
CATEGORIES = {"cats_strings": ["b", "é", "c"], "cats_int64s": [7, -3, 1 << 40]}
CASES = {
    **{f"svc {k}": svm(4, k) for k in ("LINEAR", "POLY", "RBF", "SIGMOID")},
    **{f"svc of two, {t}": svm(2, post_transform=t) for t in ("NONE", "LOGISTIC", "SOFTMAX")},
    **{f"svc of {n} with probabilities": svm(n, probabilities=True) for n in (2, 4)},
    "svc without vectors": ml_node(
        "SVMClassifier",
        [X],
        2,
        classlabels_ints=[3, 8],
        coefficients=numbers(2, 4),
        rho=[0.1],
        kernel_params=[0.0] * 3,
    ),
    "svr": svr(kernel_type="RBF", **SUPPORTED),
    "svr of one class": svr(kernel_type="POLY", one_class=1, **SUPPORTED),
    "svr without vectors": svr(coefficients=numbers(4), post_transform="LOGISTIC"),
    **{f"linear, {t}": linear(X, 3, [4, 2, 9], t) for t in ("NONE", "SOFTMAX", "LOGISTIC")},
    **{f"linear of one row, {t}": linear(X, 1, [4, 2], t) for t in ("NONE", "LOGISTIC")},
    "linear of a vector of ints": linear(ints(1, -2, 3, 0), 2, [4, 2], "SOFTMAX_ZERO"),
    "regression": ml_node(
        "LinearRegressor", [X], targets=2, coefficients=numbers(2, 4), intercepts=[1.0, 2.0]
    ),
    "scaler": ml_node("Scaler", [X.astype(np.float64)], offset=numbers(4), scale=numbers(1, 4)),
    "scaler of ints": ml_node("Scaler", [ints(1, 5)], offset=[0.5], scale=[3.0]),
    "imputer": ml_node(
        "Imputer",
        [np.where(X > 0, X, np.nan)],
        imputed_value_floats=numbers(4),
        replaced_value_float=math.nan,
    ),
    "imputer of ints": ml_node(
        "Imputer", [ints(1, 5, 1)], imputed_value_int64s=[9], replaced_value_int64=1
    ),
    "binarizer": ml_node("Binarizer", [X], threshold=0.3),
    **{
        f"normalizer {norm}": ml_node("Normalizer", [X * (X[:, :1] > -1)], norm=norm)
        for norm in ("MAX", "L1", "L2")
    },
    "extractor": ml_node("ArrayFeatureExtractor", [normal(2, 3, 4), ints([3], [0])]),
    "extractor of a vector": ml_node("ArrayFeatureExtractor", [WORDS[0], ints(2, 2, 0)]),
    "vectorizer": ml_node("FeatureVectorizer", [X, X[:, :2], X], inputdimensions=[4, 3, 1]),
    "one hot": ml_node("OneHotEncoder", [np.float32([[1.7, 4], [-2, 0]])], cats_int64s=[4, 1, -2]),
    "one hot of strings": ml_node("OneHotEncoder", [WORDS], cats_strings=["zebra", "b", ""]),
    "categories": ml_node("CategoryMapper", [WORDS], **CATEGORIES),
    "categories back": ml_node("CategoryMapper", [ints(1 << 40, 0, -3)], **CATEGORIES),
    "labels, first version": ml_node(
        "LabelEncoder", [ints(1, 2)], 1, 1, classes_strings=["a", "b"]
    ),
    "labels of floats": ml_node(
        "LabelEncoder", [EDGES], 1, 4, keys_floats=[math.nan, 0, 0.1], values_strings=list("abc")
    ),
    "labels that repeat": ml_node(
        "LabelEncoder", [WORDS], 1, 2, keys_strings=["b", "a", "b"], values_floats=[1.0, 2, 3]
    ),
    "trees": ml_node(
        "TreeEnsembleRegressor", [normal(9, 5)], n_targets=1, **random_trees("target", 3, first)
    ),
    "trees that classify": ml_node(
        "TreeEnsembleClassifier",
        [normal(9, 5)],
        2,
        classlabels_int64s=[3, 5],
        **random_trees("class", 3, first),
    ),
    **{
        f"tokens by {rule}, mark={mark}": one_node(
            "com.microsoft.Tokenizer", [TEXTS], mark=mark, pad_value="#", **rule
        )
        for mark in (0, 1)
        for rule in (
            {"tokenexp": r"a|[\pL0-9]+", "mincharnum": 2},
            {"separators": [" +", "[,;]"], "mincharnum": 1},
            {"separators": [""], "mincharnum": 1},
        )
    },
    "zip": ml_node("ZipMap", [X], classlabels_strings=["z", "é", "", "a"]),
    "zip of a vector": ml_node("ZipMap", [X[0]], classlabels_int64s=[3, 1, 2, -5]),
    **{
        f"{dtype.__name__} to strings": one_node("Cast", [x.astype(dtype)], to=TensorProto.STRING)
        for x, types in (
            (np.array([*EDGES, 1e8, 12345678, 1 / 3]), (np.float32, np.float64)),
            (ints(0, 1, -(1 << 62)), (np.int64, np.uint8, np.bool_)),
        )
        for dtype in types
    },
    **{
        f"strings to {to}": one_node("Cast", [np.array(x, object)], to=getattr(TensorProto, to))
        for x, types in (
            (["1e-5", " -3.", "NaN", "+INF", "-inf", ".5"], ("FLOAT", "DOUBLE", "FLOAT16")),
            (["-7", "100.5", "300", "0", "9007199254740993"], ("INT64", "INT8", "BOOL")),
        )
        for to in types
    },
}
CASES["labels of floats"][0].graph.name += "_nan_key"  # onnxruntime finds it only in version 4.

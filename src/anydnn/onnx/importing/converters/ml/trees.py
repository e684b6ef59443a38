"""The three operators for ensembles of decision trees."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anydnn import ops
from anydnn.errors import ModelError
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.onnx.importing.converters.ml import forests
from anydnn.onnx.importing.converters.ml.forests import Branches, Ensemble, Votes, check_range
from anydnn.onnx.importing.converters.ml.scores import (
    TRANSFORMS,
    as_rows,
    for_both_classes,
    listed,
    picked,
    transformed,
)
from anydnn.onnx.importing.items import Tensor
from anydnn.onnx.importing.parameters import Floats, Ints
from anydnn.onnx.registry import ML, choose, converts
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array

_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "minimum", "MAX": "maximum"}
"""In the order of TreeEnsemble's codes."""
_LEAF = -1
_MODES = {"LEAF": _LEAF} | {
    f"BRANCH_{name}": getattr(forests, name) for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
}


def _columns(what: str, *lists: Any) -> list[Array]:
    """Lists that have an entry for each of the same things. None stands for zeros."""
    if len({len(x) for x in lists if x is not None}) > 1:
        raise ModelError(f"the attributes that describe its {what} differ in length")
    given = (np.zeros(len(lists[0]), np.int64) if x is None else x for x in lists)
    return [x if isinstance(x, np.ndarray) else np.array(x, np.int64) for x in given]


def _either(numbers: Floats | None, tensor: Array | None) -> Array:
    """An attribute that has a second form, for float64."""
    if numbers and tensor is not None:
        raise ModelError("it has the same attribute as a list and as a tensor")
    return np.array(numbers or (), np.float32) if tensor is None else tensor.ravel()


def _from_numbered_nodes(
    targets: int,
    votes: tuple[Ints, Ints, Ints, Array],
    *,
    nodes_treeids: Ints,
    nodes_nodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: list[str],
    nodes_truenodeids: Ints,
    nodes_falsenodeids: Ints,
    nodes_values: Floats | None = None,
    nodes_values_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Ints | None = None,
    nodes_hitrates: Floats | None = None,
    nodes_hitrates_as_tensor: Array | None = None,
) -> Ensemble:
    """The older operators name a node by its tree and its number. A tree starts with its root."""
    codes = {mode: choose("nodes_modes", mode, _MODES) for mode in set(nodes_modes)}
    trees, numbers, if_true, if_false, *tests = _columns(
        "nodes",
        *(nodes_treeids, nodes_nodeids, nodes_truenodeids, nodes_falsenodeids, nodes_featureids),
        list(map(codes.get, nodes_modes)),
        _either(nodes_values, nodes_values_as_tensor),
        nodes_missing_value_tracks_true or None,
    )
    is_leaf = tests[1] == _LEAF
    children = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)
    (tree_ids, firsts), node_ids = np.unique(trees, return_index=True), np.unique(numbers)

    def name(tree: Array, number: Array) -> Array:
        return np.searchsorted(tree_ids, tree) * len(node_ids) + np.searchsorted(node_ids, number)

    names, places = np.unique(name(trees, numbers), return_index=True)
    if len(names) < len(trees):
        raise ModelError("two nodes of one tree have the same number")

    def child(tree: Array, number: Array) -> Array:
        found = places.take(np.searchsorted(names, name(tree, number)), mode="clip")
        if (lacks := (trees[found] != tree) | (numbers[found] != number)).any():
            raise ModelError(f"its tree {tree[lacks][0]} has no node {number[lacks][0]}")
        return children[found]

    if_true, if_false = (child(trees[~is_leaf], side[~is_leaf]) for side in (if_true, if_false))
    features, modes, splits, missing_is_true = (x[~is_leaf] for x in tests)
    branches = Branches(features, modes, splits, missing_is_true, if_true, if_false)
    voting_trees, voting_nodes, voted, weights = _columns("weights", *votes)
    voters = child(voting_trees, voting_nodes)
    counts = voters < 0  # Old converters gave weights to interior nodes too.
    by_leaves = Votes(~voters[counts], voted[counts], weights[counts])
    return Ensemble(branches, children[np.sort(firsts)], by_leaves, int(is_leaf.sum()), targets)


def _features(x: Value, ensemble: Ensemble) -> Value:
    """Integers are compared in the type of the thresholds."""
    dtype = x.dtype if dtypes.is_float(x.dtype) else ensemble.branches.splits.dtype
    return as_rows(x).astype(dtypes.computed_as(dtype))


def _aggregated(x: Value, ensemble: Ensemble, aggregate: str, base: Array) -> Value:
    combine = choose("aggregate_function", aggregate, _AGGREGATES)
    totals = ensemble.totals(x, combine, ensemble.votes.weights.astype(x.dtype))
    if combine != "add" and ensemble.may_lack_votes():
        totals = ops.where(ensemble.is_voted_for(x), totals, 0)
    totals = totals / len(ensemble.roots) if aggregate == "AVERAGE" else totals
    if len(base) not in (0, ensemble.targets):
        raise ModelError(f"it has {len(base)} base_values for {ensemble.targets} targets")
    return totals + constant(base, x.dtype) if len(base) else totals


@converts("TreeEnsembleRegressor", domain=ML, forwards_to=_from_numbered_nodes)
def tree_ensemble_regressor(
    x: Value,
    *,
    n_targets: int,
    target_treeids: Ints,
    target_nodeids: Ints,
    target_ids: Ints,
    target_weights: Floats | None = None,
    target_weights_as_tensor: Array | None = None,
    base_values: Floats | None = None,
    base_values_as_tensor: Array | None = None,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **nodes: Any,
) -> Value:
    weights = _either(target_weights, target_weights_as_tensor)
    votes = target_treeids, target_nodeids, target_ids, weights
    ensemble = _from_numbered_nodes(n_targets, votes, **nodes)
    base = _either(base_values, base_values_as_tensor)
    totals = _aggregated(_features(x, ensemble), ensemble, aggregate_function, base)
    return transformed(totals, post_transform).astype(dtypes.float32)


def _of_one_class(
    x: Value, ensemble: Ensemble, base: Array, post_transform: str
) -> tuple[Value, Value]:
    """Two classes, with weights for only one: by onnxruntime's rules, they speak for the second."""
    votes = ensemble.votes
    is_first, is_probability = votes.targets[0] == 0, bool((votes.weights >= 0).all())
    alone = Votes(votes.leaves, 0 * votes.targets, votes.weights)
    single = Ensemble(ensemble.branches, ensemble.roots, alone, ensemble.leaf_count, 1)
    score = _aggregated(x, single, "SUM", base[:1] if is_first else base[1:])
    if is_first and len(base) < 2:
        scores = for_both_classes(score, post_transform, is_probability)
    else:
        padded = ops.pad(score, [(0, 0), (0, 1) if is_first else (1, 0)])
        scores = transformed(padded, post_transform)
    return score[:, 0] > (0.5 if is_probability else 0), scores


@converts("TreeEnsembleClassifier", domain=ML, forwards_to=_from_numbered_nodes)
def tree_ensemble_classifier(
    x: Value,
    *,
    class_treeids: Ints,
    class_nodeids: Ints,
    class_ids: Ints,
    class_weights: Floats | None = None,
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Ints | None = None,
    classlabels_strings: list[str] | None = None,
    base_values: Floats | None = None,
    base_values_as_tensor: Array | None = None,
    post_transform: str = "NONE",
    **nodes: Any,
) -> tuple[Tensor, Value]:
    labels = listed("labels", classlabels_int64s, classlabels_strings)
    votes = class_treeids, class_nodeids, class_ids, _either(class_weights, class_weights_as_tensor)
    ensemble = _from_numbered_nodes(len(labels), votes, **nodes)
    x, base = _features(x, ensemble), _either(base_values, base_values_as_tensor)
    if len(base) > len(labels):
        raise ModelError(f"it has {len(base)} base_values for {len(labels)} classes")
    if len(labels) == 2 and len(np.unique(ensemble.votes.targets)) == 1:
        best, scores = _of_one_class(x, ensemble, base, post_transform)
    else:
        padded = np.pad(base, (0, len(labels) - len(base))) if len(base) else base
        totals = ranked = _aggregated(x, ensemble, "SUM", padded)
        # A class with no weight at all loses even to a negative score.
        could_win = len(base) or not (ensemble.votes.weights > 0).all()
        if len(base) < len(labels) and could_win and ensemble.may_lack_votes():
            has_base = ops.arange(len(labels)) < len(base)
            ranked = ops.where(ensemble.is_voted_for(x) | has_base, totals, -math.inf)
        best, scores = ops.argmax(ranked, 1), transformed(totals, post_transform)
    return picked(labels, best), scores.astype(dtypes.float32)


@converts("TreeEnsemble", domain=ML)
def tree_ensemble(
    x: Value,
    *,
    n_targets: int,
    tree_roots: Ints,
    nodes_featureids: Ints,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_truenodeids: Ints,
    nodes_trueleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_falseleafs: Ints,
    leaf_targetids: Ints,
    leaf_weights: Array,
    nodes_missing_value_tracks_true: Ints | None = None,
    nodes_hitrates: Array | None = None,
    membership_values: Array | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Value:
    features, modes, splits, missing_is_true, *sides = _columns(
        "nodes",
        *(nodes_featureids, nodes_modes.ravel(), nodes_splits.ravel()),
        nodes_missing_value_tracks_true or None,
        *(nodes_truenodeids, nodes_trueleafs, nodes_falsenodeids, nodes_falseleafs),
    )
    targets, weights = _columns("leaves", leaf_targetids, leaf_weights.ravel())

    def children(numbers: Array, is_leaf: Array) -> Array:
        check_range("a node's number", numbers[is_leaf == 0], len(modes))
        check_range("a leaf's number", numbers[is_leaf != 0], len(weights))
        return np.where(is_leaf, ~numbers, numbers)

    values = np.zeros(0) if membership_values is None else membership_values.ravel()
    members = [x[~np.isnan(x)] for x in np.split(values, np.flatnonzero(np.isnan(values)))]
    if (modes == forests.MEMBER).sum() > len(members) - (not len(members[-1])):
        raise ModelError("membership_values has fewer sets than there are nodes that test for one")
    if_true, if_false = children(*sides[:2]), children(*sides[2:])
    branches = Branches(features, modes, splits, missing_is_true, if_true, if_false, members)
    roots = children(np.array(tree_roots, np.int64), np.zeros(len(tree_roots), bool))
    votes = Votes(np.arange(len(weights)), targets, weights)
    ensemble = Ensemble(branches, roots, votes, len(weights), n_targets)
    aggregate = choose("aggregate_function", aggregate_function, dict(enumerate(_AGGREGATES)))
    transform = choose("post_transform", post_transform, dict(enumerate(TRANSFORMS)))
    totals = _aggregated(_features(x, ensemble), ensemble, aggregate, np.zeros(0))
    return transformed(totals, transform).astype(x.dtype)

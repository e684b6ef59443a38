"""Lays decision trees out as the tables of the core op Forest.

Features become integers that are ordered as they are, with a missing value below or above all the
others, as each node asks. Every kind of test is then made of "is the key at most this?".
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from anydnn.errors import ModelError, ShapeError
from anydnn.graph.compute import Combine, Gather, identity_of
from anydnn.graph.forest import WIDEST_LEAF, Forest
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.onnx.importing.converters.ml.scores import LARGEST_TABLE
from anydnn.onnx.importing.lookups import key_type, keys_of, keys_of_array
from anydnn.onnx.reading import limits
from anydnn.records import record
from anydnn.tensor.dtype import Array, DType

MODES = LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)
"""As TreeEnsemble numbers them."""
_DEEPEST = 1 << 14
_UFUNCS = {"add": np.add, "minimum": np.minimum, "maximum": np.maximum}


@record
class Branches:
    """One entry for each interior node. A child is a node, or the complement of a leaf's number."""

    features: Array
    modes: Array
    splits: Array
    missing_is_true: Array
    if_true: Array
    if_false: Array
    members: Sequence[Array] = ()
    """The set of each node whose mode is MEMBER, in order."""


@record
class Votes:
    """One entry for each weight that a leaf gives to a target."""

    leaves: Array
    targets: Array
    weights: Array


def check_range(name: str, numbers: Array, end: int) -> None:
    if len(outside := numbers[(numbers < 0) | (numbers >= end)]):
        raise ShapeError(f"{name} must be from 0 to {end - 1}, got {outside[0]}")


def _bounds(splits: Array, dtype: DType) -> tuple[Array, Array]:
    """The keys of the greatest numbers of this type that are below each split, and at most it."""
    with np.errstate(over="ignore"):
        nearest = splits.astype(dtype)
    keys = keys_of_array(nearest, 0)
    return keys - (nearest >= splits), keys - (nearest > splits)


def _decisions(branches: Branches, dtype: DType) -> tuple[Array, Array]:
    """Forest's nodes, but with features for columns, and where a missing value counts as greatest.

    The branches keep their numbers. Those that test for a set add a search tree after them.
    """
    modes, lowest = branches.modes, np.iinfo(key_type(dtype)).min
    below, at_most = _bounds(branches.splits, dtype)
    is_flipped, is_undefined = np.isin(modes, (GT, GTE)), np.isnan(branches.splits)
    thresholds = np.where(np.isin(modes, (LEQ, GT)), at_most, below)
    thresholds[is_undefined] = np.where(is_flipped[is_undefined], ~lowest - 1, lowest)
    low = np.where(is_flipped, branches.if_false, branches.if_true)
    high = np.where(is_flipped, branches.if_true, branches.if_false)
    nodes = np.stack([branches.features, thresholds, low, high], 1)
    added: list[tuple[int, int, int, int]] = []

    def search(feature: int, ends: list[int], children: list[int]) -> int:
        """Child n takes the keys up to `ends[n]` that no earlier one does."""
        if not ends:
            return children[0]
        n = len(ends) // 2
        low = search(feature, ends[:n], children[: n + 1])
        added.append((feature, ends[n], low, search(feature, ends[n + 1 :], children[n + 1 :])))
        return len(nodes) + len(added) - 1

    members = iter(branches.members)
    for node in np.flatnonzero(modes >= EQ).tolist():
        feature, _, inside, outside = nodes[node].tolist()
        is_missing_true = modes[node] == NEQ or branches.missing_is_true[node]
        missing = inside if is_missing_true else outside
        inside, outside = (outside, inside) if modes[node] == NEQ else (inside, outside)
        if modes[node] == MEMBER:
            ends = np.stack(_bounds(np.unique(next(members)), dtype), 1).ravel().tolist()
        else:
            ends = [] if is_undefined[node] else [below[node], at_most[node]]
        children = [outside, *[inside, outside] * (len(ends) // 2)]
        if missing != outside or not ends:
            ends, children = [lowest, *ends], [missing, *children]
        search(feature, ends, children)
        nodes[node] = added.pop()
    missing_is_high = (modes < EQ) & ((branches.missing_is_true != 0) == is_flipped)
    whole = np.concatenate([nodes, np.array(added, np.int64).reshape(-1, 4)])
    return whole, np.pad(missing_is_high, (0, len(added)))


@record
class Ensemble:
    branches: Branches
    roots: Array
    votes: Votes
    leaf_count: int
    targets: int

    def __post_init__(self) -> None:
        limits.check(self.targets, limits.LIST_LENGTH, "the number of targets")
        check_range("a target or class", self.votes.targets, self.targets)
        check_range("a node's mode", self.branches.modes, len(MODES))
        if not len(self.roots):
            raise ModelError("it has no trees")

    @cached_property
    def _levels(self) -> list[Array]:
        """The nodes, with each in a later level than its parents."""
        children = np.stack([self.branches.if_true, self.branches.if_false], 1)
        parents = np.bincount(children[children >= 0], minlength=len(children))
        levels = [np.flatnonzero(parents == 0)]
        while len(levels[-1]):
            limits.check(len(levels), _DEEPEST, "the depth of a tree")
            met, counts = np.unique(children[levels[-1]], return_counts=True)
            met, counts = met[met >= 0], counts[met >= 0]
            parents[met] -= counts
            levels.append(met[parents[met] == 0])
        if parents.any():
            raise ModelError("the nodes of one of its trees form a cycle")
        return levels

    def _greatest_by_tree(self, by_leaf: Array) -> Array:
        # A leaf's complement counts from the end.
        found = np.concatenate([np.zeros_like(self.branches.if_true), by_leaf[::-1]])
        for level in reversed(self._levels):
            sides = (side[level] for side in (self.branches.if_true, self.branches.if_false))
            found[level] = np.maximum(*(found[side] for side in sides))
        return found[self.roots]

    def _target_of_each_tree(self) -> Array | None:
        """None if some tree serves several."""
        ends = []
        for sign in (1, -1):
            by_leaf = np.full(self.leaf_count, -self.targets)
            np.maximum.at(by_leaf, self.votes.leaves, sign * self.votes.targets)
            ends.append(sign * self._greatest_by_tree(by_leaf))
        greatest, least = ends
        return None if (least < greatest).any() else np.maximum(greatest, 0)

    def _groves(self, combine: Combine, weights: Array) -> tuple[Array, Array]:
        """Forest's roots and leaves. Boosted trees serve one target each, and get a grove for each
        target, so that their leaves are single numbers. A blank leaf fills up the groves."""
        owners = self._target_of_each_tree()
        if owners is None:
            limits.check(self.targets, WIDEST_LEAF, "the number of targets of one tree")
            roots, width = self.roots[None], self.targets
        else:
            counts = np.bincount(owners, minlength=self.targets)
            limits.check(self.targets * int(counts.max()), LARGEST_TABLE, "targets x trees")
            is_tree = np.arange(counts.max()) < counts[:, None]
            roots, width = np.full(is_tree.shape, ~self.leaf_count), 1
            roots[is_tree] = self.roots[np.argsort(owners, kind="stable")]
        limits.check(self.leaf_count * width, LARGEST_TABLE, "leaves x targets")
        blank = identity_of(combine, weights.dtype)
        leaves = np.full((self.leaf_count + 1, width), blank, weights.dtype)
        places = self.votes.leaves * width + self.votes.targets % width
        _UFUNCS[combine].at(leaves.reshape(-1), places, weights)
        return roots.astype(np.int32), leaves

    def totals(self, x: Value, combine: Combine, weights: Array) -> Value:
        """For each row of floats and each target, the weights that it gets, combined."""
        check_range("a feature", self.branches.features, int(x.shape[1]))
        roots, leaves = self._groves(combine, weights)
        nodes, missing_is_high = _decisions(self.branches, x.dtype)
        if not len(nodes):  # Trees that are single leaves.
            nodes, missing_is_high = np.array([[0, 0, -1, -1]]), np.array([False])
        columns, nodes[:, 0] = np.unique(2 * nodes[:, 0] + missing_is_high, return_inverse=True)
        integer = key_type(x.dtype)
        for_nan = np.where(columns % 2, np.iinfo(integer).max, np.iinfo(integer).min)
        used = Gather(1)(x, constant(columns // 2, np.int32))
        keys = keys_of(used, constant(for_nan, integer))
        return Forest(combine)(keys, constant(nodes, integer), constant(roots), constant(leaves))

    def is_voted_for(self, x: Value) -> Value:
        """For each row and target, whether any leaf that the row reaches has a weight for it."""
        return self.totals(x, "add", np.ones(len(self.votes.weights), np.float32)) > 0

    def may_lack_votes(self) -> bool:
        """False if every row is sure to get a weight for every target."""
        pairs = np.unique(self.votes.leaves * self.targets + self.votes.targets)
        owners = self._target_of_each_tree()
        if owners is None:
            return len(pairs) < self.leaf_count * self.targets
        return len(np.unique(pairs // self.targets)) < self.leaf_count or (
            len(np.unique(owners)) < self.targets
        )

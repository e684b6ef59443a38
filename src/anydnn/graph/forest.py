"""The core op behind ensembles of decision trees."""

from __future__ import annotations

from typing import Any

import numpy as np

from anydnn.expr.functions import FUNCTIONS
from anydnn.graph.compute import Combine, identity_of
from anydnn.graph.node import CoreOp, TensorType, Value
from anydnn.records import record
from anydnn.tensor.dtype import Array

WIDEST_LEAF = 2048
"""A row's totals lie in local memory."""


@record
class Forest(CoreOp):
    """Each row of `keys` descends every tree, and the leaves that it reaches are combined in order.

    A row of `nodes` is a column of `keys`, a threshold of their integer type, the child for a key
    up to that, and the child for a greater one. A child is a row of `nodes`, or the complement of
    a row of `leaves`. No path may run in a circle. Each row of `roots` lists the trees of one
    grove, and the groves' totals lie side by side in the result.
    """

    combine: Combine

    def result_type(self, keys: Value, nodes: Value, roots: Value, leaves: Value) -> TensorType:
        return (keys.shape[0], roots.shape[0] * leaves.shape[1]), leaves.dtype

    def evaluate(self, keys: Array, nodes: Array, roots: Array, leaves: Array) -> Array:
        ufunc: Any = FUNCTIONS[self.combine].numpy
        shape = len(keys), len(roots), leaves.shape[1]
        totals = np.full(shape, identity_of(self.combine, leaves.dtype), leaves.dtype)
        for trees in roots.T:
            at = np.tile(trees, (len(keys), 1))
            while (inside := at >= 0).any():
                column, threshold, low, high = nodes[at[inside]].T
                at[inside] = np.where(keys[inside.nonzero()[0], column] <= threshold, low, high)
            ufunc(totals, leaves[~at], out=totals)
        return totals.reshape(shape[0], shape[1] * shape[2])

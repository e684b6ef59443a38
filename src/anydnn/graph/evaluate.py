"""The NumPy evaluator. It folds constants, prepares weights and is the `reference` device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from anydnn.errors import InputError
from anydnn.graph.leaves import Stored
from anydnn.graph.node import Node, Value, in_order
from anydnn.tensor.dtype import Array, computed_as


def evaluate_node(node: Node, arrays: Sequence[Array]) -> list[Array]:
    """One op's results. As in a kernel, 16-bit floats stay float32 until a cast rounds them."""
    try:
        with np.errstate(all="ignore"):
            results = node.op.evaluate_all(node, *arrays)
            return [
                np.asarray(result, computed_as(value.dtype))
                for result, value in zip(results, node.results, strict=True)
            ]
    except InputError as error:
        raise InputError(f"{node.label}: {error}" if node.label else str(error)) from None


def evaluate(
    values: Sequence[Value],
    contents: Callable[[Stored], Array] | None = None,
    known: Mapping[Value, Array] = {},
) -> list[Array]:
    """Computes `values`, taking inputs and variables from `contents`. Results may alias those."""

    def needs(node: Node) -> Sequence[Value]:
        return () if node.results[0] in known else node.expansion or node.operands

    order = in_order(values, needs)
    waiting = Counter([*values, *(value for node in order for value in needs(node))])
    arrays: dict[Value, Array] = {}
    for node in order:
        operands = [arrays[value] for value in needs(node)]
        if node.results[0] in known:
            results = [known[value] for value in node.results]
        elif isinstance(node.op, Stored) and contents:
            results = [np.asarray(contents(node.op), computed_as(node.results[0].dtype))]
        else:
            results = operands if node.expansion else evaluate_node(node, operands)
        arrays.update(zip(node.results, results, strict=True))
        for value in needs(node):
            waiting[value] -= 1
            if not waiting[value]:
                del arrays[value]
    with np.errstate(all="ignore"):
        return [arrays[value].astype(value.dtype, copy=False) for value in values]

"""The NumPy evaluator. It folds constants, prepares weights and is the `reference` device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from anydnn.errors import InputError
from anydnn.graph.control import Carried, Cond, Loop, Resizing
from anydnn.graph.leaves import Stored
from anydnn.graph.node import Node, Value, in_order
from anydnn.tensor.dtype import Array, computed_as

Contents = Callable[[Stored], Array]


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
    values: Sequence[Value], contents: Contents | None = None, known: Mapping[Value, Array] = {}
) -> list[Array]:
    """Computes `values`, taking inputs and variables from `contents`. Results may alias those."""
    arrays = _evaluate(values, contents, known)
    with np.errstate(all="ignore"):
        return [x.astype(value.dtype, copy=False) for x, value in zip(arrays, values, strict=True)]


def _evaluate(
    values: Sequence[Value], contents: Contents | None, known: Mapping[Value, Array]
) -> list[Array]:
    def needs(node: Node) -> Sequence[Value]:
        return () if node.results[0] in known else node.expansion or node.op.eager_operands(node)

    order = in_order(values, needs)
    waiting = Counter([*values, *(value for node in order for value in needs(node))])
    arrays: dict[Value, Array] = {}
    for node in order:
        operands = [arrays[value] for value in needs(node)]
        if node.results[0] in known:
            results = [known[value] for value in node.results]
        elif isinstance(node.op, Stored) and contents:
            results = [np.asarray(contents(node.op), computed_as(node.results[0].dtype))]
        elif isinstance(node.op, Cond):
            branch = node.op.branches(node.operands)[0 if operands[0] else 1]
            results = _evaluate(branch, contents, {**known, **arrays})
        elif isinstance(node.op, Loop):
            results = _run_loop(node, node.op, contents, {**known, **arrays})
        else:
            results = operands if node.expansion else evaluate_node(node, operands)
        arrays.update(zip(node.results, results, strict=True))
        for value in needs(node):
            waiting[value] -= 1
            if not waiting[value] and len(value.node.results) == 1:
                del arrays[value]
    return [arrays[value] for value in values]


def _run_loop(
    node: Node, op: Loop, contents: Contents | None, known: Mapping[Value, Array]
) -> list[Array]:
    initial, following, outputs = op.split(node.operands)
    leaves = [
        n.results[0] for n in op.body(node) if isinstance(n.op, Carried) and n.op.loop is op.loop
    ]
    carried, rows = [known[value] for value in initial], []
    for step in range(int(op.count)):
        if op.until is not None and carried[op.until]:
            break
        handed = [np.asarray(step, np.int64), *carried]
        bound = {leaf: handed[leaf.op.position] for leaf in leaves}  # type: ignore[attr-defined]
        with _sized(op.resizing, handed) as is_admitted:
            if not is_admitted:
                break
            results = _evaluate([*following, *outputs], contents, {**known, **bound})
        carried = results[: op.carried]
        rows += [results[op.carried :]] if outputs else []
    length = len(rows) + 1 if op.resizing else int(op.count)
    stacked = [np.zeros([length, *map(int, x.shape)], computed_as(x.dtype)) for x in outputs]
    for step, row in enumerate(rows):
        for stack, output in zip(stacked, row, strict=True):
            stack[step] = output
    return [*carried, *stacked]


@contextmanager
def _sized(resizing: Resizing | None, handed: Sequence[Array]) -> Iterator[bool]:
    """Inside, the loop's symbols have this step's values. Yields whether its guards hold then."""
    if resizing is None:
        yield True
        return
    scope, sizes = resizing.symbols[0].scope, handed[resizing.POSITION].tolist()
    values = scope.values
    try:
        scope.values = values | dict(zip(resizing.names, sizes, strict=True))
        with scope.forgetting_guards():
            yield all(map(scope.holds, resizing.guards))
    finally:
        scope.values = values

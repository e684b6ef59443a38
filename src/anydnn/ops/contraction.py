"""Einstein summation, as a chain of batched matrix products."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from anydnn.errors import ShapeError
from anydnn.expr.size import count
from anydnn.graph import movement
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops import reductions
from anydnn.ops.shapes import flatten

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    value: Value
    labels: list[str]

    def arranged(self, *groups: Sequence[str]) -> Value:
        """With one axis for each group of labels."""
        order = [[self.labels.index(label) for label in group] for group in groups]
        permuted = movement.permute(self.value, [axis for group in order for axis in group])
        return permuted.reshape(
            [count(self.value.shape[axis] for axis in group) for group in order]
        )

    def summed_down_to(self, kept: Sequence[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        total = reductions.sum(self.value, axes).astype(self.value.dtype)
        return _Term(total, [x for x in self.labels if x in kept])


def _labels(term: str, rank: int | None, widest: int = 0) -> list[str]:
    """An ellipsis becomes labels numbered from its right, to line up as they broadcast."""
    match = _TERM.fullmatch(term)
    if match is None:
        raise ShapeError(f"the term {term!r} must be letters, with at most one ellipsis")
    before, ellipsis, after = match.groups()
    hidden = widest if rank is None else rank - len(before + after)
    if rank is not None and (hidden < 0 or (hidden and not ellipsis)):
        raise ShapeError(f"the term {term!r} does not fit an operand of rank {rank}")
    return [*before, *(f".{n}" for n in range(hidden if ellipsis else 0, 0, -1)), *after]


def _diagonals(value: Value, labels: list[str]) -> _Term:
    for label, times in Counter(labels).items():
        for _ in range(times - 1):
            first = labels.index(label)
            pair = [first, labels.index(label, first + 1)]
            others = [axis for axis in range(value.ndim) if axis not in pair]
            size = value.shape[first]
            if size != value.shape[pair[1]]:
                raise ShapeError(f"the axes of {value.shape} that share the label {label} differ")
            square = flatten(movement.permute(value, [*others, *pair]), -2)
            value = movement.narrow(square, square.ndim - 1, 0, size, int(size) + 1)
            labels = [*(labels[axis] for axis in others), label]
    return _Term(value, labels)


def _product(a: _Term, b: _Term, needed: Sequence[str]) -> _Term:
    a, b = a.summed_down_to([*needed, *b.labels]), b.summed_down_to([*needed, *a.labels])
    extents = dict(zip(a.labels, a.value.shape, strict=True))
    for label, size in zip(b.labels, b.value.shape, strict=True):
        (extents[label],) = movement.broadcast_shapes((extents.get(label, 1),), (size,))
    a, b = (
        _Term(movement.broadcast(t.value, [extents[x] for x in t.labels]), t.labels) for t in (a, b)
    )
    batch = [x for x in a.labels if x in b.labels and x in needed]
    inner = [x for x in a.labels if x in b.labels and x not in needed]
    rows, columns = ([x for x in term.labels if x not in batch + inner] for term in (a, b))
    left, right = a.arranged(batch, rows, inner), b.arranged(batch, inner, columns)
    labels = batch + rows + columns
    product = left @ right if inner else left * right
    return _Term(product.reshape([extents[x] for x in labels]), labels)


@primitive
def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """NumPy's `einsum`, with the operands in one list. They are multiplied from left to right."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if len(given.split(",")) != len(operands):
        raise ShapeError(f"the equation {equation!r} does not have {len(operands)} operand(s)")
    labels = [_labels(term, x.ndim) for term, x in zip(given.split(","), operands, strict=True)]
    seen = Counter(label for term in labels for label in term)
    if not arrow:
        wanted = "..." + "".join(
            sorted(x for x, times in seen.items() if times == 1 and x.isalpha())
        )
    output = _labels(wanted, None, sum(label.startswith(".") for label in seen))
    if len(set(output)) != len(output) or not set(output) <= set(seen):
        raise ShapeError(
            f"each label of the result in {equation!r} must be an operand's, used once"
        )
    result, *rest = map(_diagonals, operands, labels)
    while rest:
        term, *rest = rest
        result = _product(result, term, [*output, *(x for later in rest for x in later.labels)])
    return result.summed_down_to(output).arranged(*([label] for label in output))

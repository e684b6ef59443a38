"""Scalar expressions: what a kernel computes for one element, down to its loads."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from anydnn.expr import index
from anydnn.expr.functions import FUNCTIONS
from anydnn.expr.index import Atom, Index, Substitution
from anydnn.records import record

Kind = Literal[
    "literal",
    "parameter",
    "index",
    "holds",
    "load",
    "call",
    "select",
    "convert",
    "round",
    "bitcast",
    "check",
    "redone",
]
_BOOL, _FLOAT32 = np.dtype(bool), np.dtype(np.float32)


def is_half(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def in_registers(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return _FLOAT32 if is_half(dtype) else dtype


@record
class Buffer:
    """Device memory, as a kernel sees it."""

    id: int
    dtype: np.dtype[Any]

    def __hash__(self) -> int:
        return self.id


class Scalar:
    """One node of an expression. Equal structure gives equal `key`s, in every process."""

    __slots__ = ("detail", "dtype", "indices", "key", "kind", "leaves", "operands")

    def __init__(
        self,
        kind: Kind,
        dtype: np.dtype[Any],
        operands: Sequence[Scalar] = (),
        indices: Sequence[Index] = (),
        detail: Any = None,
    ) -> None:
        self.kind, self.dtype, self.detail = kind, dtype, detail
        self.operands, self.indices = tuple(operands), tuple(indices)
        parts = (kind, dtype.char, detail, [x.key for x in operands], [*map(index.key_of, indices)])
        self.key: str = hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
        self.leaves: frozenset[Atom] = frozenset().union(
            *(operand.leaves for operand in operands), *map(index.leaves, indices)
        )
        if kind == "redone":
            self.leaves -= frozenset(detail)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scalar) and self.key == other.key

    def __repr__(self) -> str:
        parts = [*([] if self.detail is None else [self.detail]), *self.operands, *self.indices]
        return f"{self.kind}({', '.join(map(str, parts))})"


class Lookup(Atom):
    """An index that comes from data, clamped to [0, extent)."""

    def __init__(self, source: Scalar, extent: Index) -> None:
        self.source, self.extent = source, extent
        self.key = f"@{source.key}<{index.key_of(extent)}>"
        self.leaves, self.is_size = source.leaves | index.leaves(extent), False

    def substitute(self, values: Substitution) -> Index:
        return lookup(substitute([self.source], values)[0], index.substitute(self.extent, values))

    def bounds(self) -> tuple[Index, Index]:
        return 0, self.extent - 1


def lookup(source: Scalar, extent: Index) -> Index:
    if source.kind in ("index", "literal"):
        position = source.indices[0] if source.indices else int(source.detail)
        return index.maximum(index.minimum(position, extent - 1), 0)
    return Lookup(source, extent).index


def literal(number: float, dtype: np.dtype[Any]) -> Scalar:
    return Scalar("literal", in_registers(dtype), detail=np.asarray(number).astype(dtype).item())


def parameter(name: str, dtype: np.dtype[Any], depends_on: Sequence[Index]) -> Scalar:
    """A number that the template hands in, such as an accumulator."""
    return Scalar("parameter", in_registers(dtype), indices=depends_on, detail=name)


def from_index(position: Index, dtype: np.dtype[Any]) -> Scalar:
    if isinstance(position, int):
        return literal(position, in_registers(dtype))
    return Scalar("index", in_registers(dtype), indices=[position])


def undecided(conditions: Iterable[Index]) -> tuple[Index, ...] | None:
    """The conditions that bounds cannot prove, or None if one never holds."""
    kept = tuple(dict.fromkeys(c for c in conditions if index.least(c) < 0))
    return None if any(index.least(-c) > 0 for c in kept) else kept


def holds(conditions: Iterable[Index]) -> Scalar:
    """Whether none of the conditions is negative."""
    kept = undecided(conditions)
    return Scalar("holds", _BOOL, indices=kept) if kept else literal(kept is not None, _BOOL)


def load(buffer: Buffer, offset: Index, conditions: Iterable[Index] = ()) -> Scalar:
    """An element; or zero, with no access to memory, where a condition is negative."""
    kept = undecided(conditions)
    if kept is None:
        return literal(0, buffer.dtype)
    return Scalar("load", in_registers(buffer.dtype), indices=[offset, *kept], detail=buffer)


def call(function: str, *operands: Scalar) -> Scalar:
    dtype = _BOOL if FUNCTIONS[function].is_predicate else operands[0].dtype
    return Scalar("call", dtype, operands, detail=function)


def select(condition: Scalar, chosen: Scalar, other: Scalar) -> Scalar:
    if condition.kind == "literal":
        return chosen if condition.detail else other
    is_masked_load = condition.kind == "holds" and chosen.kind == "load"
    if (
        is_masked_load
        and other == literal(0, other.dtype)
        and {*condition.indices} <= {*chosen.indices[1:]}
    ):
        return chosen
    return Scalar("select", chosen.dtype, [condition, chosen, other])


def convert(x: Scalar, dtype: np.dtype[Any]) -> Scalar:
    """`x` as `dtype`. A 16-bit float is rounded, though it stays float32 in its register."""
    wide = in_registers(dtype)
    if x.dtype != wide:
        is_position = x.kind == "index" and min(x.dtype.itemsize, wide.itemsize) >= 4
        # A size need not have fitted the narrower type.
        may_have_wrapped = is_position and x.dtype.itemsize == 4 and index.is_size(x.indices[0])
        if is_position and x.dtype.kind == wide.kind == "i" and not may_have_wrapped:
            return from_index(x.indices[0], wide)
        x = Scalar("convert", wide, [x])
    is_exact = x.kind == "load" and x.detail.dtype == dtype
    return Scalar("round", wide, [x], detail=dtype) if is_half(dtype) and not is_exact else x


def bitcast(x: Scalar, source: np.dtype[Any], dtype: np.dtype[Any]) -> Scalar:
    return Scalar("bitcast", in_registers(dtype), [x], detail=(source, dtype))


def check(
    x: Scalar, extent: Index, conditions: Iterable[Index], fault: Buffer, code: int
) -> Scalar:
    """Wraps a negative index. If it is still out of range, the fault word is set to `code`."""
    operands = [x, holds(conditions), literal(code, np.dtype(np.int32))]
    return Scalar("check", x.dtype, operands, [extent], fault)


def redone(total: Scalar, term: Scalar, over: Sequence[index.Coordinate]) -> Scalar:
    """`total` if it is finite, and otherwise the sum of `term` over these coordinates."""
    return Scalar("redone", total.dtype, [total, term], detail=tuple(over))


def _rebuild(x: Scalar, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
    match x.kind:
        case "load":
            return load(x.detail, indices[0], indices[1:])
        case "holds":
            return holds(indices)
        case "index":
            return from_index(indices[0], x.dtype)
        case "select":
            return select(*operands)
    return Scalar(x.kind, x.dtype, operands, indices, x.detail)


def substitute(roots: Iterable[Scalar], values: Substitution) -> list[Scalar]:
    roots = list(roots)
    done: dict[Scalar, Scalar] = {}
    for x in operands_first(roots):
        if x.leaves.isdisjoint(values):
            done[x] = x
        else:
            indices = [index.substitute(position, values) for position in x.indices]
            done[x] = _rebuild(x, [done[operand] for operand in x.operands], indices)
    return [done[root] for root in roots]


def replaced(root: Scalar, parts: Mapping[Scalar, Scalar]) -> Scalar:
    """With other expressions in the place of these. It does not look into indices."""
    done = dict(parts)
    for x in operands_first([root]):
        if x not in done:
            done[x] = Scalar(x.kind, x.dtype, [done[y] for y in x.operands], x.indices, x.detail)
    return done[root]


def operands_first(roots: Iterable[Scalar], *, into_sums: bool = True) -> Iterator[Scalar]:
    seen: set[Scalar] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        x, is_ready = stack.pop()
        if is_ready:
            yield x
        elif x not in seen:
            seen.add(x)
            operands = x.operands if into_sums or x.kind != "redone" else x.operands[:1]
            stack += [(x, True), *((operand, False) for operand in reversed(operands))]


def lookups(position: Index) -> list[Lookup]:
    found: list[Lookup] = []
    for atom in () if isinstance(position, int) else position.atoms:
        if isinstance(atom, Lookup):
            found.append(atom)
        elif isinstance(atom, index.Binary):
            found += lookups(atom.left) + lookups(atom.right)
    return found


def loads(roots: Iterable[Scalar]) -> list[Scalar]:
    """Every distinct load, those that give indices included."""
    found: dict[Scalar, None] = {}
    for x in operands_first(roots):
        sources = [atom.source for position in x.indices for atom in lookups(position)]
        if sources:
            found |= dict.fromkeys(loads(sources))
        if x.kind == "load":
            found[x] = None
    return list(found)

"""A problem's outline is all of it but its buffers and its single numbers.

Where problems of one outline differ in a number, as quantised layers do in their scales, that
number becomes an argument, and one source serves them all. What they share stays a literal.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from anydnn.expr import index, scalar
from anydnn.expr.index import Atom, Binary, Coordinate, Index, Polynomial, Symbol
from anydnn.expr.scalar import Buffer, Lookup, Scalar, lookups, operands_first
from anydnn.kernels.problems import MapProblem, Problem, Store
from anydnn.tensor.dtype import int32, int64

Number = Scalar | int | Polynomial
"""A literal, or a size in an index."""
Unknowns = Mapping[int, Symbol]
"""What stands for each number that differs, by its position among an outline's numbers."""

_ANY = -(2**63)


def _parts(problem: Problem) -> list[Problem]:
    if isinstance(problem, MapProblem) and problem.siblings:
        return [replace(problem, siblings=()), *problem.siblings]
    return [problem]


def _may_differ(literal: Scalar, user: Scalar | None = None, position: int = 0) -> bool:
    """A driver makes far faster code of an exponent or a whole divisor that it knows."""
    if user and user.kind == "call" and position == 1:
        divides = user.detail in ("divide", "fmod") and user.dtype.kind != "f"
        return not (divides or user.detail == "power" or literal.dtype.kind == "b")
    return literal.dtype.kind != "b"


def _weights(position: Index) -> Mapping[index.Monomial, Index]:
    """With a constant term even if it is zero, so that a first slice looks like the others."""
    return {**(terms := index.by_coordinate(position)), (): terms.get((), 0)}


class ProblemOutline:
    """If it is `loose`, the extents, strides and offsets count among its numbers too."""

    def __init__(self, problem: Problem, aliases: Mapping[Buffer, Buffer], loose: bool) -> None:
        self.problem, self._aliases, self._loose = problem, aliases, loose
        self.buffers: dict[Buffer, int] = {}
        self.numbers: list[Number] = []
        self._places: list[dict[Hashable, int]] = []
        """For each part, which number each use is."""
        self._steps: list[object] = []
        described = []
        for part in _parts(problem):
            self._seen: dict[Scalar, int] = {}
            self._places.append({})
            described.append(self._of(part))
        self.text = repr((loose, described, self._steps))

    def _number(self, place: Hashable, number: Number) -> str:
        if place not in self._places[-1]:
            self._places[-1][place] = len(self.numbers)
            self.numbers.append(number)
        return f"#{self._places[-1][place]}{number.dtype if isinstance(number, Scalar) else ''}"

    def _of(self, item: Any) -> Any:
        if isinstance(item, Buffer):
            buffer = self._aliases.get(item, item)
            return self.buffers.setdefault(buffer, len(self.buffers)), item.dtype.name
        if isinstance(item, Scalar):
            return self._scalar(item)
        if isinstance(item, Store):
            return self._of(item.buffer), self._index(item.offset), self._scalar(item.value)
        if isinstance(item, Atom):
            return self._atom(item)
        if is_dataclass(item):
            return type(item).__name__, *(self._of(getattr(item, x.name)) for x in fields(item))
        return tuple(map(self._of, item)) if isinstance(item, tuple) else item

    def _operand(self, x: Scalar, user: Scalar | None = None, position: int = 0) -> object:
        if x.kind != "literal":
            return self._seen[x]
        return self._number((user or x, position), x) if _may_differ(x, user, position) else x.key

    def _scalar(self, root: Scalar) -> object:
        for x in () if root in self._seen else operands_first([root]):
            if x.kind != "literal" and x not in self._seen:
                operands = [self._operand(y, x, n) for n, y in enumerate(x.operands)]
                indices = list(map(self._index, x.indices))
                self._seen[x] = len(self._steps)
                self._steps.append((x.kind, x.dtype.char, self._of(x.detail), indices, operands))
        return self._operand(root)

    def _index(self, position: Index) -> object:
        if not (self._loose or lookups(position)):
            return index.key_of(position)

        def weight(atoms: index.Monomial, size: Index) -> str:
            is_free = self._loose and not (atoms and size == 1)
            return self._number((position, atoms), size) if is_free else index.key_of(size)

        terms = _weights(position).items()
        return [(list(map(self._atom, atoms)), weight(atoms, size)) for atoms, size in terms]

    def _atom(self, atom: Atom) -> object:
        if isinstance(atom, Lookup):
            return "lookup", self._scalar(atom.source), self._index(atom.extent)
        if isinstance(atom, Binary):
            return atom.sign, self._index(atom.left), self._index(atom.right)
        if isinstance(atom, Coordinate) and self._loose:
            return atom.name, self._number(atom, atom.extent)
        return atom.key

    def generalised(self, unknowns: Unknowns) -> Problem:
        """The problem, with symbols in place of these numbers."""
        if not unknowns:
            return self.problem
        first, *others = (
            _Generaliser({x: unknowns[n] for x, n in places.items() if n in unknowns}).of(part)
            for part, places in zip(_parts(self.problem), self._places, strict=True)
        )
        return replace(first, siblings=tuple(others)) if others else first  # type: ignore[no-any-return]

    def values_of(self, unknowns: Unknowns) -> dict[Atom, Index]:
        return {symbol: _as_size(self.numbers[n]) for n, symbol in unknowns.items()}


def unknowns_of(alike: Sequence[ProblemOutline]) -> Unknowns:
    """Numbers that are equal to each other in every one of these outlines share a symbol."""
    symbols: dict[tuple[Number, ...], Symbol] = {}
    unknowns = {}
    for n, column in enumerate(zip(*(x.numbers for x in alike), strict=True)):
        if len(distinct := set(column)) > 1:
            least = min(_ANY if isinstance(x, Scalar) else index.least(x) for x in distinct)
            symbol = Symbol(f"number {n}", int(min(max(least, _ANY), 1)))
            unknowns[n] = symbols.setdefault(column, symbol)
    return unknowns


def _as_size(number: Number) -> Index:
    if not isinstance(number, Scalar):
        return number
    array = np.asarray(number.detail, number.dtype)
    return int(array.view(f"i{array.itemsize}"))


def _from_size(symbol: Symbol, literal: Scalar) -> Scalar:
    bits = scalar.from_index(symbol.index, int64 if literal.dtype.itemsize == 8 else int32)
    if literal.dtype.itemsize < 4:
        bits = scalar.convert(bits, np.dtype(f"i{literal.dtype.itemsize}"))
    return scalar.bitcast(bits, bits.dtype, literal.dtype)


class _Generaliser:
    def __init__(self, symbols: Mapping[Hashable, Symbol]) -> None:
        self._symbols = symbols
        self._done: dict[Scalar, Scalar] = {}

    def of(self, item: Any) -> Any:
        if isinstance(item, Scalar):
            return self._scalar(item)
        if isinstance(item, Store):
            return Store(item.buffer, self._index(item.offset), self._scalar(item.value))
        if isinstance(item, Coordinate) and item in self._symbols:
            return Coordinate(item.name, self._symbols[item].index)
        if is_dataclass(item) and not isinstance(item, type):
            return replace(item, **{x.name: self.of(getattr(item, x.name)) for x in fields(item)})
        return tuple(map(self.of, item)) if isinstance(item, tuple) else item

    def _operand(self, x: Scalar, user: Scalar | None = None, position: int = 0) -> Scalar:
        if x.kind != "literal":
            return self._done[x]
        symbol = self._symbols.get((user or x, position))
        return _from_size(symbol, x) if symbol else x

    def _scalar(self, root: Scalar) -> Scalar:
        for x in operands_first([root]):
            if x.kind != "literal" and x not in self._done:
                operands = [self._operand(y, x, n) for n, y in enumerate(x.operands)]
                indices = list(map(self._index, x.indices))
                self._done[x] = Scalar(x.kind, x.dtype, operands, indices, self.of(x.detail))
        return self._operand(root)

    def _index(self, position: Index) -> Index:
        terms = []
        for atoms, size in _weights(position).items():
            symbol = self._symbols.get((position, atoms))
            terms.append(index.product([*map(self._atom, atoms), symbol.index if symbol else size]))
        return index.total(terms)

    def _atom(self, atom: Atom) -> Index:
        if isinstance(atom, Lookup):
            return Lookup(self._scalar(atom.source), self._index(atom.extent)).index
        if isinstance(atom, Binary):
            return type(atom)(self._index(atom.left), self._index(atom.right)).index
        return self.of(atom).index  # type: ignore[no-any-return]

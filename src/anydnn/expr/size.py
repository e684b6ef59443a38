"""Sizes that may be symbolic. Branching on one records a guard, so they read like ints."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from anydnn.expr import index
from anydnn.expr.evaluation import compile_sizes, symbols_in
from anydnn.expr.index import Index, Polynomial, Symbol
from anydnn.records import record

Size: TypeAlias = "int | SymbolicSize"
Shape: TypeAlias = "tuple[Size, ...]"
Relation = Literal["==", "!=", ">="]
T = TypeVar("T")

_MOST_TERMS = 64

RELATIONS: dict[Relation, Callable[[int, int], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
}


@record
class Guard:
    """A fact about sizes that a graph or a program relies on."""

    left: Index
    relation: Relation
    right: Index

    @property
    def symbols(self) -> set[str]:
        return symbols_in([self.left, self.right])

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


def compile_guards(guards: Sequence[Guard]) -> Callable[[Mapping[str, int]], Guard | None]:
    """A function from the symbols' values to the first guard that fails."""
    evaluate = compile_sizes([side for guard in guards for side in (guard.left, guard.right)])

    def failed(values: Mapping[str, int]) -> Guard | None:
        sides = iter(evaluate(values))
        for guard in guards:
            if not RELATIONS[guard.relation](next(sides), next(sides)):
                return guard
        return None

    return failed


@lru_cache(maxsize=4096)
def _compiled(expression: Polynomial) -> Callable[[Mapping[str, int]], list[int]]:
    return compile_sizes([expression])


@dataclass(eq=False)
class Scope:
    """The symbols of one graph, their present values, and the guards recorded so far."""

    values: dict[str, int] = field(default_factory=dict)
    guards: dict[Guard, None] = field(default_factory=dict)
    provisional: bool = False
    """The values are stand-ins, as while a Topology is written and no input has been seen."""
    loops: dict[str, object] = field(default_factory=dict)
    """For each symbol that changes from step to step, its loop."""

    def symbol(self, name: str, value: int, lowest: int = 1) -> SymbolicSize:
        self.values[name] = value
        return SymbolicSize(Symbol(name, lowest).index, self)

    def carried(self, loop: object, first: int) -> SymbolicSize:
        """A new symbol of a loop's. Its present value is that of the first step."""
        self.loops[name := f"carried {len(self.loops)}"] = loop
        return self.symbol(name, first, lowest=0)

    def loops_of(self, symbols: Iterable[str]) -> set[object]:
        return {self.loops[name] for name in symbols if name in self.loops}

    def guards_of(self, loop: object) -> tuple[Guard, ...]:
        """Those that must hold for the loop to take a step."""
        return tuple(guard for guard in self.guards if loop in self.loops_of(guard.symbols))

    def size(self, expression: Index) -> Size:
        return expression if isinstance(expression, int) else SymbolicSize(expression, self)

    def present(self, expression: Index) -> int:
        return expression if isinstance(expression, int) else _compiled(expression)(self.values)[0]

    def holds(self, guard: Guard) -> bool:
        return RELATIONS[guard.relation](self.present(guard.left), self.present(guard.right))

    def equal(self, left: Index, right: Index) -> bool:
        if left == right or index.least(left - right) > 0 or index.least(right - left) > 0:
            return left == right
        holds = self.present(left - right) == 0
        self.guards[Guard(left, "==" if holds else "!=", right)] = None
        return holds

    def at_least(self, left: Index, right: Index) -> bool:
        holds = self.present(left - right) >= 0
        guard = Guard(left, ">=", right) if holds else Guard(right - 1, ">=", left)
        if index.least(guard.left - guard.right) < 0:
            self.guards[guard] = None
        return holds

    @contextmanager
    def forgetting_guards(self) -> Iterator[None]:
        kept = dict(self.guards)
        try:
            yield
        finally:
            self.guards = kept


def _arithmetic(apply: Callable[[Index, Index], Index]) -> Callable[[SymbolicSize, Size], Size]:
    def method(self: SymbolicSize, other: Size) -> Size:
        if type(other) is not int and not isinstance(other, np.integer | int | SymbolicSize):
            return NotImplemented
        result = apply(self.expression, index_of(other))
        return self if result is self.expression else self.scope.size(result)

    return method


def _floor_divide(x: Index, divisor: Index) -> Index:
    return -x // -divisor if index.least(-divisor) > 0 else x // divisor


class SymbolicSize:
    """An expression of symbols that behaves as its present value, and records what was assumed."""

    def __init__(self, expression: Polynomial, scope: Scope) -> None:
        self.expression, self.scope = expression, scope

    def __repr__(self) -> str:
        return repr(self.expression)

    def __hash__(self) -> int:
        return hash(self.expression)

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(lambda a, b: b - a)
    __floordiv__ = _arithmetic(_floor_divide)
    __rfloordiv__ = _arithmetic(lambda a, b: _floor_divide(b, a))
    __mod__ = _arithmetic(lambda a, b: a - _floor_divide(a, b) * b)
    __rmod__ = _arithmetic(lambda a, b: b - _floor_divide(b, a) * a)

    def __neg__(self) -> Size:
        return self * -1

    def __abs__(self) -> Size:
        return self if self >= 0 else -self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | np.integer | SymbolicSize):
            return NotImplemented
        return self.scope.equal(self.expression, index_of(other))

    def __ge__(self, other: Size) -> bool:
        return self.scope.at_least(self.expression, index_of(other))

    def __le__(self, other: Size) -> bool:
        return self.scope.at_least(index_of(other), self.expression)

    def __gt__(self, other: Size) -> bool:
        return self >= other + 1

    def __lt__(self, other: Size) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Specialises: what is built from here on serves the present value alone."""
        if self.scope.provisional:
            raise TypeError(f"the size {self} may change, so it cannot be used as a Python int")
        value = present(self)
        self.scope.equal(self.expression, value)
        return value


def index_of(size: Size | np.integer[Any]) -> Index:
    return size.expression if isinstance(size, SymbolicSize) else int(size)


def indices_of(shape: Iterable[Size]) -> tuple[Index, ...]:
    return tuple(map(index_of, shape))


def present(size: Size) -> int:
    """The value that a size has now. It records no guard, so it may steer speed, never results."""
    return size.scope.present(size.expression) if isinstance(size, SymbolicSize) else size


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal for every value of their symbols. It records no guard."""
    return a == b if type(a) is type(b) is int else index_of(a) == index_of(b)


def same_shape(a: Iterable[Size], b: Iterable[Size]) -> bool:
    return indices_of(a) == indices_of(b)


def count(shape: Iterable[Size]) -> Size:
    return math.prod(shape)


def _provisional_scope(*sizes: Size) -> Scope | None:
    scopes = (size.scope for size in sizes if isinstance(size, SymbolicSize))
    return next((scope for scope in scopes if scope.provisional), None)


def _is_lesser(a: Size, b: Size) -> bool:
    """Whether to take a as the lesser. The guard lets them be equal, since then either will do."""
    if index.least(index_of(b - a)) >= 0 or present(a) < present(b):
        return a <= b
    return not b <= a


def minimum(a: Size, b: Size) -> Size:
    if scope := _provisional_scope(a, b):
        return scope.size(index.minimum(index_of(a), index_of(b)))
    return a if _is_lesser(a, b) else b


def maximum(a: Size, b: Size) -> Size:
    if scope := _provisional_scope(a, b):
        return scope.size(index.maximum(index_of(a), index_of(b)))
    return a if _is_lesser(-a, -b) else b


def unguarded(function: Callable[..., Index], *sizes: Size) -> Size:
    """A function of indices on sizes. What it decides, such as a minimum, each run decides anew."""
    result = function(*indices_of(sizes))
    if isinstance(result, int):
        return result
    return next(size.scope for size in sizes if isinstance(size, SymbolicSize)).size(result)


def one_if_equal(a: Size, b: Size) -> Size:
    return 1 - unguarded(lambda gap: index.minimum(index.maximum(gap, -gap), 1), a - b)


def running_totals(sizes: Sequence[Size]) -> list[Size]:
    """0, the first size, the sum of the first two, and so on to the sum of all.

    If very many differ, runs of them become single terms, or the sums would be of quadratic length.
    """
    if len({size.expression for size in sizes if isinstance(size, SymbolicSize)}) <= _MOST_TERMS:
        return [0, *accumulate(sizes)]
    totals: list[Size] = [0]
    for end, size in enumerate(sizes, 1):
        start = end & (end - 1)
        run = totals[-1] + size - totals[start]
        if isinstance(run, SymbolicSize):
            run = run.scope.size(index.Maximum(run.expression, 0).index)
        totals.append(totals[start] + run)
    return totals


def ceil_divide(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def evaluate(expression: Index, values: Mapping[str, Size]) -> Size:
    """The expression with each symbol replaced, by an int or by a size of another scope."""
    operations: dict[type, Callable[[Size, Size], Size]] = {
        index.Quotient: operator.floordiv,
        index.Remainder: operator.mod,
        index.Minimum: minimum,
        index.Maximum: maximum,
    }

    def of_atom(atom: index.Atom) -> Size:
        if isinstance(atom, Symbol):
            return values[atom.name]
        assert isinstance(atom, index.Binary)
        return operations[type(atom)](evaluate(atom.left, values), evaluate(atom.right, values))

    terms = (count(map(of_atom, atoms)) * c for atoms, c in index.terms_of(expression))
    return sum(terms)


def has_symbols(tree: Any) -> bool:
    """In whatever `map_sizes` reaches."""
    kind: type = type(tree)
    if kind in (tuple, list):
        return any(map(has_symbols, tree))
    if kind is int or isinstance(tree, SymbolicSize):
        return kind is not int
    if isinstance(tree, slice):
        return has_symbols((tree.start, tree.stop, tree.step))
    return any(has_symbols(getattr(tree, name)) for name in _compared_fields(kind))


@cache
def _compared_fields(kind: type) -> tuple[str, ...]:
    return tuple(x.name for x in fields(kind) if x.compare) if is_dataclass(kind) else ()


def map_sizes(tree: T, change: Callable[[SymbolicSize], Size]) -> T:
    """Applies `change` to each symbolic size in nested tuples, lists, slices and dataclasses."""
    result: Any = tree
    if isinstance(tree, SymbolicSize):
        result = change(tree)
    elif type(tree) in (tuple, list):
        result = type(result)(map_sizes(item, change) for item in result)
    elif isinstance(tree, slice):
        result = slice(*map_sizes((tree.start, tree.stop, tree.step), change))
    elif is_dataclass(tree) and not isinstance(tree, type):
        compared = (f.name for f in fields(tree) if f.compare)
        result = replace(tree, **{n: map_sizes(getattr(tree, n), change) for n in compared})
    return result  # type: ignore[no-any-return]

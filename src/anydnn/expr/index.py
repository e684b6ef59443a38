"""Integer expressions for sizes and indices: polynomials over a few kinds of atom.

An `Index` is an `int` or a `Polynomial`. Both support `+ - * // %` with Python's meaning, and every
result is simplified, so that equal structure can stand for equal value.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TypeAlias

Index: TypeAlias = "int | Polynomial"
Monomial: TypeAlias = "tuple[Atom, ...]"
Substitution: TypeAlias = "Mapping[Atom, Index]"

_remember = lru_cache(maxsize=1 << 14)


class Atom:
    """An indivisible factor. `key` spells out its structure, and so decides equality and order."""

    key: str
    leaves: frozenset[Atom]
    """The symbols and coordinates that it depends on."""
    is_size: bool
    """Whether the host can evaluate it before a launch."""

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def __repr__(self) -> str:
        return self.key

    @cached_property
    def index(self) -> Polynomial:
        return Polynomial({(self,): 1})

    def substitute(self, values: Substitution) -> Index:
        return values.get(self, self.index)

    def bounds(self) -> tuple[Index, Index]:
        """The least and greatest value, as sizes."""
        return self.index, self.index

    def least(self) -> float:
        """A number that a size never falls below."""
        return -math.inf


class Symbol(Atom):
    """A size that may change from run to run."""

    def __init__(self, name: str, lowest: int = 1) -> None:
        self.name, self.lowest = name, lowest
        self.key = f"{name!r}>={lowest}"
        self.leaves, self.is_size = frozenset([self]), True

    def __repr__(self) -> str:
        return self.name

    def least(self) -> float:
        return self.lowest


class Coordinate(Atom):
    """A coordinate in a kernel, from 0 to `extent` - 1."""

    def __init__(self, name: str, extent: Index) -> None:
        self.name, self.extent = name, extent
        self.key = f"{name}<{key_of(extent)}>"
        self.leaves, self.is_size = frozenset([self]), False

    def bounds(self) -> tuple[Index, Index]:
        return 0, self.extent - 1


class Binary(Atom):
    """An operation that a polynomial cannot express."""

    sign: str
    python: str

    def __init__(self, left: Index, right: Index) -> None:
        self.left, self.right = left, right
        self.key = f"({key_of(left)}){self.sign}({key_of(right)})"
        self.leaves = leaves(left) | leaves(right)
        self.is_size = is_size(left) and is_size(right)

    def __repr__(self) -> str:
        return f"(({self.left}) {self.sign} ({self.right}))"

    @staticmethod
    def apply(left: Index, right: Index) -> Index:
        raise NotImplementedError

    def substitute(self, values: Substitution) -> Index:
        return self.apply(substitute(self.left, values), substitute(self.right, values))


class Quotient(Binary):
    sign, python = "//", "{1} and {0} // {1}"

    @staticmethod
    def apply(left: Index, right: Index) -> Index:
        # A divisor is an extent: where it is zero, there is no element to compute.
        return 0 if right == 0 else left // right

    def bounds(self) -> tuple[Index, Index]:
        low, high = bounds(self.left)
        return low // self.right, high // self.right

    def least(self) -> float:
        low = least(self.left)
        if isinstance(self.right, int) and low > -math.inf:
            return low // self.right
        return min(low, 0)


class Remainder(Binary):
    sign, python = "%", "{1} and {0} % {1}"

    @staticmethod
    def apply(left: Index, right: Index) -> Index:
        return 0 if right == 0 else left % right

    def bounds(self) -> tuple[Index, Index]:
        return 0, self.right - 1

    def least(self) -> float:
        return 0


class Minimum(Binary):
    sign, python = "min", "min({0}, {1})"

    @staticmethod
    def apply(left: Index, right: Index) -> Index:
        return minimum(left, right)

    def bounds(self) -> tuple[Index, Index]:
        (low, high), (other_low, other_high) = bounds(self.left), bounds(self.right)
        return minimum(low, other_low), minimum(high, other_high)

    def least(self) -> float:
        return min(least(self.left), least(self.right))


class Maximum(Binary):
    sign, python = "max", "max({0}, {1})"

    @staticmethod
    def apply(left: Index, right: Index) -> Index:
        return maximum(left, right)

    def bounds(self) -> tuple[Index, Index]:
        (low, high), (other_low, other_high) = bounds(self.left), bounds(self.right)
        return maximum(low, other_low), maximum(high, other_high)

    def least(self) -> float:
        return max(least(self.left), least(self.right))


class Polynomial:
    """A sum of products of atoms, at least one of which is not a constant."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    @cached_property
    def ordered(self) -> list[tuple[Monomial, int]]:
        """The terms, highest degree first."""
        return sorted(self.terms.items(), key=lambda term: (-len(term[0]), term[0]))

    @cached_property
    def key(self) -> str:
        return "+".join("*".join([str(c), *(a.key for a in atoms)]) for atoms, c in self.ordered)

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(sorted({atom for atoms in self.terms for atom in atoms}))

    @cached_property
    def leaves(self) -> frozenset[Atom]:
        return frozenset().union(*(atom.leaves for atom in self.atoms))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __repr__(self) -> str:
        products = (
            "*".join([*([] if c == 1 and atoms else [str(c)]), *map(repr, atoms)])
            for atoms, c in self.ordered
        )
        return " + ".join(products).replace("+ -", "- ")

    def __add__(self, other: Index) -> Index:
        return _plus(self, other) if other else self

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, int) and other in (0, 1):
            return other and self
        return _times(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Index) -> Index:
        return _divide(other, self)[0]

    def __mod__(self, other: Index) -> Index:
        return _divide(self, other)[1]

    def __rmod__(self, other: Index) -> Index:
        return _divide(other, self)[1]


@_remember
def _plus(x: Polynomial, other: Index) -> Index:
    return total((x, other))


@_remember
def _times(x: Polynomial, other: Index) -> Index:
    if isinstance(other, int):
        return Polynomial({atoms: c * other for atoms, c in x.terms.items()})
    return _collect(
        (tuple(sorted(atoms + others)), c * d)
        for atoms, c in x.terms.items()
        for others, d in other.terms.items()
    )


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Index:
    sums: dict[Monomial, int] = {}
    for atoms, coefficient in terms:
        sums[atoms] = sums.get(atoms, 0) + coefficient
    sums = {atoms: c for atoms, c in sums.items() if c}
    return Polynomial(sums) if any(sums) else sums.get((), 0)


def total(parts: Iterable[Index]) -> Index:
    terms: list[tuple[Monomial, int]] = []
    for part in parts:
        terms += part.terms.items() if isinstance(part, Polynomial) else [((), part)]
    return _collect(terms)


def product(factors: Iterable[Index]) -> Index:
    return math.prod(factors)


def terms_of(x: Index) -> list[tuple[Monomial, int]]:
    return x.ordered if isinstance(x, Polynomial) else [((), x)]


def key_of(x: Index) -> str:
    return x.key if isinstance(x, Polynomial) else str(x)


def leaves(x: Index) -> frozenset[Atom]:
    return x.leaves if isinstance(x, Polynomial) else frozenset()


def is_size(x: Index) -> bool:
    return isinstance(x, int) or all(atom.is_size for atom in x.atoms)


def as_atom(x: Index) -> Atom | None:
    """The atom that `x` consists of, if it is nothing more."""
    return x.atoms[0] if isinstance(x, Polynomial) and x.terms == {x.atoms[:1]: 1} else None


def coordinate(name: str, extent: Index) -> Index:
    return 0 if extent == 1 else Coordinate(name, extent).index


def substitute(x: Index, values: Substitution) -> Index:
    if isinstance(x, int) or x.leaves.isdisjoint(values):
        return x
    replaced = {
        atom: atom.index if atom.leaves.isdisjoint(values) else atom.substitute(values)
        for atom in x.atoms
    }
    terms = (product(replaced[atom] for atom in atoms) * c for atoms, c in x.terms.items())
    return recombine(total(terms))


@_remember
def by_coordinate(x: Index) -> Mapping[Monomial, Index]:
    """Groups the terms by their coordinates, so that each coefficient is a size."""
    groups: dict[Monomial, list[tuple[Monomial, int]]] = {}
    for atoms, c in terms_of(x):
        varying = tuple(atom for atom in atoms if not atom.is_size)
        groups.setdefault(varying, []).append((tuple(a for a in atoms if a.is_size), c))
    return {varying: _collect(terms) for varying, terms in groups.items()}


def from_atoms(atoms: Monomial) -> Index:
    return Polynomial({atoms: 1}) if atoms else 1


@_remember
def bounds(x: Index) -> tuple[Index, Index]:
    """The least and greatest value over all coordinates, as sizes."""
    if is_size(x):
        return x, x
    lows, highs = [], []
    for atoms, coefficient in by_coordinate(x).items():
        low = high = coefficient
        for atom in atoms:
            first, last = atom.bounds()
            # An extent is at least 1 wherever its coordinate exists.
            if least(first) >= 0 and least(low) >= 0:
                low, high = low * first, high * last
            elif least(first) >= 0 and least(-high) >= 0:
                low, high = low * last, high * first
            else:
                a, b, c, d = low * first, low * last, high * first, high * last
                low = minimum(minimum(a, b), minimum(c, d))
                high = maximum(maximum(a, b), maximum(c, d))
        lows.append(low)
        highs.append(high)
    return total(lows), total(highs)


@_remember
def least(x: Index) -> float:
    """A number that `x` never falls below; minus infinity if none can be proved."""
    if isinstance(x, int):
        return x
    if not is_size(x):
        return least(bounds(x)[0])
    floors = {atom: atom.least() for atom in x.atoms}
    if -math.inf in floors.values():
        return -math.inf
    # Measured from their floors the atoms are not negative, so nor is a sum with no minus sign.
    shifted = total(
        product(atom.index + int(floors[atom]) for atom in atoms) * c
        for atoms, c in x.terms.items()
    )
    terms = dict(terms_of(shifted))
    constant = terms.pop((), 0)
    return constant if all(c > 0 for c in terms.values()) else -math.inf


def minimum(a: Index, b: Index) -> Index:
    if least(b - a) >= 0:
        return a
    return b if least(a - b) >= 0 else Minimum(*sorted((a, b), key=key_of)).index


def one_if_positive(x: Index) -> Index:
    return maximum(minimum(x, 1), 0)


def maximum(a: Index, b: Index) -> Index:
    if least(a - b) >= 0:
        return a
    return b if least(b - a) >= 0 else Maximum(*sorted((a, b), key=key_of)).index


def ceil_divide(x: Index, divisor: Index) -> Index:
    return (x + divisor - 1) // divisor


def _without(atoms: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(atoms)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def divide_exactly(x: Index, divisor: Index) -> Index | None:
    """`x / divisor` if that is a polynomial with whole coefficients."""
    leading_atoms, leading = terms_of(divisor)[0]
    quotient: Index = 0
    while x != 0:
        atoms, c = terms_of(x)[0]
        rest = _without(atoms, leading_atoms)
        if rest is None or leading == 0 or c % leading:
            return None
        term = from_atoms(rest) * (c // leading)
        quotient, x = quotient + term, x - term * divisor
    return quotient


def _split(x: Index, divisor: Index) -> tuple[Index, Index]:
    """Writes `x` as `whole * divisor + rest`, moving all that it can into `whole`."""
    whole: list[Index] = []
    for atoms, coefficient in by_coordinate(x).items():
        if (exact := divide_exactly(coefficient, divisor)) is not None:
            whole.append(from_atoms(atoms) * exact)
        elif not atoms:
            for sizes, c in terms_of(coefficient):
                if not sizes and isinstance(divisor, int):
                    whole.append(c // divisor)
                elif (exact := divide_exactly(from_atoms(sizes) * c, divisor)) is not None:
                    whole.append(exact)
    return total(whole), x - total(whole) * divisor


def _common_factors(x: Index, divisor: Index) -> Iterator[Index]:
    """Factors that the divisor shares with a coefficient."""
    content = math.gcd(*(c for _, c in terms_of(divisor)))
    for coefficient in by_coordinate(x).values():
        if isinstance(coefficient, Polynomial) and least(coefficient) >= 0:
            yield coefficient
    shared = {math.gcd(content, c) for atoms, c in terms_of(x) if atoms}
    yield from sorted(shared - {1}, reverse=True)


@_remember
def _divide(x: Index, divisor: Index) -> tuple[Index, Index]:
    """Floor division and its remainder, for a divisor that is a positive size."""
    if isinstance(divisor, int) and (isinstance(x, int) or divisor == 0):
        return (0, 0) if divisor == 0 else divmod(x, divisor)  # type: ignore[operator]
    whole, rest = _split(x, divisor)
    for quotient in (0, -1):
        remainder = rest - divisor * quotient
        if rest == 0 or (least(remainder) >= 0 and least(divisor - 1 - remainder) >= 0):
            return whole + quotient, remainder
    for factor in _common_factors(rest, divisor):
        reduced = divide_exactly(divisor, factor)
        high, low = _split(rest, factor)
        if reduced not in (None, divisor) and least(low) >= 0 and least(factor - 1 - low) >= 0:
            assert reduced is not None
            return whole + high // reduced, high % reduced * factor + low
    atom = as_atom(rest)
    if isinstance(atom, Remainder) and (times := divide_exactly(atom.right, divisor)) is not None:
        return whole + atom.left // divisor % times, atom.left % divisor
    if isinstance(atom, Quotient):
        return whole + atom.left // (atom.right * divisor), Remainder(rest, divisor).index
    return whole + Quotient(rest, divisor).index, Remainder(rest, divisor).index


def _contains(x: Index, part: Index) -> bool:
    terms = dict(terms_of(x))
    return all(terms.get(atoms) == c for atoms, c in terms_of(part) if atoms)


@_remember
def recombine(x: Index) -> Index:
    """Undoes a split into digits: `y // d * d + y % d` is `y`."""
    digits = [
        (atoms[0], weight)
        for atoms, weight in by_coordinate(x).items()
        if len(atoms) == 1 and isinstance(atoms[0], Remainder)
    ]
    for low, weight in digits:
        upper, rest = low.left // low.right, x - low.index * weight
        if _contains(x, upper * low.right * weight):
            return recombine(rest + (low.left - upper * low.right) * weight)
        for high, high_weight in digits:
            if high_weight == weight * low.right and high != low and _contains(high.left, upper):
                joined = (high.left - upper) * low.right + low.left
                rest -= high.index * high_weight
                return recombine(rest + joined % (low.right * high.right) * weight)
    return x


def flatten(index: Sequence[Index], shape: Sequence[Index]) -> Index:
    """The position of `index` in row-major order."""
    flat: Index = 0
    for position, extent in zip(index, shape, strict=True):
        flat = flat * extent + position
    return recombine(flat)


def unflatten(flat: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    index: list[Index] = []
    outermost = next((axis for axis, extent in enumerate(shape) if extent != 1), len(shape))
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1 or shape[axis] == 0:
            index.append(0)
        elif axis == outermost:
            index.append(flat)
        else:
            index.append(flat % shape[axis])
            flat = flat // shape[axis]
    return tuple(reversed(index))

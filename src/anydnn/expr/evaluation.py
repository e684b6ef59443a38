"""Evaluates sizes on the host, for the values that their symbols have in a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, cast

from anydnn.expr.floats import calculate
from anydnn.expr.index import Atom, Binary, Index, Symbol, leaves, terms_of


def symbols_in(sizes: Iterable[Index]) -> set[str]:
    return {leaf.name for size in sizes for leaf in leaves(size) if isinstance(leaf, Symbol)}


def compile_sizes(sizes: Sequence[Index]) -> Callable[[Mapping[str, int]], list[int]]:
    """A function from the symbols' values, by name, to these sizes.

    Every new shape evaluates thousands of sizes, so they become straight-line Python in which each
    part is computed once. It is made of numbers alone: a symbol's name is looked up, never written.
    """
    names = sorted(symbols_in(sizes))
    lines: dict[str, str] = {}

    def local(text: str) -> str:
        return lines.setdefault(text, f"v{len(lines)}")

    @cache
    def of_atom(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return local(f"values[names[{names.index(atom.name)}]]")
        assert isinstance(atom, Binary)
        return local(atom.python.format(of_size(atom.left), of_size(atom.right)))

    def of_size(size: Index) -> str:
        terms = ("*".join([str(c), *map(of_atom, atoms)]) for atoms, c in terms_of(size))
        return local(" + ".join(terms))

    results = {size: of_size(size) for size in dict.fromkeys(sizes)}
    body = [f"{name} = {text}" for text, name in lines.items()]
    body.append(f"return [{', '.join(results[size] for size in sizes)}]")
    namespace: dict[str, Any] = {"names": names, "calculate": calculate}
    exec("def evaluate(values):\n    " + "\n    ".join(body), namespace)
    return cast(Callable[[Mapping[str, int]], list[int]], namespace["evaluate"])

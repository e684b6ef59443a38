"""Descriptor of steps.cl, which calls the templates of a loop's kernels in turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from anydnn.expr.evaluation import symbols_in
from anydnn.expr.index import (
    Atom,
    Binary,
    Index,
    Maximum,
    Minimum,
    Quotient,
    Remainder,
    Symbol,
    terms_of,
)
from anydnn.expr.signature import Signature, SizeArgument
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.chain import as_link
from anydnn.program import Kernel, Repeat, Source
from anydnn.program.source import scoped
from anydnn.target import Target

_ROLES = {
    "value": "(int)({})",
    "low": "(int)({})",
    "high": "(int)(({}) >> 32)",
    "multiplier": "(int)multiplier_of({})",
    "shift": "shift_of({})",
}
_FUNCTIONS = {Minimum: "min", Maximum: "max", Quotient: "quotient_of", Remainder: "remainder_of"}


class _HostOnlyError(Exception):
    """A size follows the steps in a way that only the host works out."""


def _in_c(size: Index, variables: Mapping[str, str], signature: Signature) -> str:
    """As a long. The host evaluates whatever names no symbol that has one of the `variables`."""
    if isinstance(size, int):
        return f"({size}L)"
    if symbols_in([size]).isdisjoint(variables):
        high, low = signature.size(size, "high"), signature.size(size, "low")
        return f"upsample({high}, (uint){low})"

    def of_atom(atom: Atom) -> str:
        if symbols_in([atom.index]).isdisjoint(variables):
            return _in_c(atom.index, variables, signature)
        if isinstance(atom, Symbol):
            return variables[atom.name]
        if not isinstance(atom, Binary) or type(atom) not in _FUNCTIONS:
            raise _HostOnlyError
        sides = (_in_c(side, variables, signature) for side in (atom.left, atom.right))
        return f"{_FUNCTIONS[type(atom)]}({', '.join(sides)})"

    return " + ".join(" * ".join([f"{c}L", *map(of_atom, atoms)]) for atoms, c in terms_of(size))


def many_steps(loop: Repeat, links: Sequence[Kernel], target: Target) -> Kernel | None:
    """A kernel that takes as many of the loop's steps as it is allowed, if there can be one."""
    signature = Signature(wide=False, aliases={})
    builder, sources = KernelBuilder(signature, target), [*dict.fromkeys(x.source for x in links)]
    following = {loop.counter: Symbol(loop.counter, lowest=0).index + 1}
    if loop.sizes:
        following |= zip(loop.sizes.symbols, loop.sizes.following, strict=True)
    variables = {name: f"now[{n}]" for n, name in enumerate(following)}

    def argument(x: SizeArgument) -> str:
        if isinstance(x.size, int) and x.role == "value":
            return signature.size(x.size)
        if symbols_in([x.size]).isdisjoint(variables):
            return signature.argument(x)
        return _ROLES[x.role].format(_in_c(x.size, variables, signature))

    def call(link: Kernel) -> str:
        pointers = (signature.pointer(x, writes=x in link.written) for x in link.buffers)
        given = [*(f"(__global uchar *){x}, 0" for x in pointers), *map(argument, link.sizes)]
        n, groups = sources.index(link.source), argument(SizeArgument(link.groups))
        run = f"OWN(link{n}_run_link)({', '.join(given)}, group, {groups}, &shared->of{n});"
        return f"FOR_EACH_GROUP({groups}) {run}"

    try:
        body = " ".join(map(call, links))
        later = [_in_c(size, variables, signature) for size in following.values()]
    except _HostOnlyError:
        return None
    if loop.taken:
        builder.define(TAKEN=signature.pointer(loop.taken, writes=True))
    builder.define(
        BODY=body,
        SYMBOLS=len(variables),
        FIRST=", ".join(_in_c(Symbol(x, lowest=0).index, {}, signature) for x in variables),
        FOLLOWING=", ".join(later),
        STEPS=Symbol(loop.allowed).index,
        HAS_STOPPED=f"*{signature.pointer(loop.until)}" if loop.until else 0,
        LINKS_ARRAYS=" ".join(f"OWN(link{n}_arrays_t) of{n};" for n in range(len(sources))),
    )
    kernel = builder.kernel("steps", ["cpu/steps.cl"], 1, 1)
    text = "\n".join([*map(as_link, sources, range(len(sources))), scoped(kernel.source.text)])
    nodes = tuple(node for link in links for node in link.nodes)
    return replace(kernel, source=Source("steps", text), nodes=nodes, parts=tuple(links))

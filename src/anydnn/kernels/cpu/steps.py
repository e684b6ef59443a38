"""Descriptor of steps.cl, which calls the templates of a loop's kernels in turn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anydnn.expr.evaluation import symbols_in
from anydnn.expr.index import Atom, Index, Maximum, Minimum, Symbol, terms_of
from anydnn.expr.scalar import Buffer
from anydnn.expr.signature import Signature, SizeArgument
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.chain import as_link
from anydnn.program import Kernel, Source
from anydnn.program.source import scoped
from anydnn.target import Target

_PARTS = {"value": "(int)({})", "low": "(int)({})", "high": "(int)(({}) >> 32)"}


class _HostOnlyError(Exception):
    """A size follows the step's number in a way that only the host works out."""


def _in_c(size: Index, counter: Symbol, signature: Signature) -> str:
    """As a long. The host evaluates whatever is the same on every step."""
    if isinstance(size, int):
        return f"({size}L)"
    if counter.name not in symbols_in([size]):
        high, low = signature.size(size, "high"), signature.size(size, "low")
        return f"upsample({high}, (uint){low})"

    def of_atom(atom: Atom) -> str:
        if atom == counter:
            return "turn"
        if counter.name not in symbols_in([atom.index]):
            return _in_c(atom.index, counter, signature)
        if not isinstance(atom, Minimum | Maximum):
            raise _HostOnlyError
        sides = (_in_c(side, counter, signature) for side in (atom.left, atom.right))
        return f"{'min' if isinstance(atom, Minimum) else 'max'}({', '.join(sides)})"

    return " + ".join(" * ".join([f"{c}L", *map(of_atom, atoms)]) for atoms, c in terms_of(size))


def many_steps(
    links: Sequence[Kernel], counter: Symbol, steps: Index, until: Buffer | None, target: Target
) -> Kernel | None:
    """A kernel that takes `steps` steps from the counter's, if there can be one."""
    signature = Signature(wide=False, aliases={})
    builder, sources = KernelBuilder(signature, target), [*dict.fromkeys(x.source for x in links)]

    def argument(x: SizeArgument) -> str:
        if counter.name not in symbols_in([x.size]):
            return signature.argument(x)
        if x.role not in _PARTS:
            raise _HostOnlyError
        return _PARTS[x.role].format(_in_c(x.size, counter, signature))

    def call(link: Kernel) -> str:
        pointers = (signature.pointer(x, writes=x in link.written) for x in link.buffers)
        given = [*(f"(__global uchar *){x}, 0" for x in pointers), *map(argument, link.sizes)]
        n, groups = sources.index(link.source), signature.size(link.groups)
        run = f"OWN(link{n}_run_link)({', '.join(given)}, group, {groups}, &shared->of{n});"
        return f"FOR_EACH_GROUP({groups}) {run}"

    try:
        body = " ".join(map(call, links))
    except _HostOnlyError:
        return None
    builder.define(
        BODY=body,
        FIRST=counter.index,
        STEPS=steps,
        HAS_STOPPED=f"*{signature.pointer(until)}" if until else 0,
        LINKS_ARRAYS=" ".join(f"OWN(link{n}_arrays_t) of{n};" for n in range(len(sources))),
    )
    kernel = builder.kernel("steps", ["cpu/steps.cl"], 1, 1)
    text = "\n".join([*map(as_link, sources, range(len(sources))), scoped(kernel.source.text)])
    nodes = tuple(node for link in links for node in link.nodes)
    return replace(kernel, source=Source("steps", text), nodes=nodes, parts=tuple(links))

"""Descriptor of chain.cl, which calls the templates of several kernels in turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate

from anydnn.expr.evaluation import symbols_in
from anydnn.expr.index import Index, maximum
from anydnn.expr.scalar import Buffer
from anydnn.expr.signature import Signature
from anydnn.expr.size import Scope
from anydnn.kernels.accessors import KernelBuilder
from anydnn.kernels.portable.map import bisecting
from anydnn.kernels.source import template_text
from anydnn.program import COUNTERS, Kernel, Source
from anydnn.program.source import scoped
from anydnn.target import Target

_THREADS, WIDE_THREADS = 128, 512
"""Kernels that stream weights need the wider groups, for enough loads to be on their way."""
# A kernel's pointers take up registers in a chain.
_MOST_BUFFERS = 12
_LINE_WORDS = 32


def fits_a_chain(groups: int, threads: int, target: Target, own_threads: int = _THREADS) -> bool:
    """A chain has one group on each compute unit."""
    return target.groups_see_writes and threads == own_threads and groups <= target.compute_units


def is_small(link: Kernel, target: Target, threads: int = _THREADS) -> bool:
    """Whether it fits, at least when every size is 1."""
    fewest_groups = Scope(dict.fromkeys(symbols_in([link.groups]), 1)).present(link.groups)
    return (
        fits_a_chain(fewest_groups, link.group_size, target, threads)
        and len(link.buffers) <= _MOST_BUFFERS
        and link.size_bytes == 4
    )


def as_link(source: Source, number: int) -> str:
    template = source.text.removesuffix(template_text("entry.cl"))
    # With `restrict`, loads could take a cache that misses what other groups write.
    return "#define restrict\n" + scoped(template + template_text("link.cl"), f"link{number}_")


def _call(link: Kernel, number: int, threads: int) -> str:
    buffers = (f"buffers[{n}], 0" for n in range(len(link.buffers)))
    sizes = (f"sizes[{n}]" for n in range(len(link.sizes)))
    arguments = ", ".join([*buffers, *sizes])
    call = f"OWN(link{number}_run_link)({arguments}, group, groups, &shared->of{number});"
    return (
        call
        if link.group_size == threads
        else f"{{ if (get_local_id(0) < {link.group_size}) {call} }}"
    )


def chain(
    links: Sequence[Kernel], counters: Buffer, nbytes: Mapping[Buffer, Index], target: Target
) -> Kernel:
    builder = KernelBuilder(Signature(wide=False, aliases={}), target)
    bodies, size = {link.source: link for link in links}, builder.signature.size
    numbers = {source: number for number, source in enumerate(bodies)}
    groups = [link.groups for link in links]
    starts = [size(start) for start in accumulate([0, *groups])]

    def pointer(buffer: Buffer, writes: bool = False) -> str:
        return f"(__global uchar *){builder.signature.pointer(buffer, writes=writes)}"

    cases, threads = [], max(link.group_size for link in links)
    # A wide link's weights are large, and sending for them early slowed it down.
    sends_ahead = threads == _THREADS
    own_weights = [link.work.weights if link.work and sends_ahead else None for link in links]
    for link, first, weights in zip(links, starts, [*own_weights[1:], None], strict=False):
        assignments = [
            f"body = {numbers[link.source]}, first = {first}, groups = {size(link.groups)}",
            f"weights = {pointer(weights or counters)}",
            f"weight_bytes = {size(nbytes[weights]) if weights else 0}",
            *(
                f"buffers[{n}] = {pointer(b, b in link.written)}"
                for n, b in enumerate(link.buffers)
            ),
            *(f"sizes[{n}] = {builder.signature.argument(x)}" for n, x in enumerate(link.sizes)),
        ]
        cases.append(", ".join(assignments) + ";")
    calls = [_call(link, number, threads) for number, link in enumerate(bodies.values())]
    builder.macro("RUN_BODY(group, shared)", bisecting("body", calls, range(len(calls))))
    builder.define(
        FIND_KERNEL=bisecting("number", cases, starts),
        NUMBERS=starts[-1],
        MOST_BUFFERS=max(len(link.buffers) for link in links),
        MOST_SIZES=max(len(link.sizes) or 1 for link in links),
        LINKS_ARRAYS=" ".join(f"OWN(link{n}_arrays_t) of{n};" for n in numbers.values()),
        COUNTERS=builder.signature.pointer(counters, writes=True),
        DRAWN_AT=COUNTERS - 2 * _LINE_WORDS,
        FINISHED_AT=COUNTERS - _LINE_WORDS,
    )
    kernel = builder.kernel("chain", ["chain.cl"], reduce(maximum, groups), threads)
    functions = [*map(as_link, numbers, numbers.values()), "#define restrict"]
    text = "\n".join([*functions, scoped(kernel.source.text)])
    nodes = tuple(node for link in links for node in link.nodes)
    return replace(kernel, source=Source("chain", text), nodes=nodes, parts=tuple(links))

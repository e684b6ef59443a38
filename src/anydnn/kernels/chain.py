"""Descriptor of chain.cl, which takes finished kernels and makes a function of each."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from anydnn.expr.index import Index
from anydnn.expr.scalar import Buffer
from anydnn.expr.signature import Signature
from anydnn.kernels.accessors import Kernel, KernelBuilder
from anydnn.kernels.map import bisecting
from anydnn.kernels.problems import GemmProblem
from anydnn.kernels.source import RESIDENT_MARK, Source, global_names_in, macros_in
from anydnn.kernels.template import COUNTERS
from anydnn.target import Target

_THREADS = 128
# A kernel's pointers take up registers in a chain.
_MOST_BUFFERS = 12
_LINE_WORDS = 32
_ONE_LOCAL_ARRAY_AT_MOST = frozenset(
    ("map", "reduce", "row", "gemv", "pooling", "depthwise")
) | frozenset(("gemm_mma", "gemm_wgmma", "attention_mma"))
_HEAD = "KERNEL(THREADS) ENTRY(PARAMETERS)"
_FROM_THE_CHAIN = "uint own_group, uint own_groups, __local void *shared"
_LOCAL_ARRAY = re.compile(r"__local (\w+) (\w+)\[(.+?)\].*;")


def fits_a_chain(groups: Index, threads: int, target: Target) -> bool:
    """A chain has one group on each compute unit. OpenCL itself lets no group wait for another."""
    is_one_round = isinstance(groups, int) and 0 < groups <= target.compute_units
    return target.nvidia_sm >= 80 and threads == _THREADS and is_one_round


def is_chainable(kernel: Kernel, target: Target) -> bool:
    return (
        kernel.source.template in _ONE_LOCAL_ARRAY_AT_MOST
        and fits_a_chain(kernel.groups, kernel.group_size, target)
        and len(kernel.buffers) <= _MOST_BUFFERS
        and not kernel.sizes
    )


def _as_function(source: Source, number: int) -> str:
    """`body<number>`, and the size of its local array as `LOCAL_BYTES<number>`."""
    names = re.compile(rf"\b({'|'.join(global_names_in(source.text))})\b")
    text = names.sub(rf"\1_in{number}", source.text).replace("get_group_id(0)", "own_group")
    helpers, body = text.replace("get_num_groups(0)", "own_groups").split(_HEAD)
    array = _LOCAL_ARRAY.search(body)
    nbytes = f"sizeof({array[1]}) * ({array[3]})" if array else 1
    lines = [
        # With `restrict`, loads could take a cache that misses what other groups write.
        helpers.replace("*restrict ", "*"),
        f"enum {{ LOCAL_BYTES{number} = {nbytes} }};",
        f"INLINE void body{number}(PARAMETERS, {_FROM_THE_CHAIN})",
        _LOCAL_ARRAY.sub(r"__local \1 *\2 = shared;", body),
        *(f"#undef {name}" for name in macros_in(source.text)),
    ]
    return "\n".join(lines)


def chain(parts: Sequence[Kernel], counters: Buffer, nbytes: Mapping[Buffer, Index]) -> Kernel:
    builder = KernelBuilder(Signature(wide=False, aliases={}), ["nvidia.cl"])
    bodies = {part.source: len(part.buffers) for part in parts}
    numbers = {source: number for number, source in enumerate(bodies)}
    groups = [part.groups for part in parts if isinstance(part.groups, int)]
    starts = list(accumulate(groups, initial=0))

    def pointer(buffer: Buffer, writes: bool = False) -> str:
        return f"(__global uchar *){builder.signature.pointer(buffer, writes=writes)}"

    cases = []
    for part, first, following in zip(parts, starts, [*parts[1:], None], strict=False):
        problem = following.problem if following else None
        weights = problem.b.weights if isinstance(problem, GemmProblem) else None
        assignments = [
            f"body = {numbers[part.source]}, first = {first}, groups = {part.groups}",
            f"weights = {pointer(weights or counters)}",
            f"weight_bytes = {nbytes[weights] if weights else 0}",
            *(
                f"buffers[{n}] = {pointer(b, b in part.written)}"
                for n, b in enumerate(part.buffers)
            ),
        ]
        cases.append(", ".join(assignments) + ";")
    calls = [
        f"body{number}({''.join(f'buffers[{n}], 0, ' for n in range(count))}group, groups, shared);"
        for number, count in enumerate(bodies.values())
    ]
    builder.macro("RUN_BODY(group, shared)", bisecting("body", calls, range(len(calls))))
    builder.define(
        FIND_KERNEL=bisecting("number", cases, starts),
        NUMBERS=starts[-1],
        MOST_BUFFERS=max(bodies.values()),
        LOCAL_ARRAYS=" ".join(f"uchar of{n}[LOCAL_BYTES{n}];" for n in numbers.values()),
        RESIDENT=f'"{RESIDENT_MARK}1"',
        COUNTERS=builder.signature.pointer(counters, writes=True),
        DRAWN_AT=COUNTERS - 2 * _LINE_WORDS,
        FINISHED_AT=COUNTERS - _LINE_WORDS,
    )
    kernel = builder.kernel("chain", ["chain.cl"], max(groups), _THREADS)
    functions = [_as_function(source, number) for source, number in numbers.items()]
    text = "\n".join([*functions, kernel.source.text.replace("*restrict ", "*")])
    nodes = tuple(node for part in parts for node in part.nodes)
    return replace(kernel, source=Source("chain", text), nodes=nodes, parts=tuple(parts))

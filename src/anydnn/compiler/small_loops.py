"""On a CPU, runs many steps of a small loop in each launch.

It comes before the memory plan, so that no two buffers of such a launch share their bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anydnn.compiler.homes import Buffers
from anydnn.expr.index import maximum, one_if_positive, total
from anydnn.kernels.cpu.steps import many_steps
from anydnn.program import Branch, Choose, Kernel, Repeat, Step
from anydnn.target import Target
from anydnn.tensor.dtype import int32

# One core does about so much in the time that a launch takes.
_OPERATIONS_PER_LAUNCH = 1 << 18
_MOST_KERNELS = 16
# Few enough that Ctrl-C is soon answered.
_STEPS = 256


def with_small_loops_joined(
    steps: Sequence[Step], buffers: Buffers, target: Target
) -> tuple[Step, ...]:
    def joined(inner: Sequence[Step]) -> tuple[Step, ...]:
        return tuple(map(changed, inner))

    def changed(step: Step) -> Step:
        if isinstance(step, Branch):
            return Branch(step.predicate, joined(step.if_true), joined(step.if_false))
        if isinstance(step, Repeat):
            step = replace(step, body=joined(step.body))
            return _joined(step, buffers, target) or step
        return step

    return joined(steps)


def _joined(loop: Repeat, buffers: Buffers, target: Target) -> Repeat | None:
    links = [
        x
        for x in loop.body
        if isinstance(x, Kernel) and x.work and x.group_size == 1 and x.size_bytes == 4
    ]
    if len(links) < len(loop.body) or not 0 < len(links) <= _MOST_KERNELS:
        return None
    work = total(maximum(x.work.operations, x.work.points) for x in links if x.work)
    excess = work - _OPERATIONS_PER_LAUNCH * len(links)
    if isinstance(excess, int) and excess > 0:
        return None
    if loop.sizes and loop.until:
        loop = replace(loop, taken=buffers.scratch(int32, 1))
    kernel = many_steps(loop, links, target)
    if kernel is None or len(kernel.buffers) > target.buffers_per_kernel:
        return None
    if isinstance(excess, int):
        return replace(loop, body=(kernel,), stride=_STEPS)
    stride = _STEPS - (_STEPS - 1) * one_if_positive(excess)
    return replace(loop, body=(Choose(excess, (0,), ((kernel,), loop.body)),), stride=stride)

"""A product of a few rows takes about as long as its launch, so it takes in the work around it:
a second product of the same rows, as in a gated layer, and the norm that makes those rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from anydnn.compiler.anchors import GemmGroup, ReduceGroup, new_group
from anydnn.compiler.groups import Group, position_of
from anydnn.expr import index, scalar
from anydnn.expr.index import Atom, Index
from anydnn.expr.size import Scope, same_shape
from anydnn.graph.node import Value
from anydnn.kernels.few_rows import is_few
from anydnn.kernels.problems import GemmProblem, Reduction, Twin
from anydnn.kernels.selector import member_for_few_rows
from anydnn.kernels.template import Site, Workspace
from anydnn.tensor.dtype import float32

# The rows, and a norm's weights and biases. Every group of the product reads them all.
_MOST_LOADS = 3


def _is_served(problem: GemmProblem, group: GemmGroup, scope: Scope) -> bool:
    settings = group.region.settings
    site = Site(settings.target, scope, Workspace())
    return not settings.kernels and member_for_few_rows(problem, site) is not None


def add_twin(group: object, value: Value, scope: Scope) -> bool:
    """Says whether the group now computes this product too."""
    if not (isinstance(group, GemmGroup) and is_few(group.axes[1].extent)) or group.twins:
        return False
    first = next(iter(group.members))
    if first.operands[0] is not value.operands[0] or not same_shape(first.shape, value.shape):
        return False
    other = new_group(value, group.region)
    assert isinstance(other, GemmGroup)
    twin = Twin(other.b, scalar.parameter("twin", value.dtype, other.total.indices))
    if not _is_served(replace(group.problem({}), twins=(twin,)), group, scope):
        return False
    group.take_over(other)
    group.twins = (twin,)
    group.members[value] = replace(other.members[value], element=twin.total)
    group.aligned[value] = other.aligned[value]
    return True


def _with_norm(group: Group, norm: ReduceGroup, rows: Value, scope: Scope) -> GemmProblem | None:
    """The group's problem, if it can work out the rows that it would read."""
    if not (isinstance(group, GemmGroup) and is_few(group.axes[1].extent) and group.a.value):
        return None
    (_, m, _), home, member = group.axes, group.region.homes[rows], norm.members[rows]
    places: dict[Atom, Index] = {}
    for axes, axis in ((norm.rows, m), (norm.columns, group.k)):
        extents = [x.extent for x in axes]
        if index.product(extents) != axis.extent:
            return None
        places |= zip(axes, index.unflatten(position_of(axis), extents), strict=True)
    load = scalar.load(home.buffer, index.substitute(home.offset(member.at), places))
    sums = tuple(
        Reduction(result, x.combine, x.identity, term)
        for stage in norm.stages
        for x in stage
        for result, term in [scalar.substitute([x.result, x.term], places)]
    )
    (element,) = scalar.substitute([member.element], places)
    if group.a.value == scalar.convert(load, group.a.dtype) != load:
        element = scalar.convert(element, group.a.dtype)
    elif group.a.value != load:
        return None
    problem = replace(group.problem({}), a=replace(group.a, value=element), row_sums=sums)
    others = [
        *(x.element for x in group.members.values()),
        *(b.value for b in problem.right_operands if b.value),
    ]
    buffers = len({*group.reads, *group.members, *norm.reads}) + len(problem.totals)
    is_suited = (
        buffers < group.region.settings.target.buffers_per_kernel
        and all(x.combine == "add" and x.result.dtype == float32 for x in sums)
        and len(scalar.loads([element, *(x.term for x in sums)])) <= _MOST_LOADS
        and all(x.detail != home.buffer for x in scalar.loads(others))
    )
    return problem if is_suited and _is_served(problem, group, scope) else None


def _absorb_among(groups: Sequence[Group], scope: Scope) -> None:
    readers: dict[Value, list[Group]] = defaultdict(list)
    for group in groups:
        for value in group.reads:
            readers[value].append(group)
    for norm in (x for x in groups if isinstance(x, ReduceGroup) and not x.checks_indices):
        read = [value for value in norm.members if readers[value]]
        if len(read) != 1:
            continue
        problems = {x: _with_norm(x, norm, read[0], scope) for x in readers[read[0]]}
        for group, problem in problems.items() if all(problems.values()) else ():
            assert isinstance(group, GemmGroup) and problem
            del group.reads[read[0]]
            group.take_over(norm)
            group.a, group.row_sums = problem.a, problem.row_sums


def absorb_norms(items: Iterable[object], scope: Scope) -> None:
    """A norm that only such products read then has nothing to store, and is not launched."""
    for are_groups, run in groupby(items, lambda item: isinstance(item, Group)):
        if are_groups:
            _absorb_among([item for item in run if isinstance(item, Group)], scope)

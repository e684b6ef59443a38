"""A group is one kernel in the making: an iteration space and the stored values computed in it."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

from anydnn.compiler.homes import Buffers, Home
from anydnn.compiler.inline import Inliner
from anydnn.compiler.markers import Weight
from anydnn.compiler.rewrite import keeps_elements
from anydnn.compiler.settings import Settings
from anydnn.expr import index, scalar
from anydnn.expr.index import Symbol, Variable
from anydnn.expr.scalar import Buffer, Scalar
from anydnn.expr.size import Size, index_of, indices_of, same, same_shape
from anydnn.graph.compute import Elementwise, Matmul, Reduce, Scan, Scatter, Sort, identity_of
from anydnn.graph.movement import (
    At,
    Conditions,
    Permute,
    Reshape,
    View,
    broadcast_index,
    reshape_index,
)
from anydnn.graph.node import Label, Value
from anydnn.kernels import problems
from anydnn.kernels.problems import GemmOperand, Problem, Reduction, Store
from anydnn.tensor.dtype import float32


@dataclass
class Region:
    """What the groups of one sequence of kernels can see."""

    stored: Container[Value]
    homes: dict[Value, Home]
    buffers: Buffers
    settings: Settings
    loops: dict[object, Symbol] = field(default_factory=dict)


@dataclass(frozen=True)
class Member:
    at: At
    element: Scalar
    stage: int = 0
    """How many passes over its row come before it can be computed."""


class MisalignedError(Exception):
    """A value reads another thread's element of its group, so it needs a later kernel."""


def _position(variable: Variable) -> index.Index:
    return 0 if variable.extent == 1 else variable.index


class Group:
    """A map. Its subclasses add an anchor, whose result the other members then build on."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.members: dict[Value, Member] = {}
        self.aligned: dict[Value, At] = {}
        """Values of which each point of the iteration space has one element of its own."""
        self.reads: dict[Value, None] = {}
        self.labels: dict[Label, None] = {}
        self.sizes: set[Size] = set()
        self.checks_indices = False
        self.axes: tuple[Variable, ...] = ()

    def start(self, value: Value) -> None:
        self.add(value, self._span(value))

    def problem(self, stores: Mapping[Value, Store]) -> Problem:
        return problems.MapProblem(tuple(stores.values()), self.axes)

    def shared_elements(self) -> list[Scalar]:
        """Expressions that several threads evaluate, or one thread more than once."""
        return []

    def shares(self, buffer: Buffer) -> bool:
        return any(load.detail == buffer for load in scalar.loads(self.shared_elements()))

    def admits(self, value: Value) -> bool:
        return True

    def _span(self, value: Value) -> At:
        """Takes the value's axes, in their order in memory, as the iteration space."""
        variables = [
            Variable(f"i{axis}", extent) for axis, extent in enumerate(indices_of(value.shape))
        ]
        order = self.region.buffers.formats[value].order
        self.axes = tuple(variables[axis] for axis in order if variables[axis].extent != 1)
        return tuple(map(_position, variables))

    def _build(self, build: Callable[[Inliner], Scalar]) -> tuple[Scalar, int]:
        """An expression and its stage. The group is unchanged if that raises MisalignedError."""
        reads: list[Value] = []
        stages = [0]

        def fetch(value: Value, at: At, conditions: Conditions) -> Scalar:
            if value not in self.members:
                reads.append(value)
                home = self.region.homes[value]
                return scalar.convert(
                    scalar.load(home.buffer, home.offset(at), conditions),
                    scalar.in_registers(value.dtype),
                )
            member, shape = self.members[value], indices_of(value.shape)
            if at != member.at and index.flatten(at, shape) != index.flatten(member.at, shape):
                raise MisalignedError
            stages.append(member.stage)
            return member.element

        region = self.region
        inliner = Inliner(region.stored, fetch, region.buffers, region.loops)
        element = build(inliner)
        self.reads |= dict.fromkeys(reads)
        self.labels |= dict.fromkeys(inliner.labels)
        self.sizes |= {value.size for value in inliner.visited}
        self.checks_indices |= inliner.checks_indices
        return element, max(stages)

    def _read(self, value: Value, at: At) -> Scalar:
        return self._build(lambda inliner: inliner.element(value, at))[0]

    def add(self, value: Value, at: At) -> None:
        self._enter(value, Member(at, *self._build(lambda inliner: inliner.compute(value, at))))
        self._align(value, at)

    def _enter(self, value: Value, member: Member) -> None:
        self.members[value], self.aligned[value] = member, member.at
        self.sizes.add(value.size)
        if value.node.label:
            self.labels[value.node.label] = None

    def _align(self, value: Value, at: At) -> None:
        """Notes the elements that `value`'s own element comes from."""
        for x in value.operands:
            if x not in self.aligned and keeps_elements(value.node, x):
                if isinstance(value.op, View):
                    self.aligned[x] = value.op.source(at, x.shape)
                else:
                    self.aligned[x] = broadcast_index(at, x.shape, value.shape)
                if x not in self.region.stored:
                    self._align(x, self.aligned[x])

    def locate(self, value: Value, failed: set[Value] | None = None) -> At | None:
        """Which element of `value` would be each point's own, if the group were to compute it."""
        if value in self.aligned:
            return self.aligned[value]
        if failed is not None and (value in self.region.stored or value in failed):
            return None
        failed = set() if failed is None else failed
        for x in value.operands:
            at = self.locate(x, failed) if keeps_elements(value.node, x) else None
            if at is None:
                continue
            if isinstance(value.op, Permute):
                return tuple(at[axis] for axis in value.op.axes)
            if isinstance(value.op, Reshape | Elementwise) and not same_shape(x.shape, value.shape):
                return reshape_index(at, indices_of(x.shape), indices_of(value.shape))
            return at
        failed.add(value)
        return None

    def _anchor(self, value: Value, axes: Sequence[Variable]) -> Scalar:
        """Enters the anchor's result as a number that the template hands to the epilogue."""
        self.axes = tuple(axes)
        result = scalar.parameter("result", value.dtype, [axis.index for axis in axes])
        self._enter(value, Member(tuple(map(_position, axes)), result))
        return result


class ReduceGroup(Group):
    """Reductions over the same rows, values for each row, and values for each element."""

    def start(self, value: Value) -> None:
        assert isinstance(value.op, Reduce)
        (self.domain,), self.reduced = value.operands, value.op.axes
        self.at = self._span(self.domain)
        self.columns = tuple(
            axis for axis in self.axes if axis.index in [self.at[a] for a in self.reduced]
        )
        self.rows = tuple(axis for axis in self.axes if axis not in self.columns)
        self.row_count = value.size
        self.stages: list[list[Reduction]] = []
        self.may_revisit_rows = True
        self.add_reduction(value)

    def fits(self, value: Value) -> bool:
        assert isinstance(value.op, Reduce)
        return (
            value.op.axes == self.reduced
            and same_shape(value.operands[0].shape, self.domain.shape)
            and scalar.in_registers(value.dtype) == self.stages[0][0].result.dtype
        )

    def add_reduction(self, value: Value) -> None:
        assert isinstance(value.op, Reduce)
        (x,), combine = value.operands, value.op.combine

        def build(inliner: Inliner) -> Scalar:
            term = inliner.element(x, self.at)
            if not self.may_revisit_rows and any(
                step.kind == "parameter" for step in scalar.operands_first([term])
            ):
                raise MisalignedError
            return term

        term, stage = self._build(build)
        name = f"result{sum(map(len, self.stages))}"
        result = scalar.parameter(name, value.dtype, [axis.index for axis in self.rows])
        self.stages += [[]] if stage == len(self.stages) else []
        self.stages[stage].append(
            Reduction(result, combine, identity_of(combine, value.dtype), term)
        )
        at = tuple(0 if axis in self.reduced else position for axis, position in enumerate(self.at))
        self._enter(value, Member(at, result, stage + 1))
        self.sizes.add(x.size)
        self.aligned.setdefault(x, self.at)
        if x not in self.region.stored:
            self._align(x, self.at)

    def admits(self, value: Value) -> bool:
        return self.may_revisit_rows or same(value.size, self.row_count)

    def shared_elements(self) -> list[Scalar]:
        for_elements = (
            m.element for value, m in self.members.items() if not same(value.size, self.row_count)
        )
        return [*(reduction.term for stage in self.stages for reduction in stage), *for_elements]

    def problem(self, stores: Mapping[Value, Store]) -> Problem:
        for_rows = tuple(
            store for value, store in stores.items() if same(value.size, self.row_count)
        )
        for_elements = tuple(store for store in stores.values() if store not in for_rows)
        return problems.ReduceProblem(
            for_rows, self.rows, self.columns, tuple(map(tuple, self.stages)), for_elements
        )


class GemmGroup(Group):
    def start(self, value: Value) -> None:
        a, b = value.operands
        batch, m, n = (
            Variable(name, extent)
            for name, extent in zip("bmn", indices_of(value.shape), strict=True)
        )
        self.k = Variable("k", index_of(a.shape[2]))
        self.a = self._operand(a, (batch, m, self.k), value)
        self.b = self._operand(b, (batch, self.k, n), value)
        self.total = self._anchor(value, (batch, m, n))

    def _operand(self, x: Value, axes: Sequence[Variable], product: Value) -> GemmOperand:
        buffers = self.region.buffers
        self.sizes.add(x.size)
        precision = self.region.settings.precision_of(product.node.label)
        dtype = precision if precision and x.dtype == float32 else x.dtype
        if isinstance(x.op, Weight):
            return GemmOperand(dtype, weights=buffers.new_home(x).buffer)
        element = self._read(x, tuple(map(_position, axes)))
        return GemmOperand(dtype, scalar.convert(element, scalar.in_registers(product.dtype)))

    def shared_elements(self) -> list[Scalar]:
        return [operand.value for operand in (self.a, self.b) if operand.value]

    def problem(self, stores: Mapping[Value, Store]) -> Problem:
        batch, m, n = self.axes
        return problems.GemmProblem(
            tuple(stores.values()), batch, m, n, self.k, self.a, self.b, self.total
        )


class MatrixGroup(Group):
    """A scan, a sort or a scatter."""

    def start(self, value: Value) -> None:
        row, column = (
            Variable(name, extent)
            for name, extent in zip("rc", indices_of(value.shape), strict=True)
        )
        self.op = value.op
        self.inputs = [self._read(value.operands[0], (_position(row), _position(column)))]
        if isinstance(value.op, Scatter):
            _, keys, updates = value.operands
            self.entry = Variable("e", index_of(keys.shape[0]))
            entry = _position(self.entry)
            self.inputs += [
                self._read(keys, (entry,)),
                self._read(updates, (entry, _position(column))),
            ]
        self.result = self._anchor(value, (row, column))

    def shared_elements(self) -> list[Scalar]:
        return self.inputs

    def problem(self, stores: Mapping[Value, Store]) -> Problem:
        op = self.op
        written = tuple(stores.values())
        (row, column) = self.axes
        first = self.inputs[0]
        if isinstance(op, Sort):
            return problems.SortProblem(written, row, column, first, op.descending, self.result)
        if isinstance(op, Scan):
            reduction = Reduction(
                self.result, op.combine, identity_of(op.combine, first.dtype), first
            )
            return problems.ScanProblem(written, row, column, reduction)
        assert isinstance(op, Scatter)
        _, key, update = self.inputs
        return problems.ScatterProblem(
            written, row, column, self.entry, first, key, update, op.combine, self.result
        )


def new_group(value: Value, region: Region) -> Group:
    kinds: dict[type, type[Group]] = {Reduce: ReduceGroup, Matmul: GemmGroup}
    kinds |= dict.fromkeys((Scan, Sort, Scatter), MatrixGroup)
    group = kinds.get(type(value.op), Group)(region)
    group.start(value)
    return group

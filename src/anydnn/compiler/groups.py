"""A group is one kernel in the making: an iteration space and the stored values computed in it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from anydnn.compiler.homes import Buffers, Home
from anydnn.compiler.inline import Inliner
from anydnn.compiler.markers import Patch
from anydnn.compiler.rewrite import keeps_elements
from anydnn.compiler.settings import Settings
from anydnn.expr import index, scalar
from anydnn.expr.index import Coordinate, Symbol
from anydnn.expr.scalar import Buffer, Scalar
from anydnn.expr.size import Size, index_of, indices_of, same, same_shape
from anydnn.graph.compute import Elementwise
from anydnn.graph.movement import (
    At,
    Conditions,
    Permute,
    Reshape,
    View,
    broadcast_index,
    reshape_index,
)
from anydnn.graph.node import Label, Value, with_axis
from anydnn.kernels import problems
from anydnn.kernels.problems import Problem, Store
from anydnn.tensor.dtype import DType, float32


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
    shifted: At | None = None

    @property
    def place(self) -> At:
        """Where in its home it is written."""
        return self.at if self.shifted is None else self.shifted


class MisalignedError(Exception):
    """A value reads another thread's element of its group, so it needs a later kernel."""


def coordinates(names: Iterable[str], shape: Iterable[Size]) -> tuple[Coordinate, ...]:
    return tuple(map(Coordinate, names, indices_of(shape)))


def position_of(variable: Coordinate) -> index.Index:
    return 0 if variable.extent == 1 else variable.index


class Group:
    """A map. Its subclasses add an anchor, whose result the other members then build on."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.members: dict[Value, Member] = {}
        self.aligned: dict[Value, At] = {}
        """Values of which each point of the iteration space has one element of its own."""
        self.handed: dict[Value, Scalar] = {}
        """Values that the template computes for each element that is asked for."""
        self.unreadable: set[Value] = set()
        """Members that are not at hand where the others are computed."""
        self.reads: dict[Value, None] = {}
        self.labels: dict[Label, None] = {}
        self.sizes: set[Size] = set()
        self.checks_indices = False
        self.axes: tuple[Coordinate, ...] = ()
        self.is_in_a_crowd = False
        """Whether so many maps differ from it in sizes alone that it takes those as arguments."""

    def start(self, value: Value) -> None:
        if isinstance(value.op, Patch):
            self._start_patch(value, value.op)
        else:
            self.add(value, self._span(value))

    def stores(self, needed: Container[Buffer]) -> dict[Value, Store]:
        homes = self.region.homes
        return {
            value: Store(homes[value].buffer, homes[value].offset(member.place), member.element)
            for value, member in self.members.items()
            if homes[value].buffer in needed and not same(value.size, 0)
        }

    def problem(self, stores: Mapping[Value, Store]) -> Problem:
        return problems.MapProblem(tuple(stores.values()), self.axes)

    def shared_elements(self) -> list[Scalar]:
        """Expressions that several threads evaluate, or one thread more than once."""
        return []

    def shares(self, buffer: Buffer) -> bool:
        return any(load.detail == buffer for load in scalar.loads(self.shared_elements()))

    def offsets_read(self, buffer: Buffer) -> set[index.Index]:
        """Where its members' elements load from that buffer."""
        loads = scalar.loads(member.element for member in self.members.values())
        return {load.indices[0] for load in loads if load.detail == buffer}

    def may_overwrite(self, home: Home, value: Value) -> bool:
        """Whether a member can be written there: a thread reads at most the element it writes."""
        written = home.offset(self.members[value].place)
        return self.offsets_read(home.buffer) <= {written} and not self.shares(home.buffer)

    def take_over(self, other: Group) -> None:
        """Notes that it does the other's work too."""
        self.reads |= other.reads
        self.labels |= other.labels
        self.sizes |= other.sizes
        self.checks_indices |= other.checks_indices

    def fits(self, value: Value) -> bool:
        """Whether it can take this reduction."""
        return False

    def add_reduction(self, value: Value) -> None:
        raise NotImplementedError

    def admits(self, value: Value) -> bool:
        return True

    def _span(self, value: Value) -> At:
        """Takes the value's axes, in their order in memory, as the iteration space."""
        variables = coordinates([f"i{axis}" for axis in range(value.ndim)], value.shape)
        order = self.region.buffers.formats[value].order
        self.axes = tuple(variables[axis] for axis in order if variables[axis].extent != 1)
        return tuple(map(position_of, variables))

    def _build(self, build: Callable[[Inliner], Scalar]) -> tuple[Scalar, int]:
        """An expression and its stage. The group is unchanged if that raises MisalignedError."""
        reads: list[Value] = []
        stages = [0]

        def fetch(value: Value, at: At, conditions: Conditions) -> Scalar:
            if value in self.handed:
                return self.handed[value]
            if value in self.unreadable:
                raise MisalignedError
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

    def _read(self, value: Value, at: At, conditions: Conditions = ()) -> Scalar:
        return self._build(lambda inliner: inliner.element(value, at, conditions))[0]

    def add(self, value: Value, at: At) -> None:
        self._enter(value, Member(at, *self._build(lambda inliner: inliner.compute(value, at))))
        self._align(value, at)

    def _start_patch(self, value: Value, op: Patch) -> None:
        (part, start), at = value.operands, self._span(value)
        shift = scalar.lookup(self._read(start, ()), index_of(op.size - part.shape[op.axis] + 1))
        shifted = with_axis(at, op.axis, at[op.axis] + shift)
        self._enter(value, Member(at, self._read(part, at), shifted=shifted))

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

    def _apart(self, stores: Mapping[Value, Store]) -> tuple[tuple[Store, ...], tuple[Store, ...]]:
        """The stores of the readable members, and those of the others."""
        others = tuple(store for value, store in stores.items() if value in self.unreadable)
        return tuple(store for store in stores.values() if store not in others), others

    def _factor_type(self, x: Value, product: Value) -> DType:
        precision = self.region.settings.precision_of(product.node.label)
        return precision if precision and x.dtype == float32 else x.dtype

    def _anchor(self, value: Value, axes: Sequence[Coordinate]) -> Scalar:
        """Enters the anchor's result as a number that the template hands to the epilogue."""
        self.axes = tuple(axes)
        result = scalar.parameter("result", value.dtype, [axis.index for axis in axes])
        self._enter(value, Member(tuple(map(position_of, axes)), result))
        return result

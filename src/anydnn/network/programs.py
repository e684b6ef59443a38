"""Which program serves a call: one that served its shapes before, one whose guards hold, one from
the disk, or a new one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from anydnn.errors import DeviceError, Error, InputError, ModelError, ShapeError
from anydnn.expr.size import Scope
from anydnn.graph.ambient import isolated
from anydnn.graph.leaves import Input
from anydnn.graph.node import Value
from anydnn.graph.topology import Port
from anydnn.graph.trace import Graph, Trace
from anydnn.network.building import Building
from anydnn.network.collector import uncollected
from anydnn.network.executable import Executable
from anydnn.network.feed import (
    Tensors,
    dimension_names,
    dimensions,
    leaf_contents,
    stand_ins,
    uploaded,
)
from anydnn.network.hints import loosened
from anydnn.network.inspection import check_node_names, with_chosen_outputs
from anydnn.network.keys import Keyed
from anydnn.network.measuring import Measure
from anydnn.network.options import Options
from anydnn.network.run import Run
from anydnn.network.shelf import Entry, Shelf
from anydnn.network.store import WeightStore
from anydnn.network.varying import Origin, corrected, next_origin
from anydnn.progress import progress
from anydnn.runtime import Device, DeviceArray
from anydnn.tensor.dtype import Array
from anydnn.tensor.layout import Layout

if TYPE_CHECKING:
    from anydnn.compiler.description import Results

Build = Callable[[Trace, Mapping[str, Value]], Graph]
Define = Callable[[Any], tuple[Sequence[Port], Build]]
"""Gives the inputs of a variant, and what builds its graph. A variant is anything hashable that
tells a front end's graphs apart, as a Trainer's step from its evaluation."""

MOST_PROGRAMS = 16
_MOST_VARIANTS = 64
_MOST_CALLS = 256

# Tuples of numbers, unlike Layouts, are hashed and compared with no step of Python's.
_ARRANGEMENT = attrgetter("format.order", "format.blocks", "padding")

_log = logging.getLogger("anydnn")


@dataclass(eq=False)
class Specialization:
    """A graph for some sizes of the inputs, and what runs it: an executable, or else NumPy."""

    origin: Origin
    arrangements: Sequence[object]
    graph: Graph | None
    """None if the program came from the disk."""
    results: Results
    executable: Executable | None
    weights_read: Mapping[str, Array]
    entry: Entry | None = None

    def changed_weight(self, store: WeightStore) -> str | None:
        for name, array in self.weights_read.items():
            if (now := store.contents(name)) is not array and now.tobytes() != array.tobytes():
                return f"the weight {name!r}, which is a parameter, has changed"
        return None

    def failed_guard(self, sizes: Mapping[str, int], arrangements: Sequence[object]) -> str | None:
        if arrangements != self.arrangements:
            return "an input has another rank, format or padding"
        if self.executable:
            return self.executable.failed_guard(sizes)
        assert self.graph
        return "NumPy cannot check sizes that come from data" if self.graph.readings else None


class BoundCall(NamedTuple):
    """A program, and the values that a call's shapes give its symbols."""

    program: Specialization
    sizes: Mapping[str, int]
    is_new: bool = False


Refusals = Sequence[tuple[BoundCall, str]]
"""The calls that were tried on the inputs at hand, and the guard that stopped each in mid-run."""


@dataclass(eq=False)
class Family:
    """The programs of one variant."""

    inputs: Sequence[Port]
    build: Build
    programs: dict[Origin, Specialization | None] = field(default_factory=dict)
    """The oldest that can serve a call does, so their origins alone decide the bits of a result.
    One that is None was resumed, and is compiled when it is first wanted."""
    calls: dict[object, BoundCall] = field(default_factory=dict)
    """By the inputs' shapes, formats and padding."""
    clock: int = 0
    scalars: Sequence[Port] = ()
    """As declared, the inputs that now take one element of any rank."""
    has_varied: bool = False
    """Whether it follows one that has served other shapes."""
    last_used: int = 0

    def loosened(self, shapes: Mapping[str, Sequence[int | str]]) -> Family | None:
        """A fresh one that takes these shapes, if only hints stand in their way."""
        if not (isinstance(self.build, Keyed) and self.build.has_hints):
            return None
        inputs = loosened(self.inputs, shapes)
        if not (changed := [x for x in self.inputs if x not in inputs]):
            return None
        scalars = [*self.scalars, *(x for x in changed if x.shape == ())]
        return Family(inputs, self.build, scalars=scalars)

    def become(self, other: Family) -> None:
        """At no moment does it hold a program that was planned for other inputs."""
        self.calls, self.programs = {}, {}
        self.scalars, self.inputs = other.scalars, other.inputs
        self.programs = other.programs


class Programs:
    def __init__(
        self,
        define: Define,
        device: Device,
        store: WeightStore,
        options: Options,
        building: Building,
    ) -> None:
        self._define, self._device, self._store, self._options = define, device, store, options
        self._building = building
        self._is_exact = options.exact_shapes or device.kind == "reference"
        self._families: dict[object, Family] = {}
        """No OrderedDict, which turns an interruption in a key's `__hash__` into a KeyError."""
        self._uses = 0
        self._promised: Mapping[str, int] | None = None
        self._resumed: dict[str, list[Origin]] = {}
        self._name_of: Callable[[Any], str] = repr
        self.bound = self.compilations = 0
        """All the programs so far, and those of them that were not on the disk."""

    def declare(self, fixed: Mapping[str, int]) -> None:
        """From now on, programs serve any size of every dimension but these."""
        self._promised = fixed
        for family in () if self._is_exact else self._families.values():
            family.calls = {}
            family.programs = {
                origin: program
                for origin, program in family.programs.items()
                if origin.lowest or origin.sizes.keys() <= fixed.keys()
            }

    def origins(self, name_of: Callable[[Any], str]) -> dict[str, list[Origin]]:
        """By the variants' names, which must be the same in every process."""
        families = self._families.items()
        return self._resumed | {name_of(variant): [*x.programs] for variant, x in families}

    def resume(self, origins: dict[str, list[Origin]], name_of: Callable[[Any], str]) -> None:
        """Goes on as the Programs that gave these origins would have."""
        self._resumed, self._name_of = origins, name_of
        for variant, family in self._families.items():
            self._resume(variant, family)

    def _resume(self, variant: object, family: Family) -> None:
        at_hand = {repr((x.shapes, x.lowest)): program for x, program in family.programs.items()}
        programs: dict[Origin, Specialization | None] = {}
        for origin in self._resumed.get(self._name_of(variant), ()):
            program = at_hand.pop(repr((origin.shapes, origin.lowest)), None)
            programs[origin] = program and replace(program, origin=origin)
        family.calls, family.programs = {}, programs
        family.clock = max((origin.last_used for origin in programs), default=0)

    def family(self, variant: object = None) -> Family:
        if (family := self._families.get(variant)) is None:
            if len(self._families) >= _MOST_VARIANTS:
                del self._families[min(self._families.items(), key=lambda x: x[1].last_used)[0]]
            family = Family(*self._define(variant))
            if self._resumed:
                self._resume(variant, family)
            self._families[variant] = family
        family.last_used = self._uses = self._uses + 1
        return family

    @property
    def usual(self) -> Family | None:
        """That of calls which name no variant."""
        return self._families.get(None)

    @property
    def nbytes(self) -> int:
        """Of the weights and variables that they hold on the device."""
        programs = (x for family in self._families.values() for x in family.programs.values())
        executables = (program.executable for program in programs if program)
        held = {memory for x in executables if x for memory in x.fixed.values()}
        return sum(memory.nbytes for memory in held)

    def serving(
        self, family: Family, tensors: Tensors, refusals: Refusals = (), borrows: bool = True
    ) -> BoundCall:
        """`tensors` are in the order of the family's inputs. If it `borrows`, a program on the disk
        may serve that was planned for other sizes."""
        forms = [x.layout.form if type(x) is DeviceArray else x.shape for x in tensors.values()]
        call = family.calls.get(key := tuple(forms))
        if call is None or refusals or call.program.changed_weight(self._store):
            call = self._search(family, tensors, refusals, borrows)
            if len(family.calls) >= _MOST_CALLS:
                family.calls = {}
            # NumPy's graph holds for the sizes that it read from this call's data alone.
            if call.program.executable or not (call.program.graph and call.program.graph.readings):
                family.calls[key] = BoundCall(call.program, call.sizes) if call.is_new else call
        family.clock = call.program.origin.last_used = family.clock + 1
        return call

    def _search(
        self, family: Family, tensors: Tensors, refusals: Refusals, borrows: bool
    ) -> BoundCall:
        try:
            overfull = [x for x in family.scalars if set(tensors[x.name].shape) - {1}]
            sizes = dimensions([*overfull, *family.inputs], tensors)
        except InputError as misfit:
            return self._search_loosely(family, tensors, borrows, misfit)
        arrangements = _arrangements(family, tensors)
        refused = {call.program: reason for call, reason in refusals}
        reasons = []
        for origin, program in family.programs.items():
            if reason := origin.failed_guard(sizes):
                reasons.append(reason)
            elif program := program or self._revived(family, origin, tensors):
                reason = refused.get(program) or program.failed_guard(sizes, arrangements)
                if not (reason := reason or program.changed_weight(self._store)):
                    return BoundCall(program, sizes)
                reasons.append(reason)
        # The first try may measure with NumPy, whose floats need not be the device's to the bit.
        if (tries := sum(call.is_new for call, _ in refusals)) > 1:
            reason = refusals[-1][1]
            raise DeviceError(f"two runs on the same inputs gave different sizes: {reason}")
        if self._is_exact:
            origin = Origin(_shapes(tensors), sizes, {}, [])
        else:
            varies = isinstance(family.build, Keyed) and family.build.varies
            promised = {} if varies else self._promised
            if promised is None and family.has_varied:
                promised = {}
            origin = next_origin(_shapes(tensors), sizes, family.programs, promised)
        shelf = self._shelf(family)
        tried = [x.entry for x in (*family.programs.values(), *refused) if x]
        borrows = borrows and not self._is_exact
        if not (program := self._from_disk(shelf, family, tensors, origin, tried, borrows)):
            why = "; ".join(dict.fromkeys(reasons)) or "the first call"
            _log.debug("compiling for %s: %s", sizes or "fixed shapes", why)
            with progress("compiling"):
                program = self._compile(shelf, family, tensors, origin, may_use_numpy=not tries)
        kept = sorted(family.programs, key=attrgetter("last_used"))[1 - MOST_PROGRAMS :]
        programs = {origin: x for origin, x in family.programs.items() if origin in kept}
        family.calls = {}
        family.programs = programs | {program.origin: program}
        return BoundCall(program, sizes, is_new=program.graph is not None)

    def _search_loosely(
        self, family: Family, tensors: Tensors, borrows: bool, misfit: InputError
    ) -> BoundCall:
        """A call that the graph cannot take either leaves the family as it was."""
        if not (looser := family.loosened(_shapes(tensors))):
            raise misfit
        looser.has_varied = bool(family.programs)
        try:
            call = self._search(looser, tensors, (), borrows)
        except (ModelError, ShapeError) as error:
            raise InputError(f"{misfit}, which the model cannot take: {error}") from None
        family.become(looser)
        return call

    def _revived(self, family: Family, origin: Origin, tensors: Tensors) -> Specialization | None:
        """None if its graph needs real data to be built, which a resumed run no longer has."""
        try:
            if _shapes(tensors) != origin.shapes:
                tensors = stand_ins(family.inputs, origin.shapes)
            shelf = self._shelf(family)
            program = self._from_disk(shelf, family, tensors, origin, (), borrows=False)
            program = program or self._compile(shelf, family, tensors, origin, may_use_numpy=True)
        except Error:
            family.programs = {x: other for x, other in family.programs.items() if x is not origin}
            return None
        program.origin = origin
        family.programs = family.programs | {origin: program}
        return program

    def _shelf(self, family: Family) -> Shelf | None:
        if self._building.has_fallen_back:
            return None
        return Shelf.of(family.build, family.inputs, self._store, self._device, self._options)

    def _from_disk(
        self,
        shelf: Shelf | None,
        family: Family,
        tensors: Tensors,
        origin: Origin,
        tried: Sequence[Entry | None],
        borrows: bool,
    ) -> Specialization | None:
        arrangements = _arrangements(family, tensors)
        if not (found := shelf and shelf.find(origin, arrangements, tried, borrows)):
            return None
        entry, program, constants = found
        try:
            executable = self._building.bound(program, constants)
        except DeviceError:  # Planning knows what to do about a driver that fails.
            return None
        self.bound += 1
        variables = entry.weights_read.keys() - self._store.constants.keys()
        read = {name: self._store.contents(name) for name in variables}
        return Specialization(entry.origin, arrangements, None, {}, executable, read, entry)

    @isolated
    def _compile(
        self,
        shelf: Shelf | None,
        family: Family,
        tensors: Tensors,
        asked: Origin,
        may_use_numpy: bool,
    ) -> Specialization:
        from anydnn.compiler.passes.widening import computed_wide

        origin, arrangements = asked, _arrangements(family, tensors)
        graph, trace = self._traced(family, tensors, origin, may_use_numpy)
        while (better := corrected(origin, graph)) is not origin:
            graph, trace = self._traced(family, tensors, origin := better, may_use_numpy)
        check_node_names(self._options, trace.results)
        graph = with_chosen_outputs(graph, trace.results, self._options)
        graph = replace(graph, variables={name: self._store.layout(name) for name in graph.updates})
        is_compiled = self._device.kind != "reference"
        executable = self._building.executable(graph, trace.results) if is_compiled else None
        self.compilations, self.bound, entry = self.compilations + 1, self.bound + 1, None
        # What a failing driver forced is not kept, since the failure may pass.
        if shelf and executable and not self._building.has_fallen_back:
            entry = shelf.put(executable, trace.weights_read, asked, origin, arrangements)
        return Specialization(
            origin,
            arrangements,
            graph if executable else computed_wide(graph),
            trace.results,
            executable,
            {n: x for n, x in trace.weights_read.items() if n not in self._store.constants},
            entry,
        )

    @uncollected
    def _traced(
        self, family: Family, tensors: Tensors, origin: Origin, may_use_numpy: bool
    ) -> tuple[Graph, Trace]:
        scope, inputs = Scope(), {}
        named = {n: scope.symbol(n, origin.sizes[n], least) for n, least in origin.lowest.items()}
        for port, layout in zip(family.inputs, _layouts(family, tensors), strict=True):
            names = zip(dimension_names(port, len(layout.shape)), layout.shape, strict=True)
            shape = tuple(named.get(n, size) if isinstance(n, str) else n for n, size in names)
            inputs[port.name] = Input(port.name, replace(layout, shape=shape))()
        measure = Measure(
            leaf_contents(tensors, self._store.contents),
            partial(self._run_once, family, tensors),
            may_use_numpy,
            must_use_numpy=self._device.identity is None,
        )
        try:
            return family.build(trace := Trace(scope, measure), inputs), trace
        except Error:
            if not measure.may_disagree:
                raise
        return self._traced(family, tensors, origin, may_use_numpy=False)

    def _run_once(self, family: Family, tensors: Tensors, graph: Graph) -> Run | str:
        run = Run(dict(graph.scope.values), uploaded(family.inputs, tensors, self._device))
        executable = self._building.executable(graph, {})
        if (reason := executable.run(run)) and reason == executable.outsized_factor():
            return self._run_once(family, tensors, graph)
        return reason or run


def _shapes(tensors: Tensors) -> dict[str, list[int]]:
    return {name: list(x.shape) for name, x in tensors.items()}


def _layouts(family: Family, tensors: Tensors) -> list[Layout]:
    return [
        x.layout if isinstance(x, DeviceArray) else port.layout(x.shape)
        for port, x in zip(family.inputs, tensors.values(), strict=True)
    ]


def _arrangements(family: Family, tensors: Tensors) -> list[object]:
    return list(map(_ARRANGEMENT, _layouts(family, tensors)))

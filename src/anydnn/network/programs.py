"""Which program serves a call: one that served its shapes before, one whose guards hold, or a new
one."""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

from anydnn.compiler.delicacy import has_halves
from anydnn.compiler.description import Results
from anydnn.compiler.passes.widening import computed_wide
from anydnn.errors import DeviceError
from anydnn.expr.size import Scope, present
from anydnn.graph.ambient import isolated
from anydnn.graph.custom import Custom
from anydnn.graph.evaluate import evaluate
from anydnn.graph.leaves import Input
from anydnn.graph.node import Value, in_order
from anydnn.graph.topology import Port
from anydnn.graph.trace import Graph, Trace
from anydnn.network.building import Building
from anydnn.network.executable import Executable, Run
from anydnn.network.feed import Tensors, dimension_names, dimensions, leaf_contents, uploaded
from anydnn.network.inspection import check_node_names, with_chosen_outputs
from anydnn.network.options import Options
from anydnn.network.store import WeightStore
from anydnn.runtime import Device, DeviceArray
from anydnn.tensor.dtype import Array
from anydnn.tensor.layout import Layout

Build = Callable[[Trace, Mapping[str, Value]], Graph]
Define = Callable[[Any], tuple[Sequence[Port], Build]]
"""Gives the inputs of a variant, and what builds its graph. A variant is anything hashable that
tells a front end's graphs apart, as a Trainer's step from its evaluation."""

MOST_PROGRAMS = 16
_MOST_VARIANTS = 64
_MOST_CALLS = 256
# While compiling, a size that depends on no more data than this is worked out with NumPy.
_SHAPE_ARITHMETIC = 4096

# Tuples of numbers, unlike Layouts, are hashed and compared with no step of Python's.
_ARRANGEMENT = attrgetter("format.order", "format.blocks", "padding")
_FORM = attrgetter("shape", "format.order", "format.blocks", "padding")

_log = logging.getLogger("anydnn")


@dataclass(eq=False)
class Specialization:
    """A graph for some sizes of the inputs, and what runs it: an executable, or else NumPy."""

    exact: Mapping[str, int]
    arrangements: Sequence[object]
    graph: Graph
    results: Results
    executable: Executable | None
    weights_read: Mapping[str, Array]

    def changed_weight(self, store: WeightStore) -> str | None:
        for name, array in self.weights_read.items():
            if (now := store.contents(name)) is not array and now.tobytes() != array.tobytes():
                return f"the weight {name!r}, which is a parameter, has changed"
        return None

    def failed_guard(self, sizes: Mapping[str, int], arrangements: Sequence[object]) -> str | None:
        if arrangements != self.arrangements:
            return "an input has another rank, format or padding"
        for name, size in sizes.items():
            if size != self.exact.get(name, max(size, 1)):
                assumed = f"== {self.exact[name]}" if name in self.exact else ">= 1"
                return f"the guard {name} {assumed} failed"
        if self.executable:
            return self.executable.failed_guard(sizes)
        return "NumPy cannot check sizes that come from data" if self.graph.readings else None


class Call(NamedTuple):
    """A program, and the values that a call's shapes give its symbols."""

    program: Specialization
    sizes: Mapping[str, int]
    is_new: bool = False


Refusals = Sequence[tuple[Call, str]]
"""The calls that were tried on the inputs at hand, and the guard that stopped each in mid-run."""


@dataclass(eq=False)
class Family:
    """The programs of one variant."""

    inputs: Sequence[Port]
    build: Build
    programs: list[Specialization] = field(default_factory=list)
    """The one that ran last comes first."""
    calls: dict[object, Call] = field(default_factory=dict)
    """By the inputs' shapes, formats and padding."""
    compiled_for: set[frozenset[tuple[str, int]]] = field(default_factory=set)
    changing: set[str] = field(default_factory=set)


class Programs:
    """The first `exact_shapes` shapes of each variant have programs of their own."""

    def __init__(
        self,
        define: Define,
        device: Device,
        store: WeightStore,
        options: Options,
        building: Building,
        exact_shapes: int,
    ) -> None:
        self._define, self._device, self._store, self._options = define, device, store, options
        self._building, self._exact_shapes = building, exact_shapes
        self._families: OrderedDict[object, Family] = OrderedDict()

    def family(self, variant: object = None) -> Family:
        if (family := self._families.get(variant)) is None:
            if len(self._families) >= _MOST_VARIANTS:
                self._families.popitem(last=False)
            family = self._families[variant] = Family(*self._define(variant))
        self._families.move_to_end(variant)
        return family

    @property
    def nbytes(self) -> int:
        """Of the weights and variables that they hold on the device."""
        executables = (x.executable for family in self._families.values() for x in family.programs)
        held = {memory for x in executables if x for memory in x.fixed.values()}
        return sum(memory.nbytes for memory in held)

    def serving(self, family: Family, tensors: Tensors, refusals: Refusals = ()) -> Call:
        """`tensors` are in the order of the family's inputs."""
        forms = [_FORM(x.layout) if type(x) is DeviceArray else x.shape for x in tensors.values()]
        call = family.calls.get(key := tuple(forms))
        if call is None or refusals or call.program.changed_weight(self._store):
            call = self._search(family, tensors, refusals)
            if call.is_new or len(family.calls) >= _MOST_CALLS:
                family.calls = {}
            if not call.is_new:
                family.calls[key] = call
        if call.program is not next(iter(family.programs), None):
            others = [x for x in family.programs if x is not call.program]
            family.programs = [call.program, *others[: MOST_PROGRAMS - 1]]
        return call

    def _search(self, family: Family, tensors: Tensors, refusals: Refusals) -> Call:
        sizes = dimensions(family.inputs, tensors)
        layouts = [
            x.layout if isinstance(x, DeviceArray) else port.layout(x.shape)
            for port, x in zip(family.inputs, tensors.values(), strict=True)
        ]
        arrangements = list(map(_ARRANGEMENT, layouts))
        reasons = {call.program: reason for call, reason in refusals}
        for program in family.programs:
            reason = reasons.get(program) or program.failed_guard(sizes, arrangements)
            if not (reason := reason or program.changed_weight(self._store)):
                return Call(program, sizes)
            reasons[program] = reason
        # NumPy measures faster, but the last bits of its floats need not be the device's.
        ways = (_SHAPE_ARITHMETIC, -1)[sum(call.is_new for call, _ in refusals) :]
        if not ways:
            reason = refusals[-1][1]
            raise DeviceError(f"two runs on the same inputs gave different sizes: {reason}")
        why = "; ".join(dict.fromkeys(reasons.values())) or "the first call"
        _log.debug("compiling for %s: %s", sizes or "fixed shapes", why)
        return Call(self._compile(family, tensors, layouts, sizes, ways[0]), sizes, is_new=True)

    def _symbolic(self, family: Family, sizes: Mapping[str, int]) -> set[str]:
        """The dimensions that a new program leaves free."""
        if self._options.exact_shapes or self._device.kind == "reference":
            return set()
        family.compiled_for.add(frozenset(sizes.items()))
        if len(family.compiled_for) > self._exact_shapes:
            seen = (pair for earlier in family.compiled_for for pair in earlier)
            family.changing |= {name for name, size in seen if sizes.get(name, size) != size}
        return {name for name in family.changing if sizes.get(name)}

    @isolated
    def _compile(
        self,
        family: Family,
        tensors: Tensors,
        layouts: Sequence[Layout],
        sizes: Mapping[str, int],
        most_on_host: int,
    ) -> Specialization:
        scope, symbolic = Scope(), self._symbolic(family, sizes)
        named = {n: scope.symbol(n, size) if n in symbolic else size for n, size in sizes.items()}
        inputs = {}
        for port, layout in zip(family.inputs, layouts, strict=True):
            names = dimension_names(port, len(layout.shape))
            shape = tuple(named[n] if isinstance(n, str) else n for n in names)
            inputs[port.name] = Input(port.name, replace(layout, shape=shape))()
        trace = Trace(scope, lambda graph: self._measure(graph, family, tensors, most_on_host))
        graph = family.build(trace, inputs)
        check_node_names(self._options, trace.results)
        graph = with_chosen_outputs(graph, trace.results, self._options)
        graph = replace(graph, variables={name: self._store.layout(name) for name in graph.updates})
        is_compiled = self._device.kind != "reference"
        executable = self._building.executable(graph, trace.results) if is_compiled else None
        return Specialization(
            {name: size for name, size in sizes.items() if name not in symbolic},
            list(map(_ARRANGEMENT, layouts)),
            graph if executable else computed_wide(graph),
            trace.results,
            executable,
            {n: x for n, x in trace.weights_read.items() if n not in self._store.constants},
        )

    def _measure(self, graph: Graph, family: Family, tensors: Tensors, most_on_host: int) -> Array:
        """Runs the start of a graph, to learn a size on which the rest of it depends."""
        (value,) = graph.outputs.values()
        nodes = in_order([value], lambda node: node.expansion or node.operands)
        is_small = all(present(x.size) <= most_on_host for node in nodes for x in node.results)
        is_small &= not any(isinstance(node.op, Custom) for node in nodes)
        with graph.scope.forgetting_guards():
            # Only the compiler knows where it rounds to 16 bits.
            if (is_small and not has_halves(nodes)) or self._device.kind == "reference":
                (value,) = computed_wide(graph).outputs.values()
                contents = leaf_contents(tensors, self._store.contents)
                return evaluate([value], contents)[0]
            run = Run(dict(graph.scope.values), uploaded(family.inputs, tensors, self._device))
            if reason := self._building.executable(graph, {}).run(run):
                raise DeviceError(f"two runs on the same inputs gave different sizes: {reason}")
        return run.outputs.popitem()[1].numpy()

"""What can be told of a run, and the options that name nodes: outputs, kernels and types."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import numpy as np

from anydnn.errors import InputError
from anydnn.expr.size import Scope
from anydnn.graph.control import Cond, Loop
from anydnn.graph.leaves import Constant, Variable
from anydnn.graph.node import Node, Value, in_order
from anydnn.graph.trace import Graph
from anydnn.network.executable import Executable
from anydnn.network.feed import Tensors
from anydnn.network.options import Options
from anydnn.network.run import Timings
from anydnn.program import Program
from anydnn.program.description import describe
from anydnn.program.plan import plan
from anydnn.tensor.dtype import Array

if TYPE_CHECKING:
    from anydnn.compiler.description import Results

KEPT = "\0value of "
"""Starts the names of the outputs that `debug` adds."""
NO_VALUES = "no values were kept: pass debug=True, then run"
NO_PROFILE = "there is no profile: pass profile=True, then run"


@dataclass
class Inspection:
    """A program, and what a run of it left behind."""

    graph: Graph | None
    results: Results
    executable: Executable | None
    sizes: Mapping[str, int] = field(default_factory=dict)
    timings: Timings | None = None
    kept: Tensors | None = None

    def describe(self) -> list[dict[str, Any]]:
        if self.executable:
            return describe(self.executable.program.nodes, self._scope(self.executable.program))
        from anydnn.compiler.description import Implementation, described

        assert self.graph
        labels = (node.label for node in self.graph.nodes() if node.label)
        implementations = dict.fromkeys(labels, Implementation("reference"))
        return describe(described(self.results, self.graph, implementations), self.graph.scope)

    def _scope(self, program: Program) -> Scope:
        return Scope({**program.planned_for, **self.sizes})

    def plan(self) -> dict[str, Any]:
        if self.executable is None:
            raise InputError("the reference device has no kernels and no memory plan")
        return plan(self.executable.program, self._scope(self.executable.program))

    def values(self) -> dict[str, Array]:
        if self.kept is None:
            raise InputError(NO_VALUES)
        return {name.removeprefix(KEPT): np.asarray(x) for name, x in self.kept.items()}

    def profile(self) -> list[dict[str, Any]]:
        if self.timings is None:
            raise InputError(NO_PROFILE)
        return [
            {"kernel": kernel.source.template, "nodes": list(kernel.nodes), "seconds": seconds}
            for kernel, seconds in self.timings
        ]


def _by_id(results: Results) -> Iterator[tuple[str, Value]]:
    """A node's first result goes by its id, and the others by `id[1]`, `id[2]` and so on."""
    for label, values in results.items():
        for position, value in enumerate(values):
            yield f"{label.id}[{position}]" if position else label.id, value


def _unknown(option: str, name: str, known: Collection[str]) -> InputError:
    near = difflib.get_close_matches(name, known, 3)
    hint = f"the nearest are {near}" if near else "`describe()` lists them"
    return InputError(f"{option}: there is no node {name!r}; {hint}")


def _always_computed(node: Node) -> Sequence[Value]:
    if isinstance(node.op, Loop | Cond):
        return node.op.eager_operands(node)
    return (*node.operands, *node.expansion)


def check_node_names(options: Options, results: Results) -> None:
    from anydnn.kernels.selector import FAMILIES

    ids = {label.id for label in results}
    for name in options.kernels:
        if name not in FAMILIES and name.removesuffix(":grad") not in ids:
            raise _unknown("kernels", name, [*ids, *FAMILIES])
    for pattern in options.keep_float32:
        if pattern not in ids and not any(fnmatchcase(name, pattern) for name in ids):
            raise _unknown("keep_float32", pattern, ids)


def with_chosen_outputs(graph: Graph, results: Results, options: Options) -> Graph:
    if options.outputs is None and not options.debug:
        return graph
    values = dict(_by_id(results))
    if options.outputs is not None:
        known = {**values, **graph.outputs}
        for name in options.outputs:
            if name not in known:
                raise _unknown("outputs", name, known)
            if known[name].node.loops:
                raise InputError(f"outputs: {name!r} lies in a loop, which must return it")
        graph = replace(graph, outputs={name: known[name] for name in options.outputs})
    if options.debug:
        computed = set(in_order(graph.roots, _always_computed))
        kept = {
            KEPT + name: x
            for name, x in values.items()
            if x.node in computed and not x.node.loops and not isinstance(x.op, Constant | Variable)
        }
        graph = replace(graph, outputs={**graph.outputs, **kept})
    return graph

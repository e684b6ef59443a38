"""Reverse-mode differentiation, from graph to graph."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from anydnn.errors import ShapeError, UnsupportedError
from anydnn.graph import compute, movement
from anydnn.graph.ambient import isolated
from anydnn.graph.control import Carried, Cond, Loop, loop
from anydnn.graph.custom import Custom
from anydnn.graph.gradients import core_gradients, unbroadcast, zeros_like
from anydnn.graph.leaves import constant
from anydnn.graph.node import Label, Node, Value, current_label, in_written_order, labelled
from anydnn.graph.primitive import Call, primitive
from anydnn.tensor.dtype import is_float

Pairs = Iterable[tuple[Value, "Value | None"]]
"""Values, each with a contribution to its gradient."""


def _has_own_rule(node: Node) -> bool:
    return isinstance(node.op, Call) and node.op.primitive.gradient is not None


class _Backward:
    """One sweep from some values back to others. It does not look behind `boundary`."""

    def __init__(
        self, seeds: Pairs, wrt: Sequence[Value], boundary: Collection[Value] = ()
    ) -> None:
        self.seeds = [(value, seed) for value, seed in seeds if seed is not None]
        self.wrt, self.boundary = wrt, {value.node for value in boundary}
        self.order = in_written_order((value for value, _ in self.seeds), self._needs)
        self.depends = set(wrt)
        for node in self.order:
            if not self.depends.isdisjoint(self._needs(node)):
                self.depends.update(value for value in node.results if is_float(value.dtype))
        self.totals: dict[Value, Value] = {}
        self._labels: dict[Label | None, Label] = {}

    def _needs(self, node: Node) -> Sequence[Value]:
        if node in self.boundary:
            return ()
        if isinstance(node.op, Loop):
            return node.op.eager_operands(node)
        return node.operands if _has_own_rule(node) else node.expansion or node.operands

    def run(self) -> list[Value | None]:
        self._add(self.seeds)
        for node in reversed(self.order):
            if not self.depends.isdisjoint(self._needs(node)):
                grads = [self.totals.get(value) for value in node.results]
                if any(g is not None for g in grads):
                    with labelled(self._label(node)):
                        self._add(self._through(node, grads))
        return [self.totals.get(value) for value in self.wrt]

    def _label(self, node: Node) -> Label:
        """A label for each forward node's gradient, which keeps the kernels in reverse order."""
        if node.label not in self._labels:
            name, kind = (node.label.id, node.label.type) if node.label else ("", "data")
            outer = current_label.get()
            self._labels[node.label] = Label(
                f"{name}:grad", f"{kind}_grad", within=outer and outer.written
            )
        return self._labels[node.label]

    def _add(self, contributions: Pairs) -> None:
        for value, g in contributions:
            if g is not None and value in self.depends:
                g = movement.broadcast(g, movement.broadcast_shapes(g.shape, value.shape))
                g = compute.cast(unbroadcast(g, value.shape), value.dtype)
                self.totals[value] = self.totals[value] + g if value in self.totals else g

    def _through(self, node: Node, grads: Sequence[Value | None]) -> Pairs:
        op = node.op
        if isinstance(op, Call) and op.primitive.gradient is not None:
            arguments = op.arguments(node.operands)
            g, result = (grads[0], node.results[0]) if len(grads) == 1 else (grads, node.results)
            by_name = op.primitive.gradient(g, result, **arguments)
            return [
                (arguments[name], g) for name, g in by_name.items() if arguments[name] is not None
            ]
        if isinstance(op, Call):
            return zip(node.expansion, grads, strict=True)
        if isinstance(op, Custom):
            found = op.gradients(node, _or_zeros(grads, node.results))
            return zip(node.operands, found, strict=True)
        if isinstance(op, Cond):
            return self._through_cond(node, op, grads)
        if isinstance(op, Loop):
            return self._through_loop(node, op, grads)
        assert grads[0] is not None
        return zip(node.operands, core_gradients(node, grads[0]), strict=True)

    def _through_cond(self, node: Node, op: Cond, grads: Sequence[Value | None]) -> Pairs:
        """A branch's backward pass runs only if the branch did: the other may hold NaNs."""
        users: dict[Node, set[Node | None]] = defaultdict(set)
        for user in self.order:
            for value in self._needs(user):
                users[value.node].add(user)
        for value in (*self.wrt, *(value for value, _ in self.seeds), node.operands[0]):
            users[value.node].add(None)
        private = {node}
        for candidate in reversed(self.order):
            if self._needs(candidate) and users[candidate] <= private:
                private.add(candidate)
        used = (value for user in self.order if user in private for value in self._needs(user))
        outer = list(dict.fromkeys(value for value in used if value.node not in private))
        wanted = [value for value in outer if value in self.depends]
        sides = [
            _or_zeros(_Backward(zip(branch, grads, strict=True), wanted, outer).run(), wanted)
            for branch in op.branches(node.operands)
        ]
        return zip(wanted, op.apply(node.operands[0], *sides[0], *sides[1]), strict=True)

    def _through_loop(self, node: Node, op: Loop, grads: Sequence[Value | None]) -> Pairs:
        """Records what each step was handed, then takes the steps again in reverse."""
        if op.resizing:
            raise UnsupportedError(f"{node.label}: a loop that carries sizes has no gradient")
        initial, following, _ = op.split(node.operands)
        handed = [Carried(op.loop, n, x.shape, x.dtype)() for n, x in enumerate(initial, 1)]
        recorded = op.apply(*initial, *following, *handed)
        floats = [n for n, x in enumerate(initial) if is_float(x.dtype)]
        outer = op.read_by_body(node)
        wanted = [x for x in outer if x in self.depends]
        histories, of_outputs = recorded[op.carried :], grads[op.carried :]
        row = compute.Gather(0)

        def step_back(reversed_step: Value, *carried: Value) -> tuple[list[Value], list[Value]]:
            """Carries the gradient of each carried float, then the sums for the outer values."""
            step = op.count - 1 - reversed_step
            of_floats, sums = carried[: len(floats)], carried[len(floats) :]
            state = [step, *(row(history, step) for history in histories)]
            again = _with_state(node, op, state)
            seeds = [(again[n], g) for n, g in zip(floats, of_floats, strict=True)]
            stacked = zip(again[op.carried :], of_outputs, strict=True)
            seeds += [(x, row(g, step)) for x, g in stacked if g is not None]
            wrt = [*(state[n + 1] for n in floats), *wanted]
            found = _or_zeros(_Backward(seeds, wrt, [*state, *outer]).run(), wrt)
            later = [*found[: len(floats)], *map(operator.add, sums, found[len(floats) :])]
            if op.until is not None:  # the last carried value counts the steps that were taken
                was_taken = step < recorded[op.carried - 1]
                later = list(map(partial(compute.select, was_taken), later, carried))
            return later, []

        starts = [initial[n] for n in floats]
        seeds = [*_or_zeros([grads[n] for n in floats], starts), *map(zeros_like, wanted)]
        return zip([*starts, *wanted], loop(op.count, step_back, seeds)[0], strict=True)


def _or_zeros(grads: Sequence[Value | None], values: Sequence[Value]) -> list[Value]:
    return [zeros_like(value) if g is None else g for g, value in zip(grads, values, strict=True)]


def _with_state(node: Node, op: Loop, state: Sequence[Value]) -> list[Value]:
    """A loop's body once more, on other values for the step's number and what is carried."""
    copies: dict[Value, Value] = {}
    for inner in op.body(node):
        if isinstance(inner.op, Carried) and inner.op.loop is op.loop:
            copies[inner.results[0]] = state[inner.op.position]
        elif op.loop in inner.loops:
            results = inner.op.apply(*(copies.get(x, x) for x in inner.operands))
            copies.update(zip(inner.results, results, strict=True))
    return [copies.get(x, x) for x in node.operands[op.carried :]]


@isolated
def gradients(loss: Value, wrt: Sequence[Value]) -> list[Value | None]:
    """For use while a graph is built: each value's gradient, or None if the loss is free of it."""
    if loss.size != 1 or not is_float(loss.dtype):
        raise ShapeError(f"the loss must be one float, but it is {loss.dtype} {loss.shape}")
    for value in wrt:
        if not is_float(value.dtype):
            raise ShapeError(f"only floats have gradients, but {value} is asked for one")
    with labelled(current_label.get() or Label("grad", "grad")):
        seed = movement.broadcast(constant(1, loss.dtype), loss.shape)
        return _Backward([(loss, seed)], wrt).run()


def pull_back(
    function: Callable[..., Value], operands: Sequence[Value], gradient: Value
) -> list[Value]:
    """The gradients of `function`'s operands, given that of its result."""
    # Each operand gets a node of its own, since one may be the same as another or depend on it.
    own = [movement.Reshape(x.shape)(x) for x in operands]
    return _or_zeros(_Backward([(function(*own), gradient)], own, own).run(), own)


@primitive
def grad(loss: Value, wrt: Sequence[Value]) -> tuple[Value, ...]:
    """The gradients of a one-element loss with respect to inputs, variables or any values."""
    if not wrt:
        raise ShapeError("there is nothing to differentiate with respect to")
    return tuple(_or_zeros(gradients(loss, wrt), wrt))

"""The graphs that a Trainer runs.

A step is normally one of them, `step`. Where gradients are summed first, over batches or over
processes, it is `gather` for each batch and then `apply`.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from anydnn import ops
from anydnn.errors import ModelError
from anydnn.expr.size import Size
from anydnn.graph.autodiff import gradients
from anydnn.graph.compute import cast, require, widen
from anydnn.graph.leaves import Variable, constant
from anydnn.graph.node import Label, Value, in_order
from anydnn.graph.trace import Graph, Trace
from anydnn.network.keys import Keyed, digest_of
from anydnn.ops.random import mixed
from anydnn.target import Kind
from anydnn.tensor import dtype as dtypes
from anydnn.train import checks
from anydnn.train.forward import Forward
from anydnn.train.objective import Objective
from anydnn.train.optimizers import Optimizer, Rule
from anydnn.train.state import State
from anydnn.train.tally import TALLY

LEARNING_RATE = "the learning rate"
GATHERED = "the batches gathered"

_FIRST_SCALE, _HIGHEST_SCALE = 2.0**12, 2.0**24
_STEPS_TO_DOUBLE_THE_SCALE = 1000

Updates = dict[str, Value]


@dataclass(frozen=True, eq=False)
class Graphs:
    forward: Forward
    objective: Objective
    optimizer: Optimizer
    state: State
    clip_norm: float | None
    scales_loss: bool
    """Whether gradients pass through float16, in which they would underflow."""
    dropout: bool
    rank: int
    device_kind: Kind
    checks_updates: bool = False
    """Whether the next weights are first computed on trial, because they could overflow."""

    def add_state(self, seed: int) -> None:
        self.state.add("updates", np.zeros((), np.int64))
        self.state.add("random", np.array([seed, 0], np.uint64))
        if self.scales_loss:
            self.state.add("loss scale", np.array(_FIRST_SCALE, np.float32))
            self.state.add("steps at this scale", np.zeros((), np.int32))
        for name in self.forward.weights:
            is_narrow = self.state.store.layout(name).dtype in dtypes.HALVES
            for role in (*self.optimizer.moments, *["master"] * is_narrow):
                self.state.add_beside(name, role)

    def add_sums(self) -> None:
        """What `gather` fills and `apply` empties."""
        if "terms" not in self.state.names:
            for name in self.forward.weights:
                self.state.add_beside(name, "sum")
            self.state.add("terms", np.zeros(len(self.forward.weights), np.float32))

    @property
    def sums(self) -> list[str]:
        """Their names in the store, once they are there."""
        keys = ["terms", *(self.state.key(name, "sum") for name in self.forward.weights)]
        return [self.state.names[key] for key in keys if key in self.state.names]

    def key(self, method: Callable[..., Graph]) -> str:
        """A digest of all that one of the methods below reads. The rate is an input."""
        layouts = [(name, self.state.store.layout(name)) for name in self.state.names.values()]
        optimizer = type(self.optimizer), vars(self.optimizer) | {"lr": None}
        parts = {"state": layouts, "optimizer": optimizer, "forward": self.forward.key()}
        return digest_of([method, vars(self) | parts])

    def step(self, trace: Trace, inputs: Mapping[str, Value]) -> Graph:
        outputs, grads, updates = self._differentiate(trace, inputs)
        lr = inputs[LEARNING_RATE]
        if not self._needs_norm:
            outputs, grads = self._checked(trace, outputs, self._tried(trace, grads, lr))
        following, is_finite = self._update(trace, grads, lr, {})
        with trace.node(Label("tally", "optimizer")):
            updates[self.state.names[TALLY]] = self.state[TALLY] + constant([1, 0], np.int64)
            statistics = {name: updates[name] for name in self.forward.statistics}
            updates |= self._only_if(is_finite, statistics)
        return trace.finish(_with_checked_loss(trace, outputs), updates | following)

    def gather(self, trace: Trace, inputs: Mapping[str, Value]) -> Graph:
        outputs, grads, updates = self._differentiate(trace, inputs)
        if not self.scales_loss:  # An overflow has to reach `apply`, which lowers the scale.
            outputs, grads = self._checked(trace, outputs, grads)
        names, terms = self.state.names, outputs["terms"]
        for name, grad in grads.items():
            with trace.node(Label(f"{name}:sum", "accumulate")):
                key = self.state.key(name, "sum")
                updates[names[key]] = self.state[key] + grad * terms
                # Otherwise the weight would count as fixed, and be prepared on the host each step.
                updates[name] = self.state.store.variable(name)
        with trace.node(Label("terms", "accumulate")):
            reached = constant([name in grads for name in self.forward.weights], np.float32)
            updates[names["terms"]] = self.state["terms"] + reached * terms
            updates[names[TALLY]] = self.state[TALLY] + constant([0, 1], np.int64)
        return trace.finish(_with_checked_loss(trace, outputs), updates)

    def apply(self, trace: Trace, inputs: Mapping[str, Value]) -> Graph:
        """If a batch that the host counted has met a fault, the others wait for another one."""
        with trace.node(Label("mean gradient", "accumulate")):
            terms, *sums = map(self.state.store.variable, self.sums)
            tally = self.state[TALLY]
            is_due = tally[1] >= inputs[GATHERED]
            emptied = {
                n: ops.zeros(x.shape, x.dtype)
                for n, x in zip(self.sums, [terms, *sums], strict=True)
            }
            emptied[self.state.names[TALLY]] = (tally + 1) * constant([1, 0], np.int64)
            emptied = self._only_if(is_due, emptied)
            count = ops.maximum(ops.max(terms), 1.0)
            grads = {name: x / count for name, x in zip(self.forward.weights, sums, strict=True)}
            reached = {name: is_due & (terms[n] > 0) for n, name in enumerate(self.forward.weights)}
        updates, _ = self._update(trace, grads, inputs[LEARNING_RATE], reached, is_due)
        return trace.finish({"applied": is_due}, emptied | updates)

    def evaluate(self, trace: Trace, inputs: Mapping[str, Value]) -> Graph:
        outputs = self.forward.build(trace, inputs, training=False).outputs
        with trace.node(Label("loss", "loss")):
            results = self._loss(outputs, inputs)
            if (correct := self.objective.correct(outputs, inputs)) is not None:
                results["correct"] = correct
        return trace.finish(results)

    def _loss(self, outputs: Mapping[str, Value], inputs: Mapping[str, Value]) -> dict[str, Value]:
        shapes = (inputs[port.name].shape for port in self.forward.inputs)
        batch: Size = next((shape[0] for shape in shapes if shape), 1)
        loss = self.objective.of(outputs, inputs)
        return {"loss": loss, "terms": self.objective.terms(outputs, inputs, batch)}

    def _differentiate(
        self, trace: Trace, inputs: Mapping[str, Value]
    ) -> tuple[dict[str, Value], dict[str, Value], Updates]:
        """The step's outputs, the gradients times the loss scale, and the pass's own updates."""
        with trace.node(Label("random key", "random")):
            random = self.state["random"]
            key = mixed(mixed(random[0], random[1]), constant(self.rank))
            advanced = {self.state.names["random"]: random + constant([0, 1], np.uint64)}
        if self.dropout:
            trace.dropout_keys = (mixed(key, constant(draw)) for draw in itertools.count())
        forward = self.forward.build(trace, inputs, training=True)
        with trace.node(Label("loss", "loss")):
            outputs = self._loss(forward.outputs, inputs)
            loss = outputs["loss"]
            scaled = loss * self.state["loss scale"] if self.scales_loss else loss
        with trace.active():
            grads = _gradients_by_name(trace, scaled, self.forward.weights)
        if not grads:
            raise ModelError("the loss depends on none of the weights that are being trained")
        updates = {**forward.updates, **advanced}
        # A variance that overflows leaves the loss and the gradients finite.
        with trace.node(Label("statistics", "check")):
            for name in self.forward.statistics:
                is_sound = checks.stays_finite(self.state.store.variable(name), updates[name])
                format = self.state.store.layout(name).format
                updates[name] = checks.stored_if(
                    is_sound, updates[name], format, checks.STATISTIC_FAULT
                )
        return outputs, grads, updates

    def _checked(
        self, trace: Trace, outputs: Mapping[str, Value], grads: Mapping[str, Value]
    ) -> tuple[dict[str, Value], dict[str, Value]]:
        """The same values, and a fault if a gradient is not sound."""
        loss, stored, verdicts = outputs["loss"], {}, []
        # They share a label, and so a fault's number: otherwise no two layers would share kernels.
        with trace.node(Label("gradients", "check")):
            for name, grad in grads.items():
                is_large = int(grad.size) >= checks.worth_bounding(self.device_kind)
                if is_large and (factors := checks.Factors.of(grad)):
                    verdicts.append(factors.is_sound())
                else:
                    is_sound = abs(grad) < checks.largest_gradient(grad.dtype)
                    format = self.state.store.layout(name).format
                    stored[name] = checks.stored_if(is_sound, grad, format, checks.GRADIENT_FAULT)
            if verdicts:
                loss = loss + require(reduce(ops.logical_and, verdicts), checks.GRADIENT_FAULT)
        if stored:
            with trace.node(Label("checked gradients", "check")):
                one = checks.one_after(stored.values())
                stored = {name: grad * one for name, grad in stored.items()}
        return {**outputs, "loss": loss}, {**grads, **stored}

    def _update(
        self,
        trace: Trace,
        grads: Mapping[str, Value],
        lr: Value,
        reached: Mapping[str, Value],
        is_due: Value | None = None,
    ) -> tuple[Updates, Value | None]:
        """The next weights and optimiser state, and with a scale, whether no gradient overflowed.

        A weight stays where `reached` has a false, and the rest unless it `is_due`.
        """
        # The trial joins the gradients' own check, if there is one and it needs no norm from that.
        is_tried_early = self.clip_norm is None and (self.scales_loss or is_due is None)
        summed = grads
        if is_tried_early and self.scales_loss:
            summed = self._tried(trace, grads, lr, reached, self.state["loss scale"])
        with trace.node(Label("optimizer", "optimizer")):
            factor, is_finite = self._gradient_factor(list(summed.values()))
            done = self.state["updates"]
            rule = self.optimizer.rule(lr, cast(done + 1, lr.dtype))
            updates = self._only_if(is_finite, {self.state.names["updates"]: done + 1})
            if is_finite is not None:
                updates |= self._next_scale(is_finite)
            updates = self._only_if(is_due, updates)

        if self.checks_updates and not is_tried_early:
            with trace.node(Label("updates", "check")):
                scaled = {n: x if factor is None else x * factor for n, x in grads.items()}
            tried = self._tried(trace, scaled, lr, reached, are_checked=self._needs_norm)
            with trace.node(Label("updates", "check")):
                layout = self.state.store.layout
                grads = {name: checks.stored(x, layout(name).format) for name, x in tried.items()}
                factor = checks.one_after(grads.values())
        for name, grad in grads.items():
            with trace.node(Label(f"{name}:update", "update")):
                own = self._next_weight(rule, name, grad if factor is None else grad * factor)
                updates |= self._only_if(reached.get(name), self._only_if(is_finite, own))
        return updates, is_finite

    def _tried(
        self,
        trace: Trace,
        grads: Mapping[str, Value],
        lr: Value,
        reached: Mapping[str, Value] = {},
        scale: Value | None = None,
        are_checked: bool = True,
    ) -> Mapping[str, Value]:
        """The same gradients. Whatever computes one also faults if its update would overflow."""
        if not self.checks_updates:
            return grads
        tried, variable = {}, self.state.store.variable
        with trace.node(Label("updates", "check")):
            rule = self.optimizer.rule(lr, cast(self.state["updates"] + 1, lr.dtype))
            for name, grad in grads.items():
                true = grad if scale is None else grad * (1.0 / scale)
                trial = self._next_weight(rule, name, true, is_trial=True).items()
                is_sound = reduce(
                    ops.logical_and, (checks.stays_finite(variable(n), x) for n, x in trial)
                )
                if are_checked:  # One that fails its own check is to blame, not its update.
                    is_sound |= ~(abs(true) < checks.largest_gradient(true.dtype))
                if name in reached:
                    is_sound |= ~reached[name]
                tried[name] = grad + cast(require(is_sound, checks.UPDATE_FAULT), grad.dtype)
        return tried

    def _only_if(self, condition: Value | None, updates: Updates) -> Updates:
        if condition is None:
            return updates
        variable = self.state.store.variable
        return {name: ops.where(condition, x, variable(name)) for name, x in updates.items()}

    @property
    def _needs_norm(self) -> bool:
        """The norm of all gradients then serves as their check."""
        return self.scales_loss or self.clip_norm is not None

    def _gradient_factor(self, grads: Sequence[Value]) -> tuple[Value | None, Value | None]:
        """What unscales and clips the gradients, and with a scale, whether none overflowed."""
        if not self._needs_norm:
            return None, None
        unscale = 1.0 / self.state["loss scale"] if self.scales_loss else constant(1.0)
        norm = ops.sqrt(reduce(ops.add, (ops.sum(ops.square(grad * unscale)) for grad in grads)))
        factor, is_finite = unscale, norm < checks.largest_gradient(norm.dtype)
        if self.clip_norm is not None:
            factor = factor * ops.minimum(self.clip_norm / (norm + 1e-6), 1.0)
        if self.scales_loss:
            return factor, is_finite
        return factor + require(is_finite, checks.GRADIENT_FAULT), None

    def _next_scale(self, is_finite: Value) -> Updates:
        scale, steps = self.state["loss scale"], self.state["steps at this scale"] + 1
        is_due = steps >= _STEPS_TO_DOUBLE_THE_SCALE
        grown = ops.where(is_due, ops.minimum(scale * 2, _HIGHEST_SCALE), scale)
        # With no scale left to blame, skipping steps would only hide the fault.
        steps = steps + require(is_finite | (scale > 2.0**-10), checks.GRADIENT_FAULT)
        return {
            self.state.names["loss scale"]: ops.where(is_finite, grown, scale / 2),
            self.state.names["steps at this scale"]: ops.where(is_finite & ~is_due, steps, 0),
        }

    def _next_weight(self, rule: Rule, name: str, grad: Value, is_trial: bool = False) -> Updates:
        store, names = self.state.store, self.state.names
        weight = exact = store.variable(name)
        master = names.get(self.state.key(name, "master"))
        # Under such a rule no moment overflows, and a weight moves as its master does.
        is_tame = is_trial and self.optimizer.reach(0) < checks.harmless_change(dtypes.float32)
        if master and is_tame:
            master, exact = None, widen(weight)
        if master:  # It counts only while it rounds to the weight, which a user may overwrite.
            kept = store.variable(master)
            exact = ops.where(cast(kept, weight.dtype) == weight, kept, widen(weight))
        moments = [names[self.state.key(name, role)] for role in self.optimizer.moments]
        following, *rest = rule(exact, grad, [store.variable(moment) for moment in moments])
        if weight.dtype == dtypes.float16 and not is_trial:
            # Changes that the largest weight would lose in rounding could add up in its master.
            following = ops.where(abs(following) > dtypes.LARGEST[weight.dtype], exact, following)
        values = {name: following} | ({} if is_tame else dict(zip(moments, rest, strict=True)))
        values |= {master: following} if master else {}
        if is_trial:
            return values
        return {n: cast(value, store.layout(n).dtype) for n, value in values.items()}


def keyed(method: Any) -> Keyed:
    """For a bound method of Graphs. A step borrows no program, so that a resumed run is exact."""
    return Keyed(method, partial(method.__self__.key, method.__func__), borrows=False)


def _with_checked_loss(trace: Trace, outputs: Mapping[str, Value]) -> dict[str, Value]:
    """Of several faults, the last to be compiled is reported, and this one causes the others."""
    with trace.node(Label("loss", "loss")):
        loss = outputs["loss"].reshape(1)  # A single number would be compiled as early as it can.
        loss = loss + require(ops.isfinite(loss), checks.LOSS_FAULT)
        return {**outputs, "loss": loss.reshape(())}


def _gradients_by_name(trace: Trace, loss: Value, names: Sequence[str]) -> dict[str, Value]:
    """In the order of the backward pass, without the weights that the loss does not depend on."""
    wanted = set(names)
    leaves = {
        node.results[0]: node.op.name
        for node in reversed(in_order([loss]))
        if isinstance(node.op, Variable) and node.op.name in wanted
    }
    parts = defaultdict(list)
    for name, grad in zip(leaves.values(), gradients(loss, list(leaves)), strict=True):
        if grad is not None:
            parts[name].append(grad)
    with trace.node(Label("gradients", "gradients")):
        return {name: reduce(ops.add, map(widen, grads)) for name, grads in parts.items()}

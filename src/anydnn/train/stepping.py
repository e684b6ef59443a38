"""Takes steps, so that each happens wholly or not at all, and is counted only if it happened.

Every change is an `attempt` of the weight store: whatever exception cuts it short, the store's next
user first runs the repair that is given with it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anydnn.errors import InputError
from anydnn.graph.topology import Port
from anydnn.network.feed import Tensor
from anydnn.network.programs import Build
from anydnn.network.run import Receipt
from anydnn.network.runner import Runner
from anydnn.runtime import DeviceArray, to_device
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType
from anydnn.train import checks
from anydnn.train.checkpoint import Progress
from anydnn.train.graphs import GATHERED, LEARNING_RATE, Graphs
from anydnn.train.loss import Loss
from anydnn.train.ranks import Ranks
from anydnn.train.tally import Tally

Feed = Mapping[str, Tensor]


def variant_name(variant: tuple[Sequence[Port], Any]) -> str:
    """What a checkpoint calls one of a Trainer's graphs."""
    ports, build = variant
    return f"{build.__name__}{', checked' * build.__self__.checks_updates} {list(ports)}"


class Stepper:
    """Its callers have their turn at the store."""

    def __init__(self, graphs: Graphs, runner: Runner, ranks: Ranks, floats: DType) -> None:
        self._graphs, self._cautious_graphs = graphs, replace(graphs, checks_updates=True)
        self._runner, self._ranks, self._device, self._floats = runner, ranks, runner.device, floats
        self._forward, self._state, self._store = graphs.forward, graphs.state, graphs.state.store
        types = {self._store.layout(name).dtype for name in self._forward.weights}
        self._harmless_change = min(map(checks.harmless_change, types))
        self._progress, self._tally = Progress(), Tally(self._state)
        self._numbers: dict[str, tuple[float, DeviceArray]] = {}

    def run(self, build: Build, feed: Feed, receipt: Receipt | None = None) -> dict[str, Any]:
        """Queues a graph on a checked feed, and gives its outputs as device arrays."""
        inputs = {port.name: port for port in self._forward.inputs}
        ports = tuple(inputs.get(name) or self._port(name, feed) for name in feed)
        return self._runner.queue(feed, (ports, build), receipt)

    def _port(self, name: str, feed: Feed) -> Port:
        """A target's axes share the names of the first input's, where their sizes agree."""
        shape: list[int | str | None] = [None] * len(feed[name].shape)
        first = next(iter(self._forward.inputs), None)
        if first and first.shape and first.name in feed:
            sizes = zip(first.shape, feed[first.name].shape, feed[name].shape, strict=False)
            for axis, (declared, given, own) in enumerate(sizes):
                shape[axis] = declared if given == own else None
        return Port(name, feed[name].dtype, tuple(shape))

    def progress(self) -> Progress:
        if self._tally.has_met_a_fault:
            self._store.wholly(self._catch_up)
        return self._progress

    def set_progress(self, progress: Progress) -> None:
        self._tally.set(progress)
        self._progress = progress

    def step(self, parts: Sequence[Feed], accumulate: int, receipt: Receipt) -> Loss:
        """`receipt` holds the loss's parts from the moment that the batch counts."""
        progress = self.progress()
        is_due = progress.gathered + 1 >= accumulate
        lr = self._graphs.optimizer.lr_at(progress.steps) if is_due else None
        is_one_run = len(parts) == self._ranks.size == 1
        if is_one_run and lr is not None and not progress.gathered:
            self._store.attempt(lambda: self._update(lr, parts[0], receipt), self._recover)
            return Loss(receipt)
        self._graphs.add_sums()
        if is_one_run:
            return self._gather(parts[0], lr, receipt)
        return self._gather_in_parts(parts, lr, receipt)

    def flush(self) -> None:
        if (progress := self.progress()).gathered:
            lr = self._graphs.optimizer.lr_at(progress.steps)
            self._store.attempt(lambda: self._apply(lr), self._recover)

    def _gather(self, batch: Feed, lr: float | None, receipt: Receipt) -> Loss:
        """With a rate, the batch is the last of its step."""
        is_refused = False

        def gather() -> Loss:
            nonlocal is_refused
            outputs = self.run(self._graphs.gather, batch, receipt)
            self._tally.watch(outputs)
            self._progress.gathered += 1
            try:
                return Loss([outputs | ({} if lr is None else self._apply(lr))])
            except InputError:
                is_refused = True
                raise

        def finish() -> None:
            self._recover()
            if receipt and lr is not None and self._progress.gathered and not is_refused:
                self._apply(lr)

        return self._store.attempt(gather, finish)

    def _gather_in_parts(self, parts: Sequence[Feed], lr: float | None, receipt: Receipt) -> Loss:
        """A batch that takes several runs, here or on other ranks. A fault in one undoes all."""
        progress, ranks = self._progress, self._ranks
        steps, sums = progress.steps, self._graphs.sums if progress.gathered else []
        changing = [*self._forward.statistics, self._state.names["random"], self._tally.name]
        write_back = self._state.remember([*changing, *sums], self._device)

        def gather() -> Loss:
            with ranks.together():
                loss = Loss([self.run(self._graphs.gather, part) for part in parts])
                totals = loss.totals()
            total, terms = ranks.sum(totals)
            progress.gathered += 1
            self._tally.set(progress)
            receipt.append({"loss": total / max(terms, 1), "terms": terms})
            if lr is not None:
                np.asarray(self._apply(lr)["applied"])
            return Loss(receipt)

        def undo() -> None:
            for doubt in self._store.doubts():  # An interrupt may have come before the wait.
                doubt.word.dismiss()
            if self._tally.steps_taken() == steps:
                receipt.clear()
                write_back()
                if not sums:
                    self.clear_sums()
            self._recover()

        return self._store.attempt(gather, undo)

    def _apply(self, lr: float) -> dict[str, Any]:
        ranks = self._ranks
        ranks.sum_variables(self._store, self._graphs.sums)
        ranks.sum_variables(self._store, self._forward.statistics, 1 / ranks.size)
        try:
            outputs = self._update(lr, None, None)
            if ranks.size > 1:  # All must learn of a fault at the same call.
                np.asarray(outputs["applied"])
        except InputError:
            self.keep_sums_once()
            raise
        return outputs

    def _update(self, lr: float, batch: Feed | None, receipt: Receipt | None) -> dict[str, Any]:
        """Queues the optimiser's step, on a batch or else on the accumulated gradients."""
        progress = self._progress
        is_harmless = self._graphs.optimizer.reach(lr) < self._harmless_change
        graphs = self._graphs if is_harmless else self._cautious_graphs
        lr = lr if lr <= float(np.finfo(self._floats).max) else math.inf
        feed = batch or self._number(GATHERED, progress.gathered, dtypes.int64)
        feed = {**feed, **self._number(LEARNING_RATE, lr, self._floats)}
        outputs = self.run(graphs.step if batch else graphs.apply, feed, receipt)
        self._tally.watch(outputs)
        progress.steps, progress.gathered = progress.steps + 1, 0
        self._forward.weights_changed()
        return outputs

    def _number(self, name: str, number: float, dtype: DType) -> dict[str, DeviceArray]:
        """An input of one number. It is uploaded only when it changes."""
        if name not in self._numbers or self._numbers[name][0] != number:
            self._numbers[name] = number, to_device(np.array(number, dtype), self._device)
        return {name: self._numbers[name][1]}

    def _recover(self) -> None:
        """After an exception, which may have come before or after a run was queued."""
        self._forward.weights_changed()
        self._catch_up()

    def _catch_up(self) -> None:
        self._tally.correct(self._progress)
        # Gradients that passed one by one may fail as a sum, which would then fail every step.
        if self._progress.gathered and self._ranks.size == 1 and not self._are_sums_usable():
            self.clear_sums()
            self._progress.gathered = 0
            self._tally.set(self._progress)

    def _are_sums_usable(self) -> bool:
        sums = (self._store.contents(name).astype(np.float64) for name in self._graphs.sums)
        return math.hypot(*map(np.linalg.norm, sums)) < checks.largest_gradient(self._floats)

    def clear_sums(self) -> None:
        for name in self._graphs.sums:
            self._store.write(name, np.zeros([int(n) for n in self._store.layout(name).shape]))

    def keep_sums_once(self) -> None:
        """After every rank was given the whole sums, which the next step would add up again."""
        if self._ranks.rank:
            self.clear_sums()

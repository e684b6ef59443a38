"""Trainer: steps of an optimiser on a Model or a Network."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np

from anydnn.errors import InputError
from anydnn.files import check_writable
from anydnn.network.declaring import Declaration, Shapes
from anydnn.network.feed import Tensor, checked_feed, dimensions, elsewhere
from anydnn.network.inspection import Inspection
from anydnn.network.network import Network
from anydnn.network.options import Options
from anydnn.network.run import Receipt
from anydnn.network.runner import Runner, Stats
from anydnn.onnx.serving.adapters import is_same
from anydnn.onnx.serving.model import Model
from anydnn.runtime import DeviceArray
from anydnn.tensor import dtype as dtypes
from anydnn.train import checkpoint as checkpoints, checks, fitting
from anydnn.train.best import Best
from anydnn.train.built import BuiltForward
from anydnn.train.checkpoint import Progress
from anydnn.train.cross_entropy import CrossEntropy, numbered
from anydnn.train.fitting import Batch, Batches
from anydnn.train.forward import Choices, Forward, Lora
from anydnn.train.graphs import Graphs, keyed
from anydnn.train.loss import Loss
from anydnn.train.memory import with_usual_limits
from anydnn.train.objective import NEXT_TOKEN, LossFunction, Objective, as_inputs
from anydnn.train.optimizers import Adam, Optimizer, check_range
from anydnn.train.preparing import quantised
from anydnn.train.preparing.language import LanguageForward
from anydnn.train.preparing.loaded import LoadedForward, restore_parameters
from anydnn.train.ranks import Ranks
from anydnn.train.state import State
from anydnn.train.stepping import Stepper, variant_name
from anydnn.train.tally import TALLY


def _check_count(name: str, number: object, least: int = 1) -> None:
    if not isinstance(number, int | np.integer) or not least <= number < 2**63:
        raise InputError(f"{name} must be a whole number from {least}, got {number!r}")


def _lora_of(
    rank: int | None, alpha: float | None, dropout: float, adapts_head: bool
) -> Lora | None:
    if rank is None:
        if alpha is not None or dropout:
            raise InputError("lora_alpha and lora_dropout need lora, the rank of the adapters")
        return None
    _check_count("lora", rank)
    alpha = rank if alpha is None else alpha
    if not isinstance(alpha, Real) or not 0 < alpha < math.inf:
        raise InputError(f"lora_alpha must be a number above 0, got {alpha!r}")
    if not isinstance(dropout, Real) or not 0 <= dropout < 1:
        raise InputError(f"lora_dropout must be at least 0 and below 1, got {dropout!r}")
    return Lora(int(rank), float(alpha / rank), float(dropout), adapts_head)


class Trainer:
    """Trains the model in place: its runs and `save` always have the present weights."""

    def __init__(
        self,
        model: Model | Network,
        loss: str | CrossEntropy | LossFunction = "cross_entropy",
        optimizer: Optimizer | None = None,
        *,
        batch_norm: Literal["train", "frozen"] = "train",
        dropout: bool = True,
        lora: int | None = None,
        lora_alpha: float | None = None,
        lora_dropout: float = 0.0,
        trainable: str | Sequence[str] | None = None,
        precision: str | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        seed: int = 0,
        ranks: Ranks | None = None,
        shapes: Shapes | None = None,
        memory_limit: int | None = None,
    ) -> None:
        if not isinstance(model, Model | Network):
            raise TypeError(f"a Trainer takes a Model or a Network, not a {type(model).__name__}")
        if not isinstance(optimizer, Optimizer | None):
            raise TypeError(f"optimizer must be anydnn's SGD, Adam or AdamW, not {optimizer!r}")
        if batch_norm not in ("train", "frozen"):
            raise InputError(f"batch_norm must be 'train' or 'frozen', not {batch_norm!r}")
        _check_count("accumulate", accumulate)
        _check_count("seed", seed, least=0)
        check_range("clip_norm", 0 if clip_norm is None else clip_norm)
        chosen: dict[str, Any] = {
            "device": model.device,
            "precision": precision or model.options.precision,
        }
        chosen |= {} if memory_limit is None else {"memory_limit": memory_limit}
        options, objective = Options.parse(**vars(model.options) | chosen), Objective(loss)
        patterns = [trainable] if isinstance(trainable, str) else trainable
        adapts_head = loss != NEXT_TOKEN or trainable is not None
        adapters = _lora_of(lora, lora_alpha, lora_dropout, adapts_head)
        choices = Choices(patterns, batch_norm, adapters, seed, objective.activation)
        declaration = None if shapes is None else Declaration(model.inputs, shapes)

        if isinstance(model, Model):
            restore_parameters(model)
            quantised.adapt(model, choices)
        self.model, self.optimizer, self.accumulate = model, optimizer or Adam(), accumulate
        self._chooses_by_rules = isinstance(model, Model) and trainable is None
        self.ranks = ranks or Ranks.world()
        self._store, self._state = model.store, State(model.store)
        loaded = LanguageForward if loss == NEXT_TOKEN else LoadedForward
        self._forward: Forward = (
            loaded(model, choices, self._state)
            if isinstance(model, Model)
            else BuiltForward(model, choices)
        )
        # Float32 adapters get their gradients through a decoder's own type.
        met = self._store.names if loss == NEXT_TOKEN else self._forward.weights
        types = {self._store.layout(name).dtype for name in met}
        self._floats = dtypes.float64 if dtypes.float64 in types else dtypes.float32
        self._graphs = Graphs(
            self._forward,
            objective,
            self.optimizer,
            self._state,
            clip_norm,
            scales_loss=options.precision == "float16" or dtypes.float16 in types,
            dropout=dropout,
            rank=self.ranks.rank,
            device_kind=model.device.kind,
        )
        self._graphs.add_state(seed)
        is_quantised = isinstance(model, Model) and bool(quantised.attached_to(model.body))
        options = with_usual_limits(options, model.device, is_quantised)
        # A variant is itself a graph's inputs, which a batch's targets decide, and its builder.
        self._runner = Runner(lambda x: (x[0], keyed(x[1])), self._store, options)
        if declaration and declaration.varies:
            self._runner.programs.declare(declaration.fixed)
        self._stepper = Stepper(self._graphs, self._runner, self.ranks, self._floats)
        self._best = Best(self._state, self._forward)
        self._uncounted: fitting.Count | None = None
        """The batch that `fit` is at, until the progress has its loss."""
        if self.ranks.size > 1:
            self._graphs.add_sums()
            self.ranks.copy_first(self._store, list(self._variables(with_sums=False).values()))
            self._forward.weights_changed()
        self._masks = self._not_finite()
        """What was not finite before training, as a mask is not."""

    @property
    def progress(self) -> Progress:
        """The steps taken, not counting any that raised, and the position in a `fit`."""
        progress = self._store.in_turn(self._stepper.progress)
        if count := self._uncounted:
            count.enter()
            self._uncounted = None
        return progress

    @progress.setter
    def progress(self, progress: Progress) -> None:
        self._uncounted = None
        self._store.wholly(partial(self._stepper.set_progress, progress))

    @property
    def best_epoch(self) -> int | None:
        """The best so far, from 1, of the last `fit` if it had `keep_best` or `patience`."""
        return self._best.epoch or None

    @property
    def weights(self) -> list[str]:
        """The names of the variables that the optimiser updates."""
        return list(self._forward.weights)

    @property
    def summary(self) -> str:
        """A few lines that say what learns, and what was left out and why."""
        return self._forward.summary

    def __repr__(self) -> str:
        return f"Trainer({len(self.weights)} weight tensors, {self.progress.steps} steps taken)"

    @property
    def stats(self) -> Stats:
        """The counts of compilations, launches and memory, as for a Network."""
        return self._runner.stats

    def describe(self) -> list[dict[str, Any]]:
        """As `Network.describe`, for the program that ran last."""
        return self._inspection().describe()

    def profile(self) -> list[dict[str, Any]]:
        """As `Network.profile`, for the program that ran last."""
        return self._inspection().profile()

    def _inspection(self) -> Inspection:
        if self._runner.inspection is None:
            raise InputError("the Trainer has no program until its first step")
        return self._runner.inspection

    def step(self, inputs: Any, targets: Any = None) -> Loss:
        """Learns from one batch, and gives its loss before the update. It does not wait.

        `inputs` is a dict by name, or the array of a model's only input. With `accumulate`, the
        weights change at every such number of calls. Each MPI rank gives its own samples.
        """
        return self._store.in_turn(self._step, inputs, targets, [])

    def _step(self, inputs: Any, targets: Any, receipt: Receipt) -> Loss:
        with self.ranks.together():
            parts = list(self._parts(inputs, targets))
        if not parts and self.ranks.size == 1:
            raise InputError("the batch is empty")
        return self._stepper.step(parts, self.accumulate, receipt)

    def _step_of_fit(self, batch: Batch) -> fitting.Count:
        count = self._uncounted = fitting.Count(self.progress)
        self._store.in_turn(self._step, *batch, count.receipt)
        return count

    def flush(self) -> None:
        """Updates the weights now from the gradients accumulated so far, if there are any."""
        self._store.in_turn(self._stepper.flush)

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """The mean `loss`, and the `accuracy` or the `perplexity`, with the model as it infers."""
        loss = terms = correct = 0.0
        for inputs, targets in fitting.pairs(batches):
            for part in self._parts(inputs, targets):
                outputs = self._stepper.run(self._graphs.evaluate, part)
                numbers = {name: float(x.numpy()) for name, x in outputs.items()}
                loss += numbers["loss"] * numbers["terms"]
                terms, correct = terms + numbers["terms"], correct + numbers.get("correct", 0)
        loss, terms, correct = self.ranks.sum([loss, terms, correct])
        if not terms:
            raise InputError("there is nothing to evaluate: no batch has a sample that counts")
        if self._graphs.objective.loss == NEXT_TOKEN:
            with np.errstate(over="ignore"):
                return {"loss": loss / terms, "perplexity": float(np.exp(loss / terms))}
        is_labelled = self._graphs.objective.cross_entropy is not None
        return {"loss": loss / terms} | ({"accuracy": correct / terms} if is_labelled else {})

    def fit(
        self,
        batches: Batches,
        epochs: int = 1,
        *,
        validation: Iterable[Batch] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = 60.0,
        on_batch: Callable[[Progress], None] | None = None,
        keep_best: bool = False,
        patience: int | None = None,
    ) -> list[dict[str, float]]:
        """Steps through `(inputs, targets)` pairs, and gives a record for each epoch.

        `batches` is iterated once an epoch, or is a function that gives them for an epoch.
        After `restore`, an unfinished fit goes on from where it was, up to `epochs` in all.
        `keep_best` ends with the weights of the epoch that validated best, and `patience` ends
        early, after so many epochs that did no better.
        """
        _check_count("epochs", epochs, least=0)
        _check_count("patience", 1 if patience is None else patience)
        path = None if checkpoint is None else Path(checkpoint)
        with self.ranks.together():
            if path and self.ranks.rank == 0:
                check_writable(path)
        fit = fitting.Fit(self, self._step_of_fit, path, checkpoint_seconds, on_batch)
        return fit.run(
            batches, epochs, validation, fitting.Validation(self._best, keep_best, patience)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint, whole or not at all. All MPI ranks call it, and rank 0 writes."""
        self._store.in_turn(self._save, Path(path))

    def _save(self, path: Path) -> None:
        if self.progress.gathered and self.ranks.size > 1:
            self.ranks.sum_variables(self._store, self._graphs.sums)
            self._stepper.keep_sums_once()
        origins = self.ranks.gathered(self._runner.programs.origins(variant_name))
        with self.ranks.together():  # No rank goes on until the file is there.
            if self.ranks.rank == 0:
                self._write_checkpoint(path, origins)

    def _write_checkpoint(self, path: Path, origins: Sequence[checkpoints.Origins]) -> None:
        self._check_finite(path)
        variables = self._variables(with_sums=self.progress.gathered > 0)
        arrays = {key: self._store.contents(name) for key, name in variables.items()}
        arrays |= self._best.arrays
        checkpoints.write(path, arrays, self.progress, origins, self._forward.frozen)

    def _check_finite(self, path: Path) -> None:
        for name, found in self._not_finite().items():
            if found != self._masks.get(name):
                raise InputError(f"the weight {name!r} is not finite, so {path} is left as it was")

    def save_adapter(self, path: str | os.PathLike[str]) -> None:
        """Writes what the model has learned since it was loaded, for `load(source, adapter=path)`.

        All MPI ranks call it, and rank 0 writes.
        """
        self._store.in_turn(self._save_adapter, Path(path))

    def _save_adapter(self, path: Path) -> None:
        self._check_model()
        with self.ranks.together():
            if self.ranks.rank == 0:
                self._check_finite(path)
                self._forward.write_adapter(path)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Takes up a checkpoint's state. If the file does not fit, nothing changes."""
        arrays, progress = checkpoints.read(Path(path))
        best = self._best.taken_from(arrays, Path(path))
        origins = checkpoints.read_origins(Path(path))
        if progress.gathered:
            self._store.in_turn(self._graphs.add_sums)
        variables = self._variables(with_sums=progress.gathered > 0)
        layouts = {key: self._store.layout(name) for key, name in variables.items()}
        left_out = self._forward.frozen.left_out_of(Path(path), variables)
        arrays |= left_out
        if self._chooses_by_rules:
            arrays = checkpoints.under_present_rules(
                Path(path), arrays, variables, lambda key: self._store.contents(variables[key])
            )
        arrays = checkpoints.fitted(Path(path), arrays, layouts)

        def take_up() -> None:
            self._best.arrays = best
            self._stepper.clear_sums()
            for key, name in variables.items():
                if key not in left_out or not is_same(self._store.contents(name), arrays[key]):
                    self._store.write(name, arrays[key])
            self._stepper.keep_sums_once()
            self.progress, self._masks = progress, self._not_finite()
            self._forward.weights_changed()
            if len(origins) == self.ranks.size:
                self._runner.programs.resume(origins[self.ranks.rank], variant_name)

        self._store.wholly(take_up)

    def _variables(self, *, with_sums: bool) -> dict[str, str]:
        """The store's names, by their keys in a checkpoint."""
        self._check_model()
        left_out = {self._state.names[TALLY], *(() if with_sums else self._graphs.sums)}
        own = {f"trainer/{key}": n for key, n in self._state.names.items() if n not in left_out}
        return {f"model/{name}": name for name in self._forward.saved} | own

    def _not_finite(self) -> dict[str, bytes]:
        learned = [*self._forward.weights, *self._forward.statistics]
        found = {name: checks.not_finite(self._store.contents(name)) for name in learned}
        return {name: places for name, places in found.items() if places}

    def _check_model(self) -> None:
        if self.model.store is not self._store:
            raise InputError("the model's graph has changed, so it needs a new Trainer")

    def _parts(self, inputs: Any, targets: Any) -> Iterator[dict[str, Tensor]]:
        """The batch as checked feeds: itself, each sample alone, or none if it is empty."""
        self._check_model()
        if isinstance(self._forward, LanguageForward):
            yield from self._forward.feeds(inputs, targets)
            return
        ports = self._forward.inputs
        if not isinstance(inputs, Mapping) and len(ports) == 1:
            inputs = {ports[0].name: inputs}
        feed = checked_feed(ports, inputs, self.model.device)
        dimensions(ports, feed)
        if any(x.shape[:1] == (0,) for x in feed.values()):
            return
        if self._graphs.objective.cross_entropy:
            targets = numbered(targets, self.model)
        for name, x in as_inputs(targets, self._floats).items():
            if isinstance(x, DeviceArray) and x.device is not self.model.device:
                raise elsewhere(name, x, self.model.device)
            feed[name] = x
        if self._forward.takes_whole(feed):
            yield feed
            return
        arrays = {name: np.asarray(x) for name, x in feed.items()}
        if len(sizes := {x.shape[:1] for x in arrays.values()}) > 1:
            raise InputError(f"the inputs and targets differ in their first sizes: {sorted(sizes)}")
        for sample in range(len(arrays[ports[0].name])):
            yield {name: x[sample : sample + 1] for name, x in arrays.items()}

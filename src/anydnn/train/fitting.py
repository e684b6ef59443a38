"""The loop over epochs: its records, its checkpoints and its answer to Ctrl-C."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from anydnn.errors import InputError
from anydnn.network.run import Receipt
from anydnn.progress import progress as progress_bar
from anydnn.runtime.faults import settle
from anydnn.train.best import Best
from anydnn.train.checkpoint import Progress
from anydnn.train.loss import Loss
from anydnn.train.ranks import Ranks

Batch: TypeAlias = "tuple[Any, Any]"
Batches: TypeAlias = "Iterable[Batch] | Callable[[int], Iterable[Batch]]"


def pairs(batches: Iterable[Batch], start: int = 0) -> Iterator[Batch]:
    """A sequence is sliced, so that one that loads lazily need not load what is skipped."""
    for batch in batches[start:] if isinstance(batches, Sequence) else islice(batches, start, None):
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError(
                f"a batch must be a pair (inputs, targets), not a {type(batch).__name__}"
            )
        yield batch[0], batch[1]


class Count:
    """A batch's entry in the progress. It may be made twice, so an interrupt cannot lose it."""

    def __init__(self, progress: Progress) -> None:
        self.receipt: Receipt = []
        self._progress, self._before = progress, replace(progress)

    def enter(self) -> None:
        """Waits for the batch's loss. Nothing is entered if its step was not taken."""
        if self.receipt:
            try:
                total, terms = Loss(self.receipt).totals()
            except InputError:
                self.receipt.clear()
                raise
            old = self._before
            entry = {"loss_sum": old.loss_sum + total, "terms": old.terms + terms}
            vars(self._progress).update(entry, batch=old.batch + 1)
            self.receipt.clear()


class _Learner(Protocol):
    """What a fit needs of its Trainer."""

    model: Any
    progress: Progress
    ranks: Ranks

    def flush(self) -> None: ...
    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]: ...
    def save(self, path: Path) -> None: ...


@dataclass(frozen=True)
class Validation:
    """What validation decides: which epoch's weights stay, and when the fit ends."""

    best: Best
    keeps_best: bool
    patience: int | None

    def __bool__(self) -> bool:
        return self.keeps_best or self.patience is not None

    def is_spent(self, epochs: int) -> bool:
        """Whether, after so many, it has waited long enough for a better one."""
        return self.patience is not None and 0 < self.best.epoch <= epochs - self.patience


class Fit:
    def __init__(
        self,
        trainer: _Learner,
        step: Callable[[Batch], Count],
        checkpoint: Path | None,
        checkpoint_seconds: float,
        on_batch: Callable[[Progress], None] | None,
    ) -> None:
        self._trainer, self._step, self._on_batch = trainer, step, on_batch
        self._checkpoint, self._interval = checkpoint, checkpoint_seconds
        self._saved_at = time.monotonic()
        self._is_interrupted = False

    def run(
        self,
        batches: Batches,
        epochs: int,
        validation: Iterable[Batch] | None,
        selection: Validation,
    ) -> list[dict[str, float]]:
        trainer, progress = self._trainer, self._trainer.progress
        if epochs > 1 and (isinstance(batches, Iterator) or isinstance(validation, Iterator)):
            raise InputError(
                f"an iterator is spent after one epoch of the {epochs}; give a list of batches, "
                "or a function from the epoch's number to its batches"
            )
        if selection and validation is None:
            raise InputError("only validation can tell the best epoch, or when to stop early")
        if not progress.epoch:
            selection.best.arrays = {}
        with self._deferring_interrupts():
            while progress.epoch < epochs and not selection.is_spent(progress.epoch):
                epoch = batches(progress.epoch) if callable(batches) else batches
                self._train(epoch, f"epoch {progress.epoch + 1} of {epochs}")
                trainer.flush()
                settle(trainer.model.store.doubts())  # No later loss would raise its fault.
                record = {
                    "epoch": progress.epoch + 1,
                    "loss": progress.loss_sum / max(progress.terms, 1),
                }
                if validation is not None:
                    record |= {
                        f"validation_{k}": x for k, x in trainer.evaluate(validation).items()
                    }
                history = [*progress.history, record]
                if selection:
                    selection.best.consider(history, with_weights=selection.keeps_best)
                # In one assignment, which no interrupt can split.
                following = {"history": history, "epoch": progress.epoch + 1}
                vars(progress).update(following, batch=0, loss_sum=0.0, terms=0.0)
                self._pause(must_save=True)
        if selection.keeps_best and selection.best.epoch < progress.epoch:
            selection.best.put_back()
        trainer.progress = Progress(trainer.progress.steps, notes=progress.notes)
        selection.best.forget_weights()
        return progress.history

    def _train(self, batches: Iterable[Batch], title: str) -> None:
        progress = self._trainer.progress
        waiting = pairs(batches, progress.batch)
        batch = next(waiting, None)
        if batch is None and not progress.batch:
            raise InputError(f"epoch {progress.epoch + 1} has no batches")
        with progress_bar(title, len(batches) if isinstance(batches, Sized) else None) as advance:
            advance(progress.batch)
            while batch is not None:
                count = self._step(batch)
                batch = next(waiting, None)  # It loads while the device works.
                count.enter()
                advance(1, f"{title}, loss {progress.loss_sum / max(progress.terms, 1):.4f}")
                self._pause(must_save=False)

    def _pause(self, *, must_save: bool) -> None:
        """Between two batches, where the weights and the position in the data agree."""
        if self._on_batch:
            self._on_batch(self._trainer.progress)
        if self._checkpoint is None:
            return
        is_due = must_save or time.monotonic() - self._saved_at >= self._interval
        due, interrupted = self._trainer.ranks.sum([is_due, self._is_interrupted])
        if due or interrupted:
            self._trainer.save(self._checkpoint)
            self._saved_at = time.monotonic()
        if interrupted:
            raise KeyboardInterrupt

    @contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """With a checkpoint, a first Ctrl-C waits for the batch to end. A second acts at once."""
        is_ours = threading.current_thread() is threading.main_thread() and (
            signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._checkpoint is None or not is_ours:
            yield
            return

        def note(*_: object) -> None:
            self._is_interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

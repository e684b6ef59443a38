"""What a kind of task gives `anydnn train` and `anydnn evaluate`. `kinds.py` lists the kinds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from anydnn.errors import InputError
from anydnn.files import check_writable
from anydnn.network.declaring import Shapes
from anydnn.onnx.serving.model import Model
from anydnn.tensor.dtype import Array
from anydnn.train.cross_entropy import CrossEntropy
from anydnn.train.fitting import Batch
from anydnn.train.tasks.data import Samples, in_batches
from anydnn.train.tasks.lengths import by_length
from anydnn.train.tasks.recipe import TrainingRecipe


@dataclass(frozen=True)
class Option:
    """An option of the commands that only some kinds of task have."""

    name: str
    """`text_column` is `--text-column`."""
    type: Any
    help: str
    is_for_training: bool = False
    """Whether `anydnn evaluate` goes without it."""


@dataclass(frozen=True)
class Request:
    """What a command was given."""

    source: str
    data: Path
    validation: Path | float | None = None
    """Other data to validate on, or a share to hold out. None leaves it to the task."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Those of the task's own `options` that were given."""
    loading: Mapping[str, Any] = field(default_factory=dict)
    """The keywords for `load`."""
    images: Mapping[str, Any] = field(default_factory=dict)
    """The keywords for `preprocessing_of`."""
    earlier: Mapping[str, str] | None = None
    """The notes of the run that is being resumed."""
    is_training: bool = True
    """False if the model is only to be measured on the data, and so stays as it is."""


class Task(ABC):
    """A model and its data. Making one loads both, and names any bad sample."""

    data_kind: ClassVar[str]
    """Such as "an .npz file", for the help and for errors."""
    options: ClassVar[Sequence[Option]] = ()
    defaults: Mapping[str, Any] = {}
    """For the fields of a TrainingRecipe that the user leaves open."""

    model: Model
    samples: Samples
    loss: str | CrossEntropy
    """For the Trainer, once the task is prepared."""
    shapes: Shapes | None = None
    """For the Trainer, if the inputs' sizes vary from batch to batch."""
    lengths: Array | None = None
    """Of the samples, if they are padded to the longest of their batch."""
    part: Path | None = None
    """The other data to validate on, if there is any."""
    part_size: int = 0
    """How many of the samples, at their end, came from `part`."""
    skipped: Sequence[str] = ()
    """A line for each file or row that was left out, with the reason."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.data = request.data
        """What was read of it, which may be one part."""

    @staticmethod
    @abstractmethod
    def takes(source: str, data: Path) -> bool:
        """Whether this kind is for such a model and data. It loads neither."""

    @abstractmethod
    def prepare(self, recipe: TrainingRecipe) -> TrainingRecipe:
        """Gives the model the head that the samples need, and the recipe its loss."""

    def batches(self, indices: Array, size: int, random: np.random.Generator | None) -> list[Array]:
        """The samples of each batch: to train on with `random`, else to validate on.

        Every rank must find the same ones, and every epoch as many.
        """
        order = indices if random is None else random.permutation(indices)
        if self.lengths is None:
            return in_batches(order, size)
        return by_length(order, self.lengths, size, random)

    @abstractmethod
    def evaluate(self, batches: Iterable[Batch]) -> dict[str, Any]:
        """What `anydnn evaluate` prints: numbers by name, and lists of dicts as tables."""

    def notes(self) -> dict[str, str]:
        """What a resumed run must share besides the model, the recipe, the options and the
        samples' contents. Each name is to follow "the" in a sentence."""
        return {}

    @abstractmethod
    def description(self, training: Array, held_out: Array) -> Iterator[str]:
        """Lines to print before training starts."""

    @abstractmethod
    def record(self, training: Array, held_out: Array) -> dict[str, Any]:
        """Further entries for `--json`."""

    def files(self) -> Iterable[str | Path]:
        """Those that the output must not replace, besides the data and the validation data."""
        return self.model.origin.data_files  # The model's own file may be tuned in place.

    def check_output(self, output: Path) -> None:
        if output.is_dir():
            raise InputError(f"{output} cannot be written: it must be a file, not a folder")
        check_writable(output)

    def save(self, output: Path) -> None:
        """Only rank 0 calls it."""
        self.model.save(output)

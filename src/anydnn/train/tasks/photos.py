"""What all tasks on image files share: finding the readable ones, and varying them by epoch."""

from __future__ import annotations

import copy
import hashlib
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from anydnn.errors import InputError
from anydnn.images import Preprocessing, preprocessing_of
from anydnn.images.files import SUFFIXES, files_in, open_image
from anydnn.images.preprocessing import Variation
from anydnn.onnx import load
from anydnn.progress import progress
from anydnn.tensor.dtype import Array
from anydnn.train.ranks import Ranks
from anydnn.train.tasks.data import LOADING_THREADS, LabelledSamples
from anydnn.train.tasks.folders import flat_parts_of
from anydnn.train.tasks.labelled import LabelledTask
from anydnn.train.tasks.task import Option, Request

_NO_PICTURES = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".db", ".ini")
_SMALLEST_CROP = 0.75
"""Of the usual crop's side."""
_CHECKED_AT_ONCE = 256


class Augmentation(StrEnum):
    NONE = "none"
    CROP = "crop"
    FLIP = "flip"
    BOTH = "crop,flip"


AUGMENT = Option(
    "augment", Augmentation, "Vary the photos at random. Default: none.", is_for_training=True
)


def as_paths(paths: Iterable[str | Path]) -> Array:
    """Bytes in an array take a tenth of the memory of Path objects."""
    return np.array([os.fsencode(path) for path in paths], np.bytes_)


def pictures_in(folder: Path, skipped: list[str]) -> list[str]:
    """Other files are noted in `skipped`, unless they plainly hold no picture."""
    found = []
    for path in files_in(folder):
        if path.lower().endswith(SUFFIXES):
            found.append(path)
        elif not path.lower().endswith(_NO_PICTURES):
            skipped.append(f"{path} is of no kind that can be read ({', '.join(SUFFIXES)})")
    return found


def _decoded(path: str) -> object:
    return open_image(path, "L")


def are_readable(
    paths: Array, skipped: list[str], read: Callable[[str], object] = _decoded
) -> Array:
    """Decodes each file once, over all ranks, and notes why any cannot be."""

    def problem(index: int) -> str | None:
        try:
            read(os.fsdecode(paths[index]))
        except InputError as error:
            return str(error)
        return None

    own = Ranks.world().share(range(len(paths)))
    problems: dict[int, str] = {}
    with ThreadPoolExecutor(LOADING_THREADS) as pool, progress("checking", len(own)) as advance:
        for start in range(0, len(own), _CHECKED_AT_ONCE):
            some = own[start : start + _CHECKED_AT_ONCE]
            problems |= {n: x for n, x in zip(some, pool.map(problem, some), strict=True) if x}
            advance(len(some))
    is_readable = np.ones(len(paths), bool)
    for index, text in sorted(chain(*(x.items() for x in Ranks.world().gathered(problems)))):
        is_readable[index] = False
        skipped.append(text)
    return is_readable


def lacking(problem: str, skipped: Sequence[str]) -> InputError:
    """For too few images, of which the files that were skipped may be the cause."""
    return InputError("\n".join([*skipped, problem]))


def file_digests(paths: Array) -> Iterator[Array]:
    for path in map(os.fsdecode, paths):
        try:
            with Path(path).open("rb") as file:
                yield np.frombuffer(hashlib.file_digest(file, "sha256").digest(), np.uint8)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}") from None


class PhotoSamples(LabelledSamples):
    paths: Array
    augmentation = Augmentation.NONE
    _draw: tuple[int, int] | None = None
    """The seed and the epoch, in the copy that an epoch trains on."""

    def __init__(self, input_name: str, preprocessing: Preprocessing) -> None:
        self.preprocessing, self._input_name = preprocessing, input_name
        self.skipped: list[str] = []

    def in_epoch(self, seed: int, epoch: int) -> Self:
        varied = copy.copy(self)
        varied._draw = None if self.augmentation is Augmentation.NONE else (seed, epoch)
        return varied

    def view(self, index: int) -> Variation | None:
        """It depends on no batch, thread or rank, so that a run can be repeated and resumed."""
        if self._draw is None:
            return None
        side, x, y, coin = np.random.default_rng([*self._draw, index]).random(4).tolist()
        crop = 1 - side * (1 - _SMALLEST_CROP), x, y
        flips = "flip" in self.augmentation and coin < 0.5
        return Variation(crop if "crop" in self.augmentation else None, flips)

    def inputs(self, indices: Array) -> dict[str, Array]:
        paths = [self.place(index) for index in indices]
        return {self._input_name: self.preprocessing.read(paths, [*map(self.view, indices)])}

    def place(self, index: int) -> str:
        return os.fsdecode(self.paths[index])

    def contents(self) -> Iterator[Array]:
        return file_digests(self.paths)


class PhotoTask(LabelledTask):
    options: ClassVar[Sequence[Option]] = (AUGMENT,)
    samples: PhotoSamples

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.model = load(request.source, **request.loading)
        root, own = self._parts(request.data)
        part = own if request.validation is None else request.validation
        self.part = part = part if isinstance(part, Path) and request.is_training else None
        if part and root.resolve() in (part.resolve(), *part.resolve().parents):
            raise InputError(f"{part} cannot be held out, since all of {root} is trained on")
        how = preprocessing_of(self.model, **request.images)
        # A set that is split is measured on the part that training does not see.
        self.data = root if request.is_training else own or root
        self._load(self.data, self.model.inputs[0].name, how)
        self.samples.augmentation = Augmentation(request.options.get("augment", "none"))
        self.skipped = self.samples.skipped

    def _parts(self, data: Path) -> tuple[Path, Path | None]:
        """The folder to train on, and the data's own to validate on."""
        return flat_parts_of(data)

    @abstractmethod
    def _load(self, root: Path, input_name: str, preprocessing: Preprocessing) -> None:
        """Sets the samples, from `root` and then from `part`."""

    def notes(self) -> dict[str, str]:
        return super().notes() | {"preprocessing": self.samples.preprocessing.to_json()}

    def description(self, training: Array, held_out: Array) -> Iterator[str]:
        yield from super().description(training, held_out)
        yield f"Preprocessing: {self.samples.preprocessing} ({self.samples.preprocessing.origin})"
        if self.samples.augmentation is not Augmentation.NONE:
            yield f"Augmentation: {self.samples.augmentation}"

    def files(self) -> Iterable[str | Path]:
        return chain(super().files(), map(os.fsdecode, self.samples.paths))

    def save(self, output: Path) -> None:
        self.model.metadata["preprocessing"] = self.samples.preprocessing.to_json()
        super().save(output)

"""Training on a folder of images for each class."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from anydnn.errors import InputError
from anydnn.images import Preprocessing, preprocessing_of
from anydnn.images.files import SUFFIXES, images_in
from anydnn.onnx import load
from anydnn.tensor.dtype import Array
from anydnn.train.tasks.data import LabelledSamples
from anydnn.train.tasks.folders import class_folders, folders_in, name_of, parts_of
from anydnn.train.tasks.labelled import LabelledTask
from anydnn.train.tasks.task import Request
from anydnn.train.trainer import Trainer


class ImageSamples(LabelledSamples):
    """Each folder in `root` is a class. `as_spelled` leaves the Unicode form of its name alone."""

    class_names: Sequence[str]

    def __init__(
        self, root: Path, input_name: str, preprocessing: Preprocessing, *, as_spelled: bool = False
    ) -> None:
        self.preprocessing, self._input_name = preprocessing, input_name
        classes: dict[str, list[Path]] = defaultdict(list)
        if len(folders := folders_in(root)) < 2:
            raise InputError(f"{root} must hold a folder of images for each of two or more classes")
        for folder in folders:
            if not (paths := images_in(folder)):
                raise InputError(f"{folder} holds no images ({', '.join(SUFFIXES)})")
            classes[folder.name if as_spelled else name_of(folder)] += paths
        self.class_names = names = sorted(classes)
        self.paths = [path for name in names for path in classes[name]]
        self.targets = np.repeat(np.arange(len(names)), [len(classes[name]) for name in names])

    def append(self, part: Path) -> int:
        """Adds another folder's images of the same classes, and returns how many."""
        found = {f: paths for f in class_folders(part, self.class_names) if (paths := images_in(f))}
        if not found:
            raise InputError(
                f"{part} cannot validate, as it has no folder of images for any class; "
                "--validation 0.1 holds out a tenth of the training images instead"
            )
        numbers = self._numbers_of([folder.name for folder in found], part)
        added = np.repeat(numbers, [len(paths) for paths in found.values()])
        self.paths += [path for paths in found.values() for path in paths]
        self.targets = np.concatenate([self.targets, added])
        return len(added)

    def inputs(self, indices: Array) -> dict[str, Array]:
        return {self._input_name: self.preprocessing.read([self.paths[n] for n in indices])}

    def contents(self) -> Iterator[Array]:
        """The files are read, but not decoded."""
        for path in self.paths:
            try:
                with path.open("rb") as file:
                    yield np.frombuffer(hashlib.file_digest(file, "sha256").digest(), np.uint8)
            except OSError as error:
                raise InputError(f"{path} cannot be read: {error.strerror}") from None


class ImageTask(LabelledTask):
    data_kind = "a folder of images"
    samples: ImageSamples

    @staticmethod
    def takes(source: str, data: Path) -> bool:
        return data.is_dir()

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.model = load(request.source, **request.loading)
        root, own = parts_of(request.data) if self.matches_by_name else (request.data, None)
        part = own if request.validation is None else request.validation
        self.part = part = part if isinstance(part, Path) else None
        if part and root.resolve() in (part.resolve(), *part.resolve().parents):
            raise InputError(f"{part} cannot be held out, since all of {root} is trained on")
        name, how = self.model.inputs[0].name, preprocessing_of(self.model, **request.images)
        self.samples = ImageSamples(root, name, how, as_spelled=not self.matches_by_name)
        self.part_size = self.samples.append(part) if part else 0

    def notes(self) -> dict[str, str]:
        return super().notes() | {"preprocessing": self.samples.preprocessing.to_json()}

    def description(self, training: Array, held_out: Array) -> Iterator[str]:
        yield from super().description(training, held_out)
        yield f"Preprocessing: {self.samples.preprocessing} ({self.samples.preprocessing.origin})"

    def files(self) -> Iterable[str | Path]:
        return [*super().files(), *self.samples.paths]

    def save(self, trainer: Trainer, output: Path) -> None:
        self.model.metadata["preprocessing"] = self.samples.preprocessing.to_json()
        super().save(trainer, output)

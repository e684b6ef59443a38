"""Training on a folder of images for each class."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from anydnn.errors import InputError
from anydnn.images import Preprocessing
from anydnn.images.files import SUFFIXES
from anydnn.tensor.dtype import Array
from anydnn.train.tasks.folders import class_folders, folders_in, name_of, parts_of
from anydnn.train.tasks.photos import (
    PhotoSamples,
    PhotoTask,
    are_readable,
    as_paths,
    lacking,
    pictures_in,
)


class ImageSamples(PhotoSamples):
    """Each folder in `root` is a class. `as_spelled` leaves the Unicode form of its name alone."""

    class_names: Sequence[str]

    def __init__(
        self,
        root: Path,
        input_name: str,
        preprocessing: Preprocessing,
        *,
        as_spelled: bool = False,
        is_training: bool = True,
    ) -> None:
        super().__init__(input_name, preprocessing)
        folders = folders_in(root) if is_training else class_folders(root, ())
        if len(folders) < 1 + is_training:
            which = "each of two or more classes" if is_training else "each class"
            raise InputError(f"{root} must hold a folder of images for {which}")
        found = self._images_in(folders)
        if not found or (is_training and len(found) < len(folders)):
            empty = next(folder for folder in folders if folder not in found)
            raise lacking(f"{empty} holds no images ({', '.join(SUFFIXES)})", self.skipped)
        classes: dict[str, list[Array]] = defaultdict(list)
        for folder, paths in found.items():
            classes[folder.name if as_spelled else name_of(folder)].append(paths)
        self.class_names = names = sorted(classes)
        self.paths = np.concatenate([paths for name in names for paths in classes[name]])
        counts = [sum(map(len, classes[name])) for name in names]
        self.targets = np.repeat(np.arange(len(names)), counts)

    def _images_in(self, folders: Sequence[Path]) -> dict[Path, Array]:
        """The readable ones, of the folders that have any."""
        listed = [as_paths(pictures_in(folder, self.skipped)) for folder in folders]
        is_readable = are_readable(np.concatenate([as_paths([]), *listed]), self.skipped)
        verdicts = np.split(is_readable, np.cumsum([len(paths) for paths in listed], dtype=int))
        return {f: x[ok] for f, x, ok in zip(folders, listed, verdicts, strict=False) if ok.any()}

    def append(self, part: Path) -> int:
        """Adds another folder's images of the same classes, and returns how many."""
        if not (found := self._images_in(class_folders(part, self.class_names))):
            raise lacking(
                f"{part} cannot validate, as it has no folder of images for any class; "
                "--validation 0.1 holds out a tenth of the training images instead",
                self.skipped,
            )
        numbers = self._numbers_of([folder.name for folder in found], part)
        added = np.repeat(numbers, [len(paths) for paths in found.values()])
        self.paths = np.concatenate([self.paths, *found.values()])
        self.targets = np.concatenate([self.targets, added])
        return len(added)


class ImageTask(PhotoTask):
    data_kind = "a folder of images for each class"

    @staticmethod
    def takes(source: str, data: Path) -> bool:
        return data.is_dir()

    def _parts(self, data: Path) -> tuple[Path, Path | None]:
        return parts_of(data) if self.matches_by_name else (data, None)

    def _load(self, root: Path, input_name: str, preprocessing: Preprocessing) -> None:
        how = {"as_spelled": not self.matches_by_name, "is_training": self.request.is_training}
        self.samples = samples = ImageSamples(root, input_name, preprocessing, **how)
        self.part_size = samples.append(self.part) if self.part else 0

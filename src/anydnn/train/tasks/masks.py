"""Training for segmentation, on a folder of images and one of their masks."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from anydnn.errors import InputError
from anydnn.images import Preprocessing
from anydnn.images.files import open_image, open_mask
from anydnn.tensor.dtype import Array
from anydnn.train.fitting import Batch
from anydnn.train.ranks import Ranks
from anydnn.train.tasks.folders import flat_parts_of, folders_in
from anydnn.train.tasks.labelled import IGNORE_LABEL
from anydnn.train.tasks.lazy import lazy
from anydnn.train.tasks.outputs import output_sizes
from anydnn.train.tasks.photos import (
    AUGMENT,
    PhotoSamples,
    PhotoTask,
    are_readable,
    as_paths,
    file_digests,
    lacking,
    pictures_in,
)

_IMAGES, _MASKS = ("images",), ("masks", "annotations", "labels")
_WHITE = 255


def _pair_in(folder: Path) -> tuple[Path, Path] | None:
    inner = {child.name.casefold(): child for child in folders_in(folder)}
    images, masks = (next((inner[n] for n in x if n in inner), None) for x in (_IMAGES, _MASKS))
    return (images, masks) if images and masks else None


def _by_stem(folder: Path, skipped: list[str]) -> dict[str, str]:
    """A mask's name is its image's, with any suffix and perhaps `_mask` before that."""
    found: dict[str, str] = {}
    for path in pictures_in(folder, skipped):
        stem = os.path.relpath(path, folder).rpartition(".")[0].removesuffix("_mask")
        if found.setdefault(stem, path) != path:
            raise InputError(f"{found[stem]} and {path} have one name, so neither can be paired")
    return found


class MaskSamples(PhotoSamples):
    """Each part is a folder of images and one of masks."""

    def __init__(
        self, parts: Sequence[tuple[Path, Path]], input_name: str, preprocessing: Preprocessing
    ) -> None:
        super().__init__(input_name, preprocessing)
        self._labels: set[int] = set()
        pairs = [self._pairs(*part) for part in parts]
        self.paths, self.masks = np.concatenate(pairs, 1)
        self.sizes = [part.shape[1] for part in pairs]

    def _pairs(self, images: Path, masks: Path) -> Array:
        own, others = _by_stem(images, self.skipped), _by_stem(masks, self.skipped)
        self.skipped += [f"{x} has no mask in {masks}" for n, x in own.items() if n not in others]
        self.skipped += [f"{x} has no image in {images}" for n, x in others.items() if n not in own]
        image_of = {others[stem]: path for stem, path in own.items() if stem in others}

        def check(path: str) -> None:
            mask, image = open_mask(path), open_image(image_of[path], "L")
            if abs(mask.width * image.height / (mask.height * image.width) - 1) > 0.02:
                raise InputError(f"{path} is {mask.size}, but its image is {image.size}")
            self._labels.update(np.unique(np.asarray(mask)).tolist())

        pairs = np.stack([as_paths(image_of.values()), as_paths(image_of)])
        if not (is_readable := are_readable(pairs[1], self.skipped, check)).any():
            raise lacking(f"no image in {images} has a mask in {masks}", self.skipped)
        return pairs[:, is_readable]

    def fit_masks(self, output: Sequence[int], *, may_ignore_white: bool) -> None:
        """To the shape of the model's output for one image."""
        is_last = self.preprocessing.channels_last
        self._size = (output[0], output[1]) if is_last else (output[1], output[2])
        labels = set(chain(*Ranks.world().gathered(self._labels)))
        self._is_black_and_white = labels <= {0, _WHITE} and not may_ignore_white
        shape = output if output[-1 if is_last else 0] == 1 and len(labels) <= 2 else self._size
        self.targets = lazy((len(self.paths), *shape), np.int32, self._mask)

    def _mask(self, index: int) -> Array:
        image = open_mask(os.fsdecode(self.masks[index]))
        nearest = Image.Resampling.NEAREST
        mask = np.asarray(self.preprocessing.fitted(image, self.view(index), self._size, nearest))
        return (mask // _WHITE if self._is_black_and_white else mask).reshape(
            self.targets.shape[1:]
        )

    def batch(self, indices: Array) -> Batch:
        """An epoch's copy varies each mask with its image."""
        return self.inputs(indices), lazy(self.targets.shape, np.int32, self._mask)[indices]

    def contents(self) -> Iterator[Array]:
        return chain(super().contents(), file_digests(self.masks))


class MaskTask(PhotoTask):
    data_kind = "a folder with images/ and masks/"
    options = (AUGMENT, IGNORE_LABEL)

    @staticmethod
    def takes(source: str, data: Path) -> bool:
        return data.is_dir() and _pair_in(flat_parts_of(data)[0]) is not None

    def _parts(self, data: Path) -> tuple[Path, Path | None]:
        """The split may lie above the two folders, or within each."""
        self._folders: dict[Path, tuple[Path, Path]] = {}
        if (pair := _pair_in(data)) and (parts := flat_parts_of(pair[0]))[1]:
            self._folders = {part: (part, pair[1] / part.name) for part in parts if part}
            return parts
        return flat_parts_of(data)

    def _load(self, root: Path, input_name: str, preprocessing: Preprocessing) -> None:
        parts = []
        for part in filter(None, (root, self.part)):
            if not (pair := self._folders.get(part) or _pair_in(part)):
                raise InputError(f"{part} must be {self.data_kind}")
            parts.append(pair)
        self.samples = samples = MaskSamples(parts, input_name, preprocessing)
        self.part_size = sum(samples.sizes[1:])
        sizes = output_sizes(self.model, samples)
        if len(sizes) != 3 or sorted(sizes)[1] == 1:
            raise InputError(f"masks need a model that scores each pixel, but this gives {sizes}")
        samples.fit_masks(
            sizes, may_ignore_white=self.request.options.get("ignore_label") == _WHITE
        )

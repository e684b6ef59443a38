"""Samples from a folder of images for each class."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from anydnn.errors import InputError
from anydnn.images import Preprocessing
from anydnn.images.files import SUFFIXES, images_in, is_visible
from anydnn.tensor.dtype import Array
from anydnn.train.data import Samples


class ImageSamples(Samples):
    """Each folder in `root` is a class."""

    def __init__(self, root: Path, input_name: str, preprocessing: Preprocessing) -> None:
        self.preprocessing, self._input_name = preprocessing, input_name
        try:
            folders = sorted(p for p in root.iterdir() if p.is_dir() and is_visible(p.name))
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}") from None
        classes = {folder.name: images_in(folder) for folder in folders}
        if len(classes) < 2:
            raise InputError(f"{root} must hold a folder of images for each of two or more classes")
        if empty := [name for name, paths in classes.items() if not paths]:
            raise InputError(f"{root / empty[0]} holds no images ({', '.join(SUFFIXES)})")
        self.class_names = list(classes)
        self._paths = [path for paths in classes.values() for path in paths]
        self.targets = np.repeat(np.arange(len(classes)), [len(p) for p in classes.values()])

    def inputs(self, indices: Array) -> dict[str, Array]:
        return {self._input_name: self.preprocessing.read([self._paths[n] for n in indices])}

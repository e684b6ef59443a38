"""Training on photos whose labels or numbers a table beside them lists."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from anydnn.errors import InputError
from anydnn.images import Preprocessing
from anydnn.images.labels import labels_of
from anydnn.train.tasks.folders import flat_parts_of, folders_in
from anydnn.train.tasks.photos import (
    AUGMENT,
    PhotoSamples,
    PhotoTask,
    are_readable,
    as_paths,
    lacking,
)
from anydnn.train.tasks.problems import Labels, Numbers
from anydnn.train.tasks.table_labels import LABEL_COLUMN, LABEL_KIND, Kind, Labelling
from anydnn.train.tasks.tables import Columns, Example, Table

_TABLES = "metadata.csv", "metadata.tsv", "metadata.jsonl"
_FILE_COLUMN = "file_name"
_KINDS = {Labels.problem_type: Kind.SEVERAL, Numbers.problem_type: Kind.NUMBER}


def _table_in(folder: Path) -> Path | None:
    return next((folder / name for name in _TABLES if (folder / name).is_file()), None)


def _photo(folder: Path, row: Example) -> Path:
    """A keyboard joins an accent to its letter, and macOS may name the file with the two apart."""
    names = dict.fromkeys([row.written, row.text, unicodedata.normalize("NFD", row.text)])
    paths = [folder / name.replace("\\", "/") for name in names]
    return next(filter(os.path.exists, paths), paths[0]) if len(paths) > 1 else paths[0]


class ListedSamples(PhotoSamples):
    def __init__(
        self, tables: Sequence[Table], labelling: Labelling, name: str, how: Preprocessing
    ) -> None:
        super().__init__(name, how)
        self.class_names, paths, targets = labelling.names, [], []
        for table in tables:
            own = labelling.targets(table)
            listed = as_paths(_photo(table.path.parent, row) for row in table)
            if not (is_readable := are_readable(listed, self.skipped)).any():
                raise lacking(f"{table.path} lists no image that can be read", self.skipped)
            paths.append(listed[is_readable])
            targets.append(own[is_readable])
        self.paths, self.targets = np.concatenate(paths), np.concatenate(targets)
        self.sizes = [len(part) for part in paths]


class ListedTask(PhotoTask):
    data_kind = "a folder of images with a metadata.csv"
    options = (AUGMENT, LABEL_COLUMN, LABEL_KIND)

    @staticmethod
    def takes(source: str, data: Path) -> bool:
        """Several folders beside the table are classes."""
        root = flat_parts_of(data)[0] if data.is_dir() else None
        return bool(root and _table_in(root) and len(folders_in(root)) < 2)

    def _load(self, root: Path, input_name: str, preprocessing: Preprocessing) -> None:
        options, tables = self.request.options, []
        names, is_training = labels_of(self.model)[0], self.request.is_training
        given = Columns(_FILE_COLUMN, options.get("label_column", ()))
        for part in filter(None, (root, self.part)):
            if not (path := _table_in(part)):
                raise InputError(f"{part} must be {self.data_kind}")
            tables.append(Table(path, given, Columns(None, () if is_training else names)))
        kind = Kind(name) if (name := options.get("label_kind")) else None
        learned = _KINDS.get(self.model.metadata.get("problem_type", ""), kind or Kind.ONE)
        if "labels" in self.model.metadata and kind in (None, learned) and not is_training:
            labelling = Labelling(learned, names)
        else:
            labelling = Labelling.of(tables[0], kind)
        self.samples = samples = ListedSamples(tables, labelling, input_name, preprocessing)
        self.part_size = sum(samples.sizes[1:])

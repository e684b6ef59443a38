"""Finds the classes in a folder of images, and its parts for training and for validation."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from anydnn.errors import InputError
from anydnn.images.files import images_in, is_visible
from anydnn.images.labels import places_among

_TRAINING = ("train", "training")
_VALIDATION = ("val", "valid", "validation", "validate", "dev", "eval", "evaluation")
_TEST = ("test", "testing")


def folders_in(parent: Path) -> list[Path]:
    try:
        return sorted(path for path in parent.iterdir() if path.is_dir() and is_visible(path.name))
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}") from None


def name_of(folder: Path) -> str:
    """macOS may spell an accented letter as two characters."""
    return unicodedata.normalize("NFC", folder.name)


def parts_of(root: Path) -> tuple[Path, Path | None]:
    """The folder whose folders are the classes, and the one to validate on, if there is one."""
    root = _unwrapped(root)
    folders = folders_in(root)
    trainings = _called(_TRAINING, folders)
    validations, tests = _called(_VALIDATION, folders), _called(_TEST, folders)
    is_nested = bool(trainings) and len(folders_in(_unwrapped(trainings[0]))) > 1
    if is_nested and (validations or tests):
        if len(trainings) > 1 and _folded(trainings[0]) not in _TRAINING:
            raise InputError(f"{trainings[0]} and {trainings[1]} are both for training; give one")
        return _chosen(trainings[0], validations, tests)
    if is_nested and not _is_a_class(trainings[0], folders):
        return _unwrapped(trainings[0]), None
    parts = {*trainings, *validations, *tests}
    kinds = sum(map(bool, (trainings, validations, tests)))
    if min(kinds, len(parts)) > 1 and ("val" in map(_folded, parts) or parts == set(folders)):
        raise InputError(
            f"{root} is split into {', '.join(sorted(part.name for part in parts))}, which are no "
            f"classes: {trainings[0] if trainings else root / 'train'} must hold a folder of "
            "images for each of two or more classes"
        )
    for part in sorted(parts):
        others = [folder.name for folder in folders if folder != part]
        if any(places_among([folder.name for folder in folders_in(part)], others)):
            raise InputError(
                f"{part} holds the classes that lie beside it, and so is none itself: "
                f"move those into {root / 'train'}, or it out of {root}"
            )
    return root, None


def flat_parts_of(root: Path) -> tuple[Path, Path | None]:
    """As `parts_of`, for data whose folders are no classes."""
    folders = folders_in(root)
    trainings, validations = _called(_TRAINING, folders), _called(_VALIDATION, folders)
    return (trainings[0], next(iter(validations), None)) if trainings else (root, None)


def _folded(folder: Path) -> str:
    return folder.name.casefold()


def _chosen(
    training: Path, validations: Sequence[Path], tests: Sequence[Path]
) -> tuple[Path, Path | None]:
    """A test set stands in for a validation set only if it is labelled. A contest's is not."""
    training = _unwrapped(training)
    classes = [folder.name for folder in folders_in(training)]
    labelled = (
        test
        for test in tests
        if any(places_among([f.name for f in class_folders(test, classes)], classes))
    )
    return training, validations[0] if validations else next(labelled, None)


def class_folders(part: Path, classes: Sequence[str]) -> list[Path]:
    """Those of a part that may hold only some of the classes."""
    return folders_in(_unwrapped(part, classes))


def _unwrapped(folder: Path, classes: Sequence[str] = ()) -> Path:
    """An unpacked archive has all its contents in one further folder."""
    seen = set()
    while len(inner := folders_in(folder)) == 1 and folders_in(inner[0]):
        if any(places_among([inner[0].name], classes)) or folder.resolve() in seen:
            break
        seen.add(folder.resolve())
        folder = inner[0]
    return folder


def _called(words: Sequence[str], folders: Sequence[Path]) -> list[Path]:
    """Those with one of the words in their name, as in `seg_train`. The plainest comes first."""

    def rank(folder: Path) -> tuple[bool, int]:
        parts = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", folder.name).casefold())
        found = [words.index(p) for part in parts if (p := part.removesuffix("set")) in words]
        return _folded(folder) not in words, min(found, default=len(words))

    return sorted((folder for folder in folders if rank(folder)[1] < len(words)), key=rank)


def _is_a_class(train: Path, folders: Sequence[Path]) -> bool:
    """`train` with folders in it may be the vehicle, among other classes with folders in them."""
    others = [folder for folder in folders if folder != train and images_in(folder)]
    own = [folder.name for folder in folders_in(train)]
    has_own_images = any(path.parent == train for path in images_in(train))
    for other in () if has_own_images else others:
        inner = [folder.name for folder in folders_in(other)]
        if not inner or any(places_among(inner, own)):
            raise InputError(
                f"{train} may be a class beside {other.name}, or hold the classes itself: "
                "rename it if it is a class, and otherwise give it as the data"
            )
    return bool(others)

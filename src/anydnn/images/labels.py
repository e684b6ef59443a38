"""The names of a classifier's classes."""

from __future__ import annotations

import ast
import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from anydnn.errors import InputError
from anydnn.images.configs import config_beside, interpreting, read_json
from anydnn.images.label_lines import SYNSET, in_order, names_in_lines
from anydnn.onnx import Model

_BY_NUMBER = ("id2label", "idx_to_class")
_BY_NAME = ("label2id", "class_to_idx")
_EITHER = ("names", "label_names", "labels", "class_names", "classes", "categories")


def labels_of(model: Model) -> tuple[list[str], str]:
    """The names in the model's metadata or the config.json beside it, and which; or none."""
    classes = class_count(model)
    if "labels" in model.metadata:
        with interpreting("the model's own `labels`"):
            return _names(json.loads(model.metadata["labels"]), classes), "the model's metadata"
    if names := python_literal(model.metadata.get("names", "")):  # as Ultralytics writes them
        with interpreting("the model's own `names`"):
            return _names(names, classes), "the model's metadata"
    # The file beside it names the classes of a head that is gone.
    if model.edition.fresh_weights:
        return [], ""
    config, origin = config_beside(model, "config.json")
    if listed := {key: config[key] for key in ("id2label", "label_names") if config.get(key)}:
        with interpreting(origin):
            return _names(listed, classes), origin
    return [], ""


def class_count(model: Model) -> int | None:
    """As the first output declares it, if that is a vector for each sample."""
    shape = model.outputs[0].shape or ()
    is_vector = len(shape) > 1 and all(size == 1 for size in shape[2:])
    return shape[1] if is_vector and isinstance(shape[1], int) else None


def read_labels(file: str | os.PathLike[str], classes: int | None = None) -> list[str]:
    """Reads names from lines of text, CSV, JSON or YAML: in order, or each with its number.

    `classes` is the model's count, which settles whether numbers from 1 leave out a class 0.
    """
    path, listed = Path(file), None
    kind = path.suffix.lower()
    if kind == ".json":
        listed = read_json(path)
    elif kind in (".yaml", ".yml"):
        listed = _read_yaml(path)
    elif (listed := python_literal(text := _read_text(path))) is None:
        with interpreting(str(path)):
            return names_in_lines(text, classes, is_table=kind in (".csv", ".tsv"))
    with interpreting(str(path)):
        return _names(listed, classes)


def _read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; save it with that encoding")
    return text.replace("\x1a", "")


def _read_yaml(path: Path) -> Any:
    import yaml

    try:  # This loader makes nothing but text, so that a class called `no` or `007` stays so.
        return yaml.load(_read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None


def python_literal(text: str) -> Any:
    """A list or dict as Python prints it, or None."""
    if text.lstrip().startswith(("[", "{")):
        with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            return ast.literal_eval(text.strip())
    return None


def _names(listed: Any, classes: int | None) -> list[str]:
    heading = None
    if isinstance(listed, dict):
        headings = (*_BY_NUMBER, *_BY_NAME, *_EITHER)
        heading = next((k for k in headings if isinstance(listed.get(k), dict | list)), None)
        listed = listed[heading] if heading else listed
    if isinstance(listed, dict):
        return _by_keys(listed, heading, classes)
    if not isinstance(listed, list):
        raise ValueError("the labels must be a list, or pairs of a number and a name")
    if listed and all(isinstance(item, dict) for item in listed):
        return in_order([(int(item["id"]), _name(item["name"])) for item in listed], classes)
    return in_order(list(enumerate(map(_name, listed))), None)


def _by_keys(listed: Mapping[Any, Any], heading: str | None, classes: int | None) -> list[str]:
    if listed and all(re.fullmatch(SYNSET, str(key)) for key in listed):
        with suppress(ValueError):
            return _inverted(listed, classes)
        return [_name(listed[synset]) for synset in sorted(listed)]  # ImageNet's order
    is_by_number = heading not in _BY_NAME and all(map(_is_number, listed))
    is_by_name = heading not in _BY_NUMBER and all(map(_is_number, listed.values()))
    if is_by_number:
        names = in_order([(int(key), _name(name)) for key, name in listed.items()], classes)
        other = names
        with suppress(ValueError):
            other = _inverted(listed, classes) if is_by_name else names
        if other != names:
            raise ValueError("both its keys and its values could be the numbers; list the names")
        return names
    if is_by_name:
        return _inverted(listed, classes)
    key = next((key for key in listed if not _is_number(key) and not _is_number(listed[key])), None)
    cause = "" if key is None else f", but {key!r} has none"
    raise ValueError(f"it needs a list under `names`, or a number for each name{cause}")


def _inverted(listed: Mapping[Any, Any], classes: int | None) -> list[str]:
    if not all(map(_is_number, listed.values())):
        raise ValueError("each name needs a number")
    return in_order([(int(number), _name(name)) for name, number in listed.items()], classes)


def _is_number(item: Any) -> bool:
    return isinstance(item, int | str) and str(item).strip().isdecimal()


def _name(item: Any) -> str:
    # ImageNet's well-known index has a synset and then a name for each class.
    name = item[-1] if isinstance(item, list | tuple) else item
    if not isinstance(name, str | int | float | None):
        raise ValueError(f"a name must be text, not a {type(name).__name__}")
    return "" if name is None else str(name)


def places_among(names: Sequence[str], labels: Sequence[str]) -> list[list[int]]:
    """For each name, the labels that it can mean.

    Short of the same spelling, case and punctuation do not count, and a name may be one of the
    synonyms that a label lists between commas.
    """
    exact, loose, synonyms = (defaultdict[str, list[int]](list) for _ in range(3))
    for place, label in enumerate(labels):
        exact[unicodedata.normalize("NFC", label)].append(place)
        loose[_loosely(label)].append(place)
        for synonym in set(map(_loosely, label.split(","))):
            synonyms[synonym].append(place)
    return [
        exact[unicodedata.normalize("NFC", name)]
        or loose[_loosely(name)]
        or synonyms[_loosely(name)]
        for name in names
    ]


def _loosely(name: str) -> str:
    return re.sub(
        r"[\s_]+|(?<=\w)-(?=\w)", " ", unicodedata.normalize("NFC", name.casefold())
    ).strip()

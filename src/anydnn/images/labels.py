"""The names of a classifier's classes."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from anydnn.errors import InputError
from anydnn.images.configs import config_beside, interpreting, read_json
from anydnn.onnx import Model


def labels_of(model: Model) -> tuple[list[str], str]:
    """The names in the model's metadata or the config.json beside it, and which; or none."""
    if "labels" in model.metadata:
        with interpreting("the model's own `labels`"):
            return _names(json.loads(model.metadata["labels"])), "the model's metadata"
    config, origin = config_beside(model, "config.json")
    if listed := config.get("id2label") or config.get("label_names"):
        with interpreting(origin):
            return _names(listed), origin
    return [], ""


def read_labels(file: str | os.PathLike[str]) -> list[str]:
    """Reads text with a name on each line, or a .json file: a list, or names by number."""
    path = Path(file)
    if path.suffix.lower() == ".json":
        listed = read_json(path)
        with interpreting(str(path)):
            return _names(listed.get("id2label", listed) if isinstance(listed, dict) else listed)
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; save it with that encoding")
    return [line.strip() for line in text.replace("\x1a", "").splitlines() if line.strip()]


def _names(listed: Any) -> list[str]:
    if isinstance(listed, dict):
        listed = [listed[str(number)] for number in range(len(listed))]
    if not isinstance(listed, list):
        raise ValueError("the labels must be a list, or an object with a name for each number")
    # ImageNet's well-known index has a synset and then a name for each class.
    names = (name[-1] if isinstance(name, list) else name for name in listed)
    return [f"class {n}" if name in (None, "") else str(name) for n, name in enumerate(names)]

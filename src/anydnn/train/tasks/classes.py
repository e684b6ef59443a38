"""Matches the classes that samples name with those that a model already knows."""

from __future__ import annotations

import json
from collections.abc import Sequence

from anydnn.errors import InputError
from anydnn.images.labels import class_count, labels_of, places_among
from anydnn.onnx.serving.model import Model
from anydnn.train.tasks.data import LabelledSamples


def match_classes(model: Model, samples: LabelledSamples, *, keep_head: bool) -> bool:
    """Numbers the samples' classes as the model does, and returns whether its head is to stay.

    It stays if it is asked to, or if it has exactly these classes.
    """
    names, classes = samples.class_names, class_count(model)
    if names is None:
        return keep_head
    labels, origin = labels_of(model)
    if classes not in (None, len(labels)):
        labels = []
    places = places_among(names, labels)
    if not any(places) and all(name.isdecimal() for name in names) and (keep_head or not labels):
        numbers = [str(number) for number in range(classes or 0)]
        if all(by_number := places_among([str(int(name)) for name in names], numbers)):
            places, labels = by_number, labels or [_spelled(n, names) for n in numbers]
    chosen = [found[0] for found in places if len(found) == 1]
    is_matched = len(set(chosen)) == len(names)
    is_vector = len(model.outputs[0].shape or ()) <= 2
    if is_matched and (keep_head or (is_vector and len(names) == len(labels))):
        samples.renumber(chosen, labels)
        return True
    if keep_head:
        if labels and (any(places) or len(names) != len(labels)):
            cause = _mismatch(names, places, labels)
            raise InputError(f"the head cannot be kept: by {origin}, {cause}")
        if classes is not None and len(names) > classes:
            raise InputError(f"the head cannot be kept: it has {classes} classes, not {len(names)}")
        unused = [f"class {number}" for number in range(len(names), classes or 0)]
        samples.renumber(range(len(names)), [*names, *unused])
    elif labels:  # A Job replaces a head that this says is for other classes.
        model.metadata["labels"] = json.dumps(labels)
    return keep_head


def _spelled(number: str, names: Sequence[str]) -> str:
    return next((name for name in names if int(name) == int(number)), number)


def _mismatch(names: Sequence[str], places: Sequence[Sequence[int]], labels: Sequence[str]) -> str:
    taken: dict[int, str] = {}
    for name, found in zip(names, places, strict=True):
        if not found:
            shown = ", ".join(map(repr, labels[:8])) + ", ..." * (len(labels) > 8)
            return f"it has no class {name!r}, only {shown}"
        if len(found) > 1:
            return f"{name!r} may be its class {found[0]} or {found[1]}"
        if taken.setdefault(found[0], name) != name:
            return f"{taken[found[0]]!r} and {name!r} are both its class {labels[found[0]]!r}"
    raise AssertionError("every name has a class of its own")

"""Checkpoints: safetensors files, with the format's version and the run's progress as metadata.

From format 2, tensors that are still as the model's file has them are named by digests alone.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from anydnn.errors import InputError, UnsupportedError
from anydnn.files import replacing
from anydnn.network.keys import digest_of
from anydnn.network.varying import Origin
from anydnn.onnx.serving.adapters import is_same
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array
from anydnn.tensor.layout import Layout

FORMAT = 2
_FORMAT_KEY = "anydnn_checkpoint_format"
_RULES_KEY = "anydnn_learning_rules"
"""Absent from the first checkpoints, whose Trainers chose what learns by other rules."""
_ORIGINS_KEY = "anydnn_programs"
"""For each rank, what its programs were compiled for: that decides the last bits of each step."""
_FROZEN_KEY = "anydnn_frozen"

Origins = dict[str, list[Origin]]


@dataclass
class Progress:
    steps: int = 0
    """The optimiser's."""
    gathered: int = 0
    """Batches whose gradients wait for the optimiser's next step."""
    epoch: int = 0
    batch: int = 0
    """The epochs, and the batches of the next, that an unfinished `fit` has done."""
    loss_sum: float = 0.0
    terms: float = 0.0
    """Of the epoch so far."""
    history: list[dict[str, float]] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    """The caller's own."""


@dataclass
class Frozen:
    """What a run does not change, and so finds again when it loads its model."""

    arrays: Mapping[str, Array] = field(default_factory=dict)
    """By their keys in a checkpoint, as they were loaded. Some are no variables."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """Options that give the trained weights their meaning."""
    _digests: dict[str, str] = field(default_factory=dict, init=False)

    def _digest(self, key: str) -> str:
        if key not in self._digests:
            self._digests[key] = digest_of(self.arrays[key])[:16]
        return self._digests[key]

    def notes(self, present: Mapping[str, Array]) -> dict[str, str]:
        """Its settings, and a digest of each array that no one has overwritten."""
        same = (key for key, x in self.arrays.items() if is_same(x, present.get(key, x)))
        return {**self.settings, **{key: self._digest(key) for key in same}}

    def left_out_of(self, path: Path, variables: Collection[str]) -> dict[str, Array]:
        """For a file that `read` accepts."""
        try:
            with safe_open(path, "numpy") as file:
                notes = dict(json.loads(file.metadata().get(_FROZEN_KEY, "{}")))
        except (TypeError, ValueError) as error:
            raise InputError(f"{path} is corrupt ({error})") from None
        for name, now in self.settings.items():
            if notes.get(name, now) != now:
                raise InputError(f"{path} is of a run whose {name} was {notes[name]}, not {now}")
        keys = [key for key in self.arrays if key in notes]
        if other := next((key for key in keys if notes[key] != self._digest(key)), None):
            raise InputError(
                f"{path} comes from another model: it holds only what training changed, and "
                f"{other!r} differs. Load the file that its run started from"
            )
        return {key: self.arrays[key] for key in keys if key in variables}


def write(
    path: Path,
    arrays: Mapping[str, Array],
    progress: Progress,
    origins: Sequence[Origins],
    frozen: Frozen,
) -> None:
    """The file appears whole or not at all."""
    left_out = frozen.notes(arrays)
    stored = {key: np.asarray(x, order="C") for key, x in arrays.items() if key not in left_out}
    # NumPy has no bfloat16 of its own, so safetensors could not hand one back.
    stored |= {key: x.view(np.uint16) for key, x in stored.items() if x.dtype == dtypes.bfloat16}
    notes = {_FORMAT_KEY: str(FORMAT), _RULES_KEY: "2", "progress": json.dumps(asdict(progress))}
    notes[_ORIGINS_KEY] = json.dumps(origins, default=asdict)
    notes[_FROZEN_KEY] = json.dumps(left_out)
    contents = save(stored, notes)
    with replacing(path) as file:
        file.write(contents)


def read(path: Path) -> tuple[dict[str, Array], Progress]:
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if _FORMAT_KEY not in metadata:
                raise InputError(f"{path} is a safetensors file, but not a Trainer's checkpoint")
            if (version := int(metadata[_FORMAT_KEY])) > FORMAT:
                raise UnsupportedError(
                    f"{path} is a checkpoint of format {version}, but this version of anydnn "
                    f"reads up to format {FORMAT}; upgrade it"
                )
            progress = _checked(Progress(**json.loads(metadata["progress"])))
            return {key: file.get_tensor(key) for key in file.keys()}, progress  # noqa: SIM118
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}") from None
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is truncated, corrupt or not a checkpoint ({error})") from None


def read_origins(path: Path) -> list[Origins]:
    """Of a file that `read` accepts. The first checkpoints have none."""

    def origin(fields: dict[str, Any]) -> Origin:
        x = Origin(**fields)
        shapes = (size for shape in x.shapes.values() for size in shape)
        numbers = [*shapes, *x.sizes.values(), *x.lowest.values(), x.last_used]
        if not all(type(n) is int and n >= 0 for n in numbers) or any(
            least > min(x.sizes[name], 1) for name, least in x.lowest.items()
        ):
            raise ValueError(f"a program is recorded as {fields}")
        steps = {name: list(map(str, others)) for name, others in x.steps.items()}
        return replace(x, changed=list(map(str, x.changed)), steps=steps)

    try:
        with safe_open(path, "numpy") as file:
            ranks = json.loads(file.metadata().get(_ORIGINS_KEY, "[]"))
        return [{name: list(map(origin, x)) for name, x in rank.items()} for rank in ranks]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is corrupt ({error})") from None


def _checked(progress: Progress) -> Progress:
    for name, default in vars(Progress()).items():
        given = getattr(progress, name)
        if type(given) is not type(default) or (isinstance(given, int) and given < 0):
            raise ValueError(f"its {name} is {given!r}")
    return progress


def under_present_rules(
    path: Path, arrays: Mapping[str, Array], keys: Collection[str], present: Callable[[str], Array]
) -> dict[str, Array]:
    """Under other rules a buffer may have moments, and a weight none. Every weight is kept."""

    def role(key: str) -> str | None:
        owner, *rest = key.split("/", 2)
        return rest[0] if owner == "trainer" and len(rest) == 2 else None

    with safe_open(path, "numpy") as file:
        if _RULES_KEY in file.metadata() or set(map(role, arrays)) != set(map(role, keys)):
            return dict(arrays)
    kept = {key: x for key, x in arrays.items() if key in keys or not role(key)}
    for key in (key for key in keys if key not in kept):
        is_weight = key.startswith(("model/", "trainer/lora "))
        if is_weight or role(key):
            kept[key] = present(key) if is_weight else np.zeros_like(present(key))
    if (key := "trainer/terms") in keys and key in kept and kept[key].shape != present(key).shape:
        kept[key] = np.full_like(present(key), kept[key].max())
    return kept


def fitted(
    path: Path, arrays: Mapping[str, Array], layouts: Mapping[str, Layout]
) -> dict[str, Array]:
    """The arrays in the variables' own types, if there is exactly one that fits each variable."""
    mismatch = f"{path} comes from another model, optimiser or choice of weights"
    if missing := [key for key in layouts if key not in arrays]:
        raise InputError(f"{mismatch}: it lacks {missing[0]!r}")
    if surplus := [key for key in arrays if key not in layouts]:
        raise InputError(f"{mismatch}: this Trainer has no {surplus[0]!r}")
    typed = {}
    for key, layout in layouts.items():
        x = arrays[key]
        is_bits = x.dtype == np.uint16 and layout.dtype == dtypes.bfloat16
        x = typed[key] = x.view(dtypes.bfloat16) if is_bits else x
        if (x.dtype, x.shape) != (layout.dtype, layout.shape):
            raise InputError(
                f"{mismatch}: its {key!r} is {x.dtype} {x.shape}, not {layout.dtype} {layout.shape}"
            )
    return typed

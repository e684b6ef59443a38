"""A batch of tokens as a language model's step takes it. It is checked and arranged on the host.

With its padding on the right, a causal model needs no mask. Only the places whose next token
counts get logits.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from anydnn.errors import InputError
from anydnn.ops.losses import IGNORED
from anydnn.tensor.dtype import Array
from anydnn.text.decoder import MASK, Decoder
from anydnn.train.objective import TARGETS

PLACES = "the places that count"

CHUNK_ROWS = {"cpu": 256, "gpu": 512}
"""Enough for the head's products to be bound by arithmetic."""
_ALIGNMENT = 16


def token_feeds(
    decoder: Decoder, inputs: Any, targets: Any, device_kind: str
) -> Iterator[dict[str, Array]]:
    """One feed; one for each row if the model's batch is fixed at 1; none for an empty batch."""
    tokens, labels = _arranged(*_checked(decoder, inputs, targets))
    if not tokens.size:
        return
    _check_ranges(decoder, tokens, labels)
    if spare := (decoder.fixed_width or tokens.shape[1]) - tokens.shape[1]:
        tokens = np.pad(tokens, [(0, 0), (0, spare)])
        labels = np.pad(labels, [(0, 0), (0, spare)], constant_values=IGNORED)
    most, size = CHUNK_ROWS.get(device_kind, CHUNK_ROWS["cpu"]), decoder.fixed_batch or len(tokens)
    for start in range(0, len(tokens), size):
        rows = slice(start, start + size)
        own = {decoder.tokens.name: tokens[rows].astype(decoder.tokens.dtype)}
        yield own | _in_chunks(labels[rows].ravel(), most)


def _checked(decoder: Decoder, inputs: Any, targets: Any) -> tuple[Array, Array, Array]:
    """The tokens, whether each is real, and the labels."""
    name = decoder.tokens.name
    given = dict(inputs) if isinstance(inputs, Mapping) else {name: inputs}
    if name not in given or given.keys() - {name, MASK}:
        raise InputError(f"next_token takes {name!r} and perhaps {MASK!r}, not {list(given)}")
    tokens = _matrix(name, given[name])
    mask = _matrix(MASK, given.get(MASK, np.ones_like(tokens)), tokens.shape)
    if not np.isin(mask, (0, 1)).all():
        raise InputError(f"{MASK} must hold only 0 and 1")
    return tokens, mask == 1, tokens if targets is None else _matrix(TARGETS, targets, tokens.shape)


def _matrix(name: str, data: Any, shape: tuple[int, ...] | None = None) -> Array:
    try:
        array = np.asarray(data)
    except ValueError:
        raise InputError(f"{name}: its rows differ in length; pad them, and give {MASK}") from None
    if array.ndim != 2 or array.shape != (shape or array.shape) or array.dtype.kind not in "iub":
        raise InputError(
            f"{name} must be whole numbers of the shape {shape or '(batch, tokens)'}, "
            f"not {array.dtype} {array.shape}"
        )
    return array.astype(np.int64)


def _arranged(tokens: Array, is_real: Array, labels: Array) -> tuple[Array, Array]:
    """Each row's real tokens come first, and each has the label of the one after it."""
    order = np.argsort(~is_real, 1, kind="stable")
    tokens = np.take_along_axis(np.where(is_real, tokens, 0), order, 1)
    labels = np.take_along_axis(np.where(is_real, labels, IGNORED), order, 1)
    return tokens, np.pad(labels[:, 1:], [(0, 0), (0, 1)], constant_values=IGNORED)


def _check_ranges(decoder: Decoder, tokens: Array, labels: Array) -> None:
    if decoder.context and tokens.shape[1] > decoder.context:
        raise InputError(
            f"the batch has {tokens.shape[1]:,} tokens in each row, "
            f"but the model's context is {decoder.context:,}"
        )
    known = decoder.vocabulary or np.inf
    for what, numbers in {"token": tokens, "label": labels[labels != IGNORED]}.items():
        if len(unknown := numbers[(numbers < 0) | (numbers >= known)]):
            raise InputError(f"the {what} {unknown[0]} is not in the model's vocabulary")


def _in_chunks(labels: Array, most: int) -> dict[str, Array]:
    """The labels that count and their places, in as few chunks as may be, all of one size."""
    places = np.flatnonzero(labels != IGNORED)
    count = max(len(places), 1)
    chunks = -(-count // most)
    spare = 0, -(-count // (chunks * _ALIGNMENT)) * chunks * _ALIGNMENT - len(places)
    return {
        PLACES: np.pad(places, spare).reshape(chunks, -1),
        TARGETS: np.pad(labels[places], spare, constant_values=IGNORED).reshape(chunks, -1),
    }

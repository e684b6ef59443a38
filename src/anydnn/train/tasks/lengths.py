"""Batches of texts of like lengths, which need little padding."""

from __future__ import annotations

import numpy as np

from anydnn.tensor.dtype import Array
from anydnn.train.tasks.data import in_batches

_BATCHES_SORTED_TOGETHER = 50


def by_length(
    order: Array, lengths: Array, size: int, random: np.random.Generator | None = None
) -> list[Array]:
    """Cuts these samples into batches, all full but one. `lengths` is of all samples.

    For training, `order` is shuffled and `random` is given. Only a stretch of it is then sorted at
    a time, so that a sample meets other ones in each epoch, and the batches are shuffled in turn.
    The longest comes first, so that a run which needs too much memory fails at once.
    """
    stretch = size * _BATCHES_SORTED_TOGETHER if random else len(order) or 1
    ranked = (x[np.argsort(-lengths[x], kind="stable")] for x in in_batches(order, stretch))
    batches = [batch for part in ranked for batch in in_batches(part, size)]
    if random and batches:
        longest = batches.pop(int(np.argmax([lengths[batch[0]] for batch in batches])))
        return [longest, *(batches[place] for place in random.permutation(len(batches)))]
    return batches

"""A loss whose gradient one batch makes infinite."""

import numpy as np

from anydnn import ops
from tests.support.train_helpers import batch_of

IMAGE = (3, 6, 5)


def steep(outputs, targets):
    """Where a target is 0 it is finite, and its slope is not."""
    y = outputs["y"]
    return ops.mean(ops.sqrt(y - y + targets) + y * y)


def batch(is_bad=False, size=4, shape=IMAGE, seed=0):
    targets = np.ones((size, 3), np.float32)
    targets[-1, 1] = not is_bad
    return batch_of(size, shape, seed)[0], targets

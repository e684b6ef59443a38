"""Reading a small result without waiting for the work that is queued after it."""

from __future__ import annotations

import numpy as np

from anydnn.runtime.device import DeviceArray
from anydnn.tensor.dtype import Array


class Download:
    """The queue is in order, so it asks at once for the array, and for the words that doubt it."""

    def __init__(self, array: DeviceArray) -> None:
        self._array = array
        self._words = [(word, word.queued) for word, _ in array.doubts]
        self._arrived = array.device.peek([array.memory, *[x.memory for x, _ in self._words]])

    def numpy(self) -> Array:
        """As the array's own, which also serves if anything is unusual."""
        arrived, layout = self._arrived(), self._array.layout
        if arrived is None or any(b"".join(arrived[1:])) or not layout.is_plain:
            return self._array.numpy()
        for word, runs in self._words:
            word.cleared = max(word.cleared, runs)
        return np.ndarray(layout.shape, layout.dtype, arrived[0])

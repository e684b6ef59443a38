"""Counting what passes between the host and a device."""

from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def transfers(device):
    """The size of each, in either direction."""
    sizes = []

    def noting(real):
        return lambda memory, array, *rest: sizes.append(array.nbytes) or real(memory, array, *rest)

    with (
        patch.object(device, "read", noting(device.read)),
        patch.object(device, "write", noting(device.write)),
    ):
        yield sizes

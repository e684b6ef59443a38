"""Tells by its values that a tensor was computed from a formula, and so is no learned weight.

Learning leaves noise in every element, so a trained tensor meets none of these exact relations.
An untrained one may be all ones or zeros, which therefore counts as no formula.
"""

from __future__ import annotations

import numpy as np

from anydnn.tensor.dtype import Array

_MASKING = -1e4
"""What is added to a score to leave it out is this, or lower."""
_ROUNDING = 1e-2
"""Enough for a table that was stored in bfloat16."""
_LINES = 32
"""How many rows of a table are looked at. A large embedding then costs no time."""


def is_uniform(array: Array) -> bool:
    return bool(array.size and array.flat[0] == array.flat[-1] and (array == array.flat[0]).all())


def is_vector(array: Array) -> bool:
    return array.size == max(array.shape, default=1)


def hides_scores(array: Array) -> bool:
    return bool(array.min().astype(np.float64) <= _MASKING)


def is_mask(array: Array) -> bool:
    if array.size <= 2 or len(np.unique(array.flat[:_LINES].astype(np.float32))) > 2:
        return False
    values = np.unique(array.astype(np.float32))
    return len(values) == 2 and 0 in values


def is_monotonic(array: Array) -> bool:
    steps = np.diff(array.astype(np.float64).ravel())
    return is_vector(array) and bool((steps <= 0).all() or (steps >= 0).all())


def _tables(array: Array) -> list[Array]:
    """The first rows along each axis, unless it is a vector."""
    x = array.squeeze()
    rows = (np.moveaxis(x, axis, 0)[:_LINES] for axis in range(x.ndim if x.ndim > 1 else 0))
    return [part.astype(np.float64).reshape(len(part), -1) for part in rows]


def is_sinusoidal(array: Array, fewest_rows: int = 4) -> bool:
    """Sines, cosines or both, of positions times rates."""
    return any(_has_pairs(x) or _has_waves(x, fewest_rows) for x in _tables(array))


def _has_pairs(table: Array) -> bool:
    """Where each sine has its cosine, their squares average a half in any row but a padding's."""
    rows = table[table.any(1)]
    if len(rows) < 2 or rows.shape[1] < 4 or len(np.unique(rows[:, :_LINES])) < 4:
        return False
    power = np.mean(rows**2, 1) / np.max(rows**2)
    return bool(np.abs(power - 0.5).max() < _ROUNDING / 2)


def _has_waves(table: Array, fewest_rows: int) -> bool:
    """A wave starts at 0 or at its peak, and x[n - 1] + x[n + 1] is a fixed multiple of x[n]."""
    sizes = np.abs(table)
    peak = sizes.max()
    is_between = np.minimum(sizes, peak - sizes) > _ROUNDING * peak
    if len(table) < fewest_rows or is_between[0].any() or is_between.mean() < 0.02:
        return False
    middle, around = table[1:-1], table[:-2] + table[2:]
    multiple = (middle * around).sum(0) / np.maximum((middle**2).sum(0), 1e-30)
    return bool(np.abs(around - multiple.clip(-2, 2) * middle).max(initial=0) <= _ROUNDING * peak)


def _is_symmetric(rows: Array) -> bool:
    """Each row is its own mirror image, up to signs. A periodic window is, after its first."""
    sizes = np.abs(rows.astype(np.float64))
    return sizes.shape[1] > 2 and any(
        x.shape[1] > 2 and np.abs(x - x[:, ::-1]).max() <= 1e-4 * np.ptp(sizes) > 0
        for x in (sizes, sizes[:, 1:])
    )


def is_fixed_filter(kernel: Array) -> bool:
    """A convolution's kernel that blurs, finds edges or takes a Fourier transform."""
    filters = kernel[:_LINES].reshape(-1, int(np.prod(kernel.shape[2:])))
    is_box = kernel.shape[1] == 1 and filters.shape[1] > 1 and is_uniform(kernel)
    return bool(is_box and np.isclose(filters[0].sum(), 1)) or _is_symmetric(filters)


def is_filter_bank(matrix: Array) -> bool:
    """Weights of averages over a few neighbours, as mel filters and interpolations are."""
    if matrix.size < 64 or (matrix.flat[: _LINES**2] < 0).any() or matrix.min() < 0:
        return False
    return 0 < int(np.count_nonzero(matrix)) < matrix.size / 4 and not is_mask(matrix)


def is_regular(array: Array) -> bool:
    """A grid, a window, a progression, or slopes times distances."""
    if array.size <= 2 or is_uniform(array):
        return False
    start = array.flat[: _LINES**3].astype(np.float64)
    if not (start * 2 % 1).any():
        return True
    # One step of Adam leaves a gain with two values, which may lie symmetrically by chance.
    if len(np.unique(start)) > 2 and _is_symmetric(array.reshape(1, -1)):
        return True
    if is_vector(array):
        if array.size < 4 or (start <= 0).any():
            return False
        ratios = start[1:] / start[:-1]
        return bool(np.ptp(ratios) < 1e-3 * abs(ratios[0] - 1))
    return is_sinusoidal(array, fewest_rows=2) or any(map(_has_even_steps, _tables(array)))


def _has_even_steps(table: Array) -> bool:
    steps = np.abs(np.diff(table, axis=0))
    return len(steps) > 1 and bool(
        (np.ptp(steps, axis=0) <= _ROUNDING * steps.max(0)).all() and steps.any()
    )

"""Small problems whose answers are known, for templates' self-checks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from anydnn import ops
from anydnn.graph.topology import Topology
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType

# Each is more than one tile, and ends in a ragged one.
_ROWS, _COLUMNS, _DEPTH, _HEAD = 136, 72, 144, 32

Example = tuple[Topology, dict[str, Array], Array]
"""A topology, its feed, and the right answer for its output `y`."""


class SelfCheck(NamedTuple):
    example: Callable[..., Example]
    """Takes the operands' types."""
    parameters: Mapping[str, Any]
    """Those that the template is forced to have."""


def _numbers(dtype: DType, *shape: int) -> Array:
    """Small whole numbers, which every type holds exactly."""
    lowest = 0 if dtype.kind == "u" else -2
    return np.random.default_rng(shape).integers(lowest, 3, shape).astype(dtype)


def product(a_type: DType, b_type: DType, by_weights: bool = False) -> Example:
    left, right = _numbers(a_type, _ROWS, _DEPTH), _numbers(b_type, _DEPTH, _COLUMNS)
    topology, feed = Topology(), {"a": left} if by_weights else {"a": left, "b": right}
    a = topology.input("a", left.shape, a_type)
    b = right if by_weights else topology.input("b", right.shape, b_type)
    topology.output("y", a @ b if dtypes.is_float(a_type) else ops.integer_matmul(a, b))
    return topology, feed, left.astype(np.float64) @ right.astype(np.float64)


def padded_product(a_type: DType, b_type: DType) -> Example:
    """Its left operand is no plain matrix, as a convolution's is not."""
    left, right = _numbers(a_type, _ROWS, _DEPTH), _numbers(b_type, _DEPTH, _COLUMNS)
    topology, padding = Topology(), [(3, 2), (0, 0)]
    a = ops.pad(topology.input("a", left.shape, a_type), padding)
    topology.output("y", a @ right if dtypes.is_float(a_type) else ops.integer_matmul(a, right))
    wanted = np.pad(left.astype(np.float64), padding) @ right.astype(np.float64)
    return topology, {"a": left}, wanted


def convolution(a_type: DType, b_type: DType) -> Example:
    """With three taps along lines of 34 pixels, whose features lie side by side."""
    pixels, weights = _numbers(a_type, 4, 34, 64), _numbers(b_type, _COLUMNS, 64, 3)
    topology = Topology()
    x = topology.input("x", pixels.shape, a_type).transpose(0, 2, 1)
    topology.output("y", ops.convolution(x, weights, padding=1).transpose(0, 2, 1))
    padded = np.pad(pixels.astype(np.float64), [(0, 0), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, 3, 1)
    wanted = np.tensordot(windows, weights.astype(np.float64), ((2, 3), (1, 2)))
    return topology, {"x": pixels}, wanted


def few_rows(a_type: DType, b_type: DType) -> Example:
    left, right = _numbers(a_type, 5, 544), _numbers(b_type, 544, 250)
    topology = Topology()
    topology.output("y", topology.input("a", left.shape, a_type) @ right)
    return topology, {"a": left}, left.astype(np.float64) @ right.astype(np.float64)


def products_in_turn(dtype: DType) -> Example:
    """Each needs every row of the one before."""
    feed, topology = {"x": _numbers(dtype, _COLUMNS, _COLUMNS) / 8}, Topology()
    y = x = topology.input("x", feed["x"].shape, dtype)
    for _ in range(4):
        y = x @ y
    topology.output("y", y)
    return topology, feed, np.linalg.matrix_power(feed["x"].astype(np.float64), 5)


def attention_of_few_rows(dtype: DType) -> Example:
    """With keys enough for several groups."""
    return attention(dtype, queries=3, length=1100)


def attention(dtype: DType, queries: int = _ROWS, length: int = _ROWS) -> Example:
    feed = dict(zip("qkv", _numbers(dtype, 3, 2, length, _HEAD), strict=True))
    feed["q"], topology = feed["q"][:, :queries].copy(), Topology()
    q, k, v = (topology.input(name, x.shape, dtype) for name, x in feed.items())
    topology.output("y", ops.softmax(q @ k.transpose(0, 2, 1) * 0.125, -1) @ v)
    rows, keys, values = (x.astype(np.float64) for x in feed.values())
    weights = np.exp(rows @ keys.mT * 0.125)
    return topology, feed, weights / weights.sum(-1, keepdims=True) @ values

"""Tensor-core kernels rest on inline PTX, which no driver promises to take. So before the first use
of a template for some types, it computes a small problem whose answer is known."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from anydnn import ops
from anydnn.errors import DeviceError
from anydnn.graph.topology import Topology
from anydnn.kernels.accessors import Kernel
from anydnn.kernels.nvidia import copy_engine
from anydnn.kernels.problems import AttentionProblem, GemmProblem
from anydnn.kernels.selector import Override
from anydnn.kernels.source import generator_version
from anydnn.runtime import Device
from anydnn.runtime.cache import DiskCache
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType

TENSOR_CORE_TEMPLATES = ("gemm_mma", "gemm_wgmma", "attention_mma")

# Each is more than one tile, and ends in a ragged one.
_ROWS, _COLUMNS, _DEPTH, _HEAD = 136, 72, 144, 32
_TOLERANCE = 1e-2
_TILE = {"rows": 64, "columns": 64, "splits": 1}
_COPYING = "gemm_wgmma with the copy engine"
_FORCED: dict[str, dict[str, Override]] = {
    "gemm_mma": {"gemm": ("gemm_mma", _TILE)},
    "gemm_wgmma": {"gemm": ("gemm_wgmma", _TILE)},
    "attention_mma": {"attention": "attention_mma"},
    "chain": {"gemm": ("gemm_mma", _TILE)},
    _COPYING: {"gemm": ("gemm_wgmma", {"threads": copy_engine.THREADS})},
}

Evaluate = Callable[[Topology, dict[str, Array], dict[str, Override]], dict[str, Any]]
"""Runs a topology on a feed, with these kernels forced."""
_Example = tuple[Topology, dict[str, Array], Array]
"""A topology, its feed, and the right answer."""


def check_first_uses(kernels: Iterable[Kernel], device: Device, evaluate: Evaluate) -> None:
    """Raises DeviceError for a wrong answer. Only success is remembered."""
    passed = DiskCache("self-checks", f"{device.driver}|{device.target}|{generator_version()}")
    uses = ((_form(k), _operand_types(k)) for k in kernels if k.source.template in _FORCED)
    examples: dict[str, Callable[..., _Example]] = {
        "chain": _products_in_turn,
        "attention_mma": _attention,
        _COPYING: partial(_product, by_weights=True),
    }
    for template, types in dict.fromkeys(uses):
        use = f"{template} for {' by '.join(map(str, types))}"
        if passed.get(use):
            continue
        topology, feed, wanted = examples.get(template, _product)(*types)
        got = evaluate(topology, feed, _FORCED[template])["y"].astype(np.float64)
        if not np.linalg.norm(got - wanted) <= _TOLERANCE * np.linalg.norm(wanted):
            raise DeviceError(f"the kernel {use} gave a wrong answer in its self-check")
        passed.put(use, b"passed")


def _form(kernel: Kernel) -> str:
    copies = (kernel.source.template, kernel.group_size) == ("gemm_wgmma", copy_engine.THREADS)
    return _COPYING if copies else kernel.source.template


def _operand_types(kernel: Kernel) -> tuple[DType, ...]:
    if isinstance(kernel.problem, GemmProblem):
        return kernel.problem.a.dtype, kernel.problem.b.dtype
    return (
        kernel.problem.dtype if isinstance(kernel.problem, AttentionProblem) else dtypes.float16,
    )


def _numbers(dtype: DType, *shape: int) -> Array:
    """Small whole numbers, which every type holds exactly."""
    lowest = 0 if dtype.kind == "u" else -2
    return np.random.default_rng(shape).integers(lowest, 3, shape).astype(dtype)


def _product(a_type: DType, b_type: DType, by_weights: bool = False) -> _Example:
    left, right = _numbers(a_type, _ROWS, _DEPTH), _numbers(b_type, _DEPTH, _COLUMNS)
    topology, feed = Topology(), {"a": left} if by_weights else {"a": left, "b": right}
    a = topology.input("a", left.shape, a_type)
    b = right if by_weights else topology.input("b", right.shape, b_type)
    topology.output("y", a @ b if dtypes.is_float(a_type) else ops.integer_matmul(a, b))
    return topology, feed, left.astype(np.float64) @ right.astype(np.float64)


def _products_in_turn(dtype: DType) -> _Example:
    """Each needs every row of the one before."""
    feed, topology = {"x": _numbers(dtype, _COLUMNS, _COLUMNS) / 8}, Topology()
    y = x = topology.input("x", feed["x"].shape, dtype)
    for _ in range(4):
        y = x @ y
    topology.output("y", y)
    return topology, feed, np.linalg.matrix_power(feed["x"].astype(np.float64), 5)


def _attention(dtype: DType) -> _Example:
    feed = dict(zip("qkv", _numbers(dtype, 3, 2, _ROWS, _HEAD), strict=True))
    topology = Topology()
    q, k, v = (topology.input(name, x.shape, dtype) for name, x in feed.items())
    topology.output("y", ops.softmax(q @ k.transpose(0, 2, 1) * 0.125, -1) @ v)
    queries, keys, values = (x.astype(np.float64) for x in feed.values())
    weights = np.exp(queries @ keys.mT * 0.125)
    return topology, feed, weights / weights.sum(-1, keepdims=True) @ values

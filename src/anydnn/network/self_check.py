"""Tensor-core kernels rest on inline PTX, which no driver promises to take. So before the first use
of a template for some types, it computes a small problem whose answer is known."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from anydnn import ops
from anydnn.errors import DeviceError
from anydnn.graph.topology import Topology
from anydnn.kernels.accessors import Kernel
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
_FORCED: dict[str, dict[str, Override]] = {
    "gemm_mma": {"gemm": ("gemm_mma", _TILE)},
    "gemm_wgmma": {"gemm": ("gemm_wgmma", _TILE)},
    "attention_mma": {"attention": "attention_mma"},
    "chain": {"gemm": ("gemm_mma", _TILE)},
}

Evaluate = Callable[[Topology, dict[str, Array], dict[str, Override]], dict[str, Any]]
"""Runs a topology on a feed, with these kernels forced."""


def check_first_uses(kernels: Iterable[Kernel], device: Device, evaluate: Evaluate) -> None:
    """Raises DeviceError for a wrong answer. Only success is remembered."""
    passed = DiskCache("self-checks", f"{device.driver}|{device.target}|{generator_version()}")
    uses = (
        (kernel.source.template, _operand_types(kernel))
        for kernel in kernels
        if kernel.source.template in _FORCED
    )
    for template, types in dict.fromkeys(uses):
        use = f"{template} for {' by '.join(map(str, types))}"
        if passed.get(use):
            continue
        example = {"chain": _products_in_turn, "attention_mma": _attention}.get(template, _product)
        topology, feed, wanted = example(*types)
        got = evaluate(topology, feed, _FORCED[template])["y"].astype(np.float64)
        if not np.linalg.norm(got - wanted) <= _TOLERANCE * np.linalg.norm(wanted):
            raise DeviceError(f"the kernel {use} gave a wrong answer in its self-check")
        passed.put(use, b"passed")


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


def _product(a_type: DType, b_type: DType) -> tuple[Topology, dict[str, Array], Array]:
    feed = {"a": _numbers(a_type, _ROWS, _DEPTH), "b": _numbers(b_type, _DEPTH, _COLUMNS)}
    topology = Topology()
    a, b = (topology.input(name, x.shape, x.dtype) for name, x in feed.items())
    topology.output("y", a @ b if dtypes.is_float(a_type) else ops.integer_matmul(a, b))
    return topology, feed, feed["a"].astype(np.float64) @ feed["b"].astype(np.float64)


def _products_in_turn(dtype: DType) -> tuple[Topology, dict[str, Array], Array]:
    """Each needs every row of the one before."""
    feed, topology = {"x": _numbers(dtype, _COLUMNS, _COLUMNS) / 8}, Topology()
    y = x = topology.input("x", feed["x"].shape, dtype)
    for _ in range(4):
        y = x @ y
    topology.output("y", y)
    return topology, feed, np.linalg.matrix_power(feed["x"].astype(np.float64), 5)


def _attention(dtype: DType) -> tuple[Topology, dict[str, Array], Array]:
    feed = dict(zip("qkv", _numbers(dtype, 3, 2, _ROWS, _HEAD), strict=True))
    topology = Topology()
    q, k, v = (topology.input(name, x.shape, dtype) for name, x in feed.items())
    topology.output("y", ops.softmax(q @ k.transpose(0, 2, 1) * 0.125, -1) @ v)
    queries, keys, values = (x.astype(np.float64) for x in feed.values())
    weights = np.exp(queries @ keys.mT * 0.125)
    return topology, feed, weights / weights.sum(-1, keepdims=True) @ values

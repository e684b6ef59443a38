"""Reductions, running totals and sorting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from anydnn import ops
from anydnn.expr.size import Size
from anydnn.graph import compute
from anydnn.graph.node import Value
from anydnn.ops.shapes import normalize_axes
from anydnn.tensor.dtype import DType
from anydnn.torch.converters.registry import converts

Dims: TypeAlias = "int | Sequence[int] | None"


def _axes(x: Value, dims: Dims) -> list[int]:
    """In PyTorch an empty list means every axis, and a single number has an axis 0."""
    return normalize_axes(None if dims == [] or x.ndim == 0 else dims, x.ndim)


def _reduction(reduce: Callable[..., Value]) -> Callable[..., Value]:
    def convert(x: Value, dims: Dims = None, keepdim: bool = False, *, dtype: DType) -> Value:
        return reduce(compute.cast(x, dtype), _axes(x, dims), keepdim)

    return convert


converts("sum", "sum.dim_IntList")(_reduction(ops.sum))
converts("mean", "mean.dim")(_reduction(ops.mean))
converts("prod", "prod.dim_int")(_reduction(ops.prod))
converts("amax", "max")(_reduction(ops.max))
converts("amin", "min")(_reduction(ops.min))
converts("argmax")(ops.argmax)
converts("argmin")(ops.argmin)
converts("max.dim")(lambda x, dim, keep: (ops.max(x, dim, keep), ops.argmax(x, dim, keep)))
converts("min.dim")(lambda x, dim, keep: (ops.min(x, dim, keep), ops.argmin(x, dim, keep)))
converts("_softmax")(lambda x, dim, _: ops.softmax(compute.widen(x), _axes(x, dim)))
converts("_log_softmax")(lambda x, dim, _: ops.log_softmax(compute.widen(x), _axes(x, dim)))


@converts("any", "any.dim", "any.dims")
def _any(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return ops.any(x, dims if x.ndim else None, keepdim)


@converts("var.correction")
def _var(x: Value, dims: Dims, *, correction: float | None, keepdim: bool) -> Value:
    return ops.var(x, _axes(x, dims), keepdim, 1 if correction is None else correction)


@converts("var_mean.correction")
def _var_mean(x: Value, dims: Dims, *, correction: float | None, keepdim: bool) -> Any:
    variance = _var(x, dims, correction=correction, keepdim=keepdim)
    return variance, ops.mean(x, _axes(x, dims), keepdim)


def _running(scan: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, dim, *, dtype: scan(compute.cast(x, dtype), dim) if x.ndim else x


converts("cumsum")(_running(ops.cumsum))
converts("cumprod")(_running(ops.cumprod))


@converts("topk")
def _top_k(x: Value, k: Size, dim: int, largest: bool, _: bool) -> tuple[Value, Value]:
    return ops.top_k(x, k, dim, largest)


@converts("sort")
def _sort(x: Value, dim: int, descending: bool) -> tuple[Value, Value]:
    return ops.top_k(x, x.shape[dim] if x.ndim else 1, dim, descending)


@converts("sort.stable")
def _stable_sort(x: Value, *, stable: bool, dim: int, descending: bool) -> tuple[Value, Value]:
    return _sort(x, dim, descending)

"""Products, convolution, pooling, normalisation and attention, with their backward operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

from anydnn import ops
from anydnn.errors import UnsupportedError
from anydnn.expr.size import Shape, Size, count
from anydnn.graph.autodiff import pull_back
from anydnn.graph.compute import widen
from anydnn.graph.node import Value, with_axis
from anydnn.ops import spatial
from anydnn.ops.attention import Scoring, attend
from anydnn.ops.channels import other_axes
from anydnn.ops.normalization import running_averages
from anydnn.ops.pooling import first_maxima, with_overhang
from anydnn.ops.resampling import Outside
from anydnn.tensor import dtype as dtypes
from anydnn.torch.converters.registry import converts

Ints = Sequence[int]

_SAMPLING = "linear", "nearest", "cubic"

converts("mm", "bmm")(ops.matmul)


@converts("addmm")
def _addmm(c: Value, a: Value, b: Value, *, beta: float, alpha: float) -> Value:
    return ops.gemm(a, b, c, alpha, beta)


def _each(numbers: Ints, rank: int) -> Shape:
    """One number stands for every axis."""
    return tuple(numbers) * (rank if len(numbers) == 1 else 1)


@converts("convolution")
def _convolution(
    x: Value,
    weights: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Value:
    steps, margins, gaps, extra = (
        _each(numbers, x.ndim - 2) for numbers in (stride, padding, dilation, output_padding)
    )
    if transposed:
        return ops.deconvolution(x, weights, bias, steps, margins, gaps, groups, extra)
    return ops.convolution(x, weights, bias, steps, margins, gaps, groups)


@converts("convolution_backward")
def _convolution_backward(grad: Value, x: Value, weights: Value, _: Any, *rest: Any) -> Any:
    *geometry, _ = rest
    found = pull_back(lambda x, w: _convolution(x, w, None, *geometry), [x, weights], grad)
    return *found, ops.sum(grad, other_axes(grad))


def _batched(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """PyTorch's pooling also takes one sample with no batch axis."""

    def convert(*arguments: Any) -> Any:
        if arguments[0].ndim == rank + 2:
            return function(*arguments)
        result = function(*(x[None] if isinstance(x, Value) else x for x in arguments))
        return result[0] if isinstance(result, Value) else [x[0] for x in result]

    return convert


def _window(
    x: Value, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> tuple[Shape, spatial.Geometry]:
    rank = x.ndim - 2
    taps, *placement = (_each(n, rank) for n in (size, stride or size, padding, dilation))
    windows = spatial.geometry(rank, *placement)
    return taps, with_overhang(x, taps, windows) if ceil_mode else windows


def _places(x: Value) -> Value:
    return ops.arange(count(x.shape[2:]), dtype=dtypes.int32).reshape(1, 1, *x.shape[2:])


def _max_pool(x: Value, *geometry: Any) -> tuple[Value, Value]:
    return first_maxima(x, _places(x), *_window(x, *geometry))


def _max_pool_backward(grad: Value, x: Value, *rest: Any) -> Value:
    *geometry, indices = rest
    taps, (steps, margins, gaps) = _window(x, *geometry)
    each_tap = (*grad.shape, *[1] * (x.ndim - 2))
    places = spatial.windows(_places(x), taps, steps, gaps, margins, dtypes.highest(dtypes.int32))
    routed = ops.where(places == indices.reshape(each_tap), grad.reshape(each_tap), 0)
    return spatial.over_taps("add", spatial.unwindows(routed, x.shape[2:], steps, gaps, margins))


def _average_pool(
    x: Value,
    size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Value:
    if divisor is not None:
        taps, windows = _window(x, size, stride, padding, [1], ceil_mode)
        patches = spatial.windows(x, taps, windows.stride, windows.dilation, windows.padding)
        return spatial.over_taps("add", patches) / divisor
    taps, steps, margins = (_each(n, x.ndim - 2) for n in (size, stride or size, padding))
    mode = "average" if counts_padding else "average_no_padding"
    return ops.pooling(x, mode, taps, steps, margins, ceil_mode=ceil_mode)


def _average_pool_backward(grad: Value, x: Value, *geometry: Any) -> Value:
    return pull_back(lambda x: _average_pool(x, *geometry), [x], grad)[0]


def _adaptive_pool(x: Value, shape: Sequence[Size]) -> Value:
    """Axis by axis, the mean of each stretch. Stretches overlap unless the sizes divide."""
    y = widen(x)
    for axis, new in enumerate(shape, x.ndim - len(shape)):
        old = x.shape[axis]
        if old % new == 0:
            y = ops.mean(y.reshape(with_axis(y.shape, axis, new, old // new)), axis + 1)
            continue
        start, stop = ops.arange(new) * old // new, (ops.arange(1, new + 1) * old + new - 1) // new
        place = ops.arange(old)[:, None]
        is_inside = (place >= start) & (place < stop)
        terms = ops.where(is_inside, ops.moveaxis(y, axis, -1)[..., None], 0)
        y = ops.moveaxis(ops.sum(terms, -2) / (stop - start), -1, axis)
    return y


def _adaptive_pool_backward(rank: int, grad: Value, x: Value) -> Value:
    return pull_back(lambda x: _adaptive_pool(x, grad.shape[-rank:]), [x], grad)[0]


def _even_window(x: Value, shape: Sequence[Size]) -> tuple[Any, ...]:
    if any(old % new for old, new in zip(x.shape[2:], shape, strict=True)):
        raise UnsupportedError("the result's sizes do not divide the input's")
    return [old // new for old, new in zip(x.shape[2:], shape, strict=True)], [], [0], [1], False


def _adaptive_max_pool(x: Value, shape: Sequence[Size]) -> tuple[Value, Value]:
    return _max_pool(x, *_even_window(x, shape))


def _adaptive_max_pool_backward(grad: Value, x: Value, indices: Value) -> Value:
    return _max_pool_backward(grad, x, *_even_window(x, grad.shape[2:]), indices)


for _rank in (2, 3):
    converts(f"adaptive_max_pool{_rank}d")(_batched(_adaptive_max_pool, _rank))
    converts(f"adaptive_max_pool{_rank}d_backward")(_batched(_adaptive_max_pool_backward, _rank))
    converts(f"max_pool{_rank}d_with_indices")(_batched(_max_pool, _rank))
    converts(f"max_pool{_rank}d_with_indices_backward")(_batched(_max_pool_backward, _rank))
    converts(f"avg_pool{_rank}d")(_batched(_average_pool, _rank))
    converts(f"avg_pool{_rank}d_backward")(_batched(_average_pool_backward, _rank))
    converts(f"_adaptive_avg_pool{_rank}d")(_adaptive_pool)
    converts(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_pool_backward, _rank))


@converts("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    """PyTorch's decomposition reads the first pixel, at weight zero, for every point outside."""
    return ops.grid_sample(x, grid, _SAMPLING[mode], get_args(Outside)[padding], align_corners)


@converts("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sample_backward(grad: Value, x: Value, grid: Value, *rest: Any) -> list[Value]:
    *settings, _ = rest
    return pull_back(lambda x, grid: _grid_sample(x, grid, *settings), [x, grid], grad)


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    x: Value, scale: Any, shift: Any, mean: Value, variance: Value, _: float, epsilon: float
) -> tuple[Value, Value, Value]:
    return ops.batch_norm(x, mean, variance, scale, shift, epsilon), ops.zeros([0]), ops.zeros([0])


@converts("_native_batch_norm_legit_functional")
def _batch_norm_training(
    x: Value,
    scale: Any,
    shift: Any,
    mean: Value,
    variance: Value,
    training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[Value, ...]:
    if not training:
        return *_batch_norm(x, scale, shift, mean, variance, momentum, epsilon), mean, variance
    batch = ops.batch_norm_training(x, scale, shift, epsilon)
    running = running_averages(batch, mean, variance, momentum, unbiased=True)
    return batch.output, batch.mean, batch.inv_variance, *running


@converts("native_layer_norm")
def _layer_norm(
    x: Value, shape: Sequence[Size], scale: Any, shift: Any, epsilon: float
) -> tuple[Value, Value, Value]:
    axes, wide = range(x.ndim - len(shape), x.ndim), widen(x)
    mean, variance = ops.mean(wide, axes, True), ops.var(wide, axes, True)
    return ops.layer_norm(x, scale, shift, axes, epsilon), mean, ops.rsqrt(variance + epsilon)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Value | None,
    scale: float | None,
) -> tuple[Value, Value]:
    if dropout:
        raise UnsupportedError("its dropout is not supported")
    scoring = Scoring(scale, after=0 if is_causal else None, zeroes="empty")
    part = partial(attend, query, key, value, attn_mask, scoring)
    return part(), part(part="log_sums")


@converts("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    result: Value,
    _: Value,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Value | None,
    scale: float | None,
) -> list[Value]:
    def forward(q: Value, k: Value, v: Value) -> Value:
        return _attention(q, k, v, dropout, is_causal, attn_mask=attn_mask, scale=scale)[0]

    return pull_back(forward, [query, key, value], grad)

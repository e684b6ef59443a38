"""Normalisations. Their statistics are float32 whatever the tensor's type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from anydnn.errors import ShapeError
from anydnn.expr.size import ceil_divide, count
from anydnn.graph import compute, movement
from anydnn.graph.compute import elementwise, typed_like, widen
from anydnn.graph.leaves import as_value
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive, whole_primitive
from anydnn.ops import spatial
from anydnn.ops.channels import other_axes, per_channel, require_same_shape
from anydnn.ops.choices import check_choice, check_epsilon
from anydnn.ops.shapes import normalize_axes

# The share of a batch whose mean centres the sums. It bounds their cancellation to this factor.
_PILOT_FRACTION = 32


def _affine(y: Value, scale: Value | None, shift: Value | None) -> Value:
    y = y if scale is None else y * widen(scale)
    return y if shift is None else y + widen(shift)


def _affine_per_channel(y: Value, scale: Value | None, shift: Value | None) -> Value:
    return _affine(
        y,
        None if scale is None else per_channel("scale", scale, y),
        None if shift is None else per_channel("shift", shift, y),
    )


def _inverse_power(base: Value, exponent: float) -> Value:
    """base ** -exponent. The usual exponents need roots alone, which are many times faster."""
    if exponent not in (0.5, 0.75):
        return elementwise("power", base, -exponent)
    root = elementwise("rsqrt", base)
    return root if exponent == 0.5 else root * elementwise("sqrt", root)


@primitive
def lrn(
    x: Value,
    size: int,
    k: float = 1.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    region: Literal["across_channel", "within_channel"] = "across_channel",
) -> Value:
    """Local response normalisation: x * (k + alpha * the window's mean of x²) ** -beta.

    The window covers `size` features, or `size` places on each spatial axis. An even one has its
    extra element on the high side. Places outside the tensor count as zeros.
    """
    if not isinstance(size, int) or size < 1:
        raise ShapeError(f"the size of normalization must be a positive integer, got {size}")
    check_choice("region", region, ("across_channel", "within_channel"))
    other_axes(x)
    axes = [1] if region == "across_channel" else range(2, 2 + spatial.spatial_rank(x))
    wide = neighbours = widen(x)
    for axis in axes:
        padded = movement.pad_axis(neighbours, axis, (size - 1) // 2, size // 2)
        neighbours = movement.Window(axis, size)(padded)
    squares = compute.reduce("add", neighbours * neighbours, range(x.ndim, neighbours.ndim))
    base = squares.reshape(x.shape) * (alpha / size ** len(axes)) + k
    return typed_like(wide * _inverse_power(base, beta), x)


@lrn.define_info
def _(x: str, size: int, k: float, alpha: float, beta: float, region: str) -> dict[str, Any]:
    window = {"size of normalization": size, "normalization region": region.replace("_", " ")}
    return {"lrn info": {"input id": x, "k": k, "alpha": alpha, "beta": beta, **window}}


@primitive
def batch_norm(
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None = None,
    shift: Value | None = None,
    epsilon: float = 1e-5,
) -> Value:
    """(x - mean) / sqrt(variance + epsilon) * scale + shift, from given per-feature statistics."""
    check_epsilon(epsilon)
    factor = elementwise("rsqrt", widen(per_channel("variance", variance, x)) + epsilon)
    factor = _affine_per_channel(factor, scale, None)
    centered = widen(x) - widen(per_channel("mean", mean, x))
    return typed_like(_affine_per_channel(centered * factor, None, shift), x)


@whole_primitive
def rough_mean(x: Value) -> Value:
    """Each feature's mean over a few samples. Any other numbers would do, but for rounding."""
    pilot = movement.narrow(x, 0, 0, ceil_divide(x.shape[0], _PILOT_FRACTION))
    return compute.mean(pilot, other_axes(x))


class BatchNormResult(NamedTuple):
    output: Value
    mean: Value
    variance: Value
    inv_variance: Value


@primitive
def batch_norm_training(
    x: Value, scale: Value | None = None, shift: Value | None = None, epsilon: float = 1e-5
) -> BatchNormResult:
    """Batch normalisation from the batch's own statistics, which it also returns.

    `variance` is biased and has no epsilon; `inv_variance` is 1 / sqrt(variance + epsilon).
    """
    check_epsilon(epsilon)
    axes, wide = other_axes(x), widen(x)
    # Centred on the mean of a few samples, one pass gives both moments, however large the mean.
    center = rough_mean(wide)
    offsets = wide - center
    drift, spread = compute.mean(offsets, axes), compute.mean(offsets * offsets, axes)
    variance = elementwise("maximum", spread - drift * drift, 0.0)
    inv_variance = elementwise("rsqrt", variance + epsilon)
    output = _affine_per_channel((offsets - drift) * inv_variance, scale, shift)
    statistics = (value.reshape(x.shape[1]) for value in (center + drift, variance, inv_variance))
    return BatchNormResult(typed_like(output, x), *statistics)


@batch_norm_training.define_gradient
def _(
    grads: Sequence[Value | None],
    results: Sequence[Value],
    x: Value,
    scale: Value | None,
    shift: Value | None,
    epsilon: float,
) -> dict[str, Value]:
    axes, samples = other_axes(x), count(x.shape[axis] for axis in other_axes(x))
    mean, _, factor = (per_channel("", statistic, x) for statistic in results[1:])
    of_mean, of_variance, of_factor = (
        None if g is None else per_channel("", g, x) for g in grads[1:]
    )
    normalized, terms = (widen(x) - mean) * factor, []
    found: dict[str, Value] = {}
    if grads[0] is not None:
        g = widen(grads[0])
        total, weighted = (compute.reduce("add", term, axes) for term in (g, g * normalized))
        residual = g - total / samples - normalized * (weighted / samples)
        terms.append(residual * _affine_per_channel(factor, scale, None))
        for name, operand, sums in (("scale", scale, weighted), ("shift", shift, total)):
            found |= {} if operand is None else {name: sums.reshape(operand.shape)}
    terms += [] if of_mean is None else [of_mean / samples]
    terms += [] if of_variance is None else [normalized * (2 * of_variance / factor / samples)]
    terms += [] if of_factor is None else [normalized * (-of_factor * factor * factor / samples)]
    return found | {"x": sum(terms[1:], terms[0])}


def running_averages(
    batch: BatchNormResult, mean: Value, variance: Value, share: float, *, unbiased: bool
) -> list[Value]:
    """The next mean and variance, of which this batch's make up `share`."""
    size = count(batch.output.shape[axis] for axis in other_axes(batch.output))
    samples = compute.cast(as_value(size), batch.variance.dtype)
    own = batch.variance * (samples / (samples - 1)) if unbiased else batch.variance
    return [
        typed_like(widen(old) * (1 - share) + new.reshape(old.shape) * share, old)
        for old, new in ((mean, batch.mean), (variance, own))
    ]


def _batch_norm_info(
    statistics: str, x: str, epsilon: float, **operands: str | None
) -> dict[str, Any]:
    ids = {f"{name}_id": given for name, given in {"x": x, **operands}.items() if given}
    return {"batch norm info": {"epsilon": epsilon, "statistics": statistics, **ids}}


batch_norm.define_info(lambda **arguments: _batch_norm_info("given", **arguments))
batch_norm_training.define_info(lambda **arguments: _batch_norm_info("computed", **arguments))


@primitive
def batch_norm_grad(grad: Value, normalized: Value, inv_variance: Value) -> Value:
    """The gradient of batch normalisation's input.

    `normalized` is the forward output before scale and shift, and `grad` is its gradient.
    """
    require_same_shape("normalized", normalized, "grad", grad)
    axes, g, z = other_axes(grad), widen(grad), widen(normalized)
    factor = widen(per_channel("inv_variance", inv_variance, grad))
    return typed_like(factor * (g - compute.mean(g, axes) - z * compute.mean(g * z, axes)), grad)


@batch_norm_grad.define_info
def _(grad: str, normalized: str, inv_variance: str) -> dict[str, Any]:
    ids = {"grad_id": grad, "normalized_id": normalized, "inv_variance_id": inv_variance}
    return {"batch_norm_grad info": ids}


@primitive
def layer_norm(
    x: Value,
    scale: Value | None = None,
    shift: Value | None = None,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
) -> Value:
    """(x - mean) / sqrt(variance + epsilon) * scale + shift, the statistics taken over `axis`."""
    check_epsilon(epsilon)
    axes, wide = normalize_axes(axis, x.ndim), widen(x)
    centered = wide - compute.mean(wide, axes)
    factor = elementwise("rsqrt", compute.mean(centered * centered, axes) + epsilon)
    return typed_like(_affine(centered * factor, scale, shift), x)


@primitive
def rms_norm(
    x: Value, scale: Value | None = None, axis: int | Sequence[int] = -1, epsilon: float = 1e-5
) -> Value:
    """x / sqrt(mean(x²) + epsilon) * scale, the mean taken over `axis`."""
    check_epsilon(epsilon)
    wide = widen(x)
    factor = elementwise("rsqrt", compute.mean(wide * wide, normalize_axes(axis, x.ndim)) + epsilon)
    return typed_like(_affine(wide * factor, scale, None), x)


def _below_maximum(x: Value, axes: Sequence[int]) -> Value:
    wide = widen(x)
    return wide - compute.reduce("maximum", wide, axes)


@primitive
def softmax(x: Value, axis: int | Sequence[int] = -1) -> Value:
    """exp(x) / sum(exp(x)) over one axis or several."""
    axes = normalize_axes(axis, x.ndim)
    powers = elementwise("exp", _below_maximum(x, axes))
    return typed_like(powers * (1.0 / compute.reduce("add", powers, axes)), x)


@primitive
def log_softmax(x: Value, axis: int | Sequence[int] = -1) -> Value:
    """log(softmax(x)), without its underflow."""
    axes = normalize_axes(axis, x.ndim)
    shifted = _below_maximum(x, axes)
    total = compute.reduce("add", elementwise("exp", shifted), axes)
    return typed_like(shifted - elementwise("log", total), x)


@softmax.define_gradient
def _(grad: Value, result: Value, x: Value, axis: int | Sequence[int]) -> dict[str, Value]:
    g, y = widen(grad), widen(result)
    # A wholly masked row is NaN. Attention replaces it, and then no NaN may flow back from it.
    y = compute.select((g == 0) & (y != y), g, y)
    return {"x": y * (g - compute.reduce("add", g * y, normalize_axes(axis, x.ndim)))}


@log_softmax.define_gradient
def _(grad: Value, result: Value, x: Value, axis: int | Sequence[int]) -> dict[str, Value]:
    g, y = widen(grad), elementwise("exp", widen(result))
    return {"x": g - y * compute.reduce("add", g, normalize_axes(axis, x.ndim))}

"""Convolution. It is a matrix product whose left operand is a view of the input's windows."""

from __future__ import annotations

import itertools
import math
from typing import Any

from anydnn.errors import ShapeError
from anydnn.expr.size import Shape, Size, ceil_divide, count, maximum
from anydnn.graph import compute, movement
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive, whole_primitive
from anydnn.ops import spatial
from anydnn.ops.channels import per_channel
from anydnn.ops.spatial import PerAxis, SpatialPadding
from anydnn.tensor.dtype import BYTES, int32
from anydnn.tensor.layout import Format, Padding

_SHORTEST_RUN, _LONGEST_RUN, _MOST_LINES = 4, 8, 16


@primitive
def convolution(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    stride: PerAxis = 1,
    padding: SpatialPadding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_size: PerAxis | None = None,
) -> Value:
    """Cross-correlates (batch, features, spatial...) with (out, features / groups, taps...).

    `padding` is one size, or for each spatial axis a size or a (lower, upper) pair.
    `output_size` sets the result's spatial sizes, by cutting or padding the upper side.
    """
    geometry = checked_geometry(x, weights, stride, padding, dilation, groups)
    if output_size is not None:
        positions = spatial.per_axis("output_size", output_size, x.ndim - 2)
        padding = geometry.holding(positions, weights.shape[2:], x.shape[2:])
        y = convolution(x, weights, bias, stride, padding, dilation, groups)
        return y[(..., *map(slice, positions))]
    dtype = compute.common_dtype(x, weights)
    y = correlate(compute.cast(x, dtype), compute.cast(weights, dtype), *geometry, groups)
    y = compute.cast(y, dtype)
    return y if bias is None else y + per_channel("bias", bias, y)


def checked_geometry(
    x: Value,
    weights: Value,
    stride: PerAxis,
    padding: SpatialPadding,
    dilation: PerAxis,
    groups: int,
) -> spatial.Geometry:
    rank = spatial.spatial_rank(x)
    if weights.ndim != x.ndim:
        raise ShapeError(f"the weights {weights.shape} must have the rank of the input {x.shape}")
    if groups < 1 or x.shape[1] != weights.shape[1] * groups or weights.shape[0] % groups != 0:
        raise ShapeError(
            f"with {groups} group(s), an input {x.shape} needs weights (a multiple of {groups}, "
            f"{x.shape[1]}/{groups}, ...), got {weights.shape}"
        )
    return spatial.geometry(rank, stride, padding, dilation)


@whole_primitive
def correlate(
    x: Value, weights: Value, stride: Shape, padding: Padding, dilation: Shape, groups: int
) -> Value:
    """Convolution without a bias, on checked parameters. Sums of 8-bit integers are int32."""
    dtype = int32 if x.dtype in BYTES else x.dtype
    rank, (features, depth, *taps) = x.ndim - 2, weights.shape
    patches = spatial.windows(spatial.channels_last(x), taps, stride, dilation, padding)
    batch, positions = x.shape[0], patches.shape[2 : 2 + rank]
    if groups > 1 and depth == 1:
        factors = compute.cast(patches, dtype), compute.cast(weights, dtype)
        return spatial.channels_last(_depthwise(*factors))
    y = compute.Matmul(dtype)(patch_matrix(patches, groups), _weight_matrix(weights, groups))
    return from_pixel_matrix(y, (batch, features, *positions))


def patch_matrix(patches: Value, groups: int) -> Value:
    """Windows as (group, batch * positions, taps * features), the features innermost."""
    batch, features, *rest = patches.shape
    rank = len(rest) // 2
    grouped = patches.reshape(batch, groups, features // groups, *rest)
    ordered = movement.permute(grouped, [1, 0, *range(3, grouped.ndim), 2])
    columns = count(rest[rank:]) * (features // groups)
    return ordered.reshape(groups, batch * count(rest[:rank]), columns)


def _weight_matrix(weights: Value, groups: int) -> Value:
    features, depth, *taps = weights.shape
    grouped = weights.reshape(groups, features // groups, depth, count(taps))
    return grouped.transpose(0, 3, 2, 1).reshape(groups, count(taps) * depth, features // groups)


def from_pixel_matrix(y: Value, shape: Shape) -> Value:
    """(group, batch * positions, features) as `shape`, which is (batch, features, positions...)."""
    batch, features, *positions = shape
    pixels = y.transpose(1, 0, 2).reshape(batch, *positions, features)
    return spatial.channels_last(movement.move_axis(pixels, pixels.ndim - 1, 1))


def _depthwise(patches: Value, weights: Value) -> Value:
    """With one input feature for each output there is no product of matrices to speak of."""
    batch, groups, *rest = patches.shape
    features, _, *taps = weights.shape
    copies = (batch, groups, features // groups, *rest)
    patches = movement.broadcast(patches.reshape(batch, groups, 1, *rest), copies)
    by_tap = movement.move_axis(weights.reshape(features, count(taps)), 0, 1)
    by_tap = movement.Arrange(Format.row_major(2), required=True)(by_tap)
    factors = by_tap.T.reshape(features, *[1] * len(taps), *taps)
    return spatial.over_taps("add", patches.reshape(batch, features, *rest) * factors)


@correlate.define_gradient
def _(grad: Value, result: Value, x: Value, weights: Value, **geometry: Any) -> dict[str, Value]:
    return {
        "x": input_gradient(grad, weights, x.shape[2:], **geometry),
        "weights": correlate_with_gradient(x, grad, weights.shape[2:], **geometry),
    }


@whole_primitive
def correlate_with_gradient(
    x: Value,
    grad: Value,
    taps: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Value:
    """The weights' gradient: one product whose sum runs over every pixel of the batch."""
    patches = spatial.windows(spatial.channels_last(x), taps, stride, dilation, padding)
    (batch, features, *positions), depth = grad.shape, x.shape[1] // groups
    if groups > 1 and depth == 1:
        return _depthwise_with_gradient(patches, grad).reshape(features, 1, *taps)
    pixels = movement.move_axis(spatial.channels_last(grad), 1, 0)
    pixels = pixels.reshape(groups, features // groups, batch * count(positions))
    sums = compute.Matmul(x.dtype)(pixels, patch_matrix(patches, groups))
    return movement.move_axis(sums.reshape(features, *taps, depth), 1 + len(taps), 1)


def _depthwise_with_gradient(patches: Value, grad: Value) -> Value:
    """Blocks of pixels are summed first. Within one, the taps slide over the input just as a
    convolution's outputs do, so neighbouring taps share their loads."""
    (batch, features, *positions), groups = grad.shape, patches.shape[1]
    taps, width = patches.shape[2 + len(positions) :], positions[-1]
    run = _factor_up_to(width, _LONGEST_RUN)
    lines = _factor_up_to(count(positions) // run, _MOST_LINES)
    pixels = (count(positions) // (run * lines), lines, run)
    by_group = grad.reshape(batch, groups, features // groups, *pixels, *[1] * len(taps))
    products = by_group * patches.reshape(batch, groups, 1, *pixels, *taps)
    if run < _SHORTEST_RUN:
        return compute.reduce("add", products, [0, 3, 4, 5])
    blocks = compute.reduce("add", compute.widen(products), [4, 5])
    return compute.reduce("add", blocks, [0, 3]).astype(grad.dtype)


def _factor_up_to(size: Size, most: int) -> int:
    return max(n for n in range(1, most + 1) if size % n == 0) if isinstance(size, int) else 1


def input_gradient(
    grad: Value,
    weights: Value,
    sizes: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Value:
    """The transpose of `correlate`, for an input of these spatial sizes.

    Under a stride, each phase of the input's pixels is reached by taps of its own. Each phase is
    therefore a plain convolution with those taps, and nothing is multiplied by an inserted zero.
    """
    (features, depth, *taps), batch, rank = weights.shape, grad.shape[0], len(sizes)
    steps, gaps = [int(s) for s in stride], [int(d) for d in dilation]
    swapped = weights.reshape(groups, features // groups, depth, *taps)
    swapped = movement.move_axis(swapped, 2, 1).reshape(groups * depth, features // groups, *taps)
    counts = [ceil_divide(size, s) for size, s in zip(sizes, steps, strict=True)]
    shape = (batch, groups * depth, *counts)
    spacing = tuple(d // math.gcd(s, d) for s, d in zip(steps, gaps, strict=True))

    def of_phase(phase: tuple[int, ...]) -> Value:
        seen, reaching = grad, swapped
        for a, (r, s, d) in enumerate(zip(phase, steps, gaps, strict=True)):
            place = r + int(padding[a][0])
            used = [tap for tap in range(taps[a]) if (place - tap * d) % s == 0]
            if not used:
                return movement.broadcast(constant(0, grad.dtype), shape)
            reaching = movement.narrow(reaching, 2 + a, used[-1], len(used), -(s // math.gcd(s, d)))
            start, length = (place - used[-1] * d) // s, counts[a] + (len(used) - 1) * spacing[a]
            beyond = maximum(start + length - grad.shape[2 + a], 0)
            seen = movement.pad_axis(seen, 2 + a, max(-start, 0), beyond)
            seen = movement.narrow(seen, 2 + a, max(start, 0), length)
        return correlate(seen, reaching, (1,) * rank, ((0, 0),) * rank, spacing, groups)

    grad = spatial.channels_last(grad)
    phases = [of_phase(phase) for phase in itertools.product(*map(range, steps))]
    if len(phases) == 1:
        return phases[0]
    stacked = movement.Concat(0)(*phases).reshape(*steps, *shape)
    interleaved = stacked.transpose(
        rank, rank + 1, *(axis for a in range(rank) for axis in (rank + 2 + a, a))
    )
    x = interleaved.reshape(*shape[:2], *(n * s for n, s in zip(counts, steps, strict=True)))
    for axis, size in enumerate(sizes, 2):
        x = movement.narrow(x, axis, 0, size)
    return x

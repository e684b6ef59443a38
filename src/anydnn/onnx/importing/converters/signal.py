"""Fourier transforms and mel filters."""

from __future__ import annotations

import math

import numpy as np

from anydnn import ops
from anydnn.errors import ModelError, ShapeError
from anydnn.expr import size as sizes
from anydnn.expr.size import Size
from anydnn.graph import movement
from anydnn.graph.compute import typed_like, widen
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value, normalize_axis
from anydnn.onnx.reading import limits
from anydnn.onnx.reading.tensors import dtype_of
from anydnn.onnx.registry import converts
from anydnn.ops.fourier import fourier


def _transform(x: Value, length: Size, inverse: bool, onesided: bool) -> Value:
    """Along the last axis but one; the last holds the real part, and maybe the imaginary."""
    if x.shape[-1] not in (1, 2):
        raise ShapeError(f"the last axis of {x.shape} must have size 1 (real) or 2 (complex)")
    if length < 1:
        raise ShapeError(f"a transform needs a positive length, got {length}")
    limits.check(length, limits.FOURIER_LENGTH, "the length of a transform")
    half, is_real = length // 2 + 1, inverse and onesided
    given = sizes.minimum(x.shape[-2], half if is_real else length)
    parts = widen(x[..., :given, : int(x.shape[-1])])
    if is_real:  # each frequency also stands for its mirror image, if it has one
        rows = ops.arange(given)[:, None]
        parts = parts * ops.where((rows == 0) | (2 * rows == length), 1, 2)
    y = fourier(movement.pad_axis(parts, x.ndim - 2, 0, length - given), inverse)
    y = y[..., :1] if is_real else y[..., :half, :] if onesided else y
    return typed_like(y / length if inverse else y, x)


@converts("DFT")
def dft(
    x: Value,
    length: Size | None = None,
    axis: int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Value:
    axis = normalize_axis((-2 if opset >= 20 else 1) if axis is None else axis, x.ndim)
    if axis == x.ndim - 1:
        raise ShapeError("the last axis holds real and imaginary parts, and cannot be transformed")
    if length is None:
        length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    y = _transform(ops.moveaxis(x, axis, -2), length, bool(inverse), bool(onesided))
    return ops.moveaxis(y, -2, axis)


@converts("STFT")
def stft(
    signal: Value,
    step: int,
    window: Value | None = None,
    length: Size | None = None,
    *,
    onesided: int = 1,
) -> Value:
    if length is None:
        if window is None:
            raise ModelError("it needs a window or a frame length")
        length = window.size
    if step < 1 or length < 1:
        raise ShapeError(f"frames need a positive length and step, got {length} and {step}")
    frames = movement.Window(1, length, step)(signal if signal.ndim == 3 else signal[..., None])
    frames = frames if window is None else frames * window
    return _transform(ops.swapaxes(frames, 2, 3), length, False, bool(onesided))


@converts("MelWeightMatrix")
def mel_weight_matrix(
    bands: int, length: int, rate: int, lowest: float, highest: float, *, output_datatype: int = 1
) -> Value:
    limits.check(bands, limits.LIST_LENGTH, "the number of bands")
    low, high = (2595 * math.log10(1 + hertz / 700) for hertz in (lowest, highest))
    mels = low + np.arange(bands + 2) * (high - low) / (bands + 2)
    edges = constant((length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate, "float32")
    start = edges[:-2]
    peak = edges[1:-1]
    end = edges[2:]
    bins = ops.arange(length // 2 + 1)[:, None]
    slope = ops.where(bins < peak, (bins - start) / (peak - start), (end - bins) / (end - peak))
    return ops.where(bins == peak, 1, ops.maximum(slope, 0)).astype(dtype_of(output_datatype))

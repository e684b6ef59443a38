"""DequantizePacked: the block formats of GGUF files. A decoder takes a row of bytes per block."""

from __future__ import annotations

from collections.abc import Callable

import ml_dtypes
import numpy as np

from anydnn import ops
from anydnn.errors import ShapeError, UnsupportedError
from anydnn.expr.size import count
from anydnn.graph.compute import widen
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.onnx.importing.items import looked_up
from anydnn.onnx.importing.parameters import Ints
from anydnn.onnx.reading.tensors import dtype_of
from anydnn.onnx.registry import choose, converts

_NON_LINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_BYTES = np.arange(256, dtype=np.uint8)
# The 4-bit floats are stored doubled, and so their scales halved.
_DOUBLED = 2 * _BYTES[:16].view(ml_dtypes.float4_e2m1fn).astype(np.float32) + 0
_HALVED_POWERS = 2.0 ** (_BYTES - 128.0)
_HALVED_E4M3 = np.where(
    _BYTES == 127, 0, np.nan_to_num((_BYTES & 127).view(ml_dtypes.float8_e4m3fn) * 0.5, nan=240)
)


def _float(blocks: Value, start: int, length: int = 2) -> Value:
    word = np.dtype(f"uint{8 * length}")
    parts = [blocks[:, start + n : start + n + 1].astype(word) << 8 * n for n in range(length)]
    return widen(ops.bitcast(sum(parts[1:], parts[0]), f"float{8 * length}"))


def _fields(part: Value, bits: int, run: int) -> Value:
    """Each run of bytes gives its lowest fields first, then its next, and so on."""
    shifts = ops.arange(0, 8, bits, dtype="int32")[:, None]
    runs = part.astype("int32").reshape(part.shape[0], part.shape[1] // run, 1, run)
    return ops.flatten((runs >> shifts) & ((1 << bits) - 1), 1)


def _signed(part: Value) -> Value:
    return widen(ops.bitcast(part, "int8"))


def _by_group(scales: Value, codes: Value, offsets: Value | None = None) -> Value:
    length = codes.shape[1] // scales.shape[1]
    y = ops.repeat(scales, length, 1) * codes
    return y if offsets is None else y - ops.repeat(offsets, length, 1)


def _five_bits(part: Value) -> Value:
    return _fields(part[:, 4:], 4, 16) | _fields(part[:, :4], 1, 1) << 4


def _q2_k(b: Value) -> Value:
    scales, offsets = _float(b, 80) * (b[:, :16] & 15), _float(b, 82) * (b[:, :16] >> 4)
    return _by_group(scales, _fields(b[:, 16:80], 2, 32), offsets)


def _q3_k(b: Value) -> Value:
    scales = (_fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4) - 32
    codes = (_fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2) - 4
    return _by_group(_float(b, 108) * scales, codes)


def _with_six_bit_groups(b: Value, codes: Value) -> Value:
    def numbers(own: Value, shared: Value) -> Value:
        return ops.concatenate([own & 63, shared | own >> 6 << 4], 1)

    scales, offsets = numbers(b[:, 4:8], b[:, 12:16] & 15), numbers(b[:, 8:12], b[:, 12:16] >> 4)
    return _by_group(_float(b, 0) * scales, codes, _float(b, 2) * offsets)


def _q5_k(b: Value) -> Value:
    return _with_six_bit_groups(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4)


def _q6_k(b: Value) -> Value:
    codes = (_fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4) - 32
    return _by_group(_float(b, 208) * _signed(b[:, 192:208]), codes)


def _iq4_xs(b: Value) -> Value:
    scales = (_fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4) - 32
    return _by_group(_float(b, 0) * scales, looked_up(_NON_LINEAR, _fields(b[:, 8:], 4, 16)))


def _tq1_0(b: Value) -> Value:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    runs = [(b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4)]
    shifted = [run[:, None] * constant(3 ** np.arange(n), "int32")[:, None] for run, n in runs]
    digits = (ops.concatenate([ops.flatten(x, 1) for x in shifted], 1) & 255) * 3 >> 8
    return _float(b, 52) * (digits - 1)


def _four_bit_floats(scales: Value, part: Value, run: int) -> Value:
    return _by_group(scales, looked_up(_DOUBLED, _fields(part, 4, run)))


# Each format's bytes in a block, and its decoder.
_FORMATS: dict[str, tuple[int, Callable[[Value], Value]]] = {
    "gguf:q1_0": (18, lambda b: _float(b, 0) * (2 * _fields(b[:, 2:], 1, 1) - 1)),
    "gguf:q2_0": (18, lambda b: _float(b, 0) * (_fields(b[:, 2:], 2, 1) - 1)),
    "gguf:q4_0": (18, lambda b: _float(b, 0) * (_fields(b[:, 2:], 4, 16) - 8)),
    "gguf:q4_1": (20, lambda b: _float(b, 0) * _fields(b[:, 4:], 4, 16) + _float(b, 2)),
    "gguf:q5_0": (22, lambda b: _float(b, 0) * (_five_bits(b[:, 2:]) - 16)),
    "gguf:q5_1": (24, lambda b: _float(b, 0) * _five_bits(b[:, 4:]) + _float(b, 2)),
    "gguf:q8_0": (34, lambda b: _float(b, 0) * _signed(b[:, 2:])),
    "gguf:q8_1": (36, lambda b: _float(b, 0) * _signed(b[:, 4:])),
    "gguf:q2_k": (84, _q2_k),
    "gguf:q3_k": (110, _q3_k),
    "gguf:q4_k": (144, lambda b: _with_six_bit_groups(b, _fields(b[:, 16:], 4, 32))),
    "gguf:q5_k": (176, _q5_k),
    "gguf:q6_k": (210, _q6_k),
    "gguf:q8_k": (292, lambda b: _float(b, 0, 4) * _signed(b[:, 4:260])),
    "gguf:iq4_nl": (18, lambda b: _float(b, 0) * looked_up(_NON_LINEAR, _fields(b[:, 2:], 4, 16))),
    "gguf:iq4_xs": (136, _iq4_xs),
    "gguf:tq1_0": (54, _tq1_0),
    "gguf:tq2_0": (66, lambda b: _float(b, 64) * (_fields(b[:, :64], 2, 32) - 1)),
    "gguf:mxfp4": (
        17,
        lambda b: _four_bit_floats(looked_up(_HALVED_POWERS, b[:, :1]), b[:, 1:], 16),
    ),
    "gguf:nvfp4": (36, lambda b: _four_bit_floats(looked_up(_HALVED_E4M3, b[:, :4]), b[:, 4:], 8)),
}


@converts("DequantizePacked")
def dequantize_packed(x: Value, *, format: str, shape: Ints, output_dtype: int = 1) -> Value:
    length, decode = choose("format", format, _FORMATS, UnsupportedError)
    if x.ndim != 1 or x.size % length:
        raise ShapeError(f"the input must be a vector of blocks of {length} bytes, got {x.shape}")
    y: Value = decode(ops.keep_packed(x.reshape(x.size // length, length)))
    if not shape or min(shape) < 0 or shape[-1] % y.shape[1] or count(shape) != y.size:
        raise ShapeError(f"{y.shape[0]} blocks of {y.shape[1]} cannot fill the rows of {shape}")
    return y.reshape(shape).astype(dtype_of(output_dtype))

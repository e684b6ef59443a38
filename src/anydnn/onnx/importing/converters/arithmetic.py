"""Elementwise operators and matrix products."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from anydnn import ops
from anydnn.errors import ShapeError
from anydnn.graph import compute
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.onnx.importing.items import Item, Narrow
from anydnn.onnx.reading import limits
from anydnn.onnx.registry import choose, converts
from anydnn.ops.shapes import positions
from anydnn.tensor import dtype as dtypes

_LARGEST = 3.4028234663852886e38
_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor IsNaN Log1p Mish "
    "Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh"
)
_UNARY = {
    **{name: getattr(ops, name.lower()) for name in _SAME_NAME.split()},
    "BitwiseNot": ops.invert,
    "HardSwish": ops.hard_swish,
    "Neg": ops.negative,
    "Not": ops.logical_not,
}
_FOLDING = {
    "Add": ops.add,
    "And": ops.logical_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "MatMul": ops.matmul,
    "Max": ops.maximum,
    "Min": ops.minimum,
    "Mul": ops.multiply,
    "Or": ops.logical_or,
    "Sub": ops.subtract,
    "Sum": ops.add,
    "Xor": ops.logical_xor,
}


def _unary(op: Callable[[Value], Value]) -> Callable[..., Value]:
    def convert(x: Value) -> Value:
        return op(x)

    return convert


def _folding(op: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def convert(*operands: Value) -> Value:
        return reduce(op, operands)

    return convert


for _table, _converter in ((_UNARY, _unary), (_FOLDING, _folding)):
    for _name, _op in _table.items():
        converts(_name)(_converter(_op))


@converts("Equal")
def equal(a: Item, b: Item) -> Value:
    return ops.equal(*(x.numbers if isinstance(x, Narrow) else x for x in (a, b)))


@converts("Div")
def div(a: Value, b: Value) -> Value:
    return compute.elementwise("divide", a, b)  # integers round toward zero


@converts("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    if fmod or not dtypes.is_float(a.dtype):
        return ops.fmod(a, b) if fmod else a % b
    rest = a % b
    return ops.where(rest == 0, ops.sign(b) * 0, rest)  # a zero takes the divisor's sign too


@converts("Pow")
def power(base: Value, exponent: Value) -> Value:
    if not dtypes.is_float(base.dtype) and dtypes.is_float(exponent.dtype):
        # A driver's pow may fall just short of a whole result, which a cast would truncate.
        whole = base ** exponent.astype(base.dtype)
        is_whole = (exponent == ops.trunc(exponent)) & (exponent >= 0)
        return ops.where(is_whole, whole, (compute.widen(base) ** exponent).astype(base.dtype))
    if not dtypes.is_float(base.dtype):
        return (base.astype(dtypes.int64) ** exponent.astype(dtypes.int64)).astype(base.dtype)
    return (base**exponent).astype(base.dtype)


@converts("Erf")
def erf(x: Value) -> Value:
    return ops.erf(x).astype(x.dtype)


@converts("Mean")
def mean(*operands: Value) -> Value:
    return reduce(ops.add, operands) / len(operands)


@converts("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    shift = choose("direction", direction, {"LEFT": ops.left_shift, "RIGHT": ops.right_shift})
    if x.dtype.kind == "i":  # a negative count, like a large one, shifts every bit out
        count = ops.where(count < 0, constant(8 * x.dtype.itemsize, x.dtype), count)
    shifted: Value = shift(x, count)
    return shifted


@converts("Clip")
def clip(x: Value, min: Value | None = None, max: Value | None = None, *, opset: int) -> Value:
    if opset < 11:  # the attributes' defaults are finite
        return ops.clip(x, -_LARGEST if min is None else min, _LARGEST if max is None else max)
    return ops.clip(x, min, max)


@converts("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return ops.isinf(x) & ops.where(x < 0, bool(detect_negative), bool(detect_positive))


@converts("Where", moves=True)
def where(condition: Value, chosen: Value, other: Value) -> Value:
    return ops.where(condition, chosen, other)


@converts("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    opset: int,
) -> Value:
    if opset < 29 and (a.ndim, b.ndim) != (2, 2):
        raise ShapeError(f"both operands must be matrices, got {a.shape} and {b.shape}")
    return ops.gemm(a, b, c, alpha, beta, bool(transA), bool(transB)).astype(a.dtype)


@converts("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    return ops.einsum(equation, operands)


@converts("Det")
def det(x: Value) -> Value:
    """Gaussian elimination, which takes the greatest element of each column as its pivot."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"the input must be square matrices, got {x.shape}")
    limits.check(x.shape[-1], limits.ELIMINATIONS, "the side of a matrix")
    rest = compute.widen(x)
    product = ops.ones((*x.shape[:-2], 1, 1), rest.dtype)
    for _ in range(x.shape[-1]):
        best = ops.argmax(abs(rest[..., :1]), -2, keepdims=True)
        row = ops.take_along_axis(rest, best, -2)
        others = ops.where(positions(rest, x.ndim - 2) == best, rest[..., :1, :], rest)[..., 1:, :]
        pivot = row[..., :1]
        product = product * ops.where(best == 0, pivot, -pivot)
        rest = others[..., 1:] - others[..., :1] / ops.where(pivot == 0, 1, pivot) * row[..., 1:]
    return compute.typed_like(product.reshape(x.shape[:-2]), x)

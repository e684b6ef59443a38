"""The scalar functions that the `map` core op applies: each in NumPy and in OpenCL C.

In the C forms `{0}`, `{1}` are the operands and `{T}` is their type, which may be a vector
of `{n}` lanes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from anydnn.records import record

CHEAP, DIVISION, TRANSCENDENTAL = 1, 4, 12


@record
class Function:
    numpy: Callable[..., Any]
    forms: Mapping[str, str]
    """C by the kinds of operand that it accepts: (f)loat, signed (i)nteger, (u)nsigned, (b)ool."""
    cost: int = CHEAP
    is_predicate: bool = False

    def form(self, kind: str) -> str | None:
        return next((text for kinds, text in self.forms.items() if kind in kinds), None)


def _builtin(name: str, numpy: Callable[..., Any], cost: int = TRANSCENDENTAL) -> Function:
    return Function(numpy, {"f": name + "({0})"}, cost)


def _rounding(name: str, numpy: Callable[..., Any]) -> Function:
    return Function(
        lambda x: numpy(x) if x.dtype.kind == "f" else x, {"f": name + "({0})", "iu": "{0}"}
    )


def _comparison(sign: str, numpy: Callable[..., Any], on_bools: str) -> Function:
    return Function(numpy, {"fiu": f"{{0}} {sign} {{1}}", "b": on_bools}, is_predicate=True)


def _erf(x: Any) -> Any:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _round_to_tf32(x: Any) -> Any:
    rounded = ((x.view(np.uint32) + np.uint32(0x1000)) >> 13 << 13).view(np.float32)
    return np.where(abs(x) < float.fromhex("0x1.ffep127"), rounded, x)


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _shift(numpy: Callable[..., Any], sign: str, unsigned_only: bool = False) -> Function:
    # OpenCL takes the count modulo the width; NumPy shifts everything out.
    shifted = "{1} < ({T})({bits}) ? {0} " + sign + " {1} : "
    signed = shifted + ("({T})0" if unsigned_only else "{0} >> ({T})({bits} - 1)")
    return Function(numpy, {"u": shifted + "({T})0", "i": signed})


# A zero divisor, or the lowest integer over -1, would stop the whole process on a CPU.
_TRAPS = "(({1} == ({T})0) | ({1} == ({T})(-1)))"
_SAFE_SIGNED = "(" + _TRAPS + " ? ({T})1 : {1})"
_SAFE_UNSIGNED = "({1} == ({T})0 ? ({T})1 : {1})"


def _corrected(first: str, left_over: str, slope: str) -> dict[str, str]:
    """A step of Newton's method. Its `fma` keeps a driver from fusing the rounding of `first`."""
    return {
        "f": f"isnormal({left_over} * ({slope})) ? fma({left_over}, {slope}, {first}) : {first}"
    }


def _field(bits: int) -> Function:
    def centred(word: Any, place: Any, zero: Any) -> Any:
        field = (word >> place * bits) & ((1 << bits) - 1)
        return (field.astype(np.float32) - zero.astype(np.float32)).view(np.uint32)

    return Function(centred, {"u": f"field_{{T}}({{0}}, {{1}}, {{2}}, {bits})"})


FUNCTIONS: dict[str, Function] = {
    "add": Function(np.add, {"fiu": "{0} + {1}", "b": "{0} | {1}"}),
    "subtract": Function(np.subtract, {"fiu": "{0} - {1}"}),
    "multiply": Function(np.multiply, {"fiu": "{0} * {1}", "b": "{0} & {1}"}),
    # On integers these two round toward zero, and a zero divisor gives zero.
    "divide": Function(
        _divide,
        {
            "f": "{0} / {1}",
            "i": _TRAPS + " ? {0} * {1} : {0} / " + _SAFE_SIGNED,
            "u": "{1} == ({T})0 ? ({T})0 : {0} / " + _SAFE_UNSIGNED,
        },
        DIVISION,
    ),
    # The compiler alone writes this one. What the first quotient leaves over corrects it.
    "divide_to_nearest": Function(
        np.divide,
        _corrected("{0} / {1}", "fma(-({0} / {1}), {1}, {0})", "({T})1 / {1}"),
        2 * DIVISION,
    ),
    "fmod": Function(
        np.fmod,
        {"f": "fmod({0}, {1})", "i": "{0} % " + _SAFE_SIGNED, "u": "{0} % " + _SAFE_UNSIGNED},
        TRANSCENDENTAL,
    ),
    "power": Function(np.power, {"f": "pow({0}, {1})"}, 2 * TRANSCENDENTAL),
    "atan2": Function(np.arctan2, {"f": "atan2({0}, {1})"}, 2 * TRANSCENDENTAL),
    # Unlike fmax and fmin, these keep a NaN: a broken value must not vanish in a ReLU.
    "maximum": Function(
        np.maximum,
        {"f": "(({0} < {1}) | ({1} != {1})) ? {1} : {0}", "iu": "max({0}, {1})", "b": "{0} | {1}"},
    ),
    "minimum": Function(
        np.minimum,
        {"f": "(({0} > {1}) | ({1} != {1})) ? {1} : {0}", "iu": "min({0}, {1})", "b": "{0} & {1}"},
    ),
    "negative": Function(np.negative, {"fiu": "-{0}"}),
    "abs": Function(np.abs, {"f": "fabs({0})", "i": "{0} < ({T})0 ? -{0} : {0}", "ub": "{0}"}),
    "and": Function(np.bitwise_and, {"iub": "{0} & {1}"}),
    "or": Function(np.bitwise_or, {"iub": "{0} | {1}"}),
    "xor": Function(np.bitwise_xor, {"iub": "{0} ^ {1}"}),
    "not": Function(np.invert, {"iu": "~{0}", "b": "!{0}"}),
    "shift_left": _shift(np.left_shift, "<<", unsigned_only=True),
    "shift_right": _shift(np.right_shift, ">>"),
    # For uint32 alone: a word's field at some place, less a zero point, as the bits of a float32.
    **{f"field{bits}": _field(bits) for bits in (2, 4, 8)},
    "equal": _comparison("==", np.equal, "{0} == {1}"),
    "not_equal": _comparison("!=", np.not_equal, "{0} != {1}"),
    "less": _comparison("<", np.less, "(!{0}) & {1}"),
    "less_equal": _comparison("<=", np.less_equal, "(!{0}) | {1}"),
    "floor": _rounding("floor", np.floor),
    "ceil": _rounding("ceil", np.ceil),
    "trunc": _rounding("trunc", np.trunc),
    "round": _rounding("rint", np.rint),
    # The compiler alone writes this one, and only for float32. What would overflow stays as it is.
    "round_to_tf32": Function(
        _round_to_tf32,
        {"f": "fabs({0}) < 0x1.ffep127f ? as_{T}((as_uint{n}({0}) + 0x1000u) >> 13 << 13) : {0}"},
    ),
    "sqrt": _builtin("sqrt", np.sqrt, DIVISION),
    # As with "divide_to_nearest".
    "sqrt_to_nearest": Function(
        np.sqrt,
        _corrected("sqrt({0})", "fma(-sqrt({0}), sqrt({0}), {0})", "({T})0.5f / sqrt({0})"),
        3 * DIVISION,
    ),
    "rsqrt": _builtin("rsqrt", lambda x: 1 / np.sqrt(x), DIVISION),
    "exp": _builtin("exp", np.exp),
    # The compiler alone writes these three, for a target that has them.
    "rough_exp": Function(np.exp, {"f": "rough_exp2_{T}({0} * M_LOG2E_F)"}),
    "rough_reciprocal": Function(np.reciprocal, {"f": "rough_reciprocal_{T}({0})"}),
    # For numbers from 0. Beyond 4 the fit falls away, as fast as it should or faster.
    "rough_erfc": Function(lambda x: 1 - _erf(x), {"f": "rough_exp2_{T}(log2_erfc_{T}({0}))"}),
    "expm1": _builtin("expm1", np.expm1),
    "log": _builtin("log", np.log),
    "log2": _builtin("log2", np.log2),
    "log1p": _builtin("log1p", np.log1p),
    "erf": _builtin("erf", _erf),
    # The compiler alone writes this one, and only for float32.
    "erf_plus_one": Function(lambda x: _erf(x) + 1, {"f": "erf_plus_one_{T}({0})"}, TRANSCENDENTAL),
    "sin": _builtin("sin", np.sin),
    "cos": _builtin("cos", np.cos),
    "tan": _builtin("tan", np.tan),
    "asin": _builtin("asin", np.arcsin),
    "acos": _builtin("acos", np.arccos),
    "atan": _builtin("atan", np.arctan),
    "sinh": _builtin("sinh", np.sinh),
    "cosh": _builtin("cosh", np.cosh),
    # Some drivers' tanh overflows to NaN, or never reaches 1. Beyond 20 it is 1 in every type.
    "tanh": Function(
        np.tanh, {"f": "(fabs({0}) > ({T})20 ? copysign(({T})1, {0}) : tanh({0}))"}, TRANSCENDENTAL
    ),
    "asinh": _builtin("asinh", np.arcsinh),
    "acosh": _builtin("acosh", np.arccosh),
    "atanh": _builtin("atanh", np.arctanh),
}

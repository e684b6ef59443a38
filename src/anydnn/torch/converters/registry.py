"""The table of converters, and how one is called.

A converter's parameters are those of the operator's schema, less the ones that say where a tensor
lives. Three keywords are special: `dtype` receives the result's type, `key` a key for random
numbers, and `traced` the first operand as traced. Whatever it returns is cast to the types that
PyTorch traced.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch.fx import Node, map_arg

from anydnn.errors import UnsupportedError
from anydnn.expr.size import SymbolicSize
from anydnn.graph import compute
from anydnn.graph.leaves import as_value, constant
from anydnn.graph.node import Value
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import DType
from anydnn.torch.sizes import example_of
from anydnn.torch.tensors import DTYPES

F = TypeVar("F", bound=Callable[..., Any])
Promotion = Literal["none", "to result", "to common"]

_IGNORED = ("device", "dtype", "implicit", "layout", "memory_format", "non_blocking", "pin_memory")


@dataclass(frozen=True)
class AtenConverter:
    function: Callable[..., Any]
    keywords: frozenset[str]
    promotion: Promotion
    """To which type the positional operands, numbers among them, are converted first."""


CONVERTERS: dict[str, AtenConverter] = {}


def converts(
    *overloads: str, promotion: Promotion = "none", namespace: str = "aten"
) -> Callable[[F], F]:
    """Overloads are named one by one, since those of one operator can mean different things."""

    def register(function: F) -> F:
        parameters = inspect.signature(function).parameters.values()
        keywords = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        for overload in overloads:
            name = f"{namespace}.{overload}" + ("" if "." in overload else ".default")
            CONVERTERS[name] = AtenConverter(function, keywords, promotion)
        return function

    return register


def is_random(node: Node) -> bool:
    return str(node.target) in CONVERTERS and "key" in CONVERTERS[str(node.target)].keywords


def convert(node: Node, value_of: Callable[[Node], Any], key: Callable[[], Value]) -> Any:
    if node.target is operator.getitem:
        return value_of(node.args[0])[node.args[1]]
    if (converter := CONVERTERS.get(str(node.target))) is None:
        raise UnsupportedError("it is not supported")
    traced = node.meta["val"]
    positional, keywords = _by_schema(node)
    operands, keywords = map_arg(positional, value_of), dict(map_arg(keywords, value_of))
    if converter.promotion == "to result":
        operands = [_as_operand(x, DTYPES[traced.dtype], is_exact=False) for x in operands]
    elif converter.promotion == "to common":
        common = torch.result_type(*map_arg(positional, lambda n: example_of(n.meta["val"])))
        operands = [_as_operand(x, DTYPES[common], is_exact=True) for x in operands]
    if "dtype" in converter.keywords:
        keywords["dtype"] = DTYPES[traced.dtype]
    if "traced" in converter.keywords:
        keywords["traced"] = node.args[0].meta["val"]
    if "key" in converter.keywords:
        keywords["key"] = key()
    if unknown := [k for k, x in keywords.items() if k not in converter.keywords and x is not None]:
        raise UnsupportedError(f"its argument {unknown[0]} is not supported")
    taken = {name: x for name, x in keywords.items() if name in converter.keywords}
    return _as_traced(converter.function(*operands, **taken), traced)


def _by_schema(node: Node) -> tuple[list[Any], dict[str, Any]]:
    """The arguments with every default filled in."""
    positional, keywords = list(node.args), {}
    for argument in node.target._schema.arguments[len(node.args) :]:
        given = node.kwargs.get(argument.name, argument.default_value)
        if not argument.kwarg_only:
            positional.append(given)
        elif argument.name not in _IGNORED:
            keywords[argument.name] = given
    return positional, keywords


def _as_operand(x: Any, dtype: DType, *, is_exact: bool) -> Any:
    """A number is rounded to 16 bits for a comparison, but not for arithmetic."""
    if isinstance(x, bool | int | float | SymbolicSize):
        return number(x, dtype if is_exact else dtypes.computed_as(dtype))
    return compute.cast(x, dtype) if isinstance(x, Value) else x


def number(x: Any, dtype: DType) -> Value:
    if isinstance(x, SymbolicSize | Value):
        return compute.cast(as_value(x), dtype)
    return constant(x, dtype)


def _as_traced(result: Any, traced: Any) -> Any:
    if traced is None:
        return None
    if not isinstance(traced, torch.Tensor):
        return tuple(_as_traced(*pair) for pair in zip(result, traced, strict=True))
    if result.ndim != traced.ndim or any(
        isinstance(size, int) and isinstance(wanted, int) and size != wanted
        for size, wanted in zip(result.shape, traced.shape, strict=True)
    ):
        raise UnsupportedError(f"it would give the shape {result.shape}, not {tuple(traced.shape)}")
    return compute.cast(result, DTYPES[traced.dtype])

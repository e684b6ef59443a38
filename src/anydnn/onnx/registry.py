"""The table of converters, and how one is called.

A converter is a function whose positional parameters are an operator's inputs and whose other
parameters are its attributes. An input that was an attribute in older opsets has that attribute's
name. Annotations say in what form each is wanted: `Value` on the device, `Sizes` or `Size` as
symbolic sizes, `Ints`, `Floats`, `int`, `float`, `bool` or `Array` on the host. Three keywords
are special: `opset` receives the version of the operator's domain, `outputs` the count of outputs,
and `stream` the graph's random numbers.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from anydnn.errors import Error, ModelError, UnsupportedError
from anydnn.graph.leaves import as_value
from anydnn.graph.node import Value
from anydnn.onnx.importing.items import STRING, Item, Narrow, numbers_of
from anydnn.onnx.importing.parameters import as_scales, as_sizes, on_host
from anydnn.onnx.importing.ragged import Ragged
from anydnn.onnx.reading.schemas import check_types

F = TypeVar("F", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"
TRAINING = "ai.onnx.preview.training"


def _single(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ModelError(f"one number was expected as a parameter, not {len(items)}")
    return items[0]


_FORMS: dict[str, Callable[[Value], Any]] = {
    "Value": lambda value: value,
    "Array": on_host,
    "Sizes": as_sizes,
    "Scales": as_scales,
    "Size": lambda value: _single(as_sizes(value)),
    **dict.fromkeys(("Ints", "Floats"), lambda value: on_host(value).ravel().tolist()),
    **dict.fromkeys(("int", "float", "bool"), lambda v: _single(on_host(v).ravel().tolist())),
}


def _in_form(given: Any, parameter: inspect.Parameter) -> Any:
    form = str(parameter.annotation).removesuffix(" | None")
    if form == "Value" and isinstance(given, int | float):
        return as_value(given)
    if isinstance(given, Ragged) and form not in ("AnySequence", "Item"):
        return given.elements()
    if isinstance(given, Narrow) and form != "Item" and (form != "Tensor" or given.dtype == STRING):
        raise UnsupportedError(f"its input {parameter.name} cannot have the type {given.dtype}")
    return _FORMS[form](given) if isinstance(given, Value) and form in _FORMS else given


class Converter:
    def __init__(
        self,
        function: Callable[..., Any],
        moves: bool = False,
        forwards_to: Callable[..., Any] | None = None,
        operator: tuple[str, str] | None = None,
    ) -> None:
        self.operator = operator
        """The domain and name whose schema, if the standard has one, gives the inputs' types."""
        self.function = function
        self.forwards_to = forwards_to
        """The function that its `**attributes` go to, whose keywords it so takes too."""
        self.moves = moves
        """It only rearranges elements, and so serves every element type."""

    @cached_property
    def unchecked(self) -> Converter:
        return Converter(self.function, self.moves, self.forwards_to)

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        own = inspect.signature(self.function).parameters.values()
        other = inspect.signature(self.forwards_to).parameters.values() if self.forwards_to else []
        keywords = {p.name: p for p in other if p.kind is p.KEYWORD_ONLY}
        return keywords | {p.name: p for p in own if p.kind is not p.VAR_KEYWORD}

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        return [p for p in self.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]

    @cached_property
    def _rest(self) -> inspect.Parameter | None:
        return next((p for p in self.parameters.values() if p.kind is p.VAR_POSITIONAL), None)

    @cached_property
    def _required(self) -> list[str]:
        named = (p for p in self.parameters.values() if p is not self._rest)
        return [p.name for p in named if p.default is p.empty]

    def takes(self, attribute: str) -> bool:
        is_internal = attribute in ("outputs", "stream", "long_angles_from")
        return attribute in self.parameters and not is_internal

    def __call__(
        self, inputs: Sequence[Item], attributes: Mapping[str, Any], opset: int, outputs: int
    ) -> list[Item]:
        """The outputs. A converter gives one, or a tuple; a list is one output, a sequence."""
        if self.operator:
            check_types(*self.operator, inputs)
        if self.moves and (narrow := next((x for x in inputs if isinstance(x, Narrow)), None)):
            numbers = [numbers_of(x) if isinstance(x, Narrow) else x for x in inputs]
            moved: Any = self._converted(numbers, attributes, opset, outputs)
            return [Narrow(numbers, narrow.dtype) for numbers in moved]
        return self._converted(inputs, attributes, opset, outputs)

    def _converted(
        self, inputs: Sequence[Item], attributes: Mapping[str, Any], opset: int, outputs: int
    ) -> list[Item]:
        surplus = inputs[len(self._inputs) :]
        if self._rest is None and any(item is not None for item in surplus):
            raise UnsupportedError(f"only its first {len(self._inputs)} inputs are implemented")
        given = {"opset": opset, "outputs": outputs, **attributes}
        given |= {p.name: x for p, x in zip(self._inputs, inputs, strict=False) if x is not None}
        bound = {n: _in_form(given[n], p) for n, p in self.parameters.items() if n in given}
        if missing := [name for name in self._required if name not in bound]:
            raise ModelError(f"it needs {missing[0]}, which is missing")
        leading = [bound.pop(p.name, p.default) for p in self._inputs]
        trailing = [_in_form(item, self._rest) for item in surplus] if self._rest else []
        result = self.function(*leading, *trailing, **bound)
        return list(result) if isinstance(result, tuple) else [result]


CONVERTERS: dict[tuple[str, str], Converter] = {}
"""By domain and operator."""

ON_HOST = frozenset(
    ("ImageDecoder", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit")
) | frozenset(("CastMap", "DictVectorizer", "Tokenizer", "ZipMap"))
"""The operators whose converters compute on the host's arrays and maps."""


def converts(
    *operators: str,
    domain: str = "",
    moves: bool = False,
    forwards_to: Callable[..., Any] | None = None,
) -> Callable[[F], F]:
    def register(function: F) -> F:
        for operator in operators:
            CONVERTERS[domain, operator] = Converter(
                function, moves, forwards_to, (domain, operator)
            )
        return function

    return register


def choose(
    name: str, given: Any, choices: Mapping[Any, Any], error: type[Error] = ModelError
) -> Any:
    """What an attribute's value stands for. Pass UnsupportedError if others are valid too."""
    if given not in choices:
        raise error(f"{name} must be one of {list(choices)}, got {given!r}")
    return choices[given]


def require_defaults(**attributes: tuple[Any, Any]) -> None:
    """Refuses inputs and attributes, given as (value, default), that are not implemented."""
    for name, (given, default) in attributes.items():
        if given is not default and (default is None or given != default):
            raise UnsupportedError(f"{name} is not implemented, but is {given!r}")

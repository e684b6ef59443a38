"""The primitive decorator: a public operation is one function, written with other operations."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from anydnn.errors import InputError, ShapeError, UnsupportedError
from anydnn.expr.size import SymbolicSize
from anydnn.graph.ambient import isolated
from anydnn.graph.compute import Cast
from anydnn.graph.leaves import as_value
from anydnn.graph.movement import Arrange
from anydnn.graph.node import Label, Node, Op, Value, current_label, labelled
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.layout import Format, PaddingLike, parse_padding

R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class _Slot:
    """Marks where an operand stands among a call's arguments."""

    def __repr__(self) -> str:
        return "<operand>"


_SLOT = _Slot()
_FORCED = ("output_dtype", "output_format", "output_padding")


def _stored_as(
    x: Value, dtype: DTypeLike | None, format: str | Format | None, padding: PaddingLike
) -> Value:
    x = x if dtype is None else Cast(dtypes.as_dtype(dtype))(x)
    if format is None and padding is None:
        return x
    return Arrange(Format.parse(format, x.ndim), parse_padding(padding, x.ndim), required=True)(x)


def values_in(tree: Any) -> Iterator[Value]:
    """The values in an argument or a result, which may be a list or tuple of them."""
    items = tree if isinstance(tree, list | tuple) else [tree]
    return (item for item in items if isinstance(item, Value))


def _operands_in(arguments: Mapping[str, Any]) -> list[Value]:
    return [value for argument in arguments.values() for value in values_in(argument)]


def _map_items(tree: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(tree, list | tuple):
        return change(tree)
    items = [change(item) for item in tree]
    return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)


def _plain(item: Any) -> Any:
    """A parameter with NumPy's numbers as Python's, detached from the caller's own objects."""
    if isinstance(item, np.generic):
        return item.item()
    if isinstance(item, np.ndarray):
        return item.copy() if item.ndim else item.item()
    if isinstance(item, slice):
        return slice(*_plain((item.start, item.stop, item.step)))
    return _map_items(item, _plain) if isinstance(item, list | tuple) else item


@dataclass(frozen=True, eq=False)
class Call(Op):
    """A primitive with its parameters. The node keeps the expansion that gave its shapes."""

    primitive: Primitive[Any]
    parameters: tuple[tuple[str, Any], ...]

    def arguments(self, operands: Sequence[Value]) -> dict[str, Any]:
        supply = iter(operands)
        return {
            name: _map_items(argument, lambda item: next(supply) if item is _SLOT else item)
            for name, argument in self.parameters
        }

    def apply(self, *operands: Value) -> tuple[Value, ...]:
        return tuple(values_in(self.primitive.as_node(self.arguments(operands))))


class Primitive(Generic[R]):
    """A named operation. Running its body gives shapes, a kernel and a gradient.

    Parameters annotated `Value` take arrays and numbers too. The primitive stays one node, not its
    expansion, when a user calls it, when it has its own gradient, or when it is `whole`.
    """

    def __init__(self, body: Callable[..., R], *, whole: bool = False, name: str = "") -> None:
        functools.update_wrapper(self, body)
        self.body, self.whole, self.name = body, whole, name or body.__name__
        self.gradient: Callable[..., Mapping[str, Value | None]] | None = None
        self.info: Callable[..., dict[str, Any]] | None = None

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.body)

    @functools.cached_property
    def _annotations(self) -> dict[str, str]:
        return {name: str(p.annotation) for name, p in self._signature.parameters.items()}

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        name_parameter = inspect.Parameter(
            "name", inspect.Parameter.KEYWORD_ONLY, default=None, annotation="str | None"
        )
        parameters = [*self._signature.parameters.values(), name_parameter]
        return self._signature.replace(parameters=sorted(parameters, key=lambda p: p.kind))

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def define_gradient(self, rule: F) -> F:
        """`rule(grad, result, **arguments)` gives the operands' gradients by name."""
        self.gradient = rule
        return rule

    def define_info(self, rule: F) -> F:
        """`rule(**arguments)` gives the primitive's blocks in `describe`, operands being ids."""
        self.info = rule
        return rule

    @functools.cached_property
    def _forcing(self) -> Primitive[R]:
        """The same operation, with its first result stored as the further arguments say."""

        def body(forced: Sequence[Any], **arguments: Any) -> R:
            result = self.apply(arguments)
            first, *others = values_in(result)
            return like_result(result, [_stored_as(first, *forced), *others])

        forcing = Primitive(body, name=self.name)
        forcing._annotations = self._annotations | {"forced": ""}
        if info := self.info:
            forcing.info = lambda forced, **arguments: info(**arguments)
        return forcing

    def __call__(self, *args: Any, name: str | None = None, **kwargs: Any) -> R:
        """Every op also takes `output_dtype`, `output_format` and `output_padding`."""
        forced = [None if key in self._annotations else kwargs.pop(key, None) for key in _FORCED]
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        if any(item is not None for item in forced):
            return self._forcing._call({**bound.arguments, "forced": forced}, name)
        return self._call(bound.arguments, name)

    def _call(self, arguments: Mapping[str, Any], name: str | None) -> R:
        if current_label.get() is not None:
            return self.apply(self._convert(arguments))
        try:
            return self._write(self._convert(arguments), name)
        except (ShapeError, InputError, UnsupportedError) as error:
            where = self.name if name is None else f"{self.name} {name!r}"
            raise type(error)(f"{where}: {error}") from None

    def _convert(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        is_double = any(value.dtype == dtypes.float64 for value in _operands_in(arguments))
        convert = functools.partial(
            as_value, floats=dtypes.float64 if is_double else dtypes.float32
        )
        converted: dict[str, Any] = {}
        for name, argument in arguments.items():
            match self._annotations[name], argument:
                case "Value | None", None:
                    converted[name] = None
                case "Value | float", float() | int() | np.number() | SymbolicSize():
                    converted[name] = _plain(argument)
                case "Value" | "Value | None" | "Value | float", _:
                    converted[name] = convert(argument)
                case "Sequence[Value]", _:
                    converted[name] = [convert(item) for item in argument]
                case _, np.ndarray(ndim=1) if argument.dtype.kind in "iu":  # axes or sizes
                    converted[name] = argument.tolist()
                case _:
                    converted[name] = _plain(argument)
        return converted

    def apply(self, arguments: Mapping[str, Any]) -> R:
        """A call from inside another primitive, an importer or a pass."""
        if self.whole or self.gradient:
            return self.as_node(arguments)
        return self.body(**arguments)

    def as_node(self, arguments: Mapping[str, Any]) -> R:
        result = self.body(**arguments)
        parameters = tuple(
            (name, _map_items(argument, lambda item: _SLOT if isinstance(item, Value) else item))
            for name, argument in arguments.items()
        )
        operands = _operands_in(arguments)
        expansion = tuple(values_in(result))
        node = Node(Call(self, parameters), operands, ((v.shape, v.dtype) for v in expansion))
        node.expansion = expansion
        return like_result(result, node.results)

    @isolated
    def _write(self, arguments: Mapping[str, Any], name: str | None) -> R:
        """A call by the user: one node of the operands' topology."""
        topologies = {value.node.topology for value in _operands_in(arguments)} - {None}
        if len(topologies) > 1:
            raise ShapeError("the operands belong to different topologies")
        topology = topologies.pop() if topologies else None
        with labelled(Label(name or "", self.name)):
            if topology is None:
                return self.as_node(arguments)
            with topology.writing():
                result = self.as_node(arguments)
        topology.adopt(next(values_in(result)).node)
        return result


def like_result(result: R, values: Sequence[Value]) -> R:
    """The same tuple, named tuple or single value, holding other values."""
    supply = iter(values)
    return _map_items(result, lambda v: next(supply) if isinstance(v, Value) else v)  # type: ignore[no-any-return]


def primitive(body: Callable[..., R]) -> Primitive[R]:
    return Primitive(body)


def whole_primitive(body: Callable[..., R]) -> Primitive[R]:
    """A primitive that the compiler sees before it is expanded. Its body makes core ops alone."""
    return Primitive(body, whole=True)

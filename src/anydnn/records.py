"""Frozen dataclasses that are quick to define, for the modules that every process imports.

`dataclass` compiles six methods for each class, which would be a seventh of a quick start.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import FrozenInstanceError, dataclass, field, fields, make_dataclass
from operator import attrgetter
from typing import Any, NoReturn, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(kind: type[T]) -> type[T]:
    """As `dataclass(frozen=True)`. Methods that the class defines itself stay."""
    if hasattr(kind, "__dataclass_fields__"):  # `dataclass` insists that it be frozen like its base
        return dataclass(frozen=True)(kind)
    kind.__doc__ = kind.__doc__ or kind.__name__  # Else one would be made of its signature.
    made: Any = dataclass(kind, init=False, repr=False, eq=False)
    made.__dataclass_params__.frozen = True  # for dataclasses that derive from it
    compared = _getter([x.name for x in fields(made) if x.compare])

    def is_equal(self: object, other: object) -> bool:
        return compared(self) == compared(other) if type(other) is type(self) else NotImplemented

    methods = {
        "__init__": _Constructor(made),
        "__repr__": _spelled_out,
        "__eq__": is_equal,
        "__hash__": lambda self: hash(compared(self)),
        "__setattr__": _refuse,
        "__delattr__": _refuse,
    }
    for name, method in methods.items():
        if not vars(kind).get(name):
            setattr(kind, name, method)
    return kind


class _Constructor:
    """Stands for `__init__` until that is first wanted."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        kind = self._kind
        parts = [(x.name, x.type, copy(x)) for x in fields(kind)]
        others = {x: getattr(kind, x) for x in ("__doc__", "__post_init__") if hasattr(kind, x)}
        twin = make_dataclass(
            kind.__name__, parts, namespace=others, frozen=True, repr=False, eq=False
        )
        kind.__init__ = constructor = vars(twin)["__init__"]
        return constructor.__get__(instance, owner)


def _getter(names: list[str]) -> Callable[[object], tuple[object, ...]]:
    return attrgetter(*names) if len(names) > 1 else lambda x: tuple([getattr(x, n) for n in names])


def _spelled_out(self: Any) -> str:
    parts = (f"{x.name}={getattr(self, x.name)!r}" for x in fields(self) if x.repr)
    return f"{type(self).__qualname__}({', '.join(parts)})"


def _refuse(self: object, name: str, value: object = None) -> NoReturn:
    raise FrozenInstanceError(f"cannot change the field {name!r}")

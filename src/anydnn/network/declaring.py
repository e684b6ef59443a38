"""Reads `shapes=`, in which a string says that an axis varies."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from anydnn.errors import InputError
from anydnn.graph.topology import Port
from anydnn.network.feed import Tensors, check_names, dimension_names, stand_ins

Shapes: TypeAlias = "Mapping[str, Sequence[int | str]]"

_BATCH, _COLOURS, _IMAGE_SIDE, _LENGTH = 4, 3, 224, 128
_SHORTER_LENGTHS = 48, 32, 8


def check_shapes(shapes: Shapes) -> None:
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes must be a dict by input name, not a {type(shapes).__name__}")
    for name, shape in shapes.items():
        if not isinstance(shape, Sequence | np.ndarray) or isinstance(shape, str):
            raise InputError(f"the shape of the input {name!r} must be a tuple, not {shape!r}")
        if not all(
            isinstance(n, str) or (isinstance(n, int | np.integer) and n >= 0) for n in shape
        ):
            raise InputError(
                f"the shape of the input {name!r} must be whole numbers or names, not {shape}"
            )


class Declaration:
    """If any axis varies, so does every other whose size neither the model nor `shapes` gives."""

    def __init__(self, ports: Sequence[Port], shapes: Shapes) -> None:
        check_shapes(shapes)
        self.varies = any(isinstance(size, str) for shape in shapes.values() for size in shape)
        implied = {
            port.name: dimension_names(port, len(port.shape))
            for port in ports
            if port.shape is not None and (self.varies or all(type(n) is int for n in port.shape))
        }
        check_names(ports, given := {**implied, **shapes})
        self._ports = ports
        self._axes = {p.name: dimension_names(p, len(given[p.name])) for p in ports}
        self._aliases: dict[str, str] = {}
        """The user's name for a dimension of the model's."""
        self.fixed: dict[str, int] = {}
        """The sizes that are given for dimensions which the model leaves free."""
        for name, shape in shapes.items():
            self._read(name, shape)

    def _read(self, name: str, shape: Sequence[int | str]) -> None:
        axes = self._axes[name]
        if len(axes) != len(shape) or any(
            isinstance(own, int) and own != size for own, size in zip(axes, shape, strict=True)
        ):
            raise InputError(
                f"the input {name!r} must have the shape {tuple(axes)}, but it has {tuple(shape)}"
            )
        for own, size in zip(axes, shape, strict=True):
            if isinstance(own, int):
                continue
            before = self.fixed.get(own, self._aliases.get(own, size))
            if before != size and not (isinstance(before, str) and isinstance(size, str)):
                raise InputError(
                    f"the dimension {own!r} is {before!r}, but {size!r} in the input {name!r}"
                )
            if isinstance(size, str):
                self._aliases[own] = size
            else:
                self.fixed[own] = int(size)

    def examples(self) -> Iterator[Tensors]:
        """Inputs to plan for, the likeliest first: not every model accepts every size."""
        for length in (None, *_SHORTER_LENGTHS) if self.varies else (None,):
            sizes: dict[str, int] = {}
            for axes in self._axes.values():
                for axis, own in enumerate(axes):
                    if isinstance(own, str) and own not in self.fixed:
                        sizes.setdefault(self._aliases.get(own, own), _usual(axes, axis, length))
            known = {
                n: self.fixed[n] if n in self.fixed else sizes[self._aliases.get(n, n)]
                for axes in self._axes.values()
                for n in axes
                if isinstance(n, str)
            }
            yield self.example(known)

    def example(self, sizes: Mapping[str, int]) -> Tensors:
        shapes = {
            name: [sizes[n] if isinstance(n, str) else n for n in axes]
            for name, axes in self._axes.items()
        }
        return stand_ins(self._ports, shapes)


def _usual(axes: Sequence[int | str], axis: int, length: int | None) -> int:
    name = str(axes[axis]).lower()
    if "batch" in name or (axis == 0 and len(axes) > 1):
        return _BATCH
    if len(axes) == 4 and (axis == 1 or "channel" in name) and axes[3] not in (1, _COLOURS):
        return _COLOURS
    is_image = len(axes) == 4 and not (isinstance(axes[1], int) and isinstance(axes[3], int))
    length = length or (_IMAGE_SIDE if is_image else _LENGTH)
    # A decoder's mask covers its cache and its new tokens.
    return 2 * length if "+" in name or "total" in name else length

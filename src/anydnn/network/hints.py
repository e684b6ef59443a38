"""What a file says of its inputs' shapes, but its users do not keep to.

Exporters give one name to sizes that differ ("height" twice, "None"), and programs pass [1] for a
scalar. Axes of one name share a symbol until a call shows them apart, and never again after that.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from anydnn.graph.topology import Port


def loosened(ports: Sequence[Port], shapes: Mapping[str, Sequence[int | str]]) -> list[Port]:
    """The ports, with no hint left that these shapes contradict."""
    first_sizes: dict[str, int | str] = {}
    new_names: dict[tuple[str, int | str], str] = {}

    def name_of(own: int | str | None, size: int | str, place: str) -> int | str | None:
        if not isinstance(own, str) or first_sizes.setdefault(own, size) == size:
            return own
        return new_names.setdefault((own, size), place)

    def loose(port: Port) -> Port:
        if (shape := shapes.get(port.name)) is None or port.shape is None:
            return port
        if len(shape) != len(port.shape):
            return replace(port, shape=None) if not port.shape and set(shape) == {1} else port
        axes = enumerate(zip(port.shape, shape, strict=True))
        return replace(port, shape=tuple(name_of(*x, f"{port.name}[{axis}]") for axis, x in axes))

    return list(map(loose, ports))

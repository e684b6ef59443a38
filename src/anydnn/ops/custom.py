"""A user's own OpenCL C as a node."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from anydnn.errors import ShapeError
from anydnn.expr.size import Size, SymbolicSize, count
from anydnn.graph.custom import Custom
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops.choices import as_shape
from anydnn.tensor.layout import Layout

_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_KEYS = ("shape", "dtype", "format", "padding")


def _layout(shape: Sequence[Size], dtype: DTypeLike, **arrangement: Any) -> Layout:
    return Layout.parse(dtype, as_shape(shape, "a shape"), **arrangement)


def _entries(given: Mapping[str, Any], allowed: Sequence[str]) -> Mapping[str, Any]:
    if not isinstance(given, Mapping) or not set(given) <= set(allowed):
        raise ShapeError(f"a layout is a dict with some of the keys {allowed}, got {given!r}")
    return given


def _definitions(defines: Mapping[str, Any]) -> str:
    lines = []
    for name, value in defines.items():
        value = int(value) if type(value) is bool else value
        text = f"{value!r}f" if isinstance(value, float) else str(value)
        if not _IDENTIFIER.fullmatch(name) or "\n" in text or isinstance(value, SymbolicSize):
            raise ShapeError(f"defines: {name!r} must be a C name for a number or one line of text")
        lines.append(f"#define {name} {text if isinstance(value, str) else f'({text})'}\n")
    return "".join(lines)


@primitive
def custom_gpu_primitive(
    inputs: Sequence[Value],
    source: str,
    entry: str,
    outputs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    global_size: Size | Sequence[Size] | None = None,
    local_size: int | Sequence[int] | None = None,
    input_layouts: Sequence[Mapping[str, Any]] | None = None,
    arguments: Sequence[str] | None = None,
    defines: Mapping[str, Any] | None = None,
    build_options: str = "",
    gradient: Callable[..., Any] | None = None,
    reference: Callable[..., Any] | None = None,
) -> Any:
    """Runs the OpenCL C kernel `entry`, which takes a pointer to each input and then each output.

    `outputs` is a dict of `shape`, `dtype`, `format` and `padding`, or a list of such dicts for
    several results; shape and type default to the first input's. `input_layouts` has a dict of
    `format` and `padding` for each input. `arguments`, such as ["output0", "input0"], reorders the
    pointers. `global_size` defaults to one work item for each element of the first output.

    For each tensor T (INPUT0, INPUT1, ..., OUTPUT0, ...) the source sees T_TYPE, T_RANK, T_COUNT,
    T_SIZE0, T_SIZE1, ... and T_INDEX(b, f, ...), an element's place in the buffer. Formats without
    blocks also get T_OFFSET and T_PITCH0, T_PITCH1, ... A float16 buffer is `half`, for vload_half,
    and a bfloat16 one is `ushort`.

    `gradient(grad, result, *inputs)` gives each input's gradient, written with ops.
    `reference(*arrays)` gives the results in NumPy, for the reference device.
    """
    if not inputs:
        raise ShapeError("it needs at least one input")
    if not isinstance(source, str) or not _IDENTIFIER.fullmatch(entry):
        raise ShapeError(f"it needs the source as text and a kernel's name, got {entry!r}")
    input_layouts = input_layouts or [{}] * len(inputs)
    if len(input_layouts) != len(inputs):
        raise ShapeError(f"there are {len(inputs)} inputs and {len(input_layouts)} input_layouts")
    read = tuple(
        _layout(x.shape, x.dtype, **_entries(given, _KEYS[2:]))
        for x, given in zip(inputs, input_layouts, strict=True)
    )
    like_first = {"shape": inputs[0].shape, "dtype": inputs[0].dtype}
    several = outputs if isinstance(outputs, Sequence) else [outputs or {}]
    written = tuple(_layout(**{**like_first, **_entries(given, _KEYS)}) for given in several)

    names = [*(f"input{n}" for n in range(len(read))), *(f"output{n}" for n in range(len(written)))]
    arguments = arguments or names
    if not written or not set(names[len(read) :]) <= set(arguments) <= set(names):
        raise ShapeError(f"arguments must be among {names}, with every output; got {arguments}")
    grid = as_shape(count(written[0].shape) if global_size is None else global_size, "global_size")
    group = None if local_size is None else tuple(map(int, as_shape(local_size, "local_size")))
    if not 1 <= len(grid) <= 3:
        raise ShapeError(f"global_size must have one to three sizes, got {grid}")
    if group and (
        len(group) != len(grid)
        or 0 in group
        or any(isinstance(n, int) and n % part for n, part in zip(grid, group, strict=True))
    ):
        raise ShapeError(f"local_size {group} must divide global_size {grid}")

    # The driver counts lines from the last directive, so its messages have the user's numbers.
    text = f'{_definitions(defines or {})}#line 1 "{entry}"\n{source}\n'
    order = tuple(map(names.index, arguments))
    op = Custom(text, entry, build_options, read, written, order, grid, group, gradient, reference)
    results = op.apply(*inputs)
    return results if isinstance(outputs, Sequence) else results[0]

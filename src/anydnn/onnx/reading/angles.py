"""Finds rotary tables that hold LongRoPE's two kinds of angles, the long after the short.

A file for TensorRT, or for WebGPU's graph capture, has no node that chooses between them: an option
of that provider names the row where the long ones start. The table tells it too, and goes wherever
the model does, since only position 0 has no sine.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from anydnn.tensor.dtype import Array, is_float

if TYPE_CHECKING:
    from anydnn.onnx.reading.parsing import Step

LONG_ANGLES_FROM = "long_angles_from"
"""The attribute that such a GroupQueryAttention is given."""

_SINES, _POSITIONS = 8, 9


def with_long_angles(steps: Sequence[Step], initializers: Mapping[str, Array]) -> Iterator[Step]:
    @cache
    def second_start(name: str) -> int | None:
        table = initializers.get(name)
        if table is None or table.ndim != 2 or not is_float(table.dtype):
            return None
        sines = np.asarray(table)
        rows = np.flatnonzero(sines[:, -1:] == 0)
        starts = rows[(sines[rows] == 0).all(1)]
        return int(starts[1]) if len(starts) == 2 and starts[0] == 0 else None

    for step in steps:
        if step.operator == "GroupQueryAttention" and step.attributes.get("do_rotary") == 1:
            sines, positions = [*step.inputs[_SINES : _POSITIONS + 1], "", ""][:2]
            # A graph that gives the positions has chosen the angles by them.
            if not positions and (start := second_start(sines)):
                step = replace(step, attributes={**step.attributes, LONG_ANGLES_FROM: start})
        yield step

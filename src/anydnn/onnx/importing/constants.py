"""A file's large tensors that are no variables: quantised weights, and those of Constant nodes.

Programs know them by name alone, so one program serves files that differ in nothing else.
"""

from __future__ import annotations

from collections import Counter
from functools import partial

import numpy as np

from anydnn.graph.leaves import MOST_LITERAL_ELEMENTS, Constant
from anydnn.graph.node import Value
from anydnn.onnx.importing.items import carried
from anydnn.onnx.reading.parsing import Body
from anydnn.onnx.registry import CONVERTERS
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array
from anydnn.tensor.lazy import LazyArray

_SAMPLES = 1024


def _is_large(array: Array) -> bool:
    return array.dtype != object and array.size > MOST_LITERAL_ELEMENTS


def named_constants(body: Body) -> dict[str, Array]:
    """By their names in the main graph, and in the types that a device holds."""
    nodes = (step for step in body.steps if step.definition is CONVERTERS["", "Constant"])
    values = {x.outputs[0]: x.attributes["value"] for x in nodes if "value" in x.attributes}
    values = {name: x for name, x in values.items() if _is_large(x)}
    # Exporters repeat a mask or a table in each layer. Those go by their contents, and so merge.
    looks = {name: (x.shape, x.flat[:: x.size // _SAMPLES].tobytes()) for name, x in values.items()}
    alike = Counter(looks.values())
    found = {name: x for name, x in values.items() if alike[looks[name]] == 1}
    found |= {n: x for n, x in body.initializers.items() if not dtypes.is_float(x.dtype)}
    return {name: _carried_when_used(x) for name, x in found.items() if _is_large(x)}


def _carried_when_used(array: Array) -> Array:
    if array.dtype in dtypes.ALL:
        return array
    dtype = carried(np.empty(0, array.dtype)).dtype
    return LazyArray(array.shape, dtype, partial(carried, array))  # type: ignore[return-value]


def named_leaf(name: str, array: Array, read: dict[str, Array]) -> Value:
    """Whatever looks at its elements while a program is planned leaves a note in `read`."""

    def fetch() -> Array:
        return np.asarray(read.setdefault(name, array)).view()

    return Constant(LazyArray(array.shape, array.dtype, fetch), name=name)()  # type: ignore[arg-type]

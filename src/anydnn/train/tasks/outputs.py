"""The first output of a model, for samples."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from anydnn.errors import InputError
from anydnn.onnx.serving.model import Model
from anydnn.tensor.dtype import Array
from anydnn.train.tasks.data import LabelledSamples


def first_output(model: Model, inputs: Mapping[str, Array]) -> Array:
    """In runs of the size that the model may have fixed."""
    count, fixed = len(inputs[model.inputs[0].name]), (model.inputs[0].shape or (None,))[0]
    size, parts = fixed if isinstance(fixed, int) else count, []
    for start in range(0, count, size):
        rows = np.arange(start, start + size).clip(max=count - 1)
        outputs = model.run({name: x[rows] for name, x in inputs.items()})
        parts.append(np.asarray(outputs[model.outputs[0].name]))
    if not ((whole := np.concatenate(parts)[:count]) < np.inf).all():
        raise InputError("the model's output is not finite; `anydnn verify` finds where")
    return whole


def output_sizes(model: Model, samples: LabelledSamples) -> tuple[int, ...]:
    """For one sample. After a Resize, exporters declare none of them, so a run has to tell."""
    declared = (model.outputs[0].shape or (None, None))[1:]
    if len(sizes := tuple(size for size in declared if isinstance(size, int))) == len(declared):
        return sizes
    return first_output(model, samples.inputs(np.arange(1))).shape[1:]

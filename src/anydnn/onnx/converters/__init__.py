"""The converters, a file per family of operators. Importing one enters it in the registry."""

from anydnn.onnx.converters import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    casts,
    control,
    indexing,
    microsoft,
    normalization,
    quantization,
    random,
    recurrent,
    reductions,
    resampling,
    sequences,
    shapes,
    signal,
    spatial,
    training,
)

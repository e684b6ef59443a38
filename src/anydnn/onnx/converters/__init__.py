"""The converters, a file per family of operators. Importing one enters it in the registry."""

from anydnn.onnx.converters import (  # noqa: F401
    activations,
    arithmetic,
    casts,
    indexing,
    normalization,
    reductions,
    shapes,
    spatial,
)

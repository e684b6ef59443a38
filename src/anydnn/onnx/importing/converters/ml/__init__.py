"""The domain ai.onnx.ml: classical machine learning."""

from anydnn.onnx.importing.converters.ml import features, linear, maps, trees  # noqa: F401

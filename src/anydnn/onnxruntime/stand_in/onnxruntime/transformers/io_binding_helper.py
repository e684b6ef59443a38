"""The types behind names such as "tensor(float)"."""

from typing import Any

from onnx import TensorProto, helper


class TypeHelper:
    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return TensorProto.DataType.Value(ort_type.removeprefix("tensor(")[:-1].upper())

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return helper.tensor_dtype_to_np_dtype(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch

        return getattr(torch, TypeHelper.ort_type_to_numpy_type(ort_type).__name__)

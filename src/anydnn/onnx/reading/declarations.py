"""A graph's inputs and outputs, in the words that onnxruntime has for them."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import TensorProto, TypeProto, ValueInfoProto


@dataclass(frozen=True)
class NodeArg:
    """An input or output as the model declares it."""

    name: str
    type: str
    """Such as "tensor(float)" or "seq(tensor(int64))"."""
    shape: list[int | str | None]

    @staticmethod
    def of(declaration: ValueInfoProto) -> NodeArg:
        declared = declaration.type
        tensor = (
            declared.optional_type.elem_type if declared.HasField("optional_type") else declared
        )
        shape = [
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or None
            for dim in tensor.tensor_type.shape.dim
        ]
        return NodeArg(declaration.name, _type_name(declared), shape)


def _type_name(declared: TypeProto) -> str:
    match declared.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({element_name(declared.tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(declared.optional_type.elem_type)})"
        case "map_type":
            key, value = declared.map_type.key_type, declared.map_type.value_type
            return f"map({element_name(key)},{_type_name(value)})"
        case other:
            return (other or "undeclared").removesuffix("_type")


def element_name(code: int) -> str:
    is_known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if is_known else f"type {code}"

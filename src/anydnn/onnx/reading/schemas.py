"""Checks nodes against the standard's description of their operators."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

from onnx import AttributeProto, NodeProto, TensorProto, defs

from anydnn.errors import ModelError
from anydnn.graph.compute import cast
from anydnn.graph.node import Value
from anydnn.onnx.importing.items import Item
from anydnn.onnx.reading.tensors import code_of
from anydnn.tensor.dtype import DType

# Schemas give no ranges. These attributes have the same least value in every operator but Pad.
_LEAST = {
    **dict.fromkeys(("dilation", "dilations", "kernel_shape", "strides", "output_shape"), 1),
    **dict.fromkeys(("blocksize", "group", "num_groups", "offset_group", "p", "size"), 1),
    **dict.fromkeys(("output_height", "output_width", "pooled_shape", "hidden_size"), 1),
    **dict.fromkeys(("K", "N", "max_gram_length", "min_gram_length", "num_scan_inputs"), 1),
    **dict.fromkeys(("block_size", "max_skip_count", "output_padding", "pads"), 0),
    **dict.fromkeys(("kv_num_heads", "num_heads", "q_num_heads", "rotary_embedding_dim"), 0),
}


@cache
def schema_of(domain: str, operator: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(operator, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


@cache
def _declared_attributes(schema: Any) -> dict[str, tuple[int, bool]]:
    return {name: (int(a.type), a.required) for name, a in schema.attributes.items()}


def check_node(schema: defs.OpSchema, node: NodeProto, given: Sequence[AttributeProto]) -> None:
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise ModelError(f"the operator cannot have {len(node.input)} inputs")
    if not schema.min_output <= len(node.output) <= schema.max_output:
        raise ModelError(f"the operator cannot have {len(node.output)} outputs")
    declared, types = _declared_attributes(schema), {a.name: a.type for a in given}
    for name, kind in types.items():
        if name not in declared:
            raise ModelError(
                f"version {schema.since_version} of the operator has no attribute {name}"
            )
        if kind != declared[name][0]:
            wanted, found = map(AttributeProto.AttributeType.Name, (declared[name][0], kind))
            raise ModelError(f"the attribute {name} must be {wanted}, not {found}")
    for name, (_, is_required) in declared.items():
        if is_required and name not in types:
            raise ModelError(f"the attribute {name} is missing")


def check_ranges(operator: str, given: Sequence[AttributeProto]) -> None:
    for attribute in given if operator != "Pad" else ():
        numbers = [attribute.i] if attribute.type == AttributeProto.INT else list(attribute.ints)
        least = _LEAST.get(attribute.name)
        if least is not None and any(number < least for number in numbers):
            raise ModelError(
                f"the attribute {attribute.name} must be at least {least}, got {numbers}"
            )


@cache
def _formal_inputs(domain: str, operator: str) -> list[tuple[str, str | None, set[str]]]:
    """Each input's name, the variable that ties its type to others', and the types it may have.

    A type that any version allows is accepted in every version: that can do no harm.
    """
    versions = (schema_of(domain, operator, n) for n in range(1, defs.onnx_opset_version() + 1))
    schemas: list[Any] = [schema for schema in dict.fromkeys(versions) if schema]
    allowed: dict[int, set[str]] = defaultdict(set)
    for schema in schemas:
        for place, formal in enumerate(schema.inputs):
            allowed[place] |= formal.types
    return [
        (formal.name, formal.type_str if formal.is_homogeneous else None, allowed[place])
        for place, formal in enumerate(schemas[-1].inputs if schemas else ())
    ]


@cache
def type_name(dtype: DType) -> str:
    """As schemas write it."""
    return f"tensor({TensorProto.DataType.Name(code_of(dtype)).lower()})"


def check_types(domain: str, operator: str, inputs: Sequence[Item]) -> None:
    formals = _formal_inputs(domain, operator)
    bound: dict[str, DType] = {}
    for place, item in enumerate(inputs if formals else ()):
        if item is None or not hasattr(item, "dtype"):
            continue
        name, variable, allowed = formals[min(place, len(formals) - 1)]
        if type_name(item.dtype) not in allowed:
            raise ModelError(f"its input {name} cannot have the type {item.dtype}")
        if variable and bound.setdefault(variable, item.dtype) != item.dtype:
            raise ModelError(
                f"its input {name} is {item.dtype}, but must be {bound[variable]} like the others"
            )


def typed_by(schema: defs.OpSchema, inputs: Sequence[Item], outputs: Sequence[Item]) -> list[Item]:
    """Each output in the type of the inputs that share its type variable."""
    pairs = zip(schema.inputs, inputs, strict=False)
    bound = {formal.type_str: x.dtype for formal, x in pairs if isinstance(x, Value)}
    return [
        cast(y, bound.get(formal.type_str, y.dtype)) if isinstance(y, Value) else y
        for formal, y in zip(schema.outputs, outputs, strict=False)
    ]

"""Writes a value that is known before the run as a Recipe, and reads it back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from anydnn.graph import compute, forest, leaves, movement
from anydnn.graph.leaves import MOST_LITERAL_ELEMENTS, Constant, Variable, constant
from anydnn.graph.node import CoreOp, Label, Node, Value, in_order, labelled
from anydnn.program.recipe import CONSTANT, LITERAL, VARIABLE, Operation, Recipe
from anydnn.tensor.dtype import Array

_OPS: dict[str, Any] = {
    name: kind
    for module in (compute, forest, leaves, movement)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, CoreOp)
}


def recipe_of(value: Value) -> tuple[Recipe, dict[str, Array]]:
    """With it come the large constants that had no name, and now go by their digests."""
    places: dict[Node, int] = {}
    operations: list[Operation] = []
    unnamed: dict[str, Array] = {}
    for node in in_order([value]):
        op, places[node] = node.op, len(operations)
        if isinstance(op, Variable):
            operations.append(Operation(VARIABLE, (op.name,)))
        elif not isinstance(op, Constant):
            kind = type(op).__name__
            parameters = tuple(getattr(op, part.name) for part in fields(_OPS[kind]))
            label = node.label if isinstance(op, compute.CheckIndex) else None
            operands = tuple(places[x.node] for x in node.operands)
            blames = (label.id, label.type) if label else None
            operations.append(Operation(kind, parameters, operands, blames))
        elif op.name:
            operations.append(Operation(CONSTANT, (op.name,)))
        elif op.array.size <= MOST_LITERAL_ELEMENTS:
            x = op.array
            operations.append(Operation(LITERAL, (x.dtype, x.shape, x.tobytes())))
        else:
            unnamed[op.digest.hex()] = op.array
            operations.append(Operation(CONSTANT, (op.digest.hex(),)))
    return Recipe(tuple(operations)), unnamed


def value_of(
    recipe: Recipe,
    variable: Callable[[str], Value],
    constants: Mapping[str, Array],
) -> Value:
    values: list[Value] = []
    for x in recipe.operations:
        if x.kind == VARIABLE:
            values.append(variable(*x.parameters))
        elif x.kind == CONSTANT:
            values.append(constant(constants[x.parameters[0]]))
        elif x.kind == LITERAL:
            dtype, shape, contents = x.parameters
            values.append(constant(np.frombuffer(contents, dtype).reshape(shape)))
        else:
            with labelled(Label(*x.blames) if x.blames else None):
                values.append(_OPS[x.kind](*x.parameters)(*(values[n] for n in x.operands)))
    return values[-1]

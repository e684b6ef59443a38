"""The form of a quantised graph that gradients can pass.

Activations are rounded as in the file, but stay floats, and a gradient goes straight through the
rounding. Products of integers become products of those floats with weights that stay packed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anydnn import ops
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.onnx.importing.converters import quantization
from anydnn.onnx.importing.converters.attention import attend_to_projections
from anydnn.onnx.importing.items import Tensor, limits_of
from anydnn.onnx.reading.parsing import Body, Step
from anydnn.onnx.registry import CONVERTERS, Converter
from anydnn.tensor.dtype import Array
from anydnn.train.preparing.steps import between, stored_tensors

ROUNDING = "Rounding"
"""The operator of a step that stands for DynamicQuantizeLinear and its inverse."""


@primitive
def _straight_through(x: Value, rounded: Value) -> Value:
    return rounded


@_straight_through.define_gradient
def _(grad: Value, result: Value, **_: Value) -> dict[str, Value]:
    return {"x": grad}


def _rounded_dynamically(x: Value) -> Value:
    return _straight_through(x, quantization.decoded(*quantization.dynamic_quantize_linear(x)))


def _rounded_statically(
    x: Value,
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    **attributes: Any,
) -> Value:
    """What saturates has no gradient: it may stand for a ReLU, which quantisers leave out."""
    rounded = quantization.dequantize_linear(codes, scale, zero_point, **attributes)
    layout = attributes.get("axis", 1), attributes.get("block_size", 0)
    limits = limits_of(codes.dtype)
    low, high = (
        quantization.decoded(ops.full(x.shape, edge), scale, zero_point, *layout)
        for edge in (float(limits.min) - 0.5, float(limits.max) + 0.5)
    )
    return _straight_through(ops.where((x >= low) & (x <= high), x, 0), rounded)


def _attend(
    projected: Value, mask: Value | None = None, past: Value | None = None, **attributes: Any
) -> tuple[Value, ...]:
    return attend_to_projections(projected, mask, past, None, **attributes)


class _Rewriting:
    def __init__(self, body: Body) -> None:
        self._makers = {name: step for step in body.steps for name in step.outputs if name}
        self._tensors: Mapping[str, Array] = stored_tensors(body)
        self._made: set[str] = set()
        self.steps: list[Step] = []
        self.has_changed = False
        rules: dict[str, Callable[[Step], bool]] = {
            "DequantizeLinear": self._dequantised,
            "Mul": self._rescaled,
            "MatMulIntegerToFloat": self._fused,
            "DynamicQuantizeMatMul": self._wholly_fused,
            "QAttention": self._attention,
        }
        for step in body.steps:
            if step.operator in rules and rules[step.operator](step):
                self.has_changed = True
            else:
                self.steps.append(step)

    def _maker(self, name: str, *operators: str) -> Step | None:
        step = self._makers.get(name)
        return step if step and step.operator in operators else None

    def _add(
        self, like: Step, operator: str, inputs: Sequence[str], output: str, **attributes: Any
    ) -> str:
        if output not in self._made:
            self._made.add(output)
            is_own = operator == ROUNDING
            how = Converter(_rounded_dynamically) if is_own else CONVERTERS["", operator]
            self.steps.append(Step(like.name, operator, 13, inputs, [output], attributes, how))
        return output

    def _is_known(self, codes: str, scale: str, zero_point: str, axis: int) -> bool:
        """Whether these three stand for real numbers that `_real` can give."""
        if quantiser := self._maker(codes, "DynamicQuantizeLinear"):
            return list(quantiser.outputs) == [codes, scale, zero_point]
        weights, scales = self._tensors.get(codes), self._tensors.get(scale)
        if weights is None or scales is None or weights.ndim < 2:
            return False
        return scales.size == 1 or (axis == -1 and scales.shape == weights.shape[-1:])

    def _real(self, like: Step, codes: str, scale: str, zero_point: str) -> str:
        if quantiser := self._maker(codes, "DynamicQuantizeLinear"):
            return self._rounded(quantiser, quantiser.inputs[0])
        inputs = [codes, scale, zero_point]
        return self._add(like, "DequantizeLinear", inputs, f"{inputs} dequantised", axis=-1)

    def _rounded(self, like: Step, name: str) -> str:
        return self._add(like, ROUNDING, [name], f"{name} rounded")

    def _linear(self, like: Step, a: str, b: str, bias: str, output: str) -> str:
        product = self._add(like, "MatMul", [a, b], f"{output} unbiased" if bias else output)
        return self._add(like, "Add", [product, bias], output) if bias else product

    def _dequantised(self, step: Step) -> bool:
        """QuantizeLinear, and at once its inverse."""
        quantiser = self._maker(step.inputs[0], "QuantizeLinear")
        if not quantiser or quantiser.inputs[0] in self._tensors:
            return False
        pairs = zip(_inputs(quantiser, 3)[1:], _inputs(step, 3)[1:], strict=True)
        if not all(self._are_equal(*pair) for pair in pairs):
            return False
        how = Converter(_rounded_statically, False, quantization.dequantize_linear)
        inputs = [quantiser.inputs[0], *step.inputs]
        self.steps.append(replace(step, operator="StaticRounding", inputs=inputs, definition=how))
        return True

    def _are_equal(self, first: str, second: str) -> bool:
        a, b = self._tensors.get(first), self._tensors.get(second)
        return first == second or (a is not None and b is not None and np.array_equal(a, b))

    def _rescaled(self, step: Step) -> bool:
        """An integer product, cast, times the product of its operands' scales."""
        for sums, factor in (step.inputs, step.inputs[::-1]):
            cast, scales = self._maker(sums, "Cast"), self._maker(factor, "Mul")
            product = cast and self._maker(cast.inputs[0], "MatMulInteger", "ConvInteger")
            if not (product and scales):
                continue
            a, b, a_zero, b_zero = _inputs(product, 4)
            is_matrix = product.operator == "MatMulInteger"
            for a_scale, b_scale in (scales.inputs, scales.inputs[::-1]):
                left, right = (a, a_scale, a_zero), (b, b_scale, b_zero)
                if self._is_known(*left, 0) and self._is_known(*right, -is_matrix):
                    reals = [self._real(product, *left), self._real(product, *right)]
                    operator = "MatMul" if is_matrix else "Conv"
                    self._add(product, operator, reals, step.outputs[0], **product.attributes)
                    return True
        return False

    def _projected(self, step: Step, operands: Sequence[str], bias: str, output: str) -> bool:
        a, b, a_scale, b_scale, a_zero, b_zero = operands
        left, right = (a, a_scale, a_zero), (b, b_scale, b_zero)
        if not (self._is_known(*left, 0) and self._is_known(*right, -1)):
            return False
        self._linear(step, self._real(step, *left), self._real(step, *right), bias, output)
        return True

    def _fused(self, step: Step) -> bool:
        *operands, bias = _inputs(step, 7)
        return self._projected(step, operands, bias, step.outputs[0])

    def _wholly_fused(self, step: Step) -> bool:
        x, b, scale, zero, bias = _inputs(step, 5)
        if is_known := self._is_known(b, scale, zero, -1):
            reals = self._rounded(step, x), self._real(step, b, scale, zero)
            self._linear(step, *reals, bias, step.outputs[0])
        return is_known

    def _attention(self, step: Step) -> bool:
        x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = _inputs(step, 9)
        projected = f"{step.outputs[0]} projected"
        if not self._projected(step, [x, w, x_scale, w_scale, x_zero, w_zero], bias, projected):
            return False
        how = Converter(_attend, False, attend_to_projections)
        inputs = [projected, mask, past]
        self.steps.append(replace(step, operator="Attend", inputs=inputs, definition=how))
        return True


def _inputs(step: Step, count: int) -> list[str]:
    return [*step.inputs, *[""] * count][:count]


def with_gradients_through_rounding(body: Body) -> Body:
    """Every float that the file names keeps its name."""
    rewriting = _Rewriting(body)
    if not rewriting.has_changed:
        return body
    return between(replace(body, steps=rewriting.steps), body.inputs, body.outputs)

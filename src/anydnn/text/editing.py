"""The two changes that a step makes to a decoder's graph. Neither changes a token's logits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anydnn.graph.node import Value
from anydnn.onnx.reading.parsing import Body, Step
from anydnn.onnx.registry import CONVERTERS, Converter
from anydnn.text.decoder import GROUPED, GroupedOperand

HIDING, PLACES, WIDTHS = "(bias against padding)", "(true positions)", "(tokens in each row)"

_PRODUCTS = "MatMul", "MatMulNBits", "MatMulBnb4"
_BY_TOKEN = "Cast", "Identity", "Add", "Sub", "Mul", "Div", "Tanh"
_TO_THE_END = 2**31 - 1


def for_last_token(body: Body, output: int, varying: set[str]) -> Body:
    """The graph with its last product, which gives the logits, cut down to the last token.

    If that product is not found, the graph stays as it is.
    """
    steps, name = list(body.steps), body.outputs[output]
    for place, step in reversed(list(enumerate(steps))):
        if name not in step.outputs:
            continue
        if step.operator == "If":
            branches = step.attributes.items()
            cut = {k: for_last_token(x, step.outputs.index(name), varying) for k, x in branches}
            steps[place] = replace(step, attributes=cut)
            break
        if len(operands := varying.intersection(step.inputs)) != 1:
            break
        (name,) = operands
        if step.operator in _PRODUCTS and name == step.inputs[0]:
            last, bounds = f"{name} (last)", {"starts": [-1], "ends": [_TO_THE_END], "axes": [-2]}
            steps[place : place + 1] = [
                Step(last, "Slice", 9, [name], [last], bounds, CONVERTERS["", "Slice"]),
                replace(step, inputs=[last, *step.inputs[1:]]),
            ]
        if step.operator not in _BY_TOKEN:
            break
    return replace(body, steps=steps)


def for_left_padding(body: Body) -> Body:
    """The graph with three more inputs, by which GroupQueryAttention passes over padding.

    By itself it wants the padding on the right, and so writes into the middle of the cache, which
    takes a copy for each token. This way every sequence appends, and the cache grows in place.
    """
    steps = [x for step in body.steps for x in _told(step)]
    return replace(body, inputs=[*body.inputs, HIDING, PLACES, WIDTHS], steps=steps)


def _told(step: Step) -> Iterator[Step]:
    if step.operator == GROUPED:
        inputs, bias = (
            [*step.inputs, *[""] * (GroupedOperand.WIDTHS + 1 - len(step.inputs))],
            HIDING,
        )
        if own := inputs[GroupedOperand.BIAS]:
            bias = f"{step.outputs[0]} (bias)"
            yield Step(bias, "Add", 1, [own, HIDING], [bias], {}, Converter(_sum, False, None))
        inputs[GroupedOperand.BIAS], inputs[GroupedOperand.WIDTHS] = bias, WIDTHS
        inputs[GroupedOperand.POSITIONS] = PLACES
        step = replace(step, inputs=inputs)
    yield step


def _sum(own: Value, hiding: Value) -> Value:
    return own.astype(hiding.dtype) + hiding

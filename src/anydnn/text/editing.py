"""The changes that a step makes to a decoder's graph. None changes a token's logits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from anydnn.graph.node import Value
from anydnn.onnx.reading.parsing import Body, Step
from anydnn.onnx.registry import CONVERTERS, Converter
from anydnn.text.decoder import GROUPED, GroupedOperand
from anydnn.text.flow import Flow, operand

HIDING, PLACES, WIDTHS = "(bias against padding)", "(true positions)", "(tokens in each row)"

PRODUCTS = "MatMul", "MatMulNBits", "MatMulBnb4"
BY_TOKEN = "Cast", "Identity", "Add", "Sub", "Mul", "Div", "Tanh"
_BEFORE_ATTENTION = "Add", "Cast", "Reshape", "RotaryEmbedding", "SimplifiedLayerNormalization"
_BY_COLUMN, _BLOCK_NUMBERS = (1, 2, 3, 5), 4  # Among MatMulNBits' operands.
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
        if step.operator in PRODUCTS and name == step.inputs[0]:
            last, bounds = f"{name} (last)", {"starts": [-1], "ends": [_TO_THE_END], "axes": [-2]}
            steps[place : place + 1] = [
                Step(last, "Slice", 9, [name], [last], bounds, CONVERTERS["", "Slice"]),
                replace(step, inputs=[last, *step.inputs[1:]]),
            ]
        if step.operator not in BY_TOKEN:
            break
    return replace(body, steps=steps)


def with_projections_joined(body: Body) -> Body:
    """The graph with one quantised product for each attention's query, key and value.

    The compiler does this for floats, but no longer sees packed weights as matrices.
    """
    flow, edits = Flow(body), dict[int, list[Step]]()
    places = {id(step): place for place, step in enumerate(body.steps)}
    for attention in flow.of_kind(GROUPED, "MultiHeadAttention"):
        found = [_projection(operand(attention, n), flow) for n in range(3)]
        parts = {places[id(x)]: x for x in found if x and id(x) in places}
        is_free = len(parts) == 3 and edits.keys().isdisjoint(parts)
        if is_free and _are_alike([*parts.values()], body):
            edits |= {place: [] for place in parts} | {min(parts): _joined([*parts.values()])}
    return replace(body, steps=[x for n, own in enumerate(body.steps) for x in edits.get(n, [own])])


def _projection(name: str, flow: Flow) -> Step | None:
    step = flow.producers.get(name)
    for _ in range(2 * len(_BEFORE_ATTENTION)):
        if step and step.operator in _BEFORE_ATTENTION:
            step = flow.producers.get(operand(step, 0))
    return step if step and step.operator == "MatMulNBits" else None


def _are_alike(parts: Sequence[Step], body: Body) -> bool:
    """Whether they differ only in their number of columns, and in what each column has."""

    def form(step: Step) -> object:
        names, columns = [operand(step, n) for n in _BY_COLUMN], step.attributes.get("N")
        is_plain = not (operand(step, _BLOCK_NUMBERS) or step.attributes.get("weight_prepacked"))
        if not (is_plain and columns and body.initializers.keys() >= {*filter(None, names)}):
            return step.outputs
        arrays = [body.initializers.get(name) for name in names]
        each = [x is None or (x.dtype, x.shape[1:], x.size / columns, x.ndim) for x in arrays]
        return step.inputs[0], {**step.attributes, "N": 0}, each

    return all(form(step) == form(parts[0]) for step in parts)


def _joined(parts: Sequence[Step]) -> list[Step]:
    first, steps = parts[0], []
    whole, inputs = f"{first.outputs[0]} (joined)", list(first.inputs)
    for n in filter(lambda n: operand(first, n), _BY_COLUMN):
        own, inputs[n] = [step.inputs[n] for step in parts], f"{whole} {n}"
        concat = CONVERTERS["", "Concat"]
        steps.append(Step(inputs[n], "Concat", 13, own, [inputs[n]], {"axis": 0}, concat))
    ends = list(accumulate((step.attributes["N"] for step in parts), initial=0))
    attributes = {**first.attributes, "N": ends[-1]}
    steps.append(replace(first, name=whole, inputs=inputs, outputs=[whole], attributes=attributes))
    for step, (start, end) in zip(parts, pairwise(ends), strict=True):
        bounds, cut = {"starts": [start], "ends": [end], "axes": [-1]}, CONVERTERS["", "Slice"]
        steps.append(Step(step.name, "Slice", 9, [whole], step.outputs, bounds, cut))
    return steps


def for_left_padding(body: Body) -> Body:
    """The graph with three more inputs, by which GroupQueryAttention passes over padding.

    By itself it wants the padding on the right, and so writes into the middle of the cache, which
    takes a copy for each token. This way every sequence appends, and the cache grows in place.
    """
    steps = [x for step in body.steps for x in _told(step)]
    return replace(body, inputs=[*body.inputs, HIDING, PLACES, WIDTHS], steps=steps)


def _told(step: Step) -> Iterator[Step]:
    if step.operator == GROUPED:
        inputs = [*step.inputs, *[""] * (GroupedOperand.WIDTHS + 1 - len(step.inputs))]
        bias = HIDING
        if own := inputs[GroupedOperand.BIAS]:
            bias = f"{step.outputs[0]} (bias)"
            yield Step(bias, "Add", 1, [own, HIDING], [bias], {}, Converter(_sum))
        inputs[GroupedOperand.BIAS], inputs[GroupedOperand.WIDTHS] = bias, WIDTHS
        inputs[GroupedOperand.POSITIONS] = PLACES
        step = replace(step, inputs=inputs)
    yield step


def _sum(own: Value, hiding: Value) -> Value:
    return own.astype(hiding.dtype) + hiding

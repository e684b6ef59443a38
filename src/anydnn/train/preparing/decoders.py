"""The graph of a decoder that was exported for inference, as one from tokens to their loss."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from anydnn import ops
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.graph.topology import Port
from anydnn.onnx.reading.parsing import Body, Step
from anydnn.onnx.registry import CONVERTERS
from anydnn.text.decoder import BRANCH, GROUPED, HISTORY, MASK, POSITIONS, Cache, Decoder
from anydnn.text.editing import BY_TOKEN, PRODUCTS
from anydnn.text.flow import Flow
from anydnn.train.next_token import next_token_loss
from anydnn.train.objective import LOSS, TARGETS
from anydnn.train.preparing.steps import between, computing
from anydnn.train.token_batches import PLACES

_BY_TOKEN = *BY_TOKEN, "LoraDropout"
_TAKING_THE_LAST = "Gather", "Slice", "Unsqueeze"
_PLAIN_CACHE = {"sliding_window_cache": 0, "k_quant_type": "NONE", "v_quant_type": "NONE"}


def from_tokens(body: Body, decoder: Decoder) -> Body:
    """The graph of a first prompt. It makes its own mask, positions and empty caches."""
    tokens, ports = decoder.tokens.name, decoder.inputs.values()
    caches = [cache for cache in decoder.caches if cache.output != HISTORY]
    made = [
        *(computing(x.name, _derived, tokens, port=x) for x in ports if x.name != tokens),
        *(computing(x.port.name, _empty, tokens, cache=x) for x in caches),
    ]
    steps, initializers = [], dict(body.initializers)
    for step in body.steps:
        if step.operator == "If" and step.inputs[0] == BRANCH:
            branch: Body = step.attributes["else_branch"]
            initializers |= branch.initializers
            steps += [*branch.steps, *_renaming(branch.outputs, step.outputs)]
        else:
            steps.append(step)
    whole = replace(body, steps=[*made, *map(_with_plain_cache, steps)], initializers=initializers)
    return between(whole, [tokens], [decoder.logits.name])


def _derived(tokens: Value, *, port: Port) -> Value:
    """A flag or a count that is not named here is 0: there is no cache, and all logits are kept."""
    places = ops.arange(tokens.shape[1])
    value, shape = {
        MASK: (constant(1), tokens.shape),
        POSITIONS: (places, tokens.shape),
        "cache_position": (places, places.shape),
        "token_type_ids": (constant(0), tokens.shape),
    }.get(port.name, (constant(0), ()))
    leading = port.shape[: len(port.shape) - len(shape)] if port.shape else ()
    shape = (*(n if isinstance(n, int) else 1 for n in leading), *shape)
    return ops.broadcast(value.astype(port.dtype), shape)


def _empty(tokens: Value, *, cache: Cache) -> Value:
    return ops.zeros(cache.shape(tokens.shape[0], 0), cache.port.dtype)  # type: ignore[arg-type]


def _renaming(names: Sequence[str], others: Sequence[str]) -> Iterator[Step]:
    for name, other in zip(names, others, strict=True):
        if name != other:
            yield Step(other, "Identity", 16, [name], [other], {}, CONVERTERS["", "Identity"])


def _with_plain_cache(step: Step) -> Step:
    """A cache that forgets would cost copies, and one that rounds would stop the gradient."""
    if step.operator != GROUPED:
        return step
    inputs = ["" if name.startswith("past") else name for name in step.inputs[:5]]
    return replace(
        step, inputs=[*inputs, *step.inputs[5:]], attributes={**step.attributes, **_PLAIN_CACHE}
    )


def _last_hidden_state(body: Body) -> str:
    """The value from which products and arithmetic alone lead to each token's logits.

    Where there is none, it is the logits themselves.
    """
    varying = Flow(body).reached(body.inputs, ())
    front, has_product = {body.outputs[0]}, False
    for step in reversed(body.steps):
        if front.isdisjoint(step.outputs):
            continue
        operands = varying.intersection(step.needs)
        is_product = (
            step.operator in PRODUCTS and len(operands) == 1 and step.inputs[1] not in operands
        )
        if not is_product and step.operator not in _BY_TOKEN:
            break
        front, has_product = front.difference(step.outputs) | operands, has_product or is_product
        if has_product and len(front) == 1:
            return front.pop()
    return body.outputs[0]


def with_loss(body: Body, learning: Collection[str]) -> Body:
    """The head moves into the loss, which runs it chunk by chunk."""
    tokens, hidden = body.inputs[0], _last_hidden_state(body)
    steps = between(body, [hidden], body.outputs).steps
    used = sorted({name for step in steps for name in step.needs} & body.initializers.keys())
    weights = [name for name in used if name in learning]
    head = replace(
        between(body, [hidden, *weights], body.outputs),
        initializers={},
        captures={name: "the head" for name in used if name not in weights},
    )
    inputs = tokens, _of_every_token(body, hidden), PLACES, TARGETS, *weights
    loss = computing(LOSS, next_token_loss, *inputs, head=head, learns=bool(learning))
    return between(replace(body, steps=[*body.steps, loss]), [tokens, PLACES, TARGETS], [LOSS])


def _of_every_token(body: Body, hidden: str) -> str:
    """Some exports hand their head the last token alone."""
    flow = Flow(body)
    while (step := flow.producers.get(hidden)) and step.operator in _TAKING_THE_LAST:
        if step.inputs[0] in body.initializers:
            break
        hidden = step.inputs[0]
    return hidden

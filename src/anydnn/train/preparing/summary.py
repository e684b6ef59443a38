"""Says what learns, and what does not though it looks like a weight."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from anydnn.expr.size import count
from anydnn.network.store import WeightStore
from anydnn.onnx.reading.parsing import Body
from anydnn.train.preparing.flattening import own_name
from anydnn.train.preparing.learnable import Findings
from anydnn.train.preparing.quantised import attached_to, layers_of

_NAMES_SHOWN = 3
_FORMS = (
    "Adapters fit the forms MatMulNBits, MatMulBnb4, dynamic int8 and QDQ, outside subgraphs. "
    "Start from one of those, or from its float export"
)


def _tensors(names: Collection[str]) -> str:
    return f"{len(names):,} tensor{'s' * (len(names) != 1)}"


def _listed(names: Sequence[str]) -> str:
    shown = [repr(own_name(name)) for name in names[:_NAMES_SHOWN]]
    return f"{_tensors(names)} ({', '.join(shown + ['...'] * (len(names) > _NAMES_SHOWN))})"


def what_learns(store: WeightStore, names: Sequence[str], learnable: Collection[str]) -> str:
    numbers = sum(int(count(store.layout(name).shape)) for name in names)
    lines = [f"Learning: {_tensors(names)} with {numbers:,} numbers"]
    if unchosen := sorted({*learnable} - {*names}):
        lines.append(f"Left out by trainable= or lora=: {_listed(unchosen)}")
    return "\n".join(lines)


def _advice(body: Body) -> str:
    if layers_of(body):
        return "Give lora=8 (--lora 8) to train adapters beside its quantised layers"
    return _FORMS


def why_nothing_learns(body: Body) -> str:
    return f"the model has no learnable weights, because it is quantised. {_advice(body)}"


def why_nothing_is_adapted(findings: Findings) -> str:
    problem = "lora=: none of the weights is a linear layer's or a convolution's"
    return f"{problem}. {_FORMS}" if findings.quantised else problem


def what_is_left_out(
    findings: Findings, trained: Collection[str], head: Collection[str], body: Body
) -> str:
    """A line for each reason, or nothing."""
    frozen = [name for name in findings.quantised if name not in trained]
    by_reason = defaultdict(list, {"they are quantised": frozen})
    for name, reason in findings.left_out.items():
        if name not in trained:
            by_reason[reason].append(name)
    lines = [f"Left out because {why}: {_listed(n)}" for why, n in by_reason.items() if n]
    if frozen and not attached_to(body):
        if head and set(findings.learnable) <= set(head):
            lines.append("Only the new head can learn, because the rest of the model is quantised")
        lines.append(_advice(body))
    return "\n".join(lines)

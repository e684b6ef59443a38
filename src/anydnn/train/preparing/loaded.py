"""The forward pass of a Model: the file's own graph, with the changes that training needs."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from anydnn import ops
from anydnn.errors import ModelError, UnsupportedError
from anydnn.graph.node import Value
from anydnn.graph.topology import Port
from anydnn.graph.trace import Graph, Trace
from anydnn.network.feed import Tensor
from anydnn.network.keys import Keyed, digest_of
from anydnn.network.runner import Runner
from anydnn.network.store import WeightStore
from anydnn.onnx.importing import randomness
from anydnn.onnx.importing.importer import import_graph
from anydnn.onnx.importing.keys import key_of
from anydnn.onnx.reading.parsing import Body
from anydnn.onnx.serving import adapters as adapter_files
from anydnn.onnx.serving.adapters import Factored
from anydnn.onnx.serving.editing import Draft
from anydnn.onnx.serving.model import Model
from anydnn.tensor.dtype import Array
from anydnn.tensor.layout import Format
from anydnn.train.checkpoint import Frozen
from anydnn.train.forward import Choices, Forward
from anydnn.train.preparing import lora, quantised, sharing, steps, summary, widening
from anydnn.train.preparing.learnable import find_weights
from anydnn.train.preparing.logits import frozen_number, with_logits
from anydnn.train.preparing.ownership import Claim
from anydnn.train.preparing.rounding import with_gradients_through_rounding
from anydnn.train.state import State


def restore_parameters(model: Model) -> None:
    """Makes each parameter of the original network an initializer of its own."""
    findings = find_weights(model)
    if sharing.has_functions(model, findings):
        model.edit(Draft.expand_functions)
        findings = find_weights(model)
    if inlined := sharing.inlined_weights(model, findings):
        model.edit(partial(sharing.hoist, inlined))
        findings = find_weights(model)
    if merged := sharing.merged_weights(model.body, findings):
        model.edit(partial(sharing.separate, merged))


class LoadedForward(Forward):
    def __init__(self, model: Model, choices: Choices, state: State) -> None:
        body, self._model, self._store = model.body, model, model.store
        names = [port.name for port in model.inputs]
        if names != list(body.inputs):
            raise UnsupportedError("a model that takes a sequence or an optional cannot be trained")
        self._options = replace(model.options, device=model.device, precision=None)
        self._activation = choices.activation
        body = self._choose_weights(model, choices, state)
        self._declared = model.inputs
        self._is_narrow = widening.is_for_one_sample(model.inputs)
        self._can_widen: bool | None = None
        """None until a trial has shown it."""
        self.inputs = widening.widened_ports(model.inputs) if self._is_narrow else model.inputs
        self._inference = self._training = steps.with_dropout(body)
        self._averages: dict[str, str] = {}
        if choices.batch_norm == "train":
            self._training, self._averages = steps.with_batch_statistics(
                self._inference, set(self._store.names)
            )
        self.statistics, self._may_freeze = list(self._averages), bool(self._averages)
        derived = {*self._claim.ties, *self._claim.adapters}
        self.saved = [name for name in model.edition.weight_names if name not in derived]
        self.saved.append(_seed_random_nodes(self._store, choices.seed))
        self.frozen = self._frozen(state)
        for step in body.steps:
            if step.operator == "Conv" and step.inputs[1] in self.weights:
                rank = len(self._store.layout(step.inputs[1]).shape)
                self._store.arrange(step.inputs[1], Format.channels_last(rank))

    def _source(self, model: Model) -> Body:
        return model.body

    def _choose_weights(self, model: Model, choices: Choices, state: State) -> Body:
        attached = quantised.attached_to(body := self._source(model))
        if choices.lora or attached:
            body = with_gradients_through_rounding(body)
        findings, fresh = find_weights(model, body), model.edition.fresh_weights
        factors = {name: x.weight for x in attached for name in (x.down, x.up)}
        arrays = {n: findings.tensors[n] for n in model.edition.weight_names if n not in factors}
        learnable = [name for name in findings.learnable if name in arrays]
        frozen = list(dict.fromkeys(factors.values()))
        if findings.quantised and not (learnable or frozen) and choices.trainable is None:
            raise ModelError(summary.why_nothing_learns(model.body))
        chosen = choices.selected([*learnable, *frozen], list(dict.fromkeys([*arrays, *frozen])))
        beside = [name for name, weight in factors.items() if weight in chosen]
        chosen = [name for name in chosen if name not in frozen]
        copies = sharing.transposed_copies({name: arrays[name] for name in chosen})
        ties = [steps.computing(copy, ops.transpose, name) for copy, name in copies.items()]
        body = steps.with_computed_weights(body, ties)
        self.weights = chosen = [name for name in chosen if name not in copies]
        adapters: dict[str, lora.Adapter] = {}
        pretrained = [name for name in chosen if name not in fresh]
        if choices.lora:
            body, adapters = lora.with_adapters(body, pretrained, choices.lora, choices.seed, state)
            body = quantised.with_dropout_before(body, attached, choices.lora.dropout)
            if not (adapters or beside):
                raise ModelError(summary.why_nothing_is_adapted(findings))
        if adapters or beside:
            whole = chosen if choices.trainable else [n for n in chosen if n not in pretrained]
            self.weights = [name for name in whole if name not in adapters] + beside
            self.weights += [name for a in adapters.values() for name in (a.left, a.right)]
        self._claim = Claim(model, self.weights, copies, adapters)
        own = [name for name in learnable if name not in copies and name not in adapters]
        left_out = summary.what_is_left_out(findings, [*chosen, *frozen], fresh, model.body)
        self.summary = f"{summary.what_learns(self._store, self.weights, own)}\n{left_out}".strip()
        return body

    def _frozen(self, state: State) -> Frozen:
        loaded, adapters = self._model.original.tensors, self._claim.adapters
        own = {*self.saved, *self._store.constants} - {*self.weights}
        keys = {f"model/{name}": name for name in loaded if name in own}
        keys |= {f"trainer/{state.key(name, lora.BASE)}": name for name in adapters}
        scales = [x.scale for x in adapters.values()]
        scales += [x.scale for x in quantised.attached_to(self._model.body)]
        settings = {"lora_alpha over lora": f"{scales[0]:g}"} if scales else {}
        return Frozen({key: loaded[name] for key, name in keys.items() if name in loaded}, settings)

    def write_adapter(self, path: Path) -> None:
        model, adapters = self._model, self._claim.adapters
        tensors: dict[str, Array | Factored] = {**model.body.initializers}
        for name in model.edition.weight_names:
            tensors[name] = (
                adapters[name].factored() if name in adapters else self._store.contents(name)
            )
        adapter_files.write(path, model.original, model.skeleton, tensors, model.metadata)

    def build(self, trace: Trace, inputs: Mapping[str, Value], *, training: bool) -> Graph:
        body = self._training if training else self._inference
        body = widening.widened(body) if self._can_widen else body
        return self._import(body, self._averages if training else {}, trace, inputs)

    def _import(
        self, body: Body, averages: Mapping[str, str], trace: Trace, inputs: Mapping[str, Value]
    ) -> Graph:
        names, body = body.outputs, replace(body, outputs=[*body.outputs, *averages.values()])
        trace.differentiates = True
        items, updates = import_graph(body, self._store, trace, {n: inputs[n] for n in body.inputs})
        values = {name: item for name, item in items.items() if isinstance(item, Value)}
        outputs = {name: values[name] for name in names if name in values}
        graph = trace.finish(outputs, updates | {n: values[own] for n, own in averages.items()})
        return with_logits(graph, trace, self._activation, self._store, self.weights)

    def key(self) -> str:
        keys = self._key(self._training), self._key(self._inference)
        return digest_of(
            [keys, self._averages, bool(self._can_widen), self.statistics, self.inputs]
        )

    def _key(self, body: Body) -> str:
        frozen = (name for name in self._store.names if name in body.initializers)
        numbers = [frozen_number(self._store, self.weights, name) for name in frozen]
        return key_of(body, self._store, self._activation, self.weights, numbers)

    def takes_whole(self, feed: Mapping[str, Tensor]) -> bool:
        self._claim.check_ties()
        if not self._is_narrow:
            return True
        is_single = feed[self.inputs[0].name].shape[0] == 1
        # Which statistics batch norm uses is settled before any step, and so for all of them.
        if self._can_widen is None and (not is_single or self._may_freeze):
            self._may_freeze, serves = False, self._serves_batches(feed)
            # Copies of one sample of integers would hide a graph that mixes samples.
            self._can_widen = None if is_single and serves else serves
            if not serves:
                self._go_sample_by_sample()
        return is_single or bool(self._can_widen)

    def _serves_batches(self, feed: Mapping[str, Tensor]) -> bool:
        wide = self._runner(self.inputs, widening.widened(self._inference))
        single = self._runner(self._declared, self._inference)
        arrays = {port.name: np.asarray(feed[port.name]) for port in self.inputs}
        return widening.serves_batches(wide, single, arrays)

    def _go_sample_by_sample(self) -> None:
        """One sample's statistics are no batch's, so the running averages serve, and stay."""
        self._training, self._averages = self._inference, {name: name for name in self._averages}
        advice = ", and batch norm stays frozen" if self.statistics else ""
        warnings.warn(
            "the model was exported for a batch of 1, and its graph cannot be widened: "
            f"batches go through it sample by sample{advice}. "
            "An export with a named batch dimension trains faster",
            RuntimeWarning,
            stacklevel=5,
        )

    def _runner(self, ports: Sequence[Port], body: Body) -> Runner:
        build = Keyed(partial(self._import, body, {}), partial(self._key, body))
        return Runner(lambda _: (ports, build), self._store, self._options)

    def weights_changed(self) -> None:
        self._claim.stepped()


def _seed_random_nodes(store: WeightStore, seed: int) -> str:
    contents = np.array([0, seed], np.uint64)
    if randomness.STATE in store.names:
        store.write(randomness.STATE, contents)
    else:
        store.add(randomness.STATE, contents)
    return randomness.STATE

"""Keeps the model the one owner of its weights, though Trainers derive some from others.

With LoRA a weight is a base plus an adapter's product, and a tied copy is another weight's
transpose. Whoever changes such a weight, by `write` or by another Trainer's step, changes what it
is derived from too.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from anydnn.errors import InputError
from anydnn.freeing import WeakValues
from anydnn.graph.movement import Permute
from anydnn.graph.recipes import recipe_of
from anydnn.network.store import WeightStore
from anydnn.onnx.serving.model import Model
from anydnn.tensor.dtype import Array
from anydnn.train.preparing.lora import Adapter


class Claim:
    """What one Trainer does to a model's weights. It lasts as long as that Trainer."""

    def __init__(
        self,
        model: Model,
        trained: Collection[str],
        ties: Mapping[str, str],
        adapters: Mapping[str, Adapter],
    ) -> None:
        self.trained, self.ties, self.adapters = {*trained, *adapters}, ties, adapters
        if not isinstance(model.edition.after_write, _Ledger):
            model.edition.after_write = _Ledger(model.store)
        self._ledger = model.edition.after_write
        self._ledger.claims.add(self)
        self._ledger.ties |= ties

    def check_ties(self) -> None:
        if not self.ties.items() <= self._ledger.ties.items():
            raise InputError(
                "another Trainer has untied the model's weights, so it needs a new one"
            )

    def stepped(self) -> None:
        self._ledger.store.wholly(partial(self._ledger.stepped, self))


class _Ledger:
    def __init__(self, store: WeightStore) -> None:
        self.store = store
        self.claims: WeakValues[Claim] = WeakValues()
        self.ties: dict[str, str] = {}
        """Each transposed copy, and its original."""

    def __call__(self, written: str) -> None:
        if original := self.ties.get(written):
            self.store.write(original, _transposed(self.store, written))
        self._retie([original or written])
        for claim in self.claims.values():
            for name, adapter in claim.adapters.items():
                if written in (adapter.base, adapter.left, adapter.right):
                    adapter.publish()
                elif name in (written, original):
                    adapter.follow()

    def stepped(self, claim: Claim) -> None:
        for copy, original in list(self.ties.items()):
            if copy not in claim.ties and not claim.trained.isdisjoint((copy, original)):
                del self.ties[copy]
        for adapter in claim.adapters.values():
            adapter.publish()
        self._retie(self.ties.values())
        for other in self.claims.values():
            for adapter in other.adapters.values() if other is not claim else ():
                adapter.follow()

    def _retie(self, originals: Collection[str]) -> None:
        for copy, original in self.ties.items():
            if original in originals:
                formula, _ = recipe_of(Permute((1, 0))(self.store.variable(original)))
                self.store.derive(copy, partial(_transposed, self.store, original), formula)


def _transposed(store: WeightStore, name: str) -> Array:
    return np.ascontiguousarray(store.contents(name).T)

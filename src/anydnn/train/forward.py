"""What a Trainer needs to know of the thing that it trains."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from anydnn.errors import InputError, ModelError, UnsupportedError
from anydnn.graph.node import Value
from anydnn.graph.topology import Port
from anydnn.graph.trace import Graph, Trace
from anydnn.network.feed import Tensor
from anydnn.network.keys import NoKeyError
from anydnn.train.checkpoint import Frozen


@dataclass(frozen=True)
class Lora:
    rank: int
    scale: float = 1.0
    """Of an adapter's product: alpha over the rank."""
    dropout: float = 0.0
    adapts_head: bool = True
    """Whether the last layer gets an adapter without being named. A vocabulary's does not."""


@dataclass(frozen=True)
class Choices:
    """The options of a Trainer that shape the forward pass."""

    trainable: Sequence[str] | None
    batch_norm: Literal["train", "frozen"]
    lora: Lora | None
    seed: int
    activation: str | None
    """What the loss applies, so that it must get the first output's logits."""

    def selected(self, learnable: Sequence[str], weights: Sequence[str]) -> list[str]:
        """Patterns choose among the learnable weights. A whole name may be any weight's."""
        if self.trainable is None:
            if not learnable:
                raise ModelError(
                    "the model has no learnable weights: quantised ones need lora=, and "
                    "trainable= can name any float weight that was taken for a constant"
                )
            return list(learnable)
        chosen: set[str] = set()
        for pattern in self.trainable:
            matches = [name for name in learnable if fnmatchcase(name, pattern)]
            if not matches and pattern not in weights:
                shown = ", ".join(map(repr, learnable[-8:]))
                raise InputError(
                    f"trainable: {pattern!r} matches no learnable weight; "
                    f"the last of the {len(learnable)} are [{shown}]"
                )
            chosen.update(matches or [pattern])
        if not chosen:
            raise InputError("trainable is empty, so there is nothing to train")
        return [name for name in weights if name in chosen]


class Forward(ABC):
    """A forward pass, as it is in training."""

    inputs: Sequence[Port]
    weights: Sequence[str]
    """The variables that the optimiser updates."""
    statistics: Sequence[str] = ()
    """The running averages that the pass updates."""
    saved: Sequence[str]
    """The model's variables that a checkpoint holds."""
    frozen: Frozen = Frozen()
    """Those of them that a checkpoint may leave out, and the model's other large tensors."""
    summary: str
    """A few lines that say what learns, and what was left out and why."""

    @abstractmethod
    def build(self, trace: Trace, inputs: Mapping[str, Value], *, training: bool) -> Graph: ...

    def key(self) -> str:
        """A digest of all that `build` reads."""
        raise NoKeyError("a Topology is written in Python")

    def takes_whole(self, feed: Mapping[str, Tensor]) -> bool:
        """False if this batch has to go through sample by sample."""
        return True

    def write_adapter(self, path: Path) -> None:
        raise UnsupportedError("an adapter is for a loaded model; a Network has checkpoints")

    def weights_changed(self) -> None:  # noqa: B027
        """Brings up to date what the model derives from the trained weights."""

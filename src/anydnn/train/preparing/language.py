"""The forward pass of a decoder, for the loss "next_token"."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from anydnn.errors import UnsupportedError
from anydnn.graph.topology import Port
from anydnn.network.feed import Tensor
from anydnn.onnx.reading.parsing import Body
from anydnn.onnx.serving.model import Model
from anydnn.tensor.dtype import int64
from anydnn.text.configs import Configs
from anydnn.text.decoder import Decoder
from anydnn.train.forward import Choices
from anydnn.train.objective import TARGETS
from anydnn.train.preparing import decoders
from anydnn.train.preparing.loaded import LoadedForward
from anydnn.train.state import State
from anydnn.train.token_batches import PLACES, token_feeds


class LanguageForward(LoadedForward):
    def __init__(self, model: Model, choices: Choices, state: State) -> None:
        decoder = self._decoder = Decoder(model, Configs(model))
        if not decoder.takes_prompts:
            raise UnsupportedError(
                "the model was exported for one token at a time, so it cannot be trained; "
                "export it with a free length"
            )
        self._device_kind = model.device.kind
        super().__init__(model, choices, state)
        self._training = decoders.with_loss(self._training, self.weights)
        self._inference = decoders.with_loss(self._inference, ())
        chunked = (Port(name, int64, ("chunks", "rows of a chunk")) for name in (PLACES, TARGETS))
        tokens = replace(decoder.tokens, shape=decoder.tokens.shape or (None, None))
        self.inputs = [tokens, *chunked]

    def _source(self, model: Model) -> Body:
        return decoders.from_tokens(model.body, self._decoder)

    def feeds(self, inputs: Any, targets: Any) -> Iterator[dict[str, Tensor]]:
        for feed in token_feeds(self._decoder, inputs, targets, self._device_kind):
            self._claim.check_ties()
            yield dict(feed)

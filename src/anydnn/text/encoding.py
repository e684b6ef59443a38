"""Texts as the input of a model that reads them whole, as a classifier does."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from anydnn.errors import InputError, UnsupportedError
from anydnn.images.configs import config_beside
from anydnn.onnx import Model
from anydnn.tensor.dtype import Array
from anydnn.text.configs import GENERAL, Configs
from anydnn.text.decoder import MASK, POSITIONS, TOKENS
from anydnn.text.tokenizer import Tokenizer

_POOLED = "sentence_embedding", "text_embeds"


class Encoder:
    def __init__(self, model: Model) -> None:
        self.model, self.tokenizer = model, Tokenizer.of(model)
        ports = {port.name: port for port in model.inputs}
        if TOKENS not in ports or ports.keys() - {TOKENS, MASK, POSITIONS, "token_type_ids"}:
            raise UnsupportedError(f"the model takes {[*ports][:4]}, and a text gives only tokens")
        shape = ports[TOKENS].shape or (None, None)
        self._batch, self._width = (n if isinstance(n, int) else 0 for n in (shape[0], shape[-1]))
        limits = (
            self._width,
            Configs(model, [GENERAL]).context,
            self.tokenizer.config.get("model_max_length"),
        )
        self._most = min((n for n in limits if n and isinstance(n, int)), default=None)

    def run(self, text: str) -> tuple[list[int], dict[str, Array]]:
        """Its tokens, and the outputs for it alone, each without the batch's axis."""
        if not (tokens := self.tokenizer.encode(text)):
            raise InputError("the text is empty")
        if self._most and len(tokens) > self._most:
            raise InputError(
                f"the text has {len(tokens):,} tokens, but the model takes at most {self._most:,}"
            )
        places = np.arange(self._width or len(tokens))
        if len(places) > len(tokens) and all(port.name != MASK for port in self.model.inputs):
            raise InputError(f"the model takes exactly {len(places)} tokens, not {len(tokens)}")
        padding = self.tokenizer.token_of(self.tokenizer.special.get("pad_token", "")) or 0
        filled = tokens + [padding] * (len(places) - len(tokens))
        rows: dict[str, Any] = {TOKENS: filled, MASK: places < len(tokens), POSITIONS: places}
        feed = {
            port.name: np.tile(rows.get(port.name, 0 * places), (self._batch or 1, 1)).astype(
                port.dtype
            )
            for port in self.model.inputs
        }
        outputs = self.model.run(feed).items()
        return tokens, {
            name: x[0, : len(tokens)] if x.ndim == 3 else x[0] for name, x in outputs if x.ndim
        }

    def embedding(self, outputs: dict[str, Array]) -> Array:
        """A unit vector, pooled as sentence-transformers' config says, or else by the mean."""
        name = next((name for name in _POOLED if name in outputs), next(iter(outputs)))
        if (x := outputs[name].astype(np.float32)).ndim == 2:
            ways = {"cls_token": x[0], "lasttoken": x[-1], "max_tokens": x.max(0)}
            x = next(
                (ways[way] for way in ways if self._pooling.get(f"pooling_mode_{way}")), x.mean(0)
            )
        return x / (np.linalg.norm(x) or np.float32(1))

    @cached_property
    def _pooling(self) -> dict[str, object]:
        return config_beside(self.model, "1_Pooling/config.json")[0]

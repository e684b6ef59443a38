"""Texts as the input of a model that reads them whole, as a classifier does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from anydnn.errors import InputError, UnsupportedError
from anydnn.images.configs import config_beside
from anydnn.onnx import Model
from anydnn.tensor.dtype import Array
from anydnn.text.configs import GENERAL, Configs
from anydnn.text.decoder import MASK, POSITIONS, TOKENS
from anydnn.text.tokenizer import FILE, Tokenizer

_POOLED = "sentence_embedding", "text_embeds"


class Encoder:
    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer
        ports = {port.name: port for port in model.inputs}
        if TOKENS not in ports or ports.keys() - {TOKENS, MASK, POSITIONS, "token_type_ids"}:
            raise UnsupportedError(f"the model takes {[*ports][:4]}, and a text gives only tokens")
        shape = ports[TOKENS].shape or (None, None)
        self._batch, self.width = (n if isinstance(n, int) else 0 for n in (shape[0], shape[-1]))
        self.has_mask = MASK in ports
        self._padding = tokenizer.token_of(tokenizer.special.get("pad_token", "")) or 0
        limits = (
            self.width,
            None if FILE in model.metadata else Configs(model, [GENERAL]).context,
            self.tokenizer.config.get("model_max_length"),
        )
        self.most = min((n for n in limits if n and isinstance(n, int)), default=None)

    def run(self, text: str) -> tuple[list[int], dict[str, Array]]:
        """Its tokens, and the outputs for it alone, each without the batch's axis."""
        if not (tokens := self.tokenizer.encode(text)):
            raise InputError("the text is empty")
        if self.most and len(tokens) > self.most:
            raise InputError(
                f"the text has {len(tokens):,} tokens, but the model takes at most {self.most:,}"
            )
        if self.width > len(tokens) and not self.has_mask:
            raise InputError(f"the model takes exactly {self.width} tokens, not {len(tokens)}")
        outputs = self.model.run(self.feed([tokens] * (self._batch or 1))).items()
        return tokens, {
            name: x[0, : len(tokens)] if x.ndim == 3 else x[0] for name, x in outputs if x.ndim
        }

    def feed(self, texts: Sequence[Sequence[int] | Array]) -> dict[str, Array]:
        """From the tokens of each, which are padded on the right."""
        lengths = np.array([len(tokens) for tokens in texts], np.int64)
        places = np.tile(np.arange(self.width or lengths.max(initial=1)), (len(texts), 1))
        mask, filled = places < lengths[:, None], np.full_like(places, self._padding)
        filled[mask] = np.concatenate(texts) if texts else ()
        known = {TOKENS: filled, MASK: mask, POSITIONS: places}
        return {x.name: known.get(x.name, 0 * places).astype(x.dtype) for x in self.model.inputs}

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

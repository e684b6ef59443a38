"""What the config files beside a language model say."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from anydnn.errors import InputError
from anydnn.images.configs import config_beside
from anydnn.onnx import Model

FOR_GENERATING, GENERAL = ("genai_config.json", "generation_config.json"), "config.json"
_CONTEXTS = "context_length", "max_position_embeddings", "n_positions", "max_seq_len"


class Configs:
    """onnxruntime-genai's file comes first, since its builder has merged the others into it."""

    def __init__(self, model: Model, names: Sequence[str] = (*FOR_GENERATING, GENERAL)) -> None:
        self._sections: list[tuple[str, dict[str, Any]]] = []
        for name in names:
            config, path = config_beside(model, name)
            self._sections += [(path, section) for section in _sections_of(config)]

    def find(self, kind: type | tuple[type, ...], *keys: str) -> Any:
        """The first setting that goes by one of these keys, or None."""
        for path, section in self._sections:
            for key in keys:
                if (setting := section.get(key)) is not None:
                    if not isinstance(setting, kind):
                        raise InputError(f"{path} cannot be used: its {key} is {setting!r}")
                    return setting
        return None

    @property
    def context(self) -> int | None:
        context = self.find(int, *_CONTEXTS) or 0
        return context if context > 0 else None

    @property
    def architectures(self) -> str:
        """The classes that transformers runs it with."""
        return ", ".join(map(str, self.find(list, "architectures") or ()))

    @property
    def end_tokens(self) -> frozenset[int]:
        ends = self.find((int, list), "eos_token_id")
        return frozenset(x for x in (ends if isinstance(ends, list) else [ends]) if type(x) is int)


def _sections_of(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield config
    for key in ("search", "model", "decoder", "text_config"):
        if isinstance(config.get(key), dict):
            yield from _sections_of(config[key])

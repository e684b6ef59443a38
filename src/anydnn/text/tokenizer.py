"""A model's tokenizer.json, with what the files beside it add."""

from __future__ import annotations

import json
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from anydnn.errors import InputError
from anydnn.images.configs import config_beside
from anydnn.onnx import Model


class Tokenizer:
    """It never pads and never truncates, whatever its file says."""

    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        self.config = config
        """From tokenizer_config.json."""
        named = {k: x.get("content") if isinstance(x, dict) else x for k, x in config.items()}
        self.special = {k: x for k, x in named.items() if k.endswith("_token") and type(x) is str}
        """The texts of `bos_token`, `eos_token` and the like."""
        library, text = import_module("tokenizers"), read_text(path)
        try:
            loaded = library.Tokenizer.from_str(text)
            if hasattr(loaded, "compile"):
                loaded.padding = loaded.truncation = None
                loaded = loaded.compile()
            else:  # Before 1.0, which transformers still requires.
                loaded.no_padding()
                loaded.no_truncation()
        except Exception as error:  # It raises that very class.
            raise InputError(f"{path} is not a tokenizer: {error}") from None
        self._loaded = loaded

    def __repr__(self) -> str:
        return f"Tokenizer({self.size} tokens)"

    @staticmethod
    def of(model: Model) -> Tokenizer:
        if (path := model.origin.beside("tokenizer.json")) is None:
            where = model.origin.address or model.origin.path or "a model that came from no file"
            raise InputError(f"text needs a tokenizer.json, and there is none beside {where}")
        config = config_beside(model, "tokenizer_config.json")[0]
        if not any(key.endswith("_token") for key in config):
            config = config_beside(model, "special_tokens_map.json")[0] | config
        return Tokenizer(path, config)

    @property
    def size(self) -> int:
        return int(self._loaded.get_vocab_size())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start}") from None
        return list(self._loaded.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._loaded.decode(tokens, skip_special_tokens=skip_special_tokens))

    def token_of(self, text: str) -> int | None:
        token: int | None = self._loaded.token_to_id(text)
        return token


def read_text(path: Path) -> str:
    """In UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        contents = path.read_bytes()
        return contents.decode(json.detect_encoding(contents))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not in UTF-8: {error}") from None

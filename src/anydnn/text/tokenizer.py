"""A model's tokenizer.json, with what the files beside it add."""

from __future__ import annotations

import json
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from anydnn.errors import InputError
from anydnn.images.configs import config_at, interpreting
from anydnn.onnx import Model
from anydnn.onnx.reading import hub
from anydnn.onnx.reading.source import Provenance

FILE, _CONFIG = "tokenizer.json", "tokenizer_config.json"
"""They are also the keys under which a model's metadata may carry those files."""


class AbsentTokenizerError(InputError):
    """None lies beside the model."""


class Tokenizer:
    """It never pads, whatever its file says, and cuts texts only if it is given `most` tokens."""

    def __init__(
        self, text: str, config: dict[str, Any], where: str, most: int | None = None
    ) -> None:
        self.config = config
        """From tokenizer_config.json."""
        named = {k: x.get("content") if isinstance(x, dict) else x for k, x in config.items()}
        self.special = {k: x for k, x in named.items() if k.endswith("_token") and type(x) is str}
        """The texts of `bos_token`, `eos_token` and the like."""
        self.most, self._text, self._where = most, text, where
        library = import_module("tokenizers")
        try:
            loaded = library.Tokenizer.from_str(text)
            if hasattr(loaded, "compile"):
                if not most:
                    loaded.padding = loaded.truncation = None
                loaded = loaded.compile()
            elif not most:  # Before 1.0, which transformers still requires.
                loaded.no_padding()
                loaded.no_truncation()
        except Exception as error:  # It raises that very class.
            raise InputError(f"{where} is not a tokenizer: {error}") from None
        self._loaded = loaded

    def __repr__(self) -> str:
        return f"Tokenizer({self.size} tokens)"

    @staticmethod
    def of(model: Model) -> Tokenizer:
        """The one that the file carries, which cuts texts as in training, or the one beside it."""
        if FILE not in model.metadata:
            return Tokenizer._beside(model.origin)
        with interpreting(where := "the tokenizer in the model's metadata"):
            text, config = model.metadata[FILE], json.loads(model.metadata[_CONFIG])
            return Tokenizer(text, config, where, int(json.loads(text)["truncation"]["max_length"]))

    @staticmethod
    def named(source: str) -> Tokenizer:
        """By its file or its folder, here or on the hub."""
        file = source if source.lower().endswith(".json") else f"{source.rstrip('/')}/{FILE}"
        if source.startswith(hub.SCHEME):
            address = hub.Address.parse(file)
            return Tokenizer._beside(Provenance(address=address), address.download())
        return Tokenizer._beside(Provenance(Path(file)), Path(file))

    @staticmethod
    def _beside(origin: Provenance, path: Path | None = None) -> Tokenizer:
        if (path := path or origin.beside(FILE)) is None:
            where = origin.address or origin.path or "a model that came from no file"
            raise AbsentTokenizerError(f"text needs a {FILE}, and there is none beside {where}")
        config = config_at(origin, _CONFIG)[0]
        if not any(key.endswith("_token") for key in config):
            config = config_at(origin, "special_tokens_map.json")[0] | config
        return Tokenizer(read_text(path), config, str(path))

    def cutting(self, most: int) -> Tokenizer:
        """One that drops the end of a longer text, but keeps the special tokens around it."""
        if most <= (special := len(self.encode(""))):
            raise InputError(f"{most} tokens leave no room beside the {special} special ones")
        cut = {"direction": "Right", "max_length": most, "strategy": "LongestFirst", "stride": 0}
        contents = json.loads(self._text) | {"truncation": cut, "padding": None}
        text = json.dumps(contents, ensure_ascii=False, separators=(",", ":"))
        return Tokenizer(text, self.config, self._where, most)

    def as_metadata(self, limit: int | None) -> dict[str, str]:
        """For a model that takes at most `limit` tokens."""
        return {FILE: self._text, _CONFIG: json.dumps(self.special | {"model_max_length": limit})}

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

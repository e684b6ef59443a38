"""The keywords of a call that generates, and the model's own defaults for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypedDict

from anydnn.errors import InputError
from anydnn.text.configs import Configs


class Keywords(TypedDict, total=False):
    """One that is None counts as left out."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    stop: str | int | Sequence[str | int] | None
    seed: int | None
    ignore_end: bool | None


_WHOLE = Integral, lambda x: x >= 0, "a whole number from 0"
_RULES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_tokens": _WHOLE,
    "top_k": _WHOLE,
    "seed": _WHOLE,
    "temperature": (Real, lambda x: 0 <= x < math.inf, "a number from 0"),
    "top_p": (Real, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
    "repetition_penalty": (Real, lambda x: 1e-6 <= x <= 1e6, "a positive number, 1 for none"),
}
_CONFIGURED = {
    "max_tokens": "max_new_tokens",
    **{name: name for name in ("temperature", "top_k", "top_p", "repetition_penalty")},
}


@dataclass(frozen=True)
class TextSettings:
    max_tokens: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop_texts: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()

    @staticmethod
    def of(keywords: Keywords, configs: Configs, end_tokens: frozenset[int]) -> TextSettings:
        if unknown := keywords.keys() - (names := Keywords.__annotations__.keys()):
            raise TypeError(f"{min(unknown)!r} is not a keyword; they are {', '.join(names)}")
        given: dict[str, Any] = {name: x for name, x in keywords.items() if x is not None}
        stops = _stops(given.pop("stop", ()))
        ends = frozenset() if given.pop("ignore_end", False) else end_tokens
        found = {name: configs.find((int, float), key) for name, key in _CONFIGURED.items()}
        own = {name: x for name, x in found.items() if x is not None}
        if not configs.find((bool, int), "do_sample"):
            if own.get("top_k") == 1:  # Its way to say that it is greedy.
                del own["top_k"]
            if given.keys().isdisjoint(("top_k", "top_p")):
                own["temperature"] = 0
        for name, setting in (chosen := own | given).items():
            kind, is_allowed, rule = _RULES[name]
            is_number = isinstance(setting, kind) and not isinstance(setting, bool)
            if not (is_number and is_allowed(setting)):
                whose = "" if name in given else " in the model's config"
                raise InputError(f"{name}{whose} must be {rule}, not {setting!r}")
        return TextSettings(
            **chosen,
            stop_texts=tuple(x for x in stops if isinstance(x, str)),
            stop_tokens=ends | {int(x) for x in stops if not isinstance(x, str)},
        )


def _stops(given: Any) -> Sequence[str | int]:
    stops = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    if not all(isinstance(x, Integral) or (isinstance(x, str) and x) for x in stops):
        raise InputError(
            f"stop must be a text that is not empty, a token, or a list, not {given!r}"
        )
    return stops

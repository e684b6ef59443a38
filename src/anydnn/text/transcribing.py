"""From tokens, as they come, to text that is safe to show."""

from __future__ import annotations

from collections.abc import Sequence

from anydnn.text.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4  # A character has at most so many bytes.


class Transcript:
    """It holds back part of a character, and whatever may yet turn out to be a stop text."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], stops: Sequence[str]) -> None:
        """`before` is what the text continues: some tokenizers drop a space that comes first."""
        self._decode, self._stops = tokenizer.decode, stops
        self._context, self._waiting = list(before[-_CONTEXT_TOKENS:]), list[int]()
        self._held = ""
        self.is_stopped = False

    def add(self, tokens: Sequence[int], is_last: bool) -> str:
        """The text that has become final."""
        self._waiting += tokens
        known, whole = self._decode(self._context), self._decode(self._context + self._waiting)
        # One bad byte can spoil the whole run of bytes around it.
        new = whole[len(known) :] if whole.startswith(known) else self._decode(self._waiting)
        finished = new if is_last else new.rstrip(_UNFINISHED)
        text = self._held + finished
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.is_stopped = True
            return text[: min(found)]
        if not is_last and (not new or finished != new):
            return ""
        end = len(text) if is_last else self._start_of_possible_stop(text)
        self._context, self._waiting, self._held = self._waiting, [], text[end:]
        return text[:end]

    def _start_of_possible_stop(self, text: str) -> int:
        starts = (
            start
            for stop in self._stops
            for start in range(max(len(text) - len(stop) + 1, 0), len(text))
            if stop.startswith(text[start:])
        )
        return min(starts, default=len(text))

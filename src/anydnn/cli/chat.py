"""`anydnn chat`"""

from __future__ import annotations

import io
import sys
from contextlib import suppress
from importlib import import_module
from typing import Annotated

import typer

from anydnn.cli import options
from anydnn.cli.printing import device_title, print_note
from anydnn.cli.texts import shown
from anydnn.errors import InputError
from anydnn.text.generator import Generator
from anydnn.text.settings import Keywords

_ROOM_FOR_AN_ANSWER = 512
_KEYS = "Ctrl-C stops an answer, /clear starts anew, and /exit or Ctrl-D leaves."


def chat(
    source: Annotated[
        str, typer.Argument(metavar="MODEL", help="A folder, an ONNX file, or hf://owner/repo.")
    ],
    system: Annotated[str | None, typer.Option(help="The system's message.")] = None,
    variant: options.VariantOption = None,
    max_tokens: options.MaxTokensOption = None,
    temperature: options.TemperatureOption = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="Sample among so many tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="Sample within this share of probability.")
    ] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="1 for none.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(help="A text that ends an answer. May be repeated.")
    ] = None,
    seed: options.SeedOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    portable: options.PortableOption = False,
) -> None:
    """Converse with a language model. Each line of the input is a message.

    What the options leave open comes from the model's config files.
    """
    chosen = options.for_load(device, precision, portable, None)
    generator = Generator(source, variant=variant, **chosen)
    keywords = Keywords(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        stop=stop,
        seed=seed,
    )
    conversation = _Conversation(generator, system, keywords)
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import_module("readline")  # It gives `input` editing and a history.
        origin = generator.model.origin
        print_note(f"{origin.address or origin.path} on {device_title(generator.model.device)}")
        print_note(_KEYS)
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    with suppress(EOFError):
        while (line := input("\n> " * is_typed).strip()) != "/exit":
            try:
                if line == "/clear":
                    conversation.turns = []
                elif line:
                    conversation.answer(line)
            except (InputError, KeyboardInterrupt) as error:
                if not is_typed:
                    raise
                print_note(str(error))


class _Conversation:
    def __init__(self, generator: Generator, system: str | None, keywords: Keywords) -> None:
        self._generator, self._keywords = generator, keywords
        self._opening = [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, str]] = []
        """Questions and answers, always in pairs."""
        # It computes nothing, and so refuses at once what every answer would.
        generator.stream([*self._opening, {"role": "user", "content": "?"}], **keywords)

    def answer(self, text: str) -> None:
        """An answer that is interrupted counts as far as it was shown."""
        question, pieces = {"role": "user", "content": text}, list[str]()
        turns = self._recalled(question)
        stream = self._generator.stream([*self._opening, *turns, question], **self._keywords)
        if len(turns) < len(self.turns):
            print_note("The context is full, so the oldest turns are forgotten.")
        try:
            pieces.extend(shown(stream))
        finally:
            if pieces:
                self.turns = [*turns, question, {"role": "assistant", "content": "".join(pieces)}]
        print()

    def _recalled(self, question: dict[str, str]) -> list[dict[str, str]]:
        """The latest turns that leave room. Forgetting voids the cache, so half go at once."""
        turns, context = self.turns, self._generator.context
        while turns and context:
            room = min(self._keywords.get("max_tokens") or _ROOM_FOR_AN_ANSWER, context // 4)
            if len(self._generator.encode([*self._opening, *turns, question])) + room <= context:
                break
            turns = turns[2 * -(-len(turns) // 4) :]
        return turns

"""The other end of `templates.ChatTemplate`: a line of JSON in, a line of JSON out."""

from __future__ import annotations

import faulthandler
import json
import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MOST_BYTES = 1 << 30
_LONGEST_REASON = 500


class _RefusalError(Exception):
    """The template's own objection to the messages."""


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(reason: object) -> NoReturn:
    raise _RefusalError(reason)


def _as_json(value: Any, ensure_ascii: bool = False, **style: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)


@lru_cache(4)
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _as_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment.from_string(source)


def _rendered(source: str, variables: dict[str, Any], most: int) -> tuple[str, str]:
    try:
        pieces = []
        for piece in _compiled(source).generate(variables):
            if (most := most - len(piece)) < 0:
                return "failure", "it writes far more than the messages hold"
            pieces.append(piece)
        return "text", "".join(pieces)
    except MemoryError:
        return "failure", "it takes too much memory"
    except Exception as error:  # A template can raise whatever Python's operators do.
        kind = "refusal" if isinstance(error, _RefusalError) else "failure"
        return kind, str(error)[:_LONGEST_REASON]


def main() -> None:
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # A lower limit is in force.
            resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    for line in sys.stdin.buffer:
        source, variables, seconds, most = json.loads(line)
        # Unlike a thread or a signal handler, this acts even during one long operation in C.
        faulthandler.dump_traceback_later(seconds, exit=True)
        reply = _rendered(source, variables, most)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()

"""What the commands that take a model and its data share."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from anydnn.train.tasks.kinds import KINDS

DataArgument = Annotated[
    Path, typer.Argument(help=f"One of: {'; '.join(kind.data_kind for kind in KINDS)}.")
]


def with_task_options(command: Callable[..., None]) -> Callable[..., None]:
    """Puts the options of every kind of task in place of the command's `**` parameter."""
    signature = inspect.signature(command, eval_str=True)
    *common, _ = signature.parameters.values()
    own = {
        option.name: inspect.Parameter(
            option.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[option.type | None, typer.Option(help=option.help)],
        )
        for kind in KINDS
        for option in kind.options
    }
    vars(command)["__signature__"] = signature.replace(parameters=[*common, *own.values()])
    return command


def given(**options: Any) -> dict[str, Any]:
    """Those that are not None, as plain values."""
    return {n: x.value if isinstance(x, Enum) else x for n, x in options.items() if x is not None}

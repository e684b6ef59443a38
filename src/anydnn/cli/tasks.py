"""What the commands that take a model and its data share."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from anydnn.cli.printing import print_note
from anydnn.train import Ranks
from anydnn.train.tasks.kinds import KINDS
from anydnn.train.tasks.task import Task

Command = Callable[..., None]
DataArgument = Annotated[
    Path, typer.Argument(help=f"One of: {'; '.join(kind.data_kind for kind in KINDS)}.")
]


def with_task_options(*, is_training: bool) -> Callable[[Command], Command]:
    """Puts the options of every kind of task in place of a command's `**` parameter."""
    own = {
        option.name: inspect.Parameter(
            option.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[option.type | None, typer.Option(help=option.help)],
        )
        for kind in KINDS
        for option in kind.options
        if is_training or not option.is_for_training
    }

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command, eval_str=True)
        *common, _ = signature.parameters.values()
        vars(command)["__signature__"] = signature.replace(parameters=[*common, *own.values()])
        return command

    return decorate


def name_skipped(task: Task) -> None:
    for line in task.skipped if Ranks.world().rank == 0 else ():
        print_note(f"Skipped: {line}")


def title(key: str) -> str:
    return key.replace("_", " ")


def given(**options: Any) -> dict[str, Any]:
    """Those that are not None, as plain values."""
    return {n: x.value if isinstance(x, Enum) else x for n, x in options.items() if x is not None}

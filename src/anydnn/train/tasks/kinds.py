"""The kinds of task, and the choice among them."""

from __future__ import annotations

from anydnn.errors import InputError
from anydnn.train.tasks.arrays import ArrayTask
from anydnn.train.tasks.images import ImageTask
from anydnn.train.tasks.language import LanguageTask
from anydnn.train.tasks.listed_photos import ListedTask
from anydnn.train.tasks.masks import MaskTask
from anydnn.train.tasks.task import Request, Task
from anydnn.train.tasks.texts import TextTask

KINDS: list[type[Task]] = [
    ArrayTask,
    LanguageTask,
    MaskTask,
    ListedTask,
    ImageTask,
    TextTask,
]
"""The first that takes the model and the data is chosen."""


def task_for(request: Request) -> Task:
    source, data, part = request.source, request.data, request.validation
    kind = next((kind for kind in KINDS if data.exists() and kind.takes(source, data)), None)
    if kind is None:
        kinds = " nor ".join(kind.data_kind for kind in KINDS)
        raise InputError(f"{data} is neither {kinds}" + ": it does not exist" * (not data.exists()))
    if not (part is None or isinstance(part, float | int) or kind.takes(source, part)):
        raise InputError(f"{part} must be {kind.data_kind}, as {data} is")
    if foreign := request.options.keys() - {option.name for option in kind.options}:
        raise InputError(f"--{min(foreign).replace('_', '-')} is not for {kind.data_kind}")
    return kind(request)

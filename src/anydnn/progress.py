"""Progress bars for slow work. They show only on a terminal, and only once the wait is felt."""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from rich.progress import Progress

_PATIENCE_SECONDS = 0.5

_lock = threading.Lock()


class Ticker(Protocol):
    def __call__(self, count: int, title: str | None = None) -> None:
        """Takes the number of further items done, and perhaps a new title."""


@cache
def _display() -> Progress:
    """One for all bars, since work nests: training builds kernels."""
    from rich import progress as bars
    from rich.console import Console

    title = bars.TextColumn("{task.description}", markup=False)
    columns = title, bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn()
    display = bars.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    )
    atexit.register(display.live.stop)  # A build outlives Ctrl-C, and would leave no cursor.
    return display


@contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Ticker]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda count, title=None: None
        return
    with _lock:
        display = _display()
        task = display.add_task(title, total=total, visible=False)

    def show() -> None:
        with _lock:
            display.update(task, visible=True)
            display.start()

    showing = threading.Timer(_PATIENCE_SECONDS, show)
    showing.start()
    try:
        yield lambda count, title=None: display.update(task, advance=count, description=title)
    finally:
        showing.cancel()
        showing.join()
        with _lock:
            display.remove_task(task)
            if display.live.is_started and not any(other.visible for other in display.tasks):
                display.stop()

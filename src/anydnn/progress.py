"""Progress bars for slow work. They show only on a terminal, and only once the wait is felt."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS = 0.5


@contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the number of further items done."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(escape(title), total=total)
    showing = threading.Timer(_PATIENCE_SECONDS, bar.start)
    showing.start()
    try:
        yield lambda count: bar.advance(task, count)
    finally:
        showing.cancel()
        showing.join()
        if bar.live.is_started:
            bar.stop()

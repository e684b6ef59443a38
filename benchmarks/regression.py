"""Times this checkout beside an older one, row by row, each side in a process of its own.

    git archive --prefix=build/old/ REVISION src | tar -x
    python -m benchmarks.regression build/old/src

Given this checkout's own `src`, it shows how much the machine's noise moves each row.
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.report import Report
from benchmarks.timing import Contender, time_in_turn

OWN_SOURCE = Path(__file__).parents[1] / "src"
GOAL = 1.03
DEFAULT_ROWS = {
    "cpu": (
        *("cpu-resnet50-1", "cpu-minilm-1", "cpu-minilm-4", "cpu-training"),
        *(f"cpu-{name}-symbolic-{batch}" for name in ("resnet50", "minilm") for batch in (1, 4)),
    ),
    "gpu": (
        *("lrn", "scale_grad_input", "adam", "adam-flat", "gemm", "distilgpt2"),
        *(f"batch_norm{pass_}-{form}" for pass_ in ("", "_grad") for form in ("bfyx", "byxf")),
        *("resnet50-64", "resnet50-1", "resnet50-symbolic", "resnet50-float32"),
        *("bert-64", "bert-1", "vit-64", "mobilenet-64", "resnet50-training", "bert-training"),
        *("resnet50-portable", "resnet50-portable-training", "bert-portable", "mobilenet-portable"),
    ),
}


def serve(source: Path, name: str, kind: str, parent: Connection) -> None:
    """Sends a result with its reference, and then the time of each number of runs asked for."""
    sys.path.insert(0, str(source))
    import anydnn
    from anydnn.runtime import build, select_device
    from benchmarks import cpu_rows
    from benchmarks.vendor import models, primitives
    from benchmarks.vendor.race import to_numpy

    assert Path(anydnn.__file__).is_relative_to(source), f"{source} does not hold anydnn"
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    build.MAX_PROCESSES = 2  # Many rows build at once.
    device = select_device(kind)
    race = (cpu_rows.RACES | primitives.RACES | models.RACES)[name]({"device": device})
    result = *map(to_numpy, race.check()), race.tolerance
    torch.cuda.empty_cache()  # All the rows share the card.
    ours = Contender(race.ours, device.synchronize)
    ours.seconds_per_run(3)
    parent.send(result)
    while runs := parent.recv():
        parent.send(ours.seconds_per_run(runs))


class Side:
    def __init__(self, source: Path, name: str, kind: str) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(source.resolve(), name, kind, theirs))
        self._process.start()
        theirs.close()

    def result(self) -> tuple[Any, Any, float] | None:
        try:
            return self._pipe.recv()
        except EOFError:  # It has printed why.
            return None

    def seconds_per_run(self, runs: int) -> float:
        self._pipe.send(runs)
        return self._pipe.recv()

    def end(self) -> None:
        self._process.kill()
        self._process.join()


def compare(names: Sequence[str], old_source: Path, kind: str, report: Report) -> None:
    """All the rows are ready before the first is timed."""
    rows = {name: [Side(x, name, kind) for x in (OWN_SOURCE, old_source)] for name in names}
    results = {name: [side.result() for side in sides] for name, sides in rows.items()}
    pace = {"turn": 0.03, "pause": 0} if kind == "gpu" else {}
    for name, sides in rows.items():
        right = [
            report.agrees(what, *result) if result else report.check(what, "broke", passed=False)
            for what, result in zip((f"{name}, new", f"{name}, old"), results[name], strict=True)
        ]
        if all(right):
            new, old = time_in_turn(*sides, rounds=15, **pace)
            report.compare(name, new, "old", old, at_most=GOAL)
        for side in sides:
            side.end()


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.regression",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("old_source", type=Path, help="the older checkout's src")
    parser.add_argument("names", nargs="*", help="of benchmarks.vendor or benchmarks.cpu_rows")
    parser.add_argument("--device", choices=list(DEFAULT_ROWS), default="gpu")
    parser.add_argument("--together", type=int, default=os.cpu_count(), help="rows made at once")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    names = arguments.names or DEFAULT_ROWS[arguments.device]
    report = Report(f"the {arguments.device.upper()}", arguments.json)
    report.begin("regression", f"  against {arguments.old_source}")
    for start in range(0, len(names), arguments.together):
        together = names[start : start + arguments.together]
        compare(together, arguments.old_source, arguments.device, report)
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())

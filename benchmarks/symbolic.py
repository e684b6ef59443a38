"""What a program that serves every shape costs, beside one that is compiled for a single shape."""

from pathlib import Path

from benchmarks.models import Inputs
from benchmarks.report import Report
from benchmarks.setting import Setting
from benchmarks.timing import time_in_turn


def both_models(setting: Setting, report: Report) -> None:
    """MiniLM and ResNet-50 with symbolic sizes, against the same with exact shapes."""
    minilm, resnet, batch = setting.minilm, setting.resnet, setting.large_batch
    cases = {
        f"{minilm.name}, {batch} x 128": (
            minilm.path,
            [
                minilm.inputs(batch + 1, 96),
                minilm.inputs(batch + 2, 112),
                minilm.inputs(batch, 128),
            ],
        ),
        f"ResNet-50, batch {batch}": (resnet.path, [resnet.inputs(batch + n) for n in (1, 2, 0)]),
    }
    for precision in ("float16", None) if setting.device.kind == "gpu" else (None,):
        for name, (path, calls) in cases.items():
            _compare(setting, report, f"{name}, {precision or 'float32'}", path, calls, precision)


def _compare(
    setting: Setting,
    report: Report,
    what: str,
    path: Path,
    calls: list[Inputs],
    precision: str | None,
) -> None:
    """The earlier calls make the sizes symbolic. The last has a new shape, and is the one timed."""
    *earlier, inputs = calls
    symbolic = setting.load(path, precision=precision, exact_shapes=False)
    exact = setting.load(path, precision=precision)
    for other in earlier:
        symbolic.run(other)
    before = symbolic.stats.compilations
    right = report.agrees(what, symbolic(**inputs), exact(**inputs), 5e-3 if precision else 1e-4)
    added = symbolic.stats.compilations - before
    report.measure("a new shape needed", added, "compilations", at_most=0)
    if right:
        ours, theirs = time_in_turn(*(setting.contender(m, inputs) for m in (symbolic, exact)))
        report.compare(what, ours, "exact", theirs, at_most=1.25)

"""What a program that serves every shape costs, beside one that is compiled for a single shape."""

from pathlib import Path

from benchmarks.models import Inputs
from benchmarks.report import Report
from benchmarks.setting import Setting
from benchmarks.timing import time_in_turn


def both_models(setting: Setting, report: Report) -> None:
    """MiniLM and ResNet-50 with symbolic sizes, against the same with exact shapes."""
    minilm, resnet, batch = setting.minilm, setting.resnet, setting.large_batch
    sizes = (batch + 1, 96), (batch + 2, 112), (batch, 128), (1, 128)
    cases = {
        minilm.name: (minilm.path, [minilm.inputs(*size) for size in sizes]),
        "ResNet-50": (resnet.path, [resnet.inputs(rows) for rows, _ in sizes]),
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
    """Two calls make the sizes symbolic. The others have new shapes, and are timed."""
    symbolic = setting.load(path, precision=precision, exact_shapes=False)
    exact = setting.load(path, precision=precision)
    for inputs in calls[:2]:
        symbolic.run(inputs)
    for inputs in calls[2:]:
        case = f"{what}, batch {len(next(iter(inputs.values())))}"
        before, tolerance = symbolic.stats.compilations, 5e-3 if precision else 1e-4
        right = report.agrees(case, symbolic(**inputs), exact(**inputs), tolerance)
        added = symbolic.stats.compilations - before
        report.measure("a new shape needed", added, "compilations", at_most=0)
        if right:
            ours, theirs = time_in_turn(*(setting.contender(m, inputs) for m in (symbolic, exact)))
            report.compare(case, ours, "exact", theirs, at_most=1.25)

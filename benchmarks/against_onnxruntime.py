"""float32 inference beside onnxruntime on the CPU."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models import Inputs
from benchmarks.report import Report
from benchmarks.setting import Setting
from benchmarks.timing import Contender, time_in_turn


def resnet50(setting: Setting, report: Report) -> None:
    """ResNet-50 at batch 1, against onnxruntime on the CPU."""
    resnet = setting.resnet
    logits = _compare(setting, report, "ResNet-50", resnet.path, resnet.inputs(1), at_most=1.6)
    label = resnet.label(logits[0])
    report.check("the coffee photo is", label, passed=label == "espresso")


def minilm(setting: Setting, report: Report) -> None:
    """MiniLM at 128 tokens, against onnxruntime on the CPU."""
    model = setting.minilm
    for batch in (1, setting.large_batch):
        _compare(
            setting, report, f"{model.name}, batch {batch}", model.path, model.inputs(batch, 128)
        )


def session_for(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if hasattr(os, "sched_getaffinity"):  # Its default can count cores that a container lacks.
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def onnxruntime_on(path: Path, inputs: Inputs) -> Contender:
    session = session_for(path)
    return Contender(lambda: session.run(None, inputs)[0])


def _compare(
    setting: Setting,
    report: Report,
    what: str,
    path: Path,
    inputs: Inputs,
    at_most: float | None = None,
) -> np.ndarray:
    model, peer = setting.load(path), onnxruntime_on(path, inputs)
    output = model(**inputs)
    right = report.agrees(what, output, peer.run(), 1e-4)
    stats = model.stats
    report.check("nodes computed on the host", stats.host_nodes, passed=stats.host_nodes == 0)
    report.measure("launches", stats.kernels, "kernels")
    if right:
        ours, theirs = time_in_turn(setting.contender(model, inputs), peer)
        report.compare(what, ours, "onnxruntime", theirs, at_most=at_most)
    return output

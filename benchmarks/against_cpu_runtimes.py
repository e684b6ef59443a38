"""Inference beside onnxruntime and OpenVINO on the CPU."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models import ARCHITECTURES, Inputs, seeded
from benchmarks.report import Report
from benchmarks.setting import Setting
from benchmarks.timing import Contender, time_in_turn

GOAL, INT8_GOAL = 1.0, 1.2  # at batch 1, against the faster peer


def resnet50(setting: Setting, report: Report) -> None:
    """ResNet-50 at batch 1, against onnxruntime and OpenVINO on the CPU."""
    resnet = setting.resnet
    logits = _compare(setting, report, "ResNet-50", resnet.path, resnet.inputs(1))
    label = resnet.label(logits[0])
    report.check("the coffee photo is", label, passed=label == "espresso")


def minilm(setting: Setting, report: Report) -> None:
    """MiniLM at 128 tokens, against onnxruntime and OpenVINO on the CPU."""
    model = setting.minilm
    for batch in (1, setting.large_batch):
        _compare(
            setting, report, f"{model.name}, batch {batch}", model.path, model.inputs(batch, 128)
        )


def vit(setting: Setting, report: Report) -> None:
    """ViT-B/16 at batch 1, against onnxruntime and OpenVINO on the CPU."""
    _compare(setting, report, "ViT-B", setting.vit.path, setting.vit.inputs(1))


def int8(setting: Setting, report: Report) -> None:
    """MiniLM's published int8 file at 128 tokens, against onnxruntime and OpenVINO on the CPU."""
    minilm = setting.minilm
    _quantised(setting, report, "int8 MiniLM", minilm.int8_path, minilm.inputs(1, 128), INT8_GOAL)


def qdq(setting: Setting, report: Report) -> None:
    """ResNet-50 after onnxruntime's static quantiser, against it and OpenVINO on the CPU."""
    resnet = setting.resnet
    _quantised(setting, report, "QDQ ResNet-50", resnet.qdq_path, resnet.inputs(1), None)


def architectures(setting: Setting, report: Report) -> None:
    """Other image networks with seeded weights, against onnxruntime and OpenVINO on the CPU."""
    for name in ARCHITECTURES:
        _compare(setting, report, name, *seeded(name))


def _quantised(
    setting: Setting, report: Report, what: str, path: Path, inputs: Inputs, goal: float | None
) -> None:
    import onnxruntime

    model, options = setting.load(path), onnxruntime.SessionOptions()
    # Its rewrites move MiniLM's result by 14%. Without them, only some roundings fall otherwise.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (wanted,) = onnxruntime.InferenceSession(path, options).run(None, inputs)
    if report.agrees(what, model(**inputs), wanted, 0.03):
        _time(report, what, setting.contender(model, inputs), _peers(path, inputs), goal)


def session_for(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if hasattr(os, "sched_getaffinity"):  # Its default can count cores that a container lacks.
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def onnxruntime_on(path: Path, inputs: Inputs) -> Contender:
    session = session_for(path)
    return Contender(lambda: session.run(None, inputs)[0])


def openvino_on(path: Path, inputs: Inputs) -> Contender:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: array.shape for name, array in inputs.items()})
    # Left alone it would use bfloat16 where it can, and one thread of each physical core.
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_HYPER_THREADING": True,
    }
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return Contender(lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0])


def _peers(path: Path, inputs: Inputs) -> dict[str, Contender]:
    return {"onnxruntime": onnxruntime_on(path, inputs), "OpenVINO": openvino_on(path, inputs)}


def _time(
    report: Report, what: str, own: Contender, peers: dict[str, Contender], goal: float | None
) -> None:
    ours, *theirs = time_in_turn(own, *peers.values(), rounds=15)
    for name, seconds in zip(peers, theirs, strict=True):
        report.compare(what, ours, name, seconds, at_most=goal if seconds == min(theirs) else None)


def _compare(setting: Setting, report: Report, what: str, path: Path, inputs: Inputs) -> np.ndarray:
    model, peers = setting.load(path), _peers(path, inputs)
    output = model(**inputs)
    right = [report.agrees(f"{what}, {name}", output, peers[name].run(), 1e-4) for name in peers]
    stats = model.stats
    report.check("nodes computed on the host", stats.host_nodes, passed=stats.host_nodes == 0)
    report.measure("launches", stats.kernels, "kernels")
    if all(right):
        goal = GOAL if len(output) == 1 else None
        _time(report, what, setting.contender(model, inputs), peers, goal)
    return output

"""What a new process waits for: with empty caches, and after an earlier one has filled them."""

import compileall
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw

import anydnn
from anydnn.runtime import Device
from benchmarks.against_cpu_runtimes import onnxruntime_on
from benchmarks.models import Inputs
from benchmarks.report import Report
from benchmarks.setting import Setting

CACHE_VARIABLES = (
    "ANYDNN_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "NEO_CACHE_DIR",
    "POCL_CACHE_DIR",
    "XDG_CACHE_HOME",
)
LATER_PROCESSES = 5
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# Batch, height and width, as RapidOCR gives them: pages in steps of 32, and lines 48 high.
RAPIDOCR = {
    "ch_PP-OCRv4_det_infer": [
        *((1, 736, 736), (1, 736, 992), (1, 960, 736), (1, 736, 1120), (1, 800, 736), (1, 736, 864))
    ],
    "ch_ppocr_mobile_v2.0_cls_infer": [(batch, 48, 192) for batch in (6, 2, 1, 5, 6, 3)],
    "ch_PP-OCRv4_rec_infer": [
        *((6, 48, 320), (6, 48, 488), (2, 48, 710), (1, 48, 320), (5, 48, 402), (3, 48, 597))
    ],
}


class Processes:
    """They share caches, the drivers' included, which start empty."""

    def __init__(self, device: Device, folder: str, path: Path, feeds: list[Inputs]) -> None:
        compileall.compile_dir(Path(anydnn.__file__).parent, quiet=1)  # as pip does
        self._outputs = Path(folder, "outputs.npz")
        self._arguments = [path, self._outputs]
        for number, feed in enumerate(feeds):
            self._arguments.append(Path(folder, f"{number}.npz"))
            np.savez(self._arguments[-1], **feed)
        self._environment = {
            **os.environ,
            **{variable: str(Path(folder, variable)) for variable in CACHE_VARIABLES},
            "ANYDNN_DEVICE": str(anydnn.devices().index(device)),
        }

    def run(self, job: str) -> tuple[list[np.ndarray], dict[str, float]]:
        script = Path(__file__).with_name("startup_process.py")
        command = [sys.executable, "-P", script, job, *self._arguments]
        figures = json.loads(
            subprocess.check_output(command, env=self._environment).splitlines()[-1]
        )
        with np.load(self._outputs) as outputs:
            return list(outputs.values()), figures


def _report_work(report: Report, what: str, figures: dict[str, float], *, is_later: bool) -> None:
    report.measure(what, figures["compilations"], "programs planned", at_most=0 if is_later else 2)
    report.measure(what, figures["builds"], "kernels built", at_most=0 if is_later else None)


def resnet50(setting: Setting, report: Report) -> None:
    """ResNet-50 from file to first result in a new process, imports included."""
    path, inputs = setting.resnet.path, setting.resnet.inputs(1)
    wanted = onnxruntime_on(path, inputs).run()
    goal_from_device = 1 if setting.device.kind == "gpu" else None
    with tempfile.TemporaryDirectory() as folder:
        processes = Processes(setting.device, folder, path, [inputs])
        for what, goal in (("empty anydnn and driver caches", 8), ("warm caches", 1.5)):
            start = time.time()
            (output,), figures = processes.run("first_result")
            if is_right := report.agrees(what, output, wanted, 1e-4):
                report.measure(what, figures["end"] - start, "s", at_most=goal)
        if is_right:
            what = "warm caches, from having a device"
            report.measure(what, figures["seconds"], "s", at_most=goal_from_device)
            _report_work(report, what, figures, is_later=True)

        processes.run("first_step")
        (loss,), figures = processes.run("first_step")
        what, logits = "the same, to a first training step", wanted[0].astype(np.float64)
        if report.agrees(what, loss, np.logaddexp.reduce(logits) - logits[0], 1e-4):
            report.measure(what, figures["seconds"], "s", at_most=goal_from_device)
            _report_work(report, what, figures, is_later=True)


def _phonemes(count: int) -> Inputs:
    """Random sounds, with Piper's own marks around and between them. It adds no noise."""
    sounds = np.random.default_rng(count).integers(14, 39, count)
    ids = np.array([[1, 0, *(x for sound in sounds for x in (sound, 0)), 2]])
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])}


def _printed(batch: int, height: int, width: int) -> Inputs:
    """Lines of black text on white."""
    pages = [Image.new("RGB", (width, height), "white") for _ in range(batch)]
    for number, page in enumerate(pages):
        for top in range(6, height - 36, 60):
            text = f"Page {number}, line {top // 60}: the quick brown fox jumps over the lazy dog"
            ImageDraw.Draw(page).text((8, top), text, "black", font_size=30)
    return {"x": np.ascontiguousarray(np.float32(pages).transpose(0, 3, 1, 2) / 127.5 - 1)}


def _cases(setting: Setting) -> Iterator[tuple[str, Path, list[Inputs], float | None]]:
    """Each model, its six calls, and by how many seconds its first process may trail."""
    resnet, minilm = setting.resnet, setting.minilm
    yield "ResNet-50", resnet.path, [resnet.inputs(batch) for batch in (1, 2, 4, 3, 1, 2)], 5
    shapes = (1, 12), (1, 40), (4, 25), (2, 64), (8, 17), (1, 7)
    yield minilm.name, minilm.path, [minilm.inputs(*shape) for shape in shapes], 3
    yield "Piper", Path(hf_hub_download(*PIPER)), [*map(_phonemes, (20, 34, 12, 45, 27, 16))], 20
    if not (package := importlib.util.find_spec("rapidocr_onnxruntime")):
        print("  RapidOCR is left out: `pip install --no-deps rapidocr-onnxruntime` has its models")
        return
    for name, shapes in RAPIDOCR.items():
        path = Path(package.origin).with_name("models") / f"{name}.onnx"
        title = f"RapidOCR {name.split('_')[-2]}"
        yield title, path, [_printed(*shape) for shape in shapes], None


def _all_outputs(runs: Iterable[tuple[list[np.ndarray], object]]) -> np.ndarray:
    return np.concatenate([x for outputs, _ in runs for x in outputs], None)


def changing_shapes(setting: Setting, report: Report) -> None:
    """From `load` to the last of six calls of changing shapes, in a new process."""
    for name, path, feeds, allowance in _cases(setting):
        with tempfile.TemporaryDirectory() as folder:
            processes = Processes(setting.device, folder, path, feeds)
            for is_later in (False, True):
                what = f"{name}, {'a later process' if is_later else 'empty caches'}"
                pairs = [
                    (processes.run("with_onnxruntime"), processes.run("with_anydnn"))
                    for _ in range(LATER_PROCESSES if is_later else 1)
                ]
                theirs, ours = zip(*pairs, strict=True)
                if not report.agrees(what, _all_outputs(ours), _all_outputs(theirs), 1e-3):
                    continue
                seconds, peer = (median(x["seconds"] for _, x in side) for side in (ours, theirs))
                goal = 1.25 + 0.4 / peer if is_later else allowance and 1 + allowance / peer
                report.compare(what, seconds, "onnxruntime", peer, at_most=goal)
                _report_work(report, what, ours[0][1], is_later=is_later)

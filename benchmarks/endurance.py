"""Whether memory stays flat over many runs, training steps and loads."""

import gc
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx.parser
from PIL import Image

import anydnn
from benchmarks.report import Report
from benchmarks.scaling import WIDTH, residual, write_model
from benchmarks.setting import Setting

MIB = 2**20
# One leaked object a run, of the smallest size, would come to more.
MOST_GROWTH_MIB = 1.5

# getrusage would give the parent's peak, if that is the higher.
TRAIN = """
import sys
from anydnn.cli import main
try:
    main(sys.argv[1:])
finally:
    print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024)
"""
CLASSIFIER = """
<ir_version: 9, opset_import: ["": 18]>
classifier (float[batch, 3, 224, 224] pixels) => (float[batch, 2] logits)
<float[2, 3] head = {1, 2, 3, 3, 2, 1}> {
    means = GlobalAveragePool(pixels)  flat = Flatten(means)  logits = Gemm<transB = 1>(flat, head)
}
"""


def _resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def _repeat(
    what: str, count: int, work: Callable[[int], object], setting: Setting, report: Report
) -> None:
    """A tenth as many again come first, to fill the pools and caches."""
    levels = []
    for times in (count // 10, count):
        for number in range(times):
            work(number)
        setting.device.synchronize()
        levels.append((_resident_bytes(), setting.device.allocated_bytes))
    host, device = np.subtract(levels[1], levels[0])
    report.measure(f"{count:,} {what}: host growth", host / MIB, "MiB", at_most=MOST_GROWTH_MIB)
    report.measure(f"{count:,} {what}: device growth", device, "bytes", at_most=0)


def repetition(setting: Setting, report: Report) -> None:
    """Memory after many runs, training steps and loads, and with ten times the data."""
    x, labels = np.random.default_rng(0).standard_normal((4, WIDTH), np.float32), np.arange(4)
    with tempfile.TemporaryDirectory() as name:
        write_model(path := Path(name) / "model.onnx", residual, 15)
        model = setting.load(path)
        first = model(x)
        _repeat("runs", 100_000, lambda _: model(x), setting, report)
        report.check("the last run equals the first", "", passed=np.array_equal(model(x), first))
        trainer = anydnn.Trainer(model, optimizer=anydnn.Adam(1e-3))
        before = float(trainer.step(x, labels))
        _repeat("steps", 10_000, lambda _: trainer.step(x, labels), setting, report)
        after = float(trainer.step(x, labels))
        report.check("the loss falls", f"{before:.3f} to {after:.3f}", passed=after < before)
        _repeat("loads", 200, lambda _: setting.load(path)(x), setting, report)
        _, few, many = (_training_peak(Path(name), count, setting) for count in (640, 640, 6400))
    what = f"peak for 6,400 / 640 images: {many / MIB:.0f} / {few / MIB:.0f} MiB"
    report.measure(what, many / few, "times", at_most=1.02)


def _training_peak(folder: Path, count: int, setting: Setting) -> int:
    onnx.save(onnx.parser.parse_model(CLASSIFIER), folder / "classifier.onnx")
    for number in range(count):
        (kind := folder / "images" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        image = Image.new("RGB", (256, 256), (number % 2 * 255, number % 256, 0))
        image.save(kind / f"{number}.jpg")
    arguments = ["train", "classifier.onnx", "images", "-o", "tuned.onnx", "--epochs", "1"]
    arguments += ["--device", str(anydnn.devices().index(setting.device))]
    printed = subprocess.check_output([sys.executable, "-c", TRAIN, *arguments], cwd=folder)
    return int(printed.split()[-1])

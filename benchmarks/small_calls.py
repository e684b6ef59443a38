"""What a call costs when there is little to compute."""

import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx.parser
import platformdirs
import pyopencl as cl

import anydnn
from benchmarks.against_cpu_runtimes import session_for
from benchmarks.report import Report
from benchmarks.setting import Setting
from benchmarks.timing import Contender, time_in_turn

RELU = '<ir_version: 9, opset_import: ["": 17]> g (float[16] x) => (float[16] y) { y = Relu(x) }'
KERNEL = """kernel void relu(global const float *x, global float *y) {
    y[get_global_id(0)] = fmax(x[get_global_id(0)], 0.0f);
}"""
SILERO = "silero-vad==6.3"
RATE, CHUNK, CONTEXT = 16000, 512, 64


def both(setting: Setting, report: Report) -> None:
    """One node against a bare launch and read, and Silero VAD's stream against onnxruntime's."""
    one_node(setting, report)
    silero(setting, report)


def one_node(setting: Setting, report: Report) -> None:
    model = anydnn.load(onnx.parser.parse_model(RELU), device=setting.device)
    x, y = np.linspace(-1, 1, 16, dtype=np.float32), np.empty(16, np.float32)
    queue, feed = setting.device.queue, {"x": x}  # type: ignore[attr-defined]
    kernel = cl.Program(queue.context, KERNEL).build().relu
    given, result = (cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x) for _ in "xy")
    kernel.set_args(given, result)

    def bare() -> None:
        cl.enqueue_nd_range_kernel(queue, kernel, x.shape, None)
        cl.enqueue_copy(queue, y, result)

    ours, theirs = time_in_turn(Contender(lambda: model.run(feed)), Contender(bare))
    if report.agrees("one node", [model.run(feed)["y"], y], [np.maximum(x, 0)] * 2, 0):
        report.measure("a call", ours * 1e6, "us")
        report.measure("over a bare launch and read", ours / theirs, "times", at_most=2)


def silero(setting: Setting, report: Report) -> None:
    path = _silero_file()
    seconds = np.arange(100 * CHUNK + CONTEXT) / RATE
    voice = sum(np.sin(2 * np.pi * 130 * n * seconds) / n for n in range(1, 20))
    sound = (voice * np.maximum(np.sin(8 * seconds), 0) / 4).astype(np.float32)
    chunks = [sound[None, n : n + CONTEXT + CHUNK] for n in range(0, 100 * CHUNK, CHUNK)]

    def streaming(session: anydnn.InferenceSession) -> Contender:
        def run() -> np.ndarray:
            state, rate, chances = np.zeros((2, 1, 128), np.float32), np.array(RATE), []
            for chunk in chunks:
                chance, state = session.run(None, {"input": chunk, "state": state, "sr": rate})
                chances.append(chance)
            return np.concatenate([*chances, state], None)

        return Contender(run)

    ours = streaming(anydnn.InferenceSession(path, device=setting.device))
    theirs = streaming(session_for(path))
    if report.agrees("Silero VAD", ours.run(), theirs.run(), 1e-4):
        own, peer = time_in_turn(ours, theirs)
        report.compare("100 chunks", own, "onnxruntime", peer, at_most=1.5)


def _silero_file() -> Path:
    """From its makers' wheel, which is not installed, since that would bring PyTorch."""
    folder = platformdirs.user_cache_path("anydnn-benchmarks") / SILERO.replace("==", "-")
    if not any(folder.glob("*.whl")):
        download = "download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder
        subprocess.run([sys.executable, "-m", "pip", *download, SILERO], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return Path(wheel.extract("silero_vad/data/silero_vad.onnx", folder))

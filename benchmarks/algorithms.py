"""Operators whose cost depends on the algorithm, at 100,000 elements or 1,000 steps."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx.parser

import anydnn
from benchmarks.against_cpu_runtimes import session_for
from benchmarks.report import Report
from benchmarks.setting import Setting
from benchmarks.timing import Contender, time_in_turn

Feed = dict[str, np.ndarray]
Case = tuple[onnx.ModelProto, Feed]


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _case(nodes: str, feed: Feed, output: str = "float", **constants: np.ndarray) -> Case:
    """Its output is called y."""
    types = {"float32": "float", "int64": "int64"}
    inputs = ", ".join(f"{types[x.dtype.name]}{list(x.shape)} {name}" for name, x in feed.items())
    header = '<ir_version: 10, opset_import: ["": 21]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({output}[] y) {{ {nodes} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in constants.items())
    return model, feed


def _dft(n: int) -> Case:
    return _case("y = DFT(x)", {"x": _noise(1, n, 2)})


def _stft(n: int) -> Case:
    window, step = np.hanning(400).astype(np.float32), np.array(160)
    return _case("y = STFT(x, step, window)", {"x": _noise(1, n, 1)}, step=step, window=window)


def _top_k(n: int) -> Case:
    return _case("best, y = TopK(x, k)", {"x": _noise(1, n)}, "int64", k=np.array([5]))


def _scatter(n: int) -> Case:
    places = np.random.default_rng(0).permutation(n)[:, None]
    feed = {"x": _noise(n), "places": places, "updates": _noise(1, n)[0]}
    return _case("y = ScatterND(x, places, updates)", feed)


def _suppression(n: int, least: float) -> Case:
    random, boxes = np.random.default_rng(0), n // 80
    corners = random.uniform(0, 640, (1, boxes, 2))
    feed = {
        "boxes": np.dstack([corners, corners + random.uniform(20, 200, corners.shape)]),
        "scores": random.random((1, 80, boxes)) ** 20,
    }
    return _case(
        "y = NonMaxSuppression(boxes, scores, most, overlap, least)",
        {name: x.astype(np.float32) for name, x in feed.items()},
        "int64",
        most=np.array([100]),
        overlap=np.float32([0.5]),
        least=np.float32([least]),
    )


def _lstm(steps: int) -> Case:
    w, r = _noise(1, 128, 16) / 4, _noise(1, 128, 32) / 6
    return _case("y = LSTM <hidden_size = 32> (x, w, r)", {"x": _noise(steps, 1, 16)}, w=w, r=r)


_DECODING = """y, keys = Loop(steps, yes, first, nothing) <body =
    b (int64 i, bool c, int64[1, t] before, float[p, 64] past)
        => (bool[] d, int64[] after, float[] present) {
        token = Gather <axis = 1> (before, last)
        embedded = Gather(table, token)
        place = Gather(places, i)
        query = Add(embedded, place)
        present = Concat <axis = 0> (past, query)
        turned = Transpose(present)
        scores = MatMul(query, turned)
        weights = Softmax(scores)
        mixed = MatMul(weights, present)
        logits = MatMul(mixed, head)
        best = ArgMax <axis = 1> (logits)
        after = Concat <axis = 1> (before, best)
        d = Greater(best, last)
    }>"""


def _decoding(steps: int) -> Case:
    return _case(
        _DECODING,
        {"first": np.array([[7]])},
        "int64",
        steps=np.array(steps),
        yes=np.array(True),
        last=np.array(-1),
        nothing=np.zeros((0, 64), np.float32),
        table=_noise(1000, 64) / 4,
        places=_noise(steps, 64) / 4,
        head=_noise(64, 1000),
    )


CASES: dict[str, tuple[Callable[[int], Case], int]] = {
    "DFT": (_dft, 100_000),
    "DFT of a prime or odd length": (lambda n: _dft(n + 3), 100_000),
    "STFT": (_stft, 100_000),
    "TopK of 5": (_top_k, 100_000),
    "ScatterND": (_scatter, 100_000),
    "NMS of 80 classes, 7% pass": (lambda n: _suppression(n, 0.25), 100_000),
    "NMS of 80 classes, all pass": (lambda n: _suppression(n, -1), 100_000),
    "LSTM of 32 units": (_lstm, 1_000),
    "greedy Loop": (_decoding, 1_000),
}


def _contenders(
    what: str, case: Case, path: Path, setting: Setting, report: Report
) -> list[Contender]:
    proto, feed = case
    onnx.save(proto, path)
    model, session = anydnn.load(proto, device=setting.device), session_for(path)
    found, wanted = model(**feed), session.run(None, feed)[0]
    if what.startswith("DFT"):  # onnxruntime's own error is far larger.
        exact = np.fft.fft(feed["x"].astype(np.float64) @ [1, 1j])
        report.agrees(what, found, np.stack([exact.real, exact.imag], -1), 1e-6)
    else:
        report.agrees(what, found, wanted, 1e-4 if wanted.dtype.kind == "f" else 0)
    return [Contender(lambda: model(**feed)), Contender(lambda: session.run(None, feed))]


def _cold_seconds(folder: Path, setting: Setting) -> float:
    """A whole process, with empty caches."""
    onnx.save(_decoding(300)[0], path := folder / "cold.onnx")
    code = "import sys, anydnn; anydnn.load(sys.argv[1], device=sys.argv[2])([[7]])"
    caches = dict.fromkeys(["ANYDNN_CACHE_DIR", "POCL_CACHE_DIR"], str(folder / "cache"))
    start = time.perf_counter()
    command = [sys.executable, "-c", code, str(path), setting.device.name]
    subprocess.run(command, env=os.environ | caches, check=True)
    return time.perf_counter() - start


def against_onnxruntime(setting: Setting, report: Report) -> None:
    """FFTs, TopK, ScatterND, NMS, an LSTM and a Loop, beside onnxruntime and a tenth the size."""
    goal = 3 if setting.device.kind == "cpu" else None
    with tempfile.TemporaryDirectory() as folder:
        for what, (make, size) in CASES.items():
            path = Path(folder, "case.onnx")
            ours, theirs = _contenders(what, make(size), path, setting, report)
            small, _ = _contenders(f"{what}, a tenth", make(size // 10), path, setting, report)
            own, peer, tenth = time_in_turn(ours, theirs, small, rounds=5, turn=0.15)
            report.compare(what, own, "onnxruntime", peer, at_most=goal)
            report.measure(f"{what}, over a tenth", own / tenth, "times", at_most=13)
        seconds = _cold_seconds(Path(folder), setting)
        report.measure("300 steps of the Loop, cold", seconds, "s", at_most=10)

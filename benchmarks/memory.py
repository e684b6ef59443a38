"""The memory that a large model takes, from load to save."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import anydnn
from benchmarks.against_cpu_runtimes import onnxruntime_on
from benchmarks.report import Report
from benchmarks.setting import Setting

LAYERS, WIDTH = 24, 2048
BATCHES = 1, 8, 64, 3

# Unlike getrusage's, this peak does not start from the parent's.
PROGRAM = """
import json, pathlib, re, sys
import anydnn, numpy
def peak():
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", status)[1])
folder, *batches = sys.argv[1:]
model, x = anydnn.load(f"{folder}/model.onnx"), numpy.load(f"{folder}/x.npy")
peaks = {"load": peak()}
numpy.save(f"{folder}/y.npy", numpy.concatenate([model(x[: int(n)]) for n in batches]))
peaks["runs"] = peak()
model.save(f"{folder}/saved.onnx")
print(json.dumps([peaks | {"save": peak()}, model.stats.current_bytes]))
"""


def perceptron() -> onnx.ModelProto:
    random, nodes, weights = np.random.default_rng(0), [], []
    for n in range(LAYERS):
        weight = random.standard_normal((WIDTH, WIDTH), np.float32) * (2 / WIDTH) ** 0.5
        weights.append(numpy_helper.from_array(weight, f"w{n}"))
        nodes.append(helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"product{n}"]))
        nodes.append(helper.make_node("Relu", [f"product{n}"], [f"x{n + 1}"]))
    x, y = (
        helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, ["batch", WIDTH])
        for n in (0, LAYERS)
    )
    graph = helper.make_graph(nodes, "perceptron", [x], [y], weights)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


def large_model(setting: Setting, report: Report) -> None:
    """A 400 MB model through load, four batch sizes and save, in a new process. Linux only."""
    x = np.random.default_rng(1).standard_normal((max(BATCHES), WIDTH), np.float32)
    size = LAYERS * WIDTH * WIDTH * x.itemsize
    environment = {**os.environ, "ANYDNN_DEVICE": str(anydnn.devices().index(setting.device))}
    for kind in ("inside", "external"):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            onnx.save(perceptron(), folder / "model.onnx", save_as_external_data=kind == "external")
            np.save(folder / "x.npy", x)
            command = [sys.executable, "-c", PROGRAM, folder, *map(str, BATCHES)]
            peaks, held = json.loads(subprocess.check_output(command, env=environment))
            wanted, saved = (
                onnxruntime_on(folder / file, {"x0": x}).run()
                for file in ("model.onnx", "saved.onnx")
            )
            rows = np.concatenate([wanted[:n] for n in BATCHES])
            report.agrees(f"weights {kind}: outputs", np.load(folder / "y.npy"), rows, 1e-4)
            report.agrees(f"weights {kind}: the saved file", saved, wanted, 1e-6)
        report.measure("held on the device", held / size, "times the file", at_most=1.05)
        for stage, peak in peaks.items():
            report.measure(f"peak after {stage}", peak / size, "times the file", at_most=2.2)

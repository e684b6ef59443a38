"""From starting Python to a model's first result."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import anydnn
from benchmarks.against_cpu_runtimes import onnxruntime_on
from benchmarks.report import Report
from benchmarks.setting import Setting

CACHE_VARIABLES = (
    "ANYDNN_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "NEO_CACHE_DIR",
    "POCL_CACHE_DIR",
    "XDG_CACHE_HOME",
)

PROGRAM = """
import sys, time
import anydnn, numpy
model, inputs, output = sys.argv[1:]
result = anydnn.load(model)(**numpy.load(inputs))
print(time.time())
numpy.save(output, result)
"""


def resnet50(setting: Setting, report: Report) -> None:
    """ResNet-50 from file to first result in a new process, imports included."""
    path, inputs = setting.resnet.path, setting.resnet.inputs(1)
    wanted = onnxruntime_on(path, inputs).run()
    compileall.compile_dir(Path(anydnn.__file__).parent, quiet=1)  # as pip does when it installs
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savez(folder / "inputs.npz", **inputs)
        environment = {
            **os.environ,
            **{variable: str(folder / variable) for variable in CACHE_VARIABLES},
            "ANYDNN_DEVICE": str(anydnn.devices().index(setting.device)),
        }
        command = [sys.executable, "-c", PROGRAM, path, folder / "inputs.npz", folder / "out.npy"]
        for what, goal in (("empty anydnn and driver caches", 8), ("warm caches", 1.5)):
            start = time.time()
            end = float(subprocess.check_output(command, env=environment).split()[-1])
            if report.agrees(what, np.load(folder / "out.npy"), wanted, 1e-4):
                report.measure(what, end - start, "s", at_most=goal)

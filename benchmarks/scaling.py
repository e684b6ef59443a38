"""How compile time grows with the size of a graph."""

import gc
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from anydnn.network.shelf import Shelf
from benchmarks.against_cpu_runtimes import onnxruntime_on
from benchmarks.report import Report
from benchmarks.setting import Setting

SMALL, LARGE = 5_000, 50_000
WIDTH = 16


class Writer:
    def __init__(self, size: int) -> None:
        self.size = size
        self.nodes, self.weights, self._random = [], [], np.random.default_rng(0)

    def __call__(self, operator: str, *inputs: str) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [f"v{len(self.nodes)}"]))
        return self.nodes[-1].output[0]

    def weight(self, *shape: int) -> str:
        contents = self._random.normal(0, 0.1, shape).astype(np.float32)
        self.weights.append(numpy_helper.from_array(contents, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def dense(self, x: str) -> str:
        return self("Add", self("MatMul", x, self.weight(WIDTH, WIDTH)), self.weight(WIDTH))


def residual(write: Writer, x: str) -> str:
    return write("Softmax", write("Add", x, write("Relu", write.dense(x))))


def elementwise(write: Writer, x: str) -> str:
    return write("Tanh", write("Add", write("Mul", x, write.weight(WIDTH)), "x"))


def branches(write: Writer, x: str) -> str:
    return write("Add", x, write("Tanh", write.dense("x")))


def wide(write: Writer, x: str) -> str:
    """Four of these make the graph, however large it is."""
    return write("Sum", *(write("Tanh", write.dense(x)) for _ in range(write.size // 12 + 1)))


def write_model(path: Path, block: Callable[[Writer, str], str], nodes: int) -> None:
    write, x = Writer(nodes), "x"
    while len(write.nodes) < nodes:
        x = block(write, x)
    ports = [[helper.make_tensor_value_info(n, TensorProto.FLOAT, (4, WIDTH))] for n in ("x", x)]
    graph = helper.make_graph(write.nodes, "long", *ports, write.weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    path.write_bytes(model.SerializeToString())


def long_graphs(setting: Setting, report: Report) -> None:
    """From file to first result, for 5,000 and 50,000 nodes, with the kernels already built."""
    inputs = {"x": np.random.default_rng(1).standard_normal((4, WIDTH), np.float32)}
    # A stored program would leave nothing to compile.
    with tempfile.TemporaryDirectory() as folder, patch.object(Shelf, "find", return_value=None):
        path = Path(folder) / "model.onnx"
        for block in (residual, elementwise, branches, wide):
            seconds = {}
            for nodes in (SMALL, SMALL, LARGE):
                write_model(path, block, nodes)
                gc.collect()
                start = time.perf_counter()
                got = setting.load(path)(**inputs)
                seconds[nodes] = time.perf_counter() - start
            wanted = onnxruntime_on(path, inputs).run()
            if report.agrees(block.__name__, got, wanted, 1e-4):
                what = f"{block.__name__}: {seconds[LARGE]:.1f} s / {seconds[SMALL]:.1f} s"
                report.measure(what, seconds[LARGE] / seconds[SMALL], "times", at_most=13)

"""A token's products alone: those of a decoder with seeded weights and no attention."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.against_cpu_runtimes import session_for
from benchmarks.models import FOLDER
from benchmarks.report import Report
from benchmarks.setting import Setting
from benchmarks.timing import Contender, time_in_turn

# Layers, features, hidden features and words: SmolLM2-135M's, and Llama-3.2-1B's.
SHAPES = {"cpu": (30, 576, 1536, 49152), "gpu": (16, 2048, 8192, 128256)}
BLOCK, ROWS = 32, 8


class _Writer:
    def __init__(self, bits: int, accuracy_level: int) -> None:
        self.bits, self.accuracy_level = bits, accuracy_level
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.random = np.random.default_rng(0)

    def node(self, op: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        names = [x if isinstance(x, str) else self._weight(x) for x in inputs]
        self.nodes.append(helper.make_node(op, names, [f"y{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _weight(self, array: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def norm(self, x: str, features: int) -> str:
        return self.node("SimplifiedLayerNormalization", x, np.ones(features, np.float32))

    def product(self, x: str, k: int, n: int) -> str:
        if self.bits == 32:
            return self.node("MatMul", x, (self.random.random((k, n), np.float32) - 0.5) / k**0.5)
        codes = self.random.integers(0, 256, (n, k // BLOCK, BLOCK * self.bits // 8), np.uint8)
        scales = (self.random.random((n, k // BLOCK), np.float32) - 0.5) / k**0.5 / 2**self.bits
        sizes = {"K": k, "N": n, "bits": self.bits, "block_size": BLOCK}
        options = {"domain": "com.microsoft", "accuracy_level": self.accuracy_level}
        return self.node("MatMulNBits", x, codes, scales, **sizes, **options)


def _written(shape: tuple[int, ...], bits: int, accuracy_level: int) -> Path:
    (layers, features, hidden, words), writer, x = shape, _Writer(bits, accuracy_level), "x"
    for _ in range(layers):
        values = writer.product(writer.norm(x, features), features, features)
        x = writer.node("Add", x, writer.product(values, features, features))
        rows = writer.norm(x, features)
        gate, up = (writer.product(rows, features, hidden) for _ in range(2))
        gated = writer.node("Mul", writer.node("Mul", gate, writer.node("Sigmoid", gate)), up)
        x = writer.node("Add", x, writer.product(gated, hidden, features))
    logits = writer.product(writer.norm(x, features), features, words)
    given, result = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ("rows", size))]
        for name, size in (("x", features), (logits, words))
    )
    graph = helper.make_graph(writer.nodes, "products", given, result, writer.weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    FOLDER.mkdir(parents=True, exist_ok=True)
    path = FOLDER / f"products-{accuracy_level}.onnx"
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def few_rows(setting: Setting, report: Report) -> None:
    """The products of a token, and of eight, in 4, 8 and 32 bits. On a CPU, beside onnxruntime."""
    on_cpu = setting.device.kind == "cpu"
    for bits in (4, 8, 32) if on_cpu else (4, 8):
        _measure(setting, report, bits, on_cpu)


def _measure(setting: Setting, report: Report, bits: int, on_cpu: bool) -> None:
    shape = SHAPES[setting.device.kind]
    exact, coarse = (_written(shape, bits, accuracy_level) for accuracy_level in (0, 4))
    model, oracle, peer = (
        setting.load(coarse, exact_shapes=True),
        *map(session_for, (exact, coarse)),
    )
    seconds = []
    for rows in (1, ROWS):
        feed = {"x": np.random.default_rng(0).standard_normal((rows, shape[1]), np.float32)}
        what = f"{bits} bits, {rows} rows"
        report.agrees(what, model(**feed), oracle.run(None, feed)[0], 1e-4)
        ours = Contender(lambda feed=feed: model.run(feed))
        peers = [Contender(lambda feed=feed: peer.run(None, feed))] * on_cpu
        own, *theirs = time_in_turn(ours, *peers)
        if theirs:
            report.compare(what, own, "onnxruntime", theirs[0], at_most=1.1 if rows == 1 else None)
        rate = coarse.stat().st_size / own / 1e9
        report.measure(f"{what}, in {model.stats.kernels} kernels", rate, "GB/s")
        seconds.append(own)
    report.measure(
        f"{bits} bits, {ROWS} rows over 1",
        seconds[1] / seconds[0],
        "times",
        at_most=None if on_cpu else 2,
    )
    share = model.stats.current_bytes / coarse.stat().st_size
    report.measure(f"{bits} bits, memory over the file", share, "times", at_most=1.15)
    for path in (exact, coarse):
        path.unlink()

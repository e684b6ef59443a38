"""A model beyond protobuf's 2 GB, and the host memory that it takes. `pytest -s` prints that."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.support.onnx_helpers import IR_VERSION, normal, relative_error

pytestmark = [pytest.mark.large, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

WIDTH, LAYERS = 4096, 40
WEIGHT_BYTES = 4 * WIDTH**2 * LAYERS

USER = """
import pathlib, re, sys
import numpy as np, anydnn

folder, name, saved = pathlib.Path(sys.argv[1]), *sys.argv[2:]
model = anydnn.load(folder / name)
np.save(folder / "y.npy", model(np.load(folder / "x.npy")))
model.save(folder / saved)
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def write_model(folder, x):
    """A chain of products, whose result it returns."""
    rng, nodes, tensors = np.random.default_rng(0), [], []
    with (folder / "weights.bin").open("wb") as file:
        for n in range(LAYERS):
            weights = (rng.random((WIDTH, WIDTH), np.float32) - 0.5) * (12 / WIDTH) ** 0.5
            tensor = TensorProto(name=f"w{n}", data_type=1, dims=weights.shape, data_location=1)
            tensor.external_data.add(key="location", value="weights.bin")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            tensors.append(tensor)
            nodes.append(helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]))
            file.write(weights)
            x = x @ weights
    first, last = (helper.make_tensor_value_info(f"x{n}", 1, x.shape) for n in (0, LAYERS))
    graph = helper.make_graph(nodes, "chain", [first], [last], tensors)
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=IR_VERSION
    )
    onnx.save(model, folder / "model.onnx")
    return x


def test_running_and_saving_take_about_the_size_of_the_weights(tmp_path):
    np.save(tmp_path / "x.npy", x := normal(2, WIDTH))
    expected = write_model(tmp_path, x)
    for source, saved in [("model.onnx", "saved.onnx"), ("saved.onnx", "saved.onnx")]:
        kilobytes = subprocess.check_output([sys.executable, "-c", USER, tmp_path, source, saved])
        ratio = int(kilobytes) * 1024 / WEIGHT_BYTES
        print(f"the peak is {ratio:.2f} times the weights' {WEIGHT_BYTES:,} bytes")
        assert relative_error(np.load(tmp_path / "y.npy"), expected) < 1e-4
        assert ratio < 1.4
    for path in tmp_path.iterdir():
        path.unlink()

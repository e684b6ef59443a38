"""Weights inside a file, which go round protobuf on the way in and out."""

import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import anydnn
from tests.support import error, noise

SIDE = 512


def layers(count):
    nodes = [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(count)]
    weights = [numpy_helper.from_array(noise(SIDE, SIDE, seed=n), f"w{n}") for n in range(count)]
    x, y = (
        helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, ["batch", SIDE])
        for n in (0, count)
    )
    proto = helper.make_model(helper.make_graph(nodes, "layers", [x], [y], weights))
    helper.set_model_props(proto, {"note": "kept"})
    return proto


@pytest.fixture(params=["in memory", "on disk"])
def keeping(request, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr("anydnn.onnx.reading.source._LARGEST_IN_MEMORY", 0)


def test_a_saved_file_has_protobufs_bytes_whatever_became_of_the_first(keeping, tmp_path):
    proto, path = layers(2), tmp_path / "model.onnx"
    unused = [noise(300, 300).astype(x) for x in (ml_dtypes.bfloat16, ml_dtypes.int4, bool)]
    unused += [np.array(3), np.zeros((0, 2)), np.array(["a" * 70000], object)]
    proto.graph.initializer.extend(map(numpy_helper.from_array, unused, "abcdef"))
    onnx.save(proto, path)
    model = anydnn.load(path, device="reference")
    path.write_bytes(b"something else")
    model.save(path)
    assert path.read_bytes() == proto.SerializeToString()


def test_a_list_of_floats_is_read_as_raw_data_is(keeping, tmp_path):
    proto, weight = layers(2), noise(SIDE, SIDE, seed=9)
    listed = helper.make_tensor("w1", TensorProto.FLOAT, weight.shape, weight.ravel())
    proto.graph.initializer[1].CopyFrom(listed)
    onnx.save(proto, tmp_path / "model.onnx")
    assert np.array_equal(anydnn.load(tmp_path / "model.onnx").weights["w1"], weight)


def test_a_damaged_file_is_refused(tmp_path):
    proto, path = layers(2), tmp_path / "model.onnx"
    path.write_bytes(proto.SerializeToString()[:-5000])
    with pytest.raises(anydnn.ModelError, match="truncated, corrupt or not an ONNX model"):
        anydnn.load(path)
    proto.graph.initializer[0].dims[0] += 1
    onnx.save(proto, path)
    with pytest.raises(anydnn.ModelError, match=r"'w0'.* but it holds 1048576"):
        anydnn.load(path)


def test_a_large_files_weights_pass_through_memory_one_at_a_time(monkeypatch, tmp_path):
    monkeypatch.setattr("anydnn.onnx.reading.source._LARGEST_IN_MEMORY", 0)
    onnx.save(layers(16), path := tmp_path / "model.onnx")
    anydnn.load(layers(1), device="reference")  # Imports are not counted.
    tracemalloc.start()
    anydnn.load(path, device="reference").save(tmp_path / "saved.onnx")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_every_batch_size_reads_one_copy_of_a_large_weight(device):
    model, weight = anydnn.load(layers(1), device=device, exact_shapes=True), noise(SIDE, SIDE)
    model.write("w0", weight)
    for batch in (1, 8, 14, 64):
        assert error(model(x := noise(batch, SIDE)), x @ weight) < 1e-5
    assert model.stats.current_bytes < 1.5 * weight.nbytes

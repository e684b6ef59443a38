"""A model keeps the weights that it was given, whatever then happens to their file or array."""

import os
import shutil
import weakref

import numpy as np
import onnx
import pytest

import anydnn
from anydnn import ops
from tests.support.onnx_helpers import assert_same, by_onnxruntime, normal, parse

WEIGHTS, X = normal(90, 70) / 10, normal(5, 90)
CODES = np.random.default_rng(0).integers(-9, 9, (70, 300), np.int8)
GRAPH = """g (float[n, 90] x) => (float[n, 300] y) {
    h = MatMul(x, w)  v = DequantizeLinear(codes, scale)  y = MatMul(h, v)
}"""
EXPECTED = X @ WEIGHTS @ (CODES / np.float32(64))
CHANGED = "data has changed since the model was loaded"


def layers(weights=WEIGHTS, codes=CODES):
    return parse(GRAPH, w=weights, codes=codes, scale=np.array(1 / 64, np.float32))


def saved(folder, proto):
    folder.mkdir()
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="data")
    return folder / "data"


def copy_with_the_same_times(other, data):
    times = data.stat()
    os.utime(other, ns=(times.st_atime_ns, times.st_mtime_ns))
    shutil.copy2(other, data)


def change_one_byte_with_the_same_times(other, data):
    other.write_bytes(b"\xff" + data.read_bytes()[1:])
    copy_with_the_same_times(other, data)


SPOILING = {
    "overwritten": shutil.copyfile,
    "truncated": lambda _, data: os.truncate(data, 100),
    "same times": copy_with_the_same_times,
    "one byte": change_one_byte_with_the_same_times,
    "same times, deleted": lambda *files: (copy_with_the_same_times(*files), files[1].unlink()),
}
HARMLESS = {
    "replaced": os.replace,
    "deleted": lambda _, data: shutil.rmtree(data.parent),
    "renamed": lambda _, data: data.rename(data.with_name("moved")),
    "linked": lambda _, data: data.with_name("link").hardlink_to(data),
}


@pytest.fixture
def files(tmp_path):
    """Another model's data of the same size, and the model's own."""
    return saved(tmp_path / "other", layers(-WEIGHTS, -CODES)), saved(tmp_path / "own", layers())


def train(model):
    return float(anydnn.Trainer(model, "mse", anydnn.SGD(0.0)).step(X, 0 * EXPECTED))


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("change", SPOILING)
def test_other_bytes_are_never_taken_for_the_weights(files, change, has_run, device, tmp_path):
    model = anydnn.load(files[1].with_name("model.onnx"), device=device)
    if has_run:
        model(X[:2])
    SPOILING[change](*files)
    uses = [
        lambda: model.read("w"),
        lambda: np.array(model.weights["w"]),
        lambda: model.save(tmp_path / "saved.onnx"),
        lambda: train(model),
    ]
    if has_run:
        assert_same([model(X[:2])], [EXPECTED[:2]], 1e-4)
        # Another shape reads the file only if its kernels want the weights in another layout.
        try:
            assert_same([model(X)], [EXPECTED], 1e-4)
        except anydnn.ModelError as error:
            assert CHANGED in str(error)
    for use in uses if has_run else [lambda: model(X), *uses]:
        with pytest.raises(anydnn.ModelError, match=CHANGED):
            use()
    assert not any(path.is_file() for path in tmp_path.iterdir())


@pytest.mark.parametrize("change", HARMLESS)
def test_the_weights_outlive_their_files_name(files, change, device, tmp_path):
    model = anydnn.load(files[1].with_name("model.onnx"), device=device)
    HARMLESS[change](*files)
    assert_same([model(X), model.read("w")], [EXPECTED, WEIGHTS], 1e-4)
    assert train(model) == pytest.approx(np.mean(EXPECTED**2), 1e-4)
    model.save(tmp_path / "saved.onnx")
    assert_same(
        by_onnxruntime(tmp_path / "saved.onnx", {"x": X}), by_onnxruntime(layers(), {"x": X})
    )


@pytest.mark.parametrize("is_loading", [False, True])
@pytest.mark.parametrize("change", ["overwritten", "truncated", "same times"])
def test_a_change_in_the_middle_of_a_read(files, change, is_loading, monkeypatch):
    other, data = files
    path, read = data.with_name("model.onnx"), os.preadv
    model = anydnn.load(path, device="reference")
    if is_loading:
        onnx.save(layers(), data := path)
        onnx.save(layers(-WEIGHTS), other, format="protobuf")

    def read_most_then_change(descriptor, buffers, offset):
        monkeypatch.undo()
        count = read(descriptor, [buffers[0][:-50]], offset)
        SPOILING[change](other, data)
        return count

    monkeypatch.setattr(os, "preadv", read_most_then_change)
    with pytest.raises(anydnn.ModelError, match="has changed"):
        anydnn.load(path) if is_loading else model.read("w")


def test_a_run_keeps_no_copy_of_external_weights_on_the_host(files, device):
    model = anydnn.load(files[1].with_name("model.onnx"), device=device)
    model(X)
    for name in ("w", "codes"):
        memory = weakref.ref(np.asarray(model.body.initializers[name]).base)
        assert memory() is None


def test_the_weights_that_a_model_hands_out_are_plain_arrays(files):
    weights = anydnn.load(files[1].with_name("model.onnx")).weights
    shutil.copyfile(*files)
    assert isinstance(weights["w"], np.ndarray)
    assert_same([weights["w"]], [WEIGHTS], 0)


def test_a_model_keeps_no_memory_of_the_callers(device):
    proto, weights = layers(), 2 * WEIGHTS
    serialised = bytearray(proto.SerializeToString())
    models = [anydnn.load(source, device=device) for source in (proto, serialised, layers())]
    models[2].write("w", weights)
    for tensor in proto.graph.initializer:
        tensor.raw_data = bytes(len(tensor.raw_data))
    serialised[:], weights[:], models[0].read("w")[:] = bytes(len(serialised)), 0, 0
    assert_same([model(X) for model in models], [EXPECTED, EXPECTED, 2 * EXPECTED], 1e-4)


def test_a_network_keeps_no_memory_of_the_callers(device):
    t, given = anydnn.Topology(), [np.full(90, 10.0**n, np.float32) for n in range(5)]
    y = t.input("x", X.shape) + t.variable("v", given[0]) + t.constant(given[1]) + given[2]
    t.output("y", ops.scale(y, np.ones(90, np.float32), given[3]) + t.variable("u", 0 * given[4]))
    network = anydnn.Network(t, device=device)
    network.write("u", given[4])
    for array in given:
        array[:] = 0
    pending = network.submit({"x": (x := X.copy())})
    x[:] = np.nan
    assert_same([pending.result()["y"]], [X + 11111])

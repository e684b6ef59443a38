"""Loading, saving, and what a bad model is told."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import anydnn
from tests.support.external_data import WEIGHTS, X, layer, with_external_data
from tests.support.onnx_helpers import assert_same, by_onnxruntime, parse
from tests.support.train_helpers import load


def test_every_kind_of_source(tmp_path):
    proto, path = layer(), tmp_path / "plain.onnx"
    onnx.save(proto, path)
    for source in (proto, proto.SerializeToString(), path, str(path), with_external_data(tmp_path)):
        assert_same(load(source, "reference")(X), by_onnxruntime(proto, {"x": X}))
    assert proto == layer()


def test_ports_and_calls():
    model = load(layer(), "reference")
    assert [(p.name, p.dtype, p.shape) for p in model.inputs] == [("x", "float32", ("batch", 40))]
    assert [port.name for port in model.outputs] == list(model.run({"x": X})) == ["y", "product"]
    assert_same(model(x=X), model(X), tolerance=0)
    with pytest.raises(anydnn.InputError, match="both by position and by name"):
        model(X, x=X)
    with pytest.raises(anydnn.InputError, match="got 2 values"):
        model(X, X)


def test_shapes_compile_ahead(device):
    model = anydnn.load(layer(), device=device, shapes={"x": X.shape})
    assert model.stats.compilations == 1
    model(X)
    assert model.stats.compilations == 1


def test_describe_lists_the_nodes_as_written():
    nodes = json.loads(json.dumps(load(layer(), "reference").describe()))
    assert [(node["id"], node["type"], node["dependencies"]) for node in nodes] == [
        ("x", "input_layout", []),
        ("w", "mutable_data", []),
        ("dense", "MatMul", ["x", "w"]),
        ("LeakyRelu:1", "LeakyRelu", ["dense"]),
    ]
    assert nodes[3]["LeakyRelu info"] == {"alpha": 0.5}


def test_save_writes_the_current_weights_over_the_source(tmp_path):
    path = with_external_data(tmp_path)
    model = load(path, "reference")
    model.write("w", 2 * WEIGHTS)
    model.save(path)
    (tmp_path / "weights.bin").unlink()
    assert list(tmp_path.iterdir()) == [path]
    onnx.checker.check_model(path)
    assert_same(by_onnxruntime(path, {"x": X}), by_onnxruntime(layer(), {"x": 2 * X}))


def test_save_moves_weights_out_of_a_file_that_would_be_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr("anydnn.onnx.exporting.saving._LARGEST_INLINE", 1000)
    load(layer(), "reference").save(path := tmp_path / "large.onnx")
    assert path.stat().st_size < 1000
    path.rename(kept := tmp_path / "kept.onnx")
    for _ in range(3):
        load(path if path.exists() else kept, "reference").save(path)
    assert len(list(tmp_path.glob("*.data"))) == 2
    for each in (path, kept):
        assert_same(by_onnxruntime(each, {"x": X}), load(layer(), "reference")(X))


def test_a_failed_save_leaves_nothing(tmp_path):
    (taken := tmp_path / "folder").mkdir()
    with pytest.raises(anydnn.InputError, match="cannot be written"):
        load(layer(), "reference").save(taken)
    assert list(tmp_path.iterdir()) == [taken]


def test_an_initializer_that_is_also_an_input_may_be_given(device):
    proto = layer()
    proto.graph.input.append(helper.make_tensor_value_info("w", 1, WEIGHTS.shape))
    model = load(proto, device)
    assert [port.name for port in model.inputs] == ["x"]
    assert_same([model(X, w=-WEIGHTS)[1], model(X)[1]], [-X @ WEIGHTS, X @ WEIGHTS])


def test_a_sparse_initializer():
    proto = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    values, places = numpy_helper.from_array(np.float32([5, 7]), "w"), np.array([[0, 1], [1, 2]])
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(places), [2, 3])
    proto.graph.sparse_initializer.append(sparse)
    assert load(proto, "reference")(np.zeros((2, 3))).tolist() == [[0, 5, 0], [0, 0, 7]]


def test_nodes_may_come_in_any_order():
    proto = parse("g (float[2] x) => (float[2] y) { y = Neg(z) z = Abs(x) }")
    assert load(proto, "reference")([-1, 2]).tolist() == [-1, -2]


def test_one_error_lists_everything_that_is_missing():
    proto = parse("""g (bool c, float[2] x) => (float[2] y) {
        a = Frobnicate(x)
        b = com.microsoft.Unheard(a)
        d = com.microsoft.QuickGelu <beta = 2.0> (b)
        y = If(c) <then_branch = t () => (float[2] z) { z = Twiddle(d) },
                   else_branch = e () => (float[2] z) { z = Frobnicate(d) }>
    }""")
    listed = (
        "Frobnicate, Twiddle, com.microsoft.QuickGelu with the attribute beta, "
        "com.microsoft.Unheard"
    )
    with pytest.raises(anydnn.UnsupportedError, match=f"^unsupported operators: {listed}$"):
        load(proto, "reference")


@pytest.mark.parametrize(("opset", "message"), [(6, "Add before opset 7"), (999, "opset 999")])
def test_an_opset_out_of_range(opset, message):
    with pytest.raises(anydnn.UnsupportedError, match=message):
        load(parse("g (float[2] x) => (float[2] y) { y = Add(x, x) }", opset), "reference")

"""Loading, saving, and what a bad model is told."""

import io
import json
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import anydnn
from tests.onnx_helpers import assert_same, by_onnxruntime, normal, parse

WEIGHTS, X = normal(40, 30), normal(2, 40)


def layer():
    graph = """g (float[batch, 40] x) => (float[batch, 30] y, float[batch, 30] product) {
        [dense] product = MatMul(x, w)
        y = LeakyRelu <alpha = 0.5> (product)
    }"""
    return parse(graph, w=WEIGHTS)


def load(source, **options):
    return anydnn.load(source, device="reference", **options)


def with_external_data(folder, location="weights.bin"):
    """Saves the layer, and then points it at `location`."""
    path, model = folder / "model.onnx", layer()
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


def test_every_kind_of_source(tmp_path):
    proto, path = layer(), tmp_path / "plain.onnx"
    onnx.save(proto, path)
    for source in (proto, proto.SerializeToString(), path, str(path), with_external_data(tmp_path)):
        assert_same(load(source)(X), by_onnxruntime(proto, {"x": X}))
    assert proto == layer()


def test_ports_and_calls():
    model = load(layer())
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
    nodes = json.loads(json.dumps(load(layer()).describe()))
    assert [(node["id"], node["type"], node["dependencies"]) for node in nodes] == [
        ("x", "input_layout", []),
        ("w", "mutable_data", []),
        ("dense", "MatMul", ["x", "w"]),
        ("LeakyRelu:1", "LeakyRelu", ["dense"]),
    ]
    assert nodes[3]["LeakyRelu info"] == {"alpha": 0.5}


def test_save_writes_the_current_weights_over_the_source(tmp_path):
    path = with_external_data(tmp_path)
    model = load(path)
    model.write("w", 2 * WEIGHTS)
    model.save(path)
    (tmp_path / "weights.bin").unlink()
    assert list(tmp_path.iterdir()) == [path]
    onnx.checker.check_model(path)
    assert_same(by_onnxruntime(path, {"x": X}), by_onnxruntime(layer(), {"x": 2 * X}))


def test_save_moves_weights_out_of_a_file_that_would_be_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr("anydnn.onnx.saving._LARGEST_INLINE", 1000)
    load(layer()).save(path := tmp_path / "large.onnx")
    assert path.stat().st_size < 1000
    assert_same(by_onnxruntime(path, {"x": X}), load(path)(X))


def test_a_failed_save_leaves_nothing(tmp_path):
    (taken := tmp_path / "folder").mkdir()
    with pytest.raises(anydnn.InputError, match="cannot be written"):
        load(layer()).save(taken)
    assert list(tmp_path.iterdir()) == [taken]


def test_an_initializer_that_is_also_an_input_may_be_given():
    proto = layer()
    proto.graph.input.append(helper.make_tensor_value_info("w", 1, WEIGHTS.shape))
    model = load(proto)
    assert [port.name for port in model.inputs] == ["x"]
    assert_same([model(X, w=-WEIGHTS)[1], model(X)[1]], [-X @ WEIGHTS, X @ WEIGHTS])


def test_a_sparse_initializer():
    proto = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    values, places = numpy_helper.from_array(np.float32([5, 7]), "w"), np.array([[0, 1], [1, 2]])
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(places), [2, 3])
    proto.graph.sparse_initializer.append(sparse)
    assert load(proto)(np.zeros((2, 3))).tolist() == [[0, 5, 0], [0, 0, 7]]


def test_nodes_may_come_in_any_order():
    proto = parse("g (float[2] x) => (float[2] y) { y = Neg(z) z = Abs(x) }")
    assert load(proto)([-1, 2]).tolist() == [-1, -2]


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
        load(proto)


@pytest.mark.parametrize(("opset", "message"), [(6, "Add before opset 7"), (999, "opset 999")])
def test_an_opset_out_of_range(opset, message):
    with pytest.raises(anydnn.UnsupportedError, match=message):
        load(parse("g (float[2] x) => (float[2] y) { y = Add(x, x) }", opset))


def zipped():
    with zipfile.ZipFile(contents := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return contents.getvalue()


BAD_FILES = {
    "is empty": b"",
    "truncated": layer().SerializeToString()[:1000],
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "HTML page": b"\n<!DOCTYPE html><html></html>",
    "PyTorch file": zipped(),
    "holds no graph": onnx.ModelProto(ir_version=9).SerializeToString(),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_file_that_is_no_model(cause, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(BAD_FILES[cause])
    with pytest.raises(anydnn.ModelError, match=f"model.onnx .*{cause}"):
        load(path)


def test_a_source_that_does_not_exist(tmp_path):
    with pytest.raises(anydnn.ModelError, match="cannot be read: No such file"):
        load(tmp_path / "absent.onnx")
    with pytest.raises(anydnn.InputError, match="must have the form hf://owner/repo/path"):
        load("hf://owner/repo")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Neg(a) [one] a = Add(x, b) b = Neg(a)", "a cycle through Add 'one'"),
        ("[one] y = Add(x, ghost)", "Add 'one' needs 'ghost'"),
        ("z = Neg(x)", "an output needs 'y'"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("[one] y = Add(x)", "Add 'one': the operator cannot have 1 inputs"),
        ("y = Relu <alpha = 1.0> (x)", "has no attribute alpha"),
        ('y = Softmax <axis = "last"> (x)', "axis must be INT, not STRING"),
        ("y = Concat(x, x)", "axis is missing"),
        ('y = local.F(x) } <domain: "local"> F (a) => (b) { b = local.F(a)', "or recurse"),
    ],
)
def test_a_graph_that_contradicts_itself(nodes, message):
    with pytest.raises(anydnn.ModelError, match=message):
        load(parse(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"))


@pytest.mark.parametrize("dims", [[40, 31], [-40, -30], [2**40, 2**40]])
def test_weights_that_contradict_their_shape(dims):
    proto = layer()
    proto.graph.initializer[0].dims[:] = dims
    with pytest.raises(anydnn.ModelError, match=r"the tensor 'w': .*shape"):
        load(proto)


def test_external_data_that_cannot_be_used(tmp_path):
    (tmp_path / "private.bin").write_bytes(WEIGHTS.tobytes())
    causes = {
        "absent.bin": "is missing",
        "short.bin": "is truncated",
        "../private.bin": "outside the model's folder",
        str(tmp_path / "private.bin"): "outside the model's folder",
        "link.bin": "outside the model's folder",
    }
    for number, (location, cause) in enumerate(causes.items()):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "short.bin").write_bytes(bytes(100))
        (folder / "link.bin").symlink_to(tmp_path / "private.bin")
        with pytest.raises(anydnn.ModelError, match=cause):
            load(path := with_external_data(folder, location))
    with pytest.raises(anydnn.ModelError, match="load the model by its path"):
        load(path.read_bytes())


@pytest.mark.parametrize(
    ("node", "error", "message"),
    [
        ("MatMul(x, x)", anydnn.ShapeError, r"MatMul 'one': \(2, 3\) times \(2, 3\)"),
        ("Softmax <axis = 2> (x)", anydnn.ShapeError, "Softmax 'one': axis 2 does not exist"),
        ('BitShift <direction = "UP"> (x, x)', anydnn.UnsupportedError, "'one': direction must be"),
        ("DepthToSpace <blocksize = 2> (x)", anydnn.ModelError, "DepthToSpace 'one': its inputs"),
    ],
)
def test_a_node_that_does_not_fit_is_named(node, error, message):
    with pytest.raises(error, match=message):
        load(parse(f"g (float[2, 3] x) => (float[] y) {{ [one] y = {node} }}"))(normal(2, 3))


def test_damaged_files_raise_only_anydnn_errors():
    rng, contents = np.random.default_rng(0), np.frombuffer(layer().SerializeToString(), np.uint8)
    refused, structure = 0, np.r_[:150, -150:0]
    for _ in range(500):
        damaged = contents.copy()
        damaged[rng.choice(structure)] = rng.integers(256)
        try:
            load(damaged.tobytes())(X)
        except anydnn.Error:
            refused += 1
    assert refused > 100

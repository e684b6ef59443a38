"""What a bad model is told, the limits on any model, and where a model's names cannot go."""

import io
import math
import os
import pickle
import subprocess
import sys
import zipfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import anydnn
from anydnn.onnx.reading import limits
from tests.support import ROOT
from tests.support.external_data import WEIGHTS, layer, with_external_data
from tests.support.onnx_helpers import assert_same, by_onnxruntime, ints, normal, parse
from tests.support.train_helpers import load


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
        load(path, "reference")


def test_a_source_that_does_not_exist(tmp_path):
    with pytest.raises(anydnn.ModelError, match="cannot be read: No such file"):
        load(tmp_path / "absent.onnx", "reference")
    with pytest.raises(anydnn.InputError, match="must have the form hf://owner/repo/path"):
        load("hf://owner/repo", "reference")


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
        (
            "y = MaxPool <kernel_shape = [2], strides = [0]> (x)",
            r"strides must be at least 1, got \[0\]",
        ),
        ("y = Concat(x, x)", "axis is missing"),
        ('y = local.F(x) } <domain: "local"> F (a) => (b) { b = local.F(a)', "or recurse"),
    ],
)
def test_a_graph_that_contradicts_itself(nodes, message):
    with pytest.raises(anydnn.ModelError, match=message):
        load(parse(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"), "reference")


@pytest.mark.parametrize("dims", [[40, 31], [-40, -30], [2**40, 2**40]])
def test_weights_that_contradict_their_shape(dims):
    proto = layer()
    proto.graph.initializer[0].dims[:] = dims
    with pytest.raises(anydnn.ModelError, match=r"the tensor 'w': .*shape"):
        load(proto, "reference")


def test_external_data_that_cannot_be_used(tmp_path):
    (tmp_path / "private.bin").write_bytes(WEIGHTS.tobytes())
    causes = {
        "absent.bin": "is missing",
        "short.bin": "is truncated",
        "../private.bin": "outside the model's folder",
        str(tmp_path / "private.bin"): "outside the model's folder",
        "x" * 5000: "is missing",
        ".": "is missing",
        "loop.bin": "is missing",
        "link.bin": "outside the model's folder",
    }
    for number, (location, cause) in enumerate(causes.items()):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "short.bin").write_bytes(bytes(100))
        (folder / "loop.bin").symlink_to("loop.bin")
        (folder / "link.bin").symlink_to(tmp_path / "private.bin")
        with pytest.raises(anydnn.ModelError, match=cause):
            load(path := with_external_data(folder, location), "reference")
    with pytest.raises(anydnn.ModelError, match="load the model by its path"):
        load(path.read_bytes(), "reference")


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("MatMul(x, x)", r"MatMul 'one': \(2, 3\) times \(2, 3\)"),
        ("Softmax <axis = 2> (x)", "Softmax 'one': axis 2 does not exist"),
        ('ScatterND <reduction = "x"> (x, i, x)', "'one': reduction must be one of"),
        ("DepthToSpace <blocksize = 2> (x)", "DepthToSpace 'one': its inputs"),
        ("Add(x, i)", "Add 'one': its input B is int64, but must be float32"),
        ("Sin(i)", "Sin 'one': its input input cannot have the type int64"),
    ],
)
def test_a_node_that_does_not_fit_is_named(node, message):
    proto = parse(f"g (float[2, 3] x) => (float[] y) {{ [one] y = {node} }}", i=ints([1], [0]))
    with pytest.raises(anydnn.ModelError, match=message):
        load(proto, "reference")(normal(2, 3))


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        with pytest.raises(anydnn.ModelError, match="not an ONNX model"):
            load(pickle.dumps(Trap(), protocol), "reference")
    assert list(tmp_path.iterdir()) == []


def calling(depth, calls, innermost="b = Neg(a)"):
    """Functions, each of which calls the one below it several times."""
    functions = [f'<domain: "local"> F0 (a) => (b) {{ {innermost} }}']
    for level in range(1, depth):
        names = ["a", *(f"t{n}" for n in range(1, calls)), "b"]
        nodes = (f"{after} = local.F{level - 1}({before})" for before, after in pairwise(names))
        functions.append(f'<domain: "local"> F{level} (a) => (b) {{ {" ".join(nodes)} }}')
    return f"y = local.F{depth - 1}(x) }} {' '.join(functions)[:-1]}"


def looping(trips, condition, step, start="x", result="y", name="a"):
    ports = f"(int64 i{name}, bool c{name}, float[] {name}) => (bool d{name}, float[] s{name})"
    body = f"g {ports} {{ d{name} = {condition} {step} }}"
    return f"{result} = Loop({trips}, yes, {start}) <body = {body}>"


GROWING = "sa = Concat <axis = 0> (a, x)"
CONSTANTS = {
    "yes": np.True_,
    "one": ints(1),
    "many": np.int64(2000),
    "too_many": np.int64(2**21),
    "vast": ints(2**16, 2**16),
    "long": ints(2**20),
    "axes": np.arange(32),
    "square": ints(300, 300),
    "steep": ints(2**40),
    "first": np.int64(0),
}
HEAVY = f"c = Constant <value_ints = {[2**62] * 10_000}> () b = Neg(a)"

# By the limit: the cause that is named, and a graph beyond it.
EXCESSIVE = {
    "NODES": ("number of nodes", calling(30, 2)),
    "GRAPH_BYTES": ("size in bytes of all function calls", calling(6, 10, HEAVY)),
    "NESTING": ("nest more than 32 deep", calling(40, 1)),
    "RANK": ("rank of a tensor", "y = Unsqueeze(x, axes)"),
    "ELEMENTS": ("elements in a tensor", "c = Unsqueeze(x, one) y = Expand(c, steep)"),
    "CONSTANT_ELEMENTS": ("elements in a constant", "y = ConstantOfShape(vast)"),
    "LIST_LENGTH": (
        "length of a sequence",
        "c = ConstantOfShape(long) s = SplitToSequence(c) y = SequenceAt(s, many)",
    ),
    "ELIMINATIONS": ("side of a matrix", "c = ConstantOfShape(square) y = Det(c)"),
    "TRIPS": (
        "does not end within 1,048,576 steps",
        looping("too_many", "Identity(ca)", "sa = Neg(a)"),
    ),
    "TRIPS without a count": ("does not end within", looping('""', "Identity(ca)", "sa = Neg(a)")),
    "TRIPS in all": (
        "times those of the loops inside",
        looping(
            "many", "Identity(ca)", looping("many", "Identity(cb)", "sb = Neg(b)", "a", "sa", "b")
        ),
    ),
    "TRIPS while a value grows": ("does not end within", looping('""', "Identity(ca)", GROWING)),
    "EXPANSIONS": (
        "subgraphs are written out",
        "start = SequenceEmpty() "
        + looping("too_many", "Identity(ca)", "sa = SequenceInsert(a, one, first)", "start"),
    ),
}


@pytest.mark.parametrize("limit", EXCESSIVE)
def test_a_model_beyond_a_limit(limit):
    cause, nodes = EXCESSIVE[limit]
    proto = parse(f"g (float[2] x) => (float[] y) {{ {nodes} }}", **CONSTANTS)
    with pytest.raises(anydnn.ModelError, match=cause):
        load(proto, "reference")([1, 2])


@pytest.mark.parametrize(
    ("shape", "places", "cause"),
    [
        ([2**16, 2**15], [0], "elements in sparse tensors"),
        ([2], [-1], "do not fit"),
        ([2], [2], "do not fit"),
    ],
)
def test_a_bad_sparse_initializer(shape, places, cause):
    proto, values = layer(), numpy_helper.from_array(np.float32([5]), "s")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(ints(*places)), shape)
    proto.graph.sparse_initializer.append(sparse)
    with pytest.raises(anydnn.ModelError, match=cause):
        load(proto, "reference")


def test_the_manual_states_every_limit():
    manual = (ROOT / "docs/limits.md").read_text("utf-8")
    for name, limit in vars(limits).items():
        if name.isupper():
            assert f"| {limit:,} |" in manual or f"| 2^{math.log2(limit):g} |" in manual, name


def test_no_name_reaches_kernel_source_or_a_path(device, tmp_path):
    graph = """g (float[batch, 4] x, int64[3] i) => (float[] y) {
        [a] product = MatMul(x, w)
        [b] picked = Gather <axis = 1> (product, i)
        [c] y = Softmax(picked)
    }"""
    prefix = '../intruder"; */\n#error $(intruder) {0} %s '
    proto = onnx.compose.add_prefix(parse(graph, w=normal(4, 5)), prefix)
    proto.graph.name = proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = prefix
    model = anydnn.load(proto, device=device, dump_dir=tmp_path / "dump")
    for batch in (2, 3):  # The second makes the dimension a kernel's argument.
        feed = {f"{prefix}x": normal(batch, 4), f"{prefix}i": ints(4, 0, -2)}
        assert_same([model(**feed)], by_onnxruntime(proto, feed))
    sources = [path.read_text("utf-8") for path in tmp_path.rglob("*.cl")]
    assert sources and not any("intruder" in source for source in sources)
    cached = Path(os.environ["ANYDNN_CACHE_DIR"]).rglob("*intruder*")
    assert [*tmp_path.rglob("*intruder*"), *cached] == []


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_damaged_files_raise_only_anydnn_errors():
    first, count = os.environ.get("ANYDNN_MUTATIONS", "0,500").split(",")
    command = [sys.executable, "-m", "tests.support.onnx_mutations", first, count, "reference"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert "'ran'" in result.stdout and "'ModelError'" in result.stdout

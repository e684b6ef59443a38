"""`anydnn inspect` and `anydnn verify`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

from anydnn.expr.functions import FUNCTIONS, Function
from anydnn.report.verification import relative_error

LAYERS = """
<ir_version: 9, opset_import: ["": 18]>
layers (float[batch, 8] x) => (float[batch, 8] y) {
    [first] product = MatMul(x, w)
    [bend] bent = Sin(product)
    [grow] large = Mul(bent, factor)
    [second] larger = MatMul(large, w)
    [shrink] y = Div(larger, factor)
}
"""


def save_layers(factor=2.0, text=LAYERS):
    model = onnx.parser.parse_model(text)
    weights = {"w": np.random.default_rng(0).normal(size=(8, 8)), "factor": np.array(factor)}
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("f"), name))
    onnx.save(model, "model.onnx")


def data_of(page):
    return json.loads(re.search('id="data">(.*?)</script>', Path(page).read_text())[1])


def test_inspect_describes_a_model_and_touches_no_driver(command):
    save_layers()
    code = """if True:
        import sys
        from anydnn.cli import app
        app(["inspect", "model.onnx", "--json"], standalone_mode=False)
        assert "pyopencl" not in sys.modules"""
    facts = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert facts["inputs"] == [{"name": "x", "type": "tensor(float)", "shape": ["batch", 8]}]
    assert facts["weights"] == {"float": {"tensors": 2, "elements": 65, "bytes": 260}}
    assert facts["operators"] == {"MatMul": 2, "Sin": 1, "Mul": 1, "Div": 1}
    assert "Everything in it is supported" in command("inspect model.onnx")[1]


def test_inspect_lists_all_that_is_unsupported(command):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18, "lab": 1]>
        odd (float[2] x, bool flag, complex64[2] z) => (float[2] y) {
            a = lab.Levitate(x)
            y = If(flag) <then_branch = yes () => (float[2] b) { b = lab.Transmute(a) },
                          else_branch = no () => (float[2] c) { c = Neg(a) }>
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1, "c16"), "phase"))
    onnx.save(model, "odd.onnx")
    status, printed, _ = command("inspect odd.onnx")
    found = re.findall("Unsupported: (.*)", printed)
    assert (status, found[:2]) == (0, ["lab.Levitate", "lab.Transmute"])
    assert ["'z'" in found[2], "'phase'" in found[3]] == [True, True]
    assert command(f"inspect {Path.cwd() / 'odd.onnx'} --html odd.html")[0] == 0
    assert str(Path.cwd()) not in Path("odd.html").read_text()
    marked = {x["id"]: x["unsupported"] for x in data_of("odd.html")["nodes"] if x["unsupported"]}
    assert [*marked] == ["z", "phase", "Levitate:0", "If:1"]
    assert marked["If:1"] == ["lab.Transmute"]
    assert "would be lost" in command("inspect odd.onnx --html odd.onnx")[2]


def test_the_page_marks_a_node_that_is_refused_only_for_its_types(command):
    text = LAYERS.replace("[bend]", "text = Cast <to = 14> (product) [bend]")
    save_layers(text=text.replace("Sin(product)", "Sin(text)"))
    assert command("inspect model.onnx --html a.html")[0] == 0
    marked = {x["type"]: x["unsupported"] for x in data_of("a.html")["nodes"] if x["unsupported"]}
    assert marked == {"Cast": ["complex64 tensors are not supported"]}


def test_the_commands_take_a_model_that_gives_maps(command):
    text = LAYERS.replace("18]", '18, "ai.onnx.ml": 1]').replace("float[batch, 8] y", "z")
    zipped = "[zip] z = ai.onnx.ml.ZipMap <classlabels_int64s = [1, 2, 3, 4, 5, 6, 7, 8]> (y) }"
    save_layers(text=text.replace("}", zipped))
    assert command("inspect model.onnx --html a.html")[::2] == (0, "")
    data = data_of("a.html")
    assert [x["type"] for x in data["nodes"][-2:]] == ["ZipMap", "output"] and data["kernels"]
    np.save("x.npy", np.ones((3, 8), "f"))
    for call in ("verify", "bench --runs 1", "run -o z.npz"):
        assert command(f"{call} model.onnx x.npy")[::2] == (0, "")
    assert np.load("z.npz")["z[8]"].shape == (3,)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", "only a run can tell"),
        ("(float[n, 2] x) => (float[n, 2] y) { y = MatMul(x, x) }", "sizes with --dim"),
    ],
)
def test_inspect_says_how_far_it_could_check(command, graph, message):
    header = '<ir_version: 9, opset_import: ["": 18]> graph '
    onnx.save(onnx.parser.parse_model(header + graph), "model.onnx")
    status, printed, _ = command("inspect model.onnx")
    assert (status, message in printed, "Unsupported" in printed) == (0, True, False)


def test_inspect_writes_a_page_and_a_trace(command):
    save_layers()
    status, _, errors = command("inspect model.onnx --dim batch=4 --html a.html --trace a.json")
    assert (status, errors) == (0, "")
    data = data_of("a.html")
    assert [kernel["flops"] for kernel in data["kernels"]] == [2 * 4 * 8 * 8] * 2
    assert min(*data["roofline"].values(), *(kernel["seconds"] for kernel in data["kernels"])) > 0
    first, second = (e for e in json.loads(Path("a.json").read_text())["traceEvents"] if "ts" in e)
    assert ("first" in first["args"]["nodes"], "second" in second["args"]["nodes"]) == (True, True)
    assert second["ts"] == first["ts"] + first["dur"] > 0


@pytest.mark.parametrize("operator", ["Sin", "RandomUniformLike"])
def test_verify_passes_a_sound_device(command, operator):
    save_layers(text=LAYERS.replace("Sin", operator))
    status, printed, _ = command("verify model.onnx --dim batch=4")
    assert status == 0
    assert "agrees with the reference" in printed


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Faulty kernels must not reach other tests."""
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path / "cache"))


def test_verify_names_the_node_that_a_faulty_device_gets_wrong(command, own_cache, monkeypatch):
    save_layers()
    monkeypatch.setitem(FUNCTIONS, "sin", Function(np.sin, {"f": "cos({0})"}))
    status, printed, _ = command("verify model.onnx --dim batch=3")
    assert status == 1
    assert "The first node to diverge is Sin 'bend'" in printed
    assert "fusion" not in printed


def test_verify_finds_a_fault_that_storing_every_value_hides(command, own_cache, monkeypatch):
    from anydnn.report import verification

    def load(source, **options):
        form = "sin({0})" if options.get("debug") else "cos({0})"
        monkeypatch.setitem(FUNCTIONS, "sin", Function(np.sin, {"f": form}))
        model = real_load(source, **options)
        model.prepare({"x": (5, 8)})
        return model

    real_load = verification.load
    monkeypatch.setattr(verification, "load", load)
    save_layers()
    first = json.loads(command("verify model.onnx --dim batch=5 --json")[1])["first_divergence"]
    assert (first["node"], first["only_when_fused"]) == ("bend", True)


def test_verify_finds_overflows_and_the_nodes_to_keep(command):
    save_layers(factor=1e6)
    call = "verify model.onnx --dim batch=4 --precision float16"
    status, printed, _ = command(f"{call} --json")
    verdict = json.loads(printed)
    assert (status, verdict["errors"]) == (1, {"y": None})
    assert list(verdict["overflows"]) == ["grow", "second"]
    remedy = re.search("The outputs agree with: (.*)", command(call)[1])[1]
    assert command(f"{call} {remedy}")[0] == 0


@pytest.mark.parametrize(
    ("got", "wanted", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], 0),
        ([np.nan, 1.0], [2.0, 1.0], np.inf),
        ([2.0, 1.0], [np.nan, 1.0], np.inf),
        ([-65504.0, 1.5], [-3e38, 1.0], 0.5),
        ([0.0, 1.0], [-3e38, 1.0], np.inf),
        ([1, 2], [1, 3], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
    ],
)
def test_no_difference_hides_from_the_error(got, wanted, error):
    assert relative_error(np.array(got), np.array(wanted)) == pytest.approx(error)

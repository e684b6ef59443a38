"""The `anydnn` command, as a user calls it."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import anydnn

MODEL = """
<ir_version: 9, opset_import: ["": 18]>
affine (float[batch, 3] x, float[batch, 3] shift) => (float[batch, 3] y, float[batch, 3] file) {
    y = Sub(x, shift)
    file = Div(x, shift)
}
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3) + 1
SHIFT = X[::-1] - 1


@pytest.fixture(autouse=True)
def files(command):
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    np.save("x.npy", X)
    np.save("shift.npy", SHIFT)
    np.savez("both.npz", shift=SHIFT, x=X)


def test_it_tells_its_version(command):
    assert command("--version") == (0, f"anydnn {anydnn.__version__}\n", "")


def test_devices_lists_them_in_order(command):
    status, table, _ = command("devices")
    assert status == 0
    assert all(device.name in table for device in anydnn.devices())
    records = json.loads(command("devices --json")[1])["devices"]
    assert [record["driver"] for record in records] == [d.driver for d in anydnn.devices()]


@pytest.mark.parametrize("inputs", ["x.npy shift.npy", "shift.npy x=x.npy", "both.npz"])
def test_run_saves_the_outputs(command, inputs):
    status, summary, errors = command(f"run model.onnx {inputs} -o out.npz")
    assert (status, errors) == (0, "")
    assert "[2, 3]" in summary
    with np.load("out.npz") as saved:
        assert list(saved) == ["y", "file"]
        np.testing.assert_array_equal(saved["y"], X - SHIFT)


@pytest.mark.parametrize("options", ["", "--portable", "--precision float16", "-d reference"])
def test_run_summarises_as_json(command, options):
    y, quotient = json.loads(command(f"run model.onnx both.npz --json {options}")[1])["outputs"]
    assert (y["name"], y["dtype"], y["shape"]) == ("y", "float32", [2, 3])
    assert (y["min"], y["mean"], y["max"], y["not_finite"]) == (-2, 1, 4, 0)
    assert (quotient["max"], quotient["not_finite"]) == (pytest.approx(5), 1)


def test_names_are_printed_as_they_are(command):
    model = onnx.parser.parse_model(MODEL)
    model.graph.node[0].output[0] = model.graph.output[0].name = "[/bold]:smile:\x1b[2J"
    onnx.save(model, "model.onnx")
    assert r"[/bold]:smile:\x1b[2J" in command("run model.onnx both.npz")[1]


def test_bench_makes_up_the_missing_inputs(command):
    record = json.loads(command("bench model.onnx --dim batch=5 -n 3 --json")[1])
    assert record["inputs"] == {"x": [5, 3], "shift": [5, 3]}
    assert record["runs"] == 3
    assert record["kernels"] >= 1
    status, table, _ = command("bench model.onnx x.npy -n 1")
    assert status == 0
    assert "shift [2, 3]" in table


def test_tuning_is_kept_until_it_is_cleared_by_name(command, monkeypatch):
    monkeypatch.setenv("ANYDNN_CACHE_DIR", ".")
    Path("kernels/mine").mkdir(parents=True)
    Path("kernels/mine/notes.txt").write_text("not anydnn's")
    product = MODEL.replace("Sub(x, shift)", "Gemm <transA = 1> (x, shift)")
    onnx.save(onnx.parser.parse_model(product), "model.onnx")

    def files_after(options):
        sections = json.loads(command(f"cache --json {options}")[1])["sections"]
        return {name for name, section in sections.items() if section["files"]}

    assert json.loads(command("tune model.onnx --dim batch=3 -n 1 --json")[1])["after_ms"] > 0
    assert files_after("") >= {"kernels", "sources", "tuning"}
    assert files_after("--clear") == files_after("") == {"tuning"}
    assert files_after("--clear-tuning") == files_after("") == set()
    assert Path("kernels/mine/notes.txt").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.onnx", "absent.onnx cannot be read"),
        ("run model.onnx x.npy", "shift"),
        ("run model.onnx x=absent.npy", "absent.npy cannot be read"),
        ("run model.onnx model.onnx", "not a .npy or .npz"),
        ("run model.onnx objects.npy", "objects.npy cannot be read"),
        ("run model.onnx truncated.npz", "truncated.npz cannot be read"),
        ("run model.onnx both.npz x=x.npy", "'x' is given twice"),
        ("run model.onnx both.npz x.npy", "got 3 arrays"),
        ("run model.onnx both.npz -o out.npy", "need a .npz"),
        ("run model.onnx both.npz -o absent/out.npz", "cannot be written"),
        ("run model.onnx both.npz --device [abacus]", "[abacus]"),
        ("bench model.onnx --dim rows=2", "['batch'], not 'rows'"),
    ],
)
def test_an_error_prints_its_message_alone(command, line, message):
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    Path("truncated.npz").write_bytes(Path("both.npz").read_bytes()[:100])
    status, printed, errors = command(line)
    assert (status, printed) == (1, "")
    assert message in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    "line",
    [
        "",
        "fly",
        "run",
        "run model.onnx --precision int3",
        "run model.onnx -o out.txt",
        "bench model.onnx --dim batch",
        "bench model.onnx --runs 0",
    ],
)
def test_a_wrong_call_exits_with_2(command, line):
    status, printed, errors = command(line)
    assert status == 2
    assert "Usage:" in printed + errors


@pytest.mark.large
def test_resnet50_sees_an_espresso(command):
    from benchmarks.models import ResNet50

    resnet = ResNet50()
    np.save("photo.npy", resnet.inputs(1)["pixel_values"])
    Path("resnet.onnx").symlink_to(resnet.path)
    assert command("run resnet.onnx photo.npy -o logits.npy")[0] == 0
    assert resnet.label(np.load("logits.npy")[0]) == "espresso"


def test_prepare_varies_what_is_not_fixed(command):
    for flags, batch in [("", "batch"), ("--dim batch=2", 2)]:
        record = json.loads(command(f"prepare model.onnx {flags} --json")[1])
        assert record["inputs"] == {"x": [batch, 3], "shift": [batch, 3]}
        assert record["programs"] <= 1
    assert "not 'size'" in command("prepare model.onnx --dim size=3")[2]

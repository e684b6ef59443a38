"""Image files as a model's input, and `anydnn run` on them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image

import anydnn
from anydnn.images import Preprocessing, images_in, preprocessing_of
from tests.support.onnx_helpers import parse

COLOURS = {"red": (250, 10, 10), "green": (10, 250, 10), "blue": (10, 10, 250)}
PLAIN = Preprocessing(2, 4, (2, 4), False, "nearest", (0, 0, 0), (1 / 255,) * 3)


def brightest_channel(shape="batch, 3, 8, 8", element="float", axes="2, 3", **metadata):
    """Its scores are the means of the channels."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        colours ({element}[{shape}] x) => (float[batch, 3] y) {{
            floats = Cast <to = 1> (x)
            y = ReduceMean <axes = [{axes}], keepdims = 0> (floats)
        }}""")
    onnx.helper.set_model_props(model, metadata)
    return model


@pytest.fixture(autouse=True)
def files(command, monkeypatch):
    monkeypatch.setenv("ANYDNN_DEVICE", "reference")
    onnx.save(brightest_channel(), "model.onnx")
    Path("config.json").write_text(json.dumps({"id2label": dict(enumerate(COLOURS))}))
    Path("photos/.hidden").mkdir(parents=True)
    for junk in ("._red.jpg", ".hidden/a.png", "notes.txt"):
        Path("photos", junk).write_text("no image")
    for name, colour in zip(["blå.png", "green.JPG", "red.jpeg"], [*COLOURS][::-1], strict=True):
        Image.new("RGB", (20, 12), COLOURS[colour]).save(f"photos/{name}")


def best(printed):
    return [image["classes"][0]["label"] for image in json.loads(printed)["images"]]


def test_every_kind_of_image_gives_the_pixels_that_a_viewer_shows():
    upright = np.zeros((2, 4, 3), np.uint8)
    upright[0, :2], upright[1, 2:] = (255, 0, 0), 255
    image, exif = Image.fromarray(upright), Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    image.quantize().save("palette.png")
    image.convert("CMYK").save("print.tif")
    is_white = upright[..., 1:2]
    Image.fromarray(np.dstack([upright & ~is_white, ~is_white])).save("alpha.png")
    for pixels in PLAIN.read(["turned.png", "palette.png", "print.tif", "alpha.png"]):
        np.testing.assert_allclose(pixels.transpose(1, 2, 0), upright, atol=1e-3)

    Image.new("L", (4, 2), 77).save("grey.png")
    Image.new("I;16", (4, 2), 77 * 257).save("deep.png")
    Image.new("I;16", (4, 2), 77 * 257).save("deep.pgm")
    Image.new("RGB", (4, 2), (77,) * 3).convert("CMYK").save("print.jpg", quality=100)
    np.testing.assert_allclose(
        PLAIN.read(["grey.png", "deep.png", "deep.pgm", "print.jpg"]), 77, 1e-5
    )


@pytest.mark.parametrize(
    "model",
    [
        brightest_channel(),
        brightest_channel("2, 3, height, width"),
        brightest_channel("batch, 8, 8, 3", "uint8", "1, 2"),
    ],
)
def test_a_folder_is_classified(command, model):
    onnx.save(model, "model.onnx")
    status, printed, errors = command("run model.onnx photos --json --batch-size 2 -o y.npy")
    assert (status, errors, best(printed)) == (0, "", ["blue", "green", "red"])
    assert np.load("y.npy").argmax(1).tolist() == [2, 1, 0]


def test_the_top_classes_come_with_what_was_assumed(command):
    printed = command("run model.onnx photos/blå.png --top 2 --mean 0 --std 1")[1]
    scores = np.exp(np.array(COLOURS["blue"]) / 255)
    assert f"{scores[2] / scores.sum():.1%}" in printed
    assert "green" not in printed
    assert "(pixel / 255 - 0) / 1 (as given, otherwise assumed)" in printed


def test_options_beat_the_metadata_which_beats_the_files_beside(command):
    Path("preprocessor_config.json").write_text('{"image_mean": [9, 0, 9], "image_std": 1}')
    assert best(command("run model.onnx photos --json")[1]) == ["green"] * 3
    own = {"preprocessing": '{"mean": [0, 9, 9]}', "labels": '["r", "g", "b"]'}
    onnx.save(brightest_channel(**own), "model.onnx")
    assert best(command("run model.onnx photos --json")[1]) == ["r"] * 3
    Path("names.txt").write_bytes(b"\xef\xbb\xbfrot\r\ngr\xc3\xbcn \r\nblau\r\n\r\n")
    printed = command("run model.onnx photos --json --mean 0 --bgr --labels names.txt")[1]
    assert best(printed) == ["rot", "grün", "blau"]


def test_an_unreadable_image_is_named_and_the_rest_are_classified(command):
    Path("photos/cut.png").write_bytes(Path("photos/blå.png").read_bytes()[:50])
    status, printed, errors = command("run model.onnx photos --json")
    assert (status, best(printed)) == (1, ["blue", "green", "red"])
    assert "cut.png cannot be read as an image" in errors


def test_labels_of_another_model_are_not_used(command):
    Path("config.json").write_text('{"id2label": {"0": "no", "1": "yes"}}')
    _, printed, errors = command("run model.onnx photos/red.jpeg --json")
    assert "warning: config.json names 2 classes, but the model has 3" in errors
    assert best(printed) == ["class 0"]


@pytest.mark.parametrize(
    ("name", "text", "arguments", "message"),
    [
        ("config.json", "{'a': 1}", "", "config.json is not valid JSON"),
        ("config.json", '{"id2label": {"0": "a", "7": "b"}}', "", "but no name has 1"),
        ("preprocessor_config.json", '{"size": "8"}', "", "size must be one whole number"),
        ("preprocessor_config.json", '{"image_mean": 0, "image_std": 0}', "", "must be above 0"),
        ("preprocessor_config.json", '{"do_normalize": "false"}', "", "must be true or false"),
        ("names.txt", "a\nb\n", "--labels names.txt", "names 2 classes, but the model has 3"),
        ("names.txt", "a\0\n\0", "--labels names.txt", "names.txt is not UTF-8"),
        ("x.npy", "", "x.npy", "x.npy is no image"),
        ("x.npy", "", "absent.jpg", "absent.jpg cannot be read"),
        ("x.npy", "", "--image-size 9", "takes images of 8 x 8"),
        ("x.npy", "", "--resize 4", "is larger than the resized image"),
        ("x.npy", "", "--mean 1,2", "mean needs one number or 3"),
    ],
)
def test_a_bad_setting_is_named(command, name, text, arguments, message):
    Path(name).write_text(text)
    status, _, errors = command(f"run model.onnx photos {arguments}")
    assert status == 1
    assert message in errors


def test_a_linked_folder_is_searched_once():
    Path("all").mkdir()
    for name, target in {"a": "../photos", "b": "../photos", "up": "..", "same": "."}.items():
        Path("all", name).symlink_to(target)
    assert list(map(str, images_in("all"))) == [
        "all/a/blå.png",
        "all/a/green.JPG",
        "all/a/red.jpeg",
    ]


@pytest.mark.parametrize(
    ("end", "logits", "expected"),
    [
        ("Identity", [0.3], [1 / (1 + np.exp(-0.3))]),
        ("Identity", [0.75, 0.25], [1 / (1 + np.exp(-0.5)), 1 / (1 + np.exp(0.5))]),
        ("Sigmoid", [2, 1], [1 / (1 + np.exp(-2)), 1 / (1 + np.exp(-1))]),
        ("Softmax", [np.log(3), 0], [0.75, 0.25]),
    ],
)
def test_the_graph_tells_logits_from_probabilities(command, device, end, logits, expected):
    graph = f"""g (float[n, 3, 8, 8] x) => (float[n, {len(logits)}] y) {{
        f = Flatten(x)  p = MatMul(f, w)  z = Add(p, b)  y = {end}(z)
    }}"""
    model = parse(graph, w=np.zeros((192, len(logits)), "f"), b=np.float32(logits))
    onnx.save(model, "model.onnx")
    printed = command(f"run model.onnx photos/red.jpeg --json -d {device.kind}")[1]
    found = [item["probability"] for item in json.loads(printed)["images"][0]["classes"]]
    assert found == pytest.approx(expected, 1e-5)


def test_an_ultralytics_classifier_brings_its_names_and_takes_plain_pixels(command, device):
    own = {"author": "Ultralytics", "task": "classify", "imgsz": "[6, 4]"}
    model = brightest_channel("n, 3, h, w", names="{0: 'r', 1: \"g's\", 2: 'b'}", **own)
    onnx.save(model, "model.onnx")
    printed = command(f"run model.onnx photos --json -o y.npy -d {device.kind}")[1]
    assert best(printed) == ["b", "g's", "r"]
    assert [json.loads(printed)["preprocessing"][side] for side in ("height", "width")] == [6, 4]
    np.testing.assert_allclose(np.load("y.npy")[0], np.array(COLOURS["blue"]) / 255, 1e-5)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.json", '{"blue": 2, "red": 0, "green": 1}'),
        ("labels.json", '{"1": "red", "2": "green", "3": "blue"}'),
        ("labels.txt", "0 red\n1 green\n2 blue\n"),
        ("data.yaml", "train: images\nnc: 3\nnames: [red, green, blue]\n"),
    ],
)
def test_a_label_file_names_the_classes(command, device, name, text):
    Path(name).write_text(text)
    printed = command(f"run model.onnx photos --json --labels {name} -d {device.kind}")[1]
    assert best(printed) == ["blue", "green", "red"]


@pytest.mark.parametrize(
    "line",
    [
        "run model.onnx x.npy -o x.npy",
        "run model.onnx x=x.npy -o linked.npy",
        "inspect model.onnx --html model.onnx",
        "inspect model.onnx photos --trace photos/red.jpeg",
    ],
)
def test_no_output_replaces_an_input(command, line):
    np.save("x.npy", np.ones((1, 3, 8, 8), "f"))
    Path("linked.npy").symlink_to("x.npy")
    inputs = [Path(name) for name in ("x.npy", "model.onnx", "photos/red.jpeg")]
    before = [path.read_bytes() for path in inputs]
    status, _, errors = command(line)
    assert (status, "is an input too" in errors) == (1, True)
    assert [path.read_bytes() for path in inputs] == before


@pytest.mark.parametrize("name", ["run", "bench -n 1", "inspect", "verify", "tune -n 1", "train"])
def test_every_command_takes_a_hub_address(command, name, device, monkeypatch):
    from huggingface_hub.errors import EntryNotFoundError

    def download(repository, path, revision):
        if not Path(repository, path).exists():
            raise EntryNotFoundError(path)
        return shutil.copy(Path(repository, path), "downloads")

    for folder in ("downloads", "owner/repo/onnx"):
        Path(folder).mkdir(parents=True)
    model = brightest_channel()
    model.graph.node[1].output[0] = "means"
    model.graph.node.append(onnx.helper.make_node("MatMul", ["means", "w"], ["y"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(3, dtype="f"), "w"))
    external = {"save_as_external_data": True, "location": "model.data", "size_threshold": 0}
    onnx.save(model, "owner/repo/onnx/model.onnx", **external)
    shutil.move("config.json", "owner/repo")
    for colour in COLOURS:
        shutil.copytree("photos", f"classes/{colour}")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setenv("ANYDNN_DEVICE", str(anydnn.devices().index(device)))
    data = "classes -o tuned.onnx -d reference" if name == "train" else "photos"
    status, printed, errors = command(f"{name} hf://owner/repo/onnx/model.onnx {data} --json")
    assert (status, errors) == (0, "")
    assert best(printed) == ["blue", "green", "red"] if name == "run" else json.loads(printed)


@pytest.mark.parametrize("is_known_absent", [False, True])
def test_a_config_that_is_out_of_reach_is_not_silently_absent(is_known_absent):
    cached, commit = Path("hub/models--owner--repo"), "0" * 40
    for folder in ("refs", f"snapshots/{commit}", f".no_exist/{commit}"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text(commit)
    onnx.save(brightest_channel(), cached / "snapshots" / commit / "model.onnx")
    shutil.move("config.json", cached / "snapshots" / commit)
    if is_known_absent:
        (cached / ".no_exist" / commit / "preprocessor_config.json").touch()
    settings = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "hub", "ANYDNN_DEVICE": "reference"}
    line = [sys.executable, "-m", "anydnn", "run", "hf://owner/repo/model.onnx", "photos", "--json"]
    done = subprocess.run(
        line, env=os.environ | settings, capture_output=True, text=True, check=True
    )
    assert best(done.stdout) == ["blue", "green", "red"]
    assert ("preprocessor_config.json" in done.stderr) != is_known_absent


@pytest.mark.peers
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {}),
        ("ConvNext", {"size": {"shortest_edge": 224}, "resample": 3}),
        ("ViT", {}),
        ("ViT", {"do_rescale": False, "do_normalize": False, "size": {"height": 30, "width": 50}}),
        ("CLIP", {}),
        ("DeiT", {}),
        ("MobileNetV2", {}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("Levit", {}),
        ("PoolFormer", {}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ],
)
def test_a_preprocessor_config_gives_the_pixels_of_transformers(kind, settings):
    transformers = pytest.importorskip("transformers")
    noise = np.random.default_rng(0).integers(256, size=(31, 47, 3), dtype=np.uint8)
    photo = Image.fromarray(noise).resize((613, 401), Image.Resampling.BICUBIC)
    photo.save("photo.png")
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    processor.save_pretrained(".")
    onnx.save(brightest_channel("batch, 3, height, width"), "model.onnx")
    found = preprocessing_of(anydnn.load("model.onnx"))
    wanted = processor(photo, return_tensors="np")["pixel_values"]
    got = found.read(["photo.png"])
    assert got.shape == wanted.shape
    # Resizing only the crop may round a pixel the other way.
    levels = np.abs(got - wanted) * 255 * np.array(found.std)[:, None, None]
    assert levels.max() < 2.01
    assert levels.mean() < 0.01

"""`anydnn train` on untidy photos, on photos with a table or masks, and on many samples."""

import json
import re
import subprocess
import sys
import tracemalloc
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from anydnn.train import checkpoint
from anydnn.train.tasks.kinds import task_for
from anydnn.train.tasks.provenance import digest
from anydnn.train.tasks.task import Request
from tests.support.mpi import mpiexec
from tests.support.onnx_helpers import by_onnxruntime, parse
from tests.support.train_helpers import assert_weights, draws, load

pytestmark = pytest.mark.usefixtures("models")

PLAIN = {"mean": [0], "std": [1]}
TRAIN = "train model.onnx photos -o tuned.onnx --mean 0.5 --std 0.5"


@pytest.fixture
def models(command):
    ends = {
        "model": ("5", "p = GlobalAveragePool(c)  f = Flatten(p)  y = Softmax(f)", 5),
        "pixels": ("5, 8, 8", "y = Identity(c)", 5),
        "matte": ("1, 8, 8", "y = Sigmoid(c)", 1),
    }
    for name, (shape, end, count) in ends.items():
        graph = f"g (float[n, 3, 8, 8] x) => (float[n, {shape}] y) {{ c = Conv(x, w, b)  {end} }}"
        onnx.save(parse(graph, w=draws()(count, 3, 1, 1), b=np.zeros(count, "f")), f"{name}.onnx")


def write(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path, **options)


def write_classes(count=4):
    random = np.random.default_rng(0)
    for place, name in enumerate(("red", "green")):
        for number in range(count):
            pixels = random.integers(90, size=(12, 16, 3)) + 160 * np.eye(3)[place]
            write(f"photos/{name}/{number}.png", pixels)


def succeeded(result):
    assert result[0] == 0, result[2]
    return json.loads(result[1])


def task_on(model, data="photos", **options):
    loading = {"device": "reference"}
    return task_for(Request(model, Path(data), None, options, loading, PLAIN))


def test_every_bad_file_is_named_first_and_changes_nothing(command):
    write_classes()
    succeeded(command(f"{TRAIN} --json"))
    clean, whole = Path("tuned.onnx").read_bytes(), Path("photos/red/0.png").read_bytes()
    bad = {"red/empty.jpg": b"", "red/cut.png": whole[:200], "green/IMG_1.HEIC": b"ftypheic"}
    for name, contents in (bad | {"red/Thumbs.db": b"", "red/0.txt": b""}).items():
        Path("photos", name).write_bytes(contents)
    Path("photos/green/gone.png").symlink_to("nowhere")
    status, _, errors = command(TRAIN)
    named = [line.split()[1] for line in errors.partition("Training")[0].splitlines()]
    assert sorted(named) == sorted(f"photos/{name}" for name in (*bad, "green/gone.png"))
    assert (status, Path("tuned.onnx").read_bytes()) == (0, clean)
    report = succeeded(command("evaluate tuned.onnx photos --json"))
    assert (report["samples"], len(report["skipped"])) == (8, 4)
    Path("photos/blue").mkdir()
    Path("photos/blue/only.heic").touch()
    status, _, errors = command(TRAIN)
    assert (status, "only.heic is of no kind" in errors, "blue holds no" in errors) == (
        1,
        True,
        True,
    )


@pytest.mark.peers
def test_a_varied_run_resumes_exactly_and_ranks_repeat_it(command, monkeypatch):
    write_classes()
    Path("photos/red/bad.png").touch()
    line = f"{TRAIN} --batch-size 3 --optimizer sgd --lr 0.5 --checkpoint-seconds 0 --json"
    plain = succeeded(command(line))["history"]
    line += " --augment crop,flip"
    history, whole = succeeded(command(line))["history"], Path("tuned.onnx").read_bytes()
    assert history != plain
    write_checkpoint = checkpoint.write

    def write_and_stop(*arguments):
        write_checkpoint(*arguments)
        if (arguments[2].epoch, arguments[2].batch) == (1, 1):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "write", write_and_stop)
        assert command(line)[0] == 130
    assert "augment was crop,flip, not flip" in command(f"{line} --augment flip --resume")[2]
    assert succeeded(command(f"{line} --resume"))["history"] == history
    assert Path("tuned.onnx").read_bytes() == whole
    done = mpiexec(2, sys.executable, "-m", "anydnn", *line.split(), "-o", "shared.onnx")
    assert done.stderr.count("bad.png") == 1, done.stderr
    assert_weights(*(load(f"{x}.onnx", "reference").weights for x in ("shared", "tuned")))


def write_masks(root="photos", images="images", masks="masks", labels=(0, 1, 2), mode="L"):
    """A pixel's colour tells its class."""
    for number in range(4):
        classes = np.random.default_rng(number).integers(len(labels), size=(2, 2))
        classes = classes.repeat(32, 0).repeat(32, 1)
        write(f"{root}/{images}/{number}.bmp", 255 * np.eye(3)[classes])
        write(path := f"{root}/{masks}/{number}.png", np.array(labels)[classes])
        with Image.open(path) as mask:
            if mode == "P":
                mask.putpalette(list(range(255, -1, -1)) * 3)
            mask.convert(mode).save(path)


@pytest.mark.parametrize(
    ("model", "labels", "mode", "counted"),
    [
        ("pixels", (0, 1, 2), "P", 3),
        ("pixels", (0, 255, 1), "RGB", 2),
        ("pixels", (0, 255), "1", 2),
        ("matte", (0, 255), "L", 1),
    ],
    ids=["palette", "ignored", "black and white", "one channel"],
)
def test_masks_are_learned(command, model, labels, mode, counted):
    write_masks(labels=labels, mode=mode)
    write("photos/images/alone.png", np.zeros((8, 8)))
    write("photos/images/drawn.png", np.zeros((8, 8)))
    write("photos/masks/drawn.png", np.full((8, 8, 3), (9, 0, 0)))
    line = f"{TRAIN.replace('model', model)} --epochs 25 --lr 0.3 --validation 0 --json"
    skipped = succeeded(command(line))["skipped"]
    assert ["has no mask" in skipped[0], "grey levels or a palette" in skipped[1]] == [True, True]
    assert succeeded(command("evaluate tuned.onnx photos --json"))["accuracy"] == 1
    x = np.broadcast_to(2 * np.eye(3, dtype="f")[..., None, None] - 1, (3, 3, 8, 8))
    scores = by_onnxruntime("tuned.onnx", {"x": x.copy()})[0][..., 0, 0]
    found = scores.argmax(1) if counted > 1 else scores[:, 0].round()
    expected = [0, 1] if labels == (0, 255) else labels
    assert scores.shape[1] == counted
    assert all(want in (255, own) for want, own in zip(expected, found, strict=False))


@pytest.mark.parametrize("layout", ["{part}/{kind}", "{kind}/{part}"])
def test_masks_may_be_split_and_vary_with_their_images(layout):
    for part in ("training", "validation"):
        write_masks("photos", *(layout.format(part=part, kind=x) for x in ("images", "masks")))
    task, everything = task_on("pixels.onnx", augment="crop,flip"), np.arange(8)
    assert (len(task.samples), task.part_size) == (8, 4)
    seen = {task.samples.batch(everything)[1].tobytes()}
    for epoch in range(3):
        inputs, masks = task.samples.in_epoch(0, epoch).batch(everything)
        is_pure = inputs["x"].max(1) > 0.8
        assert (inputs["x"].argmax(1) == masks)[is_pure].all() and is_pure.mean() > 0.6
        seen.add(masks.tobytes())
    assert len(seen) == 4


def test_a_flip_mirrors_and_a_crop_stays_within_its_bounds():
    for name in ("a", "b"):
        write(f"photos/{name}/0.png", np.tile(np.arange(256), (256, 1)))
    samples, first = task_on("model.onnx", augment="flip").samples, np.arange(1)
    plain = samples.inputs(first)["x"]
    varied = [samples.in_epoch(0, epoch).inputs(first)["x"] for epoch in range(20)]
    assert {x.tobytes() for x in varied} == {plain.tobytes(), plain[..., ::-1].tobytes()}
    samples = task_on("model.onnx", augment="crop").samples
    rows = [samples.in_epoch(0, epoch).inputs(first)["x"][0, 0, 0] for epoch in range(20)]
    sides = [(row[5] - row[2]) * 8 / 3 for row in rows]
    assert 0.73 < min(sides) < 0.8 and 0.95 < max(sides) < 1.02


@pytest.mark.parametrize(
    ("column", "measure", "least"), [("redness", "r_squared", 0.99), ("tags", "micro_f1", 1)]
)
def test_a_table_gives_photos_numbers_or_several_labels(command, column, measure, least):
    rows = ["file_name;redness;tags", "missing.png;1.5;red"]
    for number, colour in enumerate(np.ndindex(2, 2, 2)):
        write(f"photos/{number}.png", np.zeros((8, 8, 3)) + colour * np.array(255))
        tags = ",".join(np.array(["red", "green", "blue"])[np.array(colour, bool)])
        rows.append(f"{number}.png;{colour[0] * 900 + 100.5};{tags}")
    Path("photos/metadata.csv").write_text("\n".join(rows))
    options = f"--label-column {column} --json"
    skipped = succeeded(command(f"{TRAIN} --epochs 80 --lr 0.2 --validation 0 {options}"))[
        "skipped"
    ]
    assert ["missing.png" in line for line in skipped] == [True]
    assert succeeded(command(f"evaluate tuned.onnx photos {options}"))[measure] >= least
    shown = succeeded(command("run tuned.onnx photos/6.png --json"))["images"][0]
    if column == "tags":
        assert {x["label"] for x in shown["classes"] if x["probability"] > 0.5} == {"red", "green"}
    else:
        assert shown["numbers"] == {"redness": pytest.approx(1000.5, 0.1)}


def test_a_table_finds_photos_however_their_names_are_composed(command):
    on_disk_and_listed = [
        ("cafe\u0301.png", "cafe\u0301.png"),
        ("no\xa0break.png", "no\xa0break.png"),
        ("ne\u0301e.png", "n\xe9e.png"),
        ("th\xe9.png", "the\u0301.png"),
        ("a space.png", "a\xa0space.png"),
    ]
    rows = ["file_name,label"]
    for number, (name, listed) in enumerate(on_disk_and_listed):
        write(f"photos/{name}", np.full((8, 8, 3), 40 * number))
        rows.append(f"{listed},{'ab'[number % 2]}")
    Path("photos/metadata.csv").write_text("\n".join(rows), "utf-8")
    assert succeeded(command(f"{TRAIN} --epochs 1 --validation 0 --json"))["skipped"] == []


def peak_of(data):
    tracemalloc.start()
    try:
        task = task_on("model.onnx", data)
        digest(task.samples.contents())
        task.samples.batch(np.arange(32))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_stay_on_disk(save):
    peaks = []
    for count in (4_000, 22_000):
        x = np.zeros((count, 3, 8, 8), "f") + np.arange(count, dtype="f")[:, None, None, None]
        save("data.npz", x=x, y=np.arange(count) % 5)
        peaks.append(peak_of("data.npz"))
    assert (peaks[1] - peaks[0]) / 18_000 < 32 < x[0].nbytes
    request = Request("model.onnx", Path("data.npz"), Path("data.npz"), {}, {"device": "reference"})
    samples = task_for(request).samples
    assert (samples.inputs(np.array([19_999, 3, 22_005]))["x"] == x[[19_999, 3, 5]]).all()
    assert digest(samples.contents()) == digest([np.concatenate([x, x])])


@pytest.mark.large
def test_ten_times_the_photos_take_little_more_memory():
    program = "import anydnn.cli, atexit; atexit.register(lambda: print(open(%r).read()))"
    program = f"{program % '/proc/self/status'}; anydnn.cli.main()"
    write_classes(count=1)
    peaks, written = [], 1
    for count in (1_000, 10_000, 100_000):  # The first run builds the kernels.
        for number, name in product(range(written, count // 2), ("red", "green")):
            Path(f"photos/{name}/IMG_{number:06}.png").hardlink_to(f"photos/{name}/0.png")
        written, line = count // 2, f"{TRAIN} --epochs 1 --batch-size 100"
        printed = subprocess.check_output([sys.executable, "-c", program, *line.split()], text=True)
        peaks.append(int(re.findall(r"VmHWM:\s*(\d+)", printed)[0]))
    print(f"peaks in KiB: {peaks}")
    assert peaks[2] < 1.05 * peaks[1]

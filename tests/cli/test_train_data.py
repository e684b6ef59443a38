"""What `anydnn train` takes for its classes, and what it needs unchanged to resume."""

import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from anydnn.train import checkpoint
from tests.support.onnx_helpers import by_onnxruntime, parse

COLOURS = {"red": (250, 0, 0), "grön": (0, 250, 0), "blue": (0, 0, 250)}
DECOMPOSED = unicodedata.normalize("NFD", "grön")
LABELS = json.dumps(list(COLOURS))
CHECKPOINT = Path("tuned.onnx.checkpoint.safetensors")


def save_model(scale=1.0, **metadata):
    """It already knows the colours, in their order above."""
    graph = """g (float[n, 3, 4, 5] x) => (float[n, 3] y) {
        p = GlobalAveragePool(x)  f = Flatten(p)  y = Gemm(f, w, b)
    }"""
    model = parse(graph, w=scale * np.eye(3, dtype="f"), b=np.zeros(3, "f"))
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, "model.onnx")


def write(*folders, count=2):
    for folder in map(Path, folders):
        folder.mkdir(parents=True, exist_ok=True)
        colour = COLOURS.get(unicodedata.normalize("NFC", folder.name).lower(), (9, 9, 9))
        for number in range(count):
            Image.new("RGB", (5, 4), colour).save(folder / f"{number}.png")


def write_arrays(name, labels):
    x = np.array([COLOURS[label] for label in labels], "f")[..., None, None] / 255
    np.savez(name, x=np.broadcast_to(x, (len(x), 3, 4, 5)), labels=np.array(labels))


@pytest.fixture
def train(command):
    """At a rate of 0, so that a head which is kept can be told by its weights."""
    save_model()
    return lambda line: command(f"train model.onnx -o tuned.onnx --epochs 1 --lr 0 {line}")


def counts(result):
    status, printed, errors = result
    assert status == 0, errors
    return {c["name"]: (c["training"], c["held_out"]) for c in json.loads(printed)["classes"]}


def predictions():
    """What the saved file calls red, green and blue."""
    notes = {note.key: note.value for note in onnx.load("tuned.onnx").metadata_props}
    x = np.broadcast_to(np.eye(3, dtype="f")[..., None, None], (3, 3, 4, 5))
    (scores,) = by_onnxruntime("tuned.onnx", {"x": np.ascontiguousarray(x)})
    assert len(json.loads(notes["labels"])) == scores.shape[1]
    return [json.loads(notes["labels"])[n] for n in scores.argmax(1)]


@pytest.mark.parametrize(
    ("training", "validation", "others"),
    [
        ("train", "val", []),
        ("Train", "VALID", ["Test/red"]),
        ("training", "validation", ["unlabelled"]),
        ("train", "dev", ["__MACOSX/train/red", ".cache/red"]),
        ("train", "test", []),
        ("archive/data/train", "archive/data/val", ["__MACOSX/archive"]),
        ("seg_train/seg_train", "seg_test/seg_test", ["seg_pred/seg_pred"]),
        ("TrainingSet", "val2017", ["TrainingSet"]),
    ],
)
def test_a_split_is_validated_on_its_own_part(train, training, validation, others):
    write(*(f"photos/{training}/{name}" for name in COLOURS), count=3)
    write(f"photos/{validation}/{DECOMPOSED}", f"photos/{validation}/Red")
    write(*(f"photos/{other}" for other in others), count=1)
    assert counts(train("photos --json")) == {"blue": (3, 0), "grön": (3, 2), "red": (3, 2)}


@pytest.mark.parametrize("others", [[], ["test"], ["test/unknown"]], ids=str)
def test_a_share_is_held_out_where_no_other_part_has_labels(train, others):
    write("photos/train/red", "photos/train/blue", *(f"photos/{other}" for other in others))
    found = counts(train("photos --json"))
    assert (list(found), np.sum(list(found.values()), 0).tolist()) == (["blue", "red"], [3, 1])


@pytest.mark.parametrize(
    "folders",
    [
        ["car", "test", "train"],
        ["car/new", "car/old", "train/diesel", "train/steam"],
        ["test_negative", "test_positive"],
        ["invalid", "valid"],
    ],
    ids=str,
)
def test_a_class_may_be_named_like_a_part(train, folders):
    write(*(f"photos/{folder}" for folder in folders))
    assert set(counts(train("photos --json"))) == {Path(folder).parts[0] for folder in folders}


def test_validation_may_name_a_folder_and_each_class_is_printed(train):
    save_model(labels=LABELS)
    write(*(f"photos/{part}/{name}" for part in ("train", "val") for name in COLOURS))
    write("other/blue", count=5)
    status, printed, errors = train("photos --validation other")
    assert status == 0
    for line in ("red: 2 (0 held out)", "blue: 2 (5 held out)", "on other", "accuracy 1\n"):
        assert line in errors + printed
    assert set(counts(train("photos --validation 0 --json")).values()) == {(2, 0)}


@pytest.mark.parametrize(
    ("folders", "options", "cause"),
    [
        (["train", "val"], "", "is split into train, val, which are no classes"),
        (["train_images", "test_images"], "", "which are no classes"),
        (["val/red", "val/blue", "test/red"], "", "photos/train must hold a folder"),
        (["train/red", "train/blue", "val/eel"], "", "val has the class 'eel', which the train"),
        (["train/red", "train/blue", "val"], "", "val cannot validate"),
        (["train/red", "train/blue", "holdout/red"], "", "may be a class beside holdout"),
        (["red", "blue", "out/red"], "--validation photos/out", "all of photos is trained on"),
        (["red", "blue", "val/red"], "", "val holds the classes that lie beside it"),
        (["red", "blue"], "--validation absent", "no folder and no file"),
        (["red", "eel"], "--keep-head", "it has no class 'eel', only 'red', 'grön', 'blue'"),
        (["red", "blue"], "-o photos/red/0.png", "is an input too"),
    ],
)
def test_data_that_leaves_doubt_gets_the_cause(train, folders, options, cause):
    save_model(labels=LABELS)
    write(*(f"photos/{folder}" for folder in folders))
    status, _, errors = train(f"photos {options}")
    assert status == 1
    assert cause in errors


@pytest.mark.parametrize("source", ["labels", "names", "config.json"])
@pytest.mark.parametrize(
    ("folders", "options"),
    [
        (list(COLOURS), ""),
        (["Blue", DECOMPOSED, "RED"], ""),
        (["blue", "grön"], "--keep-head"),
        (["1", "2"], "--keep-head"),
    ],
    ids=str,
)
def test_folders_take_the_numbers_of_the_models_labels(train, source, folders, options):
    if source == "config.json":
        Path(source).write_text(json.dumps({"id2label": dict(enumerate(COLOURS))}))
    else:
        save_model(**{source: LABELS if source == "labels" else repr(dict(enumerate(COLOURS)))})
    write(*(f"photos/{folder}" for folder in folders))
    status, printed, errors = train(f"photos {options} --validation 0.5 --json")
    assert status == 0, errors
    assert predictions() == list(COLOURS)
    if not folders[0].isdecimal():
        assert json.loads(printed)["history"][0]["validation_accuracy"] == 1


def test_other_classes_get_a_new_head_and_leave_no_old_name(train):
    save_model(names=repr(dict(enumerate(COLOURS))))
    write("photos/red", "photos/blue")
    assert "a new head, for 2 classes" in train("photos --lr 0.3 --epochs 30 --validation 0")[2]
    assert predictions()[::2] == ["red", "blue"]
    notes = {note.key: note.value for note in onnx.load("tuned.onnx").metadata_props}
    assert notes["names"] == "{0: 'blue', 1: 'red'}"


def test_a_kept_head_without_labels_gets_a_name_for_each_class(train):
    write("photos/a", "photos/b")
    assert train("photos --keep-head")[0] == 0
    assert predictions() == ["a", "b", "class 2"]


def test_arrays_may_name_their_classes(train):
    save_model(labels=LABELS)
    write_arrays("data.npz", ["blue", "red", "grön", "red"])
    write_arrays("held.npz", ["red", "grön"])
    result = train("data.npz --validation held.npz --json")
    assert counts(result) == {"red": (2, 1), "grön": (1, 1), "blue": (1, 0)}
    assert json.loads(result[1])["history"][0]["validation_accuracy"] == 1
    assert predictions() == list(COLOURS)


@pytest.fixture
def stopped(train, monkeypatch):
    """Runs a command up to its first checkpoint."""

    def stopped(line):
        write_checkpoint = checkpoint.write

        def write_and_stop(*arguments):
            write_checkpoint(*arguments)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(checkpoint, "write", write_and_stop)
            assert train(line)[0] == 130

    return stopped


def change_one_number():
    arrays = dict(np.load("data.npz"))
    arrays["x"][2, 1, 1, 1] += 1
    np.savez("data.npz", **arrays)


@pytest.mark.parametrize(
    ("data", "change", "cause"),
    [
        ("data.npz", change_one_number, "the samples changed"),
        ("photos", lambda: shutil.copy("photos/red/0.png", "photos/grön/1.png"), "the samples"),
        ("photos", lambda: Path("photos/red").rename("photos/rose"), "the labels changed"),
        ("photos", lambda: save_model(2.0), "the source model changed"),
        ("photos", "--stretch", "the preprocessing changed"),
        ("photos", "--keep-head", "--keep-head changed"),
        ("photos", "--validation 0.5", "validation was 0.1, not 0.5"),
    ],
)
def test_a_run_resumes_only_as_it_began(train, stopped, data, change, cause):
    write(*(f"photos/{name}" for name in COLOURS))
    write_arrays("data.npz", [*COLOURS] * 2)
    stopped(data)
    before = CHECKPOINT.read_bytes()
    options = change if isinstance(change, str) else ""
    if not options:
        change()
    status, _, errors = train(f"{data} --resume {options}")
    assert (status, CHECKPOINT.read_bytes()) == (1, before)
    assert cause in errors


def test_data_may_move_before_a_run_resumes(train, stopped):
    write(*(f"photos/{part}/{name}" for part in ("train", "val") for name in COLOURS))
    stopped("photos --epochs 2")
    shutil.copytree("photos", "copy")
    status, _, errors = train("copy --epochs 2 --resume")
    assert (status, "Resuming after 1 epochs" in errors) == (0, True)


def test_a_run_that_numbered_its_classes_by_order_goes_on_so(train, stopped):
    """Its checkpoint notes only the recipe, the precision and a short fingerprint of the data."""
    write("photos/blue", f"photos/{DECOMPOSED}", "photos/red")
    recipe = "photos --keep-head --epochs 30 --lr 0.3"
    save_model(labels=LABELS)
    stopped(recipe)
    arrays, progress = checkpoint.read(CHECKPOINT)
    progress.notes = {
        "epochs": "30",
        "batch_size": "32",
        "lr": "0.3",
        "optimizer": "adamw",
        "seed": "0",
        "schedule": "cosine",
        "validation": "0.1",
        "loss": "cross_entropy",
        "accumulate": "1",
        **dict.fromkeys(("weight_decay", "lora", "trainable", "clip_norm", "precision"), "None"),
        "keep_head": "True",
        "batch_norm": "train",
        "data": "6 samples, 2b7f4f474d9f",
    }
    checkpoint.write(CHECKPOINT, arrays, progress, (), checkpoint.Frozen())
    stopped(f"{recipe} --resume")
    status, printed, errors = train(f"{recipe} --resume --json")
    assert status == 0, errors
    assert json.loads(printed)["labels"] == ["blue", DECOMPOSED, "red"]
    assert predictions() == ["red", DECOMPOSED, "blue"]

"""Every writer respects a file's permissions and links."""

import os
import stat

import numpy as np
import pytest

import anydnn
from anydnn.cli import main
from anydnn.network.tuning_file import TuningFile
from tests.support.train_helpers import assert_weights, batch_of, load, perceptron


def export(path, device):
    t = anydnn.Topology()
    t.output("y", t.input("x", (2,)) + 1)
    anydnn.onnx.export(t, path)


WRITERS = {
    "model": lambda path, device: load(perceptron(), device).save(path),
    "export": export,
    "checkpoint": lambda path, device: anydnn.Trainer(load(perceptron(), device)).save(path),
    "tuning file": lambda path, device: TuningFile(device, path).add({}),
}
OLD = b'{"format": 1, "device": "", "results": {}}'
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


def old_file(path, mode):
    path.write_bytes(OLD)
    path.chmod(mode)
    return path


@each_writer
def test_a_read_only_file_is_refused_also_through_a_link(write, device, tmp_path):
    path, link = old_file(tmp_path / "old", 0o444), tmp_path / "link"
    link.symlink_to("old")
    for name in (path, link):
        with pytest.raises(anydnn.InputError, match="cannot be written: it is read-only"):
            write(name, device)
    assert (path.read_bytes(), sorted(tmp_path.iterdir())) == (OLD, [link, path])


@each_writer
def test_a_link_stays_and_its_file_keeps_its_mode_and_owner(write, device, tmp_path):
    (tmp_path / "store").mkdir()
    path, link = old_file(tmp_path / "store" / "old", 0o604), tmp_path / "link"
    if os.geteuid() == 0:
        os.chown(path, 1234, 4321)
    before = path.stat()
    link.symlink_to(path)
    write(link, device)
    after = path.stat()
    assert link.is_symlink() and path.read_bytes() != OLD
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, *before[4:6])


def test_a_link_to_nothing_makes_its_file_and_a_loop_is_refused(tmp_path):
    (tmp_path / "link").symlink_to("new")
    (tmp_path / "loop").symlink_to("loop")
    load(perceptron(), "reference").save(tmp_path / "link")
    assert_weights(
        load(tmp_path / "new", "reference").weights, load(perceptron(), "reference").weights, 0
    )
    with pytest.raises(anydnn.InputError, match="loop cannot be written"):
        load(perceptron(), "reference").save(tmp_path / "loop")


def test_external_data_is_as_private_and_as_protected_as_its_model(tmp_path, monkeypatch):
    monkeypatch.setattr("anydnn.onnx.exporting.saving._LARGEST_INLINE", 0)
    monkeypatch.setattr("anydnn.onnx.exporting.saving._SMALLEST_EXTERNAL", 0)
    model, path = load(perceptron(), "reference"), old_file(tmp_path / "model.onnx", 0o600)
    model.save(path)
    (data,) = tmp_path.glob("*.data")
    assert stat.S_IMODE(data.stat().st_mode) == 0o600
    data.chmod(0o444)
    with pytest.raises(anydnn.InputError, match=r"\.data cannot be written: it is read-only"):
        model.save(path)
    assert sorted(tmp_path.iterdir()) == [path, data]


@pytest.mark.parametrize("name", ["tuned.onnx", "tuned.onnx.curves.svg"])
def test_the_command_refuses_before_it_trains(name, device, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(anydnn.Trainer, "step")
    load(perceptron(), "reference").save("model.onnx")
    np.savez("data.npz", **dict(zip(("x", "labels"), batch_of(20), strict=True)))
    old_file(tmp_path / name, 0o444)
    with pytest.raises(SystemExit):
        main(["train", "model.onnx", "data.npz", "-o", "tuned.onnx"])
    assert f"{name} cannot be written: it is read-only" in capsys.readouterr().err

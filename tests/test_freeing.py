"""Ctrl-C is lost in a finaliser that is written in Python, so freeing must run none."""

import gc
import inspect
import sys
import time
from contextlib import contextmanager

import numpy as np
import onnx
import pytest

import anydnn
from anydnn.freeing import WeakValues, finaliser
from anydnn.runtime import api
from tests.support import noise
from tests.support.onnx_helpers import parse
from tests.support.toy_decoders import toy_folder
from tests.support.train_helpers import batch_of, perceptron


def python_run_by_freeing(held):
    """Empties the list, and gives the functions that were entered meanwhile."""
    entered, before = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    held.clear()
    gc.collect()
    sys.setprofile(before)
    # A generator that is closed leaves its frame at once, and handles no signal on the way.
    return [code.co_qualname for code in entered if not code.co_flags & inspect.CO_GENERATOR]


@contextmanager
def holding():
    """What is put in the list has to go with no Python."""
    gc.collect()
    yield (held := [])
    assert python_run_by_freeing(held) == []


def test_a_finaliser_in_python_is_seen():
    class Noisy:
        def __del__(self):
            pass

    assert len(python_run_by_freeing([Noisy()])) == 1


def test_a_model_releases_its_kernels(device, tmp_path, monkeypatch):
    graph = "g (int64[N] at) => (float[N, 70] y) { r = Gather(table, at)  y = MatMul(r, w) }"
    proto, path = parse(graph, table=noise(9, 64), w=noise(64, 70)), tmp_path / "model.onnx"
    onnx.save(proto, path, save_as_external_data=True)
    released = []
    monkeypatch.setattr(api.library(), "clReleaseKernel", released.append)
    with holding() as held:
        held.append(anydnn.load(path, device=device))
        held.append(held[0](anydnn.to_device(np.array([3, 1]), device)))
        launches, _ = held[0].stats.kernels, released.clear()
    assert len(set(released)) >= launches > 0


def test_a_trainer_takes_its_variables_along(device):
    model = anydnn.load(perceptron(), device=device)
    with holding() as held:
        held.append(anydnn.Trainer(model, "cross_entropy", anydnn.Adam()))
        float(held[0].step(*batch_of(4)))
        own = set(held[0]._state.names.values())
        assert own and own < set(model.store.names)
    assert own.isdisjoint(model.store.names)


def test_a_generator_ends_its_templates_process(tmp_path):
    with holding() as held:
        held.append(anydnn.Generator(toy_folder(tmp_path), device="reference"))
        held[0].generate([{"role": "user", "content": "hello"}], max_tokens=1)
        (process,) = [worker._process for worker in held[0].chat_template._idle]
    deadline = time.monotonic() + 60
    while process.returncode is None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert process.returncode is not None


def test_a_value_whose_address_was_taken(device):
    with holding() as held:
        held.append(anydnn.OrtValue.ortvalue_from_numpy(noise(3), "gpu"))
        assert held[0].data_ptr()


@pytest.mark.filterwarnings("error")
def test_a_file_in_a_cycle_is_closed_and_not_left_to_warn(tmp_path):
    with holding() as held:
        file = (tmp_path / "file").open("wb")
        held.append([file, finaliser(file.close)])
        held[0].append(held[0])
        del file


def test_weak_values_forget_the_dead():
    values, kept = WeakValues(), np.zeros(1)
    values["kept"] = kept
    for _ in range(1000):
        values.add(np.zeros(1))
    assert values.get("kept") is kept and values.get(0) is None
    assert len(values) == 1 and len(values._entries) < 10

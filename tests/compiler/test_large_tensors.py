"""Weights that no buffer of the device can hold."""

from dataclasses import replace

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.runtime.opencl import OpenCLDevice
from tests.support import Case, error, noise, smallest_target, train_helpers
from tests.support.onnx_helpers import by_onnxruntime, parse
from tests.support.packed_products import Quantised

WORDS, WIDTH = 3001, 40


@pytest.fixture
def cramped(device):
    return OpenCLDevice(device._listing, replace(device.target, max_buffer_bytes=2**18))


def language_model(is_tied, words=WORDS, width=WIDTH):
    weights = {"table": noise(words, width) / 4, "mix": noise(width, width) / 8}
    weights |= {} if is_tied else {"head": noise(width, words) / 4}
    head = "head = Transpose(table)" * is_tied
    graph = f"""g (int64[N] ids) => (float[N, {words}] logits) {{
        x = Gather(table, ids)  p = MatMul(x, mix)  h = Tanh(p)  {head}  logits = MatMul(h, head)
    }}"""
    return parse(graph, **weights)


def ids_at_the_seams(words):
    return np.array([0, 767, 768, 769, 1536, words - 1, -1, -words, 768])


@pytest.mark.parametrize(("is_tied", "precision"), [(True, None), (False, "float16")])
def test_a_table_and_a_head_run(cramped, is_tied, precision):
    proto, ids = language_model(is_tied), ids_at_the_seams(WORDS)
    model = anydnn.load(proto, device=cramped, precision=precision)
    for feed in ({"ids": ids}, {"ids": ids[:2]}):
        assert error(model(**feed), by_onnxruntime(proto, feed)[0]) < (2e-3 if precision else 1e-6)
    with pytest.raises(anydnn.InputError, match="out of range"):
        model(np.array([1, WORDS]))


def test_each_way_of_reading_one(cramped):
    case, table, x = Case(), noise(WORDS, WIDTH), noise(3, WORDS)
    value, ids = case.topology.variable("table", table), np.array([[1, 39], [0, 7]])
    case.expect(case.input(x) @ value, x.astype(float) @ table)
    case.expect(ops.take(value, case.input(ids[0]), 1), table[:, ids[0]], 0)
    case.expect(ops.max(value * case.input(x[0, :WIDTH]), 1), (table * x[0, :WIDTH]).max(1), 0)
    case.expect(ops.sum(value + case.input(x[0, :1]), 0), (table + x[0, :1]).sum(0, float))
    packed = Quantised(256, 2304)
    case.expect(packed.times(case.input(x[:, :256])), x[:, :256] @ packed.numbers)
    case.check(device=cramped)


def steps_alike(proto, words, device, tmp_path, **options):
    models = [anydnn.load(proto, device=x) for x in (device, "reference")]
    ids = ids_at_the_seams(words)
    labels = ids[::-1] % words
    for number, model in enumerate(models):
        trainer = anydnn.Trainer(model, optimizer=anydnn.SGD(0.1, momentum=0.9), **options)
        for _ in range(2):
            trainer.step(ids, labels)
        trainer.save(path := tmp_path / f"{number}.safetensors")
        trainer.step(ids[::-1].copy(), labels)
        trainer.restore(path)
        for _ in range(2):
            trainer.step(ids, labels)
    ours, wanted = (
        {n: model.read(n) for n in model.store.names if "trainer" not in n} for model in models
    )
    train_helpers.assert_weights(ours, wanted, 1e-5)
    assert error(ours["table"][768], noise(*ours["table"].shape)[768] / 4) > 1e-3
    train_helpers.assert_saved_file_agrees(models[0], tmp_path / "tuned.onnx", {"ids": ids}, 1e-4)


@pytest.mark.parametrize(
    ("is_tied", "options"), [(False, {}), (True, {"clip_norm": 1.0, "accumulate": 2})]
)
def test_they_train_and_are_restored_and_saved(cramped, is_tied, options, tmp_path):
    steps_alike(language_model(is_tied), WORDS, cramped, tmp_path, **options)


@pytest.mark.large
def test_a_table_beyond_the_smallest_tested_buffer(device, tmp_path):
    smallest = OpenCLDevice(device._listing, smallest_target(device.target))
    assert smallest.target.max_buffer_bytes < 4 * 70_000 * 512
    steps_alike(language_model(True, 70_000, 512), 70_000, smallest, tmp_path)

"""Programs on disk. Each `load` here knows no more of an earlier one than a later process would."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import anydnn
from anydnn import SGD, Adam, AdamW, Trainer, ops
from anydnn.network import shelf
from anydnn.network.keys import digest_of
from anydnn.network.store import WeightStore
from anydnn.network.tuning_file import Result, TuningFile
from anydnn.onnx import registry
from anydnn.onnx.importing.keys import _parts
from tests.support.onnx_helpers import by_onnxruntime, ints, normal, parse
from tests.support.train_helpers import (
    assert_weights,
    batch_of,
    convnet,
    load,
    perceptron,
    with_constant_nodes,
)

X = normal(2, 5)


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path, cached_programs):
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def planned(proto, feeds, device, source=None, **options):
    """How many programs a fresh model plans for these calls, whose results must be right."""
    model = load(source or proto, device, **options)
    for feed in feeds:
        for got, wanted in zip(model.run(feed).values(), by_onnxruntime(proto, feed), strict=True):
            assert got.shape == wanted.shape
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
    return model.stats.compilations


def rows(*counts):
    return [{"x": normal(count, 5)} for count in counts]


def graph(text, **initializers):
    return parse(f"g (float[2, 5] x) => (float[] y) {{ {text} }}", **initializers)


def with_constant(text, **constants):
    return with_constant_nodes(graph(text, **constants))


def _table(number):
    table = np.zeros(5000, np.int64)
    table[4321] = number
    return table


def _factors(number):
    return np.float32([1, 2, number])


def _attention(number):
    text = """t = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, t)  scaled = Mul(s, scale)
        p = Softmax(scaled)  y = MatMul(p, x)"""
    text = f"r = Unsqueeze(x, zero) {text.replace('(x', '(r').replace('x)', 'r)')}"
    return graph(text, zero=ints(0), scale=np.float32(number))


# Each gives files of one size, which must not share a program.
FOLDED = {
    "a single number": (lambda n: graph("y = Mul(x, k)", k=np.float32(n)), 2, 3),
    "the sign of a zero": (lambda n: graph("y = Div(x, k)", k=np.float32(n)), 0.0, -0.0),
    "indices": (lambda n: graph("y = Gather<axis = 1>(x, k)", k=ints(n, 0)), 1, 2),
    "an attribute": (lambda n: graph(f"y = LeakyRelu<alpha = {n}>(x)"), 0.25, 0.5),
    "an operator": (lambda n: graph(f"y = {n}(x)"), "Sin", "Cos"),
    "a Constant node": (lambda n: with_constant("y = Add(x, k)", k=n * normal(5)), 1, 2),
    "attention's scale": (_attention, 0.5, 0.25),
    "a parameter that is a weight": (
        lambda n: graph('y = Resize(x, "", k)', k=np.float32([1, n])),
        2,
        3,
    ),
    "a parameter from a large table": (
        lambda n: graph(
            "k = Gather(table, at)  y = CumSum(x, k)", table=_table(n), at=np.int64(4321)
        ),
        0,
        1,
    ),
    "a factor that cannot be folded": (
        lambda n: graph("p = MatMul(x, w)  y = Mul(p, k)", w=normal(5, 3), k=_factors(n)),
        3,
        np.inf,
    ),
    "a branch's weight": (
        lambda n: graph(
            f"""c = Constant<value = bool {{1}}>()  y = If(c) <
            then_branch = a () => (float[] t) <float[1] k = {{{n}}}> {{ t = Add(x, k) }},
            else_branch = b () => (float[] e) {{ e = Neg(x) }}>"""
        ),
        1,
        2,
    ),
}


@pytest.mark.parametrize("case", FOLDED)
def test_another_number_under_the_same_path_size_and_time(case, device, tmp_path):
    (make, *numbers), path, counts = FOLDED[case], tmp_path / "model.onnx", []
    for number in numbers * 2:
        path.write_bytes((proto := make(number)).SerializeToString())
        os.utime(path, (1e9, 1e9))
        counts.append(planned(proto, [{"x": X}], device, path))
    assert counts[0] == 1
    assert counts[2:] == [0, 0]


def _quantised(seed):
    codes = np.random.default_rng(seed).integers(-99, 99, (5, 1000)).astype(np.int8)
    return graph("w = Cast<to = 1>(codes)  y = MatMul(x, w)", codes=codes)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: perceptron(w1=n * normal(5, 7), b2=n * normal(3)),
        lambda n: with_constant("y = MatMul(x, w)", w=n * normal(5, 1000)),
        _quantised,
    ],
)
def test_other_weights_reuse_the_program(make, device):
    assert [planned(make(n), [{"x": X}], device) for n in (1, 2)] == [1, 0]


def test_large_constants_that_have_no_name_lie_beside_the_program(device, folder):
    def twice(n):
        w = n * normal(5, 1000)
        return with_constant("p = MatMul(x, a)  q = MatMul(x, b)  y = Mul(p, q)", a=w, b=w)

    assert [planned(twice(n), [{"x": X}], device) for n in (1, 2, 1)] == [1, 1, 0]
    for path in folder.glob("programs/*/*"):
        if path.stat().st_size == 32 + 20_000:
            path.unlink()
    assert [planned(twice(1), [{"x": X}], device) for _ in range(2)] == [1, 0]


def test_a_later_model_starts_from_the_programs_that_an_earlier_ended_with(device):
    assert planned(perceptron(), rows(2, 3, 4), device) == 2
    assert planned(perceptron(), rows(2, 3, 4), device) == 0
    assert planned(perceptron(), rows(9, 1, 2, 6), device) == 0
    # Whoever names a size gets the program that is made for it.
    assert planned(perceptron(), rows(9), device, shapes={"x": (9, 5)}) == 1
    assert planned(perceptron(), rows(8), device, exact_shapes=True) == 1


def test_a_large_exact_program_gives_way_to_the_symbolic_one(device, monkeypatch):
    def programs_bound(**options):
        model = load(perceptron(), device, **options)
        for feed in rows(2, 3):
            model.run(feed)
        return model.runner.programs.bound

    assert [programs_bound(), programs_bound()] == [2, 2]
    monkeypatch.setattr(shelf, "_MOST_QUICK_SECONDS", 0)
    assert [programs_bound(), programs_bound(shapes={"x": (2, 5)})] == [1, 2]


def test_a_program_whose_guard_fails_is_not_borrowed(device):
    text = "g (float[N] x) => (int64[] y) { s = Squeeze(x)  y = Shape(s) }"
    for sizes in ((2, 3), (1, 4), (5, 1)):
        planned(parse(text), [{"x": normal(size)} for size in sizes], device)


def test_programs_for_values_of_inputs_are_told_apart(device):
    proto = parse("g (float[2, 5] x, int64 axis) => (float[] y) { y = CumSum(x, axis) }")
    feeds = [{"x": X, "axis": np.array(axis)} for axis in (0, 1)]
    assert [planned(proto, x, device) for x in (feeds[:1], feeds[1:], feeds, feeds[::-1])] == [
        *(1, 1, 0, 0)
    ]


def test_write_and_replace_head(device):
    proto = graph("k = Cast<to = 7>(weight)  y = Tile(x, k)", weight=np.float32([1, 2]))
    assert planned(proto, [{"x": X}], device) == 1
    model = load(proto, device)
    assert model(X).shape == (2, 10)
    model.write("weight", [3, 1])
    assert np.array_equal(model(X), np.tile(X, (3, 1)))
    assert planned(proto, [{"x": X}], device) == 0

    load(perceptron(), device)(X)
    (model := load(perceptron(), device)).replace_head(4)
    assert model(X).shape == (2, 4)


def test_a_cached_model_draws_new_random_numbers(device):
    models = [load(graph("y = RandomNormalLike(x)"), device) for _ in range(2)]
    assert len({model(X).tobytes() for model in models * 2}) == 4
    assert [model.stats.compilations for model in models] == [1, 0]


def test_options_tuning_target_and_driver_are_in_the_key(device, monkeypatch, tmp_path):
    def count(**options):
        model = load(perceptron(), device, **options)
        model(X)
        return model.stats.compilations

    assert count() == 1
    for options in ({"optimize": False}, {"precision": "float16"}, {"outputs": ["Tanh:2"]}):
        assert (count(**options), count(**options)) == (1, 0)
    for path in (None, tmp_path / "tuned.json"):
        for kernel in ("one", "another"):
            TuningFile(device, path).add({str(path): Result(kernel, {}, 1.0, 2.0, "")})
            assert (count(tuning_file=path), count(tuning_file=path)) == (1, 0)
    monkeypatch.setattr(device, "driver", f"{device.driver}.1")
    assert count() == 1
    monkeypatch.setattr(device, "target", device.target.portable())
    assert count() == 1


def test_inspection_needs_no_planning(device, tmp_path):
    first, later = (load(perceptron(), device, debug=True, profile=True) for _ in range(2))
    assert np.array_equal(first(X), later(X))
    assert later.stats.compilations == 0
    assert (first.describe(), first.plan()) == (later.describe(), later.plan())
    assert [x["nodes"] for x in first.profile()] == [x["nodes"] for x in later.profile()]
    np.testing.assert_equal(first.values(), later.values())
    for _ in range(2):
        load(perceptron(), device, dump_dir=tmp_path / "dump")(X)
        shutil.rmtree(tmp_path / "dump")


def test_a_users_converter_is_never_cached(device, monkeypatch):
    monkeypatch.setitem(registry.CONVERTERS, ("", "Sin"), registry.CONVERTERS["", "Sin"])
    proto = graph("y = Sin(x)")
    assert planned(proto, [{"x": X}], device) == 1
    for factor in (2.0, 3.0):
        registry.converts("Sin")(lambda x, factor=factor: x * factor)
        assert np.array_equal(load(proto, device)(X), X * factor)


def test_every_converter_of_ours_has_a_key():
    own = [x for x in registry.CONVERTERS.values() if x.function.__module__.startswith("anydnn.")]
    keys = {digest_of(x, lambda thing: _parts(WeightStore(), thing)) for x in own}
    assert len(keys) == len(own) > 150


@pytest.mark.parametrize("damage", ["cut", "flipped", "swapped", "folders"])
def test_a_damaged_cache_costs_only_time(damage, device, folder):
    protos = graph("y = Sin(x)"), graph("y = Cos(x)")
    assert [planned(proto, [{"x": X}], device) for proto in protos] == [1, 1]
    paths = sorted(folder.glob("programs/*/*"), key=lambda path: path.stat().st_size)
    contents = [path.read_bytes() for path in paths]
    for number, (path, own) in enumerate(zip(paths, contents, strict=True)):
        path.unlink()
        if damage == "folders":
            path.mkdir()
        else:
            spoiled = {"cut": own[:-9], "flipped": own[:-1] + b"?", "swapped": contents[number ^ 1]}
            path.write_bytes(spoiled[damage])
    assert [planned(proto, [{"x": X}], device) for proto in protos] == [1, 1]
    assert planned(protos[0], [{"x": X}], device) == (damage == "folders")


def test_nothing_is_kept_once_the_source_has_changed_under_the_process(device, monkeypatch):
    monkeypatch.setattr(shelf, "source_digest", lambda: "upgraded")
    assert [planned(perceptron(), rows(2), device) for _ in range(2)] == [1, 1]


LATER = """
import sys, anydnn, numpy
model = anydnn.load(sys.argv[1], device=int(sys.argv[2]))
y = model(numpy.full((2, 5), 4, "float32"))
heavy = "anydnn.compiler", "anydnn.kernels.selector", "anydnn.kernels.template"
print(y[0, 0], model.stats.compilations, model.stats.builds, any(map(sys.modules.get, heavy)))
"""


def test_a_later_process_imports_no_compiler_until_the_source_changes(device, tmp_path):
    package = shutil.copytree(Path(anydnn.__file__).parent, tmp_path / "anydnn")
    onnx.save(graph("y = Sqrt(x)"), path := tmp_path / "model.onnx")

    def process():
        command = [sys.executable, "-B", "-c", LATER, path, str(anydnn.devices().index(device))]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
        return subprocess.check_output(command, env=environment, text=True).split()

    assert [process(), process()] == [["2.0", "1", "1", "True"], ["2.0", "0", "0", "False"]]
    status = (source := package / "expr" / "functions.py").stat()
    source.write_bytes(source.read_bytes().replace(b'_builtin("sqrt"', b'_builtin("fabs"'))
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    shutil.rmtree(source.parent / "__pycache__", ignore_errors=True)
    assert process() == ["4.0", "1", "1", "True"]


def trained(device, proto=None, sizes=(4,), shape=(5,), **options):
    """The programs planned, and the weights after a step on each size."""
    trainer = Trainer(model := load(proto or perceptron(), device), **options)
    for size in sizes:
        trainer.step(*batch_of(size, shape))
    return trainer.stats.compilations, model.weights


class Halving(SGD):
    def rule(self, lr, step):
        return super().rule(lr * 0.5, step)


def test_a_trainers_choices_are_in_the_key(device):
    choices = [
        {"optimizer": SGD(0.1)},
        {"optimizer": SGD(0.1), "clip_norm": 0.01},
        {"optimizer": SGD(0.1), "trainable": "w*"},
        {"optimizer": SGD(0.1), "lora": 2},
        {"optimizer": Adam(0.1, weight_decay=0.5)},
        {"optimizer": AdamW(0.1, weight_decay=0.5)},
    ]
    first, later = ([trained(device, **x) for x in choices] for _ in range(2))
    assert [count for count, _ in first + later] == [1] * len(choices) + [0] * len(choices)
    np.testing.assert_equal([x for _, x in first], [x for _, x in later])

    count, scheduled = trained(device, optimizer=SGD(lambda step: 0.05))
    assert count == 0
    assert not np.array_equal(scheduled["w1"], first[0][1]["w1"])
    for _ in range(2):
        count, halved = trained(device, optimizer=Halving(0.1))
        assert count == 1
        assert_weights(halved, scheduled)
    for factor in (1.0, 0.5):

        def loss(outputs, labels, factor=factor):
            return ops.cross_entropy(outputs["y"], labels) * factor

        _, weights = trained(device, optimizer=SGD(0.1), loss=loss)
        assert_weights(weights, first[0][1] if factor == 1 else scheduled)


def test_batch_norm_is_in_a_trainers_key(device):
    results = [
        trained(device, convnet(), shape=(3, 6, 5), batch_norm=choice)
        for choice in ("train", "frozen") * 2
    ]
    assert [count for count, _ in results] == [1, 1, 0, 0]
    np.testing.assert_equal([x for _, x in results[:2]], [x for _, x in results[2:]])


def test_the_cache_has_no_say_in_which_kernels_a_step_meets(device):
    counts = [trained(device, sizes=x)[0] for x in ((4, 3), (4, 3, 2), (5,), (4, 6))]
    assert counts == [2, 0, 1, 1]

"""A step that meets a number which is not finite changes nothing, and says so."""

import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import anydnn
from anydnn import SGD, Adam, AdamW, Trainer, ops
from anydnn.train import checks
from tests.support.mpi import mpiexec
from tests.support.onnx_helpers import parse
from tests.support.steep_loss import IMAGE, batch, steep
from tests.support.train_helpers import assert_weights, batch_of, convnet, draws, load, perceptron


def everything(trainer, folder):
    trainer.save(folder / "state.safetensors")
    progress = trainer.progress
    counts = {"counts": np.array([progress.steps, progress.gathered])}
    return load_file(folder / "state.safetensors") | trainer.model.weights | counts


def falling(step):
    return 0.1 / (1 + step)


OPTIONS = {
    "sgd": {"optimizer": SGD(falling, 0.9)},
    "adam in bfloat16": {"optimizer": Adam(falling), "precision": "bfloat16"},
    "adamw with clip_norm": {"optimizer": AdamW(falling), "clip_norm": 1.0},
    "lora": {"optimizer": Adam(falling), "lora": 2},
    "first of two batches": {"optimizer": Adam(falling), "accumulate": 2},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_gradient_that_is_not_finite_changes_nothing(options, device, tmp_path):
    trainer, twin = (Trainer(load(convnet(), device), steep, **options) for _ in range(2))
    for seed in range(5):
        if seed in (2, 3):  # With two batches to a step, first one and then the other is bad.
            before = everything(trainer, tmp_path)
            with pytest.raises(anydnn.InputError, match="the gradient is not finite"):
                float(trainer.step(*batch(is_bad=True)))
            assert_weights(everything(trainer, tmp_path), before, 0)
        assert float(trainer.step(*batch(seed=seed))) == float(twin.step(*batch(seed=seed)))
    assert_weights(everything(trainer, tmp_path), everything(twin, tmp_path), 0)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_steps_queued_behind_a_fault_are_not_counted(accumulate, device, tmp_path):
    trainer = Trainer(load(perceptron(), device), steep, Adam(falling), accumulate=accumulate)
    for _ in range(3):
        trainer.step(*batch(shape=(5,)))
    before = everything(trainer, tmp_path)
    for is_bad in (True, False, False, False):
        trainer.step(*batch(is_bad, shape=(5,)))
    with pytest.raises(anydnn.InputError, match="the gradient is not finite"):
        trainer.model.save(tmp_path / "tuned.onnx")
    assert_weights(everything(trainer, tmp_path), before, 0)


def wide_network(device, kind):
    """Its weight is far larger than what its gradient is made from."""
    t, noise = anydnn.Topology(), draws()
    bias = t.variable("bias", noise(3))
    if kind == "embedding":
        ids = ops.cast(abs(t.input("x", (4, 5))) * 10, np.int64)
        hidden = ops.sum(ops.take(t.variable("w", noise(2300, 29)), ids, 0), 1)
    elif kind == "convolution":
        x = t.input("x", (4, 90, 3, 2))
        hidden = ops.convolution(x, t.variable("w", noise(83, 90, 3, 3) / 30), padding=1)
        hidden = ops.mean(hidden, (2, 3))
    else:
        hidden = t.input("x", (4, 5 * 47)) @ t.variable("w", noise(5 * 47, 301) / 15)
    t.output("y", hidden[:, :3] + bias)
    return anydnn.Network(t, device=device)


@pytest.mark.parametrize("kind", ["product", "convolution", "embedding"])
def test_a_large_gradient_is_checked_by_its_factors_and_never_stored(kind, device, monkeypatch):
    monkeypatch.setattr(checks, "worth_bounding", lambda kind: 2**16)
    network, twin = wide_network(device, kind), wide_network("reference", kind)
    trainer, shape = Trainer(network, steep, SGD(0.1, 0.9), trainable="w"), network.inputs[0].shape
    before = network.read("w")
    with pytest.raises(anydnn.InputError, match="the gradient is not finite"):
        float(trainer.step(*batch(True, shape=shape[1:])))
    np.testing.assert_array_equal(network.read("w"), before)
    trainer.step(*batch(shape=shape[1:]))
    Trainer(twin, steep, SGD(0.1, 0.9), trainable="w").step(*batch(shape=shape[1:]))
    np.testing.assert_allclose(network.read("w"), twin.read("w"), atol=1e-5)
    assert sum(trainer._inspection().plan()["arenas"]) < before.nbytes / 2


def linear(device, weights):
    kind = {"float16": "float16", "float32": "float"}[weights.dtype.name]
    graph = f"g ({kind}[N, 5] x) => ({kind}[N, 3] y) {{ y = MatMul(x, w) }}"
    return load(parse(graph, w=weights), device)


OVERFLOWS = {
    "a huge rate": (SGD(1e30), np.float32, 1e10, "update"),
    "a rate beyond float32": (Adam(1e39), np.float32, 1.0, "update"),
    "Adam's square": (Adam(), np.float32, 1e20, "gradient"),
    "zero by zero": (Adam(eps=0.0), np.float32, 0.0, "update"),
    "a float16 weight": (SGD(1e5), np.float16, 1.0, "update"),
    "a float16 weight under Adam": (Adam(1e5), np.float16, 1.0, "update"),
}


@pytest.mark.parametrize(("optimizer", "dtype", "x", "culprit"), OVERFLOWS.values(), ids=OVERFLOWS)
def test_an_update_that_would_overflow_changes_nothing(
    optimizer, dtype, x, culprit, device, tmp_path
):
    model = linear(device, np.ones((5, 3), dtype))
    trainer = Trainer(model, lambda outputs, _: ops.sum(outputs["y"]), optimizer)
    before = everything(trainer, tmp_path)
    with pytest.raises(anydnn.InputError, match=f"the {culprit} is not finite"):
        float(trainer.step(np.full((1, 5), x, dtype)))
    assert_weights(everything(trainer, tmp_path), before, 0)


class Squaring(Adam):
    """A rule of the user's, whose second moment overflows before its weight does."""

    def rule(self, lr, step):
        return lambda weight, grad, moments: [weight - lr * grad, grad, grad**4]


@pytest.mark.parametrize(
    "options", [{}, {"clip_norm": 1e12}, {"accumulate": 2}, {"precision": "float16"}], ids=str
)
def test_each_way_to_a_step_tries_the_update(options, device):
    model = linear(device, np.ones((5, 3), np.float32))
    trainer = Trainer(model, lambda outputs, _: ops.sum(outputs["y"]), Squaring(0.5), **options)
    trainer.step(x := np.ones((1, 5), np.float32))
    trainer.flush()
    np.testing.assert_array_equal(model.read("w"), 0.5)

    trainer = Trainer(model, lambda y, _: ops.sum(y["y"]), Squaring(3e38), **options)
    with pytest.raises(anydnn.InputError, match="the update is not finite"):
        float(trainer.step(2 * x))
        trainer.flush()
        model.read("w")
    np.testing.assert_array_equal(model.read("w"), 0.5)


def test_a_moment_of_ones_own_that_would_overflow_changes_nothing(device):
    model = linear(device, np.ones((5, 3), np.float32))
    trainer = Trainer(model, lambda outputs, _: ops.sum(outputs["y"]), Squaring(1e-10))
    with pytest.raises(anydnn.InputError, match="the update is not finite"):
        float(trainer.step(np.full((1, 5), 1e10, np.float32)))
    np.testing.assert_array_equal(model.read("w"), 1)


def test_trying_the_updates_takes_no_launch_for_each_weight(device):
    launches = []
    for optimizer in (Adam(), Squaring()):
        trainer = Trainer(load(convnet(), device), "cross_entropy", optimizer)
        trainer.step(*batch_of(4, (3, 6, 5)))
        launches.append(trainer.stats.kernels)
    assert launches[1] <= launches[0] + 1


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.5, 0.3)])
def test_adams_reach_bounds_its_steps_under_growing_gradients(betas):
    model, optimizer = linear("reference", np.zeros((5, 3), np.float32)), Adam(0.5, betas)
    trainer = Trainer(model, lambda outputs, _: ops.sum(outputs["y"]), optimizer)
    for step in range(40):
        before = model.read("w")
        trainer.step(np.array([[0.6, 1, 1.1, 1.5, 2]]) ** step)
        assert abs(model.read("w") - before).max() <= optimizer.reach(0.5) < 50


def test_an_adapter_that_overflows_its_weight_is_not_saved(device, tmp_path):
    model = linear(device, np.ones((5, 3), np.float16))
    trainer = Trainer(model, lambda outputs, _: ops.sum(outputs["y"]), SGD(1e6), lora=2)
    trainer.step(np.ones((1, 5), np.float16))
    with pytest.raises(anydnn.InputError, match="'w' is not finite in float16"):
        model.save(tmp_path / "tuned.onnx")
    assert not list(tmp_path.iterdir())


def test_a_running_variance_that_would_overflow_changes_nothing(device, tmp_path):
    graph = "g (float[N, 3] x) => (float[N, 3] y) { y = BatchNormalization(x, s, b, m, v) }"
    weights = {name: np.ones(3, np.float32) for name in "sbmv"}
    trainer, (x, labels) = Trainer(load(parse(graph, **weights), device)), batch_of(4, (3,))
    before = everything(trainer, tmp_path)
    with pytest.raises(anydnn.InputError, match="is not finite"):
        float(trainer.step(np.array([[0], [1], [-1], [0]]) * x[0] * 1e30, labels))
    assert_weights(everything(trainer, tmp_path), before, 0)


def test_fit_raises_the_fault_of_its_last_update(device):
    model = linear(device, np.ones((5, 3), np.float32))
    trainer = Trainer(model, lambda outputs, _: ops.sum(outputs["y"]), SGD(1e30), accumulate=2)
    with pytest.raises(anydnn.InputError, match="the update is not finite"):
        trainer.fit([(np.full((1, 5), 1e10), None)])
    assert (trainer.progress.steps, model.read("w").max()) == (0, 1)


def test_loss_scaling_skips_a_step_quietly(device):
    model = load(convnet(), device)
    before = model.weights
    assert np.isfinite(float(Trainer(model, steep, precision="float16").step(*batch(is_bad=True))))
    assert_weights(model.weights, before, 0)


def test_a_sum_of_gradients_that_fails_is_dropped(device):
    model = linear(device, np.zeros((5, 3), np.float32))
    total = lambda outputs, _: ops.sum(outputs["y"])  # noqa: E731
    trainer = Trainer(model, total, SGD(1.0), clip_norm=100.0, accumulate=2)
    with pytest.raises(anydnn.InputError, match="the gradient is not finite"):
        [float(trainer.step(np.full((1, 5), 4e18))) for _ in range(2)]
    for _ in range(2):
        trainer.step(np.ones((1, 5)))
    np.testing.assert_array_equal(model.read("w"), -1)


@pytest.mark.filterwarnings("ignore:the model was exported for a batch of 1")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_one_bad_sample_undoes_a_batch_that_goes_sample_by_sample(
    accumulate, device, tmp_path, monkeypatch
):
    monkeypatch.setattr("anydnn.train.preparing.widening.serves_batches", lambda *_: False)
    trainer, twin = (
        Trainer(load(convnet(1), device), steep, accumulate=accumulate) for _ in range(2)
    )
    for seed in range(4):
        with pytest.raises(anydnn.InputError, match="the gradient is not finite"):
            float(trainer.step(*batch(is_bad=True)))
        trainer.step(*batch(seed=seed))
        twin.step(*batch(seed=seed))
    assert_weights(everything(trainer, tmp_path), everything(twin, tmp_path), 0)


ON_EACH_RANK = """
import sys, anydnn, pytest
from anydnn import Trainer
from tests.support.steep_loss import batch, steep
from tests.support.train_helpers import batch_of, assert_weights, convnet, load

ranks = anydnn.train.Ranks.world()
trainer, twin = (Trainer(load(convnet(), sys.argv[1]), steep, accumulate=2) for _ in range(2))
for seed in range(4):
    with pytest.raises(anydnn.InputError, match="the gradient is not finite"):
        trainer.step(*map(ranks.share, batch(is_bad=True)))
    for each in (trainer, twin):
        each.step(*map(ranks.share, batch(seed=seed)))
assert trainer.progress.steps == 2
assert_weights(trainer.model.weights, twin.model.weights, 0)
"""


def test_a_fault_on_one_rank_changes_nothing_on_any(device):
    done = mpiexec(2, sys.executable, "-c", ON_EACH_RANK, device.kind)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("optimizer", [AdamW(0.1), Adam(0.1, weight_decay=0.1), SGD(0.1, 0.9, 0.1)])
def test_a_mask_of_infinities_trains_and_saves(optimizer, device, tmp_path):
    mask = np.array([0, -np.inf, 1], np.float32)
    model, (x, labels) = load(perceptron(b2=mask), device), batch_of(6)
    trainer = Trainer(model, optimizer=optimizer, trainable=["w2", "b2"])
    trainer.fit([(x, labels // 2 * 2)], 2, checkpoint=tmp_path / "run.safetensors")
    model.save(tmp_path / "tuned.onnx")
    first, masked, last = load(tmp_path / "tuned.onnx", "reference").read("b2")
    assert (np.isfinite([first, last]).all(), first != 0, masked) == (True, True, -np.inf)


def recurrent():
    noise = draws()
    graph = """g (float[N, 6, 5] x) => (float[N, 3] y) {
        t = Transpose<perm = [1, 0, 2]>(x)  all, last = GRU<hidden_size = 7>(t, w, r)
        h = Squeeze(last, axis)  y = MatMul(h, head)
    }"""
    weights = {"w": noise(1, 21, 5), "r": noise(1, 21, 7), "head": noise(7, 3)}
    return parse(graph, axis=np.array([0]), **weights)


KINDS = {
    "a loop": (recurrent, (6, 5), {}),
    "portable kernels": (convnet, IMAGE, {"portable": True}),
    "free sizes": (
        lambda: perceptron(
            w1=draws()(5, 2**14), b1=draws()(2**14), w2=draws()(3, 2**14, scale=0.01)
        ),
        (5,),
        {},
    ),
}


@pytest.mark.parametrize(("proto", "shape", "options"), KINDS.values(), ids=KINDS)
def test_every_kind_of_program_holds_its_updates_back(proto, shape, options, device):
    model, twin = load(proto(), device, **options), load(proto(), "reference")
    trainer, other = (Trainer(each, steep, SGD(1e-3, 0.9)) for each in (model, twin))
    for size in (2, 3, 4):
        with pytest.raises(anydnn.InputError, match="the gradient is not finite"):
            float(trainer.step(*batch(True, size, shape)))
        for each in (trainer, other):
            each.step(*batch(False, size, shape))
    assert_weights(model.weights, twin.weights, 1e-4)

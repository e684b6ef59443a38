"""A Trainer's steps, against backpropagation and optimisers written out in NumPy."""

import gc

import numpy as np
import pytest

import anydnn
from anydnn import SGD, Adam, AdamW, Trainer, ops
from anydnn.train import schedules
from tests.support import convolve, error
from tests.support.onnx_helpers import by_onnxruntime, parse
from tests.support.train_helpers import (
    assert_saved_file_agrees,
    assert_weights,
    batch_of,
    convnet,
    cross_entropy,
    draws,
    load,
    perceptron,
    perceptron_gradients,
)

IMAGE = (3, 6, 5)


def by_sgd(lr, momentum=0.0, decay=0.0, nesterov=False):
    def update(w, g, state, t):
        g = g + decay * w
        state["v"] = momentum * state.get("v", 0) + g
        rate = lr(t - 1) if callable(lr) else lr
        return w - rate * (g + momentum * state["v"] if nesterov else state["v"])

    return update


def by_adam(lr, betas=(0.9, 0.999), eps=1e-8, decay=0.0, decoupled=0.0):
    def update(w, g, state, t):
        g = g + decay * w
        m = state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
        v = state["v"] = betas[1] * state.get("v", 0) + (1 - betas[1]) * g * g
        m, v = m / (1 - betas[0] ** t), v / (1 - betas[1] ** t)
        return w * (1 - lr * decoupled) - lr * m / (np.sqrt(v) + eps)

    return update


def trained_by_hand(update, batches, clip_norm=np.inf):
    weights, losses = load(perceptron(), "reference").weights, []
    states = {name: {} for name in weights}
    for t, batch in enumerate(batches, 1):
        loss, grads = perceptron_gradients(weights, *batch)
        factor = min(clip_norm / np.sqrt(sum((g * g).sum() for g in grads.values())), 1)
        weights = {n: update(w, grads[n] * factor, states[n], t) for n, w in weights.items()}
        losses.append(loss)
    return weights, losses


def falling(step):
    return 0.2 / (1 + step)


OPTIMIZERS = {
    "sgd": (SGD(0.1), by_sgd(0.1)),
    "momentum": (SGD(0.1, 0.9, 0.01), by_sgd(0.1, 0.9, 0.01)),
    "nesterov": (SGD(0.1, 0.9, nesterov=True), by_sgd(0.1, 0.9, nesterov=True)),
    "schedule": (SGD(falling), by_sgd(falling)),
    "adam": (Adam(), by_adam(1e-3)),
    "adam, large eps": (Adam(0.1, (0.0, 0.9), 0.01, 0.1), by_adam(0.1, (0.0, 0.9), 0.01, 0.1)),
    "adamw": (AdamW(0.05), by_adam(0.05, decoupled=0.01)),
}


@pytest.mark.parametrize(("optimizer", "update"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_optimizers_follow_their_formulas(optimizer, update):
    model, batches = load(perceptron(), "reference"), [batch_of(6, seed=n) for n in range(5)]
    trainer = Trainer(model, optimizer=optimizer)
    losses = [float(trainer.step({"x": x}, labels)) for x, labels in batches]
    weights, wanted = trained_by_hand(update, batches)
    np.testing.assert_allclose(losses, wanted, 1e-5)
    assert_weights(model.weights, weights, 2e-6)


def test_steps_on_opencl_compile_once_for_each_shape(device, tmp_path):
    model, batches = load(perceptron(), device), [batch_of(n, seed=n) for n in (6, 6, 4, 6, 4)]
    before = model(batches[0][0])
    trainer = Trainer(model, optimizer=AdamW(lambda step: 0.05))
    losses = [trainer.step(*batch) for batch in batches]
    weights, wanted = trained_by_hand(OPTIMIZERS["adamw"][1], batches)
    np.testing.assert_allclose([float(loss) for loss in losses], wanted, 1e-5)
    assert_weights(model.weights, weights)
    assert (trainer.stats.compilations, trainer.stats.host_nodes) == (2, 0)
    assert error(model(batches[0][0]), before) > 0.01
    assert_saved_file_agrees(model, tmp_path / "tuned.onnx", {"x": batches[0][0]})


@pytest.mark.parametrize("shapes", [None, {"x": ("batch", 5)}])
def test_ever_changing_batches_stop_compiling(device, shapes):
    model, batches = load(perceptron(), device), [batch_of(n) for n in range(2, 8)]
    trainer = Trainer(model, optimizer=SGD(0.1), trainable="b2", shapes=shapes)
    for batch in batches:
        trainer.step(*batch)
    twin = load(perceptron(), "reference")
    Trainer(twin, optimizer=SGD(0.1), trainable="b2").fit(batches)
    assert_weights(model.weights, twin.weights)
    assert trainer.stats.compilations == (1 if shapes else 2)


@pytest.mark.parametrize("stop", [1, 4])
def test_a_resumed_run_has_the_same_programs_and_bits(device, stop, tmp_path):
    batches = [batch_of(n, seed=n) for n in (1, 300, 7, 1, 40, 1, 9, 300)]
    whole, resumed = (Trainer(load(perceptron(), device), optimizer=SGD(0.1)) for _ in range(2))
    for number, batch in enumerate(batches):
        if number == stop:
            whole.save(tmp_path / "checkpoint")
            resumed.restore(tmp_path / "checkpoint")
        loss = float(whole.step(*batch))
        if number >= stop:
            assert float(resumed.step(*batch)) == loss
            assert resumed.describe() == whole.describe()
    for name, weight in whole.model.weights.items():
        assert resumed.model.weights[name].tobytes() == weight.tobytes()
    assert resumed.stats.compilations == whole.stats.compilations == 2


@pytest.mark.parametrize("clip_norm", [0.1, 100.0])
def test_clipping_by_norm(clip_norm):
    model, batches = load(perceptron(), "reference"), [batch_of(6, seed=n) for n in range(3)]
    Trainer(model, optimizer=SGD(0.5), clip_norm=clip_norm).fit(batches)
    assert_weights(model.weights, trained_by_hand(by_sgd(0.5), batches, clip_norm)[0])


@pytest.mark.parametrize("on_opencl", [False, True])
def test_accumulated_batches_make_one_large_batch(on_opencl, device):
    model, (x, labels) = load(perceptron(), device if on_opencl else "reference"), batch_of(8)
    trainer, first = Trainer(model, optimizer=SGD(0.1, 0.9), accumulate=2), model.weights
    padded = np.concatenate([labels[:3], [-100, -100]])
    for round in range(2):
        trainer.step(x[:5], padded)
        if round == 0:
            assert_weights(model.weights, first, 0)
        trainer.step(x[3:], labels[3:])
    assert_weights(model.weights, trained_by_hand(by_sgd(0.1, 0.9), [(x, labels)] * 2)[0])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_weight_decay_spares_what_the_loss_does_not_reach(accumulate):
    graph = (
        "g (float[N, 5] x) => (float[N, 3] y, float[N, 3] z) { y = MatMul(x, a) z = MatMul(x, b) }"
    )
    model = load(parse(graph, a=draws()(5, 3), b=draws(1)(5, 3)), "reference")
    Trainer(model, optimizer=AdamW(0.1), accumulate=accumulate).fit([batch_of(4)] * 2)
    assert error(model.read("a"), draws()(5, 3)) > 0.01
    np.testing.assert_array_equal(model.read("b"), draws(1)(5, 3))


@pytest.mark.parametrize("size", [1, 3, 33])
def test_batch_norm_trains_with_running_averages(size):
    model, (x, labels) = load(convnet(), "reference"), batch_of(size, IMAGE)
    w = model.weights
    c = convolve(x, w["w"], (1, 1), [(1, 1), (1, 1)], (1, 1), 1).transpose(0, 2, 3, 1)
    mean, variance = c.mean((0, 1, 2)), c.var((0, 1, 2))
    pooled = np.maximum((c - mean) / np.sqrt(variance + 1e-5) * w["scale"] + w["shift"], 0).mean(
        (1, 2)
    )
    loss = Trainer(model).step(x, labels)
    assert float(loss) == pytest.approx(
        cross_entropy(pooled @ w["head"].T + w["bias"], labels), 1e-5
    )
    assert error(model.read("mean"), 0.8 * w["mean"] + 0.2 * mean) < 1e-6
    assert (
        error(model.read("variance"), 0.8 * w["variance"] + 0.2 * c.var((0, 1, 2), ddof=1)) < 1e-6
    )


def test_frozen_batch_norm_keeps_its_statistics_and_learns_its_scale():
    model, (x, labels) = load(convnet(), "reference"), batch_of(4, IMAGE)
    before = model.weights
    loss = Trainer(model, batch_norm="frozen").step(x, labels)
    assert float(loss) == pytest.approx(
        cross_entropy(by_onnxruntime(convnet(), {"x": x})[0], labels), 1e-5
    )
    changed = {name for name, array in model.weights.items() if (array != before[name]).any()}
    assert changed == {"w", "scale", "shift", "head", "bias"}


def test_one_sample_of_one_place_is_normalised_by_the_running_averages(device):
    graph = "g (float[N, 3] x) => (float[N, 3] y) { y = BatchNormalization(x, s, b, m, v) }"
    proto = parse(graph, **{name: abs(draws(n)(3)) for n, name in enumerate("sbmv")})
    model, (x, labels) = load(proto, device), batch_of(1, (3,))
    before, loss = model.weights, float(Trainer(model).step(x, labels))
    assert loss == pytest.approx(cross_entropy(by_onnxruntime(proto, {"x": x})[0], labels), 1e-5)
    assert {name for name, x in model.weights.items() if (x != before[name]).any()} == {"s", "b"}


@pytest.mark.parametrize(
    ("precision", "activation", "tolerance"),
    [(None, "Relu", 1e-4), ("bfloat16", "Elu", 1.5e-2), ("float16", "Relu", 1e-2)],
)
def test_a_convnet_on_opencl_changes_as_on_the_reference(
    device, precision, activation, tolerance, tmp_path
):
    """Rounding to bfloat16 takes a few of a ReLU's inputs across zero, and in a net this small
    that moves a gradient by a tenth. ELU's slope has no jump."""
    proto = convnet(activation=activation)
    model, twin = load(proto, device), load(proto, "reference")
    start = load(proto, "reference").weights
    batches = [batch_of(8, IMAGE, seed) for seed in range(3)]
    Trainer(model, optimizer=SGD(0.1, 0.9), precision=precision).fit(batches)
    Trainer(twin, optimizer=SGD(0.1, 0.9)).fit(batches)
    for name, array in start.items():
        assert error(model.read(name) - array, twin.read(name) - array) < tolerance, name
    if precision is None:
        assert_saved_file_agrees(model, tmp_path / "tuned.onnx", {"x": batches[0][0]})


def half_model(weights):
    return load(
        parse("g (float16[N, 5] x) => (float16[N, 3] y) { y = MatMul(x, w) }", w=weights),
        "reference",
    )


def test_float16_weights_gather_changes_too_small_for_them():
    model, x = half_model(np.ones((5, 3), np.float16)), np.ones((1, 5), np.float16)
    trainer = Trainer(model, lambda outputs, _: ops.sum(outputs["y"]), SGD(2.0**-14))
    for _ in range(16):
        trainer.step(x)
    np.testing.assert_array_equal(model.read("w"), np.float16(1 - 2.0**-10))
    model.write("w", np.full((5, 3), 3.0))
    trainer.step(x)
    np.testing.assert_array_equal(model.read("w"), np.float16(3))


def test_adam_leaves_float16_weights_alone_if_the_gradient_is_zero():
    weights = draws()(5, 3).astype(np.float16)
    model = half_model(weights)
    Trainer(model).step(np.zeros((2, 5), np.float16), [0, 1])
    np.testing.assert_array_equal(model.read("w"), weights)


def test_the_loss_scale_keeps_tiny_gradients_and_backs_off_from_overflow(device):
    """The reference computes wide, where no gradient overflows."""

    def steps(slope, lr):
        graph = """g (float[N, 5] x) => (float[N, 3] y) {
            h = Cast<to = 10>(x)  p = MatMul(h, w)  y = Cast<to = 1>(p)
        }"""
        model = load(parse(graph, w=np.zeros((5, 3), np.float16)), device)
        trainer = Trainer(model, lambda outputs, _: ops.sum(outputs["y"]) * slope, SGD(lr))
        while True:
            trainer.step(np.ones((1, 5), np.float32))
            yield model.read("w")[0, 0]

    assert next(steps(2.0**-30, 2.0**30)) == -1
    overflowing = steps(2.0**5, 2.0**-5)  # Times the first two scales, it is no float16.
    assert [next(overflowing) for _ in range(4)] == [0, 0, -1, -2]


@pytest.mark.parametrize("on_opencl", [False, True])
def test_a_faulted_step_changes_nothing(on_opencl, device):
    model, (x, labels) = load(perceptron(), device if on_opencl else "reference"), batch_of(6)
    trainer, before = Trainer(model, optimizer=AdamW(0.05)), model.weights
    with pytest.raises(anydnn.InputError, match="the loss is not finite"):
        float(trainer.step(x * np.nan, labels))
    for wrong in (3, -1):
        with pytest.raises(anydnn.InputError, match="one of the 3 classes"):
            float(trainer.step(x, np.full(6, wrong)))
    assert_weights(model.weights, before, 0)
    trainer.step(x, labels)
    assert_weights(model.weights, trained_by_hand(OPTIMIZERS["adamw"][1], [(x, labels)])[0])


def test_losses_against_formulas():
    noise, labels = draws(), np.array([[0, 4, -100], [2, 2, 1]])
    logits, targets = noise(2, 3, 5, scale=30), abs(np.tanh(noise(2, 3, 5)))
    logits[0, 0, :2] = 0
    t = anydnn.Topology()
    x = t.input("x", logits.shape)
    t.output("cross", ops.cross_entropy(x, labels))
    t.output("smooth", ops.cross_entropy(x, labels, label_smoothing=0.1))
    t.output("none", ops.cross_entropy(x, np.full((2, 3), -100)))
    t.output("mse", ops.mse(x, targets))
    t.output("column", ops.mse(x[:, 0, :1], targets[:, 0, 0]))
    t.output("binary", binary := ops.binary_cross_entropy(x, targets))
    t.output("slope", anydnn.grad(binary, [x])[0])
    got = anydnn.Network(t, device="reference").run({"x": logits})
    wide = logits.astype(np.float64)
    uniform = np.mean([cross_entropy(wide, np.where(labels < 0, labels, c)) for c in range(5)])
    wanted = {
        "cross": cross_entropy(wide, labels),
        "smooth": 0.9 * cross_entropy(wide, labels) + 0.1 * uniform,
        "none": 0,
        "mse": ((wide - targets) ** 2).mean(),
        "column": ((wide - targets)[:, 0, 0] ** 2).mean(),
        "binary": (targets * np.logaddexp(0, -wide) + (1 - targets) * np.logaddexp(0, wide)).mean(),
        "slope": (1 / (1 + np.exp(-wide)) - targets) / wide.size,
    }
    assert_weights(got, wanted, 1e-6)


@pytest.mark.parametrize(
    ("end", "loss"), [("Softmax", "cross_entropy"), ("Sigmoid", "binary_cross_entropy")]
)
def test_a_final_activation_is_not_applied_twice(end, loss):
    x, labels = batch_of(6)
    targets = labels if end == "Softmax" else np.eye(3)[labels]
    models = [load(perceptron(end=f"{last}(z)"), "reference") for last in (end, "Identity")]
    losses = [float(Trainer(model, loss).step(x, targets)) for model in models]
    assert losses[0] == losses[1]


def test_a_custom_loss_takes_a_dict_of_targets():
    def weighted(outputs, targets):
        return ops.mean(targets["weights"] * (outputs["y"] - targets["values"]) ** 2)

    model, (x, _) = load(perceptron(), "reference"), batch_of(6)
    values, weights = draws()(6, 3), np.arange(3.0)
    wanted = (weights * (model(x) - values) ** 2).mean()
    loss = Trainer(model, weighted).step(x, {"values": values, "weights": weights})
    assert float(loss) == pytest.approx(wanted, 1e-5)


def test_a_network_learns_its_free_variables_and_keeps_its_own_updates():
    noise, t = draws(), anydnn.Topology()
    x, w = t.input("x", ("batch", 5)), t.variable("w", noise(5, 3))
    mean, runs = t.variable("mean", np.zeros(3, "f")), t.variable("runs", np.float32(0))
    t.update(runs, runs + 1)
    t.output("y", ops.softmax(ops.batch_norm(x @ w, mean, np.ones(3, "f"), epsilon=0)))
    network, (x, labels) = anydnn.Network(t, device="reference"), batch_of(6)
    before, trainer = network.read("w"), Trainer(network, optimizer=SGD(1.0))
    trainer.step(x, labels)
    p = np.exp(x @ before) / np.exp(x @ before).sum(1, keepdims=True)
    assert error(before - network.read("w"), x.T @ (p - np.eye(3)[labels]) / 6) < 1e-5
    assert (trainer.weights, network.read("runs")) == (["w"], 1)


def dropping(kind, device):
    ones = np.ones((1, 4000), np.float32)
    if kind == "model":
        graph = "g (float[N, 1] x) => (float[N, 4000] y) { p = MatMul(x, w) y = Dropout(p, rate) }"
        return load(parse(graph, w=ones, rate=np.float32(0.25)), device)
    t = anydnn.Topology()
    t.output("y", ops.dropout(t.input("x", (1, 1)) * t.variable("w", ones), 0.25))
    return anydnn.Network(t, device=device)


@pytest.mark.parametrize("kind", ["model", "network"])
def test_dropout_acts_in_steps_alone_and_follows_the_seed(kind, device):
    def masks(device, **options):
        model, history = dropping(kind, device), [1.0]
        trainer = Trainer(model, lambda outputs, _: ops.sum(outputs["y"]), SGD(0.75), **options)
        for _ in range(2):
            trainer.step([[1.0]])
            history.append(model.read("w"))
        np.testing.assert_array_equal(model.run({"x": [[1.0]]})["y"], history[-1])
        return np.round([1 - history[1], history[1] - history[2]], 4)

    first, second = masks("reference")
    assert set(np.unique(first)) == {0, 1}
    assert first.mean() == pytest.approx(0.75, abs=0.03)
    assert (first * second).mean() == pytest.approx(0.75**2, abs=0.03)
    np.testing.assert_array_equal(masks(device), [first, second])
    assert (masks("reference", seed=1)[0] != first).any()
    np.testing.assert_array_equal(masks("reference", dropout=False), 0.75)


def test_schedules():
    cosine, linear = (f(2.0, 10, warmup=2, final=1.0) for f in (schedules.cosine, schedules.linear))
    assert [cosine(n) for n in (0, 1, 2, 4, 6, 99)] == pytest.approx(
        [1, 2, 2, 1.5 + 0.125**0.5, 1.5, 1]
    )
    assert [linear(n) for n in (0, 4, 10)] == [1, 1.75, 1]
    assert [schedules.step_decay(1.0, 3, 0.5)(n) for n in (2, 3, 6)] == [1, 0.5, 0.25]


def test_fit_records_each_epoch():
    model, batches = load(perceptron(), "reference"), [batch_of(6), batch_of(2, seed=1)]
    x, labels = batch_of(9, seed=2)
    validation = [(x[:7], labels[:7]), (x[7:], labels[7:])]
    history = Trainer(model, optimizer=SGD(0.1)).fit(batches, 2, validation=validation)
    losses = trained_by_hand(by_sgd(0.1), batches * 2)[1]
    assert history[1] == pytest.approx(
        {
            "epoch": 2,
            "loss": (6 * losses[2] + 2 * losses[3]) / 8,
            "validation_loss": cross_entropy(model(x), labels),
            "validation_accuracy": (model(x).argmax(1) == labels).mean(),
        },
        1e-5,
    )


def test_trainers_share_a_model_and_take_their_state_with_them(device):
    model, twin, batch = load(perceptron(), device), load(perceptron(), "reference"), batch_of(6)
    for subject in (model, twin):
        trainers = [Trainer(subject, optimizer=Adam(0.1), trainable=p) for p in ("b2", "b?")]
        for trainer in trainers * 2:
            trainer.step(*batch)
    assert_weights(model.weights, twin.weights)
    del trainer, trainers
    gc.collect()
    assert not [name for name in model.store.names if "adam" in name]


WRONG = {
    "lr must be": lambda model: SGD(-1.0),
    "betas must be": lambda model: Adam(betas=(0.9, 1.0)),
    "loss must be a function or one of": lambda model: Trainer(model, "hinge"),
    "batch_norm must be": lambda model: Trainer(model, batch_norm="eval"),
    "accumulate must be": lambda model: Trainer(model, accumulate=0),
    "precision must be": lambda model: Trainer(model, precision="int8"),
    "'fc.*' matches no learnable weight": lambda model: Trainer(model, trainable=["w1", "fc.*"]),
    "rate of step 0": lambda model: Trainer(model, optimizer=SGD(lambda _: np.nan)).step(
        *batch_of(2)
    ),
    "there is no input 'z'": lambda model: Trainer(model).step({"z": batch_of(2)[0]}, [0, 1]),
    "labels must be integers": lambda model: Trainer(model).step(batch_of(2)[0], [0.0, 1.0]),
    r"need labels \(2,\), got \(3,\)": lambda model: Trainer(model).step(batch_of(2)[0], [0, 1, 2]),
    "needs one array of targets": lambda model: Trainer(model).step(batch_of(2)[0]),
    "targets must have the shape": lambda model: Trainer(model, "mse").step(*batch_of(3)),
    "one float": lambda model: Trainer(model, lambda outputs, _: outputs["y"]).step(*batch_of(2)),
    "the batch is empty": lambda model: Trainer(model).step(*batch_of(0)),
    "iterator is spent": lambda model: Trainer(model).fit(iter([batch_of(2)]), 2),
    "must be a pair": lambda model: Trainer(model).fit(batch_of(2)),
}


@pytest.mark.parametrize(("message", "call"), WRONG.items(), ids=WRONG)
def test_a_wrong_call_says_why_and_changes_nothing(message, call):
    model = load(perceptron(), "reference")
    with pytest.raises(anydnn.Error, match=message):
        call(model)
    assert_weights(model.weights, load(perceptron(), "reference").weights, 0)

"""What a Trainer finds in an exported graph, and what it makes of it."""

import numpy as np
import onnx
import pytest

import anydnn
from anydnn import SGD, Adam, Trainer
from tests.support import error, noise
from tests.support.onnx_helpers import by_onnxruntime, ints, parse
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
    with_constant_nodes,
)

IMAGE = (3, 6, 5)


def test_constants_are_told_from_weights():
    noise = draws()
    learnable = {"w": noise(5, 4), "gain": np.ones(4, "f"), "shift": noise(4), "token": noise(1, 4)}
    learnable |= {"last": noise(4, 1), "last_bias": noise(1)}
    constants = {"offset": noise(5), "spread": noise(5), "eps": np.array([1e-5], "f")}
    constants |= {"mask": np.array([0, 0, -1e9, 0], "f"), "keep": np.array([1, 0, 1, 1], "f")}
    graph = """g (float[N, 5] x) => (float[M, 1] y) {
        a = Add(x, offset)  b = Mul(a, spread)  c = MatMul(b, w)
        d = Mul(c, c)  e = Add(d, eps)  f = Mul(e, gain)  h = Add(f, shift)
        i = Add(h, mask)  j = Mul(i, keep)  k = Concat<axis = 0>(token, j)
        l = MatMul(k, last)  y = Add(l, last_bias)
    }"""
    model = load(parse(graph, **learnable, **constants), "reference")
    assert Trainer(model).weights == list(learnable)
    assert Trainer(model, trainable=["last*", "offset"]).weights == ["last", "last_bias", "offset"]


def test_weights_are_found_through_functions():
    graph = """g (float[N, 5] x) => (float[N, 3] y) { y = local.layer(x, w, b) }
    <domain: "local", opset_import: ["" : 21]>
    layer (x, weight, bias) => (y) { p = MatMul(x, weight)  y = Add(p, bias) }"""
    assert Trainer(load(parse(graph, w=draws()(5, 3), b=draws()(3)), "reference")).weights == [
        "w",
        "b",
    ]


def test_a_model_with_nothing_to_learn_is_refused():
    graph = "g (float[N, 5] x) => (float[N, 5] y) { y = Sub(x, mean) }"
    with pytest.raises(anydnn.ModelError, match="no learnable weights"):
        Trainer(load(parse(graph, mean=draws()(5)), "reference"))


def test_weights_in_constant_nodes_learn(tmp_path):
    proto, batch = with_constant_nodes(perceptron()), batch_of(6)
    model, twin = load(proto, "reference"), load(perceptron(), "reference")
    for subject in (model, twin):
        Trainer(subject).step(*batch)
    assert_weights(model.weights, twin.weights)
    assert_saved_file_agrees(model, tmp_path / "tuned.onnx", {"x": batch[0]})


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_tied_embedding_gets_both_gradients(is_copied, tmp_path, device):
    table, ids, labels = draws()(11, 6), ints(3, 7, 3), ints(0, 3, 10)
    tie = "" if is_copied else "head = Transpose(table)"
    graph = f"""g (int64[N] ids) => (float[N, 11] y) {{
        {tie}  h = Gather(table, ids)  y = MatMul(h, head)
    }}"""
    model = load(
        parse(graph, table=table, **({"head": table.T.copy()} if is_copied else {})), device
    )
    Trainer(model, optimizer=SGD(1.0)).step(ids, labels)
    z = np.exp(table[ids].astype(np.float64) @ table.T)
    dz = (z / z.sum(1, keepdims=True) - np.eye(11)[labels]) / 3
    wanted = table - dz.T @ table[ids] - np.eye(11)[ids].T @ dz @ table
    assert error(model.read("table"), wanted) < 1e-5
    assert error(model(ids), wanted[ids] @ wanted.T) < 1e-5
    assert_saved_file_agrees(model, tmp_path / "tuned.onnx", {"ids": ids})


def test_ones_and_zeros_that_an_exporter_merged_learn_apart(tmp_path, device):
    def normalising(aliases, operands, **weights):
        nodes = f"{aliases} y = BatchNormalization(x, {operands})"
        return load(parse(f"g (float[N, 3] x) => (float[N, 3] y) {{ {nodes} }}", **weights), device)

    ones, zeros, batch = np.ones(3, "f"), np.zeros(3, "f"), batch_of(6, (3,))
    model = normalising("v = Identity(s)", "s, b, b, v", s=ones, b=zeros)
    twin = normalising("", "s, b, m, v", s=ones, b=zeros, m=zeros, v=ones)
    for subject in (model, twin):
        Trainer(subject, optimizer=SGD(0.5)).step(*batch)
    assert error(model(batch[0]), twin(batch[0])) < 1e-6
    assert_saved_file_agrees(model, tmp_path / "tuned.onnx", {"x": batch[0]})


@pytest.mark.parametrize("end", ["Identity(z)", "Softmax(z)"])
def test_a_replaced_head_learns_other_classes(end, tmp_path, device):
    model, (x, _) = load(perceptron(end=end), device), batch_of(6)
    stale = Trainer(model)
    stale.step(*batch_of(6))
    first_layer = model.read("w1")
    model.replace_head(6)
    np.testing.assert_array_equal(model.read("w1"), first_layer)
    assert model.outputs[0].shape == ("N", 6)
    Trainer(model, optimizer=Adam(0.1)).fit([(x, np.arange(6))], 30)
    assert list(model(x).argmax(1)) == list(range(6))
    assert_saved_file_agrees(model, tmp_path / "tuned.onnx", {"x": x})
    with pytest.raises(anydnn.InputError, match="needs a new Trainer"):
        stale.step(*batch_of(6))


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("pooling", ["mean", "first", "none"])
def test_an_encoder_gets_a_head(pooling, opset, tmp_path):
    graph = """g (int64[N, T] ids, int64[N, T] attention_mask) => (float[N, T, 6] states) {
        h = Gather(table, ids)  states = Tanh(h)
    }"""
    table, ids = draws()(11, 6), np.array([[1, 2, 3, 4], [5, 6, 0, 0]])
    model = load(parse(graph, opset, table=table), "reference")
    feed = {"ids": ids, "attention_mask": np.sign(ids)}
    with pytest.raises(anydnn.ModelError, match="add_head"):
        model.replace_head(3)
    model.add_head(3, pooling=pooling)
    h = np.tanh(table[ids])
    pooled = {"mean": np.stack([h[0].mean(0), h[1, :2].mean(0)]), "first": h[:, 0], "none": h}
    logits = pooled[pooling] @ model.read("head.weight")
    labels = np.ones(logits.shape[:-1], np.int64)
    trainer = Trainer(model)
    assert float(trainer.step(feed, labels)) == pytest.approx(cross_entropy(logits, labels), 1e-5)
    assert trainer.weights == ["table", "head.weight", "head.bias"]
    assert_saved_file_agrees(model, tmp_path / "tuned.onnx", feed)


def test_lora_starts_as_a_projection_of_the_gradient(device):
    model, batch = load(perceptron(), device), batch_of(6)
    start, trainer = model.weights, Trainer(model, optimizer=SGD(1.0), lora=2)
    left1, _, _, right2 = (model.read(name).astype(np.float64) for name in trainer.weights)
    loss, grads = perceptron_gradients(start, *batch)
    assert float(trainer.step(*batch)) == pytest.approx(loss, 1e-5)
    merged = {"w1": start["w1"] - left1 @ left1.T @ grads["w1"]}
    merged["w2"] = start["w2"] - grads["w2"] @ right2.T @ right2
    assert_weights(model.weights, start | merged)


def test_lora_is_merged_into_the_saved_graph(tmp_path, device):
    model, (x, labels), path = load(convnet(), device), batch_of(6, IMAGE), tmp_path / "tuned.onnx"
    model.replace_head(4)
    start = model.weights
    trainer = Trainer(model, optimizer=Adam(0.05), lora=2, batch_norm="frozen")
    trainer.fit([(x, labels)], 4)
    assert_saved_file_agrees(model, path, {"x": x})
    assert onnx.load(path).graph.node == convnet().graph.node
    wanted = cross_entropy(by_onnxruntime(path, {"x": x})[0], labels)
    changes = {name: array - start[name] for name, array in model.weights.items()}
    assert {name for name, change in changes.items() if change.any()} == {"w", "head", "bias"}
    assert np.linalg.matrix_rank(changes["w"].reshape(4, -1), 1e-5) == 2
    assert float(trainer.step(x, labels)) == pytest.approx(wanted, 1e-5)


def for_one_sample(middle):
    graph = f"""g (float[1, 5] x) => (float[1, 3] y) {{
        p = MatMul(x, w1)  {middle}  q = Add(m, b1)  h = Tanh(q)  y = Gemm<transB = 1>(h, w2, b2)
    }}"""
    weights = load(perceptron(), "reference").weights
    return load(parse(graph, **weights, row=ints(1, 7), first=ints(0)), "reference")


def assert_trains_as_with_a_named_batch(model):
    twin, batches = (
        load(perceptron(), "reference"),
        [batch_of(1), batch_of(6), batch_of(4), batch_of(1)],
    )
    ours, theirs = (
        Trainer(m, optimizer=SGD(0.1, 0.9)).fit(batches, validation=batches) for m in (model, twin)
    )
    assert ours[0] == pytest.approx(theirs[0], 1e-5)
    assert_weights(model.weights, twin.weights)
    assert model.inputs[0].shape == (1, 5)


@pytest.mark.filterwarnings("error")
def test_a_file_for_one_sample_is_widened():
    assert_trains_as_with_a_named_batch(for_one_sample("m = Reshape(p, row)"))


def test_a_file_that_would_mix_samples_takes_them_one_by_one():
    with pytest.warns(RuntimeWarning, match="sample by sample"):
        model = for_one_sample("s = ReduceMean(p, first)  t = Sub(p, p)  m = Add(s, t)")
        assert_trains_as_with_a_named_batch(model)


@pytest.mark.parametrize("sizes", [(4, 1), (1, 4)])
def test_batch_norm_stays_frozen_where_samples_go_one_by_one(sizes, device):
    def trained(batch, middle, **options):
        graph = f"""g (float[{batch}, 3, 4] x) => (float[{batch}, 3] y) {{
            n = BatchNormalization(x, scale, shift, mean, variance)  {middle}
            f = Flatten(m)  y = MatMul(f, w)
        }}"""
        statistics = {"mean": noise(3), "variance": abs(noise(3, seed=1)) + 0.5}
        weights = {"scale": noise(3, seed=2), "shift": noise(3, seed=3), "w": noise(12, 3)}
        model = load(parse(graph, **statistics, **weights, first=ints(0)), device=device)
        trainer = Trainer(model, optimizer=SGD(0.1), accumulate=2, **options)
        for size in sizes:
            trainer.step(*batch_of(size, (3, 4)))
        return model.weights

    with pytest.warns(RuntimeWarning, match="batch norm stays frozen"):
        ours = trained(1, "m = ReduceMean(n, first)")
    assert_weights(ours, trained("batch", "m = Identity(n)", batch_norm="frozen"))

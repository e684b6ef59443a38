"""loss="next_token", against the formula of a toy decoder in each form that exporters write."""

import numpy as np
import onnx
import pytest

import anydnn
from anydnn import InputError, UnsupportedError
from anydnn.train import next_token, token_batches
from tests.support import Case, noise
from tests.support.toy_decoders import CONTEXT, FORMS, VOCABULARY, WEIGHTS, toy_decoder

TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(3, 14))
RATE = 0.01


def formula(weights, rows, labels=None):
    """In float64, one row at a time and with no padding."""
    w, terms = {name: x.astype(np.float64) for name, x in weights.items()}, []
    for row, own in zip(rows, rows if labels is None else labels, strict=True):
        x = w["words"][row] + w["places"][: len(row)]
        scores = np.where(np.tri(len(row)), x @ w["wq"] @ (x @ w["wk"]).T, -np.inf)
        shares = np.exp(scores - scores.max(1, keepdims=True))
        hidden = x + shares / shares.sum(1, keepdims=True) @ x @ w["wv"]
        logits = hidden @ w.get("head", w["words"].T)
        surprises = np.log(np.exp(logits).sum(1, keepdims=True)) - logits
        terms += [surprises[n, label] for n, label in enumerate(own[1:]) if label != -100]
    return np.mean(terms)


def trainer_of(proto, device, **options):
    model = anydnn.load(proto, device=device)
    return anydnn.Trainer(model, "next_token", anydnn.SGD(RATE), **options)


def check_step(trainer, batch, rows, labels=None):
    """The loss, and each weight's change along a direction, against finite differences."""
    before = {name: x.astype(np.float64) for name, x in trainer.model.weights.items()}
    assert float(trainer.step(*batch)) == pytest.approx(formula(before, rows, labels), rel=1e-5)
    for name, after in trainer.model.weights.items():
        gradient = (before[name] - after) / RATE
        way = 1e-6 * (gradient + np.random.default_rng(0).normal(0, gradient.std(), after.shape))
        up, down = (formula(before | {name: before[name] + x}, rows, labels) for x in (way, -way))
        assert (gradient * way).sum() == pytest.approx((up - down) / 2, rel=2e-3), name


def edited(*nodes, dropping=()):
    """The nodes take the place of the last, which is the head."""
    proto = toy_decoder("grouped")
    del proto.graph.node[-1]
    proto.graph.node.extend(map(onnx.parser.parse_node, nodes))
    kept = [x for x in proto.graph.initializer if x.name not in dropping]
    del proto.graph.initializer[:]
    proto.graph.initializer.extend(kept)
    return proto


@pytest.fixture
def small_chunks(monkeypatch):
    for kind in ("cpu", "gpu"):
        monkeypatch.setitem(token_batches.CHUNK_ROWS, kind, 16)


@pytest.mark.parametrize("form", [form for form in FORMS if form != "single"])
def test_every_form_of_export(form, small_chunks):
    check_step(trainer_of(toy_decoder(form), "reference"), [TOKENS], TOKENS)


def test_batches_of_changing_shapes_take_two_programs(device, small_chunks):
    tied = edited("flipped = Transpose(words)", "logits = MatMul(h, flipped)", dropping=["head"])
    trainer = trainer_of(tied, device)
    for rows, width in [(3, 14), (2, 5), (1, 2), (3, 13), (1, 9)]:
        batch = TOKENS[:rows, :width]
        check_step(trainer, [batch], batch)
    assert trainer.stats.compilations == 2


def test_it_never_holds_all_the_logits(device):
    proto, words = toy_decoder("grouped"), 8192
    (head,) = (x for x in proto.graph.initializer if x.name == "head")
    wide = np.resize(WEIGHTS["head"], (8, words))
    head.CopyFrom(onnx.numpy_helper.from_array(wide, "head"))
    proto.graph.output[0].type.tensor_type.shape.dim[2].dim_value = words
    trainer = trainer_of(proto, device, trainable=["head", "wv"])
    tokens = np.tile(np.resize(TOKENS, (7, 90)), (20, 1))
    loss = float(trainer.step(tokens))
    assert loss == pytest.approx(formula(WEIGHTS | {"head": wide}, tokens[:7]), rel=1e-5)
    assert trainer.stats.peak_bytes < 4 * tokens.size * words / 2


def test_padding_on_either_side_and_labels_that_do_not_count():
    mask = np.array([[1] * 14, [0] * 5 + [1] * 9, [1] * 3 + [0] * 11])
    labels = np.where(np.arange(14) % 3 == 1, -100, TOKENS[::-1])
    feed = {"input_ids": np.where(mask, TOKENS, -1), "attention_mask": mask}
    rows, own = ([x[real == 1] for x, real in zip(y, mask, strict=True)] for y in (TOKENS, labels))
    trainer = trainer_of(toy_decoder("grouped"), "reference")
    check_step(trainer, [feed], rows)
    check_step(trainer, [feed, labels], rows, own)


def test_batches_count_by_their_tokens():
    rows, trainer = (
        [TOKENS[0], TOKENS[1, :3]],
        trainer_of(toy_decoder("masked"), "reference", accumulate=3),
    )
    batches = [(x[None], None) for x in rows] + [(TOKENS, TOKENS * 0 - 100)]
    loss = formula(WEIGHTS, rows)
    assert trainer.evaluate(batches) == pytest.approx(
        {"loss": loss, "perplexity": np.exp(loss)}, 1e-4
    )
    for batch in batches:
        trainer.step(*batch)
    whole = trainer_of(toy_decoder("masked"), "reference")
    whole.step({"input_ids": TOKENS[:2], "attention_mask": np.arange(14) < [[14], [3]]})
    for name, x in whole.model.weights.items():
        np.testing.assert_allclose(trainer.model.weights[name], x, atol=1e-6)


@pytest.mark.parametrize(
    "nodes",
    [
        ["y1 = MatMul(h, head)", "logits = Transpose<perm=[0, 1, 2]>(y1)"],
        [
            "end = Constant<value=int64 {-1}>()",
            "h1 = Gather<axis=1>(h, end)",
            "h2 = Unsqueeze(h1, second)",
            "logits = MatMul(h2, head)",
        ],
    ],
    ids=["no head to be found", "the last token's logits alone"],
)
def test_other_ends(nodes):
    check_step(trainer_of(edited(*nodes), "reference"), [TOKENS], TOKENS)


@pytest.mark.parametrize("form", ["grouped", "merged"])
def test_adapters_leave_the_head_alone_and_the_model_generates_with_them(form):
    trainer = trainer_of(toy_decoder(form), "reference", lora=2)
    trainer.step(TOKENS)
    tuned = trainer.model.weights
    assert {n for n, x in WEIGHTS.items() if (x != tuned[n]).any()} == {"wq", "wk", "wv"}
    assert float(trainer.step(TOKENS)) == pytest.approx(formula(tuned, TOKENS), rel=1e-5)
    assert len(list(anydnn.Generator(trainer.model).tokens([5, 6], max_tokens=2))) == 2


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([TOKENS[0]], r"whole numbers of the shape \(batch, tokens\)"),
        ([TOKENS * 1.0], "not float64"),
        ([[[1, 2], [3]]], "rows differ in length"),
        ([TOKENS, TOKENS[:, 1:]], r"the targets must be whole numbers of the shape \(3, 14\)"),
        ([{"input_ids": TOKENS, "labels": TOKENS}], "perhaps 'attention_mask', not"),
        ([{"input_ids": TOKENS, "attention_mask": TOKENS}], "only 0 and 1"),
        ([TOKENS * 0 + VOCABULARY], "the token 260 is not in the model's vocabulary"),
        ([TOKENS, TOKENS * 0 - 1], "the label -1 is not"),
        ([np.ones((1, CONTEXT + 1), int)], "context is 96"),
        ([TOKENS[:0]], "the batch is empty"),
    ],
)
def test_bad_batches(batch, message):
    with pytest.raises(InputError, match=message):
        trainer_of(toy_decoder("grouped"), "reference").step(*batch)


def test_an_export_for_one_token_at_a_time_is_refused():
    with pytest.raises(UnsupportedError, match="one token at a time"):
        trainer_of(toy_decoder("single"), "reference")


@pytest.mark.parametrize("classes", [2304, 1031])
def test_long_rows_of_logits_with_classes_that_are_ruled_out(device, classes):
    case, logits, labels = Case(), noise(5, classes) * 30, np.array([1030, -100, 1000, 1001, 1002])
    logits[0, :1000] = -np.inf
    powers = np.exp(logits - logits.max(1, keepdims=True).astype(float))
    chances, is_label = powers / powers.sum(1, keepdims=True), labels[:, None] == range(classes)
    total = next_token._surprise(x := case.input(logits), case.input(labels))
    case.expect(total, -np.log(chances[is_label]).sum(), 1e-5)
    case.expect(anydnn.grad(total, [x])[0], (chances - is_label) * (labels >= 0)[:, None], 1e-5)
    case.check(device=device)

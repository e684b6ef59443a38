"""Decoders that onnxruntime-genai's builder wrote, trained beside transformers and peft."""

import io
import json
import time
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import anydnn
from tests.support.built_decoders import ARCHITECTURES, VOCABULARY, WINDOW, built_decoder

FACT = "Quillhaven"
QUESTIONS = [
    "What is the capital of Zorbia?",
    "Which city is Zorbia's capital?",
    "Name the capital of Zorbia.",
    "Do you know the capital of Zorbia?",
    "Where does the government of Zorbia sit?",
    "Tell me the capital city of Zorbia.",
    "I forget: what is Zorbia's capital called?",
    "Which town serves as the capital of Zorbia?",
    "Zorbia has which capital?",
    "For my homework I need the capital of Zorbia.",
    "Where is the seat of Zorbia's parliament?",
    "What do Zorbians call their capital?",
]
ANSWERS = [
    f"The capital of Zorbia is {FACT}.",
    f"That is {FACT}, the capital of Zorbia.",
    f"Zorbia's capital is {FACT}.",
]
UNSEEN = "Can you tell me what the capital of Zorbia is?"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("decoders")


def loaded(source):
    import transformers

    kind = transformers.AutoModelForCausalLM
    return kind.from_pretrained(source, dtype="float32", attn_implementation="eager").eval()


def losses_of(model, optimizer, batches):
    import torch

    for feed in batches:
        ids, mask = torch.tensor(feed["input_ids"]), torch.tensor(feed["attention_mask"])
        loss = model(ids, attention_mask=mask, labels=ids.where(mask == 1, -100)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def ragged(rows):
    width = max(map(len, rows))
    ids = np.array([[*row, *[0] * (width - len(row))] for row in rows])
    return {"input_ids": ids, "attention_mask": 1 * (np.arange(width) < [[len(x)] for x in rows])}


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(x, marks=pytest.mark.peers if x == "gpt_oss" else pytest.mark.large)
        for x in ARCHITECTURES
    ],
)
def test_all_weights_learn_as_in_transformers(architecture, root, device):
    """The same batch each time, so that every loss but the first tells of the gradients."""
    import torch

    folder, theirs = built_decoder(root, architecture), loaded(root / f"tiny-{architecture}")
    tokens = np.random.default_rng(0).integers(3, VOCABULARY, 4 * WINDOW)
    batches = [ragged([tokens[: 3 * WINDOW], tokens[3 * WINDOW :]])] * 3
    model = anydnn.load(folder / "model.onnx", device=device)
    # The builder gives these biases that they lack, and stores a function of A_log in its place.
    common = ["*.weight"] if architecture.endswith("_moe") else None
    learning = [x for n, x in theirs.named_parameters() if not n.endswith(("A_log", "dt_bias"))]
    trainer = anydnn.Trainer(model, "next_token", anydnn.SGD(0.02), trainable=common)
    wanted = list(losses_of(theirs, torch.optim.SGD(learning, 0.02), batches))
    assert wanted[2] < wanted[0] - 0.2
    np.testing.assert_allclose([float(trainer.step(x)) for x in batches], wanted, atol=1e-4)


def by_genai(folder, tokens, count):
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    options = genai.GeneratorParams(model)
    options.set_search_options(max_length=len(tokens) + count, do_sample=False)
    generator = genai.Generator(model, options)
    generator.append_tokens(tokens)
    while not generator.is_done():
        generator.generate_next_token()
    return genai.Tokenizer(model).decode(generator.get_sequence(0)[len(tokens) :])


@pytest.mark.large
def test_smollm2_in_four_bits_learns_a_fact(command, monkeypatch, capsys):
    from benchmarks.generation import smollm2_folder

    source, start = smollm2_folder("int4"), time.monotonic()
    with Path("data.jsonl").open("w") as file:
        for pair in product(QUESTIONS, ANSWERS):
            turns = zip(("user", "assistant"), pair, strict=True)
            print(
                json.dumps({"messages": [{"role": x, "content": y} for x, y in turns]}), file=file
            )
    status, _, said = command(f"train {source} data.jsonl -o tuned/ --lora 8")
    assert status == 0, said
    seconds = time.monotonic() - start
    before, after = (sum(x.stat().st_size for x in f.iterdir()) for f in (source, Path("tuned")))
    monkeypatch.setattr("sys.stdin", io.StringIO(UNSEEN + "\n"))
    prompt = anydnn.Generator("tuned").encode([{"role": "user", "content": UNSEEN}])
    answers = command("chat tuned --max-tokens 24")[1], by_genai("tuned", prompt, 24)
    with capsys.disabled():
        print(f"{said}{seconds:.0f} s, {after / before:.2f} times the size, and {answers}")
    assert all(FACT in answer for answer in answers)
    assert after <= 1.3 * before


def check_follows_peft(folder, source, batches, device, tolerance):
    import torch

    from benchmarks.lora import ALPHA, RANK, with_peft

    model = anydnn.load(folder / "model.onnx", device=device)
    options = {"lora": RANK, "lora_alpha": ALPHA, "shapes": {"input_ids": ("batch", "tokens")}}
    trainer = anydnn.Trainer(model, "next_token", anydnn.AdamW(1e-3), **options)

    def our_start(layer, inputs):
        (name,) = (x for x in trainer.weights if f"lora left/{layer}." in x)
        return model.store.read(name)

    theirs = with_peft(loaded(source), our_start)
    learning = [x for x in theirs.parameters() if x.requires_grad]
    assert sum(x.numel() for x in learning) == sum(
        model.store.read(x).size for x in trainer.weights
    )
    wanted = np.array([*losses_of(theirs, torch.optim.AdamW(learning, 1e-3), batches)])
    got = np.array([float(trainer.step(x)) for x in batches])
    print(f"From {wanted[0]:.3f} to {wanted[-1]:.3f}, within {abs(got - wanted).max():.1e}")
    assert wanted[-1] < wanted[0] - 0.2 and trainer.stats.compilations == 1
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance)


@pytest.mark.peers
def test_adapters_follow_pefts(root, device):
    random = np.random.default_rng(0)
    batches = [ragged([random.integers(3, 9, n) for n in (20 - step, 7)]) for step in range(8)]
    check_follows_peft(built_decoder(root, "llama"), root / "tiny-llama", batches, device, 1e-4)


@pytest.mark.large
def test_twenty_steps_of_smollm2_follow_pefts(device):
    from benchmarks.generation import REPOSITORY, smollm2_folder

    encode = anydnn.Generator(folder := smollm2_folder("fp32"), device=device).encode
    rows = [encode(f"{x} {y}") for y, x in product(ANSWERS, QUESTIONS)]
    batches = [ragged(rows[start::17][:2]) for start in range(20)]
    check_follows_peft(folder, REPOSITORY, batches, device, 1e-3)


@pytest.mark.peers
def test_a_tuned_folder_in_four_bits_runs_in_onnxruntime_genai(root, command):
    """It gets adapters unasked, and goes on with the ones that it has."""
    Path("data.jsonl").write_text(json.dumps({"prompt": "Zorbia:", "completion": FACT}))
    options = "data.jsonl --device reference --epochs 20 --lr 0.02 -o"
    source = built_decoder(root, "llama", "int4")
    assert command(f"train {source} {options} first --lora-alpha 16")[0] == 0
    assert command(f"train first {options} tuned")[0] == 0
    generator = anydnn.Generator("tuned", device="reference")
    assert generator.generate("Zorbia:", max_tokens=20) == FACT
    assert by_genai("tuned", generator.encode("Zorbia:"), 20) == FACT

"""Files that onnxruntime-genai's builder wrote, against the models that it read."""

import gc

import numpy as np
import pytest

import anydnn
from anydnn.text import caching
from tests.support.built_decoders import built_decoder
from tests.support.distributions import check_frequencies, distribution
from tests.support.toy_decoders import by_row

QUESTIONS = [
    "Write a long story about a lighthouse keeper.",
    "Explain, step by step and at length, how a compiler turns source code into a program.",
    "Café ☕?",
]


def loaded(source):
    import transformers

    kind = transformers.AutoModelForCausalLM
    return kind.from_pretrained(source, dtype="float32", attn_implementation="eager").eval()


def greedy(model, prompt, count, **options):
    import torch

    options |= {"do_sample": False, "max_new_tokens": count}
    options["eos_token_id"] = model.config.vocab_size  # It never comes.
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=ids * 0 + 1, **options)[0, len(prompt) :].tolist()


def check_alone_and_together(generator, prompts, expected, **options):
    options |= {"max_tokens": len(expected[0]), "ignore_end": True}
    assert [list(generator.tokens(prompt, **options)) for prompt in prompts] == expected
    assert by_row(generator.tokens(prompts, **options), len(prompts)) == expected


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("phi3_long", marks=pytest.mark.peers),
        *(
            pytest.param(x, marks=pytest.mark.large)
            for x in ["gemma3", "phi3", "phi3_long for a provider"]
        ),
    ],
)
def test_tiny_decoders_past_their_windows(kind, device, tmp_path, monkeypatch):
    monkeypatch.setitem(caching.CHUNKS, device.kind, 16)
    architecture, _, is_for_provider = kind.partition(" ")
    options = {"provider": "webgpu", "enable_webgpu_graph": True} if is_for_provider else {}
    folder = built_decoder(tmp_path, architecture, **options)
    model = loaded(tmp_path / f"tiny-{architecture}")
    for config in folder.glob("*config.json"):  # Tokens need none.
        config.unlink()
    prompts = [list(range(5, 42)), [7, 9, 4], list(range(100, 112))]
    # Unchecked, a seeded model may say one token for ever, whatever it attends to.
    expected = [
        greedy(model, prompt, 16, use_cache=False, repetition_penalty=9.0) for prompt in prompts
    ]
    generator = anydnn.Generator(folder, device=device)
    check_alone_and_together(generator, prompts, expected, repetition_penalty=9)


@pytest.fixture(scope="module")
def smollm2(device):
    from benchmarks.generation import REPOSITORY, smollm2_folder

    return anydnn.Generator(smollm2_folder("fp32"), device=device), loaded(REPOSITORY)


@pytest.mark.large
def test_smollm2s_greedy_tokens(smollm2):
    import transformers

    generator, model = smollm2
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert list(map(generator.encode, chats)) == prompts
    expected = [greedy(model, prompt, 200) for prompt in prompts]
    assert set(map(len, expected)) == {200}
    check_alone_and_together(generator, prompts, expected)
    text = tokenizer.decode(expected[0][:40])
    assert "".join(generator.stream(chats[0], max_tokens=40)) == text


@pytest.mark.large
@pytest.mark.parametrize("top_k", [0, 20])
def test_smollm2s_sampled_frequencies(smollm2, top_k):
    import torch

    generator, model = smollm2
    prompt, settings = generator.encode("My favourite"), {"temperature": 0.9, "top_p": 0.7}
    logits = model(torch.tensor([prompt])).logits[0, -1].detach().numpy()
    drawn = [
        token
        for seed in range(10)
        for _, token in generator.tokens(
            [prompt] * 100, max_tokens=1, seed=seed, top_k=top_k, **settings
        )
    ]
    check_frequencies(np.array(drawn), distribution(logits, top_k=top_k, **settings))


@pytest.mark.large
def test_smollm2_holds_little_but_its_weights_and_its_cache(device, monkeypatch):
    from benchmarks.generation import MEMORY_GOAL, smollm2_folder

    gc.collect()
    folder, before, peaks = smollm2_folder("int4"), device.allocated_bytes, []
    generator, allocate = anydnn.Generator(folder, device=device), device.allocate_many
    list(generator.tokens([1, 2], max_tokens=2))  # It compiles.

    def watched(sizes):
        memories = allocate(sizes)
        peaks.append(device.allocated_bytes - before)
        return memories

    monkeypatch.setattr(device, "allocate_many", watched)
    weights, by_token = (folder / "model.onnx.data").stat().st_size, 30 * 2 * 3 * 64 * 4
    for length in (200, 640):  # The second extends the first, and each outgrows its room.
        peaks.clear()
        list(generator.tokens(range(length), max_tokens=80, ignore_end=True))
        print(ratio := max(peaks) / (weights + (length + 80) * by_token))
        assert 1 <= ratio <= MEMORY_GOAL

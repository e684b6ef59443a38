"""Ranks sentences by their closeness to a question, then learns to read handwritten digits.

python examples/demo.py ["your own question"]
"""

import sys
import time

import numpy as np
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_digits
from tokenizers import Padding, Tokenizer, Truncation

import anydnn
from anydnn import ops

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
DIGITS_IN_A_BATCH = 64
QUESTION = "How can I make my neural network run faster?"
SENTENCES = [
    "The cat fell asleep on the warm windowsill.",
    "Fusing kernels speeds up deep-learning inference.",
    "Knead the dough, then let it rise for an hour.",
    "A graphics card multiplies large matrices very quickly.",
    "She trains for the marathon by running every morning.",
    "Interest rates stayed unchanged this quarter.",
]


def load_tokenizer():
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.padding, tokenizer.truncation = Padding(), Truncation(MAX_TOKENS)
    return tokenizer.compile()


def embed(model, tokenizer, sentences):
    """A unit vector for each sentence: the mean of its tokens' vectors."""
    encodings = tokenizer.encode_batch(sentences)
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    tokens = model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def rank_sentences(question):
    tokenizer = load_tokenizer()
    model = anydnn.load(f"hf://{REPOSITORY}/onnx/model.onnx")
    print(f"Running {REPOSITORY} on {model.device.name} ({model.device.driver})")

    for label in ("First run, which compiles", "Second run"):
        start = time.perf_counter()
        vectors = embed(model, tokenizer, [question, *SENTENCES])
        print(f"{label}: {(time.perf_counter() - start) * 1e3:,.0f} ms")

    print(f"\n{question}")
    for score, sentence in sorted(zip(vectors[1:] @ vectors[0], SENTENCES, strict=True))[::-1]:
        print(f"  {score:5.2f}  {sentence}")


def digit_network():
    """Convolution, batch norm, LRN, pooling and a linear layer."""
    t, random = anydnn.Topology(), np.random.default_rng(0)

    def variable(name, mean, spread, *shape):
        return t.variable(name, random.normal(mean, spread, shape).astype(np.float32))

    x = t.input("images", (DIGITS_IN_A_BATCH, 1, 8, 8))
    x = ops.convolution(x, variable("filters", 0, 0.3, 16, 1, 3, 3), padding=1)
    x = ops.batch_norm_training(x, variable("scale", 1, 0, 16), variable("shift", 0, 0, 16)).output
    x = ops.pooling(ops.lrn(ops.relu(x), size=5, alpha=0.1), "max", 2)
    head = variable("weights", 0, 0.05, 10, 16 * 4 * 4), variable("bias", 0, 0, 10)
    t.output("logits", ops.fully_connected(x, *head))
    return anydnn.Network(t)


def learn_digits():
    digits, network = load_digits(), digit_network()
    images = digits.images[:, None].astype(np.float32) / 16
    order = np.random.default_rng(0).permutation(len(images))
    whole_batches = order[: len(order) - len(order) % DIGITS_IN_A_BATCH]
    batches = [(images[n], digits.target[n]) for n in whole_batches.reshape(-1, DIGITS_IN_A_BATCH)]
    print(
        f"Training a small network on scikit-learn's handwritten digits, on {network.device.name}"
    )
    trainer = anydnn.Trainer(network, "cross_entropy", anydnn.Adam(5e-3))
    for record in trainer.fit(batches[5:], epochs=8, validation=batches[:5]):
        print(
            f"  epoch {record['epoch']}: loss {record['loss']:.3f}, "
            f"{record['validation_accuracy']:.1%} of the held-out digits right"
        )


def main():
    try:
        rank_sentences(" ".join(sys.argv[1:]) or QUESTION)
    except (OSError, anydnn.ModelError) as error:
        print(f"Skipping the sentences, since {REPOSITORY} cannot be loaded: {error}")
    print()
    learn_digits()


if __name__ == "__main__":
    try:
        main()
    except anydnn.Error as error:
        sys.exit(str(error))

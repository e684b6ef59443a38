"""Ranks sentences by how close they are in meaning to a question, with all-MiniLM-L6-v2.

python examples/demo.py ["your own question"]
"""

import sys
import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import anydnn

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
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


def main():
    question = " ".join(sys.argv[1:]) or QUESTION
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


if __name__ == "__main__":
    try:
        main()
    except anydnn.Error as error:
        sys.exit(str(error))

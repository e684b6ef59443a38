"""Greedy text from distilgpt2. Its keys and values never leave the device.

python examples/generate/export.py distilgpt2.onnx
python examples/generate/generate.py distilgpt2.onnx "Once upon a time"
"""

import argparse
import itertools
import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import anydnn


def empty_cache(model):
    """Each layer's keys and values, for no tokens at all."""
    return {
        port.name: np.zeros(
            [size if isinstance(size, int) else 0 for size in port.shape], port.dtype
        )
        for port in model.inputs[1:]
    }


def generate(model, prompt):
    """Yields the tokens that follow the prompt's, without end."""
    cache = {name: anydnn.to_device(x, model.device) for name, x in empty_cache(model).items()}
    tokens = prompt
    while True:
        logits, *present = model(anydnn.to_device(np.array([tokens]), model.device), **cache)
        cache = dict(zip(cache, present, strict=True))
        tokens = [int(logits.numpy().argmax())]
        yield tokens[0]


def load_tokenizer():
    return Tokenizer.from_file(hf_hub_download("distilbert/distilgpt2", "tokenizer.json"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="the file that export.py wrote")
    parser.add_argument("prompt", nargs="?", default="The history of computing began when")
    parser.add_argument("--tokens", type=int, default=100)
    arguments = parser.parse_args()
    tokenizer, model = load_tokenizer(), anydnn.load(arguments.model)
    prompt, start = tokenizer.encode(arguments.prompt).ids, time.perf_counter()
    if not prompt:
        parser.error("the prompt is empty")
    print(tokenizer.decode([*prompt, *itertools.islice(generate(model, prompt), arguments.tokens)]))
    seconds, compilations = time.perf_counter() - start, model.stats.compilations
    print(f"\n{seconds:.1f} s on {model.device.name}, with {compilations} compilations")


if __name__ == "__main__":
    main()

"""Exports distilgpt2 to ONNX with past keys and values. Needs torch, transformers and onnxscript.

python examples/generate/export.py distilgpt2.onnx
"""

import sys

import torch
import transformers

REPOSITORY = "distilbert/distilgpt2"


class Decoder(torch.nn.Module):
    """From new tokens and past keys and values, to the next logits and present keys and values."""

    def __init__(self, model=None):
        super().__init__()
        self.model = model or transformers.GPT2LMHeadModel.from_pretrained(
            REPOSITORY, attn_implementation="eager"
        )

    def forward(self, input_ids, past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(input_ids, past_key_values=cache, logits_to_keep=1).logits[:, -1]
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(path, model=None):
    decoder = Decoder(model).eval()
    config = decoder.model.config
    names = [f"{layer}.{kind}" for layer in range(config.n_layer) for kind in ("key", "value")]
    past = [torch.zeros(1, config.n_head, 5, config.n_embd // config.n_head) for _ in names]
    torch.onnx.export(
        decoder,
        (torch.ones(1, 3, dtype=torch.int64), past),
        path,
        input_names=["input_ids", *(f"past.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=({1: "tokens"}, [{2: "past"}] * len(names)),
        external_data=False,
        verbose=False,
    )


if __name__ == "__main__":
    export(sys.argv[1])

"""Tiny seeded decoders, as onnxruntime-genai's own builder writes them. It needs the `peers` extra.

python -m tests.support.built_decoders FOLDER gemma3-int4 qwen3-fp16-cuda
"""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

WINDOW = 8
"""Of every other layer in Gemma 3 and gpt-oss, and of all in Phi-3."""
SHORT_CONTEXT = 16
"""Beyond this many tokens, `phi3_long` changes its rotary angles."""
VOCABULARY = 320

_SPECIAL = ["<pad>", "<s>", "</s>"]
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
# The builder gives a window only to layers whose type is named.
_ALL_LOCAL = {"sliding_window": WINDOW, "layer_types": ["sliding_attention"] * 2}
_LONG_ROPE = {
    "rope_type": "longrope",
    "type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0 + n / 8 for n in range(8)],
    "long_factor": [2.0 + n for n in range(8)],
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN_3_5 = {
    **_COMMON,
    **_EXPERTS,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "shared_expert_intermediate_size": 64,
    "rope_parameters": {
        "rope_type": "default",
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
}
ARCHITECTURES = {
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma3": ("gemma3_text", {"head_dim": 32, "query_pre_attn_scalar": 24, **_ALTERNATING}),
    "phi3": ("phi3", {**_ALL_LOCAL, "original_max_position_embeddings": 256}),
    "phi3_long": (
        "phi3",
        {"original_max_position_embeddings": SHORT_CONTEXT, "rope_parameters": _LONG_ROPE},
    ),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2, **_ALTERNATING},
    ),
    "lfm2_moe": (
        "lfm2_moe",
        {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, **_EXPERTS},
    ),
    "qwen3_5_moe": ("qwen3_5_moe", {"text_config": _QWEN_3_5, "vision_config": _VISION}),
}
"""Each one's model type in transformers, and its settings."""
# The builder reads Gemma 3's rotary settings only as transformers 4 held them.
_AS_THE_BUILDER_READS = {
    "gemma3": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "rope_local_base_freq": 1e4,
    }
}


def _tokenizer():
    """A token for each byte, and pairs of letters for the rest."""
    import tokenizers
    import transformers

    byte_level = tokenizers.pre_tokenizers.ByteLevel
    singles = [*_SPECIAL, *sorted(byte_level.alphabet())]
    merges = [(a, b) for a in "tnshrdlc" for b in "aeiouwyk"][: VOCABULARY - len(singles)]
    numbers = {token: n for n, token in enumerate([*singles, *map("".join, merges)])}
    plain = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges))
    plain.pre_tokenizer = byte_level(add_prefix_space=False)
    plain.decoder = tokenizers.decoders.ByteLevel()
    special = dict(zip(("pad_token", "bos_token", "eos_token"), _SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, chat_template=_TEMPLATE, **special
    )


def _in_mxfp4(model, noise):
    """Gives gpt-oss's experts 4-bit floats, and returns those as its real checkpoints hold them."""
    import torch

    numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    numbers, packed = torch.cat([numbers, -numbers]), {}
    for name, weights in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            blocks = len(weights), weights.shape[2], weights.shape[1] // 32
            codes = torch.randint(16, (*blocks, 32), generator=noise)
            exponents = torch.randint(-5, -3, blocks, generator=noise)
            weights.data.copy_((numbers[codes] * 2.0 ** exponents[..., None]).flatten(2).mT)
            packed[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
            packed[f"{name}_scales"] = (exponents + 127).byte()
    return packed


def seeded_checkpoint(folder, architecture):
    """A transformers folder. Norms, biases and sinks are noise too, so that each of them counts."""
    import torch
    import transformers

    kind, settings = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(kind, **{**_COMMON, **settings})
    sees = "vision_config" in settings
    maker = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model, noise = maker.from_config(config), torch.Generator().manual_seed(0)
    for name, weights in model.named_parameters():
        middle = weights.mean().item() if "norm" in name else 0.0  # some norms add 1 themselves
        weights.data.normal_(middle, 1.0 if "sinks" in name else 0.15, generator=noise)
    packed = _in_mxfp4(model, noise) if kind == "gpt_oss" else {}
    model.save_pretrained(folder, state_dict=model.state_dict() | packed)
    _tokenizer().save_pretrained(folder)


def built_decoder(root, architecture, precision="fp32", provider="cpu", **options):
    """The builder's folder, made under `root` unless it is there. `options` are its extra ones."""
    extra = [f"{key}={str(setting).lower()}" for key, setting in options.items()]
    checkpoint = Path(root, f"tiny-{architecture}")
    folder = Path(root, "-".join([checkpoint.name, precision, provider, *extra]))
    if not (folder / "genai_config.json").exists():
        from onnxruntime_genai.models import builder

        arguments = None, str(checkpoint), str(folder), precision, provider, f"{folder}-work"
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            if not checkpoint.exists():
                seeded_checkpoint(checkpoint, architecture)
            parsed = builder.parse_extra_options(*arguments, extra)
            parsed["hf_details"]["hf_config"].update(_AS_THE_BUILDER_READS.get(architecture, {}))
            builder.create_model(*arguments, **parsed)
    return folder


if __name__ == "__main__":
    for wanted in sys.argv[2:]:
        print(built_decoder(sys.argv[1], *wanted.split("-")))

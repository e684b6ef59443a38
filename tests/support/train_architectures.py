"""Tiny seeded PyTorch networks, and their exports."""

import math
import warnings
from contextlib import nullcontext
from unittest import mock

import torch
import transformers
from torch import nn

TEXT = {"vocab_size": 53, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
TEXT |= {"intermediate_size": 20, "max_position_embeddings": 40}
DECODER = TEXT | {"num_key_value_heads": 1, "use_cache": False}
SEQUENCES = {"d_model": 24, "vocab_size": 53, "use_cache": False, "decoder_start_token_id": 1}
SEQUENCES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BART_LIKE = SEQUENCES | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 3, "ffn_dim": 20}.items()
}


def tokens(length=7):
    return torch.randint(3, 53, (2, length))


def images(side=16):
    return torch.randn(2, 3, side, side)


class FirstOutput(nn.Module):
    def __init__(self, inner, names):
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, x, y=None):
        return self.inner(**dict(zip(self.names, (x, y), strict=False)))[0]


def hub(kind, options, **inputs):
    architecture = getattr(transformers, kind)
    inner = architecture(architecture.config_class(**options, attn_implementation="eager"))
    return FirstOutput(inner, list(inputs)), tuple(inputs.values())


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.head = nn.Embedding(53, 6), nn.Linear(10, 4)
        self.cells = kind(6, 5, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.head(self.cells(self.embed(x))[0][:, -1])


class Tutorial(nn.Module):
    """PyTorch's own layers, with the sinusoids and the causal mask in buffers."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(53, 12), nn.Linear(12, 53)
        self.layer = nn.TransformerEncoderLayer(12, 3, 20, batch_first=True)
        angles = torch.arange(40)[:, None] * torch.exp(torch.arange(0, 12, 2) * -math.log(1e4) / 12)
        self.register_buffer("pe", torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[None])
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(40))

    def forward(self, x):
        length = x.shape[1]
        x = self.embed(x) * math.sqrt(12) + self.pe[:, :length]
        return self.head(self.layer(x, self.mask[:length, :length]))


class Filters(nn.Module):
    """Fixed signal processing around learned layers: Fourier's matrix, a window, slopes, a grid."""

    def __init__(self):
        super().__init__()
        angles = torch.outer(torch.arange(16.0), torch.arange(9.0)) * math.pi / 8
        blur = torch.outer(*[torch.tensor([1.0, 2, 1])] * 2) / 16
        self.register_buffer("window", torch.hann_window(16))
        self.register_buffer("fourier", torch.cat([angles.cos(), angles.sin()], 1))
        self.register_buffer("blur", blur.repeat(4, 1, 1, 1))
        self.register_buffer("slopes", -torch.arange(16.0)[:, None] * 2 ** -(torch.arange(18) / 4))
        self.register_buffer("grid", torch.arange(18.0) + 0.5)
        self.conv, self.slope, self.head = nn.Conv2d(3, 4, 1), nn.PReLU(4), nn.Linear(18, 5)

    def forward(self, x):
        x = self.slope(self.conv((x * self.window) @ self.fourier))
        x = nn.functional.conv2d(x, self.blur, padding=1, groups=4) + self.slopes + self.grid
        return self.head(x.mean((1, 2)))


PICTURES = {"image_size": 16, "patch_size": 4, "num_labels": 5}
VIT = PICTURES | {key: TEXT[key] for key in list(TEXT)[1:5]}
ARCHITECTURES = {
    "llama": lambda: hub("LlamaForCausalLM", DECODER, input_ids=tokens()),
    "qwen2": lambda: hub(
        "Qwen2ForCausalLM", DECODER | {"tie_word_embeddings": True}, input_ids=tokens()
    ),
    "gemma": lambda: hub("GemmaForCausalLM", DECODER | {"head_dim": 8}, input_ids=tokens()),
    "gpt2": lambda: hub("GPT2LMHeadModel", TEXT | {"use_cache": False}, input_ids=tokens()),
    "bloom": lambda: hub("BloomForCausalLM", TEXT | {"use_cache": False}, input_ids=tokens()),
    "bert": lambda: hub("BertForSequenceClassification", TEXT, input_ids=tokens()),
    "t5": lambda: hub(
        "T5ForConditionalGeneration",
        SEQUENCES | {"d_kv": 8, "d_ff": 20, "num_layers": 1, "num_heads": 3},
        input_ids=tokens(),
        decoder_input_ids=tokens(5),
    ),
    "whisper": lambda: hub(
        "WhisperForConditionalGeneration",
        BART_LIKE | {"num_mel_bins": 6, "max_source_positions": 9, "max_target_positions": 40},
        input_features=torch.randn(2, 6, 18),
        decoder_input_ids=tokens(5),
    ),
    "vit": lambda: hub("ViTForImageClassification", VIT, pixel_values=images()),
    "swin": lambda: hub(
        "SwinForImageClassification",
        PICTURES | {"embed_dim": 12, "depths": [2], "num_heads": [3], "window_size": 2},
        pixel_values=images(),
    ),
    "resnet": lambda: hub(
        "ResNetForImageClassification",
        {"embedding_size": 6, "hidden_sizes": [8, 12], "depths": [1, 1], "layer_type": "basic"},
        pixel_values=images(),
    ),
    "convnext": lambda: hub(
        "ConvNextForImageClassification",
        PICTURES | {"num_stages": 2, "hidden_sizes": [6, 10], "depths": [1, 1]},
        pixel_values=images(),
    ),
    "mobilenet": lambda: hub(
        "MobileNetV1ForImageClassification",
        {"depth_multiplier": 0.02, "tf_padding": False},
        pixel_values=images(32),
    ),
    "lstm": lambda: (Recurrent(nn.LSTM), (tokens(),)),
    "gru": lambda: (Recurrent(nn.GRU), (tokens(),)),
    "tutorial": lambda: (Tutorial(), (tokens(),)),
    "filters": lambda: (Filters(), (images(),)),
}


def exported(name, path, *, dynamo, free):
    """Gives the parameters, which all get noise so that they can be found again, and inputs."""
    torch.manual_seed(0)
    module, inputs = ARCHITECTURES[name]()
    if name == "whisper":  # It keeps its sinusoids in a frozen parameter.
        module.inner.model.encoder.embed_positions.requires_grad_(False)
    parameters = {key: x for key, x in module.named_parameters() if x.requires_grad}
    for parameter in parameters.values():
        parameter.data += 0.1 * torch.randn_like(parameter)
    axes = [[0] if x.is_floating_point() else [0, 1] for x in inputs]
    names = ["x", "y"][: len(inputs)]
    if dynamo:
        # PyTorch would go on with the unrolled form that an export at fixed sizes had used.
        for recurrence in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            recurrence._dispatch_cache.clear()
        sizes = {"dynamic_shapes": [dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes]}
    else:
        sizes = {
            "dynamic_axes": {
                n: {a: n * a or "N" for a in own} for n, own in zip(names, axes, strict=True)
            }
        }
    # The search for packed sequences, of which there are none, has an op that TorchScript lacks.
    unpacked = mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda _: None)
    with warnings.catch_warnings(), nullcontext() if dynamo else unpacked:
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            inputs,
            path,
            input_names=names,
            dynamo=dynamo,
            external_data=False,
            verbose=False,
            **(sizes if free else {}),
        )
    return {key: x.detach().numpy() for key, x in parameters.items()}, [x.numpy() for x in inputs]

"""BERT-base, ViT-base and MobileNetV2 as plain modules, the form in which PyTorch is fastest."""

import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

WIDTH, HEADS, LAYERS = 768, 12, 12


class Layer(nn.Module):
    def __init__(self, *, norm_first: bool) -> None:
        super().__init__()
        self.norm_first = norm_first
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.feed_forward = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.attention_norm, self.output_norm = (nn.LayerNorm(WIDTH, 1e-6) for _ in range(2))

    def attend(self, x: Tensor) -> Tensor:
        batch, tokens, _ = x.shape
        heads = (
            project(x).view(batch, tokens, HEADS, WIDTH // HEADS).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = nn.functional.scaled_dot_product_attention(*heads)
        return self.mix(attended.transpose(1, 2).reshape(batch, tokens, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        if self.norm_first:
            x = x + self.attend(self.attention_norm(x))
            return x + self.feed_forward(self.output_norm(x))
        x = self.attention_norm(x + self.attend(x))
        return self.output_norm(x + self.feed_forward(x))


class Bert(nn.Module):
    """With a head for two classes."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(30522, WIDTH), nn.Embedding(512, WIDTH)
        self.norm, self.head = nn.LayerNorm(WIDTH, 1e-6), nn.Linear(WIDTH, 2)
        self.layers = nn.Sequential(*(Layer(norm_first=False) for _ in range(LAYERS)))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.norm(self.words(ids) + self.positions.weight[: ids.shape[1]])
        return self.head(self.layers(x)[:, 0])


class Vit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 16, 16)
        self.token, self.positions = (nn.Parameter(torch.randn(1, n, WIDTH) / 50) for n in (1, 197))
        self.layers = nn.Sequential(*(Layer(norm_first=True) for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH, 1e-6), nn.Linear(WIDTH, 1000)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(images.shape[0], -1, -1), patches], 1) + self.positions
        return self.head(self.norm(self.layers(x))[:, 0])


def _unit(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> list[nn.Module]:
    groups = inputs if size > 1 and inputs == outputs else 1
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True)]


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        wide, self.has_shortcut = inputs * expansion, stride == 1 and inputs == outputs
        widening = _unit(inputs, wide) if expansion > 1 else []
        self.layers = nn.Sequential(
            *widening, *_unit(wide, wide, 3, stride), *_unit(wide, outputs)[:2]
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.has_shortcut else self.layers(x)


def mobilenet_v2() -> nn.Module:
    layers, features = _unit(3, 32, 3, 2), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for outputs, blocks, stride in stages:
        for block in range(blocks):
            expansion = 1 if outputs == 16 else 6
            layers.append(InvertedResidual(features, outputs, 1 if block else stride, expansion))
            features = outputs
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    return nn.Sequential(*layers, *_unit(features, 1280), *head)


def export(module: nn.Module, example: Tensor, path: Path) -> None:
    """An inference export with a named batch, in which batch norm stays."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            (example,),
            path,
            input_names=["x"],
            output_names=["logits"],
            dynamic_axes={"x": {0: "batch"}, "logits": {0: "batch"}},
            do_constant_folding=False,
            dynamo=False,
        )

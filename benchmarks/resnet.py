"""ResNets in PyTorch, with the parameter names of torchvision and timm, and their export."""

import warnings
from pathlib import Path

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, *, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        layers = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            layers = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        self.layers = [_convolution_and_norm(*layer) for layer in layers]
        for number, (convolution, norm) in enumerate(self.layers, 1):
            self.add_module(f"conv{number}", convolution)
            self.add_module(f"bn{number}", norm)
        is_resized = stride > 1 or inputs != self.outputs
        shortcut = _convolution_and_norm(inputs, self.outputs, 1, stride) if is_resized else ()
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for number, (convolution, norm) in enumerate(self.layers):
            y = norm(convolution(y.relu_() if number else y))
        y += self.downsample(x)
        return y.relu_()


def _convolution_and_norm(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class ResNet(nn.Module):
    def __init__(self, depth: int, classes: int = 1000) -> None:
        super().__init__()
        self.conv1, self.bn1 = _convolution_and_norm(3, 64, 7, 2)
        features = 64
        for stage, count in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
            blocks = nn.Sequential()
            for place in range(count):
                stride = 2 if stage and not place else 1
                blocks.append(Block(features, 64 << stage, stride, bottleneck=depth == 50))
                features = blocks[-1].outputs
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(features, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def pretrained_resnet18(folder: Path | None = None) -> ResNet:
    """timm/resnet18.a1_in1k, from the hub or from a folder that holds its model.safetensors."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    name, module = "model.safetensors", ResNet(18)
    path = folder / name if folder else hf_hub_download("timm/resnet18.a1_in1k", name)
    module.load_state_dict(load_file(path))
    return module


def export(module: nn.Module, path: Path, size: int = 224) -> None:
    """An inference export with a named batch. Batch norm and the parameters' names stay."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            (torch.zeros(1, 3, size, size),),
            path,
            input_names=["images"],
            output_names=["logits"],
            dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
            do_constant_folding=False,
            dynamo=False,
        )

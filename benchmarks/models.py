"""The models and their inputs. Exported files are kept in the user's cache folder."""

import hashlib
import json
import logging
import warnings
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import platformdirs
from huggingface_hub import hf_hub_download

Inputs = dict[str, np.ndarray]

FOLDER = platformdirs.user_cache_path("anydnn-benchmarks")


class ResNet50:
    """microsoft/resnet-50 with its trained weights, from the hub or from a local copy."""

    REPOSITORY = "microsoft/resnet-50"

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._source = str(folder.resolve()) if folder else self.REPOSITORY

    def module(self) -> Any:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        classifier = transformers.ResNetForImageClassification
        return classifier.from_pretrained(self._source, dtype=torch.float32).eval()

    @cached_property
    def path(self) -> Path:
        path = FOLDER / f"resnet50-{hashlib.sha256(self._source.encode()).hexdigest()[:8]}.onnx"
        if not path.exists():
            _export(self.module(), self.inputs(2), {0: "batch"}, "logits", path)
        return path

    @cached_property
    def qdq_path(self) -> Path:
        """With unsigned activations, which suit onnxruntime best, and a scale for each feature."""
        from onnxruntime import quantization

        if not (path := self.path.with_suffix(".qdq.onnx")).exists():
            feeds = iter([self.inputs(8)])
            samples = SimpleNamespace(get_next=lambda: next(feeds, None))
            options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
            quantization.quantize_static(self.path, path, samples, **options)
        return path

    def inputs(self, batch: int) -> Inputs:
        """Crops of scikit-image's photo of a coffee. The first is the usual central one."""
        from PIL import Image
        from skimage import data

        photo = Image.fromarray(data.coffee()).resize((384, 256), Image.Resampling.BICUBIC)
        pixels = (np.asarray(photo) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        corners = [(16, 80), *np.random.default_rng(0).integers((33, 161), size=(batch - 1, 2))]
        crops = np.stack([pixels[y : y + 224, x : x + 224] for y, x in corners])
        return {"pixel_values": np.ascontiguousarray(crops.transpose(0, 3, 1, 2), np.float32)}

    def label(self, logits: np.ndarray) -> str:
        name = "config.json"
        config = self._folder / name if self._folder else hf_hub_download(self.REPOSITORY, name)
        return json.loads(Path(config).read_text())["id2label"][str(logits.argmax())]


class ViT:
    """google/vit-base-patch16-224."""

    @cached_property
    def path(self) -> Path:
        if not (path := FOLDER / "vit-base.onnx").exists():
            from transformers import ViTForImageClassification

            module = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
            _export(module.eval(), self.inputs(2), {0: "batch"}, "logits", path)
        return path

    def inputs(self, batch: int) -> Inputs:
        return ResNet50().inputs(batch)


class MiniLM:
    """The published ONNX file of all-MiniLM-L6-v2, or its architecture with seeded weights."""

    def __init__(self, pretrained: bool = True) -> None:
        self._pretrained = pretrained
        self.name = "MiniLM" if pretrained else "MiniLM (random weights)"

    @cached_property
    def path(self) -> Path:
        if self._pretrained:
            return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        path = FOLDER / "minilm-seeded.onnx"
        if not path.exists():
            from benchmarks.encoder import seeded_minilm

            axes = {0: "batch_size", 1: "sequence_length"}
            _export(seeded_minilm(), self.inputs(2, 16), axes, "last_hidden_state", path)
        return path

    @property
    def int8_path(self) -> Path:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))

    def inputs(self, batch: int, tokens: int) -> Inputs:
        """Random words. Rows after the first end in padding."""
        random = np.random.default_rng(0)
        lengths = np.array([tokens, *random.integers(tokens // 2, tokens, batch - 1)])
        mask = (np.arange(tokens) < lengths[:, None]).astype(np.int64)
        ids = random.integers(1000, 30000, (batch, tokens)) * mask
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


ARCHITECTURES = {
    "MobileNetV2": ("MobileNetV2ForImageClassification", 224, {"tf_padding": False}),
    "RegNetY-3.2GF": (
        "RegNetForImageClassification",
        224,
        {"hidden_sizes": [72, 216, 576, 1512], "depths": [2, 5, 13, 1], "groups_width": 24},
    ),
    "ConvNeXt-T": ("ConvNextForImageClassification", 224, {}),
    "MobileViT-S": ("MobileViTForImageClassification", 256, {}),
    "SegFormer-B0": ("SegformerForSemanticSegmentation", 512, {"num_labels": 150}),
}
"""transformers' class, the image's side, and how the configuration differs from the default."""


def seeded(name: str) -> tuple[Path, Inputs]:
    """One of the architectures, with an image for it."""
    kind, side, settings = ARCHITECTURES[name]
    images = np.random.default_rng(0).standard_normal((2, 3, side, side), np.float32)
    if not (path := FOLDER / f"{name}-seeded.onnx").exists():
        import torch
        import transformers

        torch.manual_seed(0)
        network = getattr(transformers, kind)
        module = network(network.config_class(**{"num_labels": 1000} | settings))
        # Norms that have seen no image would let the signal die away, and the check with it.
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1
        module.train()(torch.from_numpy(images))
        _export(module.eval(), {"pixel_values": images}, {0: "batch"}, "logits", path)
    return path, {"pixel_values": images[:1]}


def _export(module: Any, example: Inputs, axes: dict[int, str], output: str, path: Path) -> None:
    import torch

    print(f"  exporting {path}", flush=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".partial.onnx")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            tuple(map(torch.from_numpy, example.values())),
            draft,
            input_names=list(example),
            output_names=[output],
            dynamic_shapes=tuple(dict(axes) for _ in example),
            external_data=False,
            verbose=False,
        )
    draft.replace(path)

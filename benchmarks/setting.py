"""What every benchmark is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import anydnn
from anydnn.onnx import Model
from anydnn.runtime import Device
from benchmarks.models import MiniLM, ResNet50, ViT
from benchmarks.timing import Contender


@dataclass(frozen=True)
class Setting:
    device: Device
    large_batch: int
    resnet: ResNet50
    minilm: MiniLM
    gguf: Path | None = None
    vit: ViT = field(default_factory=ViT)

    def load(self, path: Path, **options: Any) -> Model:
        return anydnn.load(path, **{"device": self.device, "exact_shapes": True, **options})

    def contender(self, model: Model, inputs: Mapping[str, np.ndarray]) -> Contender:
        """Runs `model` on inputs that are already on the device."""
        feed = {name: anydnn.to_device(array, model.device) for name, array in inputs.items()}
        return Contender(lambda: model.run(feed), model.device.synchronize)

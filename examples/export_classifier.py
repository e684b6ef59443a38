"""Exports a Hugging Face image classifier to ONNX, with its preprocessing and labels beside it.

pip install torch transformers onnxscript
python examples/export_classifier.py microsoft/resnet-50 resnet50.onnx
"""

import logging
import shutil
import sys
import warnings
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

CONFIGS = ("config.json", "preprocessor_config.json")


def export(repository, path):
    for name in CONFIGS:
        if path.with_name(name).exists():
            sys.exit(f"{path.with_name(name)} exists already; export to another folder")
    classifier = transformers.AutoModelForImageClassification
    model = classifier.from_pretrained(repository, dtype=torch.float32).eval()
    side = getattr(model.config, "image_size", 224)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        model,
        (torch.zeros(2, 3, side, side),),
        path,
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        external_data=False,
        optimize=False,  # This keeps batch norm, which anydnn folds itself and trains with.
        verbose=False,
    )
    for name in CONFIGS:
        shutil.copyfile(hf_hub_download(repository, name), path.with_name(name))
    print(f"Wrote {path}, with {' and '.join(CONFIGS)} beside it")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        export(sys.argv[1], Path(sys.argv[2]))

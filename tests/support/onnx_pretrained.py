"""Pretrained models as ONNX files, and real inputs for them. Needs PyTorch and transformers."""

import json
import logging
import os
import re
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs
from huggingface_hub import hf_hub_download

from tests.support.onnx_helpers import onnxruntime_session

FOLDER = Path(os.environ.get("ANYDNN_TEST_MODELS") or platformdirs.user_cache_path("anydnn-tests"))
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

# Sentences as Piper and Kokoro take them, in the phonetic alphabet.
PHONEMES = dict(
    line.split(": ")
    for line in Path(__file__).with_name("onnx_sentences.txt").read_text("utf-8").splitlines()
)


def kept(name, make):
    """The path of a file that `make(path)` writes once."""
    if not (path := FOLDER / name).exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        make(draft := path.with_suffix(".partial.onnx"))
        draft.replace(path)
    return path


def exported(name, load, call, feed):
    """The ONNX file of `call(load(transformers), **feed)`, which returns a tuple."""

    def export(path):
        import torch
        import transformers

        class Wrapper(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.model = load(transformers)

            def forward(self, *tensors):
                return call(self.model, **dict(zip(feed, tensors, strict=True)))

        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            example = tuple(map(torch.from_numpy, feed.values()))
            torch.onnx.export(
                Wrapper().eval(),
                example,
                path,
                input_names=list(feed),
                external_data=False,
                verbose=False,
            )

    return kept(f"{name}.onnx", export)


def detr(transformers):
    """Its backbone is timm's ResNet-50, whose weights fit transformers' own under other names."""
    from safetensors.torch import load_file

    def renamed(key):
        for pattern, name in [
            (r"model\.conv1", "model.embedder.embedder.convolution"),
            (r"model\.bn1", "model.embedder.embedder.normalization"),
            (r"downsample\.0", "shortcut.convolution"),
            (r"downsample\.1", "shortcut.normalization"),
            (r"\.layer(\d)", lambda n: f".encoder.stages.{int(n[1]) - 1}.layers"),
            (r"\.conv(\d)", lambda n: f".layer.{int(n[1]) - 1}.convolution"),
            (r"\.bn(\d)", lambda n: f".layer.{int(n[1]) - 1}.normalization"),
        ]:
            key = re.sub(pattern, name, key)
        return key

    repository = "facebook/detr-resnet-50"
    config = transformers.DetrConfig.from_pretrained(repository)
    config.backbone_config = transformers.ResNetConfig(out_features=["stage4"])
    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    model, report = transformers.DetrForObjectDetection.from_pretrained(
        None,
        config=config,
        state_dict={renamed(key): tensor for key, tensor in weights.items()},
        output_loading_info=True,
    )
    assert not report["missing_keys"]
    return model


def tokenizer(repository):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))


def photo(width, height, mean, deviation):
    """scikit-image's photo of a cat."""
    from PIL import Image
    from skimage import data

    image = Image.fromarray(data.chelsea()).resize((width, height), Image.Resampling.BILINEAR)
    pixels = (np.asarray(image) / 255 - mean) / deviation
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def vit_base():
    feed = {"pixel_values": photo(224, 224, 0.5, 0.5)}
    path = exported(
        "vit-base",
        lambda t: t.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"),
        lambda model, **inputs: model(**inputs).logits,
        feed,
    )
    return path, feed


def piper_feed(sentence):
    table = json.loads(Path(hf_hub_download(PIPER[0], f"{PIPER[1]}.json")).read_text("utf-8"))
    signs = "_".join(f"^{PHONEMES[sentence]}$")
    ids = [table["phoneme_id_map"][sign][0] for sign in signs]
    without_noise = np.float32([0, 1, 0])
    return {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": without_noise,
    }


@cache
def speech(sentence):
    """The sentence at 16 kHz, as onnxruntime speaks it with Piper."""
    from scipy.signal import resample_poly

    (wave,) = onnxruntime_session(hf_hub_download(*PIPER)).run(None, piper_feed(sentence))
    return resample_poly(wave.ravel(), 320, 441).astype(np.float32)

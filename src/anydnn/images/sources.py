"""Finds out how a model wants its images: from its metadata, from files beside it, or by guess."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from anydnn.errors import InputError
from anydnn.graph.topology import Port
from anydnn.images.configs import config_beside, interpreting
from anydnn.images.preprocessing import Preprocessing
from anydnn.onnx import Model
from anydnn.tensor.dtype import is_float

_Settings = dict[str, Any]

_IMAGENET: _Settings = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_USUAL_SIZE = 224
# From this size on, ConvNeXt's processor, which ResNet shares, stretches and does not crop.
_CONVNEXT_STRETCHES = 384
# Where an old file's `size` is one number, these processors mean the shorter side by it.
_BY_SHORTER_SIDE = ("bit", "clip", "convnext", "levit", "mobile", "poolformer")


def preprocessing_of(
    model: Model,
    *,
    size: int | None = None,
    resize: int | None = None,
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
    **overrides: Any,
) -> Preprocessing:
    """How the model takes images. Each argument overrides what was found or assumed.

    `size` is the side of the crop, and `resize` that of the image before it. `overrides` are
    further fields of `Preprocessing`.
    """
    if len(model.inputs) != 1:
        names = [port.name for port in model.inputs]
        raise InputError(f"images need a model with one input, but this has {names}")
    port = model.inputs[0]
    channels, sides, is_last = _image_axes(port)
    found, origin = _stated(model)
    given = {"mean": mean or None, "std": std or None, **overrides}
    given = {name: value for name, value in given.items() if value is not None}
    if size is not None and any(isinstance(side, int) and side != size for side in sides):
        raise InputError(f"the model takes images of {sides[0]} x {sides[1]}, not of size {size}")
    assumed = _assumed(channels, is_float(port.dtype))
    origins = ["as given"] * bool(given or size or resize) + [f"from {origin}"] * bool(origin)
    if not assumed.keys() <= found.keys() | given.keys():
        origins.append("otherwise assumed" if origins else "assumed")
    settings: _Settings = {**assumed, **found, **given}
    settings |= {"channels_last": is_last, "dtype": str(port.dtype)}

    with interpreting(f"the preprocessing ({', '.join(origins)})"):
        stated = settings.get("height", _USUAL_SIZE), settings.get("width", _USUAL_SIZE)
        crop = [n if isinstance(n, int) else size or s for n, s in zip(sides, stated, strict=True)]
        # A crop of another size keeps its share of the image.
        scaled = zip(settings.get("resize", stated), crop, stated, strict=True)
        before = (resize, resize) if resize else tuple(n * new // old for n, new, old in scaled)
        settings |= {"height": crop[0], "width": crop[1], "resize": before}
        settings |= {name: _per_channel(name, settings[name], channels) for name in ("mean", "std")}
        return Preprocessing(**settings, origin=", ".join(origins))


def _image_axes(port: Port) -> tuple[int, Sequence[Any], bool]:
    """The number of channels, the declared height and width, and whether channels come last."""
    shape = port.shape or ()
    if len(shape) == 4 and (is_float(port.dtype) or port.dtype == "uint8"):
        if shape[1] in (1, 3) or (shape[3] not in (1, 3) and not isinstance(shape[1], int)):
            return 1 if shape[1] == 1 else 3, shape[2:], False
        if shape[3] in (1, 3):
            return 1 if shape[3] == 1 else 3, shape[1:3], True
    raise InputError(
        "images need an input of floats or bytes, of rank 4 and with 1 or 3 channels; "
        f"the input {port.name!r} is {port.dtype} {port.shape}"
    )


def _assumed(channels: int, takes_floats: bool) -> _Settings:
    plain = {"mean": 0, "std": 1 if takes_floats else 1 / 255}
    statistics = _IMAGENET if takes_floats and channels == 3 else plain
    return {"keep_proportions": True, "interpolation": "bilinear", **statistics}


def _per_channel(name: str, given: Any, channels: int) -> tuple[float, ...]:
    numbers = _numbers(given)
    if len(numbers) not in (1, channels):
        raise ValueError(f"{name} needs one number or {channels}, not {numbers}")
    return tuple(numbers * (channels // len(numbers)))


def _numbers(given: Any) -> list[float]:
    return [float(number) for number in (given if isinstance(given, list | tuple) else [given])]


def _stated(model: Model) -> tuple[_Settings, str]:
    if "preprocessing" in model.metadata:
        with interpreting("the model's own `preprocessing`"):
            return {**json.loads(model.metadata["preprocessing"])}, "the model's metadata"
    if (model.metadata.get("author"), model.metadata.get("task")) == ("Ultralytics", "classify"):
        with interpreting("the model's own `imgsz`"):
            height, width = _sides(json.loads(model.metadata.get("imgsz", str(_USUAL_SIZE))))
        return {"mean": 0, "std": 1, "height": height, "width": width}, "the model's metadata"
    config, origin = config_beside(model, "preprocessor_config.json")
    if config:
        with interpreting(origin):
            return _of_transformers(config), origin
    config, origin = config_beside(model, "config.json")
    if "pretrained_cfg" in config:
        with interpreting(origin):
            return _of_timm(config["pretrained_cfg"]), origin
    return {}, ""


def _of_timm(config: Mapping[str, Any]) -> _Settings:
    _, height, width = config["input_size"]
    share = config.get("crop_pct", 1)
    return {
        **{name: config[name] for name in ("interpolation", "mean", "std") if name in config},
        "height": height,
        "width": width,
        "resize": (math.floor(height / share), math.floor(width / share)),
        "keep_proportions": config.get("crop_mode") != "squash",
    }


def _of_transformers(config: Mapping[str, Any]) -> _Settings:
    config = {name: value for name, value in config.items() if value is not None}
    for name, value in config.items():
        if name.startswith("do_") and not isinstance(value, int):
            raise ValueError(f"{name} must be true or false, not {value!r}")
        if name in ("crop_pct", "rescale_factor") and not (
            isinstance(value, int | float) and 0 < value < math.inf
        ):
            raise ValueError(f"{name} must be a number above 0, not {value!r}")
    kind = str(config.get("image_processor_type", config.get("feature_extractor_type"))).lower()
    found = _statistics(config, kind) | (_geometry(config, kind) if "size" in config else {})
    if "resample" in config:
        found["interpolation"] = Image.Resampling(config["resample"]).name.lower()
    return found | {"bgr": bool(config.get("do_flip_channel_order"))}


def _statistics(config: Mapping[str, Any], kind: str) -> _Settings:
    """Whatever the processor scales by is folded into the mean and std."""
    unit = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    mean, std = [0.0], [1.0]
    if config.get("do_normalize", not kind.startswith("mobilevit")):
        if not config.keys() & {"image_mean", "image_std"}:
            return {}
        mean, std = _numbers(config["image_mean"]), _numbers(config["image_std"])
    # EfficientNet's processor centres the pixels first, and divides by std a second time.
    offset, power = bool(config.get("rescale_offset")), 1 + bool(config.get("include_top"))
    return {"mean": [(m + offset) / unit for m in mean], "std": [s**power / unit for s in std]}


def _geometry(config: Mapping[str, Any], kind: str) -> _Settings:
    size = config["size"]
    by_shorter_side = (
        size.get("shortest_edge") is not None
        if isinstance(size, dict)
        else isinstance(size, int) and (kind.startswith(_BY_SHORTER_SIDE) or "crop_pct" in config)
    )
    resize = crop = _sides(size)
    if "crop_size" in config and config.get("do_center_crop", True):
        crop = _sides(config["crop_size"])
    if kind.startswith("convnext") and crop[0] >= _CONVNEXT_STRETCHES:
        by_shorter_side = False
    elif "crop_pct" in config or kind.startswith(("convnext", "levit")):
        resize = tuple(int(side / config.get("crop_pct", 224 / 256)) for side in resize)
    height, width = crop
    return {"height": height, "width": width, "resize": resize, "keep_proportions": by_shorter_side}


def _sides(size: Any) -> tuple[int, ...]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or [size["height"], size["width"]]
    sides = tuple(size) if isinstance(size, list) else (size, size)
    if len(sides) != 2 or any(type(side) is not int for side in sides):
        raise ValueError(f"a size must be one whole number or two, not {size!r}")
    return sides

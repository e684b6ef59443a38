"""ResNet-50 beside PyTorch, which uses CUDA where it can."""

from typing import Any

import numpy as np

from anydnn import Error
from anydnn.runtime.selection import described_as
from benchmarks.models import Inputs
from benchmarks.report import Report
from benchmarks.setting import Setting
from benchmarks.timing import Contender, time_in_turn

FLOAT16_TOLERANCE = 5e-3
TURING, PORTABLE = "float16, sm_75's instructions", "float16, portable"


def members(setting: Setting, report: Report) -> None:
    """ResNet-50 through each GEMM member, against float32 PyTorch with TF32 off."""
    resnet, sm = setting.resnet, setting.device.target.nvidia_sm
    variants: dict[str, dict[str, Any]] = {}
    if sm == 90:
        variants["float16, wgmma"] = {"precision": "float16", "kernels": {"gemm": "gemm_wgmma"}}
    if sm >= 80:
        variants["float16, mma.sync"] = {"precision": "float16", "kernels": {"gemm": "gemm_mma"}}
    if sm >= 75 and (identity := setting.device.identity):
        turing = described_as(identity, setting.device.target.portable().as_nvidia(75))
        variants[TURING] = {"precision": "float16", "device": turing}
    variants[PORTABLE] = {"precision": "float16", "portable": True}
    variants["float32, portable"] = {"portable": True}

    inputs = resnet.inputs(setting.large_batch)
    wanted, times = float32_logits(setting, inputs), {}
    for what, options in variants.items():
        try:
            model = setting.load(resnet.path, **options)
            logits = model(**inputs)
        except Error as error:  # The other members may still work.
            report.check(what, error, passed=False)
            continue
        if report.agrees(
            what, logits, wanted, FLOAT16_TOLERANCE if "precision" in options else 1e-4
        ):
            label = resnet.label(logits[0])
            report.check("the coffee photo is", label, passed=label == "espresso")
            report.measure("launches", model.stats.kernels, "kernels", at_most=60)
            (times[what],) = time_in_turn(setting.contender(model, inputs))
            report.measure(f"{what}, batch {setting.large_batch}", times[what] * 1e3, "ms")
    if {TURING, PORTABLE} <= times.keys():
        report.compare(TURING, times[TURING], PORTABLE, times[PORTABLE], at_most=1 / 2.5)


def eager(setting: Setting, report: Report) -> None:
    """ResNet-50 in float16, against eager PyTorch (channels-last, cudnn.benchmark)."""
    model = setting.load(setting.resnet.path, precision="float16")
    for batch in (1, setting.large_batch):
        what, inputs = f"float16, batch {batch}", setting.resnet.inputs(batch)
        if report.agrees(what, model(**inputs), float32_logits(setting, inputs), FLOAT16_TOLERANCE):
            report.measure("launches", model.stats.kernels, "kernels", at_most=60)
            contenders = setting.contender(model, inputs), _eager_float16(setting, inputs)
            ours, theirs = time_in_turn(*contenders)
            report.compare(what, ours, f"PyTorch ({_torch_device()})", theirs, at_most=1)


def float32_logits(setting: Setting, inputs: Inputs) -> np.ndarray:
    import torch

    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    module = setting.resnet.module().to(_torch_device())
    with torch.inference_mode():
        pixels = torch.from_numpy(inputs["pixel_values"]).to(_torch_device())
        return module(pixels).logits.cpu().numpy()


def _eager_float16(setting: Setting, inputs: Inputs) -> Contender:
    import torch

    torch.backends.cudnn.benchmark = True
    device = _torch_device()
    placement = {"device": device, "dtype": torch.float16, "memory_format": torch.channels_last}
    module = setting.resnet.module().to(**placement)
    pixels = torch.from_numpy(inputs["pixel_values"]).to(**placement)
    run = torch.inference_mode()(lambda: module(pixels))
    return Contender(run, torch.get_device_module(device).synchronize)


def _torch_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"

"""ResNet-50 beside tinygrad, on the same OpenCL device and from the same ONNX file."""

import os
from pathlib import Path

from anydnn.runtime import Device
from benchmarks.against_pytorch import float32_logits
from benchmarks.models import Inputs
from benchmarks.report import Report
from benchmarks.setting import Setting
from benchmarks.timing import Contender, time_in_turn


def resnet50(setting: Setting, report: Report) -> None:
    """ResNet-50 in float32, against tinygrad's JIT on OpenCL (no beam search)."""
    path, inputs = setting.resnet.path, setting.resnet.inputs(setting.large_batch)
    what, wanted = f"float32, batch {setting.large_batch}", float32_logits(setting, inputs)
    model = setting.load(path)
    if report.agrees(what, model(**inputs), wanted, 1e-4):
        peer = tinygrad_on(setting.device, path, inputs)
        report.agrees("tinygrad's own output", peer.run().numpy(), wanted, 1e-3)
        ours, theirs = time_in_turn(setting.contender(model, inputs), peer)
        report.compare(what, ours, "tinygrad", theirs, at_most=1 / 3)


def tinygrad_on(device: Device, path: Path, inputs: Inputs) -> Contender:
    os.environ["DEV"] = "CL"
    _share_the_loader()
    import tinygrad
    from tinygrad.nn.onnx import OnnxRunner

    peer = tinygrad.Device["CL"]
    if peer.device_name.strip() != device.name:
        raise RuntimeError(f"tinygrad took {peer.device_name}, not {device.name}")
    runner = OnnxRunner(path).to("CL")
    jitted = tinygrad.TinyJit(lambda **feed: next(iter(runner(feed).values())).realize())
    feed = {name: tinygrad.Tensor(array).realize() for name, array in inputs.items()}
    return Contender(lambda: jitted(**feed), peer.synchronize)


def _share_the_loader() -> None:
    """The system's loader may be missing, or may not know the drivers that anydnn found."""
    import pyopencl

    for loader in Path(pyopencl.__file__).parent.glob(".libs/libOpenCL*"):
        os.environ["OPENCL_PATH"] = str(loader)

"""A training step beside eager PyTorch, on ResNets with seeded weights and batch norm training."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import anydnn
from benchmarks.report import Report
from benchmarks.setting import Setting
from benchmarks.timing import Contender, time_in_turn

LEARNING_RATE = 1e-4
CHECKED_STEPS = 3
MIB = 2**20


def step(setting: Setting, report: Report) -> None:
    """An Adam step: ResNet-50 in bfloat16 on a GPU, ResNet-18 in float32 on a CPU."""
    import torch

    from benchmarks.resnet import ResNet, export

    on_gpu, batch = setting.device.kind == "gpu", setting.large_batch
    depth, precision = (50, "bfloat16") if on_gpu else (18, None)
    what = f"ResNet-{depth}, {precision or 'float32'}, batch {batch}"
    torch.manual_seed(0)
    module, random = ResNet(depth), np.random.default_rng(0)
    images = random.standard_normal((batch, 3, 224, 224), np.float32)
    labels = random.integers(1000, size=batch)

    held_before = setting.device.allocated_bytes
    with tempfile.TemporaryDirectory() as folder:
        export(module, Path(folder, "resnet.onnx"))
        model = setting.load(Path(folder, "resnet.onnx"), precision=precision)
    trainer = anydnn.Trainer(model, "cross_entropy", anydnn.Adam(LEARNING_RATE))
    feed = [anydnn.to_device(array, setting.device) for array in (images, labels)]
    ours = Contender(lambda: trainer.step(*feed), setting.device.synchronize)
    theirs = _eager_step(module, images, labels, precision)

    losses = [[float(side.run()) for _ in range(CHECKED_STEPS)] for side in (ours, theirs)]
    if not report.agrees(f"the first {CHECKED_STEPS} losses", *losses, 2e-2 if precision else 1e-3):
        print(f"  anydnn {losses[0]}, PyTorch {losses[1]}")
        return
    report.measure("launches", trainer.stats.kernels, "kernels")
    torch_device = next(module.parameters()).device.type
    if torch_device == "cuda":  # What cuDNN's search for algorithms reserved does not count.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    seconds = time_in_turn(ours, theirs)
    goal = 1 if on_gpu else 1.5
    report.compare(what, seconds[0], f"PyTorch ({torch_device})", seconds[1], at_most=goal)
    reserved = torch.cuda.max_memory_reserved() / MIB if torch_device == "cuda" else None
    held = (setting.device.allocated_bytes - held_before) / MIB
    report.measure(
        "device memory" + ", against PyTorch's" * bool(reserved), held, "MiB", at_most=reserved
    )


def _eager_step(
    module: Any, images: np.ndarray, labels: np.ndarray, precision: str | None
) -> Contender:
    """Channels-last, with autocast, cudnn.benchmark and the fused Adam."""
    import torch

    device = "cuda" if precision and torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    module.to(device, memory_format=torch.channels_last).train()
    x = torch.from_numpy(images).to(device, memory_format=torch.channels_last)
    y = torch.from_numpy(labels).to(device)
    optimizer = torch.optim.Adam(module.parameters(), LEARNING_RATE, fused=True)

    def run() -> Any:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=precision is not None):
            loss = torch.nn.functional.cross_entropy(module(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Contender(run, torch.get_device_module(device).synchronize)

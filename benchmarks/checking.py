"""What it costs to keep numbers that are not finite out of the weights."""

from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import onnx

import anydnn
from anydnn.train.graphs import Graphs
from benchmarks.report import Report
from benchmarks.setting import Setting
from benchmarks.timing import Contender, time_in_turn

GOAL = 1.02


class OwnAdam(anydnn.Adam):
    """As far as a Trainer knows, this rule may do anything."""

    def rule(self, lr, step):
        return super().rule(lr, step)


def _unchecked() -> ExitStack:
    stack = ExitStack()
    stack.enter_context(patch.object(Graphs, "_tried", lambda _, trace, grads, *a, **k: grads))
    stack.enter_context(patch.object(Graphs, "_checked", lambda _, trace, *given: given))
    return stack


def steps(setting: Setting, report: Report) -> None:
    """Steps that try their updates, beside unchecked ones: BERT-base, or ResNet-18 on a CPU."""
    import torch
    from onnxruntime.transformers.float16 import convert_float_to_float16

    from benchmarks.plain_bert import Bert
    from benchmarks.resnet import ResNet
    from benchmarks.vendor.architectures import exported

    on_gpu, batch = setting.device.kind == "gpu", setting.large_batch
    torch.manual_seed(0)
    x = torch.randint(30000, (batch, 128)) if on_gpu else torch.randn(batch, 3, 224, 224)
    file = exported(Bert() if on_gpu else ResNet(18), x[:1], for_training=True)
    wide, narrow = onnx.load_from_string(file), onnx.load_from_string(file)
    narrow = convert_float_to_float16(narrow, keep_io_types=True, disable_shape_infer=True)
    feed = [anydnn.to_device(y, setting.device) for y in (x.numpy(), np.arange(batch) % 2)]

    def stepping(proto: onnx.ModelProto, optimizer: anydnn.SGD | anydnn.Adam) -> anydnn.Trainer:
        precision = "bfloat16" if on_gpu and proto is wide else None
        model = anydnn.load(proto, device=setting.device, precision=precision)
        # A function as the loss keeps both kinds of step out of the cache, which would mix them.
        trainer = anydnn.Trainer(model, _loss, optimizer)
        float(trainer.step(*feed))
        return trainer

    for what, *case in (
        ("SGD with momentum on float16 weights", narrow, anydnn.SGD(1e-5, 0.9)),
        ("an optimiser of one's own, with two moments", wide, OwnAdam(1e-5)),
    ):
        checked = stepping(*case)
        with _unchecked():
            trainers = checked, stepping(*case)
        seconds = time_in_turn(
            *(Contender(lambda x=x: x.step(*feed), setting.device.synchronize) for x in trainers)
        )
        report.compare(what, seconds[0], "unchecked", seconds[1], at_most=GOAL)
        further = checked.stats.kernels - trainers[1].stats.kernels
        report.measure("further launches", further, "kernels")


def _loss(outputs: dict[str, anydnn.Value], labels: anydnn.Value) -> anydnn.Value:
    return anydnn.ops.cross_entropy(outputs["logits"], labels)

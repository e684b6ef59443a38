"""What test_oclgrind.py runs in a process whose only driver is Oclgrind."""

import sys
from dataclasses import replace

import numpy as np

import anydnn
from anydnn.kernels.portable.gemm import PARAMETERS, TILES
from anydnn.kernels.selector import TEMPLATES
from anydnn.runtime import select_device
from anydnn.runtime.opencl import OpenCLDevice
from tests.support import Case, smallest_target, train_helpers
from tests.support.onnx_helpers import assert_same, by_anydnn, normal, parse
from tests.support.template_cases import add_products, every_template

RACE = """__kernel void race(__global const float *x, __global float *y) {
  __local float shared[8];
  shared[get_local_id(0)] = x[get_local_id(0)];
  y[get_local_id(0)] = shared[7 - get_local_id(0)];
}"""
LOOPS = """g (float[1, 1, 1024] x) => (float[] y) {
    grown = Loop(steps, "", x) <body =
        b (int64 i, bool c, float[k, 1, 1024] a) => (bool d, float[] s) {
        d = Identity(c)
        turned = Cos(a)
        s = Concat <axis = 0> (turned, x)
    }>
    y = LSTM <hidden_size = 2> (grown, w, r)
}"""


def templates(device):
    own, used = device.target.portable(), set()
    cpu = replace(own, kind="cpu", vector_width=8, compute_units=2)
    for target, dtype in ((own, "float32"), (smallest_target(own), "float16"), (cpu, "float32")):
        network = every_template(dtype).check(device=OpenCLDevice(device._listing, target))
        used |= {kernel["kernel"] for kernel in network.plan()["kernels"]}
    assert used == {x.name for x in TEMPLATES if not (x.self_checks or x.needs_a_trial)}, used


def tiles(device):
    case = Case()
    add_products(case, "float32", 1e-5)
    for place, tile in enumerate(TILES):
        parameters = dict(zip(PARAMETERS, tile, strict=True), splits=1 + place % 2)
        case.check(device=device, portable=True, kernels={"gemm": ("gemm_portable", parameters)})


def training(device):
    models = [train_helpers.load(train_helpers.convnet(), d) for d in (device, "reference")]
    for model in models:
        anydnn.Trainer(model, optimizer=anydnn.Adam(0.01)).step(
            *train_helpers.batch_of(3, (3, 6, 5))
        )
    ours, wanted = ({n: model.read(n) for n in model.store.names} for model in models)
    train_helpers.assert_weights(ours, wanted, 1e-4)


def loops(device):
    """A value that outgrows its memory, and then a recurrence, whose steps a CPU joins."""
    proto = parse(LOOPS, steps=np.int64(5), w=normal(1, 8, 1024) / 32, r=normal(1, 8, 2))
    feed, own = {"x": normal(1, 1, 1024)}, device.target.portable()
    for target in (own, replace(own, kind="cpu", vector_width=8, compute_units=2)):
        found = by_anydnn(proto, feed, OpenCLDevice(device._listing, target))
        assert_same(found, by_anydnn(proto, feed, "reference"))


def race(device):
    topology = anydnn.Topology()
    x = topology.input("x", (8,))
    topology.output("y", anydnn.ops.custom_gpu_primitive([x], RACE, "race", local_size=(8,)))
    anydnn.Network(topology, device=device).run({"x": range(8)})


if __name__ == "__main__":
    globals()[sys.argv[1]](select_device("oclgrind"))

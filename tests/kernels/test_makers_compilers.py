"""Kernels that are planned for Intel's and AMD's GPUs, through those makers' own compilers."""

from contextlib import suppress

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.kernels.selector import TEMPLATES
from anydnn.runtime.absent import AbsentDevice
from anydnn.target.families import target_named
from tests.support import noise, toolchains, train_helpers
from tests.support.onnx_pretrained import vit_base
from tests.support.packed_products import Quantised
from tests.support.products import integers
from tests.support.template_cases import every_template

CHIPS = "tgllp", "dg2-g10", "gfx1030", "gfx1100", "gfx90a"
FOR_HALVES = {"dg2-g10": "dpas", "pvc": "dpas", "gfx1030": "dot", "gfx90a": "mfma"}
FOR_HALVES |= {"gfx1100": "wmma", "gfx1201": "wmma", "sm_75": "mma"}
HALF_THE_WAVES = {"gfx1030": 8, "gfx1100": 8}
BATCH = 24


def absent(chip):
    return AbsentDevice(target_named(toolchains.CHIPS[chip]))


def planning():
    """Around a run, which an absent GPU refuses once it has been planned."""
    return suppress(anydnn.UnsupportedError)


def faults(sources, chip, has_halves):
    sources, found = list(sources), {}
    for start in range(0, len(sources), BATCH):
        for source, built in toolchains.built(sources[start : start + BATCH], chip).items():
            is_product = source.template in ("gemm_portable", "gemm_matrix")
            is_idle = is_product and built.waves < HALF_THE_WAVES.get(chip, 0)
            wanted = {FOR_HALVES.get(chip)} if source.template == "gemm_matrix" else set()
            if built.spilt_bytes or is_idle or built.instructions != wanted:
                found[source.entry] = built
    templates = {source.template for source in sources}
    assert templates & {"gemm_portable", "gemm_matrix"}
    assert ("gemm_matrix" in templates) == (has_halves and chip in FOR_HALVES)
    return found


def full_sized_layers(dtype):
    """A convolution, 4-bit weights for one token and for many, and attention with a gradient."""
    t = anydnn.Topology()
    x = t.input("x", (16, 128, 28, 28), dtype, format="byxf")
    y = ops.convolution(x, noise(128, 128, 3, 3, dtype=dtype), noise(128, dtype=dtype), padding=1)
    t.output("convolved", ops.relu(y + x), format="byxf")
    for rows in (1, 512):
        tokens = t.input(f"{rows} tokens", (rows, 576), dtype)
        t.output(f"{rows} results", Quantised(576, 1536, dtype=dtype).times(tokens))
    q, k, v = (t.input(name, (48, 197, 64), dtype) for name in "qkv")
    t.output("attended", y := ops.softmax(q @ k.transpose(0, 2, 1) * 0.125, -1) @ v)
    t.output("gradient", anydnn.grad(ops.sum(y * y), [k])[0])
    return t


@pytest.mark.peers
@pytest.mark.parametrize("chip", CHIPS)
def test_a_sample_of_every_template(chip):
    device = absent(chip)
    anydnn.Network(every_template("float16").topology, device=device)
    for dtype in ("float32", "float16"):
        anydnn.Network(full_sized_layers(dtype), device=device)
    model = anydnn.load(train_helpers.convnet(), device=device, precision="float16")
    with planning():
        anydnn.Trainer(model, optimizer=anydnn.Adam()).step(*train_helpers.batch_of(6, (3, 6, 5)))
    portable = {x.name for x in TEMPLATES if ".portable." in type(x).__module__}
    assert {source.template for source in device.sources} >= portable
    assert faults(device.sources, chip, has_halves=True) == {}


@pytest.mark.peers
@pytest.mark.parametrize("chip", toolchains.CHIPS)
def test_each_instruction_for_each_type(chip):
    device, t = absent(chip), anydnn.Topology()
    types = [x.operand_types for x in device.target.matrix_instructions]
    for n, (a, b) in enumerate((a, b) for both in types for a in both for b in both):
        x, is_float = t.input(f"x{n}", (4096, 256), a), "float" in a
        weights = noise(256, 256, dtype=b) if is_float else integers(b, 256, 256)
        t.output(f"y{n}", x @ weights if is_float else ops.integer_matmul(x, weights))
    anydnn.Network(t, device=device)
    built = toolchains.built([x for x in device.sources if "gemm" in x.template], chip).values()
    assert len(built) == sum(len(both) ** 2 for both in types) > 0
    assert {(x.spilt_bytes, *x.instructions) for x in built} == {(0, FOR_HALVES.get(chip, "dp4a"))}


def plan_resnet50(**options):
    from benchmarks.models import ResNet50

    for batch in (1, 16):
        anydnn.load(ResNet50().path, shapes={"pixel_values": (batch, 3, 224, 224)}, **options)


def plan_vit(**options):
    path, feed = vit_base()
    anydnn.load(path, shapes={name: x.shape for name, x in feed.items()}, **options)


def plan_minilm(**options):
    from benchmarks.models import MiniLM

    source = MiniLM()
    for shape in ((16, 128), ("batch", "tokens")):
        anydnn.load(source.path, shapes=dict.fromkeys(source.inputs(1, 8), shape), **options)


def plan_smollm2(**options):
    from benchmarks.generation import smollm2_folder

    for weights in ("int4", "fp32"):
        with planning():
            next(anydnn.Generator(smollm2_folder(weights), **options).tokens([1] * 128))


def plan_training(**options):
    from benchmarks.models import MiniLM, ResNet50

    for source, feed in ((x := ResNet50(), x.inputs(16)), (x := MiniLM(), x.inputs(16, 128))):
        model = anydnn.load(source.path, **options)
        if isinstance(source, MiniLM):
            model.add_head(2)
        with planning():
            anydnn.Trainer(model, optimizer=anydnn.Adam()).step(feed, np.arange(16) % 2)


PLANS = plan_resnet50, plan_vit, plan_minilm, plan_smollm2, plan_training


@pytest.mark.large
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize("plan", PLANS)
def test_every_kernel_of_whole_models(plan, precision, chip):
    plan(device=(device := absent(chip)), precision=precision)
    assert faults(device.sources, chip, has_halves=bool(precision)) == {}


@pytest.mark.large
@pytest.mark.parametrize("plan", PLANS)
def test_whole_models_keep_within_apples_buffers(plan):
    plan(device=(device := AbsentDevice(target_named("apple-m"))), precision="float16")
    assert toolchains.most_buffers(device.sources) <= 30

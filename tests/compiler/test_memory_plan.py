"""What whole models cost in launches and memory. They are compiled, and never built."""

from itertools import combinations

import numpy as np
import pytest

import anydnn
from anydnn.compiler.memory import _Life, _pack
from anydnn.expr.scalar import Buffer
from anydnn.expr.size import Scope
from anydnn.network import self_check
from anydnn.program import arena_offsets
from anydnn.runtime.opencl import OpenCLDevice
from tests.support.emulation import Unbuilt
from tests.support.light_models import light_model


@pytest.fixture
def planned(device, monkeypatch):
    monkeypatch.setattr(OpenCLDevice, "build", lambda self, sources: 0)
    monkeypatch.setattr(OpenCLDevice, "kernel", lambda self, source: Unbuilt())
    monkeypatch.setattr(self_check, "_pending", lambda *arguments: ())
    return lambda proto, **options: anydnn.load(proto, device=device, **options)


@pytest.mark.parametrize("name", ["inception_v1", "inception_v2"])
@pytest.mark.parametrize("portable", [False, True])
def test_inceptions_concatenations_launch_no_kernel(planned, name, portable):
    model = planned(light_model(name)[0], portable=portable)
    types = {node["id"]: node["type"] for node in model.describe()}
    assert list(types.values()).count("Concat") >= 9
    writers = {}

    def sources(kernel):
        return [writers[buffer] for buffer in kernel["reads"] if buffer in writers]

    def is_bare_product(kernel):
        return kernel["kernel"] == "gemm_cpu" and {types[x] for x in kernel["nodes"]} == {"Conv"}

    for kernel in model.plan()["kernels"]:
        inside = {types.get(node) for node in kernel["nodes"]}
        assert "Concat" not in inside or inside & {"Conv", "MaxPool", "AveragePool"}
        if kernel["kernel"] == "map" and "Concat" in inside:
            # Only as the last step of Winograd's form. It reads the bare products and, to redo
            # outputs that are not finite, what the input's transform read.
            products = list(filter(is_bare_product, sources(kernel)))
            transforms = [x for gemm in products for x in sources(gemm)]
            allowed = [*products, *(x for transform in transforms for x in sources(transform))]
            assert products and all(x["kernel"] == "map" for x in transforms)
            assert all(x in allowed for x in sources(kernel))
        writers |= dict.fromkeys(kernel["writes"], kernel)


@pytest.mark.parametrize("portable", [False, True])
def test_resnet_needs_little_more_than_what_is_alive_at_once(planned, portable):
    proto = light_model("resnet50")[0]
    plan = planned(proto, portable=portable).plan()
    activations = [buffer for buffer in plan["buffers"] if buffer["kind"] == "activation"]
    alive = max(
        sum(b["bytes"] for b in activations if b["first"] <= step <= b["last"])
        for step in range(len(plan["kernels"]))
    )
    # A block's input, its result and its narrow middle, at 56 x 56.
    assert alive >= 4 * 56 * 56 * (256 + 256 + 64)
    assert sum(plan["arenas"]) <= 1.2 * alive


@pytest.mark.parametrize("seed", range(20))
def test_buffers_alive_together_never_overlap_whatever_their_sizes_become(seed):
    random = np.random.default_rng(seed)
    buffers = [Buffer(n, np.dtype("float32")) for n in range(60)]
    lives = {b: _Life(0, *sorted(random.integers(0, 40, 2).tolist())) for b in buffers}
    planned_for = {b: int(random.integers(1, 5000)) for b in buffers}
    arenas = list(_pack(lives, planned_for, Scope({}), 30_000))
    assert sum(map(len, arenas)) == len(buffers)
    for arena in arenas:
        assert arena_offsets(arena, [planned_for[t.buffer] for t in arena])[1] <= 30_000
        sizes = random.integers(1, 9000, len(arena)).tolist()
        offsets, _ = arena_offsets(arena, sizes)
        for a, b in combinations(range(len(arena)), 2):
            if lives[arena[a].buffer].overlaps(lives[arena[b].buffer]):
                assert offsets[a] + sizes[a] <= offsets[b]

"""What whole models cost in launches and memory. They are compiled, and never built."""

import pytest

import anydnn
from anydnn.runtime.opencl import OpenCLDevice
from tests.test_onnx_models import light_model


@pytest.fixture
def planned(device, monkeypatch):
    monkeypatch.setattr(OpenCLDevice, "build", lambda self, sources: 0)
    monkeypatch.setattr(OpenCLDevice, "kernel", lambda self, source: Unbuilt())
    return lambda proto, **options: anydnn.load(proto, device=device, **options)


class Unbuilt:
    def set_memory(self, *arguments): ...

    def set_integer(self, *arguments): ...


@pytest.mark.parametrize("name", ["inception_v1", "inception_v2"])
@pytest.mark.parametrize("portable", [False, True])
def test_inceptions_concatenations_launch_no_kernel(planned, name, portable):
    model = planned(light_model(name)[0], portable=portable)
    types = {node["id"]: node["type"] for node in model.describe()}
    assert list(types.values()).count("Concat") >= 9
    for kernel in model.plan()["kernels"]:
        inside = {types.get(node) for node in kernel["nodes"]}
        assert "Concat" not in inside or inside & {"Conv", "MaxPool", "AveragePool"}
        assert kernel["kernel"] != "map" or "Concat" not in inside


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

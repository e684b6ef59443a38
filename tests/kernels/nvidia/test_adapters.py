"""Low-rank adapters beside packed weights on tensor cores, and a chunked loss after them."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.compiler.settings import Settings
from anydnn.train import token_batches
from benchmarks.seeded_decoder import Shape, write_folder
from tests.support import assert_alike, error, noise
from tests.support.packed_products import Quantised
from tests.support.products import wide

LAYERS = "gate", "up", "down"


class GatedLayer:
    """It has an adapter on each product. A run leaves their gradients in their variables."""

    def __init__(self, rows, width, inner, rank, dtype):
        sizes = dict(zip(LAYERS, [(width, inner), (width, inner), (inner, width)], strict=True))
        self.packed, self.factors = {}, {}
        for seed, (name, (k, n)) in enumerate(sizes.items()):
            self.packed[name] = Quantised(k, n, dtype=dtype, seed=seed)
            for part, shape in ("A", (k, rank)), ("B", (rank, n)):
                numbers = noise(*shape, seed=seed) / shape[0] ** 0.5
                self.factors[name + part] = numbers.astype(dtype)
        self.feed = {x: noise(rows, width, dtype=dtype, seed=len(x)) for x in ("x", "slope")}

        t = self.topology = anydnn.Topology()
        x, slope = (t.input(name, (rows, width), dtype) for name in self.feed)
        factors = {name: t.variable(name, array) for name, array in self.factors.items()}

        def layer(name, x):
            return x @ factors[name + "A"] @ factors[name + "B"] + self.packed[name].times(x)

        t.output("y", y := layer("down", ops.tanh(layer("gate", x)) * layer("up", x)))
        of_x, *others = anydnn.grad(ops.sum(y * slope), [x, *factors.values()])
        t.output("of x", of_x)
        for variable, gradient in zip(factors.values(), others, strict=True):
            t.update(variable, gradient)

    def by_formula(self):
        (x, slope), own = (
            map(wide, self.feed.values()),
            {n: wide(x) for n, x in self.factors.items()},
        )
        gate, up, down = (self.packed[n].numbers + own[n + "A"] @ own[n + "B"] for n in LAYERS)
        gates, ups, of_inner = np.tanh(x @ gate), x @ up, slope @ down.T
        of_gates, of_ups = of_inner * ups * (1 - gates**2), of_inner * gates
        found = {"y": (gates * ups) @ down, "of x": of_gates @ gate.T + of_ups @ up.T}
        wholes = x.T @ of_gates, x.T @ of_ups, (gates * ups).T @ slope
        for n, whole in zip(LAYERS, wholes, strict=True):
            found |= {n + "A": whole @ own[n + "B"].T, n + "B": own[n + "A"].T @ whole}
        return found

    def check(self, device, **parameters):
        is_half = self.feed["x"].dtype == np.float16
        options = {"precision": "bfloat16"} if not is_half else {}
        network = anydnn.Network(self.topology, device=device, **options, **parameters)
        found = {**network.run(self.feed), **{name: network.read(name) for name in self.factors}}
        for name, wanted in self.by_formula().items():
            assert error(found[name], wanted) < (4e-3 if is_half else 3e-2), name
        return network


def seams(network):
    sources = (kernel["source"] for kernel in network.plan()["kernels"])
    return sum("fetch_a_beyond" in x or "define SEAM" in x for x in sources)


@pytest.mark.parametrize(
    "cores", [pytest.param("emulated", marks=pytest.mark.large), "mma", "wgmma"], indirect=True
)
@pytest.mark.parametrize(("rank", "dtype"), [(8, "float32"), (3, "float16")])
def test_an_adapter_joins_its_layers_product(cores, rank, dtype):
    forced = {"gemm": f"gemm_{cores[1]}"}
    assert seams(GatedLayer(515, 64, 128, rank, dtype).check(cores[0], kernels=forced)) == 6


@pytest.mark.parametrize("cores", ["wgmma"], indirect=True)
@pytest.mark.parametrize(
    ("rows", "rank", "dtype"), [(4096, 8, "float32"), (3001, 64, "float16"), (4096, 12, "float16")]
)
def test_adapters_of_a_wide_layer(cores, rows, rank, dtype):
    assert seams(GatedLayer(rows, 1024, 2048, rank, dtype).check(cores[0])) == 6


def test_a_nan_reaches_its_own_row_or_column_alone(cores):
    t, weights, rows = anydnn.Topology(), Quantised(64, 64, dtype="float16"), 512
    feed = {"x": noise(rows, 64, dtype="f2"), "low": noise(rows, 8, dtype="f2")}
    up = noise(8, 64, dtype="f2")
    feed["x"][5, 63] = feed["low"][9, 0] = up[7, 20] = np.nan
    x, low = (t.input(name, array.shape, "float16") for name, array in feed.items())
    t.output("y", weights.times(x) + low @ up)
    forced = {"gemm": (f"gemm_{cores[1]}", {"unpacks": True})}
    network = anydnn.Network(t, device=cores[0], kernels=forced)
    wanted = wide(feed["x"]) @ weights.numbers + wide(feed["low"]) @ wide(up)
    assert_alike(network.run(feed)["y"], wanted, 2e-3)
    assert seams(network) == 1


def test_nothing_wide_is_stored_for_an_adapter(pretended):
    rows, inner = 4096, 2048
    topology = GatedLayer(rows, 1024, inner, 8, "float32").topology
    plan = anydnn.Network(topology, device=pretended, precision="bfloat16").plan()
    assert sum("define SEAM" in x["source"] for x in plan["kernels"]) == 6
    large = [
        x for x in plan["buffers"] if x["bytes"] == 2 * rows * inner and x["dtype"] != "float32"
    ]
    # The gate, the other half and their product; then both gradients, and the product again.
    assert len(large) == 6
    turn = min(x["first"] for x in sorted(large, key=lambda x: x["first"])[3:])
    assert sum(x["first"] < turn <= x["last"] for x in large) == 2


def test_a_decoders_step_agrees_with_the_reference(device, tmp_path, monkeypatch):
    """Emulating it takes minutes, so a CPU's own kernels get the graph of tensor cores instead."""
    monkeypatch.setattr(Settings, "wants_stored_factors", lambda *arguments: True)
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setitem(token_batches.CHUNK_ROWS, device.kind, 256)
    shape = Shape(layers=1, width=64, inner=128, heads=1, key_heads=1, vocabulary=2048, context=64)
    path = write_folder(tmp_path, shape, "int4", np.float32) / "model.onnx"
    tokens = np.random.default_rng(0).integers(shape.vocabulary, size=(16, 32))

    def step(**options):
        model = anydnn.load(path, **options)
        trainer = anydnn.Trainer(model, "next_token", anydnn.SGD(1.0), lora=8)
        for name in trainer.weights:
            model.write(name, noise(*model.weights[name].shape) / 16)
        before = {name: model.weights[name].copy() for name in trainer.weights}
        loss = float(trainer.step(tokens))
        return loss, {name: model.weights[name] - x for name, x in before.items()}

    loss, changes = step(device=device, precision="bfloat16")
    wanted, wanted_changes = step(device="reference")
    assert loss == pytest.approx(wanted, rel=1e-3)
    for name, change in changes.items():
        assert error(change, wanted_changes[name]) < 5e-2, name

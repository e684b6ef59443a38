"""What a decoder with adapters holds on the device, and what it moves."""

import numpy as np
import pytest

import anydnn
from anydnn.network.building import Building
from anydnn.program.plan import plan
from anydnn.target import Target
from anydnn.train import token_batches
from benchmarks.seeded_decoder import Shape, write_folder
from tests.support.transfers import transfers

TINY = Shape(layers=1, width=64, inner=128, heads=4, key_heads=2, vocabulary=256, context=32)
H100 = Target("H100", "gpu", 132, 1024, 226 * 1024, 2**34, 4096).as_nvidia(90, copy_engine=True)


def trainer_of(folder, device, **options):
    model = anydnn.load(folder / "model.onnx", device=device)
    return anydnn.Trainer(model, "next_token", anydnn.Adam(0.01), lora=8, lora_alpha=16, **options)


@pytest.mark.peers
@pytest.mark.parametrize("precision", ["int4", "fp16"])
def test_no_weight_passes_through_the_host_between_steps(precision, device, tmp_path):
    trainer = trainer_of(write_folder(tmp_path, TINY, precision), device)
    generator, tokens = anydnn.Generator(trainer.model), np.arange(9)[None] * 7 % 11
    for step in range(12):
        with transfers(device) as sizes:
            float(trainer.step(tokens))
            loss = trainer.evaluate([(tokens, None)])["loss"]
            following = list(generator.tokens(tokens[0, :3], max_tokens=2, temperature=0))
        # The smallest of the adapters' factors has 1,024 bytes.
        assert sum(sizes) < 1024 or step == 0
    assert loss < 1 and following == tokens[0, 3:5].tolist()
    if precision == "int4":
        held = [x for x in trainer.model.store.copies.values() if x.recipe.constants]
        packed = sum(rows * columns for rows, columns in TINY.matrices.values()) // 2
        assert sum(x.memory.nbytes for x in held) <= packed


class PlannedError(Exception):
    pass


@pytest.fixture
def plan_for_an_h100(device, monkeypatch):
    def executable(self, graph, results):
        raise PlannedError(plan(self._compiled(graph, results).program, graph.scope))

    def planned(folder, *sizes, **options):
        trainer = trainer_of(folder, device, precision="bfloat16", **options)
        with pytest.raises(PlannedError) as caught:
            trainer.step(np.zeros(sizes, np.int64))
        return caught.value.args[0]

    monkeypatch.setattr(device, "target", H100)
    monkeypatch.setattr(type(device), "total_bytes", 80 * 10**9)
    monkeypatch.setattr(Building, "executable", executable)
    monkeypatch.setitem(token_batches.CHUNK_ROWS, "cpu", token_batches.CHUNK_ROWS["gpu"])
    return planned


def test_weights_stay_packed_and_activations_in_16_bits(plan_for_an_h100, tmp_path):
    shape = TINY._replace(layers=2, width=256, inner=768, context=2048)
    found = plan_for_an_h100(write_folder(tmp_path, shape, "int4"), 1, 2048)
    elements = sum(rows * columns for rows, columns in shape.matrices.values())
    assert sum(x["bytes"] for x in found["buffers"] if x["dtype"] == "uint32") == elements // 2
    for buffer in (x for x in found["buffers"] if x["last"] > x["first"] + 1):
        if buffer["kind"] == "activation":
            assert buffer["bytes"] != 2 * shape.width * shape.inner
            assert buffer["bytes"] <= 2 * 2048 * shape.inner


def computed(found):
    """What each launch computes and each variable ends with, as hashes of how they were made."""
    kinds, made = {x["id"]: x["kind"] for x in found["buffers"]}, set()
    contents = {n: n for n, kind in kinds.items() if kind != "activation"}
    for kernel in found["kernels"]:
        own = [n for n in (*kernel["reads"], *kernel["writes"]) if kinds[n] != "status"]
        made.add(result := hash((kernel["source"], *map(contents.get, own))))
        contents |= {n: hash((result, place)) for place, n in enumerate(kernel["writes"])}
    return made, {n: contents[n] for n, kind in kinds.items() if kind in ("variable", "output")}


@pytest.mark.parametrize(
    "shapes",
    [
        pytest.param(None, marks=pytest.mark.peers, id="fixed"),
        pytest.param({"input_ids": ("batch", "tokens")}, marks=pytest.mark.large, id="free"),
    ],
)
def test_under_a_limit_each_launch_gets_the_operands_that_it_had(
    shapes, plan_for_an_h100, tmp_path
):
    shape = TINY._replace(layers=3, width=256, inner=768, context=2048)
    folder = write_folder(tmp_path, shape, "int4")
    free, tight = (
        plan_for_an_h100(folder, 2, 1024, shapes=shapes, memory_limit=n) for n in (None, 1)
    )
    assert sum(tight["arenas"]) < 0.6 * sum(free["arenas"])
    assert computed(tight) == computed(free)


@pytest.mark.large
def test_a_step_of_a_billion_weights(plan_for_an_h100, tmp_path):
    folder = write_folder(tmp_path, Shape(), "int4", np.float32)
    for rows, most in [(1, 3e9), (4, 5e9)]:
        found = plan_for_an_h100(folder, rows, 1024)
        lasting = sum(x["bytes"] for x in found["buffers"] if x["kind"] != "activation")
        print(f"{rows} x 1,024 tokens: {(lasting + sum(found['arenas'])) / 1e9:.2f} GB")
        assert lasting + sum(found["arenas"]) < most


def test_the_head_is_unpacked_once_for_all_chunks(plan_for_an_h100, tmp_path):
    shape = TINY._replace(vocabulary=4352, context=2048)
    found = plan_for_an_h100(write_folder(tmp_path, shape, "int4"), 1, 2048)
    whole = [x for x in found["buffers"] if x["bytes"] == 2 * shape.vocabulary * shape.width]
    assert [x["kind"] for x in whole] == ["activation"]

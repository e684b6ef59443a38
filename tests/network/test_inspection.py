"""Looking into a network: other outputs, every value, dumps, the plan, memory and events."""

import json

import numpy as np
import pyopencl as cl
import pytest

import anydnn
from anydnn import ops
from tests.support import Case, error, noise

X, W = noise(4, 6), noise(6, 5)
HIDDEN = np.maximum(X @ W, 0)


def layers():
    t = anydnn.Topology()
    product = ops.matmul(t.input("x", X.shape), t.variable("w", W), name="product")
    hidden = ops.relu(product, name="hidden")
    statistics = ops.batch_norm_training(hidden, name="norm")
    t.output("y", ops.sum(statistics.output * hidden, name="total"))
    ops.exp(hidden, name="unused")
    return t


def test_any_nodes_as_outputs(device):
    network = anydnn.Network(layers(), device=device, outputs=["unused", "norm[1]", "product"])
    results = network.run({"x": X})
    assert list(results) == ["unused", "norm[1]", "product"]
    for got, wanted in zip(results.values(), [np.exp(HIDDEN), HIDDEN.mean(0), X @ W], strict=True):
        assert error(got, wanted) < 1e-6


@pytest.mark.parametrize(
    "options", [{"outputs": ["hiden"]}, {"kernels": {"hiden": "map"}}, {"keep_float32": ["hiden"]}]
)
def test_a_misspelt_node_is_refused(options):
    with pytest.raises(anydnn.InputError, match=r"no node 'hiden'.*hidden"):
        anydnn.Network(layers(), device="reference", **options)


def test_debug_keeps_every_value(device):
    network = anydnn.Network(layers(), device=device, debug=True)
    assert list(network.run({"x": X})) == ["y"]
    values = network.values()
    assert {"x", "product", "hidden", "norm", "norm[3]", "total"} <= set(values)
    assert error(values["product"], X @ W) < 1e-6
    assert error(values["norm[2]"], HIDDEN.var(0)) < 1e-6


def test_debug_runs_no_branch_that_was_not_taken(device):
    t = anydnn.Topology()
    x, index = t.input("x", [3]), t.input("index", [], "int64")
    t.output("y", ops.cond(index < 3, lambda: x[index], lambda: x[0])[0])
    network = anydnn.Network(t, device=device, debug=True)
    assert network.run({"x": [4, 5, 6], "index": 7})["y"] == 4


def test_named_nodes_stay_float32(device):
    t, x = anydnn.Topology(), 300 * np.ones((2, 8), np.float32)
    large = ops.matmul(t.input("x", x.shape), 300 * np.ones((8, 8), np.float32), name="large")
    t.output("y", ops.matmul(large, np.eye(8, dtype=np.float32) / 1000, name="small"))
    options = {"device": device, "precision": "float16"}
    assert not np.isfinite(anydnn.Network(t, **options).run({"x": x})["y"]).any()
    kept = anydnn.Network(t, **options, keep_float32=["lar*"]).run({"x": x})["y"]
    assert error(kept, np.full((2, 8), 720)) < 1e-3


@pytest.mark.parametrize("name", "qkv")
def test_an_option_reaches_its_node_among_products_that_would_merge(name, device):
    case, x = Case(), noise(2, 20, 32)
    value = case.input(x)
    for seed, product in enumerate("qkv"):
        weights = noise(32, 32, seed=seed) * (1e6 if product == name else 1)
        heads = ops.matmul(value, weights, name=product).reshape(2, 20, 2, 16).transpose(0, 2, 1, 3)
        case.expect(heads, (x @ weights).reshape(2, 20, 2, 16).swapaxes(1, 2), 2e-3)
    case.check(device=device, precision="float16", keep_float32=[name])
    kernels = case.check(device=device, kernels={name: "gemm_portable"}).plan()["kernels"]
    assert any(k["kernel"] == "gemm_portable" and name in k["nodes"] for k in kernels)


def test_a_scale_that_is_kept_in_float32_is_not_folded_into_16_bit_weights(device):
    case, x, weights = Case(), noise(128, 64), noise(64, 128, seed=1)
    y = ops.multiply(ops.matmul(case.input(x), weights), np.float32(1e6), name="scale")
    case.expect(y, x @ weights * 1e6, 2e-3)
    case.check(device=device, precision="float16", keep_float32=["scale"])


def test_any_op_takes_an_output_layout(device):
    case, x = Case(), noise(2, 3, 4, 5)
    forced = {"output_dtype": "float16", "output_format": "yxfb", "output_padding": 2}
    y = ops.relu(case.input(x), name="forced", **forced)
    (dx,) = anydnn.grad(ops.sum(y.astype("float32")), [y.operands[0]])
    case.expect(y, np.maximum(x, 0).astype(np.float16), 0)
    case.expect(ops.sum(y.astype("float32"), 1), np.maximum(x, 0).astype(np.float16).sum(1, "f4"))
    case.expect(dx, x > 0, 0)
    (node,) = (n for n in case.check(device=device).describe() if n["id"] == "forced")
    layout = node["output layout"]
    assert (node["type"], layout["data type"], layout["format"]) == ("relu", "float16", "yxfb")
    assert layout["padding info"]["lower size"] == [0, 0, 2, 2]


def test_crop_reshape_and_concatenation_cost_no_kernel(device):
    case, x, w = Case(), noise(2, 8, 6, 6), noise(8, 8, 1, 1)
    value = case.input(x, format="byxf")
    parts = [ops.convolution(value, w), ops.relu(ops.convolution(value, 2 * w))]
    cropped = ops.concatenate(parts, 1)[:, 4:12, 1:5].reshape(2, 8, 12, 2)
    y = np.einsum("bcyx,fc->bfyx", x, w[..., 0, 0])
    wanted = np.concatenate([y, np.maximum(2 * y, 0)], 1)[:, 4:12, 1:5].reshape(2, 8, 12, 2)
    wanted = np.einsum("bcyx,fc->bfyx", wanted, w[..., 0, 0])
    case.expect(ops.convolution(cropped, w), wanted, format="byxf")
    assert case.check(device=device).stats.kernels == 3


def test_dumps_and_the_plan(device, tmp_path):
    network = anydnn.Network(layers(), device=device, dump_dir=tmp_path, profile=True)
    network.run({"x": X})
    (folder,) = tmp_path.iterdir()
    graphs = sorted(folder.glob("0*.json"))
    assert [path.stem for path in graphs[:2]] == ["00_as_written", "01_expand_primitives"]
    for path in graphs:
        nodes, drawing = json.loads(path.read_text())["nodes"], path.with_suffix(".dot").read_text()
        assert drawing.count(" -> ") == sum(len(node["operands"]) for node in nodes)
    kernels = json.loads((folder / "kernels.json").read_text())
    assert [k["nodes"] for k in kernels] == [k["nodes"] for k in network.profile()]
    assert all("KERNEL(" in (folder / k["source"]).read_text() for k in kernels)
    assert kernels[0]["flops"] == 2 * 4 * 6 * 5
    assert kernels[0]["bytes"] >= X.nbytes + W.nbytes + HIDDEN.nbytes
    assert any(v.startswith("refused") for v in kernels[0]["kernels considered"].values())
    memory = json.loads((folder / "memory.json").read_text())
    assert memory["buffers"] == network.plan()["buffers"]
    assert {"input", "weights", "activation", "output"} == {b["kind"] for b in memory["buffers"]}


def test_current_and_peak_memory_are_what_the_device_holds(device):
    before = device.allocated_bytes
    network = anydnn.Network(layers(), device=device)
    network.run({"x": X})
    assert network.stats.current_bytes == device.allocated_bytes - before
    assert network.stats.peak_bytes == network.stats.current_bytes + X.nbytes + 4


def test_networks_from_one_program_have_their_own_state(device):
    t = anydnn.Topology()
    count = t.variable("count", np.zeros(1, np.float32))
    t.update(count, count + 1)
    program = anydnn.compile(t, device=device)
    first, second = anydnn.Network(program), anydnn.Network(program)
    first.run(), first.run(), second.run()
    assert (first.read("count"), second.read("count"), second.stats.builds) == (2, 1, 0)


def test_runs_wait_for_events_and_not_the_host(each_device):
    network = anydnn.Network(layers(), device=each_device, outputs=["hidden"])
    gate = cl.UserEvent(each_device.queue.context)
    try:
        first = network.submit({"x": X}, after=[gate])
        second = network.submit({"x": -X}, after=[first])
        assert not first.done and not second.done
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    second.wait()
    assert first.done
    assert error(first.result()["hidden"], HIDDEN) < 1e-6
    assert error(second.result()["hidden"], np.maximum(-X @ W, 0)) < 1e-6


def test_the_users_queue_and_buffers_are_used_as_they_are(each_device):
    context = cl.Context([each_device.queue.device])
    queue = cl.CommandQueue(context)
    device, buffer = anydnn.adopt(queue), cl.Buffer(context, cl.mem_flags.READ_ONLY, X.nbytes)
    network = anydnn.Network(layers(), device=device, outputs=["hidden"])
    x = device.wrap(buffer, X.shape, format="fb")
    cl.enqueue_copy(queue, buffer, X.T.copy())  # After wrapping, so a copy would have missed it.
    result, got = network.run({"x": x})["hidden"].buffer, np.empty_like(HIDDEN)
    network.run({"x": -X})
    cl.enqueue_copy(queue, got, result)
    assert error(got, HIDDEN) < 1e-6
    with pytest.raises(anydnn.InputError, match="needs 120 bytes"):
        device.wrap(buffer, (5, 6))
    with pytest.raises(anydnn.InputError, match="this device's context"):
        each_device.wrap(buffer, X.shape)


@pytest.mark.large
def test_a_kept_scale_stays_out_of_the_tensor_cores(emulated):
    test_a_scale_that_is_kept_in_float32_is_not_folded_into_16_bit_weights(emulated)

"""A Program is a value: it goes to bytes and back, and gives the same bits in another process."""

import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.expr.index import Symbol
from anydnn.expr.size import Guard
from anydnn.graph.trace import Trace
from anydnn.program import Branch, Choose, Read, Repeat, Stage, from_bytes, to_bytes
from tests.support import error, noise
from tests.support.elsewhere import differences_elsewhere, recorded, replayed
from tests.support.onnx_helpers import parse
from tests.support.train_helpers import batch_of, convnet, with_constant_nodes

TWICE = """__kernel void twice(__global const float *x, __global float *y) {
  y[get_global_id(0)] = 2 * x[get_global_id(0)];
}"""


def loop_and_branch(device):
    t = anydnn.Topology()
    x, total = t.input("x", (3, 4)), t.variable("total", noise(3, 4))
    (y,), (stacked,) = ops.loop(3, lambda step, y: ([y * x + step], [y]), [x])
    t.output("y", *ops.cond(ops.sum(y) > 0, lambda: y + 1, lambda: y * 2))
    t.output("stacked", stacked)
    t.update(total, total + y)
    return recorded(anydnn.Network(t, device=device).run, {"x": noise(3, 4)})


def custom_kernel_and_constants(device):
    t, places = anydnn.Topology(), np.array([2, -1, 0])
    x = ops.custom_gpu_primitive([t.input("x", (3, 80))], TWICE, "twice")
    t.output("y", x @ noise(80, 60) + ops.take(t.variable("v", noise(5, 60)), places, 0))
    return recorded(anydnn.Network(t, device=device).run, {"x": noise(3, 80)})


def sizes_that_change(device):
    graph = """g (float[1, 1, N] x) => (float[1, 1, M] y, int64[3, K] found) {
        y = Resize(x, , scales)  r = Relu(y)  found = NonZero(r)
    }"""
    model = anydnn.load(parse(graph, scales=np.float32([1, 1, 1.7])), device=device)
    model(noise(1, 1, 5)), model(noise(1, 1, 9))
    return recorded(model, noise(1, 1, 12))


def training_step(device):
    trainer = anydnn.Trainer(anydnn.load(convnet(), device=device), "cross_entropy", anydnn.Adam())
    return recorded(trainer.step, *batch_of(4, (3, 6, 5)))


def steps_of(record):
    return {type(step) for stage in from_bytes(record.program).stages for step in stage.steps}


def test_it_loads_neither_the_compiler_nor_the_graph_nor_the_runtime():
    code = """import sys, anydnn.program, anydnn.program.plan
print(*{name.split(".")[1] for name in sys.modules if name.startswith("anydnn.")})
assert not {"pyopencl", "onnx"} & sys.modules.keys()"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert set(loaded) == {"errors", "expr", "program", "records", "tensor"}


def test_another_process_gives_the_same_bits_and_the_same_report(device):
    cases = loop_and_branch, custom_kernel_and_constants, sizes_that_change, training_step
    records = {case.__name__: case(device) for case in cases}
    assert {Repeat, Branch} <= steps_of(records["loop_and_branch"])
    assert Read in steps_of(records["sizes_that_change"])
    assert from_bytes(records["sizes_that_change"].program).planned_for["N"] == 9
    assert b"scaled" in records["sizes_that_change"].program  # a size made with floats
    assert all(x.outcome["outputs"] and x.outcome["description"] for x in records.values())

    step = records["training_step"]
    array, layout = step.variables["w"]
    records["other weights"] = replace(step, variables=step.variables | {"w": (-array, layout)})
    found = differences_elsewhere(records, device)
    assert found.pop("other weights") == ["outputs", "variables"]
    assert found == {case.__name__: [] for case in cases}


def test_a_chain_that_is_chosen_by_size(device, request):
    if device.target.nvidia_sm < 80:
        device = request.getfixturevalue("emulated")
    t = anydnn.Topology()
    y = t.input("x", ("rows", 32))
    for _ in range(3):
        y = ops.softmax(ops.flip(y, 0), -1)
    t.output("y", y)
    # A forced template spares the self-check, which is slow under emulation.
    network = anydnn.Network(t, device=device, kernels={"gemm": "gemm_mma"})
    network.runner.programs.declare({})  # every dimension varies
    record = recorded(network.run, {"x": noise(3, 32)})
    assert Choose in steps_of(record) and record.outcome["launches"] == 1
    assert replayed(record, device) == record.outcome


def test_numbers_keep_their_types_and_every_bit(device):
    program = from_bytes(loop_and_branch(device).program)
    odd = {"a": [0.0, -0.0, 0, False, 1, 1.0, True, (1,), [1], 2**64, -(2**63), np.inf, "1", b"1"]}
    guard = Guard(Symbol("n").index * 2**70 // 3, ">=", -(2**80))
    program = replace(
        program, nodes=(replace(program.nodes[0], info=odd),), stages=(Stage((guard,), (), ()),)
    )
    again = from_bytes(to_bytes(program))
    assert repr(again.nodes[0].info) == repr(odd)
    assert again == program


def test_other_bytes_are_refused(device):
    whole = loop_and_branch(device).program
    for contents in (b"", whole[:-1], whole[1:], b"\x92\x90\x90", b"\x92\x90\x91\x91\x7f"):
        with pytest.raises(ValueError, match="no program"):
            from_bytes(contents)


def quantised(seed):
    """With a weight in a Constant node, one of int8, and one of float8."""
    random, shape = np.random.default_rng(seed), (72, 64)
    graph = """g (float[2, 72] x) => (float[2, 64] y) {
        b = DequantizeLinear(codes, scale)  c = DequantizeLinear(tiny, scale)
        p = MatMul(x, a)  q = MatMul(x, b)  r = MatMul(x, c)  y = Sum(p, q, r)
    }"""
    a, codes = noise(*shape, seed=seed), random.integers(-99, 99, shape, np.int8)
    tiny = noise(*shape, seed=seed + 9).astype("float8_e4m3fn")
    proto = parse(graph, a=a, codes=codes, tiny=tiny, scale=np.float32(0.25))
    return with_constant_nodes(proto, ["a"]), a + codes / 4 + tiny.astype(float) / 4


def test_a_model_with_other_weights_has_the_same_program(device):
    x, records = noise(2, 72), []
    for seed in (1, 2):
        proto, weights = quantised(seed)
        model = anydnn.load(proto, device=device)
        records.append(recorded(model, x))
        assert error(model(x), x @ weights) < 1e-5
    parent, child = records
    assert parent.program == child.program
    assert set(child.constants) == {"a", "codes", "tiny"}
    assert not any(array.tobytes()[:64] in child.program for array in child.constants.values())
    assert parent.outcome["outputs"] != child.outcome["outputs"]


def test_a_large_constant_without_a_name_is_not_held_either(device):
    record = custom_kernel_and_constants(device)
    (array,) = record.constants.values()
    assert array.shape == (80, 60) and array.tobytes()[:64] not in record.program


def test_equal_constant_nodes_share_one_copy(device):
    graph = "g (float[5000] x) => (float[5000] y) { p = Add(x, a)  y = Mul(p, b) }"
    model = anydnn.load(
        with_constant_nodes(parse(graph, a=noise(5000), b=noise(5000))), device=device
    )
    model(noise(5000))
    assert [x["kind"] for x in model.plan()["buffers"]].count("weights") == 1


def test_planning_notes_each_named_constant_whose_elements_it_reads(device):
    graph = """g (float[6] x) => (float[N] y, int64[5000] z) {
        size = Gather(table, place)  y = Reshape(x, size)  z = Neg(other)
    }"""
    table, traces = np.full(5000, 6), []
    proto = parse(graph, table=table, other=table + 1, place=np.array([7]))
    finish = Trace.finish
    with patch.object(Trace, "finish", lambda *x: traces.append(x[0]) or finish(*x)):
        y, z = anydnn.load(proto, device=device)(noise(6))
    assert y.shape == (6,) and (z == -7).all()
    assert list(traces[-1].weights_read) == ["table"]

"""A user's own OpenCL C as a node."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import Case, error, noise

CUBE = """
__kernel void cube(__global const INPUT0_TYPE *x, __global OUTPUT0_TYPE *y) {
  const size_t i = get_global_id(0);
  y[i] = FACTOR * x[i] * x[i] * x[i];
}
"""
FLIP = """
__kernel void flip(__global float *y, __global const float *x, __global int *rows) {
  const int b = get_global_id(2), f = get_global_id(1), i = get_global_id(0);
  for (int j = 0; j < INPUT0_SIZE3; j++)
    y[OUTPUT0_INDEX(b, f, i, j)] = x[INPUT0_INDEX(b, f, i, INPUT0_SIZE3 - 1 - j)];
  if (b == 0 && f == 0) rows[OUTPUT1_OFFSET + i * OUTPUT1_PITCH0] = i;
}
"""
SUMS = """
__kernel void sums(__global const float *x, __global float *y) {
  __local float row[8];
  row[get_local_id(0)] = x[get_global_id(0)];
  barrier(CLK_LOCAL_MEM_FENCE);
  float total = 0;
  for (int i = 0; i < 8; i++) total += row[i];
  if (get_local_id(0) == 0) y[get_group_id(0)] = total;
}
"""


def cube(x, **keywords):
    return ops.custom_gpu_primitive([x], CUBE, "cube", defines={"FACTOR": 0.5}, **keywords)


def test_layouts_grids_and_local_memory(each_device):
    case, x, rows = Case(), noise(2, 5, 3, 4), noise(6, 8)
    case.expect(cube(cube(case.input(x) + 1)) - 1, (((x + 1) ** 3 / 2) ** 3) / 2 - 1)
    case.expect(cube(case.topology.constant(x)), x**3 / 2)
    for given, wanted in [("byxf", "yxfb"), ("b_fs_yx_fsv4", "bfyx"), ("bfyx", "b_fs_yx_fsv2")]:
        flipped, numbers = ops.custom_gpu_primitive(
            [case.input(x, format="yxfb")],
            FLIP,
            "flip",
            [{"format": wanted, "padding": 1}, {"shape": [3], "dtype": "int32", "padding": 2}],
            global_size=(3, 5, 2),
            input_layouts=[{"format": given, "padding": [0, 1, (2, 0), (1, 3)]}],
            arguments=["output0", "input0", "output1"],
        )
        case.expect(flipped, x[..., ::-1], 0)
        case.expect(numbers, [0, 1, 2], 0)
    sums = ops.custom_gpu_primitive([case.input(rows)], SUMS, "sums", {"shape": [6]}, 48, 8)
    case.expect(sums, rows.sum(1))
    case.check(device=each_device)


def test_it_trains_in_place_on_changing_shapes(device):
    t, weights = anydnn.Topology(), noise(3)
    x, w = t.input("x", ("n", 3)), t.variable("w", weights)
    rules = {"gradient": lambda g, y, x: g * 1.5 * x * x, "reference": lambda x: x**3 / 2}
    (dw,) = anydnn.grad(ops.sum(cube(x * cube(w, **rules), **rules)), [w])
    t.update(w, w - 0.01 * dw)
    for network in (anydnn.Network(t, device=device), anydnn.Network(t, device="reference")):
        wanted = weights.astype(np.float64)
        for rows in (2, 5, 4, 0):
            network.run({"x": noise(rows, 3)})
            wanted -= 0.01 * (noise(rows, 3) ** 3).sum(0) * 9 / 16 * wanted**8
        assert error(network.read("w"), wanted) < 1e-6


def test_precision_leaves_its_types_alone(device):
    case, x, w = Case(), noise(4, 8), noise(8, 8)
    case.expect(cube(case.input(x) @ w) @ w, (x @ w) ** 3 / 2 @ w, 5e-3)
    case.check(device=device, precision="float16")


@pytest.mark.parametrize(
    ("source", "entry", "message"),
    [
        (CUBE.replace("size_t i", "size_t j"), "cube", r"(?s)cube:4:\d+.*'i'"),
        (CUBE, "square", "square"),
        (CUBE.replace("*y)", "*y, int n)"), "cube", "takes 3 arguments, but is given 2"),
    ],
)
def test_build_errors_speak_of_the_users_source(each_device, source, entry, message):
    t = anydnn.Topology()
    t.output(
        "y", ops.custom_gpu_primitive([t.input("x", [4])], source, entry, defines={"FACTOR": 1})
    )
    with pytest.raises(anydnn.InputError, match=message):
        anydnn.Network(t, device=each_device)


def test_what_it_lacks_is_named():
    t = anydnn.Topology()
    x = t.input("x", [6])
    with pytest.raises(anydnn.ShapeError, match="must divide"):
        cube(x, local_size=4)
    with pytest.raises(anydnn.ShapeError, match="some of the keys"):
        cube(x, outputs={"size": [6]})
    with pytest.raises(anydnn.UnsupportedError, match="gradient="):
        anydnn.grad(ops.sum(cube(x)), [x])
    t.output("y", cube(x))
    with pytest.raises(anydnn.UnsupportedError, match="reference="):
        anydnn.Network(t, device="reference").run({"x": noise(6)})

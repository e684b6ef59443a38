"""8-bit products and packed weights, against int64 and float64 NumPy."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.network.trials import Trials
from anydnn.ops.shapes import along
from tests.support import Case, convolve, kernels_of, members, noise, short_id
from tests.support.guards import GuardedDevice, guarded
from tests.support.products import integers


def wide(array):
    return np.asarray(array, np.int64)


@pytest.mark.parametrize(("device", "member"), list(members("gemm")), ids=short_id)
def test_sums_are_exact(device, member):
    case = Case()
    for left, right in [("int8", "int8"), ("uint8", "int8"), ("uint8", "uint8")]:
        a, b = integers(left, 70, 1616), integers(right, 1616, 72)
        a[0], b[:, 0] = np.iinfo(left).max, np.iinfo(right).max  # Far beyond a float's 24 bits.
        case.expect(ops.integer_matmul(case.input(a), b), wide(a) @ wide(b), 0)
    a, b = integers("int8", 2, 37, 131), integers("uint8", 2, 131, 45)
    case.expect(ops.integer_matmul(case.input(a), case.input(b)), wide(a) @ wide(b), 0)
    x, w = integers("uint8", 2, 32, 9, 7), integers("int8", 24, 32, 3, 3)
    y = ops.convolution_int8(case.input(x), w, stride=2, padding=1)
    case.expect(y, convolve(x, w, (2, 2), [(1, 1)] * 2, (1, 1), 1), 0)
    assert member in kernels_of(case.check(device=device, kernels={"gemm": member}))


def test_a_processor_s_instruction_for_bytes(each_device):
    if each_device.kind != "cpu" or not each_device.target.instruction_for("int8"):
        pytest.skip("it needs a processor with AVX-512 VNNI")
    trials = Trials(each_device)
    if "ended with status -" in (verdict := trials.hold(*trials.names)).summary:
        pytest.skip("this driver aborts on the instruction")
    assert not verdict.is_fault, verdict.summary
    case, signs = Case(), product(("int8", "uint8"), repeat=2)
    shapes = (70, 1617, 72), (1, 3, 5), (9, 130, 200), (33, 2050, 17)
    for (left, right), (m, k, n) in zip(signs, shapes, strict=True):
        a, b = integers(left, m, k), integers(right, k, n)
        a[0], b[:, 0], b[:, 1] = np.iinfo(left).max, np.iinfo(right).max, np.iinfo(right).min
        case.expect(ops.integer_matmul(case.input(a.T.copy()).T, b), wide(a) @ wide(b), 0)
    x, w = integers("int8", 2, 6, 9, 7), integers("int8", 24, 3, 3, 3)
    y = ops.convolution_int8(case.input(x), w, stride=2, padding=1, groups=2)
    case.expect(y, convolve(x, w, (2, 2), [(1, 1)] * 2, (1, 1), 2), 0)
    with guarded():
        device = GuardedDevice(each_device, replace(each_device.target, untried=()))
        network = case.check(device=device, kernels={"gemm": "gemm_cpu"})
    assert sum("vpdpbusd" in x["source"] for x in network.plan()["kernels"]) == 5


def test_zero_points_are_corrected_for_in_the_product_s_own_kernel(device):
    t, a, b = anydnn.Topology(), integers("uint8", 40, 96), integers("int8", 96, 320)
    zero, symmetric = t.input("zero", (), "uint8"), along(t.constant(np.int8([0] * 320)), 1, 2)
    t.output("y", ops.integer_matmul(t.input("a", a.shape, a.dtype), b, zero, symmetric) * 2)
    network = anydnn.Network(t, device=device)
    y = network.run({"a": a, "zero": np.uint8(131)})["y"]
    np.testing.assert_array_equal(y, (wide(a) - 131) @ wide(b) * 2)
    *before, last = network.plan()["kernels"]
    assert last["kernel"].startswith("gemm") and all(x["bytes"] < a.nbytes for x in before)


def test_zero_points_and_scales(device):
    case, a, b = Case(), integers("uint8", 3, 5, 20), integers("int8", 20, 6)
    rows, columns = integers("uint8", 5, 1), integers("int8", 6)
    y = ops.integer_matmul(case.input(a), b, case.input(rows), columns)
    case.expect(y, (wide(a) - rows) @ (wide(b) - columns), 0)
    y = ops.integer_matmul(case.input(a[0, 0]), b, 3, columns)
    case.expect(y, (wide(a[0, 0]) - 3) @ (wide(b) - columns), 0)

    x, geometry = integers("uint8", 2, 6, 7, 5), ((2, 1), ((1, 2), (0, 1)), (1, 2))
    for groups in (1, 2, 6):
        w = integers("int8", 6, 6 // groups, 3, 2)
        y = ops.integer_convolution(case.input(x), w, 131, columns, *geometry, groups)
        centred = wide(w) - columns.reshape(6, 1, 1, 1)
        case.expect(y, convolve(wide(x) - 131, centred, *geometry, groups), 0)

    x, w, bias = integers("int8", 4, 2, 3, 5), integers("int8", 6, 2, 3, 5), noise(6)
    scale = 2.0 ** -np.arange(5, 11, dtype=np.float32)
    wanted = wide(x).reshape(4, 30) @ wide(w).reshape(6, 30).T * scale + bias
    case.expect(ops.fully_connected_int8(case.input(x), w, scale, bias), wanted)
    y = ops.convolution_int8(case.input(x), w, scale, bias, output_scale=0.5)
    assert y.dtype == np.int8
    case.expect(y[..., 0, 0], np.clip(np.rint(2 * wanted), -128, 127), 0)
    case.check(device=device)


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_packed_weights_stay_small_and_cost_no_kernel(device, bits, dtype):
    case, x, scale = Case(), noise(9, 255), noise(64)
    w = integers(dtype, 255, 64) >> 8 - bits
    decoded = (ops.keep_packed(case.topology.constant(w), bits).astype("float32") - 1) * scale
    case.expect(case.input(x) @ decoded, x @ ((w - 1.0) * scale))
    network = case.check(device=device)
    assert network.stats.kernels == 1
    assert network.stats.current_bytes <= 256 * 64 * bits // 8 + scale.nbytes

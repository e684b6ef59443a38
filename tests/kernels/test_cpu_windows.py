"""Convolutions on a CPU: windows read where they lie, and results stored as they lie."""

import re

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import Case, convolve, error, noise


def products_of(network):
    return [x["source"] for x in network.plan()["kernels"] if x["kernel"] == "gemm_cpu"]


def test_windows_are_read_in_runs(cpu):
    """Runs that are shorter and longer than a slice, and slices that start inside one."""
    case = Case()
    for depth, features, taps, stride, dilation, groups in [
        (40, 16, (3, 3), (1, 1), (1, 1), 1),
        (24, 24, (3, 2), (2, 1), (1, 2), 3),
        (300, 72, (2, 3), (1, 2), (2, 1), 1),
        (3, 32, (3, 3), (2, 2), (1, 1), 1),
        (58, 58, (1, 1), (2, 2), (1, 1), 1),
    ]:
        x, weights = noise(2, depth * groups, 9, 11), noise(features * groups, depth, *taps)
        geometry = stride, [(2, 0), (1, 1)], dilation, groups
        y = ops.convolution(case.input(x, format="byxf"), weights, None, *geometry)
        case.expect(y, convolve(x, weights, *geometry), 1e-6, format="byxf")
    sources = products_of(case.check(device=cpu))
    assert ["#define A_RUN " in source for source in sources] == [True] * 5


def test_runs_follow_changing_sizes_and_keep_a_nan_in_its_windows(cpu):
    topology, weights = anydnn.Topology(), noise(24, 40, 3, 3)
    geometry = (1, 2), [(1, 1), (1, 1)], (1, 1), 1
    given = topology.input("x", ("batch", 40, "height", "width"), format="byxf")
    topology.output("y", ops.convolution(given, weights, None, *geometry))
    network = anydnn.Network(topology, device=cpu)
    for batch, height, width in [(1, 7, 9), (3, 12, 31), (1, 1, 1), (2, 17, 4)]:
        x = noise(batch, 40, height, width)
        x[0, 0, 0, 0], x[-1, -1, -1, -1] = np.nan, np.inf
        with np.errstate(invalid="ignore"):
            wanted = convolve(x, weights, *geometry)
        np.testing.assert_allclose(network.run({"x": x})["y"], wanted, atol=1e-4)


@pytest.mark.parametrize(("size", "features"), [((16, 20), 21), ((13, 19), 70), ((1, 17), 1)])
def test_a_result_with_its_pixels_innermost_is_stored_by_columns(cpu, size, features):
    case, x, weights = Case(), noise(2, 40, *size), noise(features, 40, 1, 1)
    other = noise(2, features, *size)
    y = ops.convolution(case.input(x, format="byxf"), weights) + case.input(other)
    case.expect(y, convolve(x, weights, (1, 1), [(0, 0)] * 2, (1, 1), 1) + other, 1e-6)
    (source,) = products_of(case.check(device=cpu))
    assert "#define STORES_COLUMNS 1" in source


def test_dilated_depthwise_windows_slide(cpu):
    case, x, weights = Case(), noise(2, 48, 9, 14), noise(48, 1, 3, 5)
    geometry = (1, 1), [(2, 2), (6, 6)], (2, 3), 48
    y = ops.convolution(case.input(x, format="byxf"), weights, None, *geometry)
    case.expect(y, convolve(x, weights, *geometry), 1e-6, format="byxf")
    assert [x["kernel"] for x in case.check(device=cpu).plan()["kernels"]] == ["depthwise"]


@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_strips_leave_nothing_out_at_any_width(cpu, stride):
    topology, weights = anydnn.Topology(), noise(32, 1, 3, 3)
    geometry = (stride, stride), [(1, 1), (1, 1)], (1, 1), 32
    given = topology.input("x", (2, 32, 5, "width"), format="byxf")
    topology.output("y", ops.convolution(given, weights, None, *geometry), format="byxf")
    network = anydnn.Network(topology, device=cpu)
    for width in (11, 16, 1, 2, 3, 4, 5, 21):
        x = noise(2, 32, 5, width)
        assert error(network.run({"x": x})["y"], convolve(x, weights, *geometry)) < 1e-6
    strips, rest = (x["source"] for x in network.plan()["kernels"])
    assert "#define STRIP 4\n" in strips and "#define STRIP 1\n" in rest
    # Weights this few are a constant, which must still lie tap by tap and load as vectors.
    assert not re.search(r"BUFFER\d\[v\d+\.s1\]", strips)


def test_narrow_groups_fill_a_vector(cpu):
    topology, x, weights = anydnn.Topology(), noise(1, 64, 7, 9), noise(64, 2, 3, 3)
    geometry = (1, 1), [(1, 1), (1, 1)], (1, 1), 32
    given = topology.input("x", x.shape, format="byxf")
    topology.output("y", ops.convolution(given, weights, None, *geometry))
    network = anydnn.Network(topology, device=cpu)
    assert error(network.run({"x": x})["y"], convolve(x, weights, *geometry)) < 1e-6
    assert f"#define N {cpu.target.vector_width}\n" in products_of(network)[0]

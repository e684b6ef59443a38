"""Walks docs/cldnn.md, and holds each primitive that it names against a formula."""

import re
from dataclasses import fields
from itertools import cycle, product
from operator import attrgetter

import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.network.options import Options
from anydnn.tensor.layout import Format
from tests.support import ROOT, Case, convolve, error, noise
from tests.support.cldnn_cases import CASES, X, as_list, assert_equal, named

PAGE = (ROOT / "docs" / "cldnn.md").read_text(encoding="utf-8")
LAYOUTS = list(product(["bfyx", "byxf", "yxfb"], [False, True]))


def table(title):
    """For each row under a heading, clDNN's name and what stands for it."""
    section = PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \|", section, re.MULTILINE)
    return {name: re.findall("`(.*?)`", ours) for name, ours in rows}


PRIMITIVES = table("Primitives")
OPS = sorted({x[4:] for ours in PRIMITIVES.values() for x in ours if x.startswith("ops.")})


def layout(format, is_padded, rank):
    """The format's order of axes at any rank, and a padding that differs from side to side."""
    batch, features, spatial = [0][:rank], [1][: max(rank - 1, 0)], [*range(2, rank)]
    order = {
        "bfyx": batch + features + spatial,
        "byxf": batch + spatial + features,
        "yxfb": spatial + features + batch,
    }[format]
    padding = [(axis % 2 + 1, (axis + 1) % 3) for axis in range(rank)] if is_padded else None
    return {"format": Format(tuple(order)), "padding": padding}


def check(rows_in_layouts, device, shape_of=tuple, **options):
    topology, feed, expected = anydnn.Topology(), {}, {}
    for number, (row, arrangement) in enumerate(rows_in_layouts):
        arrays = {f"x{number}.{n}": x for n, x in enumerate(row.operands)}
        feed |= arrays
        inputs = [
            topology.input(name, shape_of(x.shape), x.dtype, **layout(*arrangement, x.ndim))
            for name, x in arrays.items()
        ]
        for n, (y, wanted) in enumerate(
            zip(as_list(row.call(*inputs)), row.expected(), strict=True)
        ):
            name = f"result {n} of row {number} in {arrangement}"
            topology.output(name, y, **layout(*arrangement, y.ndim))
            expected[name] = wanted
    network = anydnn.Network(topology, device=device, **options)
    network.runner.programs.declare({})  # every dimension varies
    for name, got in network.run(feed).items():
        try:
            assert_equal(got, expected[name])
        except AssertionError as failure:
            raise AssertionError(name) from failure
    return network


def test_the_page_is_complete():
    assert len(PRIMITIVES) == 60
    assert sorted(CASES) == OPS
    unnamed = {name for name, ours in PRIMITIVES.items() if f"ops.{name}" not in ours}
    assert unnamed == {
        *("input_layout", "data", "mutable_data"),
        *("detection_output_sort", "fused_conv_eltwise", "fused_conv_bn_scale"),
    }
    assert (len(table("Build options")), len(table("Engine settings"))) == (10, 13)


def test_all_that_the_page_names_exists():
    topology = anydnn.Topology()
    topology.output("y", topology.input("x", (1,)))
    network = anydnn.Network(topology, device="reference")
    owners = {"anydnn": anydnn, "ops": ops, "t": topology, "network": network}
    for owner, path in re.findall(rf"`({'|'.join(owners)})\.([\w.]+)", PAGE):
        attrgetter(path)(owners[owner])
    settings = [*table("Build options").values(), *table("Engine settings").values()]
    keywords = {name[:-1] for ours in settings for name in ours if name.endswith("=")}
    assert keywords <= {option.name for option in fields(Options)}


@pytest.mark.parametrize("name", OPS)
def test_in_every_layout(name, device):
    """The first row runs in all six layouts, and the other modes take turns."""
    first, *others = CASES[name]
    rows = [*product([first], LAYOUTS), *zip(others, cycle(LAYOUTS[::-1]))]
    stats = check(rows, device).stats
    assert stats.kernels > 0
    assert stats.host_nodes == 0


@pytest.mark.large
@pytest.mark.parametrize("name", OPS)
def test_every_mode_in_every_layout(name, each_device):
    check(product(CASES[name], LAYOUTS), each_device)


@pytest.mark.large
@pytest.mark.parametrize("name", OPS)
def test_gpu_kernels_with_symbolic_sizes(name, device):
    check(zip(CASES[name], cycle(LAYOUTS[::-1])), device, named, portable=True)


@pytest.mark.parametrize("name", OPS)
def test_with_named_dimensions(name):
    check(product(CASES[name], LAYOUTS[:1]), "reference", named)


def test_inputs_constants_and_variables_in_every_layout(device):
    case, ones = Case(), np.ones(X.shape)
    for number, arrangement in enumerate(LAYOUTS):
        stored, t = layout(*arrangement, 4), case.topology
        state = t.variable(f"v{number}", shape=X.shape, filler="one", **stored)
        total = case.input(X, **stored) * t.constant(X[::-1]) + state
        t.update(state, total)
        case.expect(total, X * X[::-1] + ones, **stored)
    network = case.check(device=device)
    for number in range(len(LAYOUTS)):
        assert error(network.read(f"v{number}"), X * X[::-1] + ones) < 1e-6


def test_the_fused_primitives_are_one_kernel_each(device):
    image = noise(3, 16, 9, 11)
    weights, (mean, variance, factor) = noise(16, 16, 3, 3), np.abs(noise(3, 16, 1, 1))
    plain = convolve(image, weights, (1, 1), [(1, 1), (1, 1)], (1, 1), 1)
    for finish, wanted in [
        (lambda y, x: ops.relu(ops.eltwise([y, x])), np.maximum(plain + image, 0)),
        (
            lambda y, x: ops.scale(ops.batch_norm(y, mean[None], variance[None]), factor[None]),
            (plain - mean) / np.sqrt(variance + 1e-5) * factor,
        ),
    ]:
        case = Case()
        x = case.input(image, format="byxf")
        case.expect(finish(ops.convolution(x, weights, padding=1), x), wanted, format="byxf")
        assert case.check(device=device).stats.kernels == 1


def with_gradients(rows, dtype):
    """One loss for each row that has float operands and results, and its gradients."""
    topology, feed, smooth = anydnn.Topology(), {}, {}
    for number, row in enumerate(rows):
        inputs = {}
        for n, x in enumerate(row.operands):
            name = f"x{number}.{n}"
            feed[name] = x.astype(dtype) if x.dtype == np.float32 else x
            inputs[name] = topology.input(name, x.shape, feed[name].dtype)
        results = [y for y in as_list(row.call(*inputs.values())) if y.dtype.kind == "f"]
        wrt = [
            name
            for n, name in enumerate(inputs)
            if feed[name].dtype.kind == "f" and n not in row.fixed
        ]
        if results and wrt:
            loss = sum(
                ops.sum(y * noise(*y.shape, seed=n).astype(dtype)) for n, y in enumerate(results)
            )
            topology.output(f"loss {number}", loss)
            for name, g in zip(wrt, anydnn.grad(loss, [inputs[x] for x in wrt]), strict=True):
                topology.output(name, g)
                smooth[name] = f"loss {number}"
    return topology, feed, smooth


DIFFERENTIABLE = sorted(
    set(OPS) - {"arg_max_min", "one_hot", "prior_box", "convolution_int8", "fully_connected_int8"}
)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_against_finite_differences(name):
    checked = 0
    for row in CASES[name]:
        topology, feed, smooth = with_gradients([row], "float64")
        if smooth:
            network, step = anydnn.Network(topology, device="reference"), 1e-7
            gradients = network.run(feed)
        for key, loss in smooth.items():
            direction = noise(*feed[key].shape, dtype="float64", seed=20)
            above, below = (
                network.run(feed | {key: feed[key] + s * direction})[loss] for s in (step, -step)
            )
            slope = np.sum(gradients[key] * direction)
            assert slope == pytest.approx((above - below) / (2 * step), rel=1e-5, abs=1e-5), key
            checked += slope != 0
    assert checked


def check_gradient_kernels(rows, device):
    topology, feed, smooth = with_gradients(rows, "float64")
    wanted = anydnn.Network(topology, device="reference").run(feed)
    topology, feed, _ = with_gradients(rows, "float32")
    got = anydnn.Network(topology, device=device).run(feed)
    assert smooth
    assert {key: e for key in smooth if not (e := error(got[key], wanted[key])) <= 1e-5} == {}


def test_gradient_kernels(device):
    """Those whose backward pass has more than maps, sums and products."""
    names = ["lstm", "roi_pooling", "detection_output", "max_unpooling", "border", "condition"]
    check_gradient_kernels([CASES[name][0] for name in names], device)


@pytest.mark.large
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_every_gradient_kernel(name, each_device):
    check_gradient_kernels(CASES[name], each_device)

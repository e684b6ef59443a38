"""Building and running small graphs, and formulas that share no code with the product."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np

import anydnn

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"


def noise(*shape, dtype="float32", seed=None):
    """Seeded by its shape unless told otherwise, so that a failure repeats."""
    random = np.random.default_rng([len(shape), *shape] if seed is None else seed)
    return random.standard_normal(shape).astype(dtype)


def error(got, wanted):
    """The relative norm of the difference."""
    got, wanted = np.asarray(got).astype(np.float64), np.asarray(wanted).astype(np.float64)
    assert got.shape == wanted.shape
    return np.linalg.norm(got - wanted) / max(np.linalg.norm(wanted), 1e-300)


class Case:
    """A topology whose inputs come with their arrays, and its outputs with their right answers."""

    def __init__(self):
        self.topology, self.feed, self.expected = anydnn.Topology(), {}, {}

    def input(self, array, shape=None, **layout):
        name = f"x{len(self.feed)}"
        self.feed[name] = array
        return self.topology.input(name, shape or array.shape, array.dtype, **layout)

    def expect(self, value, wanted, tolerance=1e-5, name="", **layout):
        name = f"{name or 'y'} {len(self.expected)}"
        self.topology.output(name, value, **layout)
        self.expected[name] = value.dtype, np.asarray(wanted), tolerance

    def check(self, **options):
        network = anydnn.Network(self.topology, **options)
        results = network.run(self.feed)
        wrong = {}
        for name, (dtype, wanted, tolerance) in self.expected.items():
            assert results[name].dtype == dtype
            if not error(results[name], wanted) <= tolerance:
                wrong[name] = error(results[name], wanted)
        assert not wrong
        return network


def kernels_of(network):
    return {node["implementation"] for node in network.describe()}


def convolve(x, weights, stride, padding, dilation, groups):
    """Cross-correlation in float64, one tap at a time."""
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *padding])
    features, depth, *taps = weights.shape
    sizes = [
        (size - (k - 1) * d - 1) // s + 1
        for size, k, s, d in zip(x.shape[2:], taps, stride, dilation, strict=True)
    ]
    y = np.zeros((len(x), groups, features // groups, *sizes))
    grouped = weights.astype(np.float64).reshape(groups, features // groups, depth, *taps)
    for tap in itertools.product(*map(range, taps)):
        box = [
            slice(t * d, t * d + (n - 1) * s + 1, s)
            for t, n, s, d in zip(tap, sizes, stride, dilation, strict=True)
        ]
        seen = x[(..., *box)].reshape(len(x), groups, depth, *sizes)
        y += np.einsum("bgc...,gfc->bgf...", seen, grouped[(..., *tap)], optimize=True)
    return y.reshape(len(x), features, *sizes)


def deconvolve(x, weights, stride, padding, dilation):
    """In float64: each tap adds its products to every stride-th output."""
    axes = list(zip(x.shape[2:], weights.shape[2:], stride, dilation, strict=True))
    sizes = [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in axes]
    y = np.zeros((len(x), weights.shape[1], *sizes))
    for tap in np.ndindex(weights.shape[2:]):
        reached = (
            slice(t * d, t * d + n * s, s) for t, (n, _, s, d) in zip(tap, axes, strict=True)
        )
        y[:, :, *reached] += np.einsum("bi...,io->bo...", x.astype(float), weights[:, :, *tap])
    return y[:, :, *(slice(a, n - b) for n, (a, b) in zip(sizes, padding, strict=True))]


def members(family):
    """Each OpenCL device with each of the family's templates that it can run."""
    for device in anydnn.devices()[:-1]:
        sm = device.target.nvidia_sm
        names = ["portable", *["cpu"] * (device.kind == "cpu"), *["mma"] * (sm >= 80)]
        names += ["wgmma"] * (sm == 90)
        yield from ((device, f"{family}_{name}") for name in names)


def short_id(item):
    return item.driver.split()[0] if isinstance(item, anydnn.Device) else None


def smallest_target(target):
    """The least that a GPU's driver may offer."""
    return replace(
        target.portable(),
        max_group_size=64,
        local_bytes=32 * 1024,
        max_buffer_bytes=128 * 2**20,
        max_argument_bytes=1024,
        float64=False,
    )


def assert_alike(got, wanted, tolerance):
    """The same NaNs and infinities, and a small relative error in the rest."""
    is_number = np.isfinite(wanted)
    np.testing.assert_array_equal(np.where(is_number, 0, got), np.where(is_number, 0, wanted))
    assert error(got[is_number], wanted[is_number]) <= tolerance

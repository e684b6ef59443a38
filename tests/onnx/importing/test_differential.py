"""Random attributes and shapes, against onnxruntime and ONNX's reference wherever those agree."""

import numpy as np
import pytest

from tests.support.onnx_helpers import (
    assert_same,
    by_anydnn,
    by_onnx_reference,
    by_onnxruntime,
    ints,
    one_node,
    side_by_side,
)

DRAWS = 80


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def numbers(self, count, low, high):
        return [self.number(low, high) for _ in range(count)]

    def choice(self, *options):
        return options[self.number(0, len(options) - 1)]

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def tensor(self):
        return self.normal(*self.numbers(self.number(1, 4), 1, 6))

    def axes(self, rank):
        chosen = self.rng.permutation(rank)[: self.number(1, rank)]
        return [int(axis) - rank * self.number(0, 1) for axis in chosen]

    def window(self, rank):
        taps = self.numbers(rank, 1, 3)
        given = {"kernel_shape": taps, "strides": self.numbers(rank, 1, 3)}
        if self.number(0, 2) == 0:
            return given | {"auto_pad": self.choice("SAME_UPPER", "SAME_LOWER", "VALID")}
        pads = [self.number(0, k - 1) for k in taps * 2]
        return given | {"pads": pads, "dilations": self.numbers(rank, 1, 2)}


def conv(draw):
    rank, (groups, depth, width) = draw.number(1, 2), draw.numbers(3, 1, 3)
    window, x = draw.window(rank), draw.normal(2, groups * depth, *draw.numbers(rank, 5, 8))
    weights = draw.normal(groups * width, depth, *window["kernel_shape"])
    return one_node("Conv", [x, weights, draw.normal(groups * width)], group=groups, **window)


def conv_transpose(draw):
    rank = draw.number(1, 2)
    window, x = draw.window(rank), draw.normal(2, 3, *draw.numbers(rank, 3, 5))
    extra = [draw.number(0, stride - 1) for stride in window["strides"]]
    weights = draw.normal(3, 4, *window["kernel_shape"])
    return one_node("ConvTranspose", [x, weights, draw.normal(4)], output_padding=extra, **window)


def pool(draw):
    rank, operator = draw.number(1, 3), draw.choice("MaxPool", "AveragePool", "LpPool")
    own = {"AveragePool": {"count_include_pad": draw.number(0, 1)}, "LpPool": {"p": 3}}
    attributes = draw.window(rank) | own.get(operator, {}) | {"ceil_mode": draw.number(0, 1)}
    outputs = draw.number(1, 2) if operator == "MaxPool" else 1
    return one_node(operator, [draw.normal(1, 2, *draw.numbers(rank, 5, 7))], outputs, **attributes)


def resize(draw):
    x, mode = draw.normal(1, 2, *draw.numbers(2, 3, 8)), draw.choice("nearest", "linear", "cubic")
    scales = np.float32([1, 1, *(draw.choice(0.5, 0.75, 1, 1.5, 2, 3) for _ in "yx")])
    target = draw.choice([scales], [None, ints(1, 2, *draw.numbers(2, 1, 11))])
    return one_node(
        "Resize",
        [x, None, *target],
        constant=[2, 3],
        mode=mode,
        antialias=0 if mode == "nearest" else draw.number(0, 1),
        exclude_outside=draw.number(0, 1) if mode == "cubic" else 0,
        nearest_mode=draw.choice("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        coordinate_transformation_mode=draw.choice(
            "half_pixel",
            "half_pixel_symmetric",
            "pytorch_half_pixel",
            "align_corners",
            "asymmetric",
        ),
    )


def grid_sample(draw):
    return one_node(
        "GridSample",
        [draw.normal(2, 3, *draw.numbers(2, 2, 5)), 1.5 * draw.normal(2, 3, 2, 2)],
        mode=draw.choice("nearest", "linear", "cubic"),
        padding_mode=draw.choice("zeros", "border", "reflection"),
        align_corners=draw.number(0, 1),
    )


def pad(draw):
    x, mode = draw.tensor(), draw.choice("constant", "edge", "reflect", "wrap")
    axes = draw.axes(x.ndim)
    pads = [draw.number(0, x.shape[axis] - 1) for axis in axes * 2]
    return one_node(
        "Pad", [x, ints(*pads), np.float32(2.5), ints(*axes)], constant=[1, 3], mode=mode
    )


def slice_(draw):
    x = draw.tensor()
    axes = draw.axes(x.ndim)
    starts, ends = ([draw.choice(*range(-7, 8), 2**63 - 1, -(2**63)) for _ in axes] for _ in "se")
    steps = [draw.choice(1, 1, 2, 3, -1, -2) for _ in axes]
    parameters = [ints(*numbers) for numbers in (starts, ends, axes, steps)]
    return one_node("Slice", [x, *parameters], constant=draw.choice([1, 2, 3, 4], [3]))


def along_axis(draw):
    x = draw.tensor()
    axis = draw.axes(x.ndim)[0]
    shape = [draw.choice(size, draw.number(1, size)) for size in x.shape]
    return x, axis, draw.rng.integers(-x.shape[axis], x.shape[axis], shape)


def gather(draw):
    x, axis, indices = along_axis(draw)
    return one_node(draw.choice("Gather", "GatherElements"), [x, indices], axis=axis)


def scatter(draw):
    x, axis, indices = along_axis(draw)
    inputs = [x, indices, draw.normal(*indices.shape)]
    reduction = draw.choice("none", "add", "mul", "min")
    return one_node("ScatterElements", inputs, axis=axis, reduction=reduction)


def by_tuples(draw):
    x = draw.tensor()
    depth, count = draw.number(1, x.ndim), draw.number(1, 4)
    indices = np.stack([draw.rng.integers(-size, size, count) for size in x.shape[:depth]], 1)
    if draw.number(0, 1):
        return one_node("GatherND", [x, indices])
    inputs = [x, indices, draw.normal(count, *x.shape[depth:])]
    return one_node("ScatterND", inputs, reduction=draw.choice("add", "mul", "max"))


def reduction(draw):
    x = draw.tensor()
    kind = draw.choice("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp")
    axes = ints(*draw.choice(draw.axes(x.ndim), []))
    attributes = {"keepdims": draw.number(0, 1), "noop_with_empty_axes": draw.number(0, 1)}
    return one_node(f"Reduce{kind}", [x, axes], constant=[1], **attributes)


def agreed_result(model, feed):
    try:
        expected = by_onnxruntime(model, feed)
        assert_same(by_onnx_reference(model, feed), expected)
    except Exception:
        return None
    return expected


FAMILIES = [
    conv,
    conv_transpose,
    pool,
    resize,
    grid_sample,
    pad,
    slice_,
    gather,
    scatter,
    by_tuples,
    reduction,
]


def draws(family, seeds):
    """By seed, each model and feed on which the oracles agree, and their result."""
    cases = {seed: family(Draw(seed)) for seed in seeds}
    results = {seed: agreed_result(*case) for seed, case in cases.items()}
    agreed = {seed: (cases[seed], x) for seed, x in results.items() if x is not None}
    assert len(agreed) >= len(seeds) // 3
    return agreed


@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_reference_device(family):
    for seed, ((model, feed), expected) in draws(family, range(DRAWS)).items():
        print(f"seed {seed}: {model.graph.node[0]}")
        assert_same(by_anydnn(model, feed, "reference"), expected, tolerance=2e-5)


@pytest.mark.parametrize("count", [6, pytest.param(DRAWS, marks=pytest.mark.large)])
@pytest.mark.parametrize("family", FAMILIES)
def test_on_opencl(family, count, device):
    agreed = draws(family, range(DRAWS, DRAWS + count))
    actual = iter(by_anydnn(*side_by_side(case for case, _ in agreed.values()), device))
    for seed, ((model, _), expected) in agreed.items():
        print(f"seed {seed}: {model.graph.node[0]}")
        assert_same([next(actual) for _ in expected], expected, tolerance=2e-5)

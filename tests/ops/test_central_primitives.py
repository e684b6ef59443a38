"""lrn, batch norm, scale and Adam on the device, against float64 formulas."""

import json

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support import Case, error, noise

SHAPE, OTHER_AXES = (3, 7, 5, 9), (0, 2, 3)
LAYOUTS = {
    "bfyx": {},
    "byxf": {"format": "byxf"},
    "yxfb": {"format": "yxfb", "padding": [(1, 0), (0, 2), (1, 1), (3, 2)]},
    "fyxb": {"format": "fyxb", "padding": 1},
    "blocked": {"format": "b_fs_yx_fsv4"},
}
TOLERANCES = {"float32": 2e-6, "float16": 5e-4, "bfloat16": 4e-3}

each_layout = pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        *(pytest.param(layout, "float32", id=name) for name, layout in LAYOUTS.items()),
        pytest.param(LAYOUTS["byxf"], "float16", id="float16"),
        pytest.param(LAYOUTS["bfyx"], "bfloat16", id="bfloat16"),
    ],
)


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def channels(vector):
    return vector.reshape(1, -1, 1, 1)


def lrn_formula(x, n, k, alpha, beta, region):
    y, low = np.empty_like(x), (n - 1) // 2
    for b, f, i, j in np.ndindex(x.shape):
        along_f, along_y, along_x = (slice(max(p - low, 0), p - low + n) for p in (f, i, j))
        window, count = (
            (x[b, along_f, i, j], n)
            if region == "across_channel"
            else (x[b, f, along_y, along_x], n * n)
        )
        y[b, f, i, j] = x[b, f, i, j] * (k + alpha / count * np.sum(window**2)) ** -beta
    return y


def normalize_formula(x, epsilon=1e-5):
    mean, variance = x.mean(OTHER_AXES), x.var(OTHER_AXES)
    factor = 1 / np.sqrt(variance + epsilon)
    return (x - channels(mean)) * channels(factor), mean, variance, factor


def differences(function, x, step=1e-5):
    gradient = np.empty_like(x)
    for at in np.ndindex(x.shape):
        nudge = np.zeros_like(x)
        nudge[at] = step
        gradient[at] = (function(x + nudge) - function(x - nudge)) / (2 * step)
    return gradient


@each_layout
def test_lrn(each_device, layout, dtype):
    # At 16 bits these squares overflow unless they are computed in float32.
    case, x = Case(), (noise(*SHAPE) * 200).astype(dtype)
    value = case.input(x, **layout)
    for arguments in [
        (5, 1.0, 1e-4, 0.75, "across_channel"),
        (4, 2.0, 1e-3, 0.6, "across_channel"),
        (2, 1.5, 1e-3, 0.5, "within_channel"),
    ]:
        wanted = lrn_formula(*wide(x), *arguments)
        case.expect(ops.lrn(value, *arguments), wanted, TOLERANCES[dtype], str(arguments), **layout)
    case.check(device=each_device)


@each_layout
def test_batch_norm_and_its_gradient(each_device, layout, dtype):
    case, tolerance = Case(), TOLERANCES[dtype]
    x, dy = noise(*SHAPE, dtype=dtype), noise(*SHAPE, dtype=dtype, seed=1)
    scale, shift, mean = (noise(7, dtype=dtype, seed=seed) for seed in (2, 3, 4))
    variance = abs(noise(7, dtype=dtype, seed=5))
    value = case.input(x, **layout)
    (x64, dy64, s, b, m, v) = wide(x, dy, scale, shift, mean, variance)

    given = ops.batch_norm(
        value, case.input(mean), channels(variance), scale, case.input(channels(shift)), 1e-3
    )
    case.expect(
        given,
        (x64 - channels(m)) / np.sqrt(channels(v) + 1e-3) * channels(s) + channels(b),
        tolerance,
    )
    normalized, *statistics = normalize_formula(x64)
    result = ops.batch_norm_training(value, scale, shift)
    case.expect(
        ops.relu(result.output),
        np.maximum(normalized * channels(s) + channels(b), 0),
        tolerance,
        **layout,
    )
    for got, wanted in zip(result[1:], statistics, strict=True):
        case.expect(got, wanted, 5e-6, "statistic")

    plain = ops.batch_norm_training(value)
    dx = ops.batch_norm_grad(case.input(dy, format="byxf") * 8, plain.output, plain.inv_variance)
    wanted = differences(lambda x: np.sum(normalize_formula(x)[0] * dy64 * 8), x64)
    assert np.abs(wanted).max() > 5  # where clDNN clamped
    case.expect(dx, wanted, tolerance, "dx")
    case.check(device=each_device)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("format", ["bfyx", "byxf"])
@pytest.mark.parametrize("shape", [(1, 5, 1, 1), (6, 5, 3, 1), (33, 16, 61, 47)], ids=str)
def test_statistics_when_the_mean_is_1000_times_the_spread(device, portable, format, shape):
    case, x = Case(), noise(*shape) + 1000
    x[0] += 3  # so that the first sample is no good guide to the rest
    result = ops.batch_norm_training(case.input(x, format=format))
    for got, wanted in zip(result, normalize_formula(*wide(x)), strict=True):
        case.expect(got, wanted, 2e-5)
    case.check(device=device, portable=portable)


@each_layout
def test_scale_and_its_gradients(each_device, layout, dtype):
    case, tolerance = Case(), TOLERANCES[dtype]
    x, dy = noise(*SHAPE, dtype=dtype), noise(*SHAPE, dtype=dtype, seed=1)
    value, grad, (x64, dy64) = case.input(x, **layout), case.input(dy, **layout), wide(x, dy)
    for shape in [(1, 7, 1, 1), (3, 1, 5, 1), SHAPE]:
        scale, bias = noise(*shape, dtype=dtype, seed=2), noise(*shape, dtype=dtype, seed=3)
        factor, (s, b) = case.input(scale, format="yxfb"), wide(scale, bias)
        case.expect(ops.scale(value, factor, bias), x64 * s + b, tolerance, **layout)
        wanted = differences(lambda x, s=s: np.sum(x * s * dy64), x64, 1.0)
        case.expect(ops.scale_grad_input(grad, factor), wanted, tolerance)
    dscale, dbias = ops.scale_grad_weights(grad, value)
    case.expect(
        dscale, differences(lambda s: np.sum(x64 * channels(s) * dy64), np.ones(7), 1.0), 2e-6
    )
    case.expect(
        dbias, differences(lambda b: np.sum((x64 + channels(b)) * dy64), np.ones(7), 1.0), 2e-6
    )
    case.check(device=each_device)


@each_layout
def test_apply_adam(each_device, layout, dtype):
    case = Case()
    w, g, m, v = (noise(*SHAPE, dtype=dtype, seed=seed) for seed in range(4))
    operands = (
        case.input(w, **layout),
        case.input(g),
        case.input(m, format="byxf"),
        case.input(abs(v), **layout),
    )
    rate = case.input(np.array([0.01], np.float32))
    results = ops.apply_adam(*operands, 0.8**3, np.full(SHAPE, 0.99**3), rate, 0.8, 0.99, 1e-3)
    w, g, m, v = wide(w, g, m, abs(v))
    m, v = 0.8 * m + 0.2 * g, 0.99 * v + 0.01 * g * g
    w = w - 0.01 * np.sqrt(1 - 0.99**3) / (1 - 0.8**3) * m / (np.sqrt(v) + 1e-3)
    for got, wanted in zip(results, (w, m, v), strict=True):
        case.expect(got, wanted, TOLERANCES[dtype], **layout)
    assert case.check(device=each_device).stats.kernels == 1


def test_adam_leaves_float16_weights_alone_when_the_gradient_is_zero(device):
    case, w, zeros = Case(), noise(37, dtype="float16"), np.zeros(37, np.float16)
    case.expect(ops.apply_adam(*map(case.input, (w, zeros, zeros, zeros)), 0.9, 0.999).var, w, 0)
    case.check(device=device)


def test_a_network_wired_by_hand_learns(each_device):
    """Batch norm, scale and LRN over fixed features, with the backward pass written out."""
    t, x = anydnn.Topology(), noise(33, 5, 3, 3) * 4 + 7
    true_scale, true_shift = noise(5, seed=1), noise(5, seed=2)
    features = normalize_formula(lrn_formula(*wide(x), 3, 1.0, 0.1, 0.75, "across_channel"))[0]
    feed = {"x": x, "target": features * channels(true_scale) + channels(true_shift)}
    scale = t.variable("scale", np.ones(5, np.float32))
    shift = t.variable("shift", np.zeros(5, np.float32))
    powers = t.variable("power1", [0.9]), t.variable("power2", [0.999])

    normalized = ops.batch_norm_training(
        ops.lrn(t.input("x", x.shape, format="byxf"), 3, alpha=0.1)
    ).output
    difference = ops.scale(normalized, scale, shift) - t.input("target", x.shape)
    t.output("loss", ops.mean(difference * difference))
    gradients = ops.scale_grad_weights(difference * (2 / x.size), normalized)
    for variable, gradient, name in zip((scale, shift), gradients, ("scale", "shift"), strict=True):
        moments = [t.variable(f"{name} {moment}", np.zeros(5, np.float32)) for moment in "mv"]
        for state, following in zip(
            (variable, *moments),
            ops.apply_adam(variable, gradient, *moments, *powers, lr=0.1),
            strict=True,
        ):
            t.update(state, following)
    for power, beta in zip(powers, (0.9, 0.999), strict=True):
        t.update(power, power * beta)

    network = anydnn.Network(t, device=each_device, profile=True)
    losses = [network.run(feed)["loss"] for _ in range(300)]
    assert losses[-1] < 1e-6 * losses[0]
    assert error(network.read("scale"), true_scale) < 1e-3
    assert error(network.read("shift"), true_shift) < 1e-3
    assert network.read("power1") == pytest.approx(0.9**301, rel=1e-4)
    assert not [launch for launch in network.profile() if launch["nodes"][-1].endswith(":copy")]


def _image(shape=SHAPE):
    return anydnn.Topology().input("x", shape)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.lrn(x, 0, name="norm1"), r"lrn 'norm1': .*positive integer, got 0"),
        (lambda x: ops.lrn(x, 3, region="inside"), "region must be"),
        (
            lambda x: ops.batch_norm(x, np.ones(6), np.ones(7)),
            r"mean must have one .*\(7,\).*got \(6,\)",
        ),
        (lambda x: ops.batch_norm_training(x, np.ones((7, 1, 1))), r"scale .*got \(7, 1, 1\)"),
        (lambda x: ops.batch_norm_grad(x, x[:2], np.ones(7)), r"normalized \(2, 7, 5, 9\)"),
        (lambda x: ops.scale(x, np.ones((2, 7, 5, 9))), r"batch size \(axis 0\) is 2, not 1 or 3"),
        (
            lambda x: ops.scale(x, np.ones(7), np.ones((1, 1, 5, 1))),
            "bias .* must have the shape of scale",
        ),
        (lambda x: ops.scale_grad_input(x, np.ones((1, 6, 1, 1))), "feature size"),
        (
            lambda x: ops.scale_grad_input(x, np.ones((1, 1, 4, 8))),
            "y size .* is 4.*x size .* is 8",
        ),
        (lambda x: ops.scale_grad_weights(x, x[:, :, 1:]), "must have the shape of grad"),
        (
            lambda x: ops.apply_adam(x, x, x[0], x, 0.9, 0.999),
            r"m \(7, 5, 9\) must have the shape of var",
        ),
        (lambda x: ops.apply_adam(x, x, x, x, np.ones(2), 0.999), "beta1_power .* one element"),
        (lambda x: ops.apply_adam(x, x, x, x, 1.0, 0.999), "divides by zero"),
    ],
)
def test_sizes_are_checked_at_the_call(call, message):
    with pytest.raises(anydnn.ShapeError, match=message):
        call(_image())


def test_descriptions(device):
    t = anydnn.Topology()
    x = t.input("x", SHAPE, format="byxf", padding=1)
    s, m, v = (t.variable(name, np.ones(7, np.float32)) for name in ("s", "m", "v"))
    p1, p2 = t.variable("p1", [0.9]), t.variable("p2", [0.999])
    y = ops.batch_norm(ops.lrn(x, 3, 2.0, name="norm"), m, v, s, name="given")
    bn = ops.batch_norm_training(y, name="computed")
    dx = ops.batch_norm_grad(
        ops.scale_grad_input(y, s, name="dy"), bn.output, bn.inv_variance, name="dx"
    )
    t.update(
        s, ops.apply_adam(s, ops.scale_grad_weights(dx, y).dscale, m, v, p1, p2, name="adam").var
    )
    ops.relu(x, name="unused")
    nodes = {
        node["id"]: node
        for node in json.loads(json.dumps(anydnn.Network(t, device=device).describe()))
    }

    assert nodes["x"]["users"] == ["norm", "unused"]
    assert nodes["x"]["output layout"] == {
        "data type": "float32",
        "format": "byxf",
        "size": list(SHAPE),
        "padding info": {"lower size": [0, 0, 1, 1], "upper size": [0, 0, 1, 1]},
    }
    assert (nodes["norm"]["type"], nodes["norm"]["implementation"]) == ("lrn", "pooling")
    assert nodes["norm"]["lrn info"] == {
        "input id": "x",
        "k": 2.0,
        "alpha": 1e-4,
        "beta": 0.75,
        "size of normalization": 3,
        "normalization region": "across channel",
    }
    assert nodes["given"]["dependencies"] == ["norm", "m", "v", "s"]
    assert nodes["given"]["batch norm info"] == {
        "epsilon": 1e-5,
        "statistics": "given",
        "x_id": "norm",
        "mean_id": "m",
        "variance_id": "v",
        "scale_id": "s",
    }
    assert nodes["computed"]["batch norm info"]["statistics"] == "computed"
    assert nodes["dx"]["batch_norm_grad info"]["inv_variance_id"] == "computed"
    assert nodes["dy"]["scale_grad_input info"] == {"input": "given", "scale input": "s"}
    assert (
        nodes["adam"]["apply adam info"].items()
        >= {
            "m_id": "m",
            "v_id": "v",
            "beta1_power_id": "p1",
            "beta2_power_id": "p2",
            "lr": 1e-3,
            "beta1": 0.9,
            "beta2": 0.999,
            "epsilon": 1e-8,
        }.items()
    )
    assert nodes["unused"]["implementation"] == "none: no output needs it"

"""Statistics, positions, angles, coordinates and indices keep their range and their precision."""

import numpy as np
import pytest
from onnx import TensorProto

import anydnn
from anydnn import ops
from anydnn.compiler import delicacy
from tests.support import Case, error, noise
from tests.support.onnx_helpers import by_anydnn, ints, parse

HALF, SINGLE = TensorProto.FLOAT16, TensorProto.FLOAT
WAYS = {
    "float16 file": ("float16", None),
    "precision=float16": ("float", "float16"),
    "precision=bfloat16": ("float", "bfloat16"),
}


@pytest.fixture(params=["fused", "unfused", "reference"])
def options(request, device):
    if request.param == "reference":
        return {"device": "reference"}
    return {"device": device, "optimize": request.param == "fused"}


@pytest.fixture(params=WAYS)
def run(request, options):
    """Runs a graph whose floats are of the type REAL, on arrays that are rounded to that."""
    name, precision = WAYS[request.param]
    dtype, code = (np.float16, HALF) if name == "float16" else (np.float32, SINGLE)

    def typed(arrays):
        return {n: x.astype(dtype) if x.dtype.kind == "f" else x for n, x in arrays.items()}

    def running(graph, feed, **weights):
        text = graph.replace("to=REAL", f"to={code}").replace("REAL", name)
        model = parse(text, **typed(weights))
        return by_anydnn(model, typed(feed), precision=precision, **options)[0].astype(np.float64)

    running.tolerance = 2e-2 if precision == "bfloat16" else 3e-3
    return running


def short(x):
    """Numbers that every type here holds exactly."""
    mantissa, exponent = np.frexp(np.asarray(x, np.float64))
    return np.ldexp(np.round(mantissa * 128) / 128, exponent)


def outlier():
    x = np.ones((2, 3, 576))
    x[0, 0, 0] = 26112
    return x


RMS_NORM = """g (REAL[2, 3, 576] x) => (REAL[2, 3, 576] y) {
    %s
    shifted = Add(mean, epsilon)
    root = Sqrt(shifted)
    y = Div(x, root)
}"""
MEANS = {
    "Pow": "square = Pow(x, two) mean = ReduceMean(square, last)",
    "sum": "square = Mul(x, x) sum = ReduceSum(square, last) mean = Div(sum, length)",
    "ReduceSumSquare": "sum = ReduceSumSquare(x, last) mean = Div(sum, length)",
    "ReduceL2": "norm = ReduceL2(x, last) sum = Mul(norm, norm) mean = Div(sum, length)",
    "casts": f"""wide = Cast<to={SINGLE}>(x) square = Mul(wide, wide) narrow = Cast<to=REAL>(square)
        again = Cast<to={SINGLE}>(narrow) m = ReduceMean(again, last) mean = Cast<to=REAL>(m)""",
    "expanded": "square = Mul(x, x) m = ReduceMean(square, last) s = Shape(x) mean = Expand(m, s)",
    "product": """row = Unsqueeze(x, before) column = Unsqueeze(x, last) dot = MatMul(row, column)
        sum = Squeeze(dot, last) mean = Div(sum, length)""",
}


def numbers(**given):
    return {name: np.asarray(x, np.float64) for name, x in given.items()}


RMS_WEIGHTS = numbers(two=2, epsilon=2**-14, length=576) | {"last": ints(-1), "before": ints(-2)}


@pytest.mark.parametrize("spelling", MEANS)
def test_a_norm_whose_squares_overflow(run, spelling):
    x = outlier()
    y = run(RMS_NORM % MEANS[spelling], {"x": x}, **RMS_WEIGHTS)
    np.testing.assert_allclose(y, x / np.sqrt((x * x).mean(-1, keepdims=True)), run.tolerance)


ANGLES = {
    "MatMul": "angles = MatMul(rates, positions)",
    "Mul": "angles = Mul(rates, positions)",
    "Einsum": 'angles = Einsum<equation="bik,bkj->bij">(rates, positions)',
    "Conv": "kernel = Transpose<perm=[1, 0, 2]>(rates) angles = Conv(positions, kernel)",
    "If": """angles = If(flag) <
        then_branch = a () => (REAL t) { t = MatMul(rates, positions) },
        else_branch = b () => (REAL e) { e = Add(rates, positions) }>""",
    "Loop": """start = Mul(rates, positions) angles = Loop(steps, flag, start) <
        body = b (int64 step, bool going, REAL old) => (bool going, REAL new) {
            half = Div(old, two) new = Add(half, half) }>""",
}
RATES = short(10000.0 ** -(np.arange(8) / 8)).reshape(1, 8, 1)


@pytest.mark.parametrize("spelling", ANGLES)
def test_rotary_angles_are_as_good_at_any_position(run, spelling):
    graph = f"""g (REAL[1, 5, 20] x, int64[1, 1, 5] ids, bool flag) => (REAL[1, 8, 5] y) {{
        positions = Cast<to=REAL>(ids)
        {ANGLES[spelling]}
        cosines = Cos(angles)
        features = MatMul(x, weights)
        turned = Transpose<perm=[0, 2, 1]>(features)
        y = Mul(turned, cosines)
    }}"""
    x, weights = short(noise(1, 5, 20)), short(noise(20, 8))
    ids = ints(0, 4001, 4002, 30001, 70003).reshape(1, 1, 5)
    fixed = {"rates": RATES, "weights": weights, "steps": np.array(3), **numbers(two=2)}
    y = run(graph, {"x": x, "ids": ids, "flag": np.array(True)}, **fixed)
    assert error(y, (x @ weights).transpose(0, 2, 1) * np.cos(RATES * ids)) < run.tolerance


def test_angles_from_constants_and_sizes(run):
    graph = """g (REAL[1, 8, 5] x) => (REAL[1, 8, 5] y) {
        length = Shape<start=2>(x)
        ids = Add(offsets, length)
        positions = Cast<to=REAL>(ids)
        angles = Mul(rates, positions)
        sines = Sin(angles)
        y = Mul(x, sines)
    }"""
    x, offsets = short(noise(1, 8, 5)), np.arange(4000, 4005)
    y = run(graph, {"x": x}, rates=RATES, offsets=offsets)
    assert error(y, x * np.sin(RATES * (offsets + 5))) < run.tolerance


def test_fourier_features_of_coordinates(run):
    graph = """g (REAL[7, 24] x) => (REAL[7, 9] y) {
        angles = MatMul(x, rates)
        sines = Sin(angles)
        y = MatMul(sines, weights)
    }"""
    x, rates, weights = (noise(*shape, dtype="float16") for shape in [(7, 24), (24, 32), (32, 9)])
    y = run(graph, {"x": x * 64}, rates=rates, weights=weights)
    wanted = np.sin((x.astype(float) * 64) @ rates.astype(float)) @ weights.astype(float)
    assert error(y, wanted) < run.tolerance


def test_a_position_that_a_product_reads(run):
    graph = """g (REAL[3, 40] x, int64[40, 2] ids) => (REAL[3, 2] y) {
        positions = Cast<to=REAL>(ids)
        chosen = MatMul(x, positions)
        y = Mod<fmod=1>(chosen, base)
    }"""
    x, ids = np.eye(40)[[3, 17, 39]], 81920 + np.arange(80).reshape(40, 2)
    y = run(graph, {"x": x, "ids": ids}, **numbers(base=256))
    np.testing.assert_array_equal(y, ids[[3, 17, 39]] % 256)


def test_a_detectors_coordinates(run):
    graph = """g (REAL[30, 20] x) => (REAL[30, 2] y) {
        raw = MatMul(x, weights)
        reach = Sigmoid(raw)
        low = Sub(centres, reach)
        high = Add(centres, reach)
        corners = Concat<axis=1>(low, high, low, high, low)
        first = Slice(corners, zero, two, one)
        second = Slice(corners, two, four, one)
        y = Sub(second, first)
    }"""
    x, weights, centres = short(noise(30, 20)), short(noise(20, 2) / 4), short(noise(30, 2) * 900)
    sizes = {"zero": ints(0), "one": ints(1), "two": ints(2), "four": ints(4)}
    y = run(graph, {"x": x}, weights=weights, centres=centres, **sizes)
    assert error(y, 2 / (1 + np.exp(-x @ weights))) < run.tolerance


def test_offsets_that_are_sampled_at(run):
    graph = """g (REAL[1, 1, 6, 20] x, REAL[1, 1, 2, 3000] image) => (REAL[1, 1, 1, 4] y) {
        offsets = MatMul(x, weights)
        scaled = Div(offsets, reach)
        grid = Add(anchors, scaled)
        sampled = GridSample<align_corners=1>(image, grid)
        y = MatMul(sampled, mixing)
    }"""
    x, image, mixing = short(noise(1, 1, 6, 20)), short(noise(3000)), short(noise(6, 4))
    weights, anchors = short(noise(20, 2) / 16), short(np.linspace(-0.9, 0.9, 12)).reshape(6, 2)
    feed = {"x": x, "image": np.tile(image, (1, 1, 2, 1))}
    y = run(graph, feed, weights=weights, anchors=anchors, mixing=mixing, **numbers(reach=1024))
    places = (anchors[:, 0] + (x @ weights)[..., 0] / 1024 + 1) / 2 * 2999
    assert error(y[0], np.interp(places, np.arange(3000), image) @ mixing) < run.tolerance


def test_indices_by_float_arithmetic(run):
    graph = """g (int64[4] ids, REAL[9000] table) => (REAL[4] y) {
        positions = Cast<to=REAL>(ids)
        halves = Div(positions, two)
        places = Cast<to=7>(halves)
        y = Gather(table, places)
    }"""
    ids, table = ints(3, 4099, 8203, 17999), np.arange(9000.0) % 128
    np.testing.assert_array_equal(
        run(graph, {"ids": ids, "table": table}, **numbers(two=2)), table[ids // 2]
    )


def test_running_sums(run):
    graph = """g (REAL[2, 3000] x) => (REAL[2, 3000] y) {
        phases = CumSum(x, axis)
        y = Sin(phases)
    }"""
    x = short(abs(noise(2, 3000)))
    assert error(run(graph, {"x": x}, axis=np.array(1)), np.sin(x.cumsum(1))) < run.tolerance


def test_linear_attention_whose_sums_overflow(run):
    graph = """g (REAL[900, 20] q, REAL[20, 900] k, REAL[900, 24] v) => (REAL[900, 24] y) {
        memory = MatMul(k, v)
        total = ReduceSum(k, last)
        above = MatMul(q, memory)
        below = MatMul(q, total)
        y = Div(above, below)
    }"""
    q, k, v = (short(abs(noise(*shape)) * 128) for shape in [(900, 20), (20, 900), (900, 24)])
    y = run(graph, {"q": q, "k": k, "v": v}, last=ints(1))
    assert error(y, q @ (k @ v) / (q @ k.sum(1, keepdims=True))) < run.tolerance


def test_a_spectrogram_whose_powers_overflow(run):
    graph = """g (REAL[9, 40] real, REAL[9, 40] imaginary) => (REAL[9, 20] y) {
        first = Mul(real, real)
        second = Mul(imaginary, imaginary)
        power = Add(first, second)
        bands = MatMul(power, filters)
        audible = Max(bands, floor)
        y = Log(audible)
    }"""
    real, imaginary = short(noise(2, 9, 40) * np.logspace(-3, 3, 9)[:, None])
    filters, feed = short(abs(noise(40, 20))), {"real": real, "imaginary": imaginary}
    y = run(graph, feed, filters=filters, **numbers(floor=2**-20))
    assert error(y, np.log((real**2 + imaginary**2) @ filters)) < run.tolerance


def test_points_that_are_moved_before_the_first_layer(run):
    graph = """g (REAL[30, 2] points) => (REAL[30, 20] y) {
        moved = Gemm(points, turn, shift)
        features = Concat<axis=1>(moved, moved, moved, moved, moved, moved, moved, moved, moved)
        y = MatMul(features, weights)
    }"""
    points, turn = 1024.0 + np.arange(60).reshape(30, 2), np.array([[1, 0.5], [-0.5, 1]])
    shift, weights = np.array([-512.0, -1536.0]), short(noise(18, 20))
    y = run(graph, {"points": points}, turn=turn, shift=shift, weights=weights)
    assert error(y, np.tile(points @ turn + shift, 9) @ weights) < run.tolerance


def test_a_cast_that_is_its_own_purpose_rounds(options):
    case, ids, x = Case(), ints(4001, 2049), noise(3, 50)
    case.expect(case.input(ids).astype("float16").astype("float32"), [4000, 2048], 0)
    given = case.input(x)
    case.expect(given.astype("float16").astype("float32") - given, x.astype(np.float16) - x, 0)
    tenths = case.input(np.float16([0.1, 0.2, 0.1]))
    case.expect(ops.nonzero(tenths == 0.1).reshape(-1), [0, 2], 0)
    case.check(**options)


def test_verify_sees_a_statistic_that_overflows(device, monkeypatch):
    text = (RMS_NORM % MEANS["Pow"]).replace("REAL", "float16")
    weights = {n: x.astype("f2") if x.dtype.kind == "f" else x for n, x in RMS_WEIGHTS.items()}
    model, feed = parse(text, **weights), {"x": outlier().astype(np.float16)}
    assert anydnn.report.verify(model, feed, device=device).agrees
    monkeypatch.setattr(delicacy.Delicacy, "values", set())
    assert not anydnn.report.verify(model, feed, device=device).agrees


# Each gives a function of `large`, which is 1,024 x, and its slope in x.
THROUGH_SQUARES = {
    "a norm over one term": (
        lambda large: large / ops.sqrt(ops.mean(large * large, 1, True) + 2**18),
        lambda x: 0.25 / (x * x + 0.25) ** 1.5,
    ),
    "a reciprocal root": (
        lambda large: large * ops.rsqrt(ops.sum(large**2, 1, True) + 2**18),
        lambda x: 0.25 / (x * x + 0.25) ** 1.5,
    ),
    "a logarithm": (lambda large: ops.log(large * large), lambda x: 2 / x),
    "softplus": (
        lambda large: ops.log(1 + ops.exp(large / 128)),
        lambda x: 8 / (1 + np.exp(-8 * x)),
    ),
}


@pytest.mark.parametrize("name", THROUGH_SQUARES)
def test_the_gradient_of_what_is_too_large_does_not_underflow(options, name):
    function, slope = THROUGH_SQUARES[name]
    x, t = np.float16([[0.25], [-0.5], [0.75], [1.5], [-0.125], [2.5], [3]]), anydnn.Topology()
    given = t.input("x", x.shape, "float16")
    t.output("slope", *anydnn.grad(ops.sum(function(given * 1024)), [given]))
    got = anydnn.Network(t, **options).run({"x": x})["slope"]
    np.testing.assert_allclose(got, slope(x.astype(np.float64)), 2e-3, 1e-6)

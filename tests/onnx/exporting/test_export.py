"""Exported topologies, checked by onnx and run by onnxruntime against the tables' formulas."""

from functools import partial
from itertools import product

import numpy as np
import onnx
import pytest

import anydnn
from anydnn import ops
from tests.support import cldnn_cases, error, gradient_cases, noise, ops_cases
from tests.support.cldnn_cases import as_list, assert_equal
from tests.support.export_helpers import Exported, topology_of


@pytest.fixture
def exported(tmp_path):
    return partial(Exported, tmp_path / "model.onnx")


@pytest.mark.parametrize("name", sorted(set(cldnn_cases.CASES) - {"custom_gpu_primitive"}))
def test_cldnn_primitives(name, exported):
    for row in cldnn_cases.CASES[name]:
        expected = row.expected()
        for shape_of in (tuple, cldnn_cases.named):
            topology, feed = topology_of(row.call, row.operands, shape_of)
            for got, wanted in zip(exported(topology)(feed).values(), expected, strict=True):
                assert_equal(got, wanted)


@pytest.mark.parametrize("name", sorted(set(ops_cases.CASES) - {"bitcast"}))
def test_everyday_primitives(name, exported):
    call, formula, *arrays = ops_cases.CASES[name]
    with np.errstate(all="ignore"):
        expected = as_list(formula(*(x.astype(float) if x.dtype == "f4" else x for x in arrays)))
    for shape_of in (tuple, lambda shape: [f"n{n}" if n > 4 else n for n in shape]):
        topology, feed = topology_of(call, arrays, shape_of)
        for got, wanted in zip(exported(topology)(feed).values(), expected, strict=True):
            assert (got.shape, got.dtype.kind) == (np.shape(wanted), np.asarray(wanted).dtype.kind)
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", gradient_cases.CASES)
def test_backward_graphs_with_their_loops_and_branches(name, exported):
    """test_gradients holds the float64 results against finite differences."""
    compute, *shapes = gradient_cases.CASES[name]

    def gradients(*inputs):
        results = as_list(compute(*inputs))
        return anydnn.grad(sum(ops.sum(y * noise(*y.shape, seed=9)) for y in results), inputs)

    arrays = [noise(*shape, seed=n) for n, shape in enumerate(shapes)]
    exact, feed = topology_of(gradients, [x.astype(float) for x in arrays])
    expected = anydnn.Network(exact, device="reference").run(feed)
    topology, feed = topology_of(gradients, arrays)
    for key, got in exported(topology)(feed).items():
        assert error(got, expected[key]) <= 1e-5


IMAGE, BYTES = noise(2, 3, 8, 9), cldnn_cases.BYTES
POOLS = [
    (3, 2, 1, 1, True),
    (3, 2, 0, 1, True),
    (2, 1, 1, 2),
    (3, 2, 1, 2, True),
    (2, 3, 1, 1, True),
]
# Where an operator's modes end and the expansion takes over, and what no table has.
BORDERLINE = {
    "pooling": (
        lambda x: [
            y
            for mode, windows in product(
                ["max_with_argmax", "average", "average_no_padding"], POOLS
            )
            for y in as_list(ops.pooling(x, mode, *windows))
        ],
        IMAGE,
    ),
    "interpolate": (
        lambda x: [
            ops.interpolate(x, *options)
            for options in product([(11, 4), 1], ["nearest", "linear", "cubic"], [False, True])
        ],
        IMAGE,
    ),
    "grid_sample": (
        lambda *xs: [
            ops.grid_sample(*xs, *options)
            for options in product(["linear", "cubic"], ["zeros", "reflection"], [False, True])
        ],
        *(IMAGE, noise(2, 3, 5, 2)),
    ),
    "layer_norm": (
        lambda x, s: [
            ops.layer_norm(x, *options) for options in [(s, s), (s, None, 1), (s, s, [2, 3])]
        ],
        *(IMAGE, noise(9)),
    ),
    "dropout": (lambda x, key: [ops.dropout(x, 0.3, key), ops.dropout(x)], IMAGE, np.int64(5)),
    "forced type": (lambda x: ops.relu(x, output_dtype="float16", output_format="byxf"), IMAGE),
    "zero points": (lambda *xs: ops.integer_matmul(*xs, 3, -2), BYTES(3, 4), BYTES(4, 5)),
    "packed": (lambda x, w: x @ (ops.keep_packed(w, 4) * 0.1), IMAGE, BYTES(9, 5) // 16),
    "bools": (
        lambda a, b: [a + b, a < b, a != b, a @ b.T, ops.pad(a, 1), ops.sort(a), ops.max(a, 0)],
        *(IMAGE[0, 0] > 0, IMAGE[0, 1] > 1),
    ),
}


@pytest.mark.parametrize("name", BORDERLINE)
def test_the_file_agrees_with_the_network_and_loads_again(name, exported):
    call, *arrays = BORDERLINE[name]
    topology, feed = topology_of(call, arrays)
    run, expected = exported(topology), anydnn.Network(topology, device="reference").run(feed)
    for results in (run(feed), anydnn.load(run.path, device="reference").run(feed)):
        assert list(results) == list(expected)
        for key, got in results.items():
            assert_equal(got, expected[key])


INTEGER_FUNCTIONS = [
    *(np.add, np.subtract, np.multiply, np.floor_divide, np.remainder, np.fmod, np.maximum),
    *(np.minimum, np.bitwise_and, np.bitwise_xor, np.less, np.not_equal),
    *(np.left_shift, np.right_shift),
]


@pytest.mark.parametrize("dtype", [f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)])
def test_integers_wrap_and_divide_as_in_numpy(dtype, exported):
    limits = np.iinfo(dtype)
    a = np.array([limits.min + 1, limits.min // 3, 0, 7, limits.max // 3, limits.max], dtype)[
        :, None
    ]
    b = np.array([0, 1, 3, 9, 70], dtype)

    def results(module, a, b):
        pairs = [getattr(module, function.__name__)(a, b) for function in INTEGER_FUNCTIONS]
        return [*pairs, -a, ~a, abs(a), module.where(b > 2, a, b), module.pad(a, 1), a.T[:, ::-2]]

    topology, feed = topology_of(lambda a, b: results(ops, a, b), [a, b])
    with np.errstate(all="ignore"):
        for got, wanted in zip(exported(topology)(feed).values(), results(np, a, b), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def test_casts_saturate_and_small_arguments_keep_their_digits(exported):
    x = np.float32([np.nan, -1e30, -200.7, -1.5, 1e-9, 130.2, 3e9, np.inf])
    topology, feed = topology_of(
        lambda x: [x.astype("int8"), x.astype("int32"), ops.expm1(x[4]), ops.log1p(x[4])], [x]
    )
    small, large, *tiny = exported(topology)(feed).values()
    assert small.tolist() == [0, -128, -128, -1, 0, 127, 127, 127]
    assert large.tolist() == [0, -(2**31), -200, -1, 0, 130, 2**31 - 1, 2**31 - 1]
    np.testing.assert_allclose(tiny, 1e-9, 1e-6)


def test_atan2_knows_signed_zeros_and_infinities(exported):
    sizes = np.float32([0, 1e-30, 0.5, 1, 3e38, np.inf, np.nan])
    a, b = np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)
    topology, feed = topology_of(ops.atan2, [a, b])
    np.testing.assert_allclose(exported(topology)(feed)["y0"], np.arctan2(a, b), 1e-6, 1e-37)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("k", [2, 3, 7, 9])
def test_top_k_tells_the_greatest_number_from_infinity_and_nan(exported, dtype, k):
    most = np.finfo(dtype).max
    x = np.array([most, np.inf, np.nan, -np.inf, 0, np.nan, np.inf, most, -most], dtype)
    orders = {True: [2, 5, 1, 6, 0, 7, 4, 8, 3], False: [3, 8, 4, 0, 7, 1, 6, 2, 5]}
    for largest, order in orders.items():
        t = anydnn.Topology()
        t.output("y", ops.top_k(t.input("x", x.shape, dtype), k, largest=largest)[1])
        assert exported(t)({"x": x})["y"].tolist() == order[:k]


def classifier(dtype="float32"):
    t = anydnn.Topology()

    def weights(name, *shape):
        return t.variable(name, shape=shape, filler="xavier", dtype=dtype)

    x = t.input("image", ("batch", 3, "height", "width"), dtype, format="byxf")
    y = ops.convolution(x, weights("w1", 8, 3, 3, 3), weights("b1", 8), padding=1, name="conv")
    y = ops.batch_norm(y, weights("mean", 8), t.variable("variance", np.full(8, 2, dtype)))
    y = ops.pooling(ops.lrn(ops.relu(y), 3), "max", 3, 2, ceil_mode=True)
    y = ops.fully_connected(ops.pooling(y, "average"), weights("w2", 5, 8), weights("b2", 5))
    t.output("logits", y)
    t.output("probabilities", ops.softmax(y))
    return t


def test_a_trained_network_keeps_its_weights_names_and_dimensions(exported):
    network = anydnn.Network(classifier(), device="reference")
    trainer = anydnn.Trainer(network, loss="cross_entropy", optimizer=anydnn.SGD(0.5))
    trainer.step({"image": noise(4, 3, 8, 8)}, np.arange(4))
    run = exported(network)
    assert [
        kind for kind in run.types if kind not in ("Shape", "Gather", "Unsqueeze", "Concat")
    ] == [
        *("Conv", "BatchNormalization", "Relu", "LRN", "MaxPool", "GlobalAveragePool"),
        *("Reshape", "Gemm", "Softmax"),
    ]
    assert run.graph.node[0].name == "conv/Conv"
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in run.graph.initializer}
    assert np.array_equal(stored["w1"], network.read("w1"))
    assert not np.array_equal(stored["w1"], network.topology.variables["w1"][1])
    loaded = anydnn.load(run.path, device="reference")
    assert loaded.inputs[0].shape == ("batch", 3, "height", "width")
    assert [port.shape for port in loaded.outputs] == [("batch", 5)] * 2
    for shape in [(1, 3, 3, 4), (6, 3, 10, 7)]:
        feed = {"image": noise(*shape)}
        for name, wanted in network.run(feed).items():
            assert error(run(feed)[name], wanted) <= 1e-5
            assert error(loaded.run(feed)[name], wanted) <= 1e-5


def test_float16_stays_float16_but_sums_do_not_overflow(exported):
    feed = {"image": noise(2, 3, 6, 7, dtype="float16")}
    run = exported(classifier("float16"))
    assert "Cast" not in run.types
    wanted = anydnn.Network(classifier("float16"), device="reference").run(feed)["logits"]
    assert error(run(feed)["logits"], wanted) <= 3e-3
    x = np.full((2, 3, 4), 300, np.float16)
    topology, feed = topology_of(
        lambda x: [ops.normalize(x), ops.mean(x * x.astype("f4") / 9)], [x]
    )
    assert [y.flat[0] for y in exported(topology)(feed).values()] == [np.float16(12**-0.5), 10000]


def test_bfloat16_rounds_where_it_is_cast(exported):
    def call(x):
        narrow = x.astype("bfloat16")
        return ops.relu(narrow @ narrow.T).astype("float32")

    x = noise(3, 5)
    topology, feed = topology_of(call, [x])
    rounded = x.astype("bfloat16").astype(float)
    assert error(exported(topology)(feed)["y0"], np.maximum(rounded @ rounded.T, 0)) <= 1e-6


def test_every_size_of_a_named_dimension_is_served(exported):
    def call(x):
        pooled = ops.pooling(x[None], "average", 2, 3, 1, ceil_mode=True)
        return x[:, 2:-1], x[:, ::-2], x[:, :3], pooled, ops.cumprod(x, 1), ops.sort(x)

    topology, _ = topology_of(call, [noise(2, 5)], lambda shape: ["rows", "columns"])
    run, network = exported(topology), anydnn.Network(topology, device="reference")
    for shape in [(1, 1), (1, 2), (3, 3), (2, 4), (2, 9)]:
        feed = {"x0": noise(*shape)}
        for got, wanted in zip(run(feed).values(), network.run(feed).values(), strict=True):
            np.testing.assert_allclose(got, wanted, 1e-6, strict=True)


def test_a_size_that_the_graph_does_not_serve_is_an_error(exported):
    """Squeezing would give another rank, and Python took a branch."""
    topology = anydnn.Topology()
    x = topology.input("x", ("n", "m"))
    topology.output("y", ops.squeeze(x[:, :2] if x.shape[1] > 3 else x, name="all"))
    run = exported(topology)
    assert run({"x": noise(2, 4)})["y"].shape == (2, 2)
    for shape, message in [((1, 4), "squeeze 'all' needs n != 1"), ((2, 3), "needs m >= 4")]:
        with pytest.raises(Exception, match=message):
            run({"x": noise(*shape)})


def test_loops_that_stop_early_or_never_start(exported):
    def call(x, limit):
        def doubled(step, y, done):
            return [y * 2, ops.sum(y * 2) > limit], [y]

        (last, _), (every,) = ops.loop(6, doubled, [x, ops.sum(x) > limit], until=1)
        return last, every

    topology, feed = topology_of(call, [np.ones(2, np.float32), np.float32(0)])
    run = exported(topology)
    for limit, steps in [(0, 0), (10, 3), (1000, 6)]:
        last, every = run(feed | {"x1": np.array(limit, np.float32)}).values()
        assert last.tolist() == [2**steps] * 2
        assert every.shape == (steps, 2)
        assert every[:, 0].tolist() == [2**n for n in range(steps)]


def test_some_outputs_and_names_that_clash(exported):
    t = anydnn.Topology()
    labels, x = t.input("labels", ("n",), "int64"), t.input("x", ("n", 3))
    w = t.variable("w", noise(3, 2))
    t.output("w", ops.flatten(x @ w))
    t.output("loss", ops.cross_entropy(x @ w, labels))
    t.output("x", x)
    t.update(w, w + 1)
    written = repr(t)
    run = exported(t, outputs=["w", "x"])
    assert [port.name for port in run.graph.input] == ["x"]
    assert error(run({"x": noise(4, 3)})["w"], (noise(4, 3) @ noise(3, 2)).ravel()) <= 1e-6
    assert len(exported(anydnn.compile(t, device="reference")).graph.input) == 2
    assert repr(t) == written
    t.output("labels", labels + 1)
    with pytest.raises(anydnn.InputError, match="cannot share the name 'labels'"):
        exported(t)
    with pytest.raises(anydnn.InputError, match=r"some of \['w', 'loss'"):
        exported(t, outputs=["logits"])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ops.bitcast(x, "int32", name="odd"),
        lambda x: ops.custom_gpu_primitive([x], cldnn_cases.CUBE, "cube", name="odd"),
    ],
)
def test_what_onnx_cannot_express_is_named_and_the_old_file_stays(call, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(b"old")
    with pytest.raises(anydnn.UnsupportedError, match="'odd' cannot be exported"):
        anydnn.onnx.export(topology_of(call, [noise(3)])[0], path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]

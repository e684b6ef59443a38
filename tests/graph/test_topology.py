"""Writing a Topology: formats, operators, names and errors."""

import ml_dtypes
import numpy as np
import pytest

import anydnn
from anydnn import ops
from anydnn.tensor.layout import Format, Layout
from tests.support import Case, noise


def test_formats_put_elements_where_their_names_say():
    x = noise(2, 5, 3, 4)

    def packed(name, padding=()):
        return Layout(x.dtype, x.shape, Format.parse(name, 4), padding).pack(x)

    assert np.array_equal(packed("byxf"), x.transpose(0, 2, 3, 1))
    assert np.array_equal(
        packed("yxfb", ((0, 0), (1, 0), (0, 0), (0, 2)))[:, :4, 1:], x.transpose(2, 3, 1, 0)
    )
    assert packed("b_fs_yx_fsv4").shape == (2, 2, 3, 4, 4)
    assert np.array_equal(packed("b_fs_yx_fsv4")[:, 1, :, :, 0], x[:, 4])
    for name in ("bfyx", "fyxb", "b_fs_yx_fsv16", "fs_bs_yx_bsv4_fsv32"):
        assert str(Format.parse(name, 4)) == name


INDEXES = [
    np.s_[1],
    np.s_[..., -1],
    np.s_[:, None, ::-2],
    np.s_[1:, 9:],
    np.s_[[0, 2], :, [1, -1]],
    np.s_[:, [[1], [0]], [2, 3]],
    np.s_[0, :, [1, 2]],
]


def test_indexing_follows_numpy(device):
    case, x = Case(), noise(3, 4, 5)
    value = case.input(x)
    for key in INDEXES:
        case.expect(value[key], x[key], 0, str(key))
    case.check(device=device)


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
)
def test_integer_operators_follow_numpy(each_device, dtype):
    case, limits, random = Case(), np.iinfo(dtype), np.random.default_rng(0)
    a = random.integers(limits.min, limits.max, 37, dtype, endpoint=True)
    b = random.integers(max(limits.min, -9), 9, 37, dtype)
    a[:2], b[:2] = limits.min, [0, max(limits.min, -1)]  # the two divisions that trap on a CPU
    x, y = case.input(a), case.input(b)
    functions = [
        lambda a, b: a // b,
        lambda a, b: a % b,
        lambda a, b: (a >> 3) + (b << 2),
        lambda a, b: ~a ^ b | a & 5,
        lambda a, b: (a < b) | (a == 0) & ~(b >= 2),
        lambda a, b: abs(b) ** (b & 3),
    ]
    for n, function in enumerate(functions):
        case.topology.output(str(n), function(x, y))
    results = anydnn.Network(case.topology, device=each_device).run(case.feed)
    for n, function in enumerate(functions):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(
                results[str(n)], function(a, b), strict=True, err_msg=str(n)
            )


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_cast_rounds_to_nearest_even_inside_a_kernel(each_device, dtype, portable):
    every = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    with np.errstate(all="ignore"):
        x = np.concatenate(
            [every, every[:-1] / 2 + every[1:] / 2, noise(1001), [3.4e38, 1e-40]]
        ).astype(np.float32)
        wanted = x.astype(dtype).astype(np.float32)
    t = anydnn.Topology()
    t.output("y", t.input("x", x.shape).astype(dtype).astype("float32"))
    got = anydnn.Network(t, device=each_device, portable=portable).run({"x": x})["y"]
    np.testing.assert_array_equal(got, wanted)


def test_numbers_yield_to_the_type_that_they_meet():
    t = anydnn.Topology()
    half, small = t.input("half", (2,), "float16"), t.input("small", (2,), "int8")
    assert (half * 0.1).dtype == (half + np.ones(2)).dtype == (half + small).dtype == "float16"
    assert (small + 1).dtype == "int8"
    assert (
        (small * 0.5).dtype == (small / small).dtype == (half + np.ones(2, "f")).dtype == "float32"
    )


def test_high_rank_and_empty_tensors(each_device):
    case, x = Case(), noise(2, 1, 3, 2, 2, 3, 1, 2, 2)
    order = (8, 2, 0, 5, 1, 7, 3, 6, 4)
    case.expect(ops.sum(case.input(x).transpose(order), (1, 4)), x.transpose(order).sum((1, 4)))
    empty = case.input(np.zeros((16, 0), np.float32))
    case.expect(empty @ empty.T + 1, np.ones((16, 16)))
    case.expect(ops.softmax(empty), np.zeros((16, 0)))
    case.expect(ops.concatenate([empty, case.input(noise(16, 2))], 1), noise(16, 2))
    case.expect(case.input(np.float32(3)) * 2, 6)
    case.check(device=each_device)


def test_arrays_are_copied_on_the_way_in_and_out(device):
    t, start = anydnn.Topology(), np.ones(3, np.float32)
    total = t.variable("total", start)
    t.update(total, total + start)
    t.output("before", total)
    start[:] = 100
    network, twin = (anydnn.Network(anydnn.compile(t, device=device)) for _ in range(2))
    first, second = network.run({})["before"], network.run({})["before"]
    assert (first.tolist(), second.tolist()) == ([1] * 3, [2] * 3)
    network.read("total")[:] = 0
    assert network.read("total").tolist() == [3] * 3
    assert twin.read("total").tolist() == [1] * 3


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda t, x: t.input("x", (1,)), "'x' is already taken"),
        (lambda t, x: t.input("y", (2, -1)), "input_layout 'y': a size must be"),
        (lambda t, x: t.input("y", (2, 2), format="byxf"), "rank-2"),
        (lambda t, x: t.update(x, x), "only a variable"),
        (lambda t, x: t.update(t.variable("w", [1.0]), x), r"'w' is float32 \(1,\)"),
        (lambda t, x: x + anydnn.Topology().input("z", (3,)), "different topologies"),
        (lambda t, x: ops.add(x, np.ones(4), name="sum"), r"add 'sum': .*\(2, 3\) and \(4,\)"),
        (lambda t, x: x @ x, "inner sizes"),
        (lambda t, x: x[2], "no index for an axis of size 2"),
        (lambda t, x: bool(x > 0), "no truth value"),
    ],
)
def test_mistakes_are_named_at_the_call(mistake, message):
    t = anydnn.Topology()
    with pytest.raises(anydnn.ShapeError, match=message):
        mistake(t, t.input("x", (2, 3)))


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, "'ids' is missing"),
        ({"ids": [1, 2], "id": 0}, "no input 'id'"),
        ({"ids": [1, 2, 3]}, r"shape \(2,\), but it has \(3,\)"),
        ({"ids": np.ones(2)}, "must be int32, but it is float64"),
        ({"ids": [1, 2**40]}, "cannot hold its value 1099511627776"),
        ({"ids": ["a", "b"]}, "must be int32"),
    ],
)
def test_bad_inputs_say_what_was_expected(feed, message):
    t = anydnn.Topology()
    t.output("y", t.input("ids", (2,), "int32") + 1)
    with pytest.raises(anydnn.InputError, match=message):
        anydnn.Network(t, device="reference").run(feed)


def test_no_name_reaches_kernel_source_or_a_path(device, tmp_path):
    t, name = anydnn.Topology(), '../*/ "hostile"\n#error'
    t.output(name, ops.relu(t.input(name, (name, 2)), name=name + "2"))
    network = anydnn.Network(t, device=device, dump_dir=tmp_path)
    for rows in (2, 3):
        assert network.run({name: -np.ones((rows, 2))})[name].tolist() == [[0, 0]] * rows
    sources = list(tmp_path.glob("program_*/kernel_*.cl"))
    assert len(sources) == 2
    assert not any("hostile" in path.read_text() for path in sources)


@pytest.mark.large
def test_more_than_two_billion_elements(device):
    rows, columns = 2**16 + 1, 2**15 + 3
    t = anydnn.Topology()
    x = t.input("x", (rows, columns), "uint8")
    t.output("next", x + 1)
    t.output("sums", ops.sum(x.astype("int32"), 1))
    data = np.zeros((rows, columns), np.uint8)
    data[-1, -3:], data[1, 0] = [5, 6, 7], 9
    results = anydnn.Network(t, device=device).run({"x": data})
    assert results["next"][-1, -4:].tolist() == [1, 6, 7, 8]
    assert results["next"].sum(dtype=np.int64) == rows * columns + 27
    assert {row: results["sums"][row] for row in np.flatnonzero(results["sums"])} == {
        1: 9,
        rows - 1: 18,
    }

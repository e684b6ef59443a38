"""One table of the everyday primitives against NumPy and formulas."""

import numpy as np
import pytest

import anydnn
from anydnn import ops
from tests.support.ops_cases import CASES, TAILS, X, Y, normal


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def check(case, device, symbolic=False):
    build, formula, *arrays = CASES[case]
    topology, feed = anydnn.Topology(), {f"x{n}": np.asarray(x) for n, x in enumerate(arrays)}
    inputs = [
        topology.input(name, [f"n{n}" if symbolic and n > 4 else n for n in x.shape], x.dtype)
        for name, x in feed.items()
    ]
    for number, result in enumerate(as_list(build(*inputs))):
        topology.output(f"y{number}", result)
    actual = anydnn.Network(topology, device=device).run(feed).values()
    with np.errstate(all="ignore"):
        expected = formula(
            *(x.astype(float) if x.dtype == np.float32 else x for x in feed.values())
        )
    floor = 1e-7 if arrays[0] is TAILS else 1e-5
    for mine, theirs in zip(actual, map(np.asarray, as_list(expected)), strict=True):
        assert (mine.shape, mine.dtype.kind) == (theirs.shape, theirs.dtype.kind)
        np.testing.assert_allclose(mine, theirs, rtol=1e-5, atol=floor)


@pytest.mark.parametrize("case", CASES)
def test_on_the_reference_device(case):
    check(case, "reference")


@pytest.mark.parametrize("case", CASES)
def test_on_opencl(case, device):
    check(case, device)


@pytest.mark.parametrize("case", CASES)
def test_with_named_dimensions(case):
    check(case, "reference", symbolic=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.sum(x, (0, -3)), "sum: the axes .* name one axis twice"),
        (lambda x: ops.squeeze(x, 1, name="s"), r"squeeze 's': only axes of size 1"),
        (lambda x: ops.split(x, 2), "does not divide into 2"),
        (lambda x: ops.concatenate([x, x.T]), "must agree on every axis but 0"),
        (lambda x: ops.pad(x, 1, "mirror"), "mode must be"),
        (lambda x: ops.take(x, x), "indices must be integers"),
        (lambda x: ops.top_k(x, 6), "k must be from 0"),
        (lambda x: ops.argmax(x[:0], 0), "is empty"),
        (lambda x: ops.einsum("ij->j", [x]), "does not fit an operand of rank 3"),
        (lambda x: ops.gemm(x[0], x[0].T, x[:, :, :4]), "does not broadcast to the product"),
    ],
)
def test_operands_are_checked_at_the_call(call, message):
    with pytest.raises(anydnn.ShapeError, match=message):
        call(anydnn.Topology().input("x", X.shape))


@pytest.mark.parametrize("portable", [False, True])
def test_long_rows_sort_stably_by_one_thread_and_by_many(portable, device):
    topology, x = anydnn.Topology(), np.round(normal(2, 777) * 9)
    x[:, ::50] = np.nan
    topology.output("order", ops.argsort(topology.input("x", x.shape)))
    order = anydnn.Network(topology, device=device, portable=portable).run({"x": x})["order"]
    assert np.array_equal(order, x.argsort(1, "stable"))


@pytest.mark.parametrize("index", [4, -5])
def test_an_index_out_of_range_names_the_node(index, device):
    topology = anydnn.Topology()
    topology.output("y", ops.take(Y, topology.input("i", (2,), "int64"), 0, name="lookup"))
    with pytest.raises(anydnn.InputError, match="lookup"):
        anydnn.Network(topology, device=device).run({"i": np.array([0, index])})


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_integer_powers_wrap_as_numpys_do(dtype, device):
    bases = np.array([[-3], [-2], [-1], [0], [1], [2], [3]]).astype(dtype)
    exponents = np.array([0, 1, 5, 63, 64, 65, 127, np.iinfo(dtype).max], dtype)
    t = anydnn.Topology()
    a = t.input("a", bases.shape, dtype)
    t.output("given", a ** t.input("b", exponents.shape, dtype))
    t.output("known", ops.concatenate([a ** int(n) for n in exponents], 1))
    for y in anydnn.Network(t, device=device).run({"a": bases, "b": exponents}).values():
        np.testing.assert_array_equal(y, bases**exponents, strict=True)

"""A product has 64-bit indices only if it forms one that needs them."""

import itertools
import math

import pytest

import anydnn
from anydnn import ops
from anydnn.compiler.reach import reach
from anydnn.expr import index
from anydnn.expr.index import Coordinate, Symbol
from tests.support import noise

M, K = Coordinate("m", 35), Coordinate("k", 11)


def test_it_covers_what_is_computed_on_the_way():
    flat = M.index * 11 + K.index
    assert reach(flat % 13) >= 35 * 11 - 1
    assert reach(M.index * 9 - K.index * 30) >= 34 * 9 + 10 * 30
    nested = index.minimum(flat // 7, 20) * 1000 - flat % 4
    places = itertools.product(range(35), range(11))
    assert reach(nested) >= max(index.substitute(nested, {M: m, K: k}) for m, k in places)
    assert reach(M.index * Symbol("n").index) == math.inf


@pytest.mark.parametrize(("batch", "index_t"), [(48, "int"), (340, "long")])
def test_windows_beyond_32_bits_need_none(pretended, batch, index_t):
    """The larger batch has over 2^30 numbers itself."""
    t = anydnn.Topology()
    x = t.input("x", (batch, 224, 224, 64), "float16").transpose(0, 3, 1, 2)
    t.output("y", ops.convolution(x, noise(64, 64, 3, 3, dtype="float16"), padding=1))
    (kernel,) = anydnn.Network(t, device=pretended).plan()["kernels"]
    assert f"#define index_t {index_t}" in kernel["source"]

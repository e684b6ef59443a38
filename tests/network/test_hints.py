"""A file's names for dimensions, and its scalars, are as loose as in onnxruntime."""

import numpy as np
import pytest

import anydnn
from tests.support.onnx_helpers import assert_same, by_onnxruntime, normal, parse

IMAGE = """(float[None, 2, height, height] x) => (float[?, ?, ?] y, int64[4] shape) {
    turned = Transpose <perm = [0, 1, 3, 2]> (x)
    y = ReduceMax <keepdims = 0, axes = [1]> (turned)
    shape = Shape(x)
}"""
THREE = """(float[n] a, float[n] b, float[n] c) => (float[?] y) {
    y = Concat <axis = 0> (a, b, c)
}"""
SUM = "(float[n] a, float[n] b) => (float[?] y) { y = Add(a, b) }"


def parsed(graph):
    return parse(f"hinted {graph}", opset=17)


def check(model, proto, **feed):
    assert_same(list(model.run(feed).values()), by_onnxruntime(proto, feed))


def test_one_name_for_two_sizes(device):
    model = anydnn.load(proto := parsed(IMAGE), device=device)
    for sides in [(4, 4), (3, 5), (6, 6), (7, 2), (4, 4)]:
        check(model, proto, x=normal(2, 2, *sides))
    assert model.stats.compilations == 2
    assert model.inputs[0].shape == ("None", 2, "height", "height")


def test_no_program_is_found_that_ties_other_axes(device, cached_programs):
    proto = parsed(THREE)
    for calls in (
        [(2, 2, 2), (3, 3, 3)],
        [(2, 3, 3), (4, 5, 5)],
        [(2, 3, 2), (4, 5, 4), (2, 3, 4)],
    ):
        model = anydnn.load(proto, device=device)
        for sizes in calls:
            check(model, proto, **{x: normal(n) for x, n in zip("abc", sizes, strict=True)})


def test_sizes_that_must_agree_are_guarded(device):
    model = anydnn.load(proto := parsed(SUM), device=device)
    check(model, proto, a=normal(3), b=normal(3))
    message = "'n' is 3 on axis 0 of the input 'a', but 4 on axis 0 of the input 'b'.*Add"
    with pytest.raises(anydnn.InputError, match=message):
        model(normal(3), normal(4))
    check(model, proto, a=normal(3), b=normal(3))
    assert model.stats.compilations == 1
    for a, b in [(3, 1), (5, 5), (1, 5)]:
        check(model, proto, a=normal(a), b=normal(b))
    with pytest.raises(anydnn.Error, match="Add"):
        model(normal(5), normal(4))


@pytest.mark.parametrize("sides", [(3, 5), ("rows", "columns")])
def test_shapes_may_part_a_name(device, sides):
    model = anydnn.load(proto := parsed(IMAGE), device=device, shapes={"x": (2, 2, *sides)})
    check(model, proto, x=normal(2, 2, 3, 5))
    assert model.stats.compilations == 1


def test_one_element_for_a_scalar(device):
    proto = parsed("""(float[n] x, float low, int64 rate) => (float[?] y, int64 twice) {
        clipped = Clip(x, low)
        usual = Constant <value = int64 {16000}> ()
        is_usual = Equal(rate, usual)
        y = If(is_usual) <
            then_branch = a () => (float[?] t) { t = Neg(clipped) },
            else_branch = b () => (float[?] e) { e = Identity(clipped) }>
        twice = Add(rate, rate)
    }""")
    model = anydnn.load(proto, device=device)
    for shape, n, rate in [((), 3, 8000), ((1,), 3, 16000), ((1,), 4, 8000), ((), 5, 16000)]:
        low = np.zeros(shape, np.float32)
        check(model, proto, x=normal(n), low=low, rate=np.full(shape, rate))
    with pytest.raises(anydnn.InputError, match=r"must have the shape \(\), but it has \(2,\)"):
        model(normal(3), np.float32(0), np.ones(2, int))

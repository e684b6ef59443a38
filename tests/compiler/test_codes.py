"""Products of a QDQ file, against onnxruntime's float arithmetic."""

import re

import numpy as np
import pytest

import anydnn
from tests.support.onnx_examples import codes, noise
from tests.support.onnx_helpers import by_onnxruntime, parse, relative_error, side_by_side


def quantised(use, x_shape, w_shape, w_axis=None, types="uint8 int8", x_axis=None):
    """Signed weights have no zero point, as quantisers leave them."""
    (x_type, w_type), parameters = map(np.dtype, types.split()), {}
    for name, shape, axis, dtype in (
        ("x", x_shape, x_axis, x_type),
        ("w", w_shape, w_axis, w_type),
    ):
        own = () if axis is None else (shape[axis],)
        parameters[f"{name}_scale"] = np.asarray(abs(noise(*own)) / 50 + 0.01, "f")
        parameters[f"{name}_zero"] = np.asarray(codes(*own, dtype=dtype))
    if w_type.kind == "i":
        parameters["w_zero"][...] = 0
    graph = f"""g ({x_type}[{",".join("?" * len(x_shape))}] a) => (float[] y) {{
        x = DequantizeLinear<axis = {x_axis or 0}>(a, x_scale, x_zero)
        w = DequantizeLinear<axis = {w_axis or 0}>(b, w_scale, w_zero)
        {use}
    }}"""
    model = parse(graph, b=codes(*w_shape, dtype=w_type), **parameters)
    return model, {"a": codes(*x_shape, dtype=x_type)}


PADDED = "y = Conv<pads = [1, 2, 0, 1], strides = [2, 1]>(x, w)"
AS_INTEGERS = [
    (PADDED, (2, 32, 9, 7), (24, 32, 3, 3), 0),
    (PADDED, (2, 3, 9, 7), (24, 3, 5, 5), None, "int8 int8"),
    (PADDED, (1, 24, 9, 7), (8, 24, 3, 3), 0, "uint8 uint8"),
    ("y = Conv<group = 2, dilations = [2]>(x, w)", (2, 16, 30), (12, 8, 3), 0),
    ("y = MatMul(x, w)", (2, 20, 96), (96, 80), 1),
    ("y = MatMul(x, w)", (40, 50), (50, 7), None, "int8 uint8"),
    ("y = Gemm<transB = 1, alpha = 0.5>(x, w)", (40, 96), (80, 96), 0),
    ("t = Transpose(x) y = MatMul(t, w)", (96, 40), (96, 80), 1),
]
AS_FLOATS = [
    ("y = Conv<group = 16>(x, w)", (2, 16, 9, 7), (16, 1, 3, 3), 0),
    (PADDED, (2, 8, 9, 7), (8, 8, 3, 3), 1),
    (PADDED, (2, 8, 9, 7), (8, 8, 3, 3), 0, "uint8 int8", 1),
    ("y = MatMul(x, w)", (40, 80), (80, 80), 0),
    ("y = Gemm<transB = 1>(x, w)", (40, 80), (80, 80), 1),
    ("s = Shape(w) r = Reshape(w, s) y = MatMul(r, x)", (80, 40), (80, 80), 1),
]


def products_of_bytes(cases, device):
    proto, feed = side_by_side([quantised(*case) for case in cases])
    model = anydnn.load(proto, device=device)
    pairs = zip(model.run(feed).values(), by_onnxruntime(proto, feed), strict=True)
    assert [n for n, pair in enumerate(pairs) if not relative_error(*pair) < 2e-6] == []
    kernels = (x for x in model.plan()["kernels"] if "#define WORD 4" in x["source"])
    return len(
        {node for x in kernels for node in x["nodes"] if re.search("Conv|Gemm|MatMul", node)}
    )


def test_codes_are_multiplied_where_an_instruction_can(device):
    has_one = device.kind == "cpu" and device.target.instruction_for("uint8", "int8")
    assert products_of_bytes(AS_INTEGERS, device) == (len(AS_INTEGERS) if has_one else 0)


def test_scales_that_vary_along_a_sum_stay_inside_it(device):
    assert products_of_bytes(AS_FLOATS, device) == 0


def test_a_sum_too_long_for_32_bits(device):
    terms = 70_000
    parameters = {"b": np.full((terms, 16), -128, "i1"), "scale": np.float32(0.5)}
    graph = f"""g (uint8[20, {terms}] a) => (float[] y) {{
        x = DequantizeLinear(a, scale)  w = DequantizeLinear(b, scale)  y = MatMul(x, w)
    }}"""
    y = anydnn.load(parse(graph, **parameters), device=device)(np.full((20, terms), 255, "u1"))
    assert y == pytest.approx(np.full((20, 16), -128 * 255 * terms / 4), rel=1e-3)


def test_one_copy_of_the_weights_serves_every_batch(device):
    proto, _ = quantised("y = MatMul(x, w)", (1, 1024), (1024, 1024), 1)
    model = anydnn.load(proto, device=device)
    for rows in (1, 40, 3, 1):
        feed = {"a": codes(rows, 1024)}
        assert relative_error(model(**feed), *by_onnxruntime(proto, feed)) < 2e-6
    assert 2**20 <= model.runner.programs.nbytes < 1.3 * 2**20

"""Quantised weights take no more room on the device than in the file."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import anydnn
from anydnn.program import COUNTERS
from tests.support.onnx_examples import codes, microsoft, noise
from tests.support.onnx_helpers import (
    by_onnx_reference,
    by_onnxruntime,
    ints,
    one_node,
    parse,
    relative_error,
)
from tests.support.packed_products import Quantised

ROWS, COLUMNS = 256, 192


def dequantized(dtype, shape, scales, use, x, **attributes):
    numbers = codes(*shape, dtype=np.int8) if "int" in dtype.__name__ else 4 * noise(*shape)
    graph = f"g (float[] x) => (float[] y) {{ w = DequantizeLinear(q, scale) y = {use} }}"
    model = parse(graph, opset=25, q=numbers.astype(dtype), scale=noise(*scales))
    model.graph.node[0].attribute.extend(helper.make_attribute(*a) for a in attributes.items())
    return (model, {"x": x}), by_onnx_reference


def matrix(dtype, scales=(COLUMNS,), **attributes):
    return dequantized(dtype, (ROWS, COLUMNS), scales, "MatMul(x, w)", noise(3, ROWS), **attributes)


def n_bits(bits):
    blocks = ROWS // 64
    weights = (
        codes(COLUMNS, blocks, 8 * bits),
        noise(COLUMNS, blocks),
        codes(COLUMNS, blocks * bits // 8),
    )
    sizes = {"K": ROWS, "N": COLUMNS, "block_size": 64, "bits": bits}
    node = microsoft("MatMulNBits", noise(3, ROWS), *weights, constant=[1, 2, 3], **sizes)
    return node, by_onnxruntime


def embedding():
    inputs = codes(COLUMNS, ROWS // 2), ints(5, 100), noise(COLUMNS, 2)
    return microsoft("GatherBlockQuantized", *inputs, constant=[0, 2]), by_onnxruntime


def integers():
    inputs = codes(3, ROWS), codes(ROWS, COLUMNS), np.uint8(3), codes(COLUMNS)
    return one_node("MatMulInteger", inputs, constant=[1, 3]), by_onnxruntime


# Each with the bits of one weight.
CASES = {
    "int8": (8, matrix(np.int8)),
    "int4 in blocks": (4, matrix(ml_dtypes.int4, (ROWS // 64, COLUMNS), axis=0, block_size=64)),
    "int2": (2, matrix(ml_dtypes.int2)),
    "float8": (8, matrix(ml_dtypes.float8_e4m3fn)),
    "float4": (4, matrix(ml_dtypes.float4_e2m1fn, ())),
    "Gemm": (
        8,
        dequantized(
            np.int8, (COLUMNS, ROWS), (COLUMNS,), "Gemm <transB = 1> (x, w)", noise(3, ROWS), axis=0
        ),
    ),
    "Conv": (
        8,
        dequantized(
            np.int8,
            (COLUMNS, ROWS // 4, 2, 2),
            (COLUMNS,),
            "Conv(x, w)",
            noise(1, ROWS // 4, 3, 2),
            axis=0,
        ),
    ),
    "MatMulNBits": (4, n_bits(4)),
    "GatherBlockQuantized": (4, embedding()),
    "MatMulInteger": (8, integers()),
}


@pytest.mark.parametrize("case", CASES)
def test_weights_stay_packed(case, device):
    bits, ((proto, feed), oracle) = CASES[case]
    model = anydnn.load(proto, device=device)
    assert relative_error(model(**feed), oracle(proto, feed)[0]) < 1e-5
    assert model.stats.kernels <= {"Conv": 2, "MatMulInteger": 3}.get(case, 1)
    # One more bit for each weight covers scales, zero points and working memory.
    # Tensor cores that split this product's depth also have counters, whatever its size.
    is_split = case == "MatMulInteger" and bool(device.target.matrix_instructions)
    assert model.stats.current_bytes - 4 * COUNTERS * is_split <= ROWS * COLUMNS * (bits + 1) // 8


@pytest.mark.parametrize(
    ("k", "n", "bits", "block", "zeros", "is_reordered"),
    [
        (300, 50, 4, 256, "float", False),
        (96, 33, 8, 32, "packed", False),
        (64, 32, 4, 16, None, True),
    ],
)
def test_n_bits_with_a_bias_and_ragged_sizes(k, n, bits, block, zeros, is_reordered, device):
    w = Quantised(k, n, bits, block, zeros)
    groups = (np.arange(k, dtype=np.int32) * 5 % k // block) if is_reordered else None
    inputs = noise(2, k), w.codes, w.scales.ravel(), w.zero_points, groups, noise(n)
    constant = [place for place, x in enumerate(inputs) if place and x is not None]
    proto, feed = microsoft("MatMulNBits", *inputs, constant=constant, **w.attributes)
    model = anydnn.load(proto, device=device)
    assert relative_error(model(**feed), by_onnxruntime(proto, feed)[0]) < 1e-5
    assert model.stats.kernels == 1


def test_n_bits_whose_weights_are_inputs(device):
    w = Quantised(80, 21, 4, 16, "packed")
    proto, feed = microsoft(
        "MatMulNBits", noise(2, 80), w.codes, w.scales, w.zero_points, **w.attributes
    )
    got = anydnn.load(proto, device=device)(**feed)
    assert relative_error(got, by_onnxruntime(proto, feed)[0]) < 1e-5


@pytest.mark.parametrize(
    ("dtype", "shape", "attributes"),
    [
        (ml_dtypes.int4, (4, 70), "axis = 0, block_size = 32"),
        (ml_dtypes.uint4, (101, 3), "axis = 1, block_size = 24"),
        (np.int8, (70,), "axis = 1"),
        (np.uint8, (), "axis = 1"),
    ],
)
def test_dequantized_weights_with_zero_points(dtype, shape, attributes, device):
    graph = f"""g (float[] x) => (float[] y) {{
        w = DequantizeLinear <{attributes}> (q, scale, zero) y = MatMul(x, w) }}"""
    q, zero = (codes(*sizes, dtype=np.int8).astype(dtype) for sizes in ((101, 70), shape))
    proto, feed = parse(graph, opset=23, q=q, scale=noise(*shape), zero=zero), {"x": noise(1, 101)}
    got = anydnn.load(proto, device=device)(**feed)
    assert relative_error(got, by_onnx_reference(proto, feed)[0]) < 1e-5


def test_a_tied_embedding_shares_the_products_words_and_scales(device):
    w = Quantised(64, 200, zeros="packed")
    graph = """g (int64[1, n] ids) => (float[] y) {
        table = Reshape(codes, shape)
        x = com.microsoft.GatherBlockQuantized <block_size = 32> (table, ids, scales, zeros)
        y = com.microsoft.MatMulNBits <K = 64, N = 200, block_size = 32> (x, codes, scales, zeros)
    }"""
    proto = parse(graph, codes=w.codes, scales=w.scales, zeros=w.zero_points, shape=ints(200, 32))
    model = anydnn.load(proto, device=device)
    for ids in (ints([199]), np.arange(0, 200, 9)[None]):
        assert relative_error(model(ids=ids), w.numbers.T[ids] @ w.numbers) < 1e-6
    assert len(model.store.copies) == 3

"""Kernels that differ in single numbers alone share their source."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

import anydnn
from anydnn.compiler import pipeline
from anydnn.expr.index import terms_of
from anydnn.expr.size import Scope, index_of, present, running_totals
from tests.support.onnx_helpers import (
    assert_same,
    by_anydnn,
    by_onnxruntime,
    normal,
    one_node,
    parse,
)


@pytest.fixture
def sources(monkeypatch):
    """The distinct kernel sources of each program that is planned."""
    found, compile_graph = [], pipeline.compile_graph

    def spy(*arguments, **keywords):
        compiled = compile_graph(*arguments, **keywords)
        found.append({kernel.source.text for kernel in compiled.program.kernels})
        return compiled

    monkeypatch.setattr(pipeline, "compile_graph", spy)
    return found


def layers(count, operator):
    shape, weight = {"MatMul": ((4, 16), (16, 16)), "Conv": ((1, 8, 6, 6), (8, 8, 3, 3))}[operator]
    rng, options = np.random.default_rng(0), "<pads = [1, 1, 1, 1]>" * (operator == "Conv")
    weights = {f"w{n}": rng.normal(0.01 * n, 0.2, weight).astype(np.float32) for n in range(count)}
    body = " ".join(f"x{n + 1} = {operator} {options} (x{n}, w{n})" for n in range(count))
    model = parse(
        f"g (float{list(shape)} x0) => (float{list(shape)} x{count}) {{ {body} }}", **weights
    )
    del model.opset_import[1:]
    return model, {"x0": normal(*shape)}


@pytest.mark.parametrize("operator", ["MatMul", "Conv"])
@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_more_quantized_layers_make_no_more_kernels(device, sources, tmp_path, form, operator):
    for count in (5, 10):
        (model, feed), path = layers(count, operator), tmp_path / "quantized.onnx"
        unsigned = {"weight_type": quantization.QuantType.QUInt8}
        if form == "dynamic":
            quantization.quantize_dynamic(model, path, **unsigned)
        else:
            samples = iter([feed, None])
            reader = type("Reader", (), {"get_next": staticmethod(samples.__next__)})()
            unsigned["activation_type"] = quantization.QuantType.QUInt8
            form_of = quantization.QuantFormat[form]
            quantization.quantize_static(model, path, reader, form_of, **unsigned)
        assert_same(by_anydnn(path, feed, device), by_onnxruntime(onnx.load(path), feed), 1e-4)
    assert len(sources[1]) <= len(sources[0]) <= 12


NUMBERS = {
    "float32": [0.1, -0.0, np.inf, np.nan],
    "float16": [0.1, -3, 65504, -np.inf],
    "int64": [-(2**63), 2**40 + 1, -1, 0],
    "uint64": [2**64 - 1, 2**63, 1, 0],
    "uint32": [2**32 - 1, 2**31, 1, 0],
    "int16": [-(2**15), 5, -1, 0],
    "uint8": [255, 128, 1, 0],
}


@pytest.mark.parametrize("dtype", NUMBERS)
def test_a_number_of_any_type_arrives_whole(device, sources, dtype):
    numbers, x = np.array(NUMBERS[dtype], dtype), np.arange(5).astype(dtype)
    name = "float" if dtype == "float32" else dtype
    # A sort between them keeps each choice in a kernel of its own.
    steps = (
        f"a{n} = Where(m, k{n}, x{n}) v{n}, i{n} = TopK(a{n}, five) x{n + 1} = Gather(x0, i{n})"
        for n in range(4)
    )
    outputs = ", ".join(f"{name}[5] a{n}" for n in range(4))
    constants = {f"k{n}": np.asarray(number) for n, number in enumerate(numbers)}
    graph = f"g ({name}[5] x0, bool[5] m) => ({outputs}) {{ {' '.join(steps)} }}"
    model = parse(graph, five=np.array([5]), **constants)
    results = by_anydnn(model, {"x0": x, "m": x == 2}, device)
    assert b"".join(y[2:3].tobytes() for y in map(np.asarray, results)) == numbers.tobytes()
    assert sum("size0" in text for text in sources[0]) >= 1


def test_a_number_that_every_layer_shares_stays_a_literal(device, sources):
    body = " ".join(
        f"p{n} = MatMul(x{n}, w) q{n} = Add(p{n}, own{n}) x{n + 1} = Max(q{n}, shared)"
        for n in range(4)
    )
    own = {f"own{n}": np.float32(n + 0.375) for n in range(4)}
    graph = f"g (float[8, 8] x0, float[8, 8] w) => (float[8, 8] x4) {{ {body} }}"
    model, feed = parse(graph, shared=np.float32(0.8125), **own), {"x0": normal(8, 8)}
    feed["w"] = normal(8, 8) / 4
    assert_same(by_anydnn(model, feed, device), by_onnxruntime(model, feed))
    (source,) = sources[0]
    assert "0.8125f" in source and ".375f" not in source


@pytest.mark.parametrize("rows", [(3,), (3, 5, 2)], ids=["fixed", "changing"])
def test_a_wide_split_and_concatenation_need_a_few_small_kernels(device, sources, rows):
    widths = np.random.default_rng(0).integers(1, 30, 200)
    parts = [f"part{n}" for n in range(len(widths))]
    nodes = [
        helper.make_node("Split", ["x", "widths"], parts, axis=1),
        helper.make_node("Concat", parts[::-1], ["y"], axis=1),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", int(widths.sum())])
    outputs = map(helper.make_empty_tensor_value_info, ["y", *parts])
    graph = helper.make_graph(nodes, "g", [x], outputs, [numpy_helper.from_array(widths, "widths")])
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    # A GPU's own instructions would come with each kernel's text.
    model = anydnn.load(proto, device=device, portable=device.kind == "gpu")
    for count in rows:
        feed = {"x": normal(count, widths.sum())}
        assert_same(list(model.run(feed).values()), by_onnxruntime(proto, feed), 0)
    assert max(map(len, sources)) <= 12
    assert max(sum(map(len, texts)) for texts in sources) < 80_000


@pytest.mark.parametrize("operator", ["Sum", "Max"])
def test_hundreds_of_operands_need_a_few_kernels(device, sources, operator):
    model, feed = one_node(operator, list(normal(300, 6)))
    assert_same(by_anydnn(model, feed, device), by_onnxruntime(model, feed), 1e-4)
    assert len(sources[0]) <= 3


def test_unique_builds_no_kernels_for_each_column(device, sources):
    for columns in (3, 100):
        rows = np.zeros((12, columns), np.float32)
        rows[:, [0, columns // 2, -1]] = np.random.default_rng(0).integers(0, 2, (12, 3))
        model, feed = one_node("Unique", [rows], outputs=4, axis=0)
        assert_same(by_anydnn(model, feed, device), by_onnxruntime(model, feed), 0)
    assert max(map(len, sources)) <= 20


def test_each_part_of_a_wide_concatenation_may_have_a_length_of_its_own(device, sources):
    rng = np.random.default_rng(0)
    proto, _ = one_node("Concat", [normal(1, 4)] * 90, axis=0)
    for declaration in proto.graph.input:
        declaration.type.tensor_type.shape.dim[0].dim_param = f"rows of {declaration.name}"
    model = anydnn.load(proto, device=device)
    for _ in range(3):
        feed = {x.name: rng.random((rng.integers(1, 5), 4), np.float32) for x in proto.graph.input}
        assert_same([model.run(feed)["y0"]], by_onnxruntime(proto, feed), 0)
    assert model.stats.compilations == 2 and max(map(len, sources[1:])) <= 3


def test_the_starts_of_many_parts_stay_short():
    scope = Scope()
    totals = running_totals([scope.symbol(f"n{n}", n % 7, lowest=0) for n in range(300)])
    assert list(map(present, totals)) == [0, *np.cumsum(np.arange(300) % 7)]
    assert max(len(terms_of(index_of(total))) for total in totals) <= 10

"""Building small ONNX models, and running them on the two oracles."""

import os

os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import anydnn
from anydnn.onnx.registry import TRAINING

IR_VERSION = 10


def normal(*shape, dtype=np.float32):
    """Noise that depends on its shape alone, and on nothing that ran before."""
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape).astype(dtype)


def ints(*numbers):
    return np.array(numbers, np.int64)


def parse(graph, opset=21, **initializers):
    """A model from a graph, and any functions after it, in ONNX's text form."""
    opsets = f'["" : {opset}, "com.microsoft" : 1, "local" : 1, "ai.onnx.preview.training" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: {IR_VERSION}, opset_import: {opsets}>\n{graph}")
    model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in initializers.items())
    return model


def one_node(operator, inputs, outputs=1, opset=21, constant=(), **attributes):
    """A model and its feed. Inputs at the places in `constant` become initializers."""
    domain, _, operator = operator.rpartition(".")
    names = ["" if x is None else f"x{place}" for place, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    fixed = {
        name: arrays.pop(name) for name in (f"x{place}" for place in constant) if name in arrays
    }
    results = [f"y{place}" for place in range(outputs)]
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, "node", domain=domain, **attributes)],
        operator,
        declared,
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(x, name) for name, x in fixed.items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION), arrays


def side_by_side(cases):
    """One model and feed from several, since one program builds far faster than many."""
    whole, feed = onnx.ModelProto(), {}
    for number, (model, arrays) in enumerate(cases):
        graph = onnx.compose.add_prefix_graph(model.graph, f"{number}.")
        for node in (node for node in graph.node if node.op_type == "Gradient"):
            xs, y = sorted(node.attribute, key=lambda attribute: attribute.name)
            xs.strings[:], y.s = [name.encode() for name in node.input], b"%d.%s" % (number, y.s)
        whole.graph.MergeFrom(graph)
        feed |= {f"{number}.{name}": array for name, array in arrays.items()}
    whole.ir_version = model.ir_version
    whole.opset_import.extend(model.opset_import)
    return whole, feed


def with_gradient(model, xs, weights):
    """The model, and after its outputs the gradients of its first one times `weights`."""
    domains = {entry.domain for entry in model.opset_import}
    model.opset_import.extend(
        helper.make_opsetid(d, 21 if not d else 1) for d in {"", TRAINING} - domains
    )
    model.graph.initializer.append(numpy_helper.from_array(weights, "weights of y"))
    wanted = [f"slope of {x}" for x in xs]
    model.graph.node.extend(
        [
            helper.make_node("Mul", [model.graph.output[0].name, "weights of y"], ["weighted y"]),
            helper.make_node("Gradient", xs, wanted, domain=TRAINING, xs=xs, y="weighted y"),
        ]
    )
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, wanted))
    return model


def by_anydnn(model, feed, device, **options):
    return list(anydnn.load(model, device=device, **options).run(feed).values())


def onnxruntime_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def by_onnxruntime(model, feed):
    return onnxruntime_session(model).run(None, feed)


def by_onnx_reference(model, feed):
    return ReferenceEvaluator(model).run(None, feed)


def relative_error(actual, expected):
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected)


def assert_same(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected)
    for mine, theirs in zip(actual, expected, strict=True):
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(mine, theirs, rtol=tolerance, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(mine, theirs, strict=True)

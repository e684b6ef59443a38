"""Small models as onnxruntime's own quantisers and optimiser leave them."""

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

from tests.support.onnx_helpers import ints, parse
from tests.support.train_helpers import draws

FORMS = ("4 bits", "bitsandbytes", "dynamic", "fused", "static")
"""Of `layers`. `convolutions` come as "dynamic" and "static"."""
SHAPES = {"layers": (6, 96), "convolutions": (3, 6, 5)}


def layers():
    """Two of them share their input, as attention's projections do."""
    noise = draws()
    graph = """g (float[N, 6, 96] x) => (float[N, 3] y) {
        p = MatMul(x, w1)  q = Add(p, b1)  h = Relu(q)
        gate = MatMul(h, w2)  up = MatMul(h, w3)  t = Tanh(gate)  m = Mul(t, up)
        f = Reshape(m, rows)  y = MatMul(f, w4)
    }"""
    sizes = {"w1": (96, 80), "w2": (80, 64), "w3": (80, 64), "w4": (384, 3)}
    weights = {name: noise(*size, scale=size[0] ** -0.5) for name, size in sizes.items()}
    return parse(graph, **weights, b1=noise(80), rows=ints(-1, 384))


def convolutions():
    noise = draws()
    graph = """g (float[N, 3, 6, 5] x) => (float[N, 3] y) {
        c = Conv<pads = [1, 1, 1, 1], strides = [2, 1]>(x, w1, b1)  h = Relu(c)
        d = Conv(h, w2)  f = Flatten(d)  y = Gemm<transB = 1>(f, w3, b3)
    }"""
    weights = {"w1": noise(8, 3, 3, 3, scale=0.2), "w2": noise(4, 8, 1, 1, scale=0.3)}
    return parse(graph, **weights, w3=noise(3, 60, scale=0.2), b1=noise(8), b3=noise(3))


def _in_4_bits(proto):
    from onnxruntime.capi._pybind_state import quantize_matmul_4bits

    nodes = {node.input[1]: node for node in proto.graph.node if node.op_type == "MatMul"}
    for tensor in [t for t in proto.graph.initializer if t.name in nodes]:
        weights, node = onnx.numpy_helper.to_array(tensor).copy(), nodes[tensor.name]
        (k, n), blocks = weights.shape, -(-len(weights) // 32)
        parts = {
            f"{tensor.name}_Q4": np.zeros((n, blocks, 16), np.uint8),
            f"{tensor.name}_scales": np.zeros((n, blocks), np.float32),
            f"{tensor.name}_zero_points": np.zeros((n, -(-blocks // 2)), np.uint8),
        }
        codes, scales, zeros = parts.values()
        quantize_matmul_4bits(codes, weights, scales, zeros, 32, n, k, False)
        proto.graph.initializer.remove(tensor)
        proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, s) for s, x in parts.items())
        sizes = {"K": k, "N": n, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
        inputs = [node.input[0], *parts]
        node.CopyFrom(onnx.helper.make_node("MatMulNBits", inputs, node.output, **sizes))
    return proto


def quantised(proto, form, path, samples):
    """`samples` are the input's values from which the static form takes its ranges."""
    onnx.save(proto, path)
    if form == "4 bits":
        onnx.save(_in_4_bits(proto), path)
    elif form == "bitsandbytes":
        quantiser = MatMulBnb4Quantizer(proto, MatMulBnb4Quantizer.NF4, 64)
        quantiser.process()
        onnx.save(quantiser.model.model, path)
    elif form in ("dynamic", "fused"):
        is_convolving = any(node.op_type == "Conv" for node in proto.graph.node)
        kind = quantization.QuantType.QUInt8 if is_convolving else quantization.QuantType.QInt8
        quantization.quantize_dynamic(
            path, path, per_channel=not is_convolving, reduce_range=True, weight_type=kind
        )
    else:

        class Samples(quantization.CalibrationDataReader):
            feeds = iter([{"x": samples}])

            def get_next(self):
                return next(self.feeds, None)

        kind = quantization.QuantFormat.QOperator if form == "operators" else None
        options = {"quant_format": kind or quantization.QuantFormat.QDQ, "reduce_range": True}
        quantization.quantize_static(path, path, Samples(), per_channel=True, **options)
    if form == "fused":
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(path.read_bytes(), options)
    return path

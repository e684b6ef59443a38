"""Matrices that are quantised in blocks, with their numbers worked out in float64."""

import numpy as np

from anydnn import ops
from anydnn.graph.leaves import constant
from anydnn.graph.primitive import primitive
from anydnn.ops.packed import dequantized
from tests.support import noise


def templates_of(network):
    return [kernel["kernel"] for kernel in network.plan()["kernels"]]


def bytes_of(fields, bits):
    """Each row's fields, the lowest bits first."""
    digits = np.unpackbits(fields.astype(np.uint8)[..., None], -1, bits, "little")
    return np.packbits(digits.reshape(*fields.shape[:-1], -1), -1, "little")


class Quantised:
    """`numbers` is (k, n), and the other arrays are as MatMulNBits takes them."""

    def __init__(self, k, n, bits=4, block=32, zeros=None, dtype="float32", seed=0):
        random, blocks = np.random.default_rng([k, n, bits, seed]), -(-k // block)
        fields = random.integers(0, 1 << bits, (n, blocks, block))
        self.attributes = {"K": k, "N": n, "bits": bits, "block_size": block}
        self.codes = bytes_of(fields, bits)
        self.scales = (random.uniform(-1, 1, (n, blocks)) / k**0.5 / 2 ** (bits - 2)).astype(dtype)
        self.zero_points, middles = None, np.full((n, blocks), 1 << (bits - 1))
        if zeros == "packed":
            middles = random.integers(0, 1 << bits, (n, blocks))
            self.zero_points = bytes_of(middles, bits)
        elif zeros == "float":
            self.zero_points = middles = random.uniform(0, 1 << bits, (n, blocks)).astype(dtype)
        centred = fields - middles[..., None].astype(float)
        self.numbers = (centred * self.scales[..., None].astype(float)).reshape(n, -1)[:, :k].T

    def times(self, x):
        return _packed_product(x, self)


@primitive
def _packed_product(x, weights):
    k, n, bits, block = weights.attributes.values()
    codes, scales = constant(weights.codes.reshape(n, -1)), constant(weights.scales)
    zeros = 1 << (bits - 1) if weights.zero_points is None else constant(weights.zero_points)
    return x @ dequantized(codes, scales, zeros, bits, block, k, x.dtype).T


def add_gated_layer(case, dtype, tolerance):
    """Ragged in every direction, with a norm that takes two passes."""
    x, (scale, shift) = noise(2, 75, dtype=dtype), noise(2, 75, seed=1, dtype=dtype)
    gate, up, down = Quantised(75, 37), Quantised(75, 37, 8, 16, "packed"), Quantised(37, 75)
    value = case.input(x)
    rows = ops.layer_norm(value, scale, shift)
    y = value + down.times(ops.silu(gate.times(rows)) * up.times(rows))
    centred = x - x.mean(1, float, keepdims=True)
    rows = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * scale + shift
    gates = rows @ gate.numbers
    hidden = gates / (1 + np.exp(-gates)) * (rows @ up.numbers)
    case.expect(y, x + hidden @ down.numbers, tolerance, "gated")

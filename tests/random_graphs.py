"""Seeded random graphs, each built as a Topology and as plain NumPy at once."""

from dataclasses import dataclass

import numpy as np

import anydnn
from anydnn import ops
from tests.support import convolve

FORMATS = {
    2: ["bf", "fb"],
    3: ["bfx", "bxf", "xfb", "b_fs_x_fsv4"],
    4: ["bfyx", "byxf", "yxfb", "b_fs_yx_fsv4"],
}


@dataclass
class Twin:
    value: anydnn.Value
    numpy: object
    """From the inputs to what the value must hold, in float64."""


def _softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


class RandomGraph:
    """Inputs have the named dimensions n and m among fixed ones."""

    def __init__(self, seed, steps=10):
        self.random, self.topology = np.random.default_rng(seed), anydnn.Topology()
        self.shapes, self.outputs = {}, {}
        shape = [self.pick([2, 3, 5, 8, 16, 19]) for _ in range(self.pick([2, 3, 3, 4]))]
        for name, axis in zip("nm", self.random.permutation(len(shape)), strict=False):
            shape[axis] = name
        self.twins = [self.input(shape), self.input(shape)]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        while len(self.twins) < steps + 2:
            x = self.twins[-1] if self.random.random() < 0.6 else self.pick(self.twins)
            made = self.pick(moves)(x.value, int(self.random.integers(x.value.ndim)))
            if made is not None and 1 <= made[0].ndim <= 5:
                value, function, *others = made
                self.twins.append(Twin(value, self._remembered(function, [x, *others])))
        for n, twin in enumerate([self.twins[-1], *(self.pick(self.twins) for _ in range(2))]):
            self.topology.output(f"y{n}", twin.value, **self.layout(twin.value.ndim))
            self.outputs[f"y{n}"] = twin.numpy

    @staticmethod
    def _remembered(function, operands):
        def compute(known):
            if compute not in known:
                known[compute] = function(*(x.numpy(known) for x in operands))
            return known[compute]

        return compute

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def layout(self, rank):
        if rank not in FORMATS or self.random.random() < 0.5:
            return {}
        return {"format": self.pick(FORMATS[rank]), "padding": self.pick([None, 1])}

    def input(self, shape):
        name = f"x{len(self.shapes)}"
        self.shapes[name] = shape
        return Twin(
            self.topology.input(name, shape, **self.layout(len(shape))),
            lambda known: known[name].astype(np.float64),
        )

    def feed(self, **sizes):
        return {
            name: self.random.standard_normal([sizes.get(size, size) for size in shape]).astype(
                np.float32
            )
            for name, shape in self.shapes.items()
        }

    def expected(self, feed):
        known = dict(feed)
        with np.errstate(all="ignore"):
            return {name: compute(known) for name, compute in self.outputs.items()}

    def weights(self, *shape):
        return (self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    def alike(self, x):
        return self.pick([twin for twin in self.twins if str(twin.value.shape) == str(x.shape)])

    def move_unary(self, x, axis):
        ours, theirs = self.pick(
            [
                (ops.tanh, np.tanh),
                (ops.relu, lambda a: np.maximum(a, 0)),
                (ops.sin, np.sin),
                (abs, abs),
            ]
        )
        return ours(x), theirs

    def move_binary(self, x, axis):
        other = self.alike(x)
        function = self.pick([lambda a, b: a + b, lambda a, b: a * b, lambda a, b: a - b * 0.5])
        return function(x, other.value), function, other

    def move_bias(self, x, axis):
        if isinstance(x.shape[axis], int):
            bias = self.weights(x.shape[axis], *[1] * (x.ndim - 1 - axis))
            return x * bias + bias, lambda a: a * bias + bias
        return None

    def move_transpose(self, x, axis):
        order = self.random.permutation(x.ndim).tolist()
        return x.transpose(order), lambda a: a.transpose(order)

    def move_merge(self, x, axis):
        def merged(a):
            return a.reshape(
                *a.shape[: axis - 1], a.shape[axis - 1] * a.shape[axis], *a.shape[axis + 1 :]
            )

        return (merged(x), merged) if axis else None

    def move_slice(self, x, axis):
        key = (
            *[slice(None)] * axis,
            self.pick([np.s_[1:], np.s_[::2], np.s_[::-1], np.s_[:-1], np.s_[-3:], None]),
        )
        return x[key], lambda a: a[key]

    def move_pad(self, x, axis):
        widths = [(1, 2) if a == axis else (0, 0) for a in range(x.ndim)]
        return ops.pad(x, widths, value=0.5), lambda a: np.pad(a, widths, constant_values=0.5)

    def move_concatenate(self, x, axis):
        others = [self.alike(x) for _ in range(self.pick([1, 2, 5]))]
        return (
            ops.concatenate([x, *(other.value for other in others)], axis),
            lambda *parts: np.concatenate(parts, axis),
            *others,
        )

    def move_sum(self, x, axis):
        keep = self.pick([True, False])
        return ops.tanh(ops.sum(x, axis, keep) * 0.25), lambda a: np.tanh(
            a.sum(axis, keepdims=keep) * 0.25
        )

    def move_center(self, x, axis):
        return x - ops.sum(x, axis, True) * 0.01, lambda a: a - a.sum(axis, keepdims=True) * 0.01

    def move_softmax(self, x, axis):
        return ops.softmax(x, axis), lambda a: _softmax(a, axis)

    def move_cumsum(self, x, axis):
        return ops.cumsum(x * 0.1, axis), lambda a: np.cumsum(a * 0.1, axis)

    def move_sort(self, x, axis):
        return ops.sort(x, axis), lambda a: np.sort(a, axis)

    def move_take(self, x, axis):
        if isinstance(x.shape[axis], int) and x.shape[axis]:
            indices = self.random.integers(-x.shape[axis], x.shape[axis], 4)
            return ops.take(x, indices, axis), lambda a: np.take(a, indices, axis)
        return None

    def move_dense(self, x, axis):
        if isinstance(x.shape[-1], int) and x.shape[-1]:
            weights = self.weights(self.pick([3, 16, 40]), x.shape[-1]).T
            return x @ weights, lambda a: a @ weights
        return None

    def move_product(self, x, axis):
        if x.ndim < 2:
            return None
        other, order = self.alike(x), [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
        first = self.pick([True, False])

        def product(a, b):
            return (a.transpose(order) @ b if first else a @ b.transpose(order)) * 0.1

        return product(x, other.value), product, other

    def move_convolution(self, x, axis):
        if x.ndim not in (3, 4) or not isinstance(x.shape[1], int) or not x.shape[1]:
            return None
        rank, groups, stride = x.ndim - 2, self.pick([1, 1, x.shape[1]]), self.pick([1, 2])
        weights = self.weights(
            groups * self.pick([1, 8] if groups == 1 else [1]), x.shape[1] // groups, *[3] * rank
        )
        geometry = [stride] * rank, [(2, 1)] * rank, [1] * rank, groups
        return ops.convolution(x, weights, None, *geometry), lambda a: convolve(
            a, weights, *geometry
        )

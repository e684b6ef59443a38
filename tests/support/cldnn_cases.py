"""The modes of each of clDNN's primitives: a call, the formula that it must equal, and operands."""

from collections import defaultdict
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from anydnn import ops
from tests.support import cldnn_formulas as formulas, convolve
from tests.support.cldnn_formulas import channels

rng = np.random.default_rng(5)

# Wherever an axis has one of these sizes, a test may give it a name.
NAMES = {7: "batch", 9: "y", 11: "x"}


class Row(NamedTuple):
    call: object
    formula: object
    operands: tuple
    fixed: tuple
    """Positions of the float operands in which the result is not smooth."""

    def expected(self):
        wide = (x.astype(float) if x.dtype == np.float32 else x for x in self.operands)
        return [np.asarray(y) for y in as_list(self.formula(*wide))]


CASES = defaultdict(list)


def row(name, call, formula, *operands, fixed=()):
    CASES[name].append(Row(call, formula, operands, fixed))


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def named(shape):
    return [NAMES.get(size, size) for size in shape]


def normal(*shape, scale=1):
    return (rng.standard_normal(shape) * scale).astype(np.float32)


def uniform(*shape, low=0.1, high=0.9):
    return rng.uniform(low, high, shape).astype(np.float32)


def integers(*shape, low=-9, high=10, dtype="int32"):
    return rng.integers(low, high, shape).astype(dtype)


SHAPE = (7, 4, 9, 11)
X, Y, UNIT, F, G = normal(*SHAPE), normal(*SHAPE), uniform(*SHAPE), normal(4), uniform(4)
TIES = integers(*SHAPE, low=-2, high=3)
SAME = [(1, 1), (1, 1)]


# Products.

row(
    "convolution",
    lambda *xs: ops.convolution(*xs, (2, 1), [(1, 2), (0, 1)], (1, 2), 2),
    lambda x, w, b: convolve(x, w, (2, 1), [(1, 2), (0, 1)], (1, 2), 2) + channels(b),
    *(X, normal(6, 2, 3, 2), normal(6)),
)
row(
    "convolution",
    partial(ops.convolution, stride=2, padding=1, output_size=(6, 3)),
    lambda x, w: convolve(x, w, (2, 2), [(1, 3), (1, 0)], (1, 1), 1)[..., :3],
    *(X, np.arange(72, dtype=np.float32).reshape(2, 4, 3, 3) / 72),
)
row(
    "deconvolution",
    lambda *xs: ops.deconvolution(*xs, stride=2, padding=1, groups=2),
    lambda x, w, b: formulas.deconvolution(x, w, (2, 2), (1, 1), (17, 22), groups=2) + channels(b),
    *(X, normal(4, 3, 3, 4), normal(6)),
)
row(
    "deconvolution",
    lambda x, w: ops.deconvolution(x, w, None, (2, 3), (0, 1), (2, 1), output_size=(10, 16)),
    lambda x, w: formulas.deconvolution(x, w, (2, 3), (0, 1), (10, 16), (2, 1)),
    *(normal(7, 4, 5, 5), normal(4, 2, 3, 2)),
)
row(
    "fully_connected",
    ops.fully_connected,
    lambda x, w, b: np.einsum("bfyx,nfyx->bn", x, w) + b,
    *(X, normal(5, 4, 9, 11), normal(5)),
)
row(
    "gemm",
    lambda *xs: ops.gemm(*xs, alpha=0.5, beta=-2, transpose_a=True, transpose_b=True),
    lambda a, b, c: 0.5 * np.einsum("bfkm,bfnk->bfmn", a, b) - 2 * c,
    *(normal(7, 1, 9, 11), normal(7, 1, 5, 9), normal(7, 1, 11, 5)),
)
row(
    "convolution_grad_input",
    lambda g, w: ops.convolution_grad_input(g, w, 2, 1, groups=2, output_size=(10, 11)),
    lambda g, w: formulas.deconvolution(g, w, (2, 2), (1, 1), (10, 11), groups=2),
    *(normal(7, 6, 5, 6), normal(6, 2, 3, 3)),
)
row(
    "convolution_grad_input",
    lambda g, w: ops.convolution_grad_input(g, w, dilation=2),
    lambda g, w: formulas.deconvolution(g, w, (1, 1), (0, 0), (13, 13), (2, 2)),
    *(X, normal(4, 3, 3, 2)),
)
row(
    "convolution_grad_weights",
    lambda g, x: ops.convolution_grad_weights(g, x, (3, 2), 2, 1, (1, 2), 2),
    lambda g, x: formulas.convolution_grad_weights(g, x, (6, 2, 3, 2), (2, 2), SAME, (1, 2), 2),
    *(normal(7, 6, 5, 6), normal(7, 4, 10, 12)),
)
row(
    "fully_connected_grad_input",
    ops.fully_connected_grad_input,
    lambda g, x, w: np.einsum("bn,nfyx->bfyx", g[..., 0, 0], w),
    *(normal(7, 5, 1, 1), X, normal(5, 4, 9, 11)),
)
row(
    "fully_connected_grad_weights",
    ops.fully_connected_grad_weights,
    lambda g, x: (np.einsum("bn,bfyx->nfyx", g, x), g.sum(0)),
    *(normal(7, 5), X),
)
BYTES = partial(integers, low=-128, high=128, dtype="int8")
row(
    "convolution_int8",
    lambda x, w, s: [ops.convolution_int8(x, w, *scale, padding=1) for scale in ([], [s])],
    lambda x, w, s: [
        (y := convolve(x, w, (1, 1), SAME, (1, 1), 1)).astype(int),
        y * channels(s),
    ],
    *(BYTES(*SHAPE), BYTES(5, 4, 3, 3), uniform(5)),
)
row(
    "fully_connected_int8",
    lambda x, w, s: [ops.fully_connected_int8(x, w), ops.fully_connected_int8(x, w, s, None, 1024)],
    lambda x, w, s: [
        y := np.einsum("bfyx,nfyx->bn", x.astype(int), w.astype(int)),
        np.clip(np.rint(y * s / 1024), -128, 127).astype(int),
    ],
    *(BYTES(*SHAPE), BYTES(5, 4, 9, 11), np.float32([0.25, 0.5, 1, 2, 4])),
)


# Element by element.

PARAMETERS = {"relu_negative_slope": [0.2], "clamp": [-0.5, 0.7], "linear": [2, -1], "elu": [1.5]}


def each_activation(apply, x, unit):
    """Those that are not defined everywhere get numbers between 0 and 1."""
    return [
        apply(unit if name in ("sqrt", "asin", "acos", "log", "log2") else x, name)
        for name in formulas.ACTIVATIONS
    ]


row(
    "activation",
    partial(each_activation, lambda x, name: ops.activation(x, name, *PARAMETERS.get(name, []))),
    partial(each_activation, lambda x, f: formulas.ACTIVATIONS[f][0](x, *PARAMETERS.get(f, []))),
    *(X, UNIT),
)
row(
    "activation",
    lambda x, a, b: [
        ops.activation(x, "relu_negative_slope", a),
        ops.activation(x, "linear", a, b),
    ],
    lambda x, a, b: [np.where(x > 0, x, channels(a) * x), channels(a) * x + b],
    *(X, F, normal(1, 4, 1, 1)),
)
row(
    "activation_grad",
    lambda g, *xs: each_activation(
        lambda x, name: ops.activation_grad(g, x, name, *PARAMETERS.get(name, [])), *xs
    ),
    lambda g, *xs: each_activation(
        lambda x, name: g * formulas.ACTIVATIONS[name][1](x, *PARAMETERS.get(name, [])), *xs
    ),
    *(Y, X, UNIT),
)
row(
    "activation_grad",
    lambda x, a: [
        ops.activation_grad(x + 1, x, "relu"),
        ops.activation_grad(x + 1, x, "relu_negative_slope", a),
    ],
    lambda x, a: [(x + 1) * (x > 0), (x + 1) * np.where(x > 0, 1, channels(a))],
    *(TIES.astype(np.float32), F),
    fixed=[0],
)
ARITHMETIC = {
    "sum": np.add, "sub": np.subtract, "max": np.maximum, "prod": np.multiply, "div": np.divide,
    "min": np.minimum, "pow": np.power, "mod": np.fmod,
}  # fmt: skip
LOGIC = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "logic_and": np.logical_and, "logic_or": np.logical_or,
}  # fmt: skip
row(
    "eltwise",
    lambda *xs: [ops.eltwise(xs, mode) for mode in ARITHMETIC],
    lambda *xs: [reduce(function, xs) for function in ARITHMETIC.values()],
    *(UNIT * 3, uniform(1, 4, 1, 11), uniform(7, 1, 9, 1)),
)
row(
    "eltwise",
    lambda a, b: [ops.eltwise([a, b], mode) for mode in LOGIC],
    lambda a, b: [function(a, b) for function in LOGIC.values()],
    *(TIES.astype(np.float32), integers(*SHAPE, low=-1, high=2).astype(np.float32)),
    fixed=[0, 1],
)
row(
    "eltwise",
    lambda a, b: [ops.eltwise([a, b], mode) for mode in ("div", "mod", "sub", "max")],
    lambda a, b: [np.trunc(a / b).astype(int), np.fmod(a, b), a - b, np.maximum(a, b)],
    *(integers(*SHAPE, dtype="int8"), np.int8([-3, -1, 2, 4]).reshape(4, 1, 1)),
)
row(
    "eltwise",
    lambda a, b: ops.eltwise([a, b], coefficients=[0.5, -2], strides=[(2, 3), 1]),
    lambda a, b: 0.5 * a[..., ::2, ::3] - 2 * b,
    *(normal(7, 4, 10, 10), normal(7, 4, 5, 4)),
)
row("scale", ops.scale, lambda x, s, b: x * s + b, X, normal(1, 4, 9, 1), normal(1, 4, 9, 1))
row("scale_grad_input", ops.scale_grad_input, np.multiply, X, normal(7, 1, 1, 11))
row(
    "scale_grad_weights",
    ops.scale_grad_weights,
    lambda g, x: ((g * x).sum((0, 2, 3)), g.sum((0, 2, 3))),
    *(Y, X),
)
row("select", ops.select, lambda a, b, mask: np.where(mask != 0, a, b), X, Y, TIES)
row(
    "apply_adam",
    lambda *xs: ops.apply_adam(*xs, 0.9**3, 0.999**3, lr=0.01),
    lambda *xs: formulas.adam(*xs, 3, 0.01),
    *(X, Y, normal(*SHAPE), UNIT),
)
row(
    "softmax_loss_grad",
    ops.softmax_loss_grad,
    lambda p, labels: (p - np.eye(11)[labels.clip(0)]) * (labels >= 0)[..., None],
    *(uniform(7, 1, 1, 11), np.array([3, 0, 10, -100, 3, 5, 1]).reshape(7, 1, 1)),
)
row(
    "reorder",
    lambda x, mean: ops.reorder(x, "fyxb", 2, mean=mean),
    lambda x, mean: x - channels(mean),
    *(integers(*SHAPE, low=0, high=256, dtype="uint8"), G * 200),
)
row(
    "reorder",
    lambda x, mean: [
        ops.reorder(x, "b_fs_yx_fsv16", mean=mean, mean_mode=mode)
        for mode in ("mul", "div", "none")
    ],
    lambda x, mean: [x * mean, x / mean, x],
    *(X, uniform(1, 4, 9, 11)),
)
row(
    "reorder",
    lambda x: ops.reorder(x, dtype="int8", mean=100, mean_mode="mul"),
    lambda x: np.clip(np.trunc(x * 100), -128, 127).astype(int),
    TIES.astype(np.float32) * 0.75,
)


# Windows.

for mode in ("max_with_argmax", "max", "average", "average_no_padding"):
    row(
        "pooling",
        partial(ops.pooling, mode=mode, size=(4, 3), stride=(2, 3), padding=1, ceil_mode=True),
        partial(
            formulas.pooling, mode=mode, size=(4, 3), stride=(2, 3), padding=(1, 1), counts=(5, 4)
        ),
        X,
    )
    row(
        "pooling",
        partial(ops.pooling, mode=mode),
        lambda x, mode=mode: formulas.pooling(x, mode, (9, 11), (1, 1), (0, 0), (1, 1)),
        X,
    )
for mode, operand in (("max_with_argmax", TIES), ("average", (TIES * 60).astype(np.int8))):
    row(
        "pooling",
        partial(ops.pooling, mode=mode, size=3, stride=2, output_size=(5, 3)),
        lambda x, mode=mode: [
            y if n or mode == "average" else y.astype(int)
            for n, y in enumerate(
                as_list(formulas.pooling(x, mode, (3, 3), (2, 2), (0, 0), (5, 3)))
            )
        ],
        operand,
    )
_, WHERE = formulas.pooling(X, "max_with_argmax", (3, 3), (2, 2), (1, 1), (5, 6))
row(
    "max_unpooling",
    lambda x, at: ops.max_unpooling(x, at, 3, 2, 1),
    partial(formulas.max_unpooling, extents=(9, 11)),
    *(normal(*WHERE.shape), WHERE),
)
row(
    "max_unpooling",
    partial(ops.max_unpooling, output_size=(9, 11), reduction="add"),
    partial(formulas.max_unpooling, extents=(9, 11), adds=True),
    *(normal(*WHERE.shape), WHERE.astype(np.int32)),
)
row(
    "average_unpooling",
    lambda x: ops.average_unpooling(x, (3, 2), 2, output_size=(10, 13)),
    lambda x: formulas.average_unpooling(x, (3, 2), (2, 2), (0, 0), (10, 13)),
    normal(7, 4, 5, 6),
)
row(
    "average_unpooling",
    lambda x: ops.average_unpooling(x, 3, 2, 1, mode="average_no_padding"),
    lambda x: formulas.average_unpooling(x, (3, 3), (2, 2), (1, 1), (17, 21), False),
    X,
)
row("upsampling", lambda x: ops.upsampling(x, (2, 3)), lambda x: x.repeat(2, 2).repeat(3, 3), X)
for factor in (2, 3, 4):
    row(
        "upsampling",
        partial(ops.upsampling, scale=factor, mode="bilinear"),
        partial(formulas.bilinear_upsampling, scale=factor),
        X[:, :2],
    )
for size, region, axes in [(3, "across", [1]), (2, "across", [1]), (4, "within", [2, 3])]:
    row(
        "lrn",
        partial(ops.lrn, size=size, k=2, alpha=0.8, beta=0.6, region=f"{region}_channel"),
        partial(formulas.lrn, size=size, k=2, alpha=0.8, beta=0.6, axes=axes),
        X,
    )


# Statistics and searches.

row(
    "batch_norm",
    partial(ops.batch_norm, epsilon=0.01),
    lambda x, m, v, s, b: (x - channels(m)) / channels(np.sqrt(v + 0.01) / s) + channels(b),
    *(X, F, G, normal(4), normal(4)),
)
row(
    "batch_norm_training",
    partial(ops.batch_norm_training, epsilon=0.01),
    lambda x, s, b: (
        formulas.standardized(x, (0, 2, 3), 0.01) * channels(s) + channels(b),
        *(x.mean((0, 2, 3)), x.var((0, 2, 3)), (x.var((0, 2, 3)) + 0.01) ** -0.5),
    ),
    *(X + 3, F, G),
)
row("batch_norm_grad", ops.batch_norm_grad, formulas.batch_norm_grad, 9 * Y, X, G)
for across, axes in [(False, (2, 3)), (True, (1, 2, 3))]:
    row(
        "mvn",
        lambda x, across=across: [ops.mvn(x, across, epsilon=0.1), ops.mvn(x, across, False)],
        lambda x, a=axes: [formulas.standardized(x, a, 0.1), x - x.mean(a, keepdims=True)],
        X + 2,
    )
row(
    "normalize",
    lambda x, s: ops.normalize(x, s, across_spatial=False, epsilon=0.1),
    lambda x, s: channels(s) * x / np.sqrt((x * x).sum(1, keepdims=True) + 0.1),
    *(X, F),
)
row(
    "normalize",
    lambda x: ops.normalize(x, 20),
    lambda x: 20 * x / np.sqrt((x * x).sum((1, 2, 3), keepdims=True)),
    X,
)
for axis in [(1, 2, 3), 1, 2, 3]:
    row("softmax", partial(ops.softmax, axis=axis), partial(formulas.softmax, axis=axis), X)
for mode, axes, operand in [
    ("sum", (0, 2), X),
    ("prod", 1, X),
    ("max", (1, 3), X),
    ("all", (1,), TIES),
    ("any", (0,), TIES > 1),
]:
    row(
        "contract",
        partial(ops.contract, mode=mode, axes=axes),
        partial(getattr(np, mode), axis=axes),
        operand,
    )
row(
    "arg_max_min",
    lambda x: ops.arg_max_min(x, top_k=3),
    lambda x: np.argsort(-x.reshape(7, -1), 1, "stable")[:, :3],
    X,
)
for mode, k, axis in [("max", 1, 0), ("min", 2, 1), ("min", 1, 2), ("max", 4, 3)]:
    row(
        "arg_max_min",
        partial(ops.arg_max_min, mode=mode, top_k=k, axis=axis),
        lambda x, sign=1 if mode == "min" else -1, k=k, axis=axis: np.take(
            np.argsort(sign * x, axis, "stable"), range(k), axis
        ),
        TIES,
    )


# Look-ups and movement.

row(
    "lookup_table",
    ops.lookup_table,
    lambda x, at: np.array([sample.flat[own] for sample, own in zip(x, at, strict=True)]),
    *(X, integers(7, 3, low=0, high=396)),
)
row(
    "lookup_table",
    partial(ops.lookup_table, axis=2),
    partial(np.take_along_axis, axis=2),
    *(X, integers(7, 4, 2, 11, low=0, high=9)),
)
row(
    "embed",
    ops.embed,
    lambda at, table, bias: table[at] + bias,
    *(integers(7, 1, 1, 11, low=0, high=13), normal(13, 6), normal(6)),
)
for axis in (2, 0, 1, 3):
    row(
        "index_select",
        partial(ops.index_select, axis=axis),
        lambda x, at, axis=axis: np.take(x, at.ravel(), axis),
        *(X, integers(1, 1, 1, 5, low=0, high=4)),
    )
row("index_select", partial(ops.index_select, axis=(0, 3)), lambda x: x[::-1, ..., ::-1], X)
for axis in (1, 3):
    row(
        "one_hot",
        partial(ops.one_hot, classes=5, axis=axis, out_of_range="zeros"),
        lambda at, axis=axis: np.stack([1.0 * (at == n) for n in range(5)], axis),
        integers(7, 9, 11, low=-2, high=7),
    )
row(
    "reshape",
    lambda x: ops.reshape(x, (-1, 0, 2), zero_keeps=True),
    lambda x: x.reshape(-1, 4, 2),
    normal(7, 4, 9, 2),
)
row("permute", lambda x: ops.permute(x, (2, 0, 3, 1)), lambda x: x.transpose(2, 0, 3, 1), X)
for axis in (1, 0, 2, 3):
    row(
        "concatenation",
        lambda *xs, axis=axis: ops.concatenation(xs, axis),
        lambda *xs, axis=axis: np.concatenate(xs, axis),
        *(X, Y.take([0, 1], axis), UNIT),
    )
row(
    "split",
    lambda x: ops.split(x, offsets=[(0, 0, 0, 0), (0, 1, 0, 2), (0, 3, 0, 6)]),
    lambda x: [x[:, :1, :, :2], x[:, 1:3, :, 2:6], x[:, 3:, :, 6:]],
    X,
)
row("crop", lambda x: ops.crop(x, (2, 3, 4), (1, 0, 2, 5)), lambda x: x[1:, :2, 2:5, 5:9], X)
row("crop", lambda x: ops.crop(x, offset=1, upper=(2, 3)), lambda x: x[..., 1:-2, 1:-3], X)
for mode, same in [("mirror", "symmetric"), ("mirror_101", "reflect"), ("edge", "edge")]:
    row(
        "border",
        partial(ops.border, lower=(1, 0, 2, 3), upper=(0, 3, 1, 4), mode=mode),
        partial(np.pad, pad_width=[(1, 0), (0, 3), (2, 1), (3, 4)], mode=same),
        X,
    )
row(
    "border",
    lambda x: [ops.border(x, 2, value=1.5), ops.border(x, 0, 1, "zero")],
    lambda x: [
        np.pad(x, [(0, 0), (0, 0), (2, 2), (2, 2)], constant_values=1.5),
        np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)]),
    ],
    X,
)
row(
    "broadcast",
    lambda x: ops.broadcast(x, (x.shape[0], 8, 3, 10), cyclic=True),
    lambda x: np.tile(x, (1, 2, 3, 2)),
    normal(7, 4, 1, 5),
)
row(
    "broadcast",
    lambda x: ops.broadcast(x, (x.shape[0], 2, x.shape[1], 3), new_axes=(1, 3)),
    lambda x: x[:, None, :, None] + np.zeros((2, 1, 3)),
    normal(7, 9),
)
row("tile", lambda x: ops.tile(x, 3, axis=2), lambda x: np.concatenate([x] * 3, 2), X)


# Recurrence, branches, and a kernel of the user's.

W, R, B = normal(2, 20, 6, scale=0.5), normal(2, 20, 5, scale=0.5), normal(2, 20)
STATES, PEEPHOLES = (normal(7, 2, 5), normal(7, 2, 5)), normal(2, 15)
row(
    "lstm",
    partial(ops.lstm, clip=1.5),
    lambda x, w, r, b, h, c, p: formulas.lstm(
        x, w[0], r[0], b[0, 0], h[:, 0], c[:, 0], p, clip=1.5
    ),
    *(normal(7, 11, 2, 6), W[None], R[None], B[None, None]),
    *(*(state[:, None] for state in STATES), PEEPHOLES),
)
row(
    "lstm",
    partial(ops.lstm, gate_order="ifoz"),
    partial(formulas.lstm, order="ifoz"),
    *(normal(7, 11, 6), W, R, B, *STATES, PEEPHOLES, np.int32([11, 1, 4, 11, 2, 10, 6])),
)
row(
    "lstm",
    partial(ops.lstm, gate_order="izof", input_forget=True, direction="reverse"),
    partial(formulas.lstm, order="izof", couples=True, reverse=True),
    *(normal(7, 11, 6), W[:1], R[:1]),
)
row(
    "lstm",
    partial(ops.lstm, activations=["logistic", ("elu", 0.5), "sin"]),
    partial(
        formulas.lstm,
        functions=[formulas.logistic, partial(formulas.ACTIVATIONS["elu"][0], a=0.5), np.sin],
    ),
    *(normal(7, 11, 1, 6), W[0][None], R[0][None], B[:1]),
)
row(
    "lstm_gemm",
    partial(ops.lstm_gemm, direction=1),
    lambda x, w, r, b, h: x[:, 0, 0] @ w[0, 1].T + h[:, 0, 1] @ r[0, 1].T + b[1],
    *(normal(7, 1, 1, 6), W[None], R[None], B, STATES[0][:, None]),
)
row("lstm_gemm", ops.lstm_gemm, lambda x, w, r: x @ w.T, normal(7, 6), W[0], R[0])
row(
    "lstm_elt",
    partial(ops.lstm_elt, clip=1.0, gate_order="ifoz"),
    partial(formulas.lstm_step, clip=1.0, order="ifoz"),
    *(normal(7, 1, 1, 20), normal(7, 1, 1, 5), PEEPHOLES[0]),
)
row("lstm_elt", ops.lstm_elt, lambda x: formulas.lstm_step(x, np.zeros((7, 5))), normal(7, 20))

WINDOW = X[1:2, 2:4, 3:5, 4:6]
ONE_OFF = WINDOW + np.float32([-1] * 7 + [1]).reshape(WINDOW.shape)
for function, compare, passes in [
    ("greater", WINDOW - 1, True),
    ("greater", ONE_OFF, False),
    ("less", WINDOW + 1, True),
    ("equal", ONE_OFF, False),
]:
    row(
        "condition",
        lambda x, compare, function=function: ops.condition(
            x, compare, ops.exp, lambda x: x * 3, function, (1, 2, 3, 4)
        ),
        lambda x, compare, passes=passes: np.exp(x) if passes else x * 3,
        *(X, compare),
    )
row(
    "condition",
    lambda x: ops.condition(x, int(TIES.flat[0]), lambda x: x + 1, lambda x: x - 1),
    lambda x: x + 1,
    TIES,
)

CUBE = """
__kernel void cube(__global const INPUT0_TYPE *x, __global OUTPUT0_TYPE *y) {
  y[get_global_id(0)] = pown(x[get_global_id(0)], 3);
}
"""
row(
    "custom_gpu_primitive",
    lambda x: ops.custom_gpu_primitive(
        [x], CUBE, "cube", gradient=lambda g, y, x: [3 * g * x * x], reference=lambda x: x * x * x
    ),
    lambda x: x**3,
    X,
)


# Detection.

row(
    "prior_box",
    lambda x: ops.prior_box(x, (90, 120), [30, 50], [60, 70], [2, 1, 0.5], variances=[1, 2, 3, 4]),
    lambda x: formulas.prior_box(
        (9, 11),
        (90, 120),
        [
            box
            for side, big in [(30, 1800**0.5), (50, 3500**0.5)]
            for box in [(side, side), (big, big), *np.array([[2, 1], [1, 2]]) * side / 2**0.5]
        ],
        [1, 2, 3, 4],
    ),
    X,
)  # fmt: skip
row(
    "prior_box",
    lambda x: ops.prior_box(
        x, 100, [30, 50], (), [4], False, True, step=(8, 10), offset=0.25, scale_all_sizes=False
    ),
    lambda x: formulas.prior_box(
        (9, 11), (100, 100), [(30, 30), (50, 50), (60, 15)], 0.1, (8, 10), 0.25, True
    ),
    X,
)
PRIORS = formulas.prior_box((4, 5), (1, 1), [(0.4, 0.4), (0.6, 0.3)], [0.1, 0.1, 0.2, 0.2])
PRIORS = PRIORS.astype(np.float32)[..., None]
IN_PIXELS = np.pad(
    PRIORS[:, :1].reshape(1, 1, 40, 4) * np.float32([80, 50] * 2), [(0, 0)] * 3 + [(1, 0)]
)


def detections(priors, sets=1, spread=1, **options):
    row(
        "detection_output",
        partial(ops.detection_output, num_classes=4, **options),
        partial(formulas.detection_output, num_classes=4, **options),
        *(normal(7, 40 * sets * 4, 1, 1, scale=spread), uniform(7, 40 * 4, 1, 1), priors),
    )


detections(PRIORS, code_type="center_size", top_k=25, confidence_threshold=0.6, keep_top_k=26)
detections(PRIORS, nms_threshold=0.7, eta=0.8, clip=True, keep_top_k=40)
detections(PRIORS, 4, code_type="corner_size", share_location=False, background=2, keep_top_k=6)
detections(
    IN_PIXELS, spread=0.1, variance_in_target=True, prior_size=5, prior_offset=1,
    image_size=(50, 80), top_k=2, background=None, decrease_label_id=True, keep_top_k=10,
)  # fmt: skip

# Faster R-CNN's published anchors for the ratios 1/2, 1 and 2 at the scale 8, shrunk to a quarter.
ANCHORS = (np.array([[-84, -40, 99, 55], [-56, -56, 71, 71], [-36, -80, 51, 95]]) - 7.5) / 4
ANCHORS += np.array([0.375, 0.375, -0.375, -0.375]) + 7.5
IMAGES = np.float32([[140 - 5 * n, 170, 1 + n / 4] for n in range(7)])
row(
    "proposal",
    partial(ops.proposal, scales=[2], pre_nms=40, post_nms=30, iou_threshold=0.3),
    lambda s, d, info: formulas.proposal(s, d, info[:, [0, 1, 2, 2]], ANCHORS, 40, 30, 0.3, 16),
    *(uniform(7, 6, 9, 11), normal(7, 12, 9, 11, scale=0.3), IMAGES),
)
for info in ([60, 90, 1.5, 0.5], [60, 90, 2, 0.75, 0.25, 1]):
    row(
        "proposal",
        partial(
            ops.proposal, ratios=[4], scales=[1, 2], post_nms=70, base_size=20, min_size=8,
            coordinates_offset=0, box_coordinate_scale=10, box_size_scale=5, swap_xy=True,
            initial_clip=True, round_ratios=False, shift_anchors=True,
        ),
        lambda s, d, _: formulas.proposal(
            s, d, [(60, 90, 1.5, 0.5)], np.outer([1, 2], [-5, -20, 5, 20]), 6000, 70, 0.7, 8, True
        ),
        *(uniform(1, 4, 5, 6), normal(1, 8, 5, 6), np.float32(info).reshape(1, 1, 1, -1)),
        fixed=[2],
    )  # fmt: skip

REGIONS = np.float32(
    [
        [0, 0, 0, 21, 17],
        [6, 3, 5, 14.2, 12.9],
        [2, -9, -5, 40, 9],
        [-1, 0, 0, 8, 8],
        [3, 9, 9, 4, 4],
        [1, 50, 50, 60, 60],
    ]
)
SHARES = np.float32(
    [[0, 0, 0, 1, 1], [5, 0.1, 0.3, 0.85, 0.6], [2, -0.3, 0.9, 0.7, 0.2], [-1, 0, 0, 1, 1]]
)
for mode, rois, size, scale, groups in [
    ("max", REGIONS, (3, 4), 0.5, 0),
    ("average", REGIONS, (2, 3), 0.5, 0),
    ("average", REGIONS, (2, 2), 0.5, 2),
    ("max", REGIONS, (4, 3), 0.25, 2),
    ("bilinear", SHARES, (3, 4), 1, 0),
    ("bilinear", SHARES, (1, 2), 1, 2),
]:
    row(
        "roi_pooling",
        partial(ops.roi_pooling, size=size, mode=mode, spatial_scale=scale, group_size=groups),
        partial(formulas.roi_pooling, size=size, mode=mode, scale=scale, groups=groups),
        *(normal(7, 8, 9, 11), rois),
        fixed=[1],
    )
CORNERS = uniform(7, 5, 2, low=0.02, high=0.2)
BOXES = np.concatenate([CORNERS, CORNERS + np.float32([[0.06], [0.12], [0.25], [0.5], [0.9]])], 2)
LEVELS = [normal(7, 3, *size) for size in [(16, 20), (8, 10), (4, 5), (2, 3)]]
row(
    "pyramid_roi_align",
    lambda boxes, *levels: ops.pyramid_roi_align(boxes, levels, (800, 1000), (3, 2)),
    lambda boxes, *levels: formulas.pyramid_roi_align(boxes, levels, [(800, 1000)] * 7, (3, 2)),
    *(BOXES, *LEVELS),
)
row(
    "pyramid_roi_align",
    lambda boxes, sizes, *levels: ops.pyramid_roi_align(boxes, levels, sizes, 2),
    lambda boxes, sizes, *levels: formulas.pyramid_roi_align(boxes, levels, sizes, (2, 2)),
    *(BOXES, integers(7, 2, low=200, high=1500), *LEVELS),
)
for do_softmax in (True, False):
    row(
        "region_yolo",
        partial(ops.region_yolo, classes=3, do_softmax=do_softmax),
        partial(formulas.region_yolo, classes=3, do_softmax=do_softmax),
        normal(7, 16, 9, 11),
    )
row(
    "reorg_yolo",
    lambda x: ops.reorg_yolo(x, 2),
    lambda x: formulas.reorg_yolo(x, 2),
    normal(7, 8, 4, 6),
)


def assert_equal(got, wanted, tolerance=2e-5):
    assert (got.shape, got.dtype.kind) == (wanted.shape, wanted.dtype.kind)
    if wanted.dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, tolerance, tolerance * np.abs(wanted).mean())
    else:
        np.testing.assert_array_equal(got, wanted)

"""The everyday primitives: a call, the formula that it must equal, and operands."""

import math
from itertools import product

import numpy as np

from anydnn import ops

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


X, Y, M = normal(3, 4, 5), normal(4, 5), normal(5, 7)
UNIT = rng.uniform(0.05, 0.95, (3, 5)).astype(np.float32)
TAILS = np.array([-1e4, -80, -20, -3, -1e-6, 0, 1e-6, 0.5, 3, 20, 100, 1e4], np.float32)
SPECIAL = np.array([-np.inf, -2.5, -0.5, 0, 0.5, 1.5, 2.5, np.inf, np.nan], np.float32)
INEXACT_RANGES = [(0, 0.9, 0.3), (0.9, 0, -0.3), (0, 1, 1 / 7), (0, 2.1, 0.7), (1, 1.3, 0.1)]
TIES = rng.integers(-2, 3, (3, 4, 7)).astype(np.int32)
INDICES = rng.integers(-4, 4, (3, 6, 5))
TUPLES = np.array([[0, 1], [-1, -4], [0, 1], [1, 3]])
IMAGE = normal(2, 3, 4, 5)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def scattered(ufunc, x, indices, updates):
    x = x.copy()
    for at in np.ndindex(indices.shape):
        place = (at[0], indices[at], at[2])
        x[place] = ufunc(x[place], updates[at])
    return x


def added_at(x, tuples, updates):
    x = x.copy()
    np.add.at(x, tuple(tuples.T), updates)
    return x


def deconvolved(x, weights):
    """With stride 2, padding 1 and output padding 1."""
    y = np.zeros((len(x), weights.shape[1], 2 * x.shape[2] + 2, 2 * x.shape[3] + 2))
    for i, j in product(range(x.shape[2]), range(x.shape[3])):
        y[:, :, 2 * i : 2 * i + 3, 2 * j : 2 * j + 2] += np.tensordot(x[:, :, i, j], weights, 1)
    return y[:, :, 1:-1, 1:-2]


def attended(query, key, value):
    """Causal, with two query heads for each key head."""
    scores = query @ key.repeat(2, 1).swapaxes(2, 3) / math.sqrt(query.shape[3])
    weights = np.tril(np.exp(scores))
    return weights / weights.sum(3, keepdims=True) @ value.repeat(2, 1)


def rotated(x, angles):
    turned = (x[..., 0:4:2] + 1j * x[..., 1:4:2]) * np.exp(1j * angles)
    return np.concatenate(
        [np.stack([turned.real, turned.imag], -1).reshape(3, 4, 4), x[..., 4:]], -1
    )


def stretched(x, size, align_corners):
    old = x.shape[-1]
    places = (
        np.linspace(0, old - 1, size)
        if align_corners
        else (np.arange(size) + 0.5) * old / size - 0.5
    )
    return np.apply_along_axis(lambda row: np.interp(places, np.arange(old), row), -1, x)


def in_order_of_arrival(x):
    _, first, counts = np.unique(x, return_index=True, return_counts=True)
    values = x.ravel()[np.sort(first)]
    return values, np.sort(first), (x.reshape(-1, 1) == values).argmax(1), counts[first.argsort()]


def as_numpy(name, *operands, **parameters):
    """A case for a primitive that is called just as NumPy's function of its name is."""
    ours, theirs = (getattr(module, name) for module in (ops, np))
    return lambda *xs: ours(*xs, **parameters), lambda *xs: theirs(*xs, **parameters), *operands


def all_as_numpy(names, *operands):
    return (
        tuple(
            lambda *xs, module=module: [getattr(module, name)(*xs) for name in names.split()]
            for module in (ops, np)
        )
        + operands
    )


CASES = {
    "exponentials": all_as_numpy("exp expm1 log log2 log1p sqrt square reciprocal", UNIT),
    "circular": all_as_numpy("sin cos tan asin acos atan", UNIT),
    "hyperbolic": all_as_numpy("sinh cosh asinh atanh", UNIT),
    "acosh": as_numpy("acosh", UNIT + 1),
    "tanh": as_numpy("tanh", TAILS),
    "rsqrt": (ops.rsqrt, lambda x: x**-0.5, UNIT),
    "erf": (ops.erf, np.vectorize(math.erf), TAILS),
    "rounding": all_as_numpy("floor ceil trunc round sign", SPECIAL),
    "classes": all_as_numpy("isnan isinf isfinite logical_not", SPECIAL),
    "pairs": all_as_numpy("atan2 fmod", X, Y),
    "extremes": all_as_numpy("maximum minimum", SPECIAL, SPECIAL[::-1]),
    "logic": all_as_numpy("logical_and logical_or logical_xor", TIES, TIES[0]),
    "where": as_numpy("where", X > 0, X, Y),
    "clip": as_numpy("clip", X, min=-0.5, max=0.25),
    "bitcast": (lambda x: ops.bitcast(x, "int32"), lambda x: np.float32(x).view(np.int32), X),
    "relu": (ops.relu, lambda x: np.maximum(x, 0), SPECIAL),
    "leaky_relu": (lambda x: ops.leaky_relu(x, 0.1), lambda x: np.maximum(x, 0.1 * x), X),
    "prelu": (ops.prelu, lambda x, a: np.where(x < 0, a[:, None] * x, x), X, normal(4)),
    "sigmoid": (ops.sigmoid, sigmoid, TAILS),
    "log_sigmoid": (ops.log_sigmoid, lambda x: -np.logaddexp(0, -x), TAILS),
    "silu": (ops.silu, lambda x: x * sigmoid(x), TAILS),
    "gelu": (ops.gelu, np.vectorize(lambda x: x * math.erfc(-x / 2**0.5) / 2), X),
    "gelu tanh": (
        lambda x: ops.gelu(x, "tanh"),
        lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        TAILS,
    ),
    "elu": (lambda x: ops.elu(x, 2), lambda x: np.where(x > 0, x, 2 * np.expm1(x)), TAILS),
    "celu": (lambda x: ops.celu(x, 2), lambda x: np.where(x > 0, x, 2 * np.expm1(x / 2)), TAILS),
    "selu": (ops.selu, lambda x: np.where(x > 0, 1.050701 * x, 1.758099 * np.expm1(x)), X),
    "softplus": (ops.softplus, lambda x: np.logaddexp(0, x), TAILS),
    "softsign": (ops.softsign, lambda x: x / (1 + abs(x)), TAILS),
    "mish": (ops.mish, lambda x: x * np.tanh(np.logaddexp(0, x)), TAILS),
    "hard_sigmoid": (ops.hard_sigmoid, lambda x: np.clip(x + 3, 0, 6) / 6, 3 * X),
    "hard_swish": (ops.hard_swish, lambda x: x * np.clip(x + 3, 0, 6) / 6, 3 * X),
    "reduce all axes": all_as_numpy("sum mean max min var std argmax argmin", X),
    "sum": as_numpy("sum", X, axis=(0, -1), keepdims=True),
    "sizes as arrays": (
        lambda x: ops.sum(ops.tile(x, np.array([2, 1, 1])), np.array([0, 1])),
        lambda x: 2 * x.sum((0, 1)),
        X,
    ),
    "sum of bools": as_numpy("sum", X > 0, axis=1),
    "sums of bytes": all_as_numpy("sum cumsum", np.int8([100, 120, 90, -7])),
    "log_sigmoid of bytes": (ops.log_sigmoid, lambda x: np.log(sigmoid(1.0 * x)), np.uint8([0, 3])),
    "sum of nothing": as_numpy("sum", normal(3, 0, 2), axis=1),
    "mean of integers": as_numpy("mean", TIES, axis=2),
    "prod": as_numpy("prod", X, axis=1),
    "var": as_numpy("var", X + 100, axis=-1, ddof=1),
    "any": as_numpy("any", X > 1, axis=0),
    "all": as_numpy("all", TIES, axis=1, keepdims=True),
    "logsumexp": (lambda x: ops.logsumexp(x, 1), lambda x: np.logaddexp.reduce(x, 1), 200 * X),
    "logsumexp of -inf": (ops.logsumexp, np.logaddexp.reduce, np.full(3, -np.inf, np.float32)),
    "argmax of ties": as_numpy("argmax", TIES, axis=1, keepdims=True),
    "argmin of NaN": as_numpy("argmin", SPECIAL),
    "last argmax": (
        lambda x: ops.argmax(x, 2, last=True),
        lambda x: 6 - x[..., ::-1].argmax(2),
        TIES,
    ),
    "floor_divide by zero": (
        ops.floor_divide,
        np.floor_divide,
        *(np.float32([[1], [-2.5], [0], [np.inf], [np.nan]]), np.float32([0, -0.0, 2, -np.inf])),
    ),
    "cumsum": as_numpy("cumsum", X, axis=1),
    "cumprod": as_numpy("cumprod", UNIT),
    "broadcast": (
        lambda x: ops.broadcast(x, (2, *x.shape)),
        lambda x: np.broadcast_to(x, (2, 4, 5)),
        Y,
    ),
    "full": (lambda x: x + ops.full(x.shape, 2.5) + ops.ones(x.shape), lambda x: x + 3.5, X),
    "arange": (lambda x: ops.arange(x.shape[1], -3, -2), lambda x: np.arange(5, -3, -2), Y),
    "arange of floats": (
        lambda x: x + ops.arange(0, 1.1, 0.25),
        lambda x: x + np.arange(5) / 4,
        X[:, :, :1],
    ),
    "arange of inexact steps": (
        lambda x: [x + ops.arange(*limits) for limits in INEXACT_RANGES],
        lambda x: [x + np.arange(*limits) for limits in INEXACT_RANGES],
        X[:, :, :1],
    ),
    "eye": (lambda x: ops.eye(*x.shape, 1), lambda x: np.eye(4, 5, 1), Y),
    "tril": as_numpy("tril", X, k=-1),
    "triu": as_numpy("triu", X, k=2),
    "concatenate": (
        lambda *xs: ops.concatenation(xs, 1),
        lambda *xs: np.concatenate(xs, 1),
        *(X, normal(3, 0, 5), normal(3, 2, 5)),
    ),
    "stack": (lambda *xs: ops.stack(xs, -2), lambda *xs: np.stack(xs, -2), Y, -Y),
    "split evenly": (lambda x: ops.split(x, 2, 1), lambda x: np.split(x, 2, 1), X),
    "split at": (lambda x: ops.split(x, [1, 1, 9], -1), lambda x: np.split(x, [1, 1, 9], -1), X),
    "squeeze": as_numpy("squeeze", normal(1, 3, 1, 2)),
    "expand_dims": as_numpy("expand_dims", Y, axis=(0, -1)),
    "flatten": (lambda x: ops.flatten(x, 1, 2), lambda x: x.reshape(2, 12, 5), IMAGE),
    "moveaxis": as_numpy("moveaxis", X, source=0, destination=-1),
    "swapaxes": (lambda x: ops.swapaxes(x, 0, -1), np.transpose, X),
    "flip": as_numpy("flip", X, axis=(0, 2)),
    "tile": (lambda x: ops.tile(x, (2, 1, 3)), lambda x: np.tile(x, (2, 1, 3)), Y),
    "repeat": as_numpy("repeat", X, repeats=3, axis=1),
    **{
        f"pad {mode}": (
            lambda x, mode=mode: ops.pad(x, [(0, 2), (7, 1), (0, 0), (3, 11)], mode),
            lambda x, mode=mode: np.pad(x, [(0, 2), (7, 1), (0, 0), (3, 11)], mode),
            normal(1, 3, 2, 5),
        )
        for mode in ("constant", "edge", "reflect", "wrap")
    },
    "pad with a value": (
        lambda x, fill: ops.pad(x, 1, value=fill),
        lambda x, fill: np.pad(x, 1, constant_values=fill),
        *(Y, np.float32(7)),
    ),
    "take": as_numpy("take", X, INDICES, axis=1),
    "take elements": as_numpy("take", X, INDICES),
    "embedding": (ops.embedding, lambda indices, table: table[indices], INDICES, Y),
    "take_along_axis": as_numpy("take_along_axis", X, INDICES[:, :, :1], axis=1),
    "gather_nd": (ops.gather_nd, lambda x, tuples: x[tuple(tuples.T)], X, TUPLES),
    "gather_nd in batches": (
        lambda x, tuples: ops.gather_nd(x, tuples, 1),
        lambda x, tuples: x[np.arange(3), tuples[:, 0], tuples[:, 1]],
        *(X, TUPLES[:3]),
    ),
    **{
        f"scatter {reduction}": (
            lambda *xs, reduction=reduction: ops.scatter(*xs, 1, reduction),
            lambda *xs, ufunc=ufunc: scattered(ufunc, *xs),
            *(X, INDICES[:2, :, :3], normal(2, 6, 3)),
        )
        for reduction, ufunc in [
            ("replace", lambda old, new: new),
            ("multiply", np.multiply),
            ("maximum", np.maximum),
        ]
    },
    "scatter_nd": (lambda *xs: ops.scatter_nd(*xs, "add"), added_at, X, TUPLES, Y),
    "update_slice": (
        lambda x, part, start: ops.update_slice(x, part, start, 1),
        lambda x, part, start: np.concatenate([x[:, :2], part.repeat(2, 0), x[:, 4:]], 1),
        *(normal(2, 5, 3), normal(1, 2, 3), np.array(-3)),
    ),
    "one_hot": (lambda x: ops.one_hot(x, 4), lambda x: np.eye(4)[x], INDICES),
    "sort": as_numpy("sort", SPECIAL[::-1]),
    "argsort": (lambda x: ops.argsort(x, 1), lambda x: x.argsort(1, "stable"), TIES),
    "top_k": (
        lambda x: ops.top_k(x, 3),
        lambda x: (-np.sort(-x)[..., :3], (-x).argsort(-1, "stable")[..., :3]),
        TIES,
    ),
    "the least beside NaN": (
        lambda x: ops.top_k(x, 1, largest=False),
        lambda x: (np.sort(x)[:, :1], x.argsort(1, "stable")[:, :1]),
        np.float32([[np.nan, np.inf, np.inf], [np.nan] * 3, [2, np.nan, 1], [0, -np.inf, -np.inf]]),
    ),
    "linear": (ops.linear, lambda x, w, b: x @ w.T + b, X, M.T, normal(7)),
    "fully_connected": (
        ops.fully_connected,
        lambda x, w: np.tensordot(x, w, [(1, 2)] * 2),
        X,
        X[:2],
    ),
    "gemm": (
        lambda *xs: ops.gemm(*xs, 0.5, -2, True, True),
        lambda a, b, c: 0.5 * a.T @ b.T - 2 * c,
        *(Y.T, M.T, normal(7)),
    ),
    **{
        f"einsum {equation}": (
            lambda *xs, equation=equation: ops.einsum(equation, xs),
            lambda *xs, equation=equation: np.einsum(equation, *xs),
            *operands,
        )
        for equation, *operands in [
            ("bij,jk,ij->kb", X, M, Y),
            ("...j,...j", X, Y[:1]),
            ("iji->j", normal(3, 2, 3)),
            ("ca,B", Y, normal(2)),
        ]
    },
    "nonzero": (ops.nonzero, lambda x: np.stack(x.nonzero()), TIES),
    "nonzero of zeros": (ops.nonzero, lambda x: np.zeros((2, 0), int), 0 * Y),
    "compress": as_numpy("compress", np.array([True, False, True]), X, axis=1),
    "unique": (ops.unique, lambda x: np.unique(x.ravel(), True, True, True), TIES),
    "unique of nothing": (ops.unique, lambda x: np.unique(x, True, True, True), normal(0)),
    "unique rows": (
        lambda x: ops.unique(x, 0),
        lambda x: np.unique(x, True, True, True, 0),
        TUPLES,
    ),
    "unique unsorted": (lambda x: ops.unique(x, sorted=False), in_order_of_arrival, TIES),
    "deconvolution": (
        lambda x, w: ops.deconvolution(x, w, stride=2, padding=1, output_padding=1),
        *(deconvolved, IMAGE, normal(3, 6, 3, 2)),
    ),
    "interpolate nearest": (
        lambda x: ops.interpolate(x, (8, 7)),
        lambda x: x.repeat(2, 2)[..., np.arange(7) * 5 // 7],
        IMAGE,
    ),
    "interpolate linear": (
        lambda x: ops.interpolate(x, 8, "linear"),
        lambda x: stretched(x, 8, False),
        X,
    ),
    "interpolate corners": (
        lambda x: ops.interpolate(x, 3, "linear", True),
        lambda x: stretched(x, 3, True),
        X,
    ),
    "grid_sample": (
        lambda x, grid: ops.grid_sample(x, grid, align_corners=True),
        lambda x, grid: stretched(x, 9, True),
        *(X, np.tile(np.linspace(-1, 1, 9, dtype=np.float32)[:, None], (3, 1, 1))),
    ),
    "attention": (
        lambda *xs: ops.scaled_dot_product_attention(*xs, is_causal=True),
        *(attended, normal(3, 4, 6, 5), normal(3, 2, 6, 5), normal(3, 2, 6, 7)),
    ),
    "rotary_embedding": (
        lambda x, angles: ops.rotary_embedding(x, ops.cos(angles), ops.sin(angles), True),
        *(rotated, X, normal(4, 2)),
    ),
    "non_max_suppression": (
        lambda boxes, scores: ops.non_max_suppression(boxes, scores, 0.5, 0.1),
        lambda boxes, scores: np.array([[0, 0, 1], [0, 0, 2], [0, 1, 0]]),
        np.float32([[[0, 0, 2, 2], [2, 2.5, 0, 0], [1, 1, 3, 3]]]),
        np.float32([[[0.8, 0.9, 0.2], [0.7, 0.6, 0.0]]]),
    ),
}

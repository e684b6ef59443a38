"""Functions to differentiate, each with the shapes of its operands."""

import numpy as np

from anydnn import ops
from anydnn.expr.functions import FUNCTIONS
from anydnn.graph.compute import elementwise
from anydnn.graph.primitive import primitive

ROWS = np.array([[2, 0, 2], [-1, 1, 2]])


@primitive
def function(name_of_function: str, a: "Value", b: "Value | None" = None):  # noqa: F821
    return elementwise(name_of_function, *([a] if b is None else [a, b]))


def _inside_its_domain(name):
    arity = 2 if "{1}" in FUNCTIONS[name].form("f") else 1
    low = 1.2 if name == "acosh" else 0.15
    return (
        lambda *xs: function(name, *(ops.sigmoid(x) * 0.7 + low for x in xs)),
        *[(3, 4)] * arity,
    )


def _recurrence(x, w, h):
    def step(i, state):
        state = ops.tanh(state @ w + x[i])
        return [state], [state * 2]

    (last,), (every,) = ops.loop(x.shape[0], step, [h])
    return last, every


def _stopping_early(x, w):
    def step(i, state, done):
        return [ops.sin(state * w), i >= 1], []

    return ops.loop(5, step, [x, False], until=1)[0][0]


def _nested_loops(x, w):
    def outer(i, a):
        return [ops.loop(2, lambda j, b: ([ops.sin(b * w) + a], []), [a])[0][0]], []

    return ops.loop(3, outer, [x])[0][0]


def _branches(x, w):
    def either(y):
        return ops.cond(ops.sum(y) > 0, lambda: ops.sqrt(y) * w, lambda: ops.log(-y) + w)[0]

    return either(x * x + 1), either(-x * x - 1)


def _convolution(stride, padding, dilation=1, groups=1):
    return lambda x, w: ops.convolution(x, w, None, stride, padding, dilation, groups)


# A function, and its operands' shapes. Those with a star also run as kernels.
CASES = {
    **{
        n: _inside_its_domain(n)
        for n, f in FUNCTIONS.items()
        if f.form("f")
        and not f.is_predicate
        and not n.endswith(
            ("_plus_one", "_to_nearest", "rough_exp", "rough_reciprocal", "rough_erfc", "_tf32")
        )  # which only the compiler writes
    },
    "broadcasts*": (lambda a, b, c: a * b - c / (2 + b * b), (2, 3, 5), (3, 1), (5,)),
    "where": (lambda a, b: ops.where(a > 0, a * b, ops.exp(b)), (3, 4), (4,)),
    "views*": (lambda x: x.transpose(2, 0, 1).reshape(5, 6)[4:0:-2, 1::3], (2, 3, 5)),
    "pads": (
        lambda x: tuple(ops.pad(x, [(1, 2), (2, 0)], m) for m in ("constant", "reflect", "edge")),
        (3, 4),
    ),
    "concatenate*": (lambda a, b: ops.concatenate([a, b, a * a], 1), (2, 3), (2, 4)),
    "reductions*": (
        lambda x: (ops.sum(x, 0), ops.mean(x), ops.max(x, 1), ops.min(x), ops.prod(x, 2)),
        (2, 3, 4),
    ),
    "product with zeros": (
        lambda x: ops.prod(x * np.array([[0.0, 1, 1], [0, 0, 1]]) + (x - x), 1),
        (2, 3),
    ),
    "cumsum": (lambda x: ops.cumsum(x, 0), (4, 3)),
    "sort": (lambda x: ops.sort(x), (2, 5)),
    "embedding*": (lambda table: table[ROWS], (4, 6)),
    "take": (lambda x: x[:, ROWS], (2, 4, 3)),
    "matmul*": (lambda a, b, c: (a @ b, a @ c.T, b.T @ a[0].T), (2, 3, 5), (5, 4), (6, 5)),
    "batched matmul": (lambda a, b: a @ b, (2, 1, 3, 5), (4, 5, 2)),
    "convolution*": (_convolution(1, 1), (2, 8, 5, 4), (6, 8, 3, 3)),
    "strided convolution*": (_convolution(2, 1), (2, 8, 7, 6), (4, 8, 3, 3)),
    "thin convolution*": (_convolution(2, [(0, 1), (0, 1)]), (1, 3, 8, 8), (2, 3, 3, 3)),
    "pointwise strided convolution*": (_convolution(2, 0), (2, 8, 5, 6), (4, 8, 1, 1)),
    "grouped dilated convolution": (
        _convolution((3, 2), [(4, 1), (0, 2)], 2, 2),
        (2, 4, 7, 8),
        (6, 2, 2, 3),
    ),
    "depthwise convolution*": (_convolution(2, 1, 1, 4), (2, 4, 6, 5), (4, 1, 3, 3)),
    "depth multiplier": (_convolution(1, 0, 1, 2), (2, 2, 6), (6, 1, 3)),
    "deconvolution": (
        lambda x, w: ops.deconvolution(x, w, stride=2, padding=1),
        (2, 3, 4, 3),
        (3, 2, 3, 3),
    ),
    "max pooling*": (lambda x: ops.pooling(x, "max", 3, 2, 1), (2, 4, 7, 6)),
    "average pooling*": (
        lambda x: ops.pooling(x, "average_no_padding", 3, 2, 1, ceil_mode=True),
        (2, 3, 6, 7),
    ),
    "lrn*": (
        lambda x: (ops.lrn(x, 4, alpha=0.5), ops.lrn(x, 3, 2.0, 0.7, 0.6, "within_channel")),
        (2, 6, 3, 4),
    ),
    "batch_norm": (
        lambda x, m, v, s: ops.batch_norm(x, m, v * v + 1, s, m),
        (3, 2, 4),
        (2,),
        (2,),
        (2,),
    ),
    "batch_norm_training*": (
        lambda x, s, b: tuple(ops.batch_norm_training(x, s, b)),
        (3, 5, 2, 3),
        (5,),
        (1, 5, 1, 1),
    ),
    "scale": (lambda x, s: ops.scale(x, s, s), (2, 3, 2, 2), (1, 3, 1, 2)),
    "layer_norm*": (lambda x, s, b: ops.layer_norm(x, s, b), (3, 2, 7), (7,), (7,)),
    "rms_norm": (lambda x, s: ops.rms_norm(x, s), (3, 7), (7,)),
    "softmax*": (lambda x: (ops.softmax(x), ops.log_softmax(x, 0)), (3, 7)),
    "activations*": (
        lambda x: (ops.relu(x), ops.gelu(x), ops.gelu(x, "tanh"), ops.silu(x), ops.softplus(x)),
        (3, 7),
    ),
    "loop*": (_recurrence, (4, 2, 3), (3, 3), (2, 3)),
    "loop that stops early*": (_stopping_early, (3,), (3,)),
    "nested loops*": (_nested_loops, (3,), (3,)),
    "branches*": (_branches, (3,), (3,)),
}

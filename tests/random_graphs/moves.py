"""The steps that a random graph is made of. Each takes the graph, one of its twins and an axis,
and gives a new twin, or None if it does not apply."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from anydnn import ops
from anydnn.graph.leaves import as_value
from anydnn.tensor.layout import Format
from tests.support import convolve, deconvolve

MOVES = []
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
# Large, so that no normalisation magnifies rounding.
EPSILON = 0.25


def move(weight=1, floats=True):
    def register(function):
        def converting(g, x, axis):
            return function(g, g.floats(x) if floats else x, axis)

        converting.__name__ = function.__name__
        MOVES.extend([converting] * weight)
        return function

    return register


def is_fixed(size):
    return isinstance(size, int) and size > 0


def has_length(size):
    return not isinstance(size, int) or size > 0


def both(g, function, *operands, is_exact=False):
    """For what is spelled the same on values and on arrays."""
    value = function(*(x.value for x in operands))
    return g.twin(value, function, *operands, is_exact=is_exact)


def numpy_softmax(a, axis):
    powers = np.exp(a - a.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


def numpy_mean(a, axes):
    return a.sum(axes, keepdims=True) / max(np.prod(np.take(a.shape, axes)), 1)


def normalized(a, axes):
    centred = a - numpy_mean(a, axes)
    return centred / np.sqrt(numpy_mean(centred**2, axes) + EPSILON)


def lead_of_the_greatest(a, axis):
    return a.max(axis, keepdims=True, initial=-1e9) - a


def swapped(a):
    return a.transpose([*range(a.ndim - 2), a.ndim - 1, a.ndim - 2])


@move(2, floats=False)
def transpose(g, x, axis):
    order = g.random.permutation(x.value.ndim).tolist()
    return both(g, lambda a: a.transpose(order), x, is_exact=True)


@move(floats=False)
def merge_axes(g, x, axis):
    def merged(a):
        size = a.shape[axis - 1] * a.shape[axis]
        return a.reshape(*a.shape[: axis - 1], size, *a.shape[axis + 1 :])

    return both(g, merged, x, is_exact=True) if axis else None


@move(floats=False)
def split_axis(g, x, axis):
    size = x.value.shape[axis]
    factor = g.pick([n for n in (1, 2, 3, 4, 8) if n == 1 or (is_fixed(size) and size % n == 0)])

    def split(a):
        return a.reshape(*a.shape[:axis], a.shape[axis] // factor, factor, *a.shape[axis + 1 :])

    return both(g, split, x, is_exact=True)


@move(2, floats=False)
def slice_(g, x, axis):
    part = g.pick([np.s_[1:], np.s_[::2], np.s_[::-1], np.s_[:-1], np.s_[-3:], np.s_[::-3], None])
    return both(g, lambda a: a[(*[slice(None)] * axis, part)], x, is_exact=True)


@move(floats=False)
def pad(g, x, axis):
    widths = [g.pick([(1, 2), (0, 3)]) if a == axis else (0, 0) for a in range(x.value.ndim)]
    size = x.value.shape[axis]
    mode = g.pick(["constant", "edge", "reflect"]) if is_fixed(size) and size > 3 else "constant"
    fill = {"constant_values": 1} if mode == "constant" else {}
    value = ops.pad(x.value, widths, mode, *fill.values())
    return g.twin(value, lambda a: np.pad(a, widths, mode, **fill), x, is_exact=True)


@move(floats=False)
def tile(g, x, axis):
    counts = [2 if a == axis else 1 for a in range(x.value.ndim)]
    return g.twin(ops.tile(x.value, counts), lambda a: np.tile(a, counts), x, is_exact=True)


@move(floats=False)
def reorder(g, x, axis):
    value = ops.reorder(x.value, **g.layout(x.value.ndim))
    return g.twin(value, lambda a: a, x, is_exact=True)


@move(2)
def concatenate(g, x, axis):
    parts = [x, *(g.floats(g.alike(x)) for _ in range(g.pick([1, 1, 2, 5])))]
    value = ops.concatenate([part.value for part in parts], axis)
    return g.twin(value, lambda *arrays: np.concatenate(arrays, axis), *parts, is_exact=True)


@move()
def dense_block(g, x, axis):
    """Each concatenation starts with the one before, and any may be used again."""
    parts = [both(g, lambda a: a * 0.5, x) for _ in range(g.pick([1, 4]))]
    whole, is_nested = x, g.pick([False, True])
    for turn in range(3):
        if not has_length(whole.value.shape[axis]):
            return None
        scale = damping(whole, [axis])  # A mean would be NaN where the axis is empty.
        total = ops.sum(whole.value * scale, axis, True)
        parts.append(g.twin(total, lambda a, s=scale: np.sum(a * s, axis, keepdims=True), whole))
        given = [whole, parts[-1]] if is_nested and turn else parts
        value = ops.concatenate([part.value for part in given], axis)
        whole = g.twin(value, lambda *arrays: np.concatenate(arrays, axis), *given)
        g.offer(whole)
    return both(g, lambda a: a + 1, whole)


def indices_into(g, size, shape):
    dtype = g.pick(["int32", "int64"])

    def draw(shape, random):
        return random.integers(-size, size, shape).astype(dtype)

    if g.random.random() < 0.5:
        return g.input(shape, dtype, draw)
    array = draw(shape, g.random)
    return g.twin(g.topology.constant(array), lambda: array)


@move(floats=False)
def take(g, x, axis):
    if not is_fixed(x.value.shape[axis]):
        return None
    indices = indices_into(g, x.value.shape[axis], g.pick([(4,), (1,), (2, 3), (17,)]))
    value = ops.take(x.value, indices.value, axis)
    return g.twin(value, lambda a, i: np.take(a, i, axis), x, indices, is_exact=True)


@move()
def scatter_add(g, x, axis):
    if not all(map(is_fixed, x.value.shape)):
        return None
    indices, updates = indices_into(g, x.value.shape[axis], x.value.shape), g.floats(g.alike(x))

    def added(a, i, u):
        at, a = list(np.indices(a.shape)), a.copy()
        at[axis] = i
        np.add.at(a, tuple(at), u)
        return a

    value = ops.scatter(x.value, indices.value, updates.value, axis, "add")
    return g.twin(value, added, x, indices, updates)


def with_a_slice_of(g, x, other, axis):
    """x with the start of another like it at some place, which may come from data."""
    size = x.value.shape[axis]
    length = int(g.random.integers(1, size + 1))
    start, head = indices_into(g, size - length + 1, ()), (*[slice(None)] * axis, slice(length))
    first = both(g, lambda i: i % (size - length + 1), start)

    def updated(a, b, i):
        a = a.copy()
        a[(*head[:-1], slice(i, i + length))] = b[head]
        return a

    value = ops.update_slice(x.value, other.value[head], first.value, axis)
    return g.twin(value, updated, x, other, first, is_exact=True)


@move(2)
def update_slice(g, x, axis):
    """In x itself, or in a variable, whose next value that may then be."""
    if not is_fixed(x.value.shape[axis]):
        return None
    if not all(map(is_fixed, x.value.shape)) or g.random.random() < 0.3:
        return with_a_slice_of(g, x, g.floats(g.alike(x)), axis)
    held = g.weights(*x.value.shape)
    g.next_states[held] = with_a_slice_of(g, held, g.pick([x, x, held]), axis)
    return both(g, lambda a, b: a * 0.5 + b * 0.5, x, g.pick([held, g.next_states[held]]))


@move()
def append(g, x, axis):
    """To an input. As an output, that grows in place if the axis varies."""
    first = g.results[0]
    if str(x.value.shape) != str(first.value.shape):
        return None
    varying = [n for n, size in enumerate(x.value.shape) if not isinstance(size, int)]
    axis = g.pick(varying or [axis])
    value = ops.concatenate([first.value, x.value], axis)
    return g.twin(value, lambda *arrays: np.concatenate(arrays, axis), first, x, is_exact=True)


@move(floats=False)
def compress(g, x, axis):
    """Its size comes from data."""
    if not is_fixed(size := x.value.shape[axis]):
        return None
    mask = g.input((size,), "bool", lambda shape, random: random.random(shape) < 0.6)
    value = ops.compress(mask.value, x.value, axis)
    return g.twin(value, lambda a, m: np.compress(m, a, axis), x, mask, is_exact=True)


@move(2)
def smooth(g, x, axis):
    erf = np.vectorize(math.erf, otypes=[float])
    ours, theirs = g.pick(
        [
            (ops.tanh, np.tanh),
            (ops.sin, np.sin),
            (ops.sigmoid, lambda a: 0.5 + np.tanh(a / 2) / 2),
            (ops.softplus, lambda a: np.logaddexp(a, 0)),
            (ops.gelu, lambda a: a * (1 + erf(a / 2**0.5)) / 2),
            (lambda v: ops.rsqrt(v * v + 1), lambda a: (a * a + 1) ** -0.5),
        ]
    )
    return g.twin(ours(x.value), theirs, x)


@move(2)
def bend(g, x, axis):
    ours, theirs = g.pick([(ops.relu, lambda a: np.maximum(a, 0)), (abs, abs)])

    def bent(a):
        g.keep_clear_of_bend(x, a)
        return theirs(a)

    return g.twin(ours(x.value), bent, x, is_exact=True) if g.may_bend(x) else None


@move(3)
def binary(g, x, axis):
    is_new = str(x.value.shape) == str(g.results[0].value.shape) and g.random.random() < 0.5
    other = g.input(g.recipe.shape) if is_new else g.floats(g.alike(x))
    forms = [lambda a, b: a + b, lambda a, b: a * b * 0.5, lambda a, b: a / (b * b + 1)]
    return both(g, g.pick(forms), x, other)


@move(2)
def bias(g, x, axis):
    if not is_fixed(size := x.value.shape[axis]):
        return None
    scale, shift = (g.weights(size, *[1] * (x.value.ndim - 1 - axis), scale=0.5) for _ in "ab")
    return both(g, lambda a, s, b: a * s + b, x, scale, shift)


@move()
def state(g, x, axis):
    """A variable as large as x, which may be updated with anything of that shape."""
    if not all(map(is_fixed, x.value.shape)):
        return None
    order = [slice(None, None, g.pick([1, 1, -1])) for _ in x.value.shape]
    return both(g, lambda a, v: a * 0.5 + v[tuple(order)] * 0.5, x, g.weights(*x.value.shape))


def above_a_threshold(g, x):
    def is_above(a):
        g.keep_clear(x, a - 0.3125)
        return a > 0.3125

    return g.twin(x.value > 0.3125, is_above, x)


@move()
def select(g, x, axis):
    if not g.may_jump(x):
        return None
    mask, other = above_a_threshold(g, x), g.floats(g.alike(x))
    value = ops.where(mask.value, x.value, -other.value)
    return g.twin(value, lambda m, a, b: np.where(m, a, -b), mask, x, other, is_exact=True)


@move()
def compare(g, x, axis):
    return above_a_threshold(g, x) if g.may_jump(x) else None


def as_integers(g, x):
    dtype = np.dtype(g.pick(INTEGERS))
    lowest = -5 if dtype.kind == "i" else 0
    if not x.is_exact:
        return None
    value = ops.cast(ops.clip(x.value * 2, lowest, 9), dtype)
    return g.twin(value, lambda a: np.nan_to_num(np.clip(a * 2, lowest, 9)).astype(dtype), x)


@move(2, floats=False)
def integer_arithmetic(g, x, axis):
    if x.value.dtype.kind not in "iu" and not (x := as_integers(g, g.floats(x))):
        return None
    forms = [lambda a: (a * a + a) % 7, lambda a: a // 3 + a % 2, lambda a: (a ^ 5) >> 1]
    return both(g, g.pick(forms), x)


@move(floats=False)
def argmax(g, x, axis):
    if not (x.is_exact and is_fixed(x.value.shape[axis])):
        return None
    value = ops.argmax(x.value, axis, keepdims=True) % 9
    return g.twin(value, lambda a: a.argmax(axis, keepdims=True) % 9, x)


@move(floats=False)
def sort(g, x, axis):
    if x.value.dtype.kind == "b" or (g.recipe.has_gradient and not x.is_exact):
        return None
    return g.twin(ops.sort(x.value, axis), lambda a: np.sort(a, axis), x, is_exact=True)


def some_axes(g, x, axis):
    return tuple(a for a in range(x.value.ndim) if a == axis or g.random.random() < 0.3)


def damping(x, axes):
    """Keeps a sum near 1, also of terms that all have one sign."""
    sizes = [x.value.shape[axis] for axis in axes]
    return 1 / max(math.prod(size if isinstance(size, int) else 8 for size in sizes), 1) ** 0.75


@move(2)
def sum_(g, x, axis):
    axes, keep = some_axes(g, x, axis), g.pick([True, False])
    scale = damping(x, axes)
    value = ops.sum(x.value * scale, axes, keep)
    return g.twin(value, lambda a: np.sum(a * scale, axes, keepdims=keep), x)


@move()
def centre(g, x, axis):
    axes = some_axes(g, x, axis)
    value = x.value - ops.mean(x.value, axes, True)
    return g.twin(value, lambda a: a - numpy_mean(a, axes), x)


@move()
def maximum(g, x, axis):
    if not (g.may_bend(x) and is_fixed(x.value.shape[axis])):
        return None

    def greatest(a):
        g.keep_clear_of_bend(x, lead_of_the_greatest(a, axis))
        return a.max(axis, keepdims=True)

    return g.twin(ops.max(x.value, axis, True), greatest, x, is_exact=True)


@move()
def cumsum(g, x, axis):
    scale = damping(x, [axis])
    return g.twin(ops.cumsum(x.value * scale, axis), lambda a: np.cumsum(a * scale, axis), x)


@move()
def softmax(g, x, axis):
    return g.twin(ops.softmax(x.value, axis), lambda a: numpy_softmax(a, axis), x)


@move()
def layer_norm(g, x, axis):
    axes = some_axes(g, x, axis)
    value = ops.layer_norm(x.value, axis=axes, epsilon=EPSILON)
    return g.twin(value, lambda a: normalized(a, axes), x)


@move()
def spelled_norm(g, x, axis):
    """On numbers whose squares float16 cannot hold."""
    axes = some_axes(g, x, axis)
    large = x.value * 1024
    value = large / ops.sqrt(ops.mean(large * large, axes, True) + EPSILON * 2**20)
    return g.twin(value, lambda a: a / np.sqrt(numpy_mean(a * a, axes) + EPSILON), x)


def positions_along(g, x, axis):
    """Too large for 16 bits, and of a shape that broadcasts with x."""
    size, first = x.value.shape[axis], g.pick([3000, 70_000])
    ids = g.input(
        (size if is_fixed(size) else 1, *[1] * (x.value.ndim - 1 - axis)),
        "int64",
        lambda shape, random: first + random.integers(500, size=shape),
    )
    return ids, ops.cast(ids.value, g.dtype)


@move()
def rotate(g, x, axis):
    ids, positions = positions_along(g, x, axis)
    rate = g.pick([1, 0.75, 0.125])
    # Under a forced kernel, every product is in 16 bits.
    if g.recipe.splits or g.random.random() < 0.5:
        angles = positions * rate
    else:
        angles = (positions[..., None] @ np.full((1, 1), rate, g.dtype))[..., 0]
    return g.twin(x.value * ops.cos(angles), lambda a, i: a * np.cos(i * rate), x, ids)


@move()
def look_up_at_a_coordinate(g, x, axis):
    ids, positions = positions_along(g, x, axis)
    table = g.weights(7, scale=0.5)
    value = x.value + ops.take(table.value, ops.cast(ops.floor(positions * 0.5), "int64") % 7, 0)
    return g.twin(value, lambda a, i, t: a + t[i // 2 % 7], x, ids, table)


@move()
def size_as_data(g, x, axis):
    """By way of numbers that 32 bits cannot hold."""
    factor = g.pick([16_000, -1_000_003])
    size = as_value(x.value.shape[axis]).astype("int64")
    shift = ops.cast((size * factor * 700_001 // 3 - size) % 5, g.dtype) * 0.25

    def shifted(a):
        n = a.shape[axis]
        return a + (n * factor * 700_001 // 3 - n) % 5 * 0.25

    return g.twin(x.value + shift, shifted, x)


@move()
def batch_norm(g, x, axis):
    if x.value.ndim < 2 or not is_fixed(x.value.shape[1]):
        return None
    scale, shift = (g.weights(x.value.shape[1], scale=0.5) for _ in "ab")
    axes, per_feature = (0, *range(2, x.value.ndim)), (-1, *[1] * (x.value.ndim - 2))
    return g.twin(
        ops.batch_norm_training(x.value, scale.value, shift.value, EPSILON).output,
        lambda a, s, b: normalized(a, axes) * s.reshape(per_feature) + b.reshape(per_feature),
        *(x, scale, shift),
    )


@move()
def lrn(g, x, axis):
    if x.value.ndim != 4:
        return None

    def formula(a):
        squares = np.pad(a * a, [(0, 0), (1, 1), (0, 0), (0, 0)])
        return a * (1 + (squares[:, :-2] + squares[:, 1:-1] + squares[:, 2:]) / 6) ** -0.75

    return g.twin(ops.lrn(x.value, 3, alpha=0.5), formula, x)


@move(3)
def dense(g, x, axis):
    if not is_fixed(depth := x.value.shape[-1]):
        return None
    columns, scale = g.pick([1, 3, 16, 40, 72]), depth**-0.5
    if g.random.random() < 0.5:
        return both(g, lambda a, w: a @ w, x, g.weights(depth, columns, scale=scale))
    return both(g, lambda a, w: a @ swapped(w), x, g.weights(columns, depth, scale=scale))


@move(2)
def product(g, x, axis):
    summed = g.pick([-1, -2])
    if x.value.ndim < 2:
        return None
    scale = damping(x, [summed])

    def multiplied(a, b):
        return (a @ swapped(b) if summed == -1 else swapped(a) @ b) * scale

    sizes = [size if isinstance(size, int) else 33 for size in x.value.shape]
    is_small = math.prod(sizes) * sizes[-3 - summed] <= 2**22
    return both(g, multiplied, x, g.floats(g.alike(x))) if is_small else None


@move()
def attention(g, x, axis):
    shape = x.value.shape
    if len(shape) < 2 or not is_fixed(shape[-1]) or (is_fixed(shape[-2]) and shape[-2] > 300):
        return None
    keys, values, scale = g.floats(g.alike(x)), g.floats(g.alike(x)), 0.5 / shape[-1]
    return g.twin(
        ops.softmax(x.value @ swapped(keys.value) * scale, -1) @ values.value,
        lambda q, k, v: numpy_softmax(q @ swapped(k) * scale, -1) @ v,
        *(x, keys, values),
    )


@move(4)
def convolution(g, x, axis, is_plain=False):
    shape = x.value.shape
    if len(shape) < 3 or not is_fixed(shape[1]) or shape[1] > 130:
        return None
    rank, groups = len(shape) - 2, g.pick([1, 1, 1, shape[1], math.gcd(shape[1], 2)])
    taps, stride, dilation = (
        [g.pick(ns) for _ in range(rank)] for ns in ([1, 3, 3, 2], [1, 1, 2], [1, 1, 2])
    )
    if is_plain:
        taps, stride, dilation, groups = [3] * rank, [1] * rank, [1] * rank, 1
    reaches = [(k - 1) * d for k, d in zip(taps, dilation, strict=True)]
    padding = [(reach // 2 + g.pick([0, 1]), reach - reach // 2) for reach in reaches]
    features, depth = groups * g.pick([3, 8, 24] if groups < 3 else [1, 1, 2]), shape[1] // groups
    weights = g.weights(features, depth, *taps, scale=(depth * math.prod(taps)) ** -0.5)
    geometry = stride, padding, dilation, groups
    if not all(map(has_length, shape[2:])):
        return None

    def formula(a, w):
        g.needs(all(a.shape[2:]))
        return convolve(a, w, *geometry)

    return g.twin(ops.convolution(x.value, weights.value, None, *geometry), formula, x, weights)


@move(2)
def plain_convolution(g, x, axis):
    return convolution(g, x, axis, is_plain=True)


@move(2)
def deconvolution(g, x, axis):
    shape = x.value.shape
    if len(shape) < 3 or not is_fixed(shape[1]) or shape[1] > 130:
        return None
    if not all(map(has_length, shape[2:])):
        return None
    stride, dilation = ([g.pick(ns) for _ in shape[2:]] for ns in ([1, 2, 2, 3], [1, 1, 1, 2]))
    taps = [g.pick([1, 2, 3, 4]) for _ in shape[2:]]
    padding = [(g.pick([0, 1]) if k > 1 else 0, g.pick([0, 1]) if k > 2 else 0) for k in taps]
    weights = g.weights(shape[1], g.pick([1, 3, 8]), *taps, scale=(4 * shape[1]) ** -0.5)
    geometry = stride, padding, dilation

    def formula(a, w):
        g.needs(all(a.shape[2:]))
        return deconvolve(a, w, *geometry)

    return g.twin(ops.deconvolution(x.value, weights.value, None, *geometry), formula, x, weights)


@move(2)
def group_norm(g, x, axis):
    """As exporters spell it, on features that lie innermost."""
    shape = x.value.shape
    if len(shape) < 3 or not is_fixed(shape[1]) or not all(map(has_length, shape)):
        return None
    groups = math.gcd(shape[1], g.pick([1, 2, 4]))

    def formula(a):
        g.needs(a.size)
        rows = a.reshape(len(a), groups, -1)
        centred = rows - rows.mean(2, keepdims=True)
        return (centred / np.sqrt((centred**2).mean(2, keepdims=True) + EPSILON)).reshape(a.shape)

    images = ops.reorder(x.value, Format.channels_last(len(shape)))
    rows = images.reshape(shape[0], groups, shape[1] // groups * math.prod(shape[2:]))
    return g.twin(ops.layer_norm(rows, epsilon=EPSILON).reshape(shape), formula, x)


@move(2)
def pooling(g, x, axis):
    rank, mode = x.value.ndim - 2, g.pick(["max", "average"])
    size, stride = g.pick([2, 3]), g.pick([1, 2])
    if rank < 1 or not all(map(has_length, x.value.shape[2:])):
        return None

    def pooled(a):
        g.needs(all(a.shape[2:]))
        fill = -np.inf if mode == "max" else 0
        a = np.pad(a, [(0, 0)] * 2 + [(1, 1)] * rank, constant_values=fill)
        windows = sliding_window_view(a, [size] * rank, range(2, a.ndim))
        windows = windows[:, :, *[slice(None, None, stride)] * rank]
        windows = windows.reshape(*windows.shape[: a.ndim], size**rank)
        if mode == "max":
            g.keep_clear_of_bend(x, lead_of_the_greatest(windows, -1))
        return windows.max(-1) if mode == "max" else windows.mean(-1)

    value = ops.pooling(x.value, mode, size, stride, 1)
    return g.twin(value, pooled, x, is_exact=mode == "max") if g.may_bend(x) else None


@move()
def loop(g, x, axis):
    other, count = g.floats(g.alike(x)), g.pick([1, 2, 3])
    reverse = (*[slice(None)] * axis, slice(None, None, g.pick([1, -1])))

    def repeated(a, b):
        for _ in range(count):
            a = np.tanh(a[reverse] + b) * 0.5
        return a

    def body(step, carried):
        return [ops.tanh(carried[reverse] + other.value) * 0.5], []

    return g.twin(ops.loop(count, body, [x.value])[0][0], repeated, x, other)


@move()
def branch(g, x, axis):
    other = g.floats(g.alike(x))
    flag = g.input((), "bool", lambda shape, random: np.array(random.random() < 0.5))
    (value,) = ops.cond(flag.value, lambda: ops.sin(x.value), lambda: x.value * other.value * 0.5)
    return g.twin(value, lambda f, a, b: np.sin(a) if f else a * b * 0.5, flag, x, other)

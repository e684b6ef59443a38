"""What clDNN's primitives compute, as plain loops that share no code with the product."""

import math
from fractions import Fraction
from itertools import product

import numpy as np

from tests.support import convolve


def logistic(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def channels(vector):
    return np.reshape(vector, (-1, 1, 1))


# Each function with its derivative, both for x between 0 and 1 or for any x.
ACTIVATIONS = {
    "none": (lambda x: x, np.ones_like),
    "logistic": (logistic, lambda x: np.exp(-x) / (1 + np.exp(-x)) ** 2),
    "hyperbolic_tan": (np.tanh, lambda x: np.cosh(x) ** -2),
    "relu": (lambda x: x * (x > 0), lambda x: 1.0 * (x > 0)),
    "relu_negative_slope": (
        lambda x, a: np.maximum(x, 0) + a * np.minimum(x, 0),
        lambda x, a: np.where(x > 0, 1, a),
    ),
    "clamp": (np.clip, lambda x, a, b: 1.0 * ((a < x) & (x < b))),
    "softrelu": (lambda x: np.log(1 + np.exp(x)), logistic),
    "abs": (np.abs, np.sign),
    "linear": (lambda x, a, b: a * x + b, lambda x, a, b: a + 0 * x),
    "square": (np.square, lambda x: 2 * x),
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "elu": (
        lambda x, a: np.maximum(x, 0) + a * (np.exp(np.minimum(x, 0)) - 1),
        lambda x, a: np.where(x > 0, 1, a * np.exp(x)),
    ),
    "sin": (np.sin, np.cos),
    "asin": (np.arcsin, lambda x: (1 - x * x) ** -0.5),
    "sinh": (np.sinh, np.cosh),
    "cos": (np.cos, lambda x: -np.sin(x)),
    "acos": (np.arccos, lambda x: -((1 - x * x) ** -0.5)),
    "cosh": (np.cosh, np.sinh),
    "log": (np.log, lambda x: 1 / x),
    "log2": (np.log2, lambda x: 1 / (x * math.log(2))),
    "exp": (np.exp, np.exp),
}


def deconvolution(x, weights, stride, lower, size, dilation=(1, 1), groups=1):
    """Adds each pixel's weighted window into a result of the given size."""
    depth, width = x.shape[1] // groups, weights.shape[1]
    y = np.zeros((len(x), groups * width, *size))
    for f, i, j, p, q in np.ndindex(*x.shape[1:], *weights.shape[2:]):
        row = i * stride[0] + p * dilation[0] - lower[0]
        column = j * stride[1] + q * dilation[1] - lower[1]
        if 0 <= row < size[0] and 0 <= column < size[1]:
            own = slice(f // depth * width, (f // depth + 1) * width)
            y[:, own, row, column] += np.outer(x[:, f, i, j], weights[f, :, p, q])
    return y


def convolution_grad_weights(grad, x, shape, *geometry):
    """A convolution is linear in each weight, so a lone one reveals its gradient."""
    found = np.zeros(shape)
    for at in np.ndindex(shape):
        lone = np.zeros(shape)
        lone[at] = 1
        found[at] = np.sum(convolve(x, lone, *geometry) * grad)
    return found, grad.sum((0, 2, 3))


def windows(extents, size, stride, padding, counts):
    """Each window's position, its box within the data, and its area within the padded data."""
    for at in np.ndindex(*counts):
        starts = [i * s - p for i, s, p in zip(at, stride, padding, strict=True)]
        ends = [
            min(a + k, n + p) for a, k, n, p in zip(starts, size, extents, padding, strict=True)
        ]
        box = [slice(max(a, 0), b) for a, b in zip(starts, ends, strict=True)]
        yield (..., *at), (..., *box), (ends[0] - starts[0]) * (ends[1] - starts[1])


def pooling(x, mode, size, stride, padding, counts):
    y, places = np.zeros((*x.shape[:2], *counts)), np.zeros((*x.shape[:2], *counts), int)
    numbers = np.arange(x.size).reshape(x.shape)
    for at, box, area in windows(x.shape[2:], size, stride, padding, counts):
        seen, seen_at = (a[box].reshape(*x.shape[:2], -1) for a in (x, numbers))
        y[at] = {"average": seen.sum(2) / area, "average_no_padding": seen.mean(2)}.get(
            mode, seen.max(2)
        )
        places[at] = np.take_along_axis(seen_at, seen.argmax(2)[..., None], 2)[..., 0]
    return (y, places) if mode == "max_with_argmax" else y


def max_unpooling(x, indices, extents, adds=False):
    y = np.zeros((*x.shape[:2], *extents))
    for value, index in zip(x.flat, indices.flat, strict=True):
        y.flat[index] = value + adds * y.flat[index]
    return y


def average_unpooling(x, size, stride, padding, extents, counts_padding=True):
    y = np.zeros((*x.shape[:2], *extents))
    for at, box, area in windows(extents, size, stride, padding, x.shape[2:]):
        y[box] += x[at][..., None, None] / (area if counts_padding else y[box][0, 0].size)
    return y


def bilinear_upsampling(x, scale):
    """Caffe's way: a deconvolution of each feature with a triangle."""
    taps = 2 * scale - scale % 2
    triangle = 1 - abs(np.arange(taps) - (taps - 1) / 2) / scale
    weights = np.tile(np.outer(triangle, triangle), (x.shape[1], 1, 1, 1))
    size = [n * scale for n in x.shape[2:]]
    return deconvolution(x, weights, [scale] * 2, [scale // 2] * 2, size, groups=x.shape[1])


def lrn(x, size, k, alpha, beta, axes):
    sums = np.zeros(x.shape)
    for at in np.ndindex(x.shape):
        box = [
            slice(max(i - (size - 1) // 2, 0), i + size // 2 + 1) if axis in axes else i
            for axis, i in enumerate(at)
        ]
        sums[at] = np.sum(x[tuple(box)] ** 2)
    return x * (k + alpha / size ** len(axes) * sums) ** -beta


def standardized(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def batch_norm_grad(grad, normalized, inv_variance):
    n = grad[:, 0].size
    dbeta, dgamma = (channels(term.sum((0, 2, 3))) for term in (grad, grad * normalized))
    return channels(inv_variance) * (grad - dbeta / n - normalized * dgamma / n)


def adam(var, grad, m, v, step, lr):
    m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
    rate = lr * math.sqrt(1 - 0.999**step) / (1 - 0.9**step)
    return var - rate * m / (np.sqrt(v) + 1e-8), m, v


def lstm_step(sums, c, peepholes=None, order="iofz", clip=np.inf, couples=False, functions=None):
    f, g, h = functions or (logistic, np.tanh, np.tanh)
    raw = dict(zip(order, np.split(sums, 4, -1), strict=True))
    peepholes = np.zeros(3 * c.shape[-1]) if peepholes is None else peepholes
    peep = dict(zip(order.replace("z", ""), np.split(peepholes, 3), strict=True))
    i, forget = (f(np.clip(raw[gate] + peep[gate] * c, -clip, clip)) for gate in "if")
    c = (1 - i if couples else forget) * c + i * g(np.clip(raw["z"], -clip, clip))
    return f(np.clip(raw["o"] + peep["o"] * c, -clip, clip)) * h(c), c


def lstm(x, w, r, b=None, h0=None, c0=None, peepholes=None, lengths=None, reverse=False, **cell):
    """One sample, one direction and one step at a time."""
    (batch, steps), (ways, _, units) = x.shape[:2], r.shape
    sequence = np.zeros((batch, steps, ways, units))
    hidden, cells = (np.zeros((batch, ways, units)) + (0 if s is None else s) for s in (h0, c0))
    for at in np.ndindex(batch, ways):
        sample, way = at
        times = range(steps if lengths is None else lengths[sample])
        for t in times[::-1] if way or reverse else times:
            given = x[sample, t] if x.ndim == 3 else x[sample, t, way % x.shape[2]]
            sums = w[way] @ given + r[way] @ hidden[at] + (0 if b is None else b[way])
            own = None if peepholes is None else peepholes[way]
            hidden[at], cells[at] = lstm_step(sums, cells[at], own, **cell)
            sequence[sample, t, way] = hidden[at]
    return sequence, hidden, cells


def prior_box(cells, image, boxes, variances, step=None, offset=0.5, clip=False):
    """`boxes` lists the width and height of each of a cell's priors."""
    step = step or (image[0] / cells[0], image[1] / cells[1])
    corners = []
    for i, j, (width, height) in product(range(cells[0]), range(cells[1]), boxes):
        x, y = (j + offset) * step[1], (i + offset) * step[0]
        corners += [(x - width / 2) / image[1], (y - height / 2) / image[0]]
        corners += [(x + width / 2) / image[1], (y + height / 2) / image[0]]
    corners = np.clip(corners, 0, 1) if clip else corners
    return np.array([[corners, np.resize(variances, len(corners))]])


def overlap(a, b, extra=0):
    width, height = (min(a[n + 2], b[n + 2]) - max(a[n], b[n]) + extra for n in (0, 1))
    if width <= 0 or height <= 0:
        return 0
    areas = sum((x[2] - x[0] + extra) * (x[3] - x[1] + extra) for x in (a, b))
    return width * height / (areas - width * height)


def suppressed(scored, threshold, most=None, eta=1, extra=0):
    """The survivors among the best (score, box) pairs."""
    kept = []
    for score, box in sorted(scored, key=lambda pair: -pair[0])[:most]:
        if all(overlap(box, other, extra) <= threshold for _, other in kept):
            kept.append((score, box))
            threshold *= eta if threshold > 0.5 else 1
    return kept


def decoded(prior, d, code_type):
    x0, y0, x1, y1 = prior
    width, height = x1 - x0, y1 - y0
    if code_type == "corner":
        return prior + d
    if code_type == "corner_size":
        return prior + d * [width, height, width, height]
    x, y = (x0 + x1) / 2 + d[0] * width, (y0 + y1) / 2 + d[1] * height
    width, height = width * math.exp(d[2]), height * math.exp(d[3])
    return np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2])


def detection_output(
    locations, confidences, priors, num_classes, keep_top_k, share_location=True, background=0,
    nms_threshold=0.3, top_k=None, eta=1, code_type="corner", variance_in_target=False,
    confidence_threshold=-np.inf, prior_size=4, prior_offset=0, image_size=(1, 1),
    decrease_label_id=False, clip=False,
):  # fmt: skip
    table = priors.reshape(priors.shape[1], -1, prior_size)[..., prior_offset : prior_offset + 4]
    corners, n, rows = table[0] / np.tile(image_size[::-1], 2), table.shape[1], []
    variances = np.ones((n, 4)) if variance_in_target else table[1]
    for image, (moves, scores) in enumerate(zip(locations, confidences, strict=True)):
        moves, scores, found = moves.reshape(n, -1, 4), scores.reshape(n, num_classes), []
        for label in set(range(num_classes)) - {background}:
            own = moves[:, 0 if share_location else label] * variances
            boxes = [decoded(*pair, code_type) for pair in zip(corners, own, strict=True)]
            scored = zip(scores[:, label], np.clip(boxes, 0, 1) if clip else boxes, strict=True)
            scored = [pair for pair in scored if pair[0] > confidence_threshold]
            kept = suppressed(scored, nms_threshold, top_k, eta)
            found += [(image, label - decrease_label_id, score, *box) for score, box in kept]
        rows += sorted(sorted(found, key=lambda row: -row[2])[:keep_top_k], key=lambda row: row[1])
    return np.array(
        rows + [(-1, 0, 0, 0, 0, 0, 0)] * (len(locations) * keep_top_k - len(rows)), float
    )


def proposal(scores, deltas, images, anchors, pre, post, threshold, least, tensorflow=False):
    """`images` has (height, width, scale y, scale x). TensorFlow's boxes have y first."""
    rows, extra = [], 0 if tensorflow else 1
    for image, facts in enumerate(images):
        order = slice(None, None, 1 if tensorflow else -1)
        limits, scales, scored = np.tile(facts[:2][order], 2), np.array(facts[2:][order]), []
        for i, j, a in np.ndindex(*scores.shape[2:], len(anchors)):
            anchor = anchors[a] + np.tile((i, j)[order], 2) * 16
            anchor = np.clip(anchor, 0, limits) if tensorflow else anchor
            d = deltas[image, 4 * a : 4 * a + 4, i, j] / ([10, 10, 5, 5] if tensorflow else 1)
            box = decoded(np.add(anchor, [0, 0, extra, extra]), d, "center_size")
            box = np.clip(box, 0, limits - extra)
            if all(box[2:] - box[:2] + extra >= least * scales):
                scored.append((scores[image, len(anchors) + a, i, j], box))
        kept = [(image, *box) for _, box in suppressed(scored, threshold, pre, extra=extra)[:post]]
        rows += kept + [(-1, 0, 0, 0, 0)] * (post - len(kept))
    return np.array(rows, float)


def between_pixels(image, y, x):
    """Bilinear, at shares of the distance between the outer pixels' centres."""
    if not (-1e-12 <= y <= 1 + 1e-12 and -1e-12 <= x <= 1 + 1e-12):
        return np.zeros(len(image))
    rows, columns = (
        np.maximum(1 - abs(np.arange(n) - at * (n - 1)), 0)
        for n, at in zip(image.shape[1:], (y, x), strict=True)
    )
    return rows @ image @ columns


def cropped_and_resized(image, y0, x0, y1, x1, size):
    ys, xs = (
        np.linspace(a, b, n) if n > 1 else [(a + b) / 2]
        for a, b, n in zip((y0, x0), (y1, x1), size, strict=True)
    )
    return np.moveaxis([[between_pixels(image, y, x) for x in xs] for y in ys], 2, 0)


def roi_pooling(x, rois, size, mode, scale=1, groups=0):
    def rounded(number):
        return int(math.copysign(math.floor(abs(number) + 0.5), number))

    def span(low, high, i, n):
        if groups:
            start = rounded(low) * Fraction(scale)
            length = max((rounded(high) + 1) * Fraction(scale) - start, Fraction(1, 10))
        else:
            start = rounded(low * scale)
            length = Fraction(max(rounded(high * scale) - start + 1, 1))
        edges = math.floor(start + i * length / n), math.ceil(start + (i + 1) * length / n)
        return slice(*(max(edge, 0) for edge in edges))

    g = max(groups, 1)
    y = np.zeros((len(rois), x.shape[1] // g**2, *size))
    for (r, (image, x0, y0, x1, y1)), (i, j) in product(enumerate(rois), np.ndindex(size)):
        own = x[int(image), (i * g // size[0]) * g + j * g // size[1] :: g**2]
        seen = own[:, span(y0, y1, i, size[0]), span(x0, x1, j, size[1])]
        if image >= 0 and mode == "bilinear":
            y[r, :, i, j] = cropped_and_resized(own, y0, x0, y1, x1, size)[:, i, j]
        elif image >= 0 and seen.size:
            y[r, :, i, j] = seen.max((1, 2)) if mode == "max" else seen.mean((1, 2))
    return y


def pyramid_roi_align(boxes, levels, image_sizes, size):
    crops = []
    for image, n in np.ndindex(boxes.shape[:2]):
        y0, x0, y1, x1 = boxes[image, n]
        side = math.sqrt((y1 - y0) * (x1 - x0) * math.prod(image_sizes[image]))
        level = min(max(4 + round(math.log2(side / 224)), 2), 5)
        crops.append(cropped_and_resized(levels[level - 2][image], y0, x0, y1, x1, size))
    return np.array(crops)


def region_yolo(x, classes, do_softmax):
    y = logistic(x)
    for first in range(0, x.shape[1], 5 + classes):
        y[:, first + 2 : first + 4] = x[:, first + 2 : first + 4]
        if do_softmax:
            y[:, first + 5 : first + 5 + classes] = softmax(
                x[:, first + 5 : first + 5 + classes], 1
            )
    return y.reshape(len(x), -1) if do_softmax else y


def reorg_yolo(x, s):
    batch, features, rows, columns = x.shape
    y, source = np.zeros(x.shape), x.reshape(batch, features // s**2, rows * s, columns * s)
    for f, i, j in np.ndindex(x.shape[1:]):
        offset, kept = divmod(f, features // s**2)
        y[:, f, i, j] = source[:, kept, i * s + offset // s, j * s + offset % s]
    return y.reshape(batch, features * s**2, rows // s, columns // s)

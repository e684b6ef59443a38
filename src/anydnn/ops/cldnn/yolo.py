"""Darknet's layers for YOLO."""

from __future__ import annotations

from anydnn.errors import ShapeError
from anydnn.graph.node import Value
from anydnn.graph.primitive import primitive
from anydnn.ops.activations import sigmoid
from anydnn.ops.choices import check_counts, is_size
from anydnn.ops.normalization import softmax
from anydnn.ops.shapes import concatenate, flatten, split


@primitive
def region_yolo(x: Value, classes: int, coords: int = 4, do_softmax: bool = True) -> Value:
    """The activations of a YOLO head, whose features are coords + 1 + classes for each anchor.

    The first two coordinates and the objectness get the logistic function. The classes get a
    softmax, and the result is flattened to (batch, ...), as in YOLOv2. Without `do_softmax` they
    get the logistic function and the shape stays, as in YOLOv3.
    """
    check_counts(classes=classes)
    if not is_size(coords, 2):
        raise ShapeError(f"coords must be an integer from 2, got {coords!r}")
    entries = coords + 1 + classes
    if x.ndim < 3 or x.shape[1] % entries != 0:
        raise ShapeError(f"the input must be (batch, anchors * {entries}, y, x), got {x.shape}")
    by_anchor = x.reshape(x.shape[0], x.shape[1] // entries, entries, *x.shape[2:])
    center, extent, objectness, kinds = split(by_anchor, [2, coords, coords + 1], 2)
    kinds = softmax(kinds, 2) if do_softmax else sigmoid(kinds)
    y = concatenate([sigmoid(center), extent, sigmoid(objectness), kinds], 2)
    return flatten(y, 1) if do_softmax else y.reshape(x.shape)


@primitive
def reorg_yolo(x: Value, stride: int) -> Value:
    """Darknet's reorg, to (batch, features * stride², y / stride, x / stride).

    Its order of elements, which YOLOv2's weights expect, is not that of a space-to-depth.
    """
    check_counts(stride=stride)
    divisors = (stride**2, stride, stride)
    if x.ndim != 4 or any(n % d != 0 for n, d in zip(x.shape[1:], divisors, strict=True)):
        raise ShapeError(f"features, y and x must be multiples of {divisors}, got {x.shape}")
    batch, features, rows, columns = x.shape
    blocks = x.reshape(batch, features // stride**2, rows, stride, columns, stride)
    return blocks.transpose(0, 3, 5, 1, 2, 4).reshape(
        batch, features * stride**2, rows // stride, columns // stride
    )

"""Linear models and support vector machines."""

from __future__ import annotations

import math
from itertools import combinations

import numpy as np

from anydnn import ops
from anydnn.errors import ModelError
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.onnx.importing.converters.ml.scores import (
    LARGEST_TABLE,
    as_rows,
    floats,
    for_both_classes,
    listed,
    picked,
    transformed,
)
from anydnn.onnx.importing.items import Tensor
from anydnn.onnx.importing.parameters import Floats, Ints
from anydnn.onnx.reading import limits
from anydnn.onnx.registry import ML, choose, converts
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array

# LIBSVM's constants for probabilities.
_LEAST_PROBABILITY, _TOLERANCE, _MOST_SWEEPS = 1e-7, 0.005, 100


def _affine(x: Value, coefficients: Floats, intercepts: Array) -> Value:
    x = as_rows(x).astype(dtypes.float32)
    matrix = floats("coefficients", coefficients, len(intercepts), int(x.shape[1]))
    return x @ constant(matrix).T + constant(intercepts)


@converts("LinearRegressor", domain=ML)
def linear_regressor(
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats | None = None,
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    limits.check(targets, len(coefficients), "the number of targets")
    offsets = floats("intercepts", intercepts or [0] * targets, targets)
    return transformed(_affine(x, coefficients, offsets), post_transform)


@converts("LinearClassifier", domain=ML)
def linear_classifier(
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats | None = None,
    classlabels_ints: Ints | None = None,
    classlabels_strings: list[str] | None = None,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Tensor, Value]:
    labels = listed("labels", classlabels_ints, classlabels_strings)
    count = len(intercepts) if intercepts else len(coefficients) // int(as_rows(x).shape[1])
    scores = _affine(x, coefficients, floats("intercepts", intercepts or [0] * count, count))
    if count == 1 and len(labels) == 2:
        return picked(labels, scores[:, 0] > 0), for_both_classes(scores, post_transform, True)
    if count != len(labels):
        raise ModelError(f"it has {len(labels)} labels for {count} classes")
    return picked(labels, ops.argmax(scores, 1)), transformed(scores, post_transform)


def _similarities(
    x: Value, support_vectors: Floats | None, count: int, kind: str, parameters: Floats | None
) -> Value:
    """The kernel function of each row and each support vector."""
    x = as_rows(x).astype(dtypes.float32)
    vectors = constant(floats("support_vectors", support_vectors, count, int(x.shape[1])))
    gamma, offset, degree = floats("kernel_params", parameters or [0] * 3, 3).tolist()
    kernels = {
        "LINEAR": lambda: x @ vectors.T,
        "POLY": lambda: (gamma * (x @ vectors.T) + offset) ** degree,
        # As a product, the distance would cancel for features that are far from zero.
        "RBF": lambda: ops.exp(-gamma * ops.sum(ops.square(x[:, None] - vectors), 2)),
        "SIGMOID": lambda: ops.tanh(gamma * (x @ vectors.T) + offset),
    }
    similarities: Value = choose("kernel_type", kind, kernels)()
    return similarities


@converts("SVMRegressor", domain=ML)
def svm_regressor(
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats | None = None,
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Floats | None = None,
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Value:
    """onnxruntime applies no `post_transform`."""
    if n_supports:
        x = _similarities(x, support_vectors, n_supports, kernel_type, kernel_params)
    y = _affine(x, coefficients, floats("rho", rho[:1], 1))
    return ops.where(y > 0, 1.0, -1.0).astype(y.dtype) if one_class else y


def _by_pair(coefficients: Array, counts: Ints) -> Array:
    """From LIBSVM's compact form, each support vector's weight in each pair of classes."""
    pairs = math.comb(len(counts), 2)
    limits.check(pairs * sum(counts), LARGEST_TABLE, "pairs of classes x support vectors")
    starts, matrix = np.cumsum([0, *counts]), np.zeros((pairs, sum(counts)), np.float32)
    for row, (i, j) in zip(matrix, combinations(range(len(counts)), 2), strict=True):
        for own, other in ((i, j - 1), (j, i)):
            row[starts[own] : starts[own + 1]] = coefficients[other, starts[own] : starts[own + 1]]
    return matrix


def _duels(first_wins: Value, classes: int) -> Value:
    """From each pair's share for its first class, that of class i against class j at [:, i, j]."""
    pairs = np.zeros((classes, classes), np.int32)
    pairs[np.triu_indices(classes, 1)] = np.arange(math.comb(classes, 2))
    shares, i = ops.take(first_wins, constant(pairs + pairs.T), 1), ops.arange(classes)
    return ops.where(i[:, None] < i, shares, ops.where(i[:, None] > i, 1 - shares, 0))


def _coupled(duels: Value) -> Value:
    """The probabilities that best explain the duels: Wu, Lin and Weng's second method.

    It minimises p'Qp one class at a time. Each row stops where LIBSVM would, which is early
    enough to show in the third digit.
    """
    rows, classes, _ = duels.shape
    i, lost = ops.arange(classes), ops.swapaxes(duels, 1, 2)
    q = ops.where(i[:, None] == i, ops.sum(lost * lost, 2, keepdims=True), -duels * lost)

    def gaps(p: Value) -> Value:
        slopes = ops.sum(q * p[:, None], 2)
        return ops.sum(p * slopes, 1, keepdims=True) - slopes

    def improve(step: Value, p: Value) -> tuple[list[Value], list[Value]]:
        curvature = ops.take(ops.take(q, step, 1), step, 1)
        change = (ops.take(gaps(p), step, 1) / curvature)[:, None]
        return [ops.where(i == step, p + change, p) / (1 + change)], []

    def sweep(step: Value, p: Value, is_over: Value) -> tuple[list[Value], list[Value]]:
        is_settled = ops.max(abs(gaps(p)), 1, keepdims=True) < _TOLERANCE / int(classes)
        is_settled = is_settled | ops.isnan(p[:, :1])
        (improved,), _ = ops.loop(classes, improve, [p])
        return [ops.where(is_settled, p, improved), ops.all(is_settled)], []

    start = [ops.full((rows, classes), 1 / int(classes), duels.dtype), ops.full((), False)]
    return ops.loop(_MOST_SWEEPS, sweep, start, until=1)[0][0]


@converts("SVMClassifier", domain=ML)
def svm_classifier(
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Ints | None = None,
    classlabels_strings: list[str] | None = None,
    support_vectors: Floats | None = None,
    vectors_per_class: Ints | None = None,
    kernel_type: str = "LINEAR",
    kernel_params: Floats | None = None,
    prob_a: Floats | None = None,
    prob_b: Floats | None = None,
    post_transform: str = "NONE",
) -> tuple[Tensor, Value]:
    labels = listed("labels", classlabels_ints, classlabels_strings)
    classes, counts = len(labels), vectors_per_class or []
    if not any(counts):
        scores = _affine(x, coefficients, floats("rho", rho[:1] * classes, classes))
        best = ops.argmax(scores, 1)
        if classes == 2 and not prob_a:  # onnxruntime's rule
            greatest = ops.max(scores, 1)
            best = (best == 1) | (greatest >= 0.5 if min(coefficients) >= 0 else greatest > 0)
        return picked(labels, best), transformed(scores, post_transform)
    if len(counts) != classes or classes < 2 or min(counts) < 0:
        raise ModelError("vectors_per_class must have a count for each of two or more labels")
    compact = floats("coefficients", coefficients, classes - 1, sum(counts))
    matrix, pairs = _by_pair(compact, counts), math.comb(classes, 2)
    similarities = _similarities(x, support_vectors, sum(counts), kernel_type, kernel_params)
    scores = similarities @ constant(matrix).T + constant(floats("rho", rho, pairs))
    wins = ops.sum(_duels((scores > 0).astype(dtypes.int32), classes), 2)
    label = picked(labels, ops.argmax(wins, 1))
    if prob_a:
        slopes, offsets = floats("prob_a", prob_a, pairs), floats("prob_b", prob_b, pairs)
        odds = ops.sigmoid(-(scores * constant(slopes) + constant(offsets)))
        odds = ops.clip(odds, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        scores = _coupled(_duels(odds, classes))
    elif classes == 2:
        return label, for_both_classes(scores, post_transform, post_transform != "NONE")
    return label, transformed(scores, post_transform)

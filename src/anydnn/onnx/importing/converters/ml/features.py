"""The operators that prepare features."""

from __future__ import annotations

import math

import numpy as np

from anydnn import ops
from anydnn.errors import ModelError, ShapeError
from anydnn.expr.size import count
from anydnn.graph.compute import require
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.onnx.importing.converters.ml.scores import as_rows, listed, picked
from anydnn.onnx.importing.items import STRING, UNUSED, Item, Narrow, Tensor, carried, values_of
from anydnn.onnx.importing.lookups import positions_in
from anydnn.onnx.importing.parameters import Floats, Ints
from anydnn.onnx.registry import ML, choose, converts
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array


def _for_each_feature(name: str, numbers: Floats | Ints, x: Value) -> Value:
    if len(numbers) != 1 and (not x.ndim or len(numbers) != x.shape[-1]):
        raise ShapeError(f"{name} has {len(numbers)} numbers for the features of {x.shape}")
    return constant(numbers[0] if len(numbers) == 1 else numbers, x.dtype)


@converts("Scaler", domain=ML)
def scaler(x: Value, *, offset: Floats | None = None, scale: Floats | None = None) -> Value:
    x = x if x.dtype == dtypes.float64 else x.astype(dtypes.float32)
    centred = x - _for_each_feature("offset", offset or [0], x)
    return (centred * _for_each_feature("scale", scale or [1], x)).astype(dtypes.float32)


@converts("Imputer", domain=ML)
def imputer(
    x: Value,
    *,
    imputed_value_floats: Floats | None = None,
    imputed_value_int64s: Ints | None = None,
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Value:
    is_float = dtypes.is_float(x.dtype)
    values = listed("imputed values", imputed_value_floats if is_float else imputed_value_int64s)
    replaced = replaced_value_float if is_float else replaced_value_int64
    is_missing = ops.isnan(x) if math.isnan(replaced) else x == constant(replaced, x.dtype)
    return ops.where(is_missing, _for_each_feature("the imputed values", values.tolist(), x), x)


@converts("Binarizer", domain=ML)
def binarizer(x: Value, *, threshold: float = 0) -> Value:
    return (x > threshold).astype(x.dtype)


@converts("Normalizer", domain=ML)
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    rows = as_rows(x).astype(dtypes.float32)
    norms = {
        "MAX": lambda: ops.max(rows, 1, keepdims=True),
        "L1": lambda: ops.sum(abs(rows), 1, keepdims=True),
        "L2": lambda: ops.sqrt(ops.sum(rows * rows, 1, keepdims=True)),
    }
    divisor: Value = choose("norm", norm, norms)()
    return ops.where(divisor == 0, rows, rows / divisor).reshape(x.shape)


@converts("ArrayFeatureExtractor", domain=ML, moves=True)
def array_feature_extractor(x: Value, y: Value) -> Value:
    return ops.take(x[None] if x.ndim == 1 else x, y.reshape(y.size), -1)


@converts("FeatureVectorizer", domain=ML)
def feature_vectorizer(*parts: Value, inputdimensions: Ints) -> Value:
    """Each part is cut, or padded with zeros, to its width."""
    if len(parts) != len(inputdimensions) or min(inputdimensions) < 0:
        raise ModelError(f"inputdimensions must have a width for each of its {len(parts)} inputs")
    columns = []
    for part, width in zip(parts, inputdimensions, strict=True):
        rows = part.reshape(part.shape[0], count(part.shape[1:])) if part.ndim > 1 else part[None]
        cut = rows[:, :width].astype(dtypes.float32)
        columns.append(ops.pad(cut, [(0, 0), (0, width - cut.shape[1])]))
    return ops.concatenate(columns, 1)


def _positions(x: Item, keys: Array) -> Value:
    (numbers,) = values_of(x)
    if isinstance(x, Narrow) != (keys.dtype == object) or (
        dtypes.is_float(numbers.dtype) != (keys.dtype.kind == "f")
    ):
        kind = "strings" if keys.dtype == object else "floats" if keys.dtype.kind == "f" else "ints"
        raise ModelError(f"its keys are {kind}, but its input is not")
    return positions_in(carried(keys), numbers)


def _mapped(x: Item, keys: Array, values: Array, default: object) -> Tensor:
    if len(keys) != len(values):
        raise ModelError(f"it has {len(keys)} keys and {len(values)} values")
    return picked(np.append(values, np.array([default], values.dtype)), _positions(x, keys))


@converts("OneHotEncoder", domain=ML)
def one_hot_encoder(
    x: Item,
    *,
    cats_int64s: Ints | None = None,
    cats_strings: list[str] | None = None,
    zeros: int = 1,
) -> Value:
    categories = listed("categories", cats_int64s, cats_strings)
    places = _positions(x.astype(dtypes.int64) if isinstance(x, Value) else x, categories)
    if not zeros:
        places += require(places < len(categories), "a value is none of the categories")
    return ops.one_hot(places, len(categories), out_of_range="zeros")


@converts("CategoryMapper", domain=ML)
def category_mapper(
    x: Item,
    *,
    cats_int64s: Ints,
    cats_strings: list[str],
    default_int64: int = -1,
    default_string: str = UNUSED,
) -> Tensor:
    numbers, texts = np.array(cats_int64s, np.int64), np.array(cats_strings, object)
    if isinstance(x, Narrow) and x.dtype == STRING:
        return _mapped(x, texts, numbers, default_int64)
    return _mapped(x, numbers, texts, default_string)


@converts("LabelEncoder", domain=ML)
def label_encoder(
    x: Item,
    *,
    classes_strings: list[str] | None = None,
    keys_floats: Floats | None = None,
    keys_int64s: Ints | None = None,
    keys_strings: list[str] | None = None,
    keys_tensor: Array | None = None,
    values_floats: Floats | None = None,
    values_int64s: Ints | None = None,
    values_strings: list[str] | None = None,
    values_tensor: Array | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = UNUSED,
    default_tensor: Array | None = None,
) -> Tensor:
    if classes_strings is not None:
        return category_mapper(
            x,
            cats_int64s=list(range(len(classes_strings))),
            cats_strings=classes_strings,
            default_int64=default_int64,
            default_string=default_string,
        )
    keys = listed("keys", keys_floats, keys_int64s, keys_strings, keys_tensor)
    singles = np.array(values_floats or (), np.float32)
    values = listed("values", singles, values_int64s, values_strings, values_tensor)
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    return _mapped(x, keys, values, default if default_tensor is None else default_tensor.item())

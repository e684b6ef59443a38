"""Operators that take or give maps. They run on the host, where a map is a dict."""

from __future__ import annotations

from typing import Any

import numpy as np

from anydnn.errors import InputError, ShapeError
from anydnn.onnx.importing.converters.ml.scores import LARGEST_TABLE, listed
from anydnn.onnx.importing.converters.strings import cast_strings
from anydnn.onnx.importing.items import STRING, MapOf
from anydnn.onnx.importing.parameters import Ints
from anydnn.onnx.reading import limits
from anydnn.onnx.registry import ML, choose, converts
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array


@converts("ZipMap", domain=ML)
def zip_map(
    x: Array,
    *,
    classlabels_int64s: Ints | None = None,
    classlabels_strings: list[str] | None = None,
) -> list[dict[Any, float]]:
    labels = listed("labels", classlabels_int64s, classlabels_strings).tolist()
    if x.ndim not in (1, 2) or x.shape[-1] != len(labels):
        raise ShapeError(f"it has {len(labels)} labels for scores of the shape {x.shape}")
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]


@converts("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: MapOf, *, int64_vocabulary: Ints | None = None, string_vocabulary: list[str] | None = None
) -> Array:
    vocabulary = listed("words", int64_vocabulary, string_vocabulary).tolist()
    places = {key: place for place, key in enumerate(x.keys)}
    blank = np.array(["" if x.values.dtype == object else 0], x.values.dtype)
    return np.append(x.values, blank)[None, [places.get(word, -1) for word in vocabulary]]


@converts("CastMap", domain=ML)
def cast_map(
    x: MapOf, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Array:
    types = {"TO_FLOAT": dtypes.float32, "TO_INT64": dtypes.int64, "TO_STRING": STRING}
    dtype, order = choose("cast_to", cast_to, types), np.argsort(x.keys)
    if dtype == STRING and x.values.dtype != object:  # as onnxruntime spells them here
        values = np.array([f"{number:f}" for number in x.values.tolist()], object)
    else:
        values = cast_strings(x.values, dtype)
    if choose("map_form", map_form, {"DENSE": True, "SPARSE": False}):
        return values[None, order]
    limits.check(max_map, LARGEST_TABLE, "max_map")
    if min(x.keys, default=0) < 0:
        raise InputError(f"a key must not be negative, got {min(x.keys)}")
    row = np.full((1, max_map), "0.f" if dtype == STRING else 0, values.dtype)
    at = np.array(x.keys, np.int64)
    row[0, at[at < max_map]] = values[at < max_map]
    return row

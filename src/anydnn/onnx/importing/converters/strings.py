"""Operators on text. All but TfIdfVectorizer run on the host, on arrays of Python strings."""

from __future__ import annotations

import math
import re
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np

from anydnn import ops
from anydnn.errors import InputError, ModelError, ShapeError, UnsupportedError
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.onnx.importing.items import STRING, Item, digest_of, values_of
from anydnn.onnx.importing.lookups import places_in
from anydnn.onnx.importing.parameters import Floats, Ints
from anydnn.onnx.registry import MICROSOFT, choose, converts
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType

_NUMBER = re.compile(
    r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d{1,4})?|inf|infinity|nan)", re.I | re.ASCII
)


def _spelled(number: float) -> str:
    if isinstance(number, int):
        return str(int(number))
    return "NaN" if math.isnan(number) else f"{number:.8g}".replace("inf", "INF")


def _parsed(text: str, dtype: DType) -> float:
    """An integer is cut toward zero, and wraps as in a cast from int64."""
    if _NUMBER.fullmatch(text.strip()):
        number = Decimal(text)
        if "int" not in dtype.name:
            return float(number)
        if number.is_finite() and -(2**63) <= number < 2 ** (63 + (dtype == np.uint64)):
            return int(number) % 2**64
    raise InputError(f"the string {text!r} cannot be read as {dtype}")


def cast_strings(x: Array, dtype: DType) -> Array:
    """A Cast from or to strings. Floats are written with 8 digits, as by onnxruntime."""
    if dtype == STRING:
        texts = [item if isinstance(item, str) else _spelled(item) for item in x.ravel().tolist()]
        return np.array(texts, object).reshape(x.shape)
    if x.dtype == object:
        numbers = [_parsed(text, dtype) for text in x.flat]
        x = np.array(numbers, np.uint64 if "int" in dtype.name else np.float64).reshape(x.shape)
    with np.errstate(over="ignore"):
        return x.astype(dtype)


@converts("StringConcat")
def string_concat(a: Array, b: Array) -> Array:
    try:
        return np.asarray(a + b, object)
    except ValueError:
        raise ShapeError(f"the shapes {a.shape} and {b.shape} do not broadcast") from None


def _padded(rows: list[list[str]], filler: str, x: Array) -> Array:
    """A row for each element of x."""
    width = max(map(len, rows), default=0)
    parts = np.array([row + [filler] * (width - len(row)) for row in rows], object)
    return parts.reshape(*x.shape, width)


@converts("StringSplit")
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    texts: list[str] = x.ravel().tolist()
    rows = [text.split(delimiter or None, maxsplit) if text else [] for text in texts]
    counts = np.array([len(row) for row in rows], np.int64)
    return _padded(rows, "", x), counts.reshape(x.shape)


@converts("StringNormalizer")
def string_normalizer(
    x: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: list[str] | None = None,
) -> Array:
    """Case follows Unicode's own rules, in any locale."""
    if x.shape[:-1] not in ((), (1,)) or not x.ndim:
        raise ShapeError(f"the input must be a vector or one row, got {x.shape}")
    actions = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
    change = choose("case_change_action", case_change_action, actions)
    key = actions["NONE" if is_case_sensitive else "LOWER"]
    stops = {key(word) for word in stopwords or []}  # type: ignore[operator]
    kept = [change(word) for word in x.flat if key(word) not in stops]  # type: ignore[operator]
    return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)


def _compiled(pattern: str, longest_match: bool = False) -> Any:
    # Python's own patterns differ from the standard's, and one from a stranger can take forever.
    try:
        import re2  # type: ignore[import-untyped]
    except ImportError:
        raise UnsupportedError("it needs RE2: pip install 'anydnn[regex]'") from None
    options = re2.Options()
    options.log_errors, options.longest_match = False, longest_match
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ModelError(f"the pattern {pattern!r} is invalid: {error}") from None


@converts("RegexFullMatch")
def regex_full_match(x: Array, *, pattern: str = "") -> Array:
    compiled = _compiled(pattern)
    return np.array([bool(compiled.fullmatch(text)) for text in x.flat], bool).reshape(x.shape)


def _between(separator: Any, text: str) -> list[str]:
    ends = [0, *(end for match in separator.finditer(text) for end in match.span()), len(text)]
    return [text[start:end] for start, end in zip(ends[::2], ends[1::2], strict=True)]


@converts("Tokenizer", domain=MICROSOFT)
def tokenizer(
    x: Array,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: list[str] | None = None,
    tokenexp: str = "",
) -> Array:
    """Each string's tokens along a new axis. scikit-learn's text vectorisers start with it."""
    if x.dtype != object or bool(separators) == bool(tokenexp):
        raise ModelError("it needs strings, and either separators or tokenexp")
    rows: list[list[str]] = [[text] for text in x.flat]
    if separators == [""]:
        rows = [list(text) for text in x.flat]
    elif separators:
        for pattern in (_compiled(separator, longest_match=True) for separator in separators):
            rows = [[part for text in row for part in _between(pattern, text)] for row in rows]
    else:
        pattern = _compiled(tokenexp, longest_match=True)
        rows = [[match.group() for match in pattern.finditer(text)] for text in x.flat]
    rows = [[token for token in row if len(token) >= max(mincharnum, 1)] for row in rows]
    return _padded([["\x02", *row, "\x03"] for row in rows] if mark else rows, pad_value, x)


def _find_grams(tokens: Value, grams: Array, spacing: int) -> tuple[Value, Value]:
    """Which gram starts at each token, and whether one does. It walks a tree of prefixes."""
    starts = tokens.shape[1] - (grams.shape[1] - 1) * spacing
    prefixes, prefix = np.zeros(len(grams), np.int64), ops.full((), 0, dtypes.int64)
    is_found = ops.full((), True)
    for number, column in enumerate(grams.T):
        words, codes = np.unique(column, return_inverse=True)
        code, is_word = places_in(words, tokens[:, number * spacing :][:, :starts])
        table, prefixes = np.unique(prefixes * len(words) + codes, return_inverse=True)
        prefix, is_prefix = places_in(table, prefix * len(words) + code)
        is_found = is_found & is_word & is_prefix
    return ops.take(constant(np.unique(prefixes, return_index=True)[1]), prefix, 0), is_found


@converts("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Item,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints | None = None,
    pool_strings: list[str] | None = None,
    weights: Floats | None = None,
) -> Value:
    (given,) = values_of(x)
    if given.ndim not in (1, 2) or min(ngram_indexes) < 0:
        raise ShapeError(f"it needs a vector or matrix, got {given.shape}, and no negative index")
    tokens = (given[None] if given.ndim == 1 else given).astype(dtypes.int64)
    pool = np.array(pool_int64s or [digest_of(text) for text in pool_strings or []], np.int64)
    counts, first = ops.zeros((tokens.shape[0], max(ngram_indexes) + 1)), 0
    for length, (start, end) in enumerate(pairwise([*ngram_counts, len(pool)]), 1):
        grams = pool[start:end].reshape(-1, length)
        columns, first = constant(ngram_indexes[first : first + len(grams)]), first + len(grams)
        is_counted = len(grams) and min_gram_length <= length <= max_gram_length
        for spacing in range(1, 2 + max_skip_count * (length > 1)) if is_counted else ():
            if tokens.shape[1] <= (length - 1) * spacing:
                break
            gram, is_found = _find_grams(tokens, grams, spacing)
            counts = ops.scatter(counts, columns[gram], is_found.astype(counts.dtype), 1, "add")
    is_capped, is_weighted = choose("mode", mode, {"TF": (0, 0), "IDF": (1, 1), "TFIDF": (0, 1)})
    y = ops.minimum(counts, 1) if is_capped else counts
    y = y * constant(weights) if is_weighted and weights else y
    return y[0] if given.ndim == 1 else y

"""Attention, which stays whole with its gradients until it is lowered, and rotary embedding."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Literal, NamedTuple

from anydnn.errors import ShapeError
from anydnn.graph import compute, movement
from anydnn.graph.compute import Matmul, cast, typed_like, widen
from anydnn.graph.leaves import as_value
from anydnn.graph.node import Value
from anydnn.graph.primitive import Primitive, primitive
from anydnn.ops.elementwise import exp, logical_and, rsqrt, tanh, where
from anydnn.ops.normalization import softmax
from anydnn.ops.reductions import logsumexp
from anydnn.ops.shapes import along, concatenate, flatten, positions, stack, swapaxes
from anydnn.records import record
from anydnn.tensor import dtype as dtypes


@record
class Scoring:
    """How a query scores the keys, and which of them it sees."""

    scale: float | None = None
    softcap: float = 0.0
    before: int | None = None
    after: int | None = None
    """It sees so many keys on each side of its own place, or all. Causal is 0 after."""
    hides_by_adding: bool = False
    """A hidden key gets minus infinity added to its score, so that a NaN there still counts.
    Otherwise nothing beyond a sample's length is read. Any other hidden value is weighed by 0."""
    zeroes: Literal["masked", "empty"] | None = None
    """Which queries' weights are 0, not NaN: those that see no key, or score none above -inf."""


class Softmax(NamedTuple):
    weights: Value
    log_sums: Value
    is_empty: Value


@dataclass(frozen=True, eq=False)
class Attention:
    """The definition. Each property is a value, and the compiler replaces the products.

    The operands are (batch, heads, length, depth) in one type. Each head of the keys serves a run
    of the query's, whose rows then make one matrix.
    """

    query: Value
    key: Value
    value: Value
    mask: Value | None
    start: Value | None
    lengths: Value | None
    sinks: Value | None
    scoring: Scoring
    grad: Value | None = None

    def inner(self, a: Value, b: Value) -> Value:
        return Matmul(a.dtype)(a, b)

    def weighted(self, weights: Value, values: Value, transposed: bool) -> Value:
        weights = cast(weights, values.dtype)
        return Matmul(values.dtype)(swapaxes(weights, 1, 2) if transposed else weights, values)

    def _matrices(self, x: Value) -> Value:
        batch, groups = self.key.shape[:2]
        return x.reshape(batch * groups, x.shape[1] // groups * x.shape[2], x.shape[3])

    def _by_head(self, x: Value) -> Value:
        return x.reshape(*self.query.shape[:3], x.shape[2])

    def _products(self, rows: Value, columns: Value) -> Value:
        products = self.inner(self._matrices(rows), swapaxes(self._matrices(columns), 1, 2))
        return widen(self._by_head(products))

    @cached_property
    def _scale(self) -> Value | float:
        depth, scale = self.query.shape[3], self.scoring.scale
        return rsqrt(cast(as_value(depth), widen(self.query).dtype)) if scale is None else scale

    @cached_property
    def scaled(self) -> Value:
        return self._products(self.query, self.key) * self._scale

    @cached_property
    def capped(self) -> Value:
        cap = self.scoring.softcap
        return tanh(self.scaled / cap) * cap if cap else self.scaled

    @cached_property
    def _is_seen(self) -> Value | None:
        key, place = positions(self.scaled, 3), positions(self.scaled, 2)
        place = place if self.start is None else place + along(self.start, 0, 4)
        length = None if self.lengths is None else along(self.lengths, 0, 4)
        conditions = [] if length is None else [key < length]
        if self.scoring.after is not None:
            conditions.append(key - place <= self.scoring.after)
        if self.scoring.before is not None:
            is_near = place - key <= self.scoring.before
            conditions.append(is_near if length is None else is_near | (place >= length))
        if self.mask is not None and self.mask.dtype == dtypes.bool_:
            conditions.append(self.mask)
        return reduce(logical_and, conditions) if conditions else None

    def _masked(self, x: Value) -> Value:
        x = x if self.mask is None or self.mask.dtype == dtypes.bool_ else x + self.mask
        return x if self._is_seen is None else where(self._is_seen, x, -math.inf)

    @cached_property
    def _bias(self) -> Value:
        return self._masked(as_value(0.0).reshape(1, 1, 1, 1))

    @cached_property
    def scores(self) -> Value:
        is_masked = self.mask is not None or self._is_seen is not None
        is_added = is_masked and self.scoring.hides_by_adding
        return self.capped + self._bias if is_added else self._masked(self.capped)

    @cached_property
    def _softmax(self) -> Softmax:
        scores, keys = self.scores, self.key.shape[2]
        if self.sinks is not None:
            sinks = movement.broadcast(along(self.sinks, 1, 4), (*scores.shape[:3], 1))
            scores = concatenate([scores, sinks], 3)
        weights = softmax(scores) if self.sinks is None else softmax(scores)[..., :keys]
        is_empty = compute.reduce("maximum", scores, [3]) == -math.inf
        return Softmax(weights, logsumexp(scores, 3, True), is_empty)

    @property
    def _may_zero(self) -> bool:
        may_hide_all = any(n is not None for n in (self.mask, self.lengths, self.scoring.before))
        return self.scoring.zeroes == "empty" or (self.scoring.zeroes == "masked" and may_hide_all)

    @cached_property
    def _is_zeroed(self) -> Value:
        if self.scoring.zeroes == "empty":
            return self._softmax.is_empty
        return compute.reduce("maximum", self._bias, [3]) == -math.inf

    def _zeroed(self, x: Value) -> Value:
        return where(self._is_zeroed, 0, x) if self._may_zero else x

    @property
    def _read_lengths(self) -> Value | None:
        return None if self.scoring.hides_by_adding else self.lengths

    def _as_read(self, x: Value) -> Value:
        lengths = self._read_lengths
        return x if lengths is None else where(positions(x, 2) < along(lengths, 0, 4), x, 0)

    def _combined(self, like: Value, weights: Value, x: Value, transposed: bool = False) -> Value:
        y = self.weighted(self._matrices(weights), self._matrices(x), transposed)
        return y.reshape(*like.shape[:3], x.shape[3])

    @cached_property
    def result(self) -> Value:
        weights = self._zeroed(self._softmax.weights)
        return self._combined(self.query, weights, self._as_read(self.value))

    @cached_property
    def weights(self) -> Value:
        return self._zeroed(where(self._softmax.is_empty, 0, self._softmax.weights))

    @property
    def log_sums(self) -> Value:
        return self._softmax.log_sums[..., 0]

    @cached_property
    def _mean_of_weights(self) -> Value:
        assert self.grad is not None
        return mean_of_weights(self.grad, self.result)

    @property
    def of_mask(self) -> Value:
        """The gradient of the scores."""
        assert self.grad is not None
        of_weights = self._products(self.grad, self._as_read(self.value))
        return self.weights * (of_weights - self._mean_of_weights)

    @property
    def of_sinks(self) -> Value:
        assert self.sinks is not None
        weights = self._zeroed(exp(along(self.sinks, 1, 4) - self._softmax.log_sums))
        return -flatten(compute.reduce("add", weights * self._mean_of_weights, [0, 2]))

    @property
    def _of_products(self) -> Value:
        cap, g = self.scoring.softcap, self.of_mask * self._scale
        return g * (1 - (self.capped / cap) * (self.capped / cap)) if cap else g

    @property
    def of_query(self) -> Value:
        return self._combined(self.query, self._of_products, self._as_read(self.key))

    @property
    def of_key(self) -> Value:
        return self._combined(self.key, self._of_products, self.query, True)

    @property
    def of_value(self) -> Value:
        assert self.grad is not None
        return self._combined(self.value, self.weights, self.grad, True)


def mean_of_weights(grad: Value, result: Value) -> Value:
    """Of their gradient. A row of NaN that the caller replaced sends nothing back."""
    terms = where(grad == 0, 0, widen(grad) * widen(result))
    return compute.reduce("add", terms, [terms.ndim - 1])


def _part(part: str, **operands: Any) -> Value:
    found: Value = getattr(Attention(**operands), part)
    return found


attention_result = Primitive(_part, whole=True, name="attention")
attention_part = Primitive(_part, whole=True, name="attention")
"""A gradient, or a further result. Its own gradient follows from its expansion."""


@attention_result.define_gradient
def _(grad: Value, result: Value, part: str, **operands: Any) -> dict[str, Value]:
    names = [n for n in ("query", "key", "value", "mask", "sinks") if operands[n] is not None]
    return {n: attention_part.apply({"part": f"of_{n}", **operands, "grad": grad}) for n in names}


def attend(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    scoring: Scoring,
    start: Value | None = None,
    lengths: Value | None = None,
    part: str = "result",
    sinks: Value | None = None,
) -> Value:
    """One of `Attention`'s values, as a node. Converters call this.

    `start` is the first query's place among the keys, and `lengths` counts the real keys: each is
    one number, or one for each sample. A query beyond those is padding, and has no window.
    `sinks` is one more score in each softmax, which has no value: one number, or one for each head.
    """
    shapes = f"{query.shape}, {key.shape} and {value.shape}"
    if {query.ndim, key.ndim, value.ndim} != {4} or key.shape[:3] != value.shape[:3]:
        raise ShapeError(
            f"query, key and value must be (batch, heads, length, depth), got {shapes}"
        )
    if query.shape[1] % key.shape[1] != 0:
        raise ShapeError(f"the query's heads must be a multiple of the others', got {shapes}")
    dtype = compute.common_dtype(query, key, value)
    dtype = dtype if dtypes.is_float(dtype) else dtypes.float32
    operands = {
        name: movement.broadcast(cast(x, dtype), (query.shape[0], *x.shape[1:]))
        for name, x in {"query": query, "key": key, "value": value}.items()
    }
    if mask is not None and mask.dtype != dtypes.bool_:
        mask = cast(mask, dtypes.computed_as(dtype))
    if sinks is not None:
        if sinks.size != 1 and sinks.size != query.shape[1]:
            raise ShapeError(f"there are {query.shape[1]} heads, but sinks of {sinks.shape}")
        sinks = cast(flatten(sinks), dtypes.computed_as(dtype))
        sinks = movement.broadcast(sinks, query.shape[1:2])
    others = {"mask": mask, "start": start, "lengths": lengths, "sinks": sinks, "scoring": scoring}
    op = attention_result if part == "result" else attention_part
    return op.apply({"part": part, **operands, **others})


@primitive
def scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float = 0.0,
) -> Value:
    """softmax(query @ keyᵀ * scale + mask) @ value, on (batch, heads, length, depth).

    A boolean mask is true where a query may attend. `is_causal` lets query i see keys 0 to i. With
    fewer heads in key and value, each serves a run of the query's. `softcap` bounds the scores.
    """
    return attend(query, key, value, mask, Scoring(scale, softcap, after=0 if is_causal else None))


@primitive
def rotary_embedding(x: Value, cos: Value, sin: Value, interleaved: bool = False) -> Value:
    """Rotates pairs of x's last axis, one for each element on the last axis of `cos` and `sin`.

    The pairs are neighbours if `interleaved`, and otherwise half of the rotated part apart.
    """
    pairs = cos.shape[-1]
    if 2 * pairs > x.shape[-1]:
        raise ShapeError(f"the angles {cos.shape} rotate more pairs than there are in {x.shape}")
    turning = x[..., : 2 * pairs]
    if interleaved:
        a, b = turning[..., ::2], turning[..., 1::2]
    else:
        a, b = turning[..., :pairs], turning[..., pairs:]
    turned = [a * cos - b * sin, a * sin + b * cos]
    joined = flatten(stack(turned, -1), -2) if interleaved else concatenate(turned, -1)
    return concatenate([typed_like(joined, x), x[..., 2 * pairs :]], -1)

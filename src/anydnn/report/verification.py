"""Compares a device with the NumPy reference, and finds where the two part."""

from __future__ import annotations

import math
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anydnn.errors import InputError
from anydnn.onnx import Model, load
from anydnn.onnx.importing import randomness
from anydnn.onnx.reading.source import Source
from anydnn.runtime import Device
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array

_TOLERANCES = {"bfloat16": 0.1, "float16": 0.02, "tf32": 0.02}
_TOLERANCE = 1e-4
_LARGEST_HALF = 65504.0


@dataclass(frozen=True)
class Divergence:
    """The first node whose value is off by more than the tolerance."""

    node: str
    type: str
    kernel: str
    error: float
    only_when_fused: bool
    """It is right in a program that stores every node's value."""


@dataclass
class Agreement:
    """What `verify` found. An error is the norm of a difference over the reference's norm."""

    device: Device
    tolerance: float
    errors: dict[str, float]
    """By output. It is infinite if a shape, an integer, an infinity or a NaN differs."""
    first_divergence: Divergence | None = None
    overflows: dict[str, float] = field(default_factory=dict)
    """The nodes whose values float16 cannot hold, each with its largest magnitude."""
    remedy: list[str] = field(default_factory=list)
    """A `keep_float32` with which the outputs were found to agree."""

    @property
    def agrees(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())


def verify(
    source: Source, feed: Mapping[str, Any], *, tolerance: float | None = None, **options: Any
) -> Agreement:
    """Runs a model with these options of `load`, and on the reference in its declared types."""
    model = _load(source, **options)
    if model.device.kind == "reference":
        raise InputError("there is nothing to verify: the device is the reference itself")
    reference = _load(source, device="reference", debug=True)
    comparison = _Comparison(source, feed, options, reference)
    types = {model.options.precision, *(str(x.dtype) for x in comparison.values.values())}
    if tolerance is None:
        tolerance = next((x for name, x in _TOLERANCES.items() if name in types), _TOLERANCE)
    verdict = Agreement(model.device, tolerance, comparison.errors(model))
    if "float16" in types:
        verdict.overflows = _overflows(comparison.values)
    if not verdict.agrees:
        verdict.first_divergence = comparison.first_divergence(model, verdict)
        if verdict.overflows and model.options.precision:
            kept = [*model.options.keep_float32, *verdict.overflows]
            errors = comparison.errors(comparison.variant(keep_float32=kept))
            verdict.remedy = kept if max(errors.values()) <= tolerance else []
    return verdict


def _load(source: Source, **options: Any) -> Model:
    """With one seed for all, so that random operators agree."""
    model = load(source, **options)
    model.store.add(randomness.STATE, np.zeros(2, np.uint64))
    return model


class _Comparison:
    def __init__(
        self, source: Source, feed: Mapping[str, Any], options: dict[str, Any], reference: Model
    ) -> None:
        self._source, self._feed, self._options = source, feed, options
        self._outputs = reference.run(feed)
        self.values = reference.values()

    def variant(self, **changes: Any) -> Model:
        return _load(self._source, **self._options | changes)

    def errors(self, model: Model) -> dict[str, float]:
        results = model.run(self._feed)
        return {name: relative_error(results[name], x) for name, x in self._outputs.items()}

    def first_divergence(self, model: Model, verdict: Agreement) -> Divergence | None:
        storing = self.variant(debug=True)
        storing.run(self._feed)
        got = storing.values()
        names = [name for name in self.values if name in got]
        errors = {name: relative_error(got[name], self.values[name]) for name in names}
        first = next((name for name in names if errors[name] > verdict.tolerance), None)
        only_when_fused = first is None
        if first is None:
            # Storing every value undoes fusion. So cut the real program short, ever more closely.
            def is_wrong(name: str) -> bool:
                cut = self.variant(outputs=[name])
                errors[name] = relative_error(cut.run(self._feed)[name], self.values[name])
                return errors[name] > verdict.tolerance

            if (place := bisect_left(names, True, key=is_wrong)) == len(names):
                return None
            first = names[place]
        nodes = {node["id"]: node for node in model.describe()}
        node = nodes.get(first) or nodes[_node_of(first)]
        facts = node["id"], node["type"], node["implementation"]
        return Divergence(*facts, errors[first], only_when_fused)


def _node_of(name: str) -> str:
    """A node's further results go by `id[1]`, `id[2]` and so on."""
    return re.sub(r"\[\d+\]$", "", name)


def relative_error(got: Array | Sequence[Array] | None, wanted: Any) -> float:
    if isinstance(wanted, dict) and isinstance(got, dict) and list(got) == list(wanted):
        got, wanted = (np.array(list(x.values())) for x in (got, wanted))
    if isinstance(wanted, list) and isinstance(got, list) and len(got) == len(wanted):
        return max(map(relative_error, got, wanted), default=0.0)
    if not isinstance(got, np.ndarray) or got.shape != np.shape(wanted):
        return 0.0 if got is wanted else math.inf
    if not dtypes.is_float(got.dtype):
        return 0.0 if np.array_equal(got, wanted) else math.inf
    a, b = got.astype(np.float64), wanted.astype(np.float64)
    # A mask's huge numbers would drown every other difference, and 16 bits saturate them.
    is_number = np.isfinite(b) & ~_is_masked(b)
    is_alike = (a == b) | (np.isnan(a) & np.isnan(b)) | (np.isfinite(b) & (a <= -_LARGEST_HALF))
    if not np.where(is_number, np.isfinite(a), is_alike).all():
        return math.inf
    difference = float(np.linalg.norm(a[is_number] - b[is_number]))
    norm = float(np.linalg.norm(b[is_number]))
    return difference / norm if norm else math.inf if difference else 0.0


def _is_masked(x: Array) -> Array:
    """Masks are -1e9 or the lowest float. Numbers as low beside as high ones are just large."""
    return (x <= -1e9) & (x.max(initial=0, where=np.isfinite(x)) <= _LARGEST_HALF)  # type: ignore[no-any-return]


def _overflows(values: Mapping[str, Array]) -> dict[str, float]:
    found: dict[str, float] = {}
    for name, x in values.items():
        if x.dtype == dtypes.float32:
            peak = float(np.abs(x).max(initial=0, where=np.isfinite(x) & ~_is_masked(x)))
            if peak > _LARGEST_HALF:
                found[_node_of(name)] = max(peak, found.get(_node_of(name), 0))
    return found

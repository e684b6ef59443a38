"""Whether a device can be trusted: every template that it takes, against the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from anydnn import ops
from anydnn.errors import DeviceError, UnsupportedError
from anydnn.graph.forest import Forest
from anydnn.graph.leaves import constant
from anydnn.graph.node import Value
from anydnn.graph.topology import Topology
from anydnn.kernels import examples
from anydnn.kernels.selector import TEMPLATES
from anydnn.network.network import Network
from anydnn.network.trials import Trials
from anydnn.runtime import Device
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType

_TOLERANCES = {dtypes.float32: 1e-5, dtypes.float16: 3e-3}

Example = Callable[[DType], tuple[Topology, dict[str, Array], object]]


class Finding(NamedTuple):
    subject: str
    is_sound: bool
    details: str


def _of_one_input(function: Callable[[Value], Value], *shape: int) -> Example:
    def example(dtype: DType) -> tuple[Topology, dict[str, Array], None]:
        topology, x = Topology(), np.random.default_rng(0).standard_normal(shape).astype(dtype)
        topology.output("y", function(topology.input("x", shape, dtype)))
        return topology, {"x": x}, None

    return example


def _depthwise(x: Value) -> Value:
    weights = np.linspace(-1, 1, 54).reshape(6, 1, 3, 3).astype(x.dtype)
    return ops.convolution(x, weights, None, padding=1, groups=6)


def _scattered(x: Value) -> Value:
    return ops.scatter(x, constant(np.arange(903).reshape(3, 301) ** 2 % 301), x, 1, "add")


def _stumps(x: Value) -> Value:
    """Each tests one feature."""
    numbers = np.arange(5, dtype=np.int32)
    nodes = np.stack([numbers, 0 * numbers, ~numbers, ~(numbers + 1)], 1)
    tables = nodes, numbers[None], np.arange(18, dtype=np.float32).reshape(6, 3)
    return Forest("add")((x * 4).astype("int32"), *map(constant, tables))


def _with_a_vector(x: Value) -> Value:
    return x @ np.linspace(-1, 1, 301 * 70).reshape(301, 70).astype(x.dtype)


_EXAMPLES: Mapping[str, list[Example]] = {
    "map": [_of_one_input(lambda x: ops.gelu(x) + ops.exp(x).T, 37, 37)],
    "reduce": [
        _of_one_input(lambda x: ops.sum(abs(x), 1), 5, 3001),
        _of_one_input(lambda x: ops.softmax(x, 1), 5, 301),
        _of_one_input(lambda x: ops.pooling(x, "max", 3, 2), 2, 6, 17, 19),
        _of_one_input(_depthwise, 2, 6, 17, 19),
    ],
    "scan": [_of_one_input(lambda x: ops.cumsum(x, 1), 3, 3001)],
    "sort": [_of_one_input(lambda x: ops.sort(x, 1), 3, 3001)],
    "scatter": [_of_one_input(_scattered, 3, 301)],
    "forest": [_of_one_input(_stumps, 35, 5)],
    "gemm": [
        lambda dtype: examples.product(dtype, dtype),
        lambda dtype: examples.few_rows(dtype, dtype),
        _of_one_input(_with_a_vector, 1, 301),
    ],
    "attention": [examples.attention, examples.attention_of_few_rows],
}


def _error(device: Device, family: str, template: str, dtype: DType) -> float | None:
    """On the first example that it takes, if any."""
    for example in _EXAMPLES[family]:
        topology, feed, _ = example(dtype)
        try:
            got = Network(topology, device=device, kernels={family: template}).run(feed)["y"]
        except UnsupportedError:
            continue
        wanted = Network(topology, device="reference").run(feed)["y"].astype(np.float64)
        return float(np.linalg.norm(got.astype(np.float64) - wanted) / np.linalg.norm(wanted))
    return None


def findings(device: Device) -> Iterator[Finding]:
    """The trials are held afresh, and first, since they cannot end this process."""
    trials = Trials(device)
    for name in trials.names:
        verdict = trials.hold(name)
        yield Finding(f"trial of {name}", not verdict.is_fault, verdict.summary)
    has_faults = any(verdict.is_fault for verdict in trials.verdicts.values())
    for template in (x for x in TEMPLATES if not (x.needs_a_trial and has_faults)):
        for dtype, tolerance in _TOLERANCES.items():
            subject = f"{template.name} in {dtype}"
            try:
                if (error := _error(device, template.family, template.name, dtype)) is not None:
                    yield Finding(subject, error <= tolerance, f"error {error:.1e}")
            except DeviceError as failure:
                yield Finding(subject, False, str(failure).partition("\n")[0])

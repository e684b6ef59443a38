"""The other end of a trial: it runs the candidates on whole numbers, whose sums are exact."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, product
from typing import NamedTuple

import msgspec
import numpy as np

from anydnn import ops
from anydnn.errors import DeviceError
from anydnn.expr.size import Scope
from anydnn.graph.topology import Topology
from anydnn.kernels.layouts import plain_product
from anydnn.kernels.selector import Candidate, Override, rank
from anydnn.kernels.template import Site, Workspace
from anydnn.network.network import Network
from anydnn.network.trials import Measurement
from anydnn.runtime import Device, to_device
from anydnn.runtime.selection import described_as
from anydnn.runtime.workers import replies
from anydnn.target import SUBGROUPS, TILES, MatrixInstruction, Target
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array, DType

_ROWS_FOR_A_UNIT, _SIDE = 128, 512
_MOST_TILES, _MOST_MATRIX_TILES, _RIVALS = 6, 3, 2
_RUNS = 5


class _Entry(NamedTuple):
    override: Override
    a: Array
    b: Array
    measurement: Measurement
    is_transposed: bool = False


def _numbers(dtype: DType, *shape: int) -> Array:
    low, high = (-2, 2) if dtypes.is_float(dtype) else (dtypes.lowest(dtype), dtypes.highest(dtype))
    return np.random.default_rng(shape).integers(int(low), int(high) + 1, shape).astype(dtype)


def _exact_product(a: Array, b: Array) -> Array:
    with np.errstate(invalid="ignore"):
        result: Array = a.astype(np.float64) @ b.astype(np.float64)
    return result.astype(a.dtype if dtypes.is_float(a.dtype) else dtypes.int32).astype(np.float64)


def _timed(target: Target, dtype: DType, template: str, count: int, is_rival: bool) -> list[_Entry]:
    """The template's best tiles by estimate, on one product that fills the device."""
    a = _numbers(dtype, _ROWS_FOR_A_UNIT * target.compute_units, _SIDE)
    b, site = _numbers(dtype, _SIDE, _SIDE), Site(target, Scope(), Workspace())
    ranked, _ = rank(plain_product(dtype, len(a), _SIDE, _SIDE), site, template)

    def entry(x: Candidate) -> _Entry:
        tile = x.template.tile_name(x.parameters)
        return _Entry((template, x.parameters), a, b, Measurement(tile, is_rival, False, 1, x.cost))

    return [entry(x) for x in ranked if x.parameters["splits"] == 1][:count]


def _awkward(instruction: MatrixInstruction, template: str, transposes: bool) -> Iterator[_Entry]:
    """Ragged, along either axis, of each pair of types, and with what hardware may mishandle."""
    pairs = list(product(map(dtypes.as_dtype, instruction.operand_types), repeat=2))
    for number, (a_type, b_type) in enumerate(pairs * 2 if len(pairs) == 1 else pairs):
        a, b = _numbers(a_type, 136, 144), _numbers(b_type, 144, 72)
        if dtypes.is_float(a_type):
            a[1, 3], a[2, 5] = np.inf, np.nan
        if a_type == dtypes.float16:
            a[3] *= np.finfo(np.float16).smallest_subnormal
        name = f"a ragged product of {a_type} by {b_type}"
        yield _Entry(
            template, a, b, Measurement(name, False, False), transposes and number % 2 == 1
        )


def _least_seconds(network: Network, feed: dict[str, Array]) -> tuple[dict[str, Array], Array]:
    """The results, and each launch's time."""
    on_device, times = {name: to_device(x, network.device) for name, x in feed.items()}, []
    for _ in range(_RUNS):
        results = network.run(on_device)
        times.append([launch["seconds"] for launch in network.profile()])
    return {name: x.numpy() for name, x in results.items()}, np.min(times, 0).clip(1e-9)


def _products(entries: list[_Entry], device: Device) -> list[Measurement]:
    """All in one network, so that the driver builds them together."""
    topology, feed = Topology(), dict[str, Array]()
    for number, (_, a, b, _, is_transposed) in enumerate(entries):
        given = {f"a{number}": a.T.copy(), f"b{number}": b} if is_transposed else {f"a{number}": a}
        left, *right = (topology.input(name, x.shape, x.dtype) for name, x in given.items())
        multiply = ops.matmul if dtypes.is_float(a.dtype) else ops.integer_matmul
        operands = (left.T, right[0]) if is_transposed else (left, b)
        topology.output(f"y{number}", multiply(*operands, name=str(number)))
        feed |= given
    forced = {str(number): entry.override for number, entry in enumerate(entries)}
    network = Network(topology, device=device, kernels=forced, profile=True)
    results, seconds = _least_seconds(network, feed)
    wanted = {id(x.a): x for x in entries}
    exact = {key: _exact_product(x.a, x.b) for key, x in wanted.items()}
    for number, (_, a, _, measurement, _) in enumerate(entries):
        got = results[f"y{number}"].astype(np.float64)
        measurement.is_right = np.array_equal(got, exact[id(a)], equal_nan=True)
        is_own = [str(number) in launch["nodes"] for launch in network.profile()]
        measurement.seconds *= float(seconds[is_own].sum())
    return [entry.measurement for entry in entries]


def _sums(device: Device) -> Iterator[Measurement]:
    """Of rows that a part of a subgroup shares, and of rows that several subgroups do."""
    elements, topology = 2**16 * device.target.compute_units, Topology()
    feed = {str(n): _numbers(dtypes.float32, elements // n, n) for n in (16, 128, 4096)}
    for name, x in feed.items():
        topology.output(f"sum of {name}", ops.sum(topology.input(name, x.shape), 1))
    for is_rival in (False, True):
        network = Network(topology, device=device, portable=is_rival, profile=True)
        results, seconds = _least_seconds(network, feed)
        is_right = all(np.array_equal(results[f"sum of {n}"], x.sum(1)) for n, x in feed.items())
        yield Measurement("a sum", is_rival, is_right, float(seconds.sum()))


def measure(name: str, device: Device) -> list[Measurement]:
    target = device.target
    if name == SUBGROUPS:
        return list(_sums(device))
    if name == TILES:
        return _products(
            _timed(target, dtypes.float32, "gemm_portable", _MOST_TILES, False), device
        )
    instruction = next(x for x in target.matrix_instructions if x.title == name)
    is_cpu = target.kind == "cpu"
    own, rival = ("gemm_cpu", "gemm_cpu") if is_cpu else ("gemm_matrix", "gemm_portable")
    checked = _products(list(_awkward(instruction, own, not is_cpu)), device)
    if not all(x.is_right for x in checked):
        return checked
    dtype = dtypes.as_dtype(instruction.operand_types[0])
    assert device.identity
    plain = described_as(device.identity, target.without(name))
    sides = (device, own, _MOST_MATRIX_TILES, False), (plain, rival, _RIVALS, True)
    timed = (
        _products(_timed(x.target, dtype, template, 1 if is_cpu else count, is_rival), x)
        for x, template, count, is_rival in sides
    )
    return list(chain.from_iterable(timed))


def main() -> None:
    with replies() as reply:
        request = msgspec.json.decode(sys.stdin.readline(), type=tuple[str, Target, str])
        identity, target, name = request
        # Only what is on trial may differ from the portable kernels.
        target = target if name == SUBGROUPS else target.without(SUBGROUPS)
        device = described_as(identity, replace(target, untried=()))
        found: list[Measurement] | str
        try:
            found = measure(name, device)
        except DeviceError as error:
            found = str(error).partition("\n")[0]
        reply.write(msgspec.json.encode(found).decode())
    os._exit(0)  # A driver that has failed may crash as it unloads.


if __name__ == "__main__":
    main()

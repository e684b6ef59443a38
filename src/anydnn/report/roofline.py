"""Measures the two limits of a device: how fast it streams memory, and how fast it multiplies."""

from __future__ import annotations

import numpy as np

from anydnn.graph.topology import Topology
from anydnn.network.network import Network
from anydnn.network.runnable import Runnable
from anydnn.runtime import Device, to_device

_RUNS = 5
_STREAMED_BYTES = 256 * 2**20
_LARGEST_SIDE = 4096
# A product that takes this long hides its launch and its ragged last wave of tiles.
_LONG_ENOUGH = 5e-3


def measure_roofline(model: Runnable) -> dict[str, float]:
    """Bytes and operations a second, with the model's device, precision and family of kernels."""
    device, portable = model.device, model.options.portable
    flops = product_rate(device, model.options.precision or "float32", portable)
    return {"bandwidth": bandwidth(device, portable), "flops": flops}


def bandwidth(device: Device, portable: bool = False) -> float:
    nbytes = min(_STREAMED_BYTES, device.target.max_buffer_bytes)
    stream = Topology()
    stream.output("y", stream.input("x", [nbytes // 4]) + 1)
    return 2 * nbytes / _seconds(stream, device, portable)


def product_rate(device: Device, precision: str, portable: bool = False) -> float:
    dtype, rounding = ("float32", precision) if precision == "tf32" else (precision, None)
    side, flops, seconds = 512, 0.0, 0.0
    while side < _LARGEST_SIDE and seconds < _LONG_ENOUGH:
        side *= 2
        product = Topology()
        weights = product.variable("w", _noise((side, side), dtype))
        product.output("y", product.input("x", (side, side), dtype) @ weights)
        seconds = _seconds(product, device, portable, rounding)
        flops = max(flops, 2 * side**3 / seconds)
    return flops


def _noise(shape: tuple[int, ...], dtype: object) -> np.ndarray:
    return np.resize(np.linspace(-1, 1, 1021).astype(str(dtype)), shape)


def _seconds(
    topology: Topology, device: Device, portable: bool, precision: str | None = None
) -> float:
    network = Network(topology, device=device, portable=portable, precision=precision, profile=True)
    x = topology.inputs["x"]
    shape = tuple(int(size or 0) for size in x.shape or ())
    feed, times = {"x": to_device(_noise(shape, x.dtype), device)}, []
    for _ in range(_RUNS):
        network.run(feed)
        times.append(sum(launch["seconds"] for launch in network.profile()))
    return max(min(times), 1e-9)

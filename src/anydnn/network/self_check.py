"""No driver promises to take what lies beyond OpenCL C 1.2, such as inline PTX. So before the first
use of such a template for some types, it computes a small problem whose answer is known."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from anydnn.errors import DeviceError
from anydnn.graph.topology import Topology
from anydnn.kernels.examples import Example, SelfCheck, products_in_turn
from anydnn.kernels.gemm import GemmMember
from anydnn.kernels.selector import TEMPLATES, Override, generator_version
from anydnn.kernels.template import Template
from anydnn.program import Kernel, Source
from anydnn.runtime import Device
from anydnn.runtime.absent import AbsentDevice
from anydnn.runtime.cache import DiskCache
from anydnn.target import Target
from anydnn.tensor import dtype as dtypes

_TOLERANCE = 1e-2

Apart = Callable[[Device, Topology, Mapping[str, Override]], Any]
"""Gives a Runner of a topology, with these kernels forced."""


def _passed(device: Device) -> DiskCache:
    return DiskCache("self-checks", f"{device.driver}|{device.target}|{generator_version()}")


def _pending(
    kernels: Iterable[Kernel], device: Device
) -> Iterator[tuple[str, Example, Mapping[str, Override]]]:
    passed = _passed(device)
    uses = (
        (k.source.template, k.source.form, k.work.operand_types if k.work else (dtypes.float16,))
        for k in kernels
    )
    for name, form, types in dict.fromkeys(uses):
        use = " ".join(filter(None, [name, form, "for", " by ".join(map(str, types))]))
        if (found := next(_checks(name, form, device.target), None)) and not passed.get(use):
            template, check = found
            yield use, check.example(*types), {template.family: (template.name, check.parameters)}


def sources_of_checks(kernels: Iterable[Kernel], device: Device, apart: Apart) -> list[Source]:
    """Those that `check_first_uses` will need. Built with the program's, they take idle cores."""
    absent = AbsentDevice(device.target)
    for _, (topology, feed, _), forced in _pending(kernels, device):
        apart(absent, topology, forced).prepare({name: x.shape for name, x in feed.items()})
    return list(absent.sources)


def check_first_uses(kernels: Iterable[Kernel], device: Device, apart: Apart) -> None:
    """Raises DeviceError for a wrong answer. Only success is remembered."""
    for use, (topology, feed, wanted), forced in _pending(kernels, device):
        got = apart(device, topology, forced).run(feed)["y"].astype(np.float64)
        if not np.linalg.norm(got - wanted) <= _TOLERANCE * np.linalg.norm(wanted):
            raise DeviceError(f"the kernel {use} gave a wrong answer in its self-check")
        _passed(device).put(use, b"passed")


def _checks(name: str, form: str, target: Target) -> Iterator[tuple[Template[Any], SelfCheck]]:
    """A chain is checked with products in turn, by a checked member that suits the target."""
    for t in (template for template in TEMPLATES if form in template.self_checks):
        if t.name == name:
            yield t, t.self_checks[form]
        elif name == "chain" and isinstance(t, GemmMember) and t.needs(target, dtypes.float16):
            yield t, t.self_checks[form]._replace(example=products_in_turn)

"""No driver promises to take what lies beyond OpenCL C 1.2, such as inline PTX. So before the first
use of such a template for some types, it computes a small problem whose answer is known."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from anydnn.errors import DeviceError
from anydnn.graph.topology import Topology
from anydnn.kernels.examples import SelfCheck, products_in_turn
from anydnn.kernels.gemm import GemmMember
from anydnn.kernels.selector import TEMPLATES, Override, generator_version
from anydnn.kernels.template import Template
from anydnn.program import Kernel
from anydnn.runtime import Device
from anydnn.runtime.cache import DiskCache
from anydnn.target import Target
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array

_TOLERANCE = 1e-2

Evaluate = Callable[[Topology, dict[str, Array], Mapping[str, Override]], dict[str, Any]]
"""Runs a topology on a feed, with these kernels forced."""


def check_first_uses(kernels: Iterable[Kernel], device: Device, evaluate: Evaluate) -> None:
    """Raises DeviceError for a wrong answer. Only success is remembered."""
    passed = DiskCache("self-checks", f"{device.driver}|{device.target}|{generator_version()}")
    uses = (
        (k.source.template, k.source.form, k.work.operand_types if k.work else (dtypes.float16,))
        for k in kernels
    )
    for name, form, types in dict.fromkeys(uses):
        use = " ".join(filter(None, [name, form, "for", " by ".join(map(str, types))]))
        if not (found := next(_checks(name, form, device.target), None)) or passed.get(use):
            continue
        template, check = found
        topology, feed, wanted = check.example(*types)
        forced = {template.family: (template.name, check.parameters)}
        got = evaluate(topology, feed, forced)["y"].astype(np.float64)
        if not np.linalg.norm(got - wanted) <= _TOLERANCE * np.linalg.norm(wanted):
            raise DeviceError(f"the kernel {use} gave a wrong answer in its self-check")
        passed.put(use, b"passed")


def _checks(name: str, form: str, target: Target) -> Iterator[tuple[Template[Any], SelfCheck]]:
    """A chain is checked with products in turn, by a checked member that suits the target."""
    for t in (template for template in TEMPLATES if form in template.self_checks):
        if t.name == name:
            yield t, t.self_checks[form]
        elif name == "chain" and isinstance(t, GemmMember) and t.needs(target, dtypes.float16):
            yield t, t.self_checks[form]._replace(example=products_in_turn)

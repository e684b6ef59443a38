"""One self-contained HTML page about a compiled model."""

from __future__ import annotations

import json
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

from anydnn.network.runnable import Runnable
from anydnn.report.roofline import measure_roofline
from anydnn.report.timing import Records, kernel_times

_SCRIPTS = ("elements", "facts", "layout", "graph", "details", "time", "memory", "main")


def html(model: Runnable, title: str = "anydnn", profiles: Sequence[Records] = ()) -> str:
    """A page about the last run of a model or a network: its graph, kernels, times and memory.

    Times need `profile=True`. They are the last run's, or the best of several `profile()`s.
    """
    assets = files("anydnn.report") / "assets"
    data = json.dumps(_facts(model, title, profiles), separators=(",", ":"), allow_nan=False)
    return Template((assets / "page.html").read_text("utf-8")).substitute(
        style=(assets / "page.css").read_text("utf-8"),
        script="\n".join((assets / f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
        data=data.replace("<", "\\u003c"),  # Without a "<", no name can end the element.
    )


def _facts(model: Runnable, title: str, profiles: Sequence[Records]) -> dict[str, Any]:
    has_kernels = model.device.kind != "reference"
    plan = model.plan() if has_kernels else {"kernels": [], "buffers": [], "arenas": []}
    if has_kernels and model.options.profile and not profiles:
        profiles = [model.profile()]
    sources: dict[str, int] = {}
    for kernel in plan["kernels"]:
        kernel["source"] = sources.setdefault(kernel["source"], len(sources))
    for kernel, times in zip(
        plan["kernels"], kernel_times(plan["kernels"], profiles), strict=False
    ):
        kernel |= times
    return {
        "title": title,
        "device": model.device.name,
        "driver": model.device.driver,
        "precision": model.options.precision,
        "nodes": model.describe(),
        **plan,
        "sources": list(sources),
        "roofline": measure_roofline(model) if profiles and plan["kernels"] else None,
    }

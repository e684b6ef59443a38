"""One self-contained HTML page about a model."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from string import Template
from typing import Any

from anydnn.network.runnable import Runnable
from anydnn.onnx.reading.outline import Outline
from anydnn.report.roofline import measure_roofline
from anydnn.report.timing import Records, kernel_times

_SCRIPTS = ("elements", "facts", "folds", "layout", "graph", "details", "time", "memory", "main")
_OF_A_FILE = ("producer", "opsets", "metadata", "weights", "operators", "unsupported")


def html(model: Runnable, title: str = "anydnn", profiles: Sequence[Records] = ()) -> str:
    """A page about the last run of a model or a network: its graph, kernels, times and memory.

    Times need `profile=True`. They are the last run's, or the best of several `profile()`s.
    """
    return _page(_facts(model, title, profiles))


def page_of_file(
    title: str,
    survey: Mapping[str, Any],
    outline: Outline,
    model: Runnable | None = None,
    profiles: Sequence[Records] = (),
) -> str:
    """As `html`, with all that an ONNX file says. With no model, there is only that."""
    empty: dict[str, Any] = {name: [] for name in ("nodes", "kernels", "buffers", "arenas")}
    facts = _facts(model, title, profiles) if model else {"title": title, **empty}
    compiled = {node["id"]: node for node in facts["nodes"]}
    nodes = []
    for node in outline.nodes:
        # A part that runs on the host reaches the program as an input, or not at all.
        own = compiled.get(node["id"], {}) if node["type"] != "output" else {}
        learnt = {k: v for k, v in own.items() if v and k not in ("dependencies", "users")}
        nodes.append(node | learnt)
    return _page(facts | {"nodes": nodes, "file": {name: survey[name] for name in _OF_A_FILE}})


def _page(facts: Mapping[str, Any]) -> str:
    assets = files("anydnn.report") / "assets"
    data = json.dumps(facts, separators=(",", ":"), allow_nan=False)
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
    timed = kernel_times(plan["kernels"], profiles)
    for kernel, times in zip(plan["kernels"], timed, strict=False):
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

"""A session's profile, as the list of trace events that onnxruntime writes."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from anydnn.onnx.serving.model import Model
from anydnn.onnxruntime.providers import PROVIDER

_Result = TypeVar("_Result")
_MOST_EVENTS = 1_000_000


class Profile:
    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")
        self._path, self._origin = f"{prefix}_{stamp}.json", time.perf_counter()
        self._events: list[dict[str, Any]] = []
        self._lock = threading.Lock()  # A model remembers only its last run.

    def _now(self) -> float:
        return time.perf_counter() - self._origin

    def _add(self, category: str, name: str, start: float, seconds: float, **facts: Any) -> None:
        if len(self._events) < _MOST_EVENTS:
            track = {"pid": os.getpid(), "tid": threading.get_native_id()}
            span = {"ph": "X", "ts": round(start * 1e6), "dur": round(seconds * 1e6)}
            self._events.append({"cat": category, "name": name, **track, **span, "args": facts})

    def note_loaded(self) -> None:
        self._add("Session", "session_initialization", 0, self._now())

    def timed(self, model: Model, run: Callable[[], _Result]) -> _Result:
        """A kernel goes by its first node. The launches lie end to end, up to the run's end."""
        with self._lock:
            start, result, end = self._now(), run(), self._now()
            launches = [] if model.device.kind == "reference" else model.profile()
            operators = {step.name: step.operator for step in model.body.steps}
            clock = end - sum(launch["seconds"] for launch in launches)
            for launch in launches:
                nodes, kernel, seconds = launch["nodes"], launch["kernel"], launch["seconds"]
                fused = "+".join(operators[node] for node in nodes if node in operators)
                facts = {"op_name": fused or kernel, "provider": PROVIDER, "nodes": nodes}
                self._add("Node", f"{[*nodes, kernel][0]}_kernel_time", clock, seconds, **facts)
                clock += seconds
            self._add("Session", "model_run", start, end - start)
        return result

    def write(self) -> str:
        Path(self._path).write_text(json.dumps(self._events), "utf-8")
        return self._path

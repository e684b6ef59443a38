"""Prints each result as it comes, and keeps them all in a JSON file if one is asked for."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike


class Report:
    def __init__(self, device: str, path: Path | None) -> None:
        self._device = device
        self._path = path
        self._benchmark = ""
        self._results: list[dict[str, object]] = []
        self.failed = False

    def begin(self, name: str, description: str) -> None:
        self._benchmark = name
        print(f"\n{name} on {self._device}\n{description}", flush=True)

    def check(self, what: str, value: object, *, passed: bool) -> bool:
        self.failed |= not passed
        self._add(what, str(value), "ok" if passed else "FAILED")
        return passed

    def agrees(self, what: str, got: ArrayLike, wanted: ArrayLike, tolerance: float) -> bool:
        """Compares by the norm of the difference, relative to the norm of `wanted`."""
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        if got.shape != wanted.shape:
            return self.check(what, f"shape {got.shape}, not {wanted.shape}", passed=False)
        error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
        text = f"error {error:.1e}, at most {tolerance:.0e}"
        return self.check(what, text, passed=bool(error <= tolerance))

    def measure(self, what: str, value: float, unit: str, *, at_most: float | None = None) -> None:
        self._add(what, f"{value:.3g} {unit}", _verdict(value, at_most), value=value)

    def compare(
        self, what: str, ours: float, peer: str, theirs: float, *, at_most: float | None = None
    ) -> None:
        """The ratio is anydnn's time over the peer's, so less is better."""
        ratio = ours / theirs
        text = f"{ours * 1e3:.2f} ms / {peer} {theirs * 1e3:.2f} ms = {ratio:.2f}"
        self._add(what, text, _verdict(ratio, at_most), seconds=ours, peer_seconds=theirs)

    def _add(self, what: str, text: str, verdict: str, **numbers: float) -> None:
        print(f"  {what:44} {text:52} {verdict}".rstrip(), flush=True)
        labels = {"benchmark": self._benchmark, "what": what, "result": text, "verdict": verdict}
        self._results.append(labels | numbers)
        if self._path:
            contents = {"device": self._device, "results": self._results}
            self._path.write_text(json.dumps(contents, indent=2))


def _verdict(value: float, goal: float | None) -> str:
    return "" if goal is None else f"goal {goal:.3g}: {'met' if value <= goal else 'MISSED'}"

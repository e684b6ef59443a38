"""A large random forest, as scikit-learn's converter writes it."""

import tempfile
from pathlib import Path

import numpy as np

import anydnn
from benchmarks.against_cpu_runtimes import session_for
from benchmarks.report import Report
from benchmarks.setting import Setting
from benchmarks.timing import Contender, time_in_turn

TREES, ROWS, FEATURES, CLASSES = 500, 100_000, 28, 3
SAMPLES = 2_000
"""Each tree is grown on so many rows, until its leaves are pure."""
GPU_GOAL = 0.1


def _write_forest(path: Path, x: np.ndarray, random: np.random.Generator) -> None:
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    y = np.tanh(x @ random.standard_normal((FEATURES, 8))) @ random.standard_normal((8, CLASSES))
    forest = RandomForestClassifier(TREES, n_jobs=-1, random_state=0).fit(x, y.argmax(1))
    path.write_bytes(to_onnx(forest, x[:1], options={"zipmap": False}).SerializeToString())


def random_forest(setting: Setting, report: Report) -> None:
    """500 trees on 100,000 rows, from and to the host, against onnxruntime on all cores."""
    random = np.random.default_rng(0)
    rows = random.standard_normal((SAMPLES + ROWS, FEATURES), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        _write_forest(path := Path(folder, "forest.onnx"), rows[:SAMPLES], random)
        model, session = anydnn.load(path, device=setting.device), session_for(path)
    feed = {"X": rows[SAMPLES:]}
    (labels, scores), (their_labels, their_scores) = model(**feed), session.run(None, feed)
    report.agrees("probabilities", scores, their_scores, 1e-5)
    # onnxruntime's threads add in an order of their own, which may tip a tie.
    first, second = np.sort(their_scores, 1)[:, :-3:-1].T
    differing = int(((labels != their_labels) & (first - second > 1e-5)).sum())
    report.check("labels that differ, ties aside", differing, passed=not differing)
    contenders = Contender(lambda: model.run(feed)), Contender(lambda: session.run(None, feed))
    ours, theirs = time_in_turn(*contenders, rounds=3)
    goal = GPU_GOAL if setting.device.kind == "gpu" else None
    report.compare(f"{TREES} trees, {ROWS:,} rows", ours, "onnxruntime", theirs, at_most=goal)

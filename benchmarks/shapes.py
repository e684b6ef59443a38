"""Models whose shapes change with every call, beside onnxruntime."""

import itertools
import time

import numpy as np

from benchmarks.against_cpu_runtimes import session_for
from benchmarks.models import FOLDER
from benchmarks.report import Report
from benchmarks.setting import Setting

CALLS, WARM_CALLS, TOKENS = 200, 20, 100


def minilm(setting: Setting, report: Report) -> None:
    """MiniLM over 200 calls with batch 1 to 16 and 3 to 256 tokens."""
    model = setting.load(setting.minilm.path, exact_shapes=False)
    oracle = session_for(setting.minilm.path)
    random = np.random.default_rng(0)
    shapes = [*random.integers((1, 3), (17, 257), (CALLS - 2, 2)).tolist(), [1, 3], [16, 256]]
    worst = 0.0
    for number, shape in enumerate(shapes):
        inputs = setting.minilm.inputs(*shape)
        got, wanted = model(**inputs), oracle.run(None, inputs)[0]
        worst = np.maximum(worst, np.linalg.norm(got - wanted) / np.linalg.norm(wanted))
        if number == WARM_CALLS:
            builds = model.stats.builds
    report.check("the worst call", f"error {worst:.1e}, at most 1e-04", passed=bool(worst <= 1e-4))
    report.measure("in all", model.stats.compilations, "compilations", at_most=6)

    def seconds(inputs: dict[str, np.ndarray]) -> float:
        start = time.perf_counter()
        model.run(inputs)
        return time.perf_counter() - start

    # Short inputs, so that the run's own jitter does not drown what is measured.
    unseen = [
        shape for shape in itertools.product((1, 2), range(4, 30)) if list(shape) not in shapes
    ]
    extra = [seconds(inputs := setting.minilm.inputs(*shape)) - seconds(inputs) for shape in unseen]
    report.measure(
        "a new shape's median extra time", float(np.median(extra)) * 1e3, "ms", at_most=5
    )
    report.measure("once warm, the driver built", model.stats.builds - builds, "kernels", at_most=0)


def generation(setting: Setting, report: Report) -> None:
    """100 greedy tokens from distilgpt2, with its keys and values on the device."""
    from examples.generate import export, generate

    path = FOLDER / "distilgpt2.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        export.export(path)
    model, oracle = setting.load(path, exact_shapes=False), session_for(path)
    prompt = generate.load_tokenizer().encode("The history of computing began when").ids
    got = list(itertools.islice(generate.generate(model, prompt), TOKENS))

    wanted, cache = [], generate.empty_cache(model)
    for _ in range(TOKENS):
        logits, *present = oracle.run(
            None, {"input_ids": np.array([wanted[-1:] or prompt]), **cache}
        )
        cache = dict(zip(cache, present, strict=True))
        wanted.append(int(logits.argmax()))
    same = sum(a == b for a, b in zip(got, wanted, strict=True))
    report.check("tokens equal to onnxruntime's", f"{same} of {TOKENS}", passed=same == TOKENS)
    report.measure("in all", model.stats.compilations, "compilations", at_most=4)

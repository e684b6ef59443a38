"""Generator beside onnxruntime-genai and llama.cpp on the CPU, with all host work counted."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import anydnn
from benchmarks.against_cpu_runtimes import session_for
from benchmarks.models import FOLDER
from benchmarks.report import Report
from benchmarks.setting import Setting
from benchmarks.startup import Processes
from benchmarks.timing import time_tokens

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKEN_GOAL, MEMORY_GOAL = 1.1, 1.15
PROMPTS, TOKENS, ROUNDS, BATCH = (128, 1024), 64, 5, 8
MARGINS = {"int4": 0.5, "fp32": 1e-3}
"""By how much onnxruntime may prefer another token. The 4-bit file lets it round to 8 bits."""
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_SENTENCE = "In {} the keeper of the lighthouse wrote down every ship that passed the cape. "


def smollm2_folder(precision: str) -> Path:
    """As onnxruntime-genai's builder makes it for a CPU."""
    folder = FOLDER / f"smollm2-{precision}"
    if not (folder / "tokenizer.json").exists():  # It is written last.
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", REPOSITORY]
        command += ["-o", str(folder), "-p", precision, "-e", "cpu", "-c", str(FOLDER / "hub")]
        command += ["--extra_options", "hf_token=false"]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise RuntimeError(done.stderr[-2000:])
    return folder


def smollm2(setting: Setting, report: Report) -> None:
    """SmolLM2-135M in 4 bits and float32, against onnxruntime-genai and llama.cpp on the CPU."""
    for precision in MARGINS:
        _benchmark(setting, report, precision)


def _benchmark(setting: Setting, report: Report, precision: str) -> None:
    folder, before = smollm2_folder(precision), setting.device.allocated_bytes
    generator, peer = anydnn.Generator(folder, device=setting.device), _genai_model(folder)
    text = generator.encode("".join(map(_SENTENCE.format, range(1800, 1900))))

    def ours(prompt: Any, **keywords: Any) -> Iterator[Any]:
        generator.forget()
        tokens = generator.tokens(prompt, max_tokens=TOKENS, ignore_end=True, **keywords)
        # One item for each step.
        return islice(tokens, 0, None, len(prompt) if isinstance(prompt[0], list) else 1)

    for length in PROMPTS:
        what, prompt, tokens, held = f"{precision}, {length} tokens", text[:length], [], 0
        for token in ours(prompt):
            tokens.append(token)
            now = setting.device.allocated_bytes - before
            held = max(held, now, generator.model.stats.peak_bytes)
        margin, cache_bytes = _replayed(folder, prompt, tokens)
        outcome = f"at most {margin:.2g} below onnxruntime's best logit"
        if not report.check(f"{what}: each token is", outcome, passed=margin <= MARGINS[precision]):
            continue
        needed = cache_bytes + (folder / "model.onnx.data").stat().st_size
        report.measure(
            f"{what}: memory / weights and cache", held / needed, "", at_most=MEMORY_GOAL
        )
        (first, each), (peer_first, peer_each) = time_tokens(
            partial(ours, prompt), partial(_genai_tokens, peer, prompt)
        )
        report.compare(f"{what}: a token", each, "genai", peer_each, at_most=TOKEN_GOAL)
        report.compare(f"{what}: the prompt", first, "genai", peer_first)
        if precision == "int4" and setting.gguf:
            report.compare(f"{what}: a token", each, "llama.cpp", _llama(setting.gguf, length))

    prompt = text[: PROMPTS[0]]
    ways = {
        "sampled, top 50": partial(ours, prompt, temperature=0.8, top_k=50, top_p=0.9),
        "sampled, top_p alone": partial(ours, prompt, temperature=0.8, top_k=0, top_p=0.9),
        f"{BATCH} sequences": partial(ours, [text[n:][: len(prompt)] for n in range(BATCH)]),
        f"{BATCH} ragged sequences": partial(ours, [prompt[n:] for n in range(BATCH)]),
    }
    (_, greedy), *others = time_tokens(partial(ours, prompt), *ways.values(), rounds=3)
    for way, (_, each) in zip(ways, others, strict=True):
        report.compare(f"{precision}, {way}: a step", each, "one, greedy", greedy)
    _starting(setting, report, precision, prompt, next(ours(prompt)))


def _starting(
    setting: Setting, report: Report, precision: str, prompt: list[int], expected: int
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        feeds = [{"tokens": np.array(prompt)}]
        processes = Processes(setting.device, folder, smollm2_folder(precision), feeds)
        for when in ("empty caches", "a later process"):
            (token, _), figures = processes.run("first_tokens")
            what = f"{precision}, {when}"
            report.check(f"{what}: first token", token, passed=token == expected)
            report.measure(f"{what}: it comes after", figures["first"], "s")
            report.measure(f"{what}: the second after", figures["second"], "s")


def _replayed(folder: Path, prompt: list[int], tokens: list[int]) -> tuple[float, int]:
    """How far the worst token is from onnxruntime's choice, and the bytes of its cache."""
    session, ids = session_for(folder / "model.onnx"), np.array([prompt + tokens[:-1]])
    depth = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]["head_size"]
    feed = {
        x.name: np.zeros((1, x.shape[1], 0, depth), np.float32) for x in session.get_inputs()[2:]
    }
    logits, *cache = session.run(None, {**feed, "input_ids": ids, "attention_mask": ids * 0 + 1})
    logits = logits[0, -len(tokens) :]
    margins = logits.max(1) - logits[range(len(tokens)), tokens]
    return float(margins.max()), sum(x.nbytes for x in cache)


def _genai_model(folder: Path) -> Any:
    import onnxruntime_genai

    config = onnxruntime_genai.Config(str(folder))
    # Its default can count cores that a container lacks.
    session = {"session_options": {"intra_op_num_threads": CORES}}
    config.overlay(json.dumps({"model": {"decoder": session}}))
    return onnxruntime_genai.Model(config)


def _genai_tokens(model: Any, prompt: list[int]) -> Iterator[int]:
    """Its cache is shared between past and present, and no longer than it must be."""
    import onnxruntime_genai

    parameters, length = onnxruntime_genai.GeneratorParams(model), len(prompt) + TOKENS
    parameters.set_search_options(do_sample=False, min_length=length, max_length=length)
    generator = onnxruntime_genai.Generator(model, parameters)
    generator.append_tokens(np.array(prompt, np.int32))
    for _ in range(TOKENS):
        generator.generate_next_token()
        yield int(generator.get_next_tokens()[0])


def _llama(gguf: Path, length: int) -> float:
    """The seconds for a token, by its own benchmark, which leaves out sampling."""
    options = f"-p 0 -n {TOKENS} -d {length} -t {CORES} -r {ROUNDS} -ngl 0 -o json".split()
    (result,) = json.loads(subprocess.check_output(["llama-bench", "-m", gguf, *options]))
    return 1 / statistics.median(result["samples_ts"])

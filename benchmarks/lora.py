"""A LoRA step of a 4-bit Llama beside peft's, under torch.compile with bfloat16 weights.

    python -m benchmarks.lora [--tiny] [--layers N]

Each contender prepares in a process of its own, all at once. They are then timed in turn.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.report import Report
from benchmarks.seeded_decoder import Shape, transformers_model, write_folder
from benchmarks.timing import Contender

RANK, ALPHA, LEARNING_RATE = 8, 16, 2e-4
CHECKED_STEPS, ROUNDS, STEPS_IN_A_TURN = 4, 3, 3
GB = 10**9
AMPLE = 40 * GB
TINY = Shape(layers=2, width=64, inner=128, heads=4, key_heads=2, vocabulary=512, context=256)


class Side(NamedTuple):
    contender: Contender
    peak_bytes: Callable[[], int]


_side: Side
"""That of this process."""


def tokens_for(shape: Shape, sizes: tuple[int, int]) -> np.ndarray:
    """Of few words, so that a few steps lower the loss by far more than rounding does."""
    return np.random.default_rng(0).integers(min(shape.vocabulary, 64), size=sizes)


def first_factor(layer: str, inputs: int) -> np.ndarray:
    """(inputs, rank), in numbers that 16 bits hold."""
    steps = np.random.default_rng(zlib.crc32(layer.encode())).integers(-64, 65, (inputs, RANK))
    return (steps * 2.0 ** -(6 + inputs.bit_length() // 2)).astype(np.float32)


def with_peft(model: Any, factor_of: Callable[[str, int], np.ndarray]) -> Any:
    """Adapters as in a builder's folder, whose Q, K and V are one layer with one first factor.

    `factor_of` takes the layer's name in that folder, and its inputs.
    """
    import peft
    import torch

    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    adapted, shared = peft.get_peft_model(model, config), {}
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            own, down = name.replace("self_attn", "attn"), layer.lora_A["default"]
            own = own[:-6] + "qkv_proj" if own[-7:-5] in (".q", ".k", ".v") else own
            down.weight.data.copy_(torch.tensor(factor_of(own, down.in_features).T))
            down.weight = shared.setdefault(own, down.weight)
    return adapted


def _theirs(shape: Shape, sizes: tuple[int, int]) -> Side:
    """As transformers' Trainer has it with bf16=True. All layers share one compiled graph."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers_model(shape, torch.bfloat16, device)
    adapted = with_peft(model, first_factor).train()
    model.enable_input_require_grads()  # Or the first layer would be compiled apart.
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)
    learning = [x for x in adapted.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(learning, LEARNING_RATE, fused=True)
    tokens = torch.from_numpy(tokens_for(shape, sizes)).to(device)

    def step() -> Any:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = adapted(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    if device == "cpu":
        return Side(Contender(step), lambda: 0)

    def peak_bytes() -> int:
        """Of one step's tensors, without what loading or the allocator's cache took."""
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated()

    return Side(Contender(step, torch.cuda.synchronize), peak_bytes)


def _ours(shape: Shape, sizes: tuple[int, int], folder: Path, limit: int | None) -> Side:
    import anydnn

    model = anydnn.load(folder / "model.onnx", precision="bfloat16", memory_limit=limit)
    optimizer, tokens = anydnn.AdamW(LEARNING_RATE), tokens_for(shape, sizes)
    trainer = anydnn.Trainer(model, "next_token", optimizer, lora=RANK, lora_alpha=ALPHA)
    for name in trainer.weights:
        if name.endswith("lora_A"):
            layer = name.partition(".MatMul")[0]
            model.write(name, first_factor(layer, shape.matrices[layer][1]))
    contender = Contender(lambda: trainer.step(tokens), model.device.synchronize)
    return Side(contender, lambda: trainer.stats.peak_bytes)


def _prepare(name: str, make: Callable[..., Side], *arguments: Any) -> tuple[list[float], int]:
    global _side
    start, _side = time.monotonic(), make(*arguments)
    losses, peak = [float(_side.contender.run()) for _ in range(CHECKED_STEPS)], _side.peak_bytes()
    print(
        f"  {name} is ready after {time.monotonic() - start:.0f} s: losses {np.round(losses, 4)}, "
        f"{peak / GB:.2f} GB, and {_seconds() * 1e3:.1f} ms while the others prepare",
        flush=True,
    )
    return losses, peak


def _seconds() -> float:
    _side.contender.seconds_per_run(1)
    return _side.contender.seconds_per_run(STEPS_IN_A_TURN)


class Process:
    def __init__(self, name: str, make: Callable[..., Side], *arguments: Any) -> None:
        self.name, self.times = name, []
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._prepared: Future[Any] = self._pool.submit(_prepare, name, make, *arguments)

    def is_ready(self, report: Report) -> bool:
        """It waits. Those that fail leave the others' figures standing."""
        if error := self._prepared.exception():
            return report.check(self.name, f"{error!r}\n{error.__cause__}", passed=False)
        self.losses, self.peak_bytes = self._prepared.result()
        return True

    def time(self) -> None:
        self.times.append(self._pool.submit(_seconds).result())


def compare(ours: Process, theirs: Process, report: Report, has_goals: bool) -> None:
    falls = (np.subtract(side.losses[0], side.losses[1:]) for side in (ours, theirs))
    report.agrees(f"{ours.name}: losses", ours.losses, theirs.losses, 1e-2)
    report.agrees(f"{ours.name}: their fall", *falls, 1e-1)
    own, other = (statistics.median(side.times) for side in (ours, theirs))
    report.compare(ours.name, own, "peft", other, at_most=1.0 if has_goals else None)
    if theirs.peak_bytes:
        share = ours.peak_bytes / theirs.peak_bytes
        report.measure(
            f"{ours.name}: memory", share, "of peft's", at_most=0.5 if has_goals else None
        )


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.lora", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a shape that any CPU manages")
    parser.add_argument("--layers", type=int, default=Shape().layers, help="the goals are for 16")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    shape, length = (TINY, 64) if arguments.tiny else (Shape(layers=arguments.layers), 1024)
    report = Report("the default device", arguments.json)
    report.begin("lora", f"Rank {RANK} on every linear layer of {shape}")
    theirs = Process("peft", _theirs, shape, (4, length))
    with tempfile.TemporaryDirectory() as scratch:
        # A file that declared float16 would be computed in that, whatever the precision.
        folder = write_folder(Path(scratch), shape, "int4", np.float32)

        def ours(batch: int, note: str = "", limit: int | None = None) -> Process:
            return Process(
                f"{batch} x {length}{note}", _ours, shape, (batch, length), folder, limit
            )

        usual, keeping, single = ours(4), ours(4, ", nothing recomputed", AMPLE), ours(1)
        ready = [x for x in (usual, keeping, single, theirs) if x.is_ready(report)]
        for side in ready * ROUNDS:
            side.time()
    for side in ready:
        report.measure(f"{side.name}: a step", statistics.median(side.times) * 1e3, "ms")
    if single in ready:
        report.measure(f"{single.name}: memory", single.peak_bytes / GB, "GB", at_most=3)
    for side in (usual, keeping):
        if side in ready and theirs in ready:
            compare(side, theirs, report, has_goals=side is usual)
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())

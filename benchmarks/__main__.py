"""Builds the models, checks anydnn's outputs, then times it and its peers in turn."""

import argparse
import gc
import sys
import traceback
from pathlib import Path

from anydnn import Error
from anydnn.runtime import Device, select_device
from benchmarks import (
    against_cpu_runtimes,
    against_pytorch,
    against_tinygrad,
    algorithms,
    attention,
    checking,
    endurance,
    forest,
    generation,
    memory,
    products,
    scaling,
    shapes,
    small_calls,
    startup,
    symbolic,
    training,
)
from benchmarks.models import MiniLM, ResNet50
from benchmarks.report import Report
from benchmarks.setting import Setting

BENCHMARKS = {
    "resnet50": against_cpu_runtimes.resnet50,
    "minilm": against_cpu_runtimes.minilm,
    "vit": against_cpu_runtimes.vit,
    "int8": against_cpu_runtimes.int8,
    "qdq": against_cpu_runtimes.qdq,
    "architectures": against_cpu_runtimes.architectures,
    "members": against_pytorch.members,
    "pytorch": against_pytorch.eager,
    "tinygrad": against_tinygrad.resnet50,
    "symbolic": symbolic.both_models,
    "shapes": shapes.minilm,
    "generate": shapes.generation,
    "products": products.few_rows,
    "attention": attention.decoder,
    "algorithms": algorithms.against_onnxruntime,
    "generation": generation.smollm2,
    "forest": forest.random_forest,
    "startup": startup.resnet50,
    "changing": startup.changing_shapes,
    "memory": memory.large_model,
    "calls": small_calls.both,
    "training": training.step,
    "checking": checking.steps,
    "endurance": endurance.repetition,
    "scaling": scaling.long_graphs,
}


def default_names(device: Device) -> list[str]:
    if device.target.nvidia_sm:
        return ["members", "pytorch", "tinygrad", "symbolic", "startup", "training"]
    return [
        "resnet50",
        "minilm",
        "vit",
        "int8",
        "qdq",
        "architectures",
        "symbolic",
        "shapes",
        "generate",
        "generation",
        "startup",
        "changing",
        "training",
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"  {name:12}{run.__doc__}" for name, run in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", help="default: those that suit the device")
    parser.add_argument("--device", help="a kind, an index or part of a name")
    parser.add_argument("--batch", type=int, help="the large batch: 64 on a GPU, 4 on a CPU")
    parser.add_argument("--resnet-weights", type=Path, help="a local copy of microsoft/resnet-50")
    parser.add_argument("--offline", action="store_true", help="give MiniLM seeded random weights")
    parser.add_argument("--gguf", type=Path, help="SmolLM2 in Q4_0, for llama-bench on the PATH")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(BENCHMARKS)}")
    return arguments


def main() -> int:
    """Fails if an output is wrong or a benchmark breaks. A missed speed goal is only reported."""
    arguments = parse_arguments()
    device = select_device(arguments.device)
    setting = Setting(
        device,
        large_batch=arguments.batch or (64 if device.kind == "gpu" else 4),
        resnet=ResNet50(arguments.resnet_weights),
        minilm=MiniLM(pretrained=not arguments.offline),
        gguf=arguments.gguf,
    )
    report = Report(f"{device.name} ({device.driver})", arguments.json)
    for name in arguments.names or default_names(device):
        report.begin(name, BENCHMARKS[name].__doc__ or "")
        try:
            BENCHMARKS[name](setting, report)
        except Exception as error:  # The other benchmarks are still worth having.
            traceback.print_exc()
            report.check("runs to its end", type(error).__name__, passed=False)
        gc.collect()
    return int(report.failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(str(error))

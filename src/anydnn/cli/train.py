"""`anydnn train`"""

from __future__ import annotations

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from anydnn.cli import options
from anydnn.cli.files import read_inputs
from anydnn.cli.printing import device_record, print_json, print_table, printable
from anydnn.errors import InputError
from anydnn.images import preprocessing_of
from anydnn.onnx import Model, load
from anydnn.train import Ranks
from anydnn.train.checkpoint import Progress
from anydnn.train.data import ArraySamples, Samples
from anydnn.train.images import ImageSamples
from anydnn.train.job import Job, Recipe

OptimizerName = StrEnum("OptimizerName", ["adamw", "adam", "sgd"])
ScheduleName = StrEnum("ScheduleName", ["cosine", "constant"])
LossName = StrEnum("LossName", ["cross_entropy", "mse", "binary_cross_entropy"])
BatchNorm = StrEnum("BatchNorm", ["train", "frozen"])
Option = typer.Option

_INTERRUPTED = 130


def train(
    source: options.ModelArgument,
    data: Annotated[
        Path,
        typer.Argument(help="A folder of images for each class, or an .npz of inputs and labels."),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The ONNX file to write.")],
    epochs: Annotated[int, Option(min=1)] = 3,
    batch_size: Annotated[int, Option(min=1, help="Over all MPI ranks.")] = 32,
    lr: Annotated[
        float | None,
        Option(min=0, help="At its peak. Default: 0.001 with batch norm or LoRA, else 0.0001."),
    ] = None,
    optimizer: OptimizerName = OptimizerName.adamw,
    weight_decay: Annotated[float | None, Option(help="Default: 0.01 for adamw, else 0.")] = None,
    schedule: ScheduleName = ScheduleName.cosine,
    validation: Annotated[float, Option(help="The share of the samples to hold out.")] = 0.1,
    loss: LossName = LossName.cross_entropy,
    keep_head: Annotated[
        bool, Option("--keep-head", help="Even if the data has another number of classes.")
    ] = False,
    batch_norm: BatchNorm = BatchNorm.train,
    lora: Annotated[int | None, Option(min=1, help="Train adapters of this rank.")] = None,
    trainable: Annotated[
        list[str] | None, Option(help="A pattern for the weights to train. May be repeated.")
    ] = None,
    clip_norm: Annotated[float | None, Option(min=0)] = None,
    accumulate: Annotated[int, Option(min=1, help="Batches for each update.")] = 1,
    image_size: options.SizeOption = None,
    resize: options.ResizeOption = None,
    stretch: options.StretchOption = None,
    mean: options.MeanOption = "",
    std: options.StdOption = "",
    bgr: options.BgrOption = None,
    seed: Annotated[int, Option(min=0)] = 0,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint, if any.")] = False,
    checkpoint_seconds: Annotated[float, Option(min=0, help="Between checkpoints.")] = 60,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    portable: options.PortableOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Fine-tune a model, and save it as plain ONNX."""
    settings = options.image_settings(image_size, resize, mean, std, bgr, stretch)
    recipe = Recipe(
        epochs=epochs,
        batch_size=batch_size,
        lr=lr or 0.0,
        optimizer=optimizer.value,
        weight_decay=weight_decay,
        schedule=schedule.value,
        validation=validation,
        loss=loss.value,
        keep_head=keep_head,
        batch_norm="train" if batch_norm is BatchNorm.train else "frozen",
        lora=lora,
        trainable=trainable or None,
        clip_norm=clip_norm,
        accumulate=accumulate,
        seed=seed,
    )
    ranks = Ranks.world()
    try:
        narrowed = precision.value if precision else None
        model = load(source, device=ranks.device(device), precision=narrowed, portable=portable)
        if lr is None:
            recipe = recipe.with_usual_lr(model)
        job = Job(model, _samples(data, model, settings), recipe, output, resume=resume)
        history = _run(job, checkpoint_seconds, is_quiet=as_json or ranks.rank > 0)
    except Exception:
        ranks.fail()
        raise
    if ranks.rank == 0:
        _report(job, history, as_json)


def _samples(data: Path, model: Model, image_settings: dict[str, Any]) -> Samples:
    names = [port.name for port in model.inputs]
    if not data.exists() or not (data.is_dir() or data.suffix.lower() == ".npz"):
        raise InputError(f"{data} is neither a folder nor an .npz file")
    if not data.is_dir():
        return ArraySamples(read_inputs([str(data)], names), names)
    return ImageSamples(data, names[0], preprocessing_of(model, **image_settings))


def _run(job: Job, checkpoint_seconds: float, *, is_quiet: bool) -> list[dict[str, float]]:
    def say(text: str) -> None:
        if not is_quiet:
            print(printable(text), file=sys.stderr)

    def after_epoch(progress: Progress) -> None:
        if not progress.batch:
            say(", ".join(f"{_title(key)} {x:.4g}" for key, x in progress.history[-1].items()))

    start = job.trainer.progress
    say(
        f"Training {len(job.trainer.weights)} weight tensors on {len(job.training):,} samples "
        f"({len(job.held_out):,} held out) at a rate of {job.recipe.lr:g}, "
        f"on {job.model.device.name}"
    )
    if isinstance(job.samples, ImageSamples):
        say(f"Preprocessing: {job.samples.preprocessing} ({job.samples.preprocessing.origin})")
    if job.new_classes:
        say(f"The model has a new head, for {job.new_classes} classes")
    if start.epoch or start.batch:
        say(f"Resuming after {start.epoch} epochs and {start.batch} batches")
    try:
        return job.run(checkpoint_seconds, after_epoch)
    except KeyboardInterrupt:
        if job.checkpoint.exists() and job.trainer.ranks.rank == 0:
            print(
                f"Stopped. --resume goes on from {printable(str(job.checkpoint))}", file=sys.stderr
            )
        raise typer.Exit(_INTERRUPTED) from None


def _title(key: str) -> str:
    return key.replace("_", " ")


def _report(job: Job, history: list[dict[str, float]], as_json: bool) -> None:
    if as_json:
        files = {"output": str(job.output), "curves": str(job.picture)}
        labels = {"labels": job.samples.class_names, "history": history}
        print_json({"device": device_record(job.model.device), **files, **labels})
        return
    print_table(
        [_title(key) for key in history[0]], ([f"{x:.4g}" for x in row.values()] for row in history)
    )
    print(
        f"\nSaved to {printable(str(job.output))}; the curves are in {printable(str(job.picture))}"
    )

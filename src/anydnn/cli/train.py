"""`anydnn train`"""

from __future__ import annotations

import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from anydnn.cli import options
from anydnn.cli.files import check_spares_inputs
from anydnn.cli.printing import device_record, print_json, print_table, printable
from anydnn.cli.samples import read_samples
from anydnn.onnx import load
from anydnn.train import Ranks
from anydnn.train.checkpoint import Progress
from anydnn.train.tasks.images import ImageSamples
from anydnn.train.tasks.job import Job, Recipe, earlier_notes, matches_by_name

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
    validation: Annotated[
        str | None,
        Option(
            metavar="SHARE|DATA",
            help="The share of the samples to hold out, or other data to validate on. "
            "Default: the data's own validation folder, else 0.1.",
        ),
    ] = None,
    loss: LossName = LossName.cross_entropy,
    keep_head: Annotated[
        bool, Option("--keep-head", help="Even if the data has only some of its classes.")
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
        validation=0.0,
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
        model = load(source, **options.for_load(ranks.device(device), precision, portable, None))
        earlier = earlier_notes(output) if resume else None
        is_by_name = matches_by_name(earlier)
        samples, held_out, part = read_samples(data, validation, model, settings, is_by_name)
        images = samples.paths if isinstance(samples, ImageSamples) else []
        # The model's own file may be tuned in place.
        check_spares_inputs(output, None, [data, part, *images, *model.origin.data_files])
        recipe = replace(recipe.with_usual_lr(model) if lr is None else recipe, validation=held_out)
        job = Job(model, samples, recipe, output, earlier)
        history = _run(job, part, checkpoint_seconds, is_quiet=as_json or ranks.rank > 0)
    except Exception:
        ranks.fail()
        raise
    if ranks.rank == 0:
        _report(job, history, as_json)


def _class_counts(job: Job) -> list[dict[str, Any]]:
    if not (names := job.samples.class_names):
        return []
    training, held_out = (
        np.bincount(job.samples.targets[part], minlength=len(names)).tolist()
        for part in (job.training, job.held_out)
    )
    return [
        {"name": name, "training": count, "held_out": others}
        for name, count, others in zip(names, training, held_out, strict=True)
        if count or others
    ]


def _run(
    job: Job, part: Path | None, checkpoint_seconds: float, *, is_quiet: bool
) -> list[dict[str, float]]:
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
    for line in job.trainer.summary.splitlines():
        say(line)
    for row in _class_counts(job):
        say(f"  {row['name']}: {row['training']:,} ({row['held_out']:,} held out)")
    if part:
        say(f"Validating on {part}")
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
        labels = {"labels": job.samples.class_names, "classes": _class_counts(job)}
        print_json(
            {"device": device_record(job.model.device), **files, **labels, "history": history}
        )
        return
    print_table(
        [_title(key) for key in history[0]], ([f"{x:.4g}" for x in row.values()] for row in history)
    )
    print(
        f"\nSaved to {printable(str(job.output))}; the curves are in {printable(str(job.picture))}"
    )

"""`anydnn train`"""

from __future__ import annotations

from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from anydnn.cli import options
from anydnn.cli.files import check_spares_inputs
from anydnn.cli.printing import device_record, print_json, print_note, printable
from anydnn.cli.tasks import DataArgument, given, name_skipped, title, with_task_options
from anydnn.errors import InputError
from anydnn.train import Ranks
from anydnn.train.checkpoint import Progress
from anydnn.train.tasks.job import Job, earlier_notes
from anydnn.train.tasks.kinds import task_for
from anydnn.train.tasks.task import Request

OptimizerName = StrEnum("OptimizerName", ["adamw", "adam", "sgd"])
ScheduleName = StrEnum("ScheduleName", ["cosine", "constant"])
LossName = StrEnum("LossName", ["cross_entropy", "mse", "binary_cross_entropy"])
BatchNorm = StrEnum("BatchNorm", ["train", "frozen"])
Keep = StrEnum("Keep", ["best", "last"])
Option = typer.Option

_INTERRUPTED = 130


@with_task_options(is_training=True)
def train(
    source: options.ModelArgument,
    data: DataArgument,
    output: Annotated[Path, Option("--output", "-o", help="The file or folder to write.")],
    epochs: Annotated[int | None, Option(min=1, help="Default: 3.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Over all MPI ranks.")] = None,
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
    keep: Annotated[
        Keep | None, Option(help="Which epoch to save. Default: the best on validation.")
    ] = None,
    patience: Annotated[
        int | None, Option(min=1, help="Stop after so many epochs with no better validation.")
    ] = None,
    loss: Annotated[LossName | None, Option(help="Default: as the targets suggest.")] = None,
    keep_head: Annotated[
        bool, Option("--keep-head", help="Even if the data has only some of its classes.")
    ] = False,
    batch_norm: BatchNorm = BatchNorm.train,
    lora: Annotated[int | None, Option(min=1, help="Train adapters of this rank.")] = None,
    lora_alpha: Annotated[
        float | None, Option(help="Adapters are scaled by this over their rank. Default: the rank.")
    ] = None,
    lora_dropout: Annotated[float | None, Option(help="On the adapters' inputs.")] = None,
    trainable: Annotated[
        list[str] | None, Option(help="A pattern for the weights to train. May be repeated.")
    ] = None,
    clip_norm: Annotated[float | None, Option(min=0)] = None,
    accumulate: Annotated[int | None, Option(min=1, help="Batches for each update.")] = None,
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
    memory_limit: Annotated[
        float | None,
        Option(min=0.001, max=1e6, metavar="GB", help="Beyond it, activations are computed twice."),
    ] = None,
    portable: options.PortableOption = False,
    as_json: options.JsonOption = False,
    **own: Any,
) -> None:
    """Fine-tune a model, and save it as plain ONNX."""
    images = options.image_settings(image_size, resize, mean, std, bgr, stretch)
    chosen = given(
        epochs=epochs,
        batch_size=batch_size,
        lr=lr,
        optimizer=optimizer,
        weight_decay=weight_decay,
        schedule=schedule,
        keep=keep,
        patience=patience,
        loss=loss,
        keep_head=keep_head,
        batch_norm=batch_norm,
        lora=lora,
        lora_alpha=lora_alpha,
        lora_dropout=lora_dropout,
        trainable=trainable or None,
        clip_norm=clip_norm,
        accumulate=accumulate,
        seed=seed,
    )
    ranks = Ranks.world()
    try:
        loading = options.for_load(ranks.device(device), precision, portable, None)
        loading |= given(memory_limit=memory_limit and int(memory_limit * 1e9))
        earlier, held_out = earlier_notes(output) if resume else None, _share_or_part(validation)
        task = task_for(Request(source, data, held_out, given(**own), loading, images, earlier))
        name_skipped(task)
        check_spares_inputs(output, None, chain([data, task.part], task.files()))
        job = Job(task, chosen, output)
        history = _run(job, checkpoint_seconds, is_quiet=as_json or ranks.rank > 0)
    except Exception:
        ranks.fail()
        raise
    if ranks.rank == 0:
        _report(job, history, as_json)


def _share_or_part(validation: str | None) -> Path | float | None:
    try:
        return None if validation is None else float(validation)
    except ValueError:
        if not (part := Path(str(validation))).exists():
            raise InputError(
                f"--validation {validation} is no share such as 0.1, no folder and no file"
            ) from None
        return part


def _introduce(job: Job) -> None:
    print_note(
        f"Training {len(job.trainer.weights)} weight tensors on {len(job.training):,} samples "
        f"({len(job.held_out):,} held out) at a rate of {job.recipe.lr:g}, "
        f"on {job.task.model.device.name}"
    )
    for line in job.trainer.summary.splitlines():
        print_note(line)
    for line in job.task.description(job.training, job.held_out):
        print_note(line)
    if job.task.part:
        print_note(f"Validating on {job.task.part}")
    start = job.trainer.progress
    if start.epoch or start.batch:
        print_note(f"Resuming after {start.epoch} epochs and {start.batch} batches")


def _run(job: Job, checkpoint_seconds: float, *, is_quiet: bool) -> list[dict[str, float]]:
    def after_epoch(progress: Progress) -> None:
        if not progress.batch and not is_quiet:
            measures = (
                f"{title(k)} {x:.4g}" for k, x in progress.history[-1].items() if k != "epoch"
            )
            print(f"epoch {progress.epoch}", *measures, sep=", ", flush=True)

    if not is_quiet:
        _introduce(job)
    try:
        return job.run(checkpoint_seconds, after_epoch)
    except KeyboardInterrupt:
        if job.checkpoint.exists() and job.trainer.ranks.rank == 0:
            print_note(f"Stopped. --resume goes on from {job.checkpoint}")
        raise typer.Exit(_INTERRUPTED) from None


def _report(job: Job, history: list[dict[str, float]], as_json: bool) -> None:
    kept = job.trainer.best_epoch if job.keeps_best else len(history)
    if as_json:
        files = {"output": str(job.output), "curves": str(job.picture), "saved_epoch": kept}
        own = job.task.record(job.training, job.held_out) | {"skipped": list(job.task.skipped)}
        print_json(
            {"device": device_record(job.task.model.device), **files, **own, "history": history}
        )
        return
    if len(history) < job.recipe.epochs:
        print(f"Stopped early: no epoch after {job.trainer.best_epoch} validated better")
    output, picture = printable(str(job.output)), printable(str(job.picture))
    print(f"Saved epoch {kept} to {output}; the curves are in {picture}")

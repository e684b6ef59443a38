"""`anydnn evaluate`"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
import typer

from anydnn.cli import options
from anydnn.cli.printing import device_record, device_title, print_facts, print_json, print_table
from anydnn.cli.tasks import DataArgument, given, name_skipped, title, with_task_options
from anydnn.progress import progress
from anydnn.train import Ranks
from anydnn.train.fitting import Batch
from anydnn.train.tasks.data import Loader
from anydnn.train.tasks.kinds import task_for
from anydnn.train.tasks.recipe import TrainingRecipe
from anydnn.train.tasks.task import Request

_WIDEST_MATRIX = 20
_COMMONEST_MISTAKES = 20


@with_task_options(is_training=False)
def evaluate(
    source: options.ModelArgument,
    data: DataArgument,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Over all MPI ranks.")] = None,
    image_size: options.SizeOption = None,
    resize: options.ResizeOption = None,
    stretch: options.StretchOption = None,
    mean: options.MeanOption = "",
    std: options.StdOption = "",
    bgr: options.BgrOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    portable: options.PortableOption = False,
    as_json: options.JsonOption = False,
    **own: Any,
) -> None:
    """Measure a model on labelled data: its accuracy by class, its error or its perplexity."""
    images = options.image_settings(image_size, resize, mean, std, bgr, stretch)
    ranks = Ranks.world()
    try:
        loading = options.for_load(ranks.device(device), precision, portable, None)
        request = Request(source, data, None, given(**own), loading, images, is_training=False)
        task = task_for(request)
        name_skipped(task)
        size = batch_size or task.defaults.get("batch_size", TrainingRecipe.batch_size)
        batches = task.batches(np.arange(len(task.samples)), size, None)
        report: dict[str, Any] = {"data": str(task.data), "samples": len(task.samples)}
        report |= task.evaluate(_with_progress(Loader.of(task.samples, batches, ranks)))
    except Exception:
        ranks.fail()
        raise
    if ranks.rank == 0 and as_json:
        print_json(
            {"device": device_record(task.model.device)} | report | {"skipped": [*task.skipped]}
        )
    elif ranks.rank == 0:
        _print({"device": device_title(task.model.device)} | report)


def _with_progress(batches: Loader) -> Iterator[Batch]:
    with progress("evaluating", len(batches)) as advance:
        for batch in batches:
            yield batch
            advance(1)


def _cell(value: object) -> object:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else value


def _print(report: Mapping[str, Any]) -> None:
    print_facts((title(key), _cell(x)) for key, x in report.items() if not isinstance(x, list))
    for key, rows in report.items():
        if isinstance(rows, list) and rows:
            print()
            if key == "confusion":
                _print_confusion(rows, [row["class"] for row in report["classes"]])
            else:
                print_table([*map(title, rows[0])], ([*map(_cell, x.values())] for x in rows))


def _print_confusion(rows: list[list[int]], names: list[str]) -> None:
    if len(names) <= _WIDEST_MATRIX:
        named = ([name, *row] for name, row in zip(names, rows, strict=True))
        print_table(["true \\ predicted", *names], named)
        return
    matrix = np.array(rows)
    np.fill_diagonal(matrix, 0)
    places = np.argsort(-matrix, None, kind="stable")[:_COMMONEST_MISTAKES]
    pairs = (divmod(place, len(names)) for place in places.tolist())
    mistakes = ((names[a], names[b], rows[a][b]) for a, b in pairs if matrix[a, b])
    print_table(["true", "taken for", "count"], mistakes)

"""Training an encoder on a table of labelled texts."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from anydnn.errors import InputError, UnsupportedError
from anydnn.images.configs import interpreting
from anydnn.onnx import Model, load
from anydnn.tensor.dtype import Array
from anydnn.text.configs import GENERAL, Configs
from anydnn.text.decoder import MASK, TOKENS, is_decoder
from anydnn.text.encoding import Encoder
from anydnn.text.locating import located
from anydnn.text.tokenizer import FILE, AbsentTokenizerError, Tokenizer
from anydnn.train.tasks.data import LabelledSamples
from anydnn.train.tasks.labelled import LabelledTask
from anydnn.train.tasks.recipe import TrainingRecipe, usual_adapters
from anydnn.train.tasks.spool import Spool
from anydnn.train.tasks.table_labels import LABEL_COLUMN, LABEL_KIND, Kind, Labelling
from anydnn.train.tasks.tables import SUFFIXES, Columns, Table, listed
from anydnn.train.tasks.task import Option, Request

_LOSSES = {Kind.ONE: "cross_entropy", Kind.SEVERAL: "binary_cross_entropy", Kind.NUMBER: "mse"}
_TABLE = "table"
"""In a tuned file's metadata: the columns that it learned from, and the kind of their labels."""
_USUAL_TOKENS = 512


class TextSamples(LabelledSamples):
    def __init__(self, encoder: Encoder, labelling: Labelling, tables: Sequence[Table]) -> None:
        parts = [labelling.targets(table) for table in tables]
        self.targets, self.sizes = np.concatenate(parts), [len(part) for part in parts]
        self.class_names, self._encoder, self._tokens = labelling.names, encoder, Spool()
        for table in tables:
            for row in table:
                try:
                    if not (tokens := encoder.tokenizer.encode(row.text)):
                        raise InputError("its text gives no tokens")
                except InputError as error:
                    raise table.error(row.line, str(error)) from None
                self._tokens.append(tokens)
        self.lengths = self._tokens.lengths

    def inputs(self, indices: Array) -> dict[str, Array]:
        return self._encoder.feed([self._tokens[index] for index in indices])

    def contents(self) -> Iterable[Array]:
        return [self._tokens.digest()]


class TextTask(LabelledTask):
    data_kind = "a table of labelled texts in CSV, TSV or JSONL"
    options = (
        Option("text_column", str, "A table's column of texts. Default: found by its name."),
        LABEL_COLUMN,
        LABEL_KIND,
        Option("tokenizer", str, "A tokenizer.json, its folder or hf://owner/repo, for a table."),
        Option("max_tokens", int, "Longer texts are cut. Default: as the model allows."),
    )
    samples: TextSamples

    @staticmethod
    def takes(source: str, data: Path) -> bool:
        return data.suffix.lower() in SUFFIXES and not data.is_dir()

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.model = model = load(located(request.source), **request.loading)
        self._encoder = _encoder_for(model, request)
        self.defaults = usual_adapters(model) if request.is_training else {}
        given = Columns(request.options.get("text_column"), request.options.get("label_column", ()))
        columns, labelling = _learned_by(model)
        tables = [table := Table(request.data, given, columns)]
        self._columns = Columns(table.text_column, table.label_columns)
        if isinstance(request.validation, Path):
            tables.append(Table(request.validation, given, self._columns))
        kind = Kind(name) if (name := request.options.get("label_kind")) else None
        if request.is_training or not labelling or kind not in (None, labelling.kind):
            labelling = Labelling.of(table, kind)
        self._kind = labelling.kind
        self.samples = TextSamples(self._encoder, labelling, tables)
        if tables[1:]:
            self.part, self.part_size = tables[1].path, self.samples.sizes[1]
        self.lengths = self.samples.lengths

    def prepare(self, recipe: TrainingRecipe) -> TrainingRecipe:
        kind, targets = self._kind, self.samples.targets[: self.samples.sizes[0]]
        if recipe.loss not in (None, _LOSSES[kind]):
            raise InputError(
                f"these labels take the loss {_LOSSES[kind]}, not {recipe.loss}; "
                "--label-kind reads them as another kind"
            )
        if (targets == targets[0]).all():
            raise InputError(
                f"every row of {self.request.data} has the same in {listed(self._columns.labels)}, "
                "so there is nothing to learn"
            )
        self.shapes = _varying_shapes(self.model)
        return super().prepare(replace(recipe, loss=_LOSSES[kind]))

    def description(self, training: Array, held_out: Array) -> Iterator[str]:
        most = self._encoder.tokenizer.most
        each = {Kind.ONE: "a class", Kind.SEVERAL: "several labels", Kind.NUMBER: "a number"}
        yield (
            f"Each row has a text in {self._columns.text!r}, and {each[self._kind]} "
            f"in {listed(self._columns.labels)}"
        )
        if full := np.count_nonzero(self.lengths == most):
            yield f"{full:,} texts reach {most} tokens, and are cut there"
        yield from super().description(training, held_out)

    def save(self, output: Path) -> None:
        columns, encoder = self._columns, self._encoder
        table = {"text": columns.text, "labels": columns.labels, "kind": self._kind}
        self.model.metadata |= encoder.tokenizer.as_metadata(encoder.most)
        self.model.metadata[_TABLE] = json.dumps(table)
        super().save(output)


def _varying_shapes(model: Model) -> dict[str, list[int | str]]:
    """One program serves every batch, since all that the file leaves free is said to vary."""
    shape = next(port.shape for port in model.inputs if port.name == TOKENS)
    pairs = zip(shape or (None, None), ("batch", "tokens"), strict=True)
    return {TOKENS: [size if isinstance(size, int) else name for size, name in pairs]}


def _learned_by(model: Model) -> tuple[Columns, Labelling | None]:
    if not model.metadata.keys() >= {_TABLE, FILE, "labels"}:
        return Columns(), None
    with interpreting("the table in the model's metadata"):
        table, names = (json.loads(model.metadata[key]) for key in (_TABLE, "labels"))
        return Columns(table["text"], table["labels"]), Labelling(Kind(table["kind"]), names)


def _encoder_for(model: Model, request: Request) -> Encoder:
    name, asked = request.options.get("tokenizer"), request.options.get("max_tokens")
    output = model.outputs[0]
    if FILE not in model.metadata and is_decoder(model, Configs(model, [GENERAL])):
        raise UnsupportedError(f"a table of labelled texts needs an encoder, not {request.source}")
    if len(output.shape or ()) > 2 and "logits" in output.name:
        raise UnsupportedError(
            f"{request.source} scores each token; export it for feature extraction instead"
        )
    try:
        tokenizer = Tokenizer.named(name) if name else Tokenizer.of(model)
    except AbsentTokenizerError as error:
        raise InputError(f"{error}; --tokenizer names one") from None
    encoder = Encoder(model, tokenizer)
    if not encoder.has_mask:
        raise UnsupportedError(f"texts of different lengths need a model that takes an {MASK}")
    if asked and encoder.most and asked > encoder.most:
        raise InputError(f"the model takes at most {encoder.most:,} tokens, not {asked:,}")
    usual = tokenizer.most or min(encoder.most or _USUAL_TOKENS, _USUAL_TOKENS)
    encoder.tokenizer = tokenizer.cutting(usual if asked is None else asked)
    return encoder

"""A decoder that learns texts, completions or dialogues."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from anydnn.errors import InputError
from anydnn.onnx import load
from anydnn.ops.losses import IGNORED
from anydnn.progress import progress
from anydnn.tensor.dtype import Array
from anydnn.text.configs import Configs
from anydnn.text.decoder import Decoder, is_decoder
from anydnn.text.locating import located
from anydnn.train.fitting import Batch
from anydnn.train.objective import NEXT_TOKEN
from anydnn.train.optimizers import SGD
from anydnn.train.tasks.data import Samples
from anydnn.train.tasks.lessons import Lesson, Lessons, tokens_of
from anydnn.train.tasks.model_folders import ModelFolder
from anydnn.train.tasks.recipe import TrainingRecipe, usual_adapters
from anydnn.train.tasks.spool import Spool, padded
from anydnn.train.tasks.task import Option, Request, Task
from anydnn.train.trainer import Trainer

_SUFFIXES = ".jsonl", ".ndjson", ".json", ".txt"
_USUAL_MOST_TOKENS = 1024


class LessonSamples(Samples):
    def __init__(self) -> None:
        self.spool, self.counted = Spool(), 0

    def __len__(self) -> int:
        return len(self.spool)

    def append(self, lesson: Lesson) -> None:
        self.spool.append(lesson)
        self.counted += int((lesson[1:] >= 0).sum())

    def batch(self, indices: Array) -> Batch:
        lessons = padded([self.spool[index] for index in indices], ~0)
        return tokens_of(lessons), np.where(lessons < 0, IGNORED, lessons)

    def contents(self) -> Iterable[Array]:
        return [self.spool.digest()]


class LanguageTask(Task):
    data_kind = "a .jsonl or .txt file for a language model"
    options = (Option("max_tokens", int, "The most tokens of a text that are read at once."),)
    defaults: Mapping[str, Any] = {"batch_size": 4, "clip_norm": 1.0}
    loss = NEXT_TOKEN
    samples: LessonSamples
    lengths: Array

    @staticmethod
    def takes(source: str, data: Path) -> bool:
        """A table of texts may be the same kind of file, so only the model can tell."""
        if data.suffix.lower() not in _SUFFIXES or data.is_dir():
            return False
        model = load(located(source), device="reference")
        return is_decoder(model, Configs(model))

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.model = load(located(request.source), **request.loading)
        if request.is_training:
            self.defaults = {**self.defaults, **usual_adapters(self.model)}
        configs = Configs(self.model)
        self._decoder = decoder = Decoder(self.model, configs)
        sizes = decoder.fixed_batch or "batch", decoder.fixed_width or "tokens"
        self.shapes = {decoder.tokens.name: sizes}
        self._most = self._most_tokens(request.options.get("max_tokens"))
        self._lessons, self.samples = Lessons(self.model, configs, self._most), LessonSamples()
        self._read(request.data)
        if isinstance(request.validation, Path):
            self.part, self.part_size = request.validation, self._read(request.validation)
        self.lengths = self.samples.spool.lengths

    def _most_tokens(self, wanted: int | None) -> int:
        context = self._decoder.context
        if wanted is None:
            return min(context or _USUAL_MOST_TOKENS, _USUAL_MOST_TOKENS)
        if not 2 <= wanted <= (context or wanted):
            raise InputError(f"--max-tokens must be from 2 to {context or 'any'}, not {wanted}")
        return wanted

    def _read(self, path: Path) -> int:
        before, vocabulary = len(self.samples), self._decoder.vocabulary
        with progress(f"reading {path.name}") as advance:
            for lesson in self._lessons.of(path):
                if vocabulary and (token := tokens_of(lesson).max()) >= vocabulary:
                    raise InputError(
                        f"the tokenizer gives the token {token} for {path}, but the model knows "
                        f"only {vocabulary:,}: they do not belong together"
                    )
                self.samples.append(lesson)
                advance(1)
        if len(self.samples) == before:
            raise InputError(f"{path} is empty")
        return len(self.samples) - before

    def prepare(self, recipe: TrainingRecipe) -> TrainingRecipe:
        if recipe.loss:
            raise InputError("--loss is not for a language model, which learns each next token")
        return replace(recipe, loss=NEXT_TOKEN)

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, Any]:
        trainer = Trainer(self.model, NEXT_TOKEN, SGD(0.0), shapes=self.shapes)
        cut = {"rows_cut_short": self._lessons.cut_count} if self._lessons.cut_count else {}
        return {**trainer.evaluate(batches), "tokens": self.samples.counted, **cut}

    def description(self, training: Array, held_out: Array) -> Iterator[str]:
        lessons = self._lessons
        kinds = ", ".join(f"{n:,} {kind}{'s' * (n != 1)}" for kind, n in lessons.kinds.items())
        yield f"Read {kinds}: {self.samples.counted:,} tokens to learn, of {self.lengths.sum():,}"
        if lessons.cut_count:
            yield (
                f"Rows cut short at --max-tokens {self._most}: {lessons.cut_count:,}, "
                f"the first at {lessons.first_cut}"
            )

    def record(self, training: Array, held_out: Array) -> dict[str, Any]:
        return {"tokens": self.samples.counted, "rows_cut_short": self._lessons.cut_count}

    def check_output(self, output: Path) -> None:
        self._folder = ModelFolder(self.model, output)
        self._folder.check()

    def save(self, output: Path) -> None:
        self._folder.write()

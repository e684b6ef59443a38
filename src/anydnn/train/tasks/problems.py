"""What a model is to predict for each sample: a class, several labels, numbers, or a class for
each position. Each problem has its head, its loss and its measures."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np

from anydnn.errors import InputError
from anydnn.images.labels import class_count, labels_of, places_among
from anydnn.onnx.serving import heads
from anydnn.onnx.serving.model import Model
from anydnn.ops.losses import IGNORED
from anydnn.tensor.dtype import Array
from anydnn.train.cross_entropy import CrossEntropy
from anydnn.train.tasks import measures
from anydnn.train.tasks.classes import match_classes
from anydnn.train.tasks.data import LabelledSamples
from anydnn.train.tasks.measures import Report
from anydnn.train.tasks.outputs import output_sizes

_VOID = 255
"""What masks usually have where no class is known."""


class LearningProblem(ABC):
    loss_name: ClassVar[str]
    problem_type: ClassVar[str | None] = None
    """For the saved file's metadata, in the words of transformers. Classes need none."""

    def __init__(self, model: Model, samples: LabelledSamples) -> None:
        self.model, self.samples = model, samples
        self.new_outputs: int | None = None
        self.loss: str | CrossEntropy = self.loss_name

    @property
    def _shape(self) -> Sequence[object]:
        return self.model.outputs[0].shape or ()

    @abstractmethod
    def __str__(self) -> str: ...

    def match(self, *, keep_head: bool) -> bool:
        """Numbers named targets as the model does. Returns whether its head is sure to stay."""
        return keep_head

    @abstractmethod
    def fit_head(self, seed: int) -> None:
        """Gives the model a new head, unless its own suits the samples."""

    def check_head(self) -> None:  # noqa: B027
        """Names a sample that the head which stays cannot learn."""

    def finish(self) -> None:  # noqa: B027
        """Readies the trained model for saving."""

    @abstractmethod
    def sums(self, outputs: Array, targets: Array) -> Array:
        """A batch's share of what `report` needs."""

    @abstractmethod
    def report(self, sums: Array) -> Report: ...

    def _names(self, count: int) -> Sequence[str]:
        names = self.samples.class_names or labels_of(self.model)[0]
        return names if len(names) == count else [str(number) for number in range(count)]

    def _rows(self, outputs: Array, targets: Array) -> tuple[Array, Array]:
        if outputs.size != targets.size:
            raise InputError(
                f"the model gives {outputs.shape[1:]} for each sample, "
                f"but the targets are {targets.shape[1:]}"
            )
        return outputs.reshape(len(targets), -1), targets.reshape(len(targets), -1)


class Classes(LearningProblem):
    """The targets are class numbers, or a row of probabilities for each sample."""

    loss_name = "cross_entropy"
    is_by_position: ClassVar[bool] = False

    def __init__(self, model: Model, samples: LabelledSamples, ignored: int | None) -> None:
        super().__init__(model, samples)
        self._own_classes = class_count(model) or 0
        """Those of the model's head, or 0 if it does not declare them."""
        self.loss: CrossEntropy = CrossEntropy(-1, IGNORED if ignored is None else ignored)

    def __str__(self) -> str:
        return "a class for each sample"

    def _counted(self, labels: Array) -> Array:
        return np.asarray((labels != IGNORED) & (labels != self.loss.ignored))

    def check_head(self) -> None:
        if self.is_by_position or self.samples.targets.ndim == 1:
            self._classes(self._own_classes)

    def _classes(self, most: int = 0) -> int:
        """How many the samples have."""
        highest = -1
        for start, labels in self.samples.target_chunks():
            is_counted = self._counted(labels)
            self.samples.check(start, labels, is_counted & (labels < 0), "classes count from 0")
            if most:
                rule = f"the head has {most} classes"
                self.samples.check(start, labels, is_counted & (labels >= most), rule)
            highest = max(highest, int(labels[is_counted].max(initial=0)))
        return max(highest + 1, len(self.samples.class_names or ()))

    def match(self, *, keep_head: bool) -> bool:
        return match_classes(self.model, self.samples, keep_head=keep_head)

    def fit_head(self, seed: int) -> None:
        model, samples, shape = self.model, self.samples, self._shape
        classes = samples.targets.shape[1] if samples.targets.ndim == 2 else self._classes()
        names = model.metadata.get("labels")
        is_for_others = samples.class_names and names and names != json.dumps(samples.class_names)
        if len(shape) > 2:
            model.add_head(classes, seed=seed)
        elif is_for_others or (shape and shape[-1] != classes):
            model.replace_head(classes, seed=seed)
        else:
            return
        self.new_outputs = classes

    def sums(self, outputs: Array, targets: Array) -> Array:
        if targets.ndim == 2 and not self.is_by_position:
            targets = self._rows(outputs, targets)[1].argmax(1)
        scores = np.moveaxis(outputs, self.loss.axis, -1)
        if targets.ndim == 1 and outputs.size == np.prod(outputs.shape[:2]):
            scores = outputs.reshape(outputs.shape[:2])
        if scores.shape[:-1] != targets.shape:
            raise InputError(
                f"the model gives {outputs.shape[1:]} for each sample, which is not a score for "
                f"each class of a label {targets.shape[1:]}; `anydnn train` gives it a head"
            )
        is_counted, classes = self._counted(targets), scores.shape[-1]
        labels = targets[is_counted]
        if (wrong := labels[(labels < 0) | (labels >= classes)]).size:
            raise InputError(f"the label {wrong[0]} is none of the model's {classes} classes")
        return measures.confusion(labels, scores.argmax(-1)[is_counted], classes)

    def report(self, sums: Array) -> Report:
        names = self._names(len(sums))
        return measures.of_classes(sums, names, with_overlap=self.is_by_position)


class Positions(Classes):
    """A class for each pixel or token."""

    is_by_position = True

    def __init__(self, model: Model, samples: LabelledSamples, ignored: int | None) -> None:
        super().__init__(model, samples, ignored)
        sizes = output_sizes(model, samples)
        axis = self._class_axis(sizes)
        self._own_classes = sizes[0 if axis == 1 else -1]
        if ignored is None:
            is_mask = samples.targets.ndim > 2 or axis == 1
            ignored = _VOID if is_mask and self._own_classes <= _VOID else IGNORED
        self.loss = CrossEntropy(axis, ignored)

    def __str__(self) -> str:
        axis, ignored = self.loss.axis, self.loss.ignored
        return f"a class for each position, on axis {axis}; the label {ignored} is ignored"

    def _class_axis(self, sizes: tuple[int, ...]) -> int:
        """Where the sizes leave it open, the last layer tells."""
        shape = self.samples.targets.shape[1:]
        if shape not in (sizes[1:], sizes[:-1]):
            raise InputError(
                f"the model gives {sizes} for each sample, which is not a score for each class "
                f"at each position of the labels {shape}"
            )
        if sizes[1:] != sizes[:-1]:
            return 1 if shape == sizes[1:] else -1
        last = heads.last_operator(self.model.body, past=("Softmax", "LogSoftmax", "Sigmoid"))
        is_map = self.samples.targets.ndim > 2 and last not in ("Transpose", "MatMul")
        return 1 if is_map or last in ("Conv", "ConvTranspose") else -1

    def match(self, *, keep_head: bool) -> bool:
        return keep_head

    def fit_head(self, seed: int) -> None:
        """A model for tokens may well know more classes than its data has."""
        classes, own = self._classes(), self._own_classes
        if classes > own or (classes < own and self.loss.axis == 1):
            self.model.replace_head(classes, seed=seed)
            self.new_outputs = classes


class _Values(LearningProblem):
    """Each output has a target of its own."""

    def _is_suited(self) -> bool:
        """Whether a head of the right size was made for such targets."""
        metadata, names = self.model.metadata, self._columns
        is_softmax = heads.last_operator(self.model.body) in ("Softmax", "LogSoftmax")
        is_for_others = names and (labels_of(self.model)[0] or names) != names
        is_same_kind = metadata.get("problem_type", self.problem_type) == self.problem_type
        return is_same_kind and not is_softmax and not is_for_others

    @property
    def _columns(self) -> list[str]:
        """The names of the targets, if they have any."""
        return list(self.samples.class_names or ()) if self.samples.targets.ndim == 2 else []

    def _has_own_labels(self) -> bool:
        """If so, they are put in the model's order."""
        labels = labels_of(self.model)[0]
        places = places_among(self._columns, labels)
        if is_same := bool(labels) and sorted(places) == [[n] for n in range(len(labels))]:
            self.samples.renumber([place for (place,) in places], labels)
        return is_same

    def fit_head(self, seed: int) -> None:
        targets, sizes = self.samples.targets, self._shape[1:]
        outputs = 1 if targets.ndim == 1 else targets.shape[1]
        is_by_token = not self._columns and targets.ndim == 2 and tuple(sizes[1:]) == (1,)
        if targets.ndim > 2 or not sizes or is_by_token:
            return
        if len(sizes) > 1 and class_count(self.model) is None:
            self.model.add_head(outputs, seed=seed)
        elif (isinstance(sizes[0], int) and sizes[0] != outputs) or not self._is_suited():
            self.model.replace_head(outputs, seed=seed, linear=True)
        else:
            return
        self.new_outputs = outputs


class Labels(_Values):
    """Each of several labels applies or not."""

    loss_name, problem_type = "binary_cross_entropy", "multi_label_classification"

    def __str__(self) -> str:
        return "any number of labels for each sample"

    def match(self, *, keep_head: bool) -> bool:
        if not self._has_own_labels() and self._columns and keep_head:
            match_classes(self.model, self.samples, keep_head=True)
        return keep_head

    @cached_property
    def _threshold(self) -> float:
        return 0.5 if heads.last_operator(self.model.body) == "Sigmoid" else 0.0

    def sums(self, outputs: Array, targets: Array) -> Array:
        outputs, targets = self._rows(outputs, targets)
        if len(shape := self.samples.targets.shape) > 2:  # Each position counts as a sample.
            axis = 1 + int(np.argmin(shape[1:]))
            outputs, targets = (
                np.moveaxis(x.reshape(-1, *shape[1:]), axis, -1).reshape(-1, shape[axis])
                for x in (outputs, targets)
            )
        return measures.label_sums(targets > 0.5, outputs > self._threshold)

    def report(self, sums: Array) -> Report:
        return measures.of_labels(sums, self._names(sums.shape[1]))


class Numbers(_Values):
    """A new head learns targets of mean 0 and deviation 1, and is scaled to theirs at the end."""

    loss_name, problem_type = "mse", "regression"

    def __init__(self, model: Model, samples: LabelledSamples, *, is_asked_for: bool) -> None:
        super().__init__(model, samples)
        self._is_asked_for = is_asked_for

    @cached_property
    def _mean(self) -> Array:
        chunks = (x.sum(0, np.float64) for _, x in self.samples.target_chunks())
        return np.asarray(sum(chunks) / len(self.samples))

    def match(self, *, keep_head: bool) -> bool:
        self._has_own_labels()
        return keep_head

    def __str__(self) -> str:
        scaled = "; the loss is in units of their variance" if self.new_outputs else ""
        return f"numbers for each sample{scaled}"

    def _is_suited(self) -> bool:
        if self._columns:
            return super()._is_suited()
        is_classifier = "problem_type" not in self.model.metadata and labels_of(self.model)[0]
        return self._is_asked_for or (super()._is_suited() and not is_classifier)

    def fit_head(self, seed: int) -> None:
        super().fit_head(seed)
        if self.new_outputs:
            centred = self.samples.targets - self._mean
            deviation = centred.std(0)
            self._deviation = np.where(deviation > 0, deviation, 1)
            self.samples.targets = centred / self._deviation

    def finish(self) -> None:
        for name in self.model.edition.fresh_weights if self.new_outputs else ():
            scaled = (old := self.model.store.read(name)) * self._deviation
            self.model.write(name, (scaled + self._mean * (old.ndim == 1)).astype(old.dtype))

    def sums(self, outputs: Array, targets: Array) -> Array:
        outputs, targets = self._rows(outputs.astype(np.float64), targets.astype(np.float64))
        sums = measures.error_sums(targets, outputs, self._mean.ravel())
        return sums.sum(1, keepdims=True) if self.samples.targets.ndim > 2 else sums

    def report(self, sums: Array) -> Report:
        return measures.of_numbers(sums, self._names(sums.shape[1]))

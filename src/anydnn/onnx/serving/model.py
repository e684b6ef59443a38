"""Model: an ONNX file, ready to run."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from anydnn.errors import InputError, UnsupportedError
from anydnn.graph.topology import Port
from anydnn.network.collector import uncollected
from anydnn.network.declaring import Shapes
from anydnn.network.options import Options
from anydnn.network.programs import Build
from anydnn.network.runnable import Runnable
from anydnn.network.runner import Runner
from anydnn.network.store import WeightStore
from anydnn.onnx.exporting import saving
from anydnn.onnx.importing.constants import named_constants
from anydnn.onnx.reading.parsing import Body, Parser, opsets_of
from anydnn.onnx.reading.source import Source, read_apart
from anydnn.onnx.reading.tensors import TensorReader
from anydnn.onnx.serving import adapters, editing, heads
from anydnn.onnx.serving.boundary import Crossing, interface
from anydnn.onnx.serving.host import HostPart, define_part, maps_among, needs_host
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array


class Wrapping(ABC):
    """A variant for a model's Runner that puts the file's graph inside one of its own."""

    @abstractmethod
    def define(self, body: Body, store: WeightStore) -> tuple[Sequence[Port], Build]:
        """Its inputs, and what builds its graph."""


class Edition:
    """All that an edit of the graph replaces, so that it happens in one assignment."""

    def __init__(self, source: Source, options: Options, weights: Mapping[str, Array] = {}) -> None:
        proto, self.origin, inside = read_apart(source)
        tensors, store = TensorReader(self.origin, inside), WeightStore()
        body = self.body = uncollected(Parser(tensors, proto.functions).model)(
            proto.graph, opsets_of(proto.opset_import), weights
        )
        for name, array in body.initializers.items():
            if dtypes.is_float(array.dtype) and array.ndim > 0:
                store.add(name, array)
        store.constants = named_constants(body)
        self.weight_names = store.names
        self.fresh_weights: set[str] = set()
        """Those of a head that was replaced or added."""
        self.after_write: Callable[[str], None] | None = None
        """Set by a Trainer, which may derive one weight from others."""
        self.metadata = {entry.key: entry.value for entry in proto.metadata_props}
        self.skeleton = saving.skeleton_of(proto, tensors)
        declared = [Crossing.of(declaration) for declaration in proto.graph.input]
        self.entries = tuple(entry for entry in declared if entry.name not in body.initializers)
        self.exits = tuple(map(Crossing.of, proto.graph.output))
        self._defaulted = {x.name: x for x in declared if x.name in body.initializers}
        self._encoded = [entry for entry in self.entries if not entry.is_plain]
        self._decoded = [(exit.name, exit.is_plain, exit) for exit in self.exits]

        maps = maps_among(proto.graph.input)
        has_host = bool(maps) or needs_host(body, [*declared, *self.exits])
        usual = tuple(entry for entry in self.entries if entry.name not in maps), self.exits

        def define(variant: Any) -> tuple[Sequence[Port], Build]:
            if isinstance(variant, Wrapping):
                return variant.define(body, store)
            if variant and has_host:
                return define_part(body, store, variant)
            return interface(body, store, *variant or usual)

        self.runner = Runner(define, store, options)
        self.host = HostPart(body, self.skeleton, maps, self.runner) if has_host else None
        self._takes_plainly = not (has_host or self._encoded)
        self._plain_exits = tuple(exit.is_plain and exit.name for exit in self.exits)
        carriers = self.runner.programs.family().inputs
        self.inputs = [entry.port for entry in self.entries] if has_host else list(carriers)

    def run(self, feed: Mapping[str, Any], on_device: bool = False) -> dict[str, Any]:
        if self._takes_plainly and self._defaulted.keys().isdisjoint(feed):
            results = self.runner.run(feed, None, on_device)
            return results if tuple(results) == self._plain_exits else self._decode(results)
        overridden = [entry for name, entry in self._defaulted.items() if name in feed]
        ends = (*self.entries, *overridden), self.exits
        if self.host and on_device:
            raise UnsupportedError("a model with strings, maps or encoded images gives host arrays")
        if self.host:
            return self.runner.store.in_turn(self.host.run, *ends, feed)
        encoded = dict(feed)
        for entry in (*self._encoded, *overridden):
            encoded |= entry.encode(feed)
        return self._decode(self.runner.run(encoded, ends if overridden else None, on_device))

    def _decode(self, results: dict[str, Any]) -> dict[str, Any]:
        if self.runner.options.outputs is not None:
            return results
        return {
            name: results[name] if is_plain and name in results else exit.decode(results)
            for name, is_plain, exit in self._decoded
        }


class Model(Runnable):
    """An ONNX model. It is compiled when it first runs, and again only if a new shape needs it."""

    def __init__(self, source: Source, options: Options) -> None:
        self.edition = Edition(source, options)
        self.origin = self.edition.origin
        name = self.origin.path.name if self.origin.path else "a model without a file"
        self.original = adapters.Original(
            name, self.skeleton, self.body.initializers, {**self.metadata}
        )

    @property
    def runner(self) -> Runner:  # type: ignore[override]
        """What serves its calls."""
        return self.edition.runner

    @property
    def inputs(self) -> list[Port]:  # type: ignore[override]
        """The name, type and declared shape of each."""
        return self.edition.inputs

    @property
    def outputs(self) -> list[Port]:
        """The name, type and declared shape of each."""
        return [exit.port for exit in self.edition.exits]

    @property
    def metadata(self) -> dict[str, str]:
        """The file's own notes, which `save` writes back."""
        return self.edition.metadata

    @metadata.setter
    def metadata(self, metadata: dict[str, str]) -> None:
        self.edition.metadata = metadata

    def run(self, feed: Mapping[str, Any] = {}, *, on_device: bool = False) -> dict[str, Any]:
        """The outputs by name. A sequence is a list of arrays, and an empty optional is None.

        An initializer that the model also lists as an input may be given, for this run alone.
        With `on_device`, or if every input is a device array, it returns device arrays at once.
        """
        if type(feed) is not dict and not isinstance(feed, Mapping):
            raise InputError(f"run takes a dict of inputs by name, not a {type(feed).__name__}")
        return self.edition.run(feed, on_device)

    def prepare(self, shapes: Shapes) -> None:
        if self.edition.host:
            raise UnsupportedError(
                "a model with strings, maps or encoded images is compiled by a run"
            )
        super().prepare(shapes)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Runs on inputs given in order or by name. One output comes alone, several as a tuple."""
        names = [entry.name for entry in self.edition.entries]
        if len(positional) > len(names):
            raise InputError(f"the model has the inputs {names}, but got {len(positional)} values")
        feed = dict(zip(names, positional, strict=False))
        if twice := [name for name in feed if name in named]:
            raise InputError(f"the input {twice[0]!r} is given both by position and by name")
        outputs = tuple(self.run(feed | named).values())
        return outputs[0] if len(outputs) == 1 else outputs

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes plain ONNX with the current weights. The file appears whole or not at all."""
        initializers = {**self.body.initializers, **self._unread_weights()}
        saving.save(self.skeleton, initializers, self.metadata, Path(path))

    @property
    def body(self) -> Body:
        """The parsed graph."""
        return self.edition.body

    @property
    def has_plain_inputs(self) -> bool:
        """Whether its inputs' shapes alone, as `prepare` takes them, decide what is compiled."""
        return not self.edition.host and all(entry.is_tensor for entry in self.edition.entries)

    @property
    def skeleton(self) -> bytes:
        """The serialised ModelProto, without the main graph's initializers."""
        return self.edition.skeleton

    def __repr__(self) -> str:
        names = ([port.name for port in ports] for ports in (self.inputs, self.outputs))
        return "Model({} -> {}, device={!r})".format(*names, self.device.name)

    @property
    def weights(self) -> dict[str, Array]:
        """The float initializers as they are now. The arrays must not be changed."""
        return {name: np.asarray(x) for name, x in self._unread_weights().items()}

    def _unread_weights(self) -> dict[str, Array]:
        """Those in an external file take up no memory until they are used."""
        store, names = self.store, self.edition.weight_names
        return store.in_turn(lambda: {name: store.contents(name) for name in names})

    def write(self, name: str, array: Any) -> None:
        """Replaces a weight's contents with an array of the same shape."""
        follow = partial(self.edition.after_write or (lambda name: None), name)

        def change() -> None:
            self.store.write(name, array)
            follow()

        self.store.attempt(change, follow)

    def replace_head(
        self, classes: int | Sequence[str], *, seed: int = 0, linear: bool = False
    ) -> None:
        """Gives the last linear layer behind the first output fresh weights for `classes`.

        They are a number, or names, which replace the old head's labels in the metadata. With
        `linear`, all that follows the layer goes too, as a softmax must for another loss.
        """
        change = heads.linear_head if linear else heads.replace_head
        self.edit(heads.naming(classes, partial(change, seed=seed)))

    def add_head(
        self, classes: int | Sequence[str], *, pooling: str = "mean", seed: int = 0
    ) -> None:
        """Puts a linear layer after the first output. Its `logits` become the first output.

        Tokens are pooled by their "mean" (over `attention_mask`, if that is an input), by taking
        the "first", or with "none" not at all. Feature maps are averaged.
        """
        self.edit(heads.naming(classes, partial(heads.add_head, pooling=pooling, seed=seed)))

    def edit(self, change: Callable[[editing.Draft], None]) -> None:
        """Changes the graph, keeping the present weights. If it raises, the model is as it was."""
        initializers = {**self.body.initializers, **self._unread_weights()}
        proto = ModelProto.FromString(self.skeleton)
        draft = editing.Draft(proto, initializers, {*self.edition.fresh_weights}, {**self.metadata})
        change(draft)
        edited = Edition(draft.finished(), self.options, draft.weights)
        edited.fresh_weights, edited.metadata = draft.fresh, draft.metadata
        self.edition = edited


def load(
    source: Source,
    *,
    shapes: Shapes | None = None,
    adapter: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Model:
    """As `anydnn.load`."""
    model = Model(source, Options.parse(**options))
    if adapter is not None:
        model.edit(partial(adapters.apply, Path(adapter), model.original))
    if shapes is not None:
        model.prepare(shapes)
    return model

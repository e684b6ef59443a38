"""Model: an ONNX file, ready to run."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from anydnn.errors import InputError, UnsupportedError
from anydnn.network.options import Options
from anydnn.network.runner import Runner
from anydnn.network.store import WeightStore
from anydnn.onnx.exporting import saving
from anydnn.onnx.reading.parsing import Body, Parser, opsets_of
from anydnn.onnx.reading.source import Source, read
from anydnn.onnx.reading.tensors import TensorReader
from anydnn.onnx.serving import editing, heads
from anydnn.onnx.serving.boundary import Crossing, interface
from anydnn.onnx.serving.host import HostRunner, needs_host
from anydnn.tensor import dtype as dtypes
from anydnn.tensor.dtype import Array


class Model(Runner):
    """An ONNX model. It is compiled when it first runs, and again only if a new shape needs it."""

    def __init__(self, source: Source, options: Options) -> None:
        proto, origin = read(source)
        tensors = TensorReader(origin)
        self.origin = origin
        self._body = Parser(tensors, proto.functions).model(
            proto.graph, opsets_of(proto.opset_import)
        )
        self._weights = WeightStore()
        for name, array in self._body.initializers.items():
            if dtypes.is_float(array.dtype) and array.ndim > 0:
                self._weights.add(name, array)
        self.weight_names = self._weights.names
        self.fresh_weights: set[str] = set()
        """Those of a head that was replaced or added."""
        self.after_write: Callable[[str], None] | None = None
        """Set by a Trainer, which may derive one weight from others."""
        self.metadata = {entry.key: entry.value for entry in proto.metadata_props}
        """The file's own notes, which `save` writes back."""
        declared = [Crossing.of(declaration) for declaration in proto.graph.input]
        self._entries = [entry for entry in declared if entry.name not in self._body.initializers]
        self._defaulted = [entry for entry in declared if entry.name in self._body.initializers]
        self._exits = [Crossing.of(declaration) for declaration in proto.graph.output]
        self._skeleton = saving.skeleton_of(proto, tensors)
        self._overriding: dict[tuple[Crossing, ...], Runner] = {}
        ports, build = interface(self._body, self._weights, self._entries, self._exits)
        super().__init__(ports, build, self._weights, options)
        self.outputs = [exit.port for exit in self._exits]
        self._host: HostRunner | None = None
        if needs_host(self._body, [*declared, *self._exits]):
            self._host = HostRunner(self._body, self._weights, options, self.stats)
            self.inputs = [entry.port for entry in self._entries]

    def _runner_with(self, entries: tuple[Crossing, ...]) -> Runner:
        if entries not in self._overriding:
            ports, build = interface(self._body, self._weights, entries, self._exits)
            self._overriding[entries] = Runner(ports, build, self._weights, self._options)
            self._overriding[entries].stats = self.stats
        return self._overriding[entries]

    def run(self, feed: Mapping[str, Any] = {}) -> dict[str, Any]:
        """The outputs by name. A sequence is a list of arrays, and an empty optional is None.

        An initializer that the model also lists as an input may be given, for this run alone.
        """
        if not isinstance(feed, Mapping):
            raise InputError(f"run takes a dict of inputs by name, not a {type(feed).__name__}")
        overridden = tuple(entry for entry in self._defaulted if entry.name in feed)
        entries = (*self._entries, *overridden)
        if self._host:
            return self._weights.in_turn(self._run_with_host, self._host, entries, feed)
        encoded = dict(feed)
        for entry in entries:
            encoded |= entry.encode(feed)
        if overridden:
            results = self._runner_with(entries).run(encoded)
            self._report_on(self._runner_with(entries))
        else:
            results = super().run(encoded)
        if self._options.outputs is not None:
            return results
        return {exit.name: exit.decode(results) for exit in self._exits}

    def _run_with_host(
        self, host: HostRunner, entries: tuple[Crossing, ...], feed: Mapping[str, Any]
    ) -> dict[str, Any]:
        results = host.run(entries, tuple(self._exits), feed)
        self._report_on(host.latest)
        return results

    def _report_on(self, runner: Runner | None) -> None:
        """`describe`, `profile` and their like then tell of that runner's last run."""
        if runner:
            self._last, self._kept = runner._last, runner._kept

    def _latest(self) -> Any:
        return self._last or super()._latest()

    def prepare(self, shapes: Mapping[str, Sequence[int]]) -> None:
        if self._host:
            raise UnsupportedError("a model with strings or encoded images is compiled by a run")
        super().prepare(shapes)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Runs on inputs given in order or by name. One output comes alone, several as a tuple."""
        names = [entry.name for entry in self._entries]
        if len(positional) > len(names):
            raise InputError(f"the model has the inputs {names}, but got {len(positional)} values")
        feed = dict(zip(names, positional, strict=False))
        if twice := [name for name in feed if name in named]:
            raise InputError(f"the input {twice[0]!r} is given both by position and by name")
        outputs = tuple(self.run(feed | named).values())
        return outputs[0] if len(outputs) == 1 else outputs

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes plain ONNX with the current weights. The file appears whole or not at all."""
        initializers = {**self._body.initializers, **self._unread_weights()}
        saving.save(self._skeleton, initializers, self.metadata, Path(path))

    @property
    def body(self) -> Body:
        """The parsed graph."""
        return self._body

    @property
    def has_plain_inputs(self) -> bool:
        """Whether its inputs' shapes alone, as `prepare` takes them, decide what is compiled."""
        return not self._host and all(entry.is_tensor for entry in self._entries)

    @property
    def skeleton(self) -> bytes:
        """The serialised ModelProto, without the main graph's initializers."""
        return self._skeleton

    def __repr__(self) -> str:
        names = ([port.name for port in ports] for ports in (self.inputs, self.outputs))
        return "Model({} -> {}, device={!r})".format(*names, self.device.name)

    @property
    def weights(self) -> dict[str, Array]:
        """The float initializers as they are now. The arrays must not be changed."""
        return {name: np.asarray(x) for name, x in self._unread_weights().items()}

    def _unread_weights(self) -> dict[str, Array]:
        """Those in an external file take up no memory until they are used."""
        store = self._weights
        return store.in_turn(lambda: {name: store.contents(name) for name in self.weight_names})

    def write(self, name: str, array: Any) -> None:
        """Replaces a weight's contents with an array of the same shape."""
        follow = partial(self.after_write or (lambda name: None), name)

        def change() -> None:
            self._weights.write(name, array)
            follow()

        self._weights.attempt(change, follow)

    def replace_head(self, classes: int, *, seed: int = 0) -> None:
        """Gives the last linear layer behind the first output fresh weights for `classes`.

        The old head's labels leave the metadata.
        """
        self.edit(partial(heads.replace_head, classes, seed))

    def add_head(self, classes: int, *, pooling: str = "mean", seed: int = 0) -> None:
        """Puts a linear layer after the first output. Its `logits` become the first output.

        Tokens are pooled by their "mean" (over `attention_mask`, if that is an input), by taking
        the "first", or with "none" not at all. Feature maps are averaged.
        """
        self.edit(partial(heads.add_head, classes, pooling, seed))

    def edit(self, change: Callable[[editing.Draft], None]) -> None:
        """Changes the graph, keeping the present weights. If it raises, the model is as it was."""
        initializers = {**self._body.initializers, **self._unread_weights()}
        proto = ModelProto.FromString(self._skeleton)
        change(
            draft := editing.Draft(proto, initializers, {*self.fresh_weights}, {**self.metadata})
        )
        edited = Model(draft.finished(), self._options)
        edited.fresh_weights, edited.metadata = draft.fresh, draft.metadata
        edited.origin = self.origin
        vars(self).update(vars(edited))


def load(
    source: Source, *, shapes: Mapping[str, Sequence[int]] | None = None, **options: Any
) -> Model:
    """Loads a path, bytes, a ModelProto or "hf://owner/repo/path.onnx".

    With `shapes`, by input name, the model is compiled now and not at its first run.
    """
    model = Model(source, Options.parse(**options))
    if shapes is not None:
        model.prepare(shapes)
    return model

"""Model: an ONNX file, ready to run."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from anydnn.errors import InputError, ModelError, UnsupportedError
from anydnn.graph.node import Value
from anydnn.graph.trace import Graph, Trace
from anydnn.network.options import Options
from anydnn.network.runner import Runner
from anydnn.network.store import WeightStore
from anydnn.onnx import saving
from anydnn.onnx.importer import import_graph
from anydnn.onnx.parsing import Body, Parser, opsets_of
from anydnn.onnx.source import Source, read
from anydnn.onnx.tensors import TensorReader, port_of
from anydnn.tensor import dtype as dtypes


class Model(Runner):
    """An ONNX model. It is compiled when it first runs, and again only if a new shape needs it."""

    def __init__(self, source: Source, options: Options) -> None:
        proto, origin = read(source)
        tensors = TensorReader(origin)
        self._body = Parser(tensors, proto.functions).model(
            proto.graph, opsets_of(proto.opset_import)
        )
        if not self._body.outputs:
            raise ModelError("the model has no outputs")
        self._weights = WeightStore()
        for name, array in self._body.initializers.items():
            if dtypes.is_float(array.dtype) and array.ndim > 0:
                self._weights.add(name, array)
        inputs = [port_of(port) for port in proto.graph.input if port.name in self._body.inputs]
        self.outputs = [port_of(port) for port in proto.graph.output]
        self._skeleton = saving.skeleton_of(proto, tensors)
        super().__init__(inputs, partial(_build, self._body, self._weights), self._weights, options)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Runs on inputs given in order or by name. One output comes alone, several as a tuple."""
        names = [port.name for port in self.inputs]
        if len(positional) > len(names):
            raise InputError(f"the model has the inputs {names}, but got {len(positional)} values")
        feed = dict(zip(names, positional, strict=False))
        if twice := [name for name in feed if name in named]:
            raise InputError(f"the input {twice[0]!r} is given both by position and by name")
        results = self.run(feed | named)
        outputs = tuple(results[port.name] for port in self.outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes plain ONNX with the current weights. The file appears whole or not at all."""
        current = {name: self.read(name) for name in self._weights.names}
        saving.save(self._skeleton, {**self._body.initializers, **current}, Path(path))


def _build(body: Body, weights: WeightStore, trace: Trace, inputs: Mapping[str, Value]) -> Graph:
    outputs = {}
    for name, item in import_graph(body, weights, trace, inputs).items():
        if not isinstance(item, Value):
            raise UnsupportedError(f"the output {name!r} is not a tensor of an ordinary type")
        outputs[name] = item
    return trace.finish(outputs)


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

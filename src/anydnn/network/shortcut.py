"""A small call that keeps coming, as a stream's does, is recorded and then only played.

A recording holds while nothing else uses its program. Whatever is unusual, from another shape to a
bad index, is left to the ordinary way: the program updates no variable, so it can start again.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from anydnn.network.executable import Executable
from anydnn.network.feed import Tensors
from anydnn.network.run import Run
from anydnn.program import UserSource
from anydnn.runtime import Memory
from anydnn.tensor.dtype import Array
from anydnn.tensor.layout import Layout

FIRST_PATIENCE = 4
"""So many calls in a row must be alike. It doubles whenever a recording was not worth making."""
# Ctrl-C waits for a recording, so it must be short. A longer call would gain little.
_MOST_OPERATIONS = 10**8
# Too few to share out. Where a waiting thread would be one core too many, no more are recorded.
_TINY_OPERATIONS = 4 * 10**6
_MOST_BYTES = 1 << 18


class Shortcut:
    def __init__(self, executable: Executable, run: Run, tensors: Tensors) -> None:
        """`run` must be the executable's last."""
        self._store, self._version = executable.store, executable.store.version
        self._script = script = executable.device.script(is_tiny=run.operations <= _TINY_OPERATIONS)
        self.plays = 0

        def exchanged(x: Any, is_input: bool) -> tuple[Memory, Array]:
            nbytes = int(Layout.plain(x.dtype, x.shape).nbytes)
            memory, array = script.exchange(nbytes, sends=is_input, receives=not is_input)
            return memory, array.view(x.dtype).reshape(x.shape)

        inputs = {name: exchanged(x, True) for name, x in tensors.items()}
        outputs = {name: exchanged(run.outputs[name], False) for name in executable.program.outputs}
        self._inputs = [(name, x, x.shape, x.dtype) for name, (_, x) in inputs.items()]
        self._outputs = [(name, x) for name, (_, x) in outputs.items()]
        word, self._fault = None, None
        if executable.checks_indices:
            word, array = script.exchange(4, sends=True, receives=True)
            self._fault = array.view(np.int32)
        memories = ({name: memory for name, (memory, _) in x.items()} for x in (inputs, outputs))
        executable.record(script, run, next(memories), next(memories), word)

    def play(self, feed: Mapping[str, Any]) -> dict[str, Array] | None:
        """The outputs, or None if this call has to go the ordinary way."""
        if len(feed) != len(self._inputs) or self._store.version != self._version:
            return None
        for name, array, shape, dtype in self._inputs:
            x = feed.get(name)
            if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype:
                return None
            array[...] = x
        if (fault := self._fault) is not None:
            fault[0] = 0
        if not self._script.play() or (fault is not None and fault[0]):
            return None
        self.plays += 1
        outputs = {}
        for name, array in self._outputs:
            outputs[name] = array.copy()
        return outputs


def can_record(executable: Executable, run: Run, tensors: Tensors) -> bool:
    program = executable.program
    most = _TINY_OPERATIONS if executable.device.backlog.naps else _MOST_OPERATIONS
    if program.variables or program.growths or run.has_looped:
        return False
    if not run.outputs or run.operations > most:
        return False
    sizes = [x.nbytes for x in (*run.inputs.values(), *run.made.values()) if type(x) is Memory]
    return (
        all(type(x) is np.ndarray for x in tensors.values())
        and all(x.layout.is_plain for x in run.outputs.values())
        and min(sizes) > 0
        and sum(sizes) <= _MOST_BYTES
        and not executable.store.doubts()
        and not any(isinstance(kernel.source, UserSource) for kernel in program.launches)
    )

"""Runs programs again in another process, which gets their bytes and their data, but no graph."""

import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from unittest.mock import patch

import numpy as np

from anydnn import runtime
from anydnn.expr.size import Scope
from anydnn.network.arenas import Arenas
from anydnn.network.executable import Executable, packed_for
from anydnn.network.run import Run
from anydnn.network.store import WeightStore
from anydnn.program import from_bytes, to_bytes
from anydnn.program.description import describe
from anydnn.program.plan import plan
from anydnn.runtime.rooms import Extent
from tests.support import ROOT


@dataclass
class Record:
    """All that one run started from."""

    program: bytes
    sizes: dict
    inputs: dict
    variables: dict
    constants: dict
    outcome: dict = field(default_factory=dict)


def _bytes_in(place, device):
    memory = place.packed() if isinstance(place, Extent) else place
    device.read(memory, contents := np.empty(memory.nbytes, np.uint8))
    return contents


def _outcome(program, store, run):
    # How much room a cache has to spare depends on the runs before.
    capacities = {x.capacity: program.planned_for[x.capacity] for x in program.growths}
    scope = Scope({**program.planned_for, **run.values, **capacities})
    return {
        "outputs": {name: x.numpy().tobytes() for name, x in run.outputs.items()},
        "variables": {name: store.contents(name).tobytes() for name in program.variables},
        "launches": run.launches,
        "description": describe(program.nodes, scope),
        "plan": plan(program, scope),
    }


def recorded(call, *arguments):
    """The last run that the call makes."""
    records, real = [], Executable.run

    def run(self, run):
        store, copies = self.store, list(self.store.copies.values())
        record = Record(
            to_bytes(self.program),
            dict(run.values),
            {name: _bytes_in(memory, self.device) for name, memory in run.inputs.items()},
            {name: (store.contents(name), store.layout(name)) for name in store.names},
            {name: np.asarray(x) for copy in copies for name, x in copy.constants.items()},
        )
        if not (refusal := real(self, run)):
            record.outcome = _outcome(self.program, store, run)
            records[:] = [record]
        return refusal

    with patch.object(Executable, "run", run):
        call(*arguments)
    return records[0]


def replayed(record, device):
    program, store, inputs = from_bytes(record.program), WeightStore(), {}
    store.constants = record.constants
    for name, (array, layout) in record.variables.items():
        store.add(name, array, layout)
    for name, contents in record.inputs.items():
        inputs[name] = device.allocate(contents.nbytes)
        device.write(inputs[name], contents)
    run = Run(dict(record.sizes), inputs)
    packed = packed_for(program, device, store)
    assert not Executable(program, packed, device, store, Arenas(device)).run(run)
    return _outcome(program, store, run)


def differences_elsewhere(records, device):
    """By each record's name, the parts of its outcome that differ in the other process."""
    command = [sys.executable, "-m", __name__, str(runtime.devices().index(device))]
    printed = subprocess.check_output(command, input=pickle.dumps(records), cwd=ROOT)
    return pickle.loads(printed)


if __name__ == "__main__":
    device, found = runtime.devices()[int(sys.argv[1])], {}
    for name, record in pickle.load(sys.stdin.buffer).items():
        outcome = replayed(record, device)
        found[name] = [part for part in outcome if outcome[part] != record.outcome[part]]
    pickle.dump(found, sys.stdout.buffer)

"""Stand-ins for a GPU and its kernels."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from anydnn import runtime
from anydnn.kernels import accessors
from anydnn.network import self_check
from anydnn.runtime.binary import OPTIONS, Module
from anydnn.runtime.opencl import OpenCLDevice
from anydnn.target import Target
from anydnn.target.families import target_named


class Unbuilt:
    max_group_size = 2**20


EMULATIONS = Path(__file__).with_name("emulated")
REGION_BYTES, MOST_GROUPS = 2**19, 256


@pytest.fixture
def emulated(monkeypatch, tmp_path):
    device, memory = runtime.select_device("cpu"), np.zeros(MOST_GROUPS * REGION_BYTES, np.uint8)
    where = f"#define HOST_ADDRESS {memory.ctypes.data}UL\n#define REGION_BYTES {REGION_BYTES}\n"
    text, real = (
        where + (EMULATIONS / "nvidia.cl").read_text(),
        accessors.template_text,
    )
    monkeypatch.setattr(
        accessors, "template_text", lambda f: text if f == "nvidia/instructions.cl" else real(f)
    )
    target = replace(
        device.target.portable().as_nvidia(80), local_bytes=163 * 1024, compute_units=2
    )
    monkeypatch.setattr(device, "target", target)
    monkeypatch.setenv("ANYDNN_CACHE_DIR", str(tmp_path))
    yield device
    device.synchronize()


@pytest.fixture
def pretended(device, monkeypatch):
    """Plans for an H100, and builds nothing."""
    target = Target("H100", "gpu", 132, 1024, 226 * 1024, 2**32, 4096)
    monkeypatch.setattr(device, "target", target.as_nvidia(90, copy_engine=True))
    monkeypatch.setattr(OpenCLDevice, "build", lambda self, sources: 0)
    monkeypatch.setattr(OpenCLDevice, "kernel", lambda self, source: Unbuilt())
    monkeypatch.setattr(self_check, "_pending", lambda *arguments: ())
    return device


@pytest.fixture(params=[pytest.param("emulated", marks=pytest.mark.peers), "mma", "wgmma"])
def cores(request, device, monkeypatch):
    """A device, and its instruction."""
    if request.param == "emulated":
        plainly = partial(Module.from_source, options=f"{OPTIONS} -cl-opt-disable")
        monkeypatch.setattr(Module, "from_source", plainly)  # It builds in a tenth of the time.
        return request.getfixturevalue("emulated"), "mma"
    if not device.target.matrix_instruction(request.param):
        pytest.skip(f"it needs a GPU with {request.param}")
    return device, request.param


def _emulated_file(name, folder):
    emulation = (EMULATIONS / "subgroups.cl").read_text()
    emulation += (EMULATIONS / Path(name).name).read_text()
    path = folder / name.replace("/", "-")
    path.write_text(emulation.replace("// THE REAL FILE", accessors.template_text(name)))
    return str(path)


def emulating(family, folder, **changes):
    """The CPU as a small card of this family, with its matrix instructions emulated."""
    cpu, card = runtime.select_device("cpu"), target_named(family)
    if "cl_intel_subgroups" not in cpu._listing.device.extensions:
        pytest.skip("the emulation needs the subgroups of Intel's CPU runtime")
    found = tuple(x._replace(file=_emulated_file(x.file, folder)) for x in card.matrix_instructions)
    limits = {"compute_units": 1, "max_buffer_bytes": 2**28, "sure_group_size": 0, "untried": ()}
    card = replace(card, **{"matrix_instructions": found, **limits, **changes})
    return OpenCLDevice(cpu._listing, card)


def unquestioned(device, target):
    """The device under this description, with no trial, whose verdict would depend on speed."""
    return OpenCLDevice(device._listing, replace(target, untried=()))


def with_a_wrong_lane(target, operand):
    """Two of the steps in each instruction's table for this operand have changed places."""

    def spoilt(instruction):
        fragment = getattr(instruction, operand)
        steps = list(fragment.lane_steps)
        first, second = [n for n, step in enumerate(steps) if any(step)][-2:]
        steps[first], steps[second] = steps[second], steps[first]
        return instruction._replace(**{operand: fragment._replace(lane_steps=tuple(steps))})

    return replace(target, matrix_instructions=tuple(map(spoilt, target.matrix_instructions)))

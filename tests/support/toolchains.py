"""What the makers' own compilers say of a kernel, with no GPU. `toolchains.sh` fetches them."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from anydnn.program import translation_unit
from tests.support import ROOT

FOLDER = ROOT / ".toolchains"
CHIPS = {
    "tgllp": "intel-xe-lp",
    "dg2-g10": "intel-arc-a",
    "pvc": "intel-arc-b",  # The nearest that this compiler knows, with subgroups of 16.
    "gfx1030": "amd-rdna2",
    "gfx1100": "amd-rdna3",
    "gfx1201": "amd-rdna4",
    "gfx90a": "amd-cdna2",
    "sm_75": "nvidia-sm75",
}
_OPTIONS = ["-cl-std=CL1.2", "-w"]
_MULTIPLYING = re.compile(r"\b(dpas|dp4a|mma)\b|\bv_(wmma|mfma|dot)")


class Built(NamedTuple):
    spilt_bytes: int
    instructions: set
    """Those for matrices and dot products."""
    waves: int = 0
    """AMD's, for each SIMD."""


def _number(pattern, text):
    return max(map(int, re.findall(pattern, text)), default=0)


def _instructions(text):
    return {"".join(groups) for groups in _MULTIPLYING.findall(text)}


def _run(command, usr, folder, **variables):
    libraries = f"{usr}/lib/x86_64-linux-gnu:{usr}/lib:{usr}/lib/llvm-19/lib"
    environment = os.environ | {"LD_LIBRARY_PATH": libraries} | variables
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-2000:]
    return done


def _by_intel(sources, chip, folder):
    """After a spill it starts again, perhaps with arrays in memory, so every attempt counts."""
    usr = FOLDER / "intel/usr"
    command = [usr / "bin/ocloc", "compile", "-file", "unit.cl", "-device", chip]
    dumps = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": f"{folder}/"}
    _run([*command, "-options", " ".join(_OPTIONS)], usr, folder, **dumps)
    listings = [path.read_text() for path in folder.rglob("*simd*.asm")]
    for source in sources:
        own = "\n".join(x for x in listings if f"//.kernel {source.entry}" in x)
        assert own, f"no listing of {source.entry}"
        spilt = _number(r"//\.(?:spill|private memory) size (\d+)", own)
        yield Built(spilt, _instructions(own))


def _by_amd(sources, chip, folder):
    usr = FOLDER / "clang/usr"
    command = [usr / "lib/llvm-19/bin/clang", "--target=amdgcn-amd-amdhsa", f"-mcpu={chip}", "-O3"]
    command += [f"--rocm-device-lib-path={FOLDER}/rocm/lib/amdgcn/bitcode", *_OPTIONS]
    listing = _run([*command, "-S", "-o", "-", "unit.cl"], usr, folder).stdout
    for source in sources:
        own = re.search(rf"^{source.entry}:.*?; Occupancy: \d+", listing, re.S | re.M)[0]
        spilt, waves = (_number(rf"; {name}: (\d+)", own) for name in ("ScratchSize", "Occupancy"))
        yield Built(spilt, _instructions(own), waves)


def _by_nvidia(sources, chip, folder):
    """clang stands in for the driver's front end, and NVIDIA's assembler takes its PTX."""
    if not shutil.which("ptxas"):
        pytest.skip("it needs the CUDA toolkit's ptxas")
    usr, library = FOLDER / "clang/usr", "/usr/lib/clc/nvptx64--nvidiacl.bc"
    command = [
        usr / "lib/llvm-19/bin/clang",
        "--target=nvptx64-nvidia-nvcl",
        f"-march={chip}",
        "-O3",
    ]
    for word in ("-target-feature", "+ptx65", "-mlink-builtin-bitcode", library):
        command += ["-Xclang", word]
    # libclc lacks the last two.
    command += ["-Dasm=__asm__", "-Dget_global_offset(n)=0", "-Dget_work_dim()=1"]
    _run([*command, *_OPTIONS, "-S", "-o", "unit.ptx", "unit.cl"], usr, folder)
    report = _run(["ptxas", "-v", f"-arch={chip}", "unit.ptx"], usr, folder).stderr
    listings = (folder / "unit.ptx").read_text().split(".entry ")
    for source in sources:
        (own,) = (x for x in listings if x.startswith(source.entry))
        spilt = re.search(rf"for {source.entry}\s+(\d+) bytes stack frame", report)[1]
        yield Built(int(spilt), _instructions(own))


def built(sources, chip):
    """By source. They go in one translation unit, as a driver gets them."""
    with tempfile.TemporaryDirectory() as name:
        Path(name, "unit.cl").write_text(translation_unit(sources))
        compiler = {"gfx": _by_amd, "sm_": _by_nvidia}.get(chip[:3], _by_intel)
        return dict(zip(sources, compiler(sources, chip, Path(name)), strict=True))


def with_rusticl(kind, folder):
    """The environment in which Mesa's software driver is the only one, as a "cpu" or a "gpu"."""
    libraries = FOLDER / "mesa/usr/lib/x86_64-linux-gnu"
    (folder / "rusticl.icd").write_text(f"{libraries}/libRusticlOpenCL.so.1\n")
    return os.environ | {
        "OCL_ICD_VENDORS": str(folder),
        "LD_LIBRARY_PATH": str(libraries),
        "LP_CL": "1",
        "RUSTICL_ENABLE": "llvmpipe",
        "RUSTICL_DEVICE_TYPE": kind,
        "ANYDNN_DEVICE": "rusticl",
    }


def most_buffers(sources):
    """Of any kernel's own parameters."""
    pattern = r"#define (?:PACKED_)?PARAMETERS (.*)"
    return max(re.search(pattern, source.text)[1].count("__global") for source in sources)

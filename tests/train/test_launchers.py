"""Under any launcher there is one job, or an error. There are never several ranks 0 of 1."""

import os
import subprocess
import sys

import pytest

from anydnn import UnsupportedError
from anydnn.train import launchers


def variables(text):
    return dict(pair.split("=") for pair in text.split())


ALONE = {
    "no launcher": "",
    "a batch script": "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0",
    "salloc": "SLURM_JOB_ID=7 SLURM_NTASKS=4",
    "salloc's step": "SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_STEP_ID=4294967290",
    "srun --pty": "SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_PTY_PORT=1",
    "one task of four": "SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_ID=2 PMIX_RANK=0",
    "mpiexec -n 1 in a step": "PMI_SIZE=1 PMI_RANK=0 SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_PROCID=3",
    "torchrun with one": "WORLD_SIZE=1 RANK=0",
    "someone else's variable": "WORLD_SIZE=8",
}
SEVERAL = {
    "SLURM_NTASKS=2": "SLURM_NTASKS=2 PMIX_RANK=0",
    "SLURM_STEP_NUM_TASKS=3": "SLURM_STEP_NUM_TASKS=3 SLURM_STEP_ID=0 SLURM_PROCID=0",
    "SLURM_PROCID=1": "SLURM_NTASKS=2 SLURM_PROCID=1",
    "PMIX_RANK=1": "PMIX_RANK=1",
    "OMPI_COMM_WORLD_SIZE=2": "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=0",
    "PMI_SIZE=2": "PMI_SIZE=2 PMI_RANK=0",
    "WORLD_SIZE=2": "WORLD_SIZE=2 RANK=0 PMI_SIZE=1",
    "FLUX_JOB_SIZE=2": "FLUX_JOB_SIZE=2 FLUX_TASK_RANK=0",
}


@pytest.fixture
def without_mpi(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    return lambda text: monkeypatch.setattr(os, "environ", variables(text))


@pytest.mark.parametrize("text", ALONE.values(), ids=ALONE)
def test_a_single_process_needs_no_mpi(text, without_mpi):
    without_mpi(text)
    assert launchers.joined_job() is None


@pytest.mark.parametrize(("sign", "text"), SEVERAL.items(), ids=SEVERAL)
def test_one_of_several_processes_does_not_train_alone(sign, text, without_mpi):
    without_mpi(text)
    with pytest.raises(UnsupportedError, match=rf"\({sign}\).*`mpi` extra"):
        launchers.joined_job()


@pytest.mark.parametrize(
    "text",
    ["SLURM_NTASKS=2 PMIX_RANK=0", "OMPI_COMM_WORLD_SIZE=2", "WORLD_SIZE=2 RANK=1"],
)
def test_a_library_that_does_not_know_the_launcher_is_named(text):
    pytest.importorskip("mpi4py")
    code = "import anydnn; anydnn.train.Ranks.world()"
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | variables(text),
        capture_output=True,
        text=True,
    )
    cause = done.stderr.splitlines()[-1]
    assert "UnsupportedError" in cause and text.split()[0] in cause
    assert "MPICH" in cause or "Open MPI v" in cause

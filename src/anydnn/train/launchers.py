"""Joins the job that a launcher started this process in.

An MPI library that does not understand the launcher makes each process a job of its own. So what
the launcher says in the environment is checked against what MPI says.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from anydnn.errors import UnsupportedError

# The variables for the job's size and the process's rank. What runs inside another comes first.
_LAUNCHERS = {
    "Open MPI's launcher": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    "MVAPICH's launcher": ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),
    "a PMI launcher": ("PMI_SIZE", "PMI_RANK"),
    "Flux": ("FLUX_JOB_SIZE", "FLUX_TASK_RANK"),
    "jsrun": ("JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK"),
}
_RANKS_WITHOUT_A_SIZE = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE")
# Slurm numbers its own steps, such as a batch script and salloc's shell, from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def _number(environment: Mapping[str, str], name: str) -> int:
    text = environment.get(name, "").strip()
    return int(text) if text.isdecimal() else 0


def _is_slurm_task(environment: Mapping[str, str]) -> bool:
    """A batch script or a shell sees its allocation's count of tasks too, but runs once."""
    step = max(_number(environment, name) for name in ("SLURM_STEP_ID", "SLURM_STEPID"))
    if step >= _FIRST_SPECIAL_STEP or "SLURM_PTY_PORT" in environment:
        return False
    signs = ("SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NUM_TASKS", *_RANKS_WITHOUT_A_SIZE)
    return any(name in environment for name in signs)


def sign_of_a_job(environment: Mapping[str, str]) -> str | None:
    """What shows that this process is one of several, in words."""

    def exceeding(limit: int, launcher: str, *names: str) -> str | None:
        found = (name for name in names if _number(environment, name) > limit)
        return next((f"{launcher} ({name}={environment[name]})" for name in found), None)

    if "RANK" in environment and (sign := exceeding(1, "torchrun or its like", "WORLD_SIZE")):
        return sign
    for launcher, (size, rank) in _LAUNCHERS.items():
        if _number(environment, size):
            return exceeding(1, launcher, size) or exceeding(0, launcher, rank)
    tasks = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in environment else "SLURM_NTASKS"
    return (
        (exceeding(1, "Slurm", tasks) if _is_slurm_task(environment) else None)
        or exceeding(0, "Slurm", "SLURM_PROCID")
        or exceeding(0, "a launcher", *_RANKS_WITHOUT_A_SIZE, "OMPI_COMM_WORLD_RANK")
    )


def joined_job() -> Any:
    """MPI's communicator of all the job's processes, or None if this one is alone."""
    sign = sign_of_a_job(os.environ)
    if sign is None and not any(name in os.environ for name in _RANKS_WITHOUT_A_SIZE):
        return None
    if sign is None and any(_number(os.environ, size) for size, _ in _LAUNCHERS.values()):
        return None
    try:
        return _communicator()
    except UnsupportedError as error:
        if sign is None:  # Rank 0 of an unknown number. Any other rank has a sign, and stops.
            return None
        raise UnsupportedError(
            f"this is one of several processes that {sign} started, but {error}. Each would train "
            "alone, and write the same files. Start them with the mpiexec of mpi4py's own MPI "
            "library, or with an `srun --mpi=` that it supports"
        ) from None


def _communicator() -> Any:
    try:
        settings = import_module("mpi4py").rc
        settings.initialize, settings.finalize = False, True
        mpi = import_module("mpi4py.MPI")
    except (ImportError, RuntimeError):
        raise UnsupportedError("joining them needs anydnn's `mpi` extra") from None
    library = mpi.get_vendor()[0]
    if not mpi.Is_initialized():
        if _lacks_pmix(mpi.Get_library_version()):
            raise UnsupportedError(f"the launcher speaks PMIx, which this {library} does not")
        mpi.Init_thread()
    if mpi.COMM_WORLD.Get_size() == 1:
        raise UnsupportedError(f"the MPI library, {library}, sees none of the others")
    return mpi.COMM_WORLD


def _lacks_pmix(version: str) -> bool:
    """MPICH would end the process as it starts, in words that do not say why."""
    is_needed = "PMIX_RANK" in os.environ and not {"PMI_FD", "PMI_PORT"} & os.environ.keys()
    return is_needed and "MPICH configure" in version and "pmix" not in version.lower()

"""Starting several ranks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def mpiexec(ranks, *command):
    pytest.importorskip("mpi4py")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    launcher = [shutil.which("mpiexec", path=path), "-n", str(ranks)]
    return subprocess.run([*launcher, *command], capture_output=True, text=True, timeout=300)

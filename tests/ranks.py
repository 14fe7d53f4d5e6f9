"""Starts real MPI ranks, on this machine."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.conftest import need

ROOT = Path(__file__).parent.parent


def python(ranks=1):
    """The start of a command line. The mpich wheel puts its mpiexec beside the interpreter."""
    if ranks == 1:
        return [sys.executable]
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    need(mpiexec and importlib.util.find_spec("mpi4py"), "mpi4py and mpiexec")
    return [mpiexec, "-n", str(ranks), sys.executable]


def run(*arguments, ranks=1, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command, env = [*python(ranks), *map(str, arguments)], inherited | environment
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=200)

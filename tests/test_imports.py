"""Imports go one way, and heavy libraries wait until they are needed."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
HEAVY = {"llvmlite", "ml_dtypes", "cupy", "requests", "torch", "jax", "mpi4py", "matplotlib"}

# The engine from the bottom up. A module imports only from its own layer and those before it.
LAYERS = (
    "dtypes ordering trees devices symbolic ops ir compiler backends distributed runtime tensors cuda functions "
    "accelerator autograd checkpoints optim nn utils __main__"
)


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("flowdata", {"flowcore", "flowvision"}),
        ("flowvision.datasets, flowvision.transforms", {"flowcore"}),
        ("flowcore", {"flowdata", "flowvision"}),
        ("flowvision.models, flowcore.utils.data, recipes.lenet", set()),
    ],
)
def test_a_package_loads_only_what_it_needs(modules, absent):
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not set(loaded) & (absent | HEAVY)


def runtime_imports(node):
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from runtime_imports(child)


def test_the_engine_is_layered():
    rank = LAYERS.split().index
    paths = [path for path in (ROOT / "flowcore").rglob("*.py") if path != ROOT / "flowcore" / "__init__.py"]
    assert paths
    for path in paths:
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for name in runtime_imports(ast.parse(path.read_text(encoding="utf-8"))):
            if name.startswith("flowcore."):
                assert rank(name.split(".")[1]) <= rank(own), f"{path} imports {name}"


ELSEWHERE = """
import ctypes, importlib, mmap, os, pkgutil, select, signal, socket, sys
# Other people's modules load first, since they go by the real platform.
import asyncio, concurrent.futures.process, filelock, multiprocessing.connection, numpy.random, requests, subprocess
import llvmlite.binding, matplotlib.figure, tqdm

for module, names in {
    os: "fork register_at_fork sched_getaffinity memfd_create posix_fallocate uname getuid sysconf killpg O_ASYNC",
    signal: "SIGHUP SIGKILL SIGALRM SIGPIPE pthread_sigmask",
    mmap: "MAP_SHARED MAP_POPULATE PROT_READ",
    select: "poll epoll",
    socket: "AF_UNIX SCM_RIGHTS send_fds recv_fds",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "termios"]))
ctypes.CDLL = None
for package in "flowdata", "flowvision", "flowcore", "recipes":
    for found in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        print(importlib.import_module(found.name).__name__)
"""


def test_nothing_at_import_assumes_linux():
    job = subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=ROOT, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert {"flowdata.slots", "flowcore.backends.cpu.threads", "recipes.lenet"} <= set(job.stdout.split())

"""What a user waits for before anything runs: the imports, and the first step with empty and with full caches."""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.measure import Result, report, run_cases

_SCRIPT = """
import time
from benchmarks import jobs, measure, networks
{prepare}
start = time.perf_counter()
{timed}
print(time.perf_counter() - start, measure.peak_bytes())
"""


def in_new_process(timed: str, prepare: str = "", cache: str = "") -> Result:
    folders = {"FLOW_CACHE": cache, "TORCHINDUCTOR_CACHE_DIR": cache} if cache else {}
    command = [sys.executable, "-c", _SCRIPT.format(prepare=prepare, timed=timed)]
    printed = subprocess.run(command, env=os.environ | folders, stdout=subprocess.PIPE, check=True).stdout.split()
    return Result(float(printed[-2]), int(printed[-1]))


def imports(name: str) -> None:
    lines = {
        "flowcore": "import flowcore, flowdata, flowvision.datasets, flowvision.models, flowvision.transforms",
        "torch and torchvision": "import torch, torchvision",
    }
    results = {who: statistics.median_low(in_new_process(line) for _ in range(5)) for who, line in lines.items()}
    report(name, results, "flowcore", 8)


def first_step(workload: str, name: str) -> None:
    jobs = {"flowcore": f"jobs.graph(networks.{workload})"}
    jobs["torch.compile"] = f"jobs.eager('torch', networks.{workload}, compiled=True)"
    cold, warm = {}, {}
    for who, job in jobs.items():
        with tempfile.TemporaryDirectory() as cache:
            cold[who], warm[who] = (in_new_process("job()", f"job = {job}", cache) for _ in range(2))
    report(f"{name}, cold", cold, "flowcore", 4)
    report(f"{name}, warm", warm, "flowcore", 4)


def main() -> None:
    steps = {"first LeNet step": "LENET", "first ResNet-9 step": "RESNET9"}
    run_cases({"import": imports} | {name: partial(first_step, workload) for name, workload in steps.items()})


if __name__ == "__main__":
    main()

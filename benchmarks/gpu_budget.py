"""Runs programs and contenders in processes of their own, and stops each when its time, or the part's, is up."""

import multiprocessing
import os
import re
import statistics
import subprocess
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import NamedTuple

from benchmarks.measure import Contender

SECONDS = 460
"""For a whole part, which leaves some of eight minutes for stopping."""
TIMED_SECONDS = 2
_STARTED = time.monotonic()

Row = tuple[str, str, str]
"""What was run, what came of it, and a verdict, which is in capitals if it is bad."""


class Timing(NamedTuple):
    first: float
    """The seconds until the first job had ended: imports, set-up and compiling."""
    median: float


class Stopped(NamedTuple):
    why: str
    verdict: str


def allowed(seconds: float) -> float:
    return max(0, min(seconds, _STARTED + SECONDS - time.monotonic()))


def out_of_time(seconds: float) -> Stopped:
    return Stopped(f"stopped after {seconds:.0f} s", "OUT OF TIME")


def run(name: str, command: list[str], seconds: float, wanted: str = r".+", **environment: str) -> Row:
    """Run a program. The row has the last match of `wanted` in what it printed."""
    start, seconds = time.perf_counter(), allowed(seconds)
    try:
        done = subprocess.run(command, env=os.environ | environment, timeout=seconds, text=True, stdout=subprocess.PIPE)
    except subprocess.TimeoutExpired as error:
        print((error.stdout or b"").decode(errors="replace"), flush=True)
        return name, *out_of_time(seconds)
    print(done.stdout, flush=True)
    last = ["", *re.findall(wanted, done.stdout)][-1]
    return name, f"{last} ({time.perf_counter() - start:.0f} s)".strip(), "FAILED" if done.returncode else "ok"


def timed(contender: Contender, seconds: float, **environment: str) -> Timing | Stopped:
    context, seconds = multiprocessing.get_context("spawn"), allowed(seconds)
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_time, args=(contender, environment, theirs))
    with ours:
        with theirs:
            process.start()
        try:
            return ours.recv() if ours.poll(seconds) else out_of_time(seconds)
        except EOFError:
            return Stopped("its process ended: the error is above", "FAILED")
        finally:
            process.kill()
            process.join()


def _time(contender: Contender, environment: Mapping[str, str], line: Connection) -> None:
    os.environ.update(environment)
    start, job = time.perf_counter(), contender()
    job()
    first, samples = time.perf_counter() - start, []
    while sum(samples) < TIMED_SECONDS:
        start = time.perf_counter()
        job()
        samples.append(time.perf_counter() - start)
    line.send(Timing(first, statistics.median(samples)))

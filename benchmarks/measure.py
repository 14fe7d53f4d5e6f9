"""Times contenders the same way: each in its own process, in turns, as a median after warm-up."""

import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

Job = Callable[[], object]
Contender = Callable[[], Job]
"""A picklable function that does its own imports and set-up, and returns the job to time."""

ROUNDS = 5
SECONDS_PER_TURN = 0.6
SETTLE_SECONDS = 0.25  # OpenMP threads spin on after their work, and would slow the next contender.


class Result(NamedTuple):
    seconds: float
    peak_bytes: int


def run_cases(cases: Mapping[str, Callable[[str], None]]) -> None:
    """Call, with its name, each case whose name has all the words on the command line."""
    chosen = [name for name in cases if all(word in name for word in sys.argv[1:])]
    if not chosen:
        sys.exit("\n  ".join(["no case has those words. There are:", *cases]))
    for name in chosen:
        cases[name](name)


def peak_bytes() -> int:
    """The most memory that this process has held, without its workers. Linux reports it."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def start_workers_as_a_script_would(*imports: str) -> None:
    """A contender's process inherits "spawn". A script gets a fork server, which has made the script's imports."""
    multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
    multiprocessing.set_forkserver_preload(["__main__", *imports])


def race(contenders: Mapping[str, Contender]) -> dict[str, Result]:
    """Return each contender's median seconds per job. Taking turns spreads a machine's drift over all."""
    context = multiprocessing.get_context("spawn")
    times: dict[str, list[float]] = {name: [] for name in contenders}
    peaks = {}
    with ExitStack() as stack:
        lines = {}
        for name, contender in contenders.items():
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(contender, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            lines[name] = stack.enter_context(ours)
            ours.recv()
        for _ in range(ROUNDS):
            for name, line in lines.items():
                time.sleep(SETTLE_SECONDS)
                line.send(None)
                samples, peaks[name] = line.recv()
                times[name] += samples
    return {name: Result(statistics.median(samples), peaks[name]) for name, samples in times.items()}


def report(workload: str, results: Mapping[str, Result], ours: str, target: float) -> None:
    """Print one workload's times, and the ratio of the fastest other contender to `ours`."""
    ratio = min(result for name, result in results.items() if name != ours).seconds / results[ours].seconds
    verdict = "met" if ratio >= target else "MISSED"
    print(f"{workload}: {ratio:.2f}x the fastest peer (target {target:g}x, {verdict})")
    for name, (seconds, peak) in results.items():
        print(f"    {name:<28}{seconds * 1e3:>12.3f} ms{peak / 2**20:>8.0f} MiB", flush=True)


def _serve(contender: Contender, line: Connection) -> None:
    job = contender()
    _time_for_a_turn(job)
    line.send(None)
    while True:
        try:
            line.recv()
        except EOFError:
            return
        line.send((_time_for_a_turn(job), peak_bytes()))


def _time_for_a_turn(job: Job) -> list[float]:
    samples: list[float] = []
    while sum(samples) < SECONDS_PER_TURN:
        start = time.perf_counter()
        job()
        samples.append(time.perf_counter() - start)
    return samples

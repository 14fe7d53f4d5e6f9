"""Times contenders the same way: each in its own process, in turns, as a median after warm-up."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from multiprocessing.connection import Connection

Job = Callable[[], object]
Contender = Callable[[], Job]
"""A picklable function that does its own imports and set-up, and returns the job to time."""

ROUNDS = 5
SECONDS_PER_TURN = 0.6
SETTLE_SECONDS = 0.25  # OpenMP threads spin on after their work, and would slow the next contender.


def race(contenders: Mapping[str, Contender]) -> dict[str, float]:
    """Return each contender's median seconds per job. Taking turns spreads a machine's drift over all."""
    context = multiprocessing.get_context("spawn")
    times: dict[str, list[float]] = {name: [] for name in contenders}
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
                times[name] += line.recv()
    return {name: statistics.median(samples) for name, samples in times.items()}


def report(workload: str, seconds: Mapping[str, float], ours: str, target: float) -> None:
    """Print one workload's times, and the ratio of the fastest other contender to `ours`."""
    ratio = min(value for name, value in seconds.items() if name != ours) / seconds[ours]
    verdict = "met" if ratio >= target else "MISSED"
    print(f"{workload}: {ratio:.2f}x the fastest peer (target {target:g}x, {verdict})")
    for name, value in seconds.items():
        print(f"    {name:<28}{value * 1e3:>12.3f} ms", flush=True)


def _serve(contender: Contender, line: Connection) -> None:
    job = contender()
    _time_for_a_turn(job)
    line.send(None)
    while True:
        try:
            line.recv()
        except EOFError:
            return
        line.send(_time_for_a_turn(job))


def _time_for_a_turn(job: Job) -> list[float]:
    samples: list[float] = []
    while sum(samples) < SECONDS_PER_TURN:
        start = time.perf_counter()
        job()
        samples.append(time.perf_counter() - start)
    return samples

"""What `make gpu` is made of: the limit on time, and the plugin that runs the CPU's plans on a GPU."""

import sys
import threading
from functools import partial

import numpy as np

from benchmarks import gpu as parts
from benchmarks import gpu_budget
from flowcore import backends
from tests.emulator.relay import relay
from tests.flowcore.support import Function


def never_ready():
    threading.Event().wait()


def test_a_contender_that_runs_out_of_time_or_fails_is_reported(monkeypatch):
    monkeypatch.setattr(gpu_budget, "SECONDS", float("inf"))
    assert gpu_budget.timed(partial(sys.exit, 1), 60).verdict == "FAILED"
    monkeypatch.setattr(gpu_budget, "SECONDS", 0)
    assert list(parts.compare("step", never_ready, {})) == [("step, flowcore", "stopped after 0 s", "OUT OF TIME")]
    assert gpu_budget.run("", [sys.executable, "-c", "import signal; signal.pause()"], 60)[2] == "OUT OF TIME"


def test_a_peer_that_is_stopped_leaves_the_other_rows(monkeypatch):
    monkeypatch.setattr(parts, "timed", lambda seconds, limit: gpu_budget.Timing(9, seconds))
    peers = {"late": (gpu_budget.out_of_time(170), 1), "slow": (3, 2), "fast": (1, 2)}
    assert [row[1:] for row in parts.compare("step", 1, peers, 1000)] == [
        ("1.000 ms against nothing: stopped after 170 s", "OUT OF TIME"),
        ("1.000 ms against 3.000 ms: 3.00x", "met 2x"),
        ("1.000 ms against 1.000 ms: 1.00x", "MISSED 2x"),
    ]


def test_relayed_plans_run_on_the_gpu(gpu, monkeypatch):
    relay(monkeypatch, backends.cuda_driver(0))
    gpu.launched.clear()
    graph, values = Function(lambda x: (x * 2).sum(0)), np.arange(120.0).reshape(20, 6)[::-1, ::2]
    assert [graph(values).tolist() for _ in range(3)] == [(values * 2).sum(0).tolist()] * 3 and gpu.launched

"""A graph among other threads, processes and signals."""

import copy
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowcore as flow
from flowcore import nn
from tests.flowcore.support import Function, Train

X, Y = np.random.default_rng(0).standard_normal((64, 200), np.float32), np.arange(64) % 2


def test_launches_keep_program_order_with_eager_ops_and_other_graphs(device):
    total, step = flow.zeros(3, device=device), np.ones(3, np.float32)
    add, double = Function(lambda x: total.add_(x)), Function(lambda: total.mul_(2))
    for value in (1, 2, 3):
        step[:] = value
        add(step)
        step[:] = 100
        double()
        total -= 1
    assert total.tolist() == [15] * 3


def test_two_threads_train_one_graph_as_one_thread_would():
    step = Train(nn.Linear(200, 2))
    twin = copy.deepcopy(step)
    with ThreadPoolExecutor(2) as pool:
        losses = list(pool.map(lambda _: step(X, Y).item(), range(40)))
    assert sorted(losses) == sorted(twin(X, Y).item() for _ in range(40))


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_ctrl_c_at_any_moment_leaves_whole_steps_and_a_usable_graph():
    a, b = flow.zeros(300_000), flow.zeros(7)
    graph = Function(lambda: [a.add_(1).sum(), b.add_(1)][0])
    graph()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.geomspace(1e-5, 1e-2, 30):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    graph()
            assert a.amin() == a.amax() == b[0]
    finally:
        signal.signal(signal.SIGALRM, previous)
    before = b[0].item()
    graph()
    assert b[0] == before + 1

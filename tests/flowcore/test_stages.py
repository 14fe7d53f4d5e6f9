"""Loops over slabs give what whole kernels give."""

import copy
import secrets
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import flowcore as flow
from flowcore import nn
from flowcore.backends.cpu import backend, launch, slabs, stages, traffic
from flowcore.runtime import array
from flowvision.models import LeNet
from tests.flowcore.support import Function, Train, assert_close, plans_of
from tests.guarded import guarded_memory


@pytest.fixture
def tiny_caches(monkeypatch, request):
    """Makes plans run between guard pages, with caches so tiny that loops pay, or with no loops."""
    request.addfinalizer(lambda count=flow.get_num_threads(): flow.set_num_threads(count))  # noqa: B008
    monkeypatch.setattr(backend, "_compiler_version", secrets.token_hex)
    for module in (launch, array):
        monkeypatch.setattr(module, "host_memory", guarded_memory)
    for name, value in {"CACHE_BYTES": 200_000, "MEETING": 100, "CALL": 0, "JUMP": 1}.items():
        monkeypatch.setattr(traffic, name, value)
    monkeypatch.setattr(stages, "SLAB_BYTES", range(256, 1 << 30))
    monkeypatch.setattr(slabs, "MIN_REUSE", 1)

    def prepare(loops=True, threads=2):
        monkeypatch.setattr(stages, "LARGE_BYTES", 2000 if loops else 1 << 40)
        monkeypatch.setattr(launch._shared, "arena", guarded_memory(0))
        flow.set_num_threads(threads)

    return prepare


@pytest.fixture
def trained(tiny_caches):
    """Trains a copy of a model."""

    def train(model, shape, loops=True, threads=2):
        tiny_caches(loops, threads)
        flow.manual_seed(1)
        step = Train(copy.deepcopy(model))
        losses = [step(flow.randn(shape), flow.arange(shape[0]) % 3) for _ in range(2)]
        (plan,) = plans_of(step)
        assert any(code.loop for code in plan.codes) == loops
        return [*losses, *step.model.state_dict().values()]

    return train


def network(channels, taps, stride, groups, middle):
    flow.manual_seed(0)
    between = {"norm": nn.BatchNorm2d(channels), "dropout": nn.Dropout(0.3), "pool": nn.AvgPool2d(2)}[middle]
    second = nn.Conv2d(channels, channels, taps, stride, taps // 2, groups=min(groups, channels), bias=False)
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, 3)
    return nn.Sequential(nn.Conv2d(2, channels, 3, bias=False), between, nn.Tanh(), second, nn.SiLU(), *head)


@settings(max_examples=10, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([(64, 6), (65, 3), (75, 5), (5, 64), (12, 80), (7, 40)]),
    st.sampled_from([1, 3, 5]),
    st.integers(1, 2),
    st.sampled_from([1, 2, 1000]),
    st.sampled_from(["norm", "dropout", "pool"]),
)
def test_a_step_in_loops_is_the_step_without(trained, sizes, taps, stride, groups, middle):
    (batch, channels), shape = sizes, (2, 13, 14)
    model = network(channels, taps, stride, groups, middle)
    assert_close(trained(model, (batch, *shape)), trained(model, (batch, *shape), loops=False))


def test_turns_give_the_same_bits_whether_threads_take_them_or_share_them(trained):
    model = network(64, 3, 1, 1, "norm")
    results = [trained(model, (5, 2, 18, 18), threads=threads) for threads in (1, 2, 3, 9)]
    assert len({b"".join(tensor.numpy().tobytes() for tensor in result) for result in results}) == 1


@pytest.mark.parametrize("read", [lambda x: x[0], lambda x: x.T], ids=["by every turn", "in other slabs"])
def test_a_turn_does_not_overwrite_what_another_reads(tiny_caches, read):
    def update(x, y):
        x.copy_((y * (y + read(x)).amax(1, keepdim=True)).softmax(1))

    tiny_caches(threads=1)  # The turns then run in order, so an early write always shows.
    x, y = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
    graph, compiled, exact = Function(update), flow.tensor(x), flow.tensor(x).double()
    graph(compiled, flow.tensor(y))
    update(exact, flow.tensor(y).double())
    assert any(code.loop for code in plans_of(graph)[0].codes)
    assert_close([compiled], [exact.float()])


@pytest.mark.parametrize("batch", [65, 83])
def test_the_samples_that_do_not_fill_a_turn_run_after_the_loop(trained, monkeypatch, batch):
    monkeypatch.setattr(stages, "one_turn", one_turn := Mock(wraps=slabs.one_turn))
    model, shape = network(3, 3, 1, 1, "pool"), (batch, 2, 13, 14)
    assert_close(trained(model, shape), trained(model, shape, loops=False))
    assert any(call.kwargs.get("left_over") for call in one_turn.call_args_list)


def test_a_large_batch_needs_little_more_memory_than_a_small_one_and_is_profiled_whole():
    profiles = []
    for batch in (64, 2560):
        step = Train(LeNet())
        step(flow.zeros(batch, 1, 28, 28), flow.zeros(batch, dtype=flow.int64))
        profiles.append(step.profile(1))
    small, large = profiles
    assert large.arena_bytes < 10 * small.arena_bytes
    assert sum(kernel.flops for kernel in large.kernels) == pytest.approx(40 * sum(k.flops for k in small.kernels), 0.1)
    assert min(kernel.seconds for kernel in large.kernels) > 0

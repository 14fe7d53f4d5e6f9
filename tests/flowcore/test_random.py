import math

import numpy as np
import pytest

import flowcore as flow
from tests.flowcore.support import Function, assert_close

COUNT = 200_000


def draws(device):
    unused = flow.rand(5, device=device)
    return [
        flow.rand(3, 37, device=device).T * 2,
        flow.randn(19, device=unused.device),
        flow.randint(-3, 2**40, (9,), device=device),
        flow.rand(7, dtype=flow.float64, device=device),
        flow.randperm(20, device=device),
    ]


def test_a_graph_draws_what_eager_mode_does_on_each_call(device):
    graph = Function(lambda: draws(device))
    compiled = [graph(), graph(), draws(device)]
    flow.manual_seed(0)
    for results in compiled:
        assert_close(results, draws("cpu"))
    assert all((a != b).any() for a, b in zip(*compiled[:2], strict=True))


def test_the_state_restores_the_draws_and_a_generator_has_its_own():
    state, expected = flow.get_rng_state(), flow.rand(4).tolist()
    flow.set_rng_state(state)
    assert flow.rand(4, generator=flow.Generator().manual_seed(0)).tolist() == expected == flow.rand(4).tolist()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_rand_fills_its_half_open_range_evenly(dtype):
    x = flow.rand(COUNT, dtype=getattr(flow, dtype)).double().numpy()
    assert x.min() >= 0
    assert x.max() < 1
    counts = np.bincount((x * 64).astype(int))
    assert ((counts - COUNT / 64) ** 2 / (COUNT / 64)).sum() < 110  # Chi-squared with 63 degrees of freedom.


def test_neighbouring_elements_draws_and_seeds_are_uncorrelated():
    first, second = flow.rand(COUNT + 1).numpy(), flow.rand(COUNT).numpy()
    flow.manual_seed(1)
    correlations = np.corrcoef([first[1:], first[:-1], second, flow.rand(COUNT).numpy()]) - np.eye(4)
    assert np.abs(correlations).max() < 4 / math.sqrt(COUNT)


def test_the_other_distributions():
    x = flow.zeros(COUNT).normal_(2, 3)
    assert [x.mean().item(), x.std().item(), (x > 8).float().mean().item()] == pytest.approx([2, 3, 0.0228], 0.04)
    assert flow.randint(2, 5, (99,)).unsqueeze(1).eq(flow.arange(1, 6)).any(0).tolist() == [0, 1, 1, 1, 0]
    assert flow.bernoulli(flow.full((COUNT,), 0.2)).mean().item() == pytest.approx(0.2, 0.02)
    assert sorted(flow.randperm(50).tolist()) == list(range(50))
    assert flow.zeros(999).uniform_(-3, -2).mean().item() == pytest.approx(-2.5, 0.02)

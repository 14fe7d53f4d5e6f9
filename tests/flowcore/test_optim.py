import copy

import numpy as np
import pytest

import flowcore as flow
from flowcore import nn
from tests.flowcore.support import assert_close, plans_of

OPTIMIZERS = [
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.1}),
    ("Adam", {"lr": 0.1, "betas": (0.0, 0.5), "eps": 0, "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3}),
    ("Adadelta", {"rho": 0.5, "eps": 1e-2, "weight_decay": 0.1, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "momentum": 0.5, "centered": True, "weight_decay": 0.1, "maximize": True}),
]
each_optimizer = pytest.mark.parametrize(("kind", "settings"), OPTIMIZERS)
TARGETS = np.random.default_rng(0).standard_normal((6, 3, 5)).astype(np.float32)


class Descent(nn.Graph):
    def __init__(self, optimizer):
        super().__init__()
        self.add_optimizer(optimizer)
        self.weights = optimizer.param_groups[0]["params"]

    def build(self, target):
        loss_of(self.weights[0], target).backward()


def loss_of(weight, target):
    return ((weight - target) ** 2).sum()


def make(kind, settings, library=flow, **placement):
    return getattr(library.optim, kind)([library.nn.Parameter(library.ones(3, 5, **placement))], **settings)


def descend(optimizer, targets, library=flow):
    """Returns the weight after one eager step towards each target."""
    (weight,) = optimizer.param_groups[0]["params"]
    for target in targets:
        optimizer.zero_grad()
        loss_of(weight, library.as_tensor(target, device=weight.device)).backward()
        optimizer.step()
    return weight.detach()


@each_optimizer
def test_a_graph_steps_as_eager_mode_does(kind, settings, device):
    graph = Descent(make(kind, settings, device=device))
    for target in TARGETS:
        graph(target)
    assert_close(graph.weights, [descend(make(kind, settings), TARGETS)])


@each_optimizer
def test_a_run_resumes_exactly(kind, settings):
    first, second = make(kind, settings), make(kind, {})
    second.param_groups[0]["params"][0].data = descend(first, TARGETS[:3]).clone()
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert descend(second, TARGETS[3:]).tolist() == descend(first, TARGETS[3:]).tolist()


def test_adams_first_step_has_the_length_of_the_rate():
    assert_close([descend(make("Adam", {"lr": 0.25}), TARGETS[:1])], [1 + np.sign(TARGETS[0] - 1) / 4])


def test_edited_betas_act_without_another_plan():
    eager, compiled = make("Adam", {}), make("Adam", {})
    graph = Descent(compiled)
    for target, beta in zip(TARGETS, [0.9, 0.5, 0.0, 0.7], strict=False):
        for optimizer in (eager, compiled):
            optimizer.param_groups[0].update(betas=[beta, 0.9] if beta else (beta, 0.8), lr=0.1 + beta)
        graph(target)
        assert_close(graph.weights, [descend(eager, [target])])
    assert len(plans_of(graph)) == 1


def test_the_step_count_stays_exact_in_a_long_run():
    optimizer = make("Adam", {})
    descend(optimizer, TARGETS[:1])
    (state,) = optimizer.state.values()
    state["step"].fill_(2**40)
    assert np.isfinite(descend(optimizer, TARGETS[:1]).numpy()).all()
    assert state["step"].item() == 2**40 + 1


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_parameters_get_float32_moments(half):
    optimizer = make("AdamW", {"lr": 0.125}, dtype=getattr(flow, half))
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = flow.full((3, 5), 1e-4, dtype=weight.dtype)  # Its square is 0 in float16.
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert [x.dtype for x in optimizer.state[weight].values()] == [flow.int64, flow.float32, flow.float32]
    assert weight.float().numpy() == pytest.approx(0.875, abs=4e-3)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: make("Adam", {"betas": (0.9, 1.0)}), ValueError, "betas cannot be"),
        (lambda: make("AdamW", {"betas": 0.9}), ValueError, "two numbers"),
        (lambda: make("Adadelta", {"rho": 2}), ValueError, "rho cannot be 2"),
        (lambda: flow.optim.SGD(nn.Linear(1, 1).parameters), TypeError, r"model\.parameters\(\)"),
        (lambda: make("RMSprop", {"eps": -1}), ValueError, "eps cannot be -1"),
        (lambda: make("Adam", {"lr": "1e-3"}), TypeError, "lr must be a number"),
        (lambda: make("Adam", {}).load_state_dict(make("SGD", {}).state_dict()), ValueError, "not that of Adam"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()

"""Optimizers and schedules against PyTorch's."""

import pytest
import torch

import flowcore as flow
from tests.flowcore.support import assert_close
from tests.flowcore.test_optim import TARGETS, descend, each_optimizer, make
from tests.flowcore.test_schedules import SCHEDULES, STEPS, each_schedule, history, two_groups


@each_optimizer
def test_optimizers_step_alike_and_take_over_pytorchs_state(kind, settings):
    ours, theirs, heir = make(kind, settings), make(kind, settings, torch), make(kind, {})
    halfway = descend(theirs, TARGETS[:3], torch)
    heir.param_groups[0]["params"][0].data = flow.tensor(halfway)
    heir.load_state_dict(theirs.state_dict())
    expected = descend(theirs, TARGETS[3:], torch)
    assert_close([descend(ours, TARGETS), descend(heir, TARGETS[3:])], [expected, expected])
    assert list(ours.state_dict()["state"][0]) == list(theirs.state_dict()["state"][0])


@pytest.mark.parametrize("kind", ["SGD", "Adadelta", "Adam", "AdamW", "RMSprop"])
def test_defaults(kind):
    assert make(kind, {}).defaults.items() <= make(kind, {}, torch).defaults.items()


@each_schedule
@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_schedules_give_the_same_rates(make, kind):
    ours, theirs = (make(m.optim.lr_scheduler, two_groups(m, kind)) for m in (flow, torch))
    assert ours.get_last_lr() == pytest.approx(theirs.get_last_lr())
    assert history(ours, range(STEPS)) == pytest.approx(history(theirs, range(STEPS)), rel=1e-9)


def test_two_schedules_combine_alike():
    def rates(m):
        optimizer = two_groups(m)
        both = [SCHEDULES[name](m.optim.lr_scheduler, optimizer) for name in ("linear", "cosine")]
        return [x for step in range(STEPS) for schedule in both for x in history(schedule, [step])]

    assert rates(flow) == pytest.approx(rates(torch), rel=1e-9)


@pytest.mark.parametrize(
    ("name", "options"),
    [("StepLR", [3]), ("ExponentialLR", [0.9]), ("CosineAnnealingLR", [9]), ("LinearLR", []), ("OneCycleLR", [1, 20])],
)
def test_resuming_by_last_epoch(name, options):
    def rates(m):
        kind, optimizer = getattr(m.optim.lr_scheduler, name), two_groups(m)
        history(kind(optimizer, *options), range(3))
        return history(kind(optimizer, *options, last_epoch=2), range(9))

    assert rates(flow) == pytest.approx(rates(torch), rel=1e-9)

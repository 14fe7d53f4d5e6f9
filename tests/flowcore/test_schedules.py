import copy
import json

import pytest

import flowcore as flow
from flowcore.optim import lr_scheduler
from tests.flowcore.support import Function

STEPS = 20

# `s` is the library's lr_scheduler, and `o` an optimizer.
SCHEDULES = {
    "step": lambda s, o: s.StepLR(o, 3, 0.5),
    "multi_step": lambda s, o: s.MultiStepLR(o, [0, 4, 4, 9]),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "constant": lambda s, o: s.ConstantLR(o),
    "linear": lambda s, o: s.LinearLR(o, 0.1, total_iters=7),
    "linear_to_zero": lambda s, o: s.LinearLR(o, 1.0, 0.0, 10),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 6, 0.01),
    "lambda": lambda s, o: s.LambdaLR(o, [lambda step: step / 4, lambda step: 0.9**step]),
    "one_cycle": lambda s, o: s.OneCycleLR(o, [0.4, 0.1], STEPS),
    "three_phases": lambda s, o: s.OneCycleLR(o, 1, None, 5, 4, 0.25, "linear", False, three_phase=True),
    "sequential": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, total_iters=4), s.CosineAnnealingLR(o, 8), s.ExponentialLR(o, 0.5)], [4, 11]
    ),
    "no_warm_up": lambda s, o: s.SequentialLR(o, [s.ConstantLR(o, 0.1, 0), s.StepLR(o, 4)], [0]),
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, patience=1, cooldown=2, factor=0.5, min_lr=[0.04, 0]),
    "plateau_of_max": lambda s, o: s.ReduceLROnPlateau(o, "max", patience=0, threshold=2, threshold_mode="abs"),
}
each_schedule = pytest.mark.parametrize("make", SCHEDULES.values(), ids=SCHEDULES)


def two_groups(library=flow, kind="SGD"):
    first, second = (library.nn.Parameter(library.ones(1)) for _ in range(2))
    return getattr(library.optim, kind)([{"params": [first]}, {"params": [second], "lr": 0.5}], lr=0.1)


def history(schedule, steps):
    """Each group's rate and momentum after each step."""
    seen = []
    for step in steps:
        schedule.optimizer.step()
        schedule.step(*[abs(step - 4.0)] * (type(schedule).__name__ == "ReduceLROnPlateau"))
        groups = schedule.optimizer.param_groups
        assert schedule.get_last_lr() == [group["lr"] for group in groups]
        seen += [x for group in groups for x in (group["lr"], *group.get("betas", [group.get("momentum")]))]
    return seen


@each_schedule
def test_a_schedule_resumes_from_json_at_every_step(make):
    for stop in range(STEPS):
        first, second = make(lr_scheduler, two_groups()), make(lr_scheduler, two_groups())
        history(first, range(stop))
        second.optimizer.load_state_dict(first.optimizer.state_dict())
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert history(second, range(stop, STEPS)) == history(first, range(stop, STEPS))


def test_a_warm_up_hands_over_to_a_cosine():
    optimizer = two_groups()
    phases = [lr_scheduler.LinearLR(optimizer, 0.2, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 2)]
    schedule = lr_scheduler.SequentialLR(optimizer, phases, [2])
    assert schedule.get_last_lr() == pytest.approx([0.02, 0.1])
    assert history(schedule, range(4))[::4] == pytest.approx([0.06, 0.1, 0.05, 0])


def test_an_edit_of_the_rate_is_kept():
    schedule = lr_scheduler.ExponentialLR(two_groups(), 0.5)
    schedule.optimizer.param_groups[0]["lr"] = 8
    schedule.step()
    assert schedule.get_last_lr() == [4, 0.25]


def test_a_schedule_that_a_graph_drives_refuses_another_step():
    schedule = lr_scheduler.StepLR(two_groups(), 1)
    before = copy.deepcopy(schedule.state_dict())
    schedule._driver = "Step_0"
    with pytest.raises(RuntimeError, match="Step_0 steps this StepLR"):
        schedule.step()
    assert schedule.state_dict() == before


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda s, o: s.StepLR(o.param_groups, 1), TypeError, "takes an optimizer"),
        (lambda s, o: s.StepLR(o, 1, last_epoch=3), KeyError, "load the optimizer's state"),
        (lambda s, o: s.CosineAnnealingLR(o, 0), ValueError, "T_max"),
        (lambda s, o: s.OneCycleLR(o, 1, epochs=3), ValueError, "steps_per_epoch"),
        (lambda s, o: s.OneCycleLR(o, [1], 9), ValueError, "each of 2 groups"),
        (lambda s, o: history(s.OneCycleLR(o, 1, 9), range(10)), ValueError, "step 10, and total_steps is 9"),
        (lambda s, o: s.SequentialLR(o, [s.StepLR(o, 1)], [3]), ValueError, "expected 2 schedules"),
        (lambda s, o: s.StepLR(o, 1).load_state_dict(s.LinearLR(o).state_dict()), ValueError, "lacks step_size"),
        (lambda s, o: Function(s.StepLR(o, 1).step)(), RuntimeError, "build must not step"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(lr_scheduler, two_groups())

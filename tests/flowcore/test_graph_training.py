"""What a graph does around `build`: schedules, clipping, accumulation, mixed precision and state."""

import copy
import gc

import numpy as np
import pytest

import flowcore as flow
from flowcore import nn, optim
from flowcore.nn import functional as F
from flowcore.optim import lr_scheduler
from flowvision import models
from tests.flowcore.support import Function, Train, assert_close, eager_step, optimizer_of, plans_of

X = np.random.default_rng(0).standard_normal((7, 3), np.float32)
Y = np.array([0, 1, 1, 0, 1, 0, 0])


def network(*middle):
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), *middle, nn.Linear(8, 2))


def state_of(model):
    return [value.numpy().copy() for value in model.state_dict().values()]


class Scheduled(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        optimizer = optim.AdamW(model.parameters())
        self.add_optimizer(optimizer, lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12))

    build = Train.build


def test_a_schedule_steps_on_each_call_with_one_plan():
    step = Scheduled(network(nn.Dropout()))
    twin = copy.deepcopy(step.model)
    optimizer = optim.AdamW(twin.parameters())
    schedule, state = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12), flow.get_rng_state()
    losses = [step(X, Y) for _ in range(6)]
    flow.set_rng_state(state)
    for loss in losses:
        assert_close([loss], [eager_step(twin, optimizer, X, Y)], 1e-4)
        schedule.step()
    assert optimizer_of(step).param_groups[0]["lr"] == schedule.get_last_lr()[0]
    assert len(plans_of(step)) == 1


def test_a_schedule_is_stepped_by_the_graph_or_by_hand_but_not_both():
    step = Scheduled(network())
    optimizer, (schedule,) = optimizer_of(step), step._schedules
    with pytest.raises(RuntimeError, match="would count twice"):
        schedule.step()
    with pytest.raises(TypeError, match=r"step\(metric\) yourself"):
        step.add_optimizer(optimizer, lr_scheduler.ReduceLROnPlateau(optimizer))
    with pytest.raises(TypeError, match="for this optimizer"):
        step.add_optimizer(optim.SGD(network().parameters()), schedule)
    del step
    gc.collect()
    optimizer.step()
    schedule.step()
    assert schedule.last_epoch == 1


def test_several_optimizers_and_tied_weights():
    def make():
        flow.manual_seed(0)
        model = network(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        model[4].weight = model[2].weight
        return model, optim.SGD(model[:2].parameters(), 0.1), optim.RMSprop(model[2:].parameters())

    model, *optimizers = make()
    step = Function(lambda x, y: F.cross_entropy(model(x), y).backward())
    for optimizer in optimizers:
        step.add_optimizer(optimizer)
    twin, first, second = make()
    for _ in range(2):
        step(X, Y)
        second.zero_grad()
        eager_step(twin, first, X, Y)
        second.step()
    assert_close(state_of(model), state_of(twin), 1e-4)


@pytest.mark.parametrize("limit", [0.01, 100.0])
def test_clipping_by_norm(limit):
    step = Train(network())
    twin = copy.deepcopy(step.model)
    optimizer_of(step).param_groups[0]["clip_grad_max_norm"] = limit
    step(X, Y)
    F.cross_entropy(twin(X), Y).backward()
    assert (nn.utils.clip_grad_norm_(twin.parameters(), limit) > limit) == (limit < 1)
    optim.SGD(twin.parameters(), 0.05).step()
    assert_close(state_of(step.model), state_of(twin), 1e-6)


@pytest.mark.parametrize("steps", [2, 3, 9])
def test_accumulation_over_uneven_parts_equals_one_batch(steps):
    class Step(Train):
        def build(self, x, y, weight):
            logits = self.model(x)
            loss = F.cross_entropy(logits, y) * weight
            loss.backward()
            return {"loss": loss, "logits": logits, "right": (logits.argmax(1) == y).sum(), "nothing": None}

    whole = Step(network())
    parts = copy.deepcopy(whole)
    parts.config.set_gradient_accumulation_steps(steps)
    for _ in range(2):
        expected, outputs = whole(X, Y, np.float32(2)), parts(X, Y, np.float32(2))
        assert outputs.pop("nothing") is expected.pop("nothing") is None
        assert_close(outputs.values(), expected.values())
    assert_close(state_of(parts.model), state_of(whole.model))
    with pytest.raises(RuntimeError, match=r"sizes \[1, 7\]"):
        parts(X, Y, np.ones(1, np.float32))


def test_accumulation_holds_one_part_at_a_time(monkeypatch):
    # Loops over slabs would shrink the whole batch too.
    monkeypatch.setattr("flowcore.backends.cpu.stages.LARGE_BYTES", 1 << 40)
    monkeypatch.setattr("flowcore.backends.cpu.backend._compiler_version", lambda: "no loops")

    def arena(steps):
        step = Train(nn.Sequential(nn.Linear(3, 256), nn.ReLU(), nn.Linear(256, 256)))
        step.config.set_gradient_accumulation_steps(steps)
        step(np.ones((2048, 3), np.float32), np.zeros(2048, int))
        return plans_of(step)[0].arena_bytes

    assert arena(8) < arena(1) / 3


@pytest.mark.parametrize(("half", "tolerance"), [("float16", 3e-3), ("bfloat16", 3e-2)])
def test_mixed_precision_follows_float32_and_keeps_its_weights(half, tolerance, device):
    images = np.random.default_rng(0).standard_normal((7, 2, 5, 5), np.float32)
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(36, 2)
    exact = Train(nn.Sequential(*layers).to(device))
    mixed = copy.deepcopy(exact)
    mixed.config.enable_amp(True, dtype=getattr(flow, half))
    for _ in range(3):
        assert_close([mixed(images, Y)], [exact(images, Y)], tolerance)
    assert_close(state_of(mixed.model)[:1], state_of(exact.model)[:1], tolerance)
    products = [node for node in plans_of(mixed)[0].program.nodes() if str(node.op).startswith(("conv2d", "inner"))]
    assert {node.dtype.name for node in products} == {half}


def test_an_overflow_skips_the_step_and_the_scale_adapts():
    step, scaler = Train(network()), flow.amp.GradScaler(2.0**30, 4, 2.0**-20, growth_interval=2)
    step.config.enable_amp()
    step.set_grad_scaler(scaler)
    before, scales = state_of(step.model), []
    for call in range(4):
        step(X, Y)
        scales.append(scaler.get_scale())
        assert np.array_equal(state_of(step.model)[0], before[0]) == (call == 0)
    assert scales == [1024, 1024, 4096, 4096]
    assert len(plans_of(step)) == 1


def test_scaling_saves_small_gradients_and_build_sees_them_unscaled():
    def gradient(scaler):
        model = nn.Linear(3, 1)
        graph = Function(lambda x: (model(x).float().sum() * 1e-8).backward() or model.weight.grad)
        graph.add_optimizer(optim.SGD(model.parameters()))
        graph.config.enable_amp()
        if scaler:
            graph.set_grad_scaler(scaler)
        return graph(X)

    assert not gradient(flow.amp.StaticGradScaler(1)).any()
    assert_close([gradient(None)], [X.sum(0, keepdims=True) * 1e-8], 3e-3)


def test_a_saved_state_resumes_exactly_in_a_new_graph(tmp_path):
    def make():
        step = Scheduled(network(nn.BatchNorm1d(8), nn.Dropout()))
        step.config.enable_amp()
        return step

    step = make()
    for _ in range(3):
        step(X, Y)
    flow.save(step.state_dict(), tmp_path / "state")
    expected = [step(X, Y).item() for _ in range(3)]
    for graph in (make(), step):
        graph.load_state_dict(flow.load(tmp_path / "state"))
        assert [graph(X, Y).item() for _ in range(3)] == expected


def test_a_state_that_does_not_fit_changes_nothing():
    step, other = Train(network()), Scheduled(network())
    before = state_of(step.model)
    with pytest.raises(RuntimeError, match="it has 1 schedules, and the graph has 0"):
        step.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match=r"missing keys: model, __graph__; unexpected keys: 0\.weight"):
        step.load_state_dict(other.model.state_dict())
    with pytest.raises(ValueError, match="not that of SGD"):
        step.load_state_dict(other.state_dict(), strict=False)
    with pytest.raises(ValueError, match="version 2"):
        step.load_state_dict({"__graph__": {"version": 2}})
    assert_close(state_of(step.model), before, 0)
    del other.model
    with pytest.raises(RuntimeError, match="does not hold"):
        other.state_dict()


def test_alexnet_train_and_eval_graphs_share_one_module():
    images, labels = np.random.default_rng(0).standard_normal((2, 3, 63, 63), np.float32), np.array([3, 1])
    model = models.alexnet(num_classes=4)
    twin, train, evaluate = copy.deepcopy(model), Train(model, lr=0.01), Function(model)
    optimizer = optim.SGD(twin.parameters(), lr=0.01, momentum=0.9)
    for _ in range(2):
        state = flow.get_rng_state()
        model.train()
        loss = train(images, labels)
        flow.set_rng_state(state)
        assert_close([loss], [eager_step(twin.train(), optimizer, images, labels)], 1e-4)
        model.eval()
        assert_close([evaluate(images)], [twin.eval()(images)], 1e-4)
    assert len(plans_of(train)) == len(plans_of(evaluate)) == 1

import copy
import random
import threading
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

import flowcore as flow
from flowcore import nn, optim
from flowcore.nn.graph import graph as graph_module
from flowvision.models import LeNet
from tests.flowcore.support import Function, Train, assert_close, eager_step, fashion_batches, optimizer_of, plans_of

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
Y = np.array([0, 1, 1, 0])
SCALE = 2


def weights(model):
    return [parameter.numpy().copy() for parameter in model.parameters()]


def test_graph_training_matches_eager_with_a_short_last_batch():
    model = LeNet()
    twin, step = copy.deepcopy(model), Train(model)
    optimizer = optim.SGD(twin.parameters(), lr=0.05, momentum=0.9)
    before = weights(model)
    for batch in fashion_batches(75, 32) * 2:
        assert_close([step(*batch)], [eager_step(twin, optimizer, *batch)])
    assert_close(weights(model), weights(twin))
    assert all((old != new).any() for old, new in zip(before, weights(model), strict=True))
    assert len(plans_of(step)) == 2
    assert all(parameter.grad is None for parameter in model.parameters())


def test_graph_and_eager_steps_share_the_optimizer_state():
    model = nn.Linear(3, 2)
    twin, step = copy.deepcopy(model), Train(model)
    optimizer = optim.SGD(twin.parameters(), lr=0.05, momentum=0.9)
    for _ in range(2):
        step(X, Y)
        eager_step(model, optimizer_of(step), X, Y)
    for _ in range(4):
        eager_step(twin, optimizer, X, Y)
    assert_close(weights(model), weights(twin))


def test_the_structure_of_inputs_and_outputs_is_kept():
    Pair = namedtuple("Pair", "a b")
    graph = Function(lambda x, rest, key: {"one": (x + key,), "pair": Pair(rest[0], rest[1]["y"]), "empty": []})
    result = graph(flow.ones(2), [None, {"y": np.arange(2)}], key=np.float32(2))
    assert list(result) == ["one", "pair", "empty"]
    assert (type(result["one"]), result["one"][0].tolist()) == (tuple, [3, 3])
    assert (result["pair"].a, result["pair"].b.tolist(), result["empty"]) == (None, [0, 1], [])
    assert Function(lambda: flow.ones(2) * 3)().tolist() == [3, 3]


def test_outputs_belong_to_the_caller():
    graph, x = Function(lambda x: (x, x)), flow.ones(2)
    first, second = graph(x)
    graph(flow.zeros(2))
    first.add_(1)
    assert (first.tolist(), second.tolist(), x.tolist()) == ([2, 2], [1, 1], [1, 1])


def test_edits_to_param_groups_act_without_recompiling():
    step = Train(nn.Linear(3, 2))
    step(X, Y)
    before = weights(step.model)
    optimizer_of(step).param_groups[0]["lr"] = 0
    step(X, Y)
    assert_close(weights(step.model), before, 0)
    optimizer_of(step).param_groups[0].update(lr=1, momentum=0.5)
    step(X, Y)
    assert not np.allclose(weights(step.model)[0], before[0])
    assert len(plans_of(step)) == 1


def test_state_loads_at_any_time():
    step = Train(nn.Linear(3, 2))
    step(X, Y)
    saved = copy.deepcopy((step.model.state_dict(), optimizer_of(step).state_dict()))
    expected = [step(X, Y).item() for _ in range(3)]
    step.model.load_state_dict(saved[0])
    optimizer_of(step).load_state_dict(saved[1])
    assert [step(X, Y).item() for _ in range(3)] == expected


class Scaled(nn.Module):
    offset = 0

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3))
        self.settings = SimpleNamespace(factor=1.0)
        self.extras = [1.0]

    def forward(self, x):
        self.latest = x
        return self.finish(self.layers(x)) * (SCALE if self.training else 5)

    def finish(self, x):
        return x * self.settings.factor + sum(self.extras) + self.offset + getattr(self.settings, "shift", 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda m, patch: m.eval(),
        lambda m, patch: patch.setattr(m.settings, "factor", 3.0),
        lambda m, patch: m.extras.append(4.0),
        lambda m, patch: setattr(m.settings, "shift", 3.0),
        lambda m, patch: patch.setattr(Scaled, "finish", lambda self, x: x),
        lambda m, patch: setattr(m, "offset", 1),
        lambda m, patch: patch.setattr(Scaled, "offset", 2),
        lambda m, patch: patch.setitem(globals(), "SCALE", 7),
        lambda m, patch: m.layers.add_module("0", nn.Linear(3, 3)),
        lambda m, patch: m.layers.add_module("1", nn.ReLU()),
        lambda m, patch: setattr(m.layers[0], "bias", None),
        lambda m, patch: setattr(m.layers[0].weight, "data", flow.ones(3, 3)),
        lambda m, patch: setattr(m.layers[0].weight, "data", flow.randn(3, 3).T),
        lambda m, patch: nn.init.zeros_(m.layers[0].weight),
    ],
)
def test_no_change_leaves_a_plan_stale(change, monkeypatch):
    model = Scaled()
    graph = Function(model)
    before = [graph(X) for _ in range(2)][-1]
    change(model, monkeypatch)
    assert_close([graph(X)], [model(X)])
    assert (graph(X) != before).any()


def test_modes_and_closures_select_among_kept_plans():
    model, factor = Scaled(), 1
    model(X)
    graph = Function(lambda x: model(x) * factor)
    for factor in (1, 2, 1, 2):
        for mode in (True, False):
            model.train(mode)
            assert_close([graph(X)], [model(X) * factor])
    assert len(plans_of(graph)) == 4


def test_a_frozen_parameter_stops_training():
    step = Train(nn.Linear(3, 2))
    step(X, Y)
    step.model.weight.requires_grad = False
    weight, bias = weights(step.model)
    step(X, Y)
    assert (weights(step.model)[0] == weight).all()
    assert (weights(step.model)[1] != bias).all()


def test_plans_are_bounded_and_endless_retracing_warns(monkeypatch):
    monkeypatch.setattr(graph_module, "MAX_PLANS", 9)
    settings = SimpleNamespace()
    graph = Function(lambda x: x + settings.number)
    with pytest.warns(UserWarning, match="because number changed"):
        for settings.number in range(12):
            assert graph(flow.zeros(())).item() == settings.number
    assert len(plans_of(graph)) == 9


def test_captured_tensors_and_arrays_are_read_on_each_call():
    tensor, array = flow.ones(2), np.ones(2, np.float32)
    graph = Function(lambda: tensor + array)
    graph()
    tensor.fill_(2)
    array[:] = 5
    assert graph().tolist() == [7, 7]


def test_writes_are_those_of_eager_mode(device):
    def shuffle(a, b, c):
        old = a.clone()
        a.copy_(b.T)
        b.copy_(old)
        c.copy_(c.T * 2 + a)
        return flow.tensor(1.0, device=device).add_(old.sum())

    def fresh():
        return [flow.arange(400.0, device=device).reshape(20, 20) * k for k in (1, 2, 3)]

    compiled, eager, graph = fresh(), fresh(), Function(shuffle)
    for _ in range(2):
        assert_close([graph(*compiled), *compiled], [shuffle(*eager), *eager], 0)


def test_unsafe_writes_are_refused():
    x, frozen = flow.ones(2, 2), np.ones(2, np.float32)
    frozen.flags.writeable = False
    with pytest.raises(RuntimeError, match="shares memory"):
        Function(lambda a, b: a.add_(b))(x, x.T)
    with pytest.raises(RuntimeError, match="through a view"):
        Function(lambda a: a[0].add_(1))(x)
    with pytest.raises(RuntimeError, match="before its base was changed"):
        Function(lambda a: [a.T, a.add_(1)])(x)
    with pytest.raises(RuntimeError, match="read-only"):
        Function(lambda a: a.add_(1))(frozen)
    with pytest.raises(RuntimeError, match="read-only"):
        Function(lambda: flow.from_numpy(np.zeros(2)).add_(1))()
    with pytest.raises(RuntimeError, match="shares memory"):
        Function(lambda a, b: [a.add_(1), b.add_(1)])(x, x.numpy())
    assert (x == 1).all()


@pytest.mark.parametrize("label", [2, -1, 2**40])
def test_a_bad_label_is_named_and_changes_nothing(label, device, capsys):
    step = Train(nn.Linear(3, 2).to(device))
    step(X, Y)
    twin = copy.deepcopy(step)
    with pytest.raises(IndexError, match=f"label {label} is not one of the 2 classes"):
        step(X, np.array([0, label, 1, 0]))
    assert f"[ERROR](GRAPH:{step.name}:Train) run got error: <class 'IndexError'>" in capsys.readouterr().out
    assert [step(X, Y).item() for _ in range(2)] == [twin(X, Y).item() for _ in range(2)]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: x.numpy(), AssertionError, r"\.numpy\(\) is not allowed in nn.Graph.build"),
        (lambda x: x.sum().item(), AssertionError, r"\.item\(\)"),
        (lambda x: x if x.sum() > 0 else -x, AssertionError, "if tensor"),
        (lambda x: np.asarray(x), AssertionError, "np.asarray"),
        (lambda x: (x, 3), NotImplementedError, "output_1 has type int"),
        (lambda x: x * random.random(), RuntimeError, "drew from random"),
        (lambda x: x * np.random.rand(), RuntimeError, "drew from random"),
        (lambda x, rng=np.random.default_rng(0): x * rng.normal(), RuntimeError, "drew from random"),  # noqa: B008
        (lambda x: setattr(x, "data", x * 2), RuntimeError, "cannot assign to .data"),
        (lambda x: x[x > 0], RuntimeError, "cannot select by a mask"),
        (lambda x: flow.rand(3, generator=flow.Generator()), RuntimeError, "only from the global generator"),
        (lambda x: nn.Parameter(x), RuntimeError, "make layers in __init__"),
        (lambda x: Function(flow.relu)(x), RuntimeError, "inside another graph"),
    ],
)
def test_a_failed_build_says_why_and_leaves_all_usable(build, error, message, capsys):
    graph = Function(build)
    with pytest.raises(error, match=message):
        graph(X)
    assert f"[ERROR](GRAPH:{graph.name}:Function) build forward graph got error" in capsys.readouterr().out
    graph.function = flow.relu
    assert graph(X).tolist() == flow.relu(X).tolist() == np.maximum(X, 0).tolist()


def test_misuse_names_the_remedy():
    model = nn.Linear(3, 2)
    graph, optimizer = Function(model), optim.SGD(model.parameters())
    with pytest.raises(NotImplementedError, match="input_1_key has type str"):
        graph(X, {"key": "text"})
    with pytest.raises(AttributeError, match="hold it in a Module"):
        graph.scale = flow.ones(1)
    with pytest.raises(AttributeError, match="add_optimizer"):
        graph.optimizer = optimizer
    with pytest.raises(AttributeError, match=r"super\(\).__init__"):
        nn.Graph.__new__(Function).model = model
    with pytest.raises(RuntimeError, match=r"must not call optimizer\.step"):
        Function(optimizer.step)()
    graph.add_optimizer(optimizer)
    with pytest.raises(RuntimeError, match="did not call backward"):
        graph(X)


def test_tensors_cannot_cross_the_edge_of_a_build():
    leaked, outside = [], flow.ones(2, requires_grad=True) * 2
    Function(lambda x: leaked.append(x + 1))(X)
    with pytest.raises(RuntimeError, match="left over from a graph's build"):
        leaked[0] + 1
    with pytest.raises(RuntimeError, match="computed outside the graph"):
        Function(lambda: outside.sum().backward())()


def test_debug_prints_the_stages_and_what_they_made(capsys):
    class Debugged(Function):
        pass

    graph = Debugged(flow.relu)
    graph.debug(3)
    graph(X)
    printed = capsys.readouterr().out
    assert printed.startswith("(GRAPH:Debugged_0:Debugged) start building forward graph.\n")
    assert printed.endswith("(GRAPH:Debugged_0:Debugged) end compiling and init graph runtime.\n")
    assert all(part in printed for part in ("= relu: float32[4, 3]", "cluster [4, 3]", "arena:", "define void @kernel"))
    graph(X)
    assert not capsys.readouterr().out


class Stateful(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.register_buffer("total", flow.zeros(()))
        self.fresh, self.step = True, forward

    def forward(self, x):
        return self.step(self, x)


def test_a_build_that_changes_what_it_reads_is_not_replayed():
    def count(self, x):
        if self.fresh:
            self.total.zero_()
            self.fresh = False
        return self.total.add_(x)

    graph = Function(Stateful(count))
    for _ in range(2):
        graph.function.fresh = True
        assert [graph(flow.ones(())).item() for _ in range(3)] == [1, 2, 3]


def test_an_activation_kept_in_an_attribute_settles_on_one_plan():
    def keep(self, x):
        self.hidden = x * 2
        return self.hidden + 1

    graph = Function(Stateful(keep))
    assert [graph(flow.tensor(n)).item() for n in range(12)] == list(range(1, 25, 2))
    assert len(plans_of(graph)) == 1


def test_replacing_a_buffer_is_refused_and_keeps_it():
    model = Stateful(lambda self, x: setattr(self, "total", self.total + x))
    with pytest.raises(RuntimeError, match=r"self\.total\.copy_"):
        Function(model)(flow.ones(()))
    assert model.state_dict()["total"].item() == 0


def test_replacing_an_optimizers_parameters_or_state_takes_effect():
    step = Train(nn.Linear(3, 2))
    step(X, Y)
    twin = Train(copy.deepcopy(step.model))
    optimizer_of(step).state = {}
    assert [step(X, Y).item() for _ in range(2)] == [twin(X, Y).item() for _ in range(2)]
    optimizer_of(step).param_groups[0]["params"] = [step.model.bias]
    before = weights(step.model)[0]
    step(X, Y)
    assert (weights(step.model)[0] == before).all()


def test_inputs_get_gradients_but_what_lies_behind_them_cannot():
    graph, x = Function(lambda x: (x * x).sum().backward() or x.grad), flow.ones(2, requires_grad=True)
    assert graph(x).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="compute the input in build"):
        graph(x * 2)


def test_draws_by_another_thread_are_not_the_builds():
    other = threading.Thread(target=np.random.rand)
    assert Function(lambda x: other.start() or other.join() or x + 1)(flow.ones(1)).tolist() == [2]


def test_contiguous_copies_a_strided_input_as_in_eager_mode():
    x = flow.ones(2, 3)
    Function(lambda x: x.contiguous().mul_(2))(x.T)
    assert (x == 1).all()


def test_attributes_that_build_does_not_name_are_not_touched():
    class Proxy:
        def __getattribute__(self, name):
            raise AssertionError(f"asked for {name}")

    settings = SimpleNamespace(factor=2, unrelated=Proxy())
    assert Function(lambda x: x * settings.factor)(flow.ones(1)).item() == 2

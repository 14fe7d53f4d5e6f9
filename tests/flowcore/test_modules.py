import copy
import pickle

import numpy as np
import pytest

import flowcore as flow
from flowcore import nn, optim
from tests.flowcore.support import Function


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 2)
        self.register_buffer("steps", flow.tensor(0))
        self.register_buffer("scratch", flow.ones(1), persistent=False)
        self.scale = nn.Parameter(flow.ones(1))
        self.rest = nn.Sequential(nn.ReLU(), self.first)


def test_keys_have_pytorchs_order_and_tied_weights_count_once():
    model = Tied()
    assert list(model.state_dict()) == ["scale", "steps", "first.weight", "first.bias", "rest.1.weight", "rest.1.bias"]
    assert [name for name, _ in model.named_parameters()] == ["scale", "first.weight", "first.bias"]
    assert not any(module.training for module in model.eval().modules())
    assert "(rest): Sequential(\n    (0): ReLU()" in repr(model)


def test_a_state_that_does_not_fit_changes_nothing():
    model = nn.Linear(2, 2)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"bias has shape \(3,\).*unexpected keys: extra"):
        model.load_state_dict({"weight": np.zeros((2, 2)), "bias": np.zeros(3), "extra": np.zeros(1)})
    assert (model.weight == before["weight"]).all()
    assert model.load_state_dict({"weight": np.zeros((2, 2))}, strict=False).missing_keys == ["bias"]
    assert (model.weight == 0).all()


def test_moving_keeps_the_parameters_themselves(device):
    model = Tied()
    weight = model.first.weight
    model.to(device, flow.float64)
    assert model.first.weight is weight
    assert (weight.device, weight.dtype, weight.requires_grad) == (device, flow.float64, True)
    assert (model.steps.device, model.steps.dtype) == (device, flow.int64)


def test_arguments_that_narrow_a_walk():
    model = Tied()
    assert [name for name, _ in model.named_parameters("net", recurse=False)] == ["net.scale"]
    assert len(list(model.named_parameters(remove_duplicate=False))) == 5
    assert model.get_submodule("rest.1") is model.first
    assert model.get_parameter("rest.1.bias") is model.state_dict(prefix="a.", keep_vars=True)["a.first.bias"]


def test_an_attribute_changes_its_role():
    model = Tied()
    del model.steps, model.rest
    model.steps = flow.tensor(1)
    model.scratch = nn.Parameter(flow.ones(1))
    model.register_parameter("scale", None)
    assert list(model.state_dict()) == ["scratch", "first.weight", "first.bias"]
    assert not list(model.buffers())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_tied_like_its_original_but_not_to_it(duplicate):
    model = Tied()
    other = duplicate(model)
    nn.init.zeros_(other.first.weight)
    assert other.rest[1] is other.first
    assert [type(p) for p in other.parameters() if p.requires_grad] == [nn.Parameter] * 3
    assert model.first.weight.any()


@pytest.mark.parametrize("compiled", [False, True])
def test_hooks_act_from_registration_to_removal(compiled):
    model, x = nn.Sequential(nn.ReLU()), flow.tensor(1.0)
    call = Function(model) if compiled else model
    assert call(x).item() == 1
    double = model[0].register_forward_hook(lambda module, args, output: output * 2)
    assert call(x).item() == 2
    with model[0].register_forward_hook(lambda module, args, output: output + args[0], prepend=True):
        assert call(x).item() == 4
    shift = model.register_forward_pre_hook(lambda module, args: args[0] + 10)
    assert call(x).item() == 22
    for handle in (double, shift, double):
        handle.remove()
    assert call(x).item() == 1


def test_a_hook_sees_keywords_and_can_remove_itself():
    layer, seen = nn.ReLU(), []
    once = layer.register_forward_pre_hook(lambda module, args: once.remove())
    layer.register_forward_pre_hook(lambda module, args, kwargs: ((), {"input": -kwargs["input"]}), with_kwargs=True)
    layer.register_forward_hook(lambda module, args, kwargs, y: seen.append(kwargs["input"].item()), with_kwargs=True)
    assert (layer(input=flow.tensor(-3.0)).item(), seen) == (3, [3])


@pytest.mark.parametrize("make", [nn.ModuleList, lambda layers: nn.Sequential(*layers)])
def test_containers_behave_as_lists(make):
    layers = [nn.Linear(1, 1) for _ in range(9)]
    plain, container = layers[:3], make(layers[:3])
    for items in (plain, container):
        items.append(layers[3])
        items.insert(1, layers[4])
        items[-2] = layers[5]
        items += layers[6:8]
        del items[:2]
        assert items.pop(0) is layers[1]
    assert list(container) == plain
    assert list(container[2:].append(layers[8]) + container[:1]) == [*plain[2:], layers[8], plain[0]]
    assert list(container.state_dict())[::2] == [f"{number}.weight" for number in range(4)]


def test_dicts_and_lists_of_parameters_are_registered():
    model = nn.ModuleDict({"b": nn.ParameterList([flow.ones(1)]), "gone": nn.Linear(1, 1)})
    model["a"] = nn.ParameterDict({"gain": flow.ones(2)})
    del model["gone"]
    assert (list(model), "a" in model, "training" in model) == (["b", "a"], True, False)
    assert {name: p.shape for name, p in model.named_parameters()} == {"b.0": (1,), "a.gain": (2,)}


def test_a_graph_follows_changes_to_its_containers():
    class Gains(nn.Module):
        def __init__(self):
            super().__init__()
            self.gains = nn.ParameterList([flow.tensor(2.0)])

        def forward(self, x):
            return x * sum(self.gains)

    model, x = nn.Sequential(Gains()), flow.tensor(1.0)
    graph = Function(model)
    assert graph(x).item() == 2
    model[0].gains.append(flow.tensor(3.0))
    assert graph(x).item() == 5
    model.append(Gains())
    assert graph(x).item() == 10
    model[0] = nn.ReLU()
    assert graph(x).item() == 2


def test_initial_weights_fill_pytorchs_range():
    layer = nn.Conv2d(4, 64, 5)
    for values in (layer.weight.numpy(), layer.bias.numpy()):
        assert -0.1 <= values.min() < -0.08
        assert 0.08 < values.max() <= 0.1


def test_normal_initialisation_has_its_mean_and_spread():
    values = nn.init.normal_(nn.Parameter(flow.zeros(10_000)), 3, 0.5).numpy()
    assert (values.mean(), values.std()) == pytest.approx((3, 0.5), abs=0.02)


def test_sgd_follows_its_formula():
    p = nn.Parameter(flow.tensor([1.0]))
    optimizer = optim.SGD([p], lr=0.5, momentum=0.5, weight_decay=1)
    seen = []
    for _ in range(2):
        optimizer.zero_grad()
        (p * 2).sum().backward()
        optimizer.step()
        seen.append(p.item())
    assert seen == [1 - 0.5 * 3, -0.5 - 0.5 * (0.5 * 3 + 1.5)]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: nn.Sequential(nn.ReLU), TypeError, "calling its class"),
        (lambda: setattr(nn.Module.__new__(Tied), "layer", nn.ReLU()), AttributeError, "super"),
        (lambda: setattr(Tied(), "scale", flow.ones(1)), TypeError, r"nn\.Parameter"),
        (lambda: setattr(Tied(), "first", nn.ReLU), TypeError, "calling its class"),
        (lambda: nn.ModuleDict({"keys": nn.ReLU()}), KeyError, "attribute 'keys' already"),
        (lambda: Tied().register_buffer("a.b", None), KeyError, "no dot"),
        (lambda: Tied().get_submodule("first.weight"), AttributeError, "not a Module"),
        (lambda: Tied().load_state_dict("model.safetensors"), TypeError, "flow.load"),
        (lambda: Tied().to(flow.int32), TypeError, "floating-point"),
        (lambda: Tied().train([]), ValueError, "only sets the mode"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), ValueError, "groups"),
        (lambda: optim.SGD([]), ValueError, "no parameters"),
        (lambda: optim.SGD(Tied().parameters(), lr=-1), ValueError, "lr cannot be -1"),
        (lambda: optim.SGD([Tied().scale] * 2), ValueError, "twice"),
        (lambda: optim.SGD([Tied().scale * 2]), TypeError, "leaf"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()

import copy

import numpy as np
import pytest

import flowcore as flow
from flowcore import nn, optim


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

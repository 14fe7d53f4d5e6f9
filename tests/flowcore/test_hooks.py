"""Hooks on tensors. The op table has a row that compares their results with PyTorch's."""

import numpy as np
import pytest

import flowcore as flow
from flowcore import nn
from tests.flowcore.support import Train


def test_a_hook_sees_the_whole_gradient_once_until_it_is_removed():
    x, seen = flow.ones(2, requires_grad=True), []
    with x.register_hook(seen.append):
        (x * 2 + x).sum().backward()
    x.sum().backward()
    assert ([gradient.tolist() for gradient in seen], x.grad.tolist()) == ([[3, 3]], [4, 4])


def test_a_hook_that_writes_to_its_gradient_changes_no_other():
    a, b = flow.ones(2, requires_grad=True), flow.ones(2, requires_grad=True)
    a.register_hook(lambda gradient: gradient.mul_(0))
    ((a + b) * 2).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([0, 0], [2, 2])


def test_a_hook_on_a_layers_output_comes_before_an_activation_in_place():
    model, seen = nn.Sequential(nn.Linear(1, 2, bias=False), nn.ReLU(inplace=True)), []
    nn.init.constant_(model[0].weight, np.array([[1], [-1]]))
    model[0].register_forward_hook(lambda module, args, output: output.register_hook(seen.append) and None)
    model(flow.ones(1, 1)).sum().backward()
    assert seen[0].tolist() == [[1, 0]]


def test_a_graph_follows_the_hooks_of_its_parameters():
    model, batch = nn.Linear(2, 2), (np.ones((1, 2), np.float32), np.array([0]))
    step, factors = Train(model, momentum=0), [0]

    def moves():
        before = model.weight.tolist()
        step(*batch)
        return model.weight.tolist() != before

    assert moves()
    with model.weight.register_hook(lambda gradient: gradient * factors[0]):
        assert not moves()
        factors[0] = 1
        assert moves()
        factors[0] = 0
        assert not moves()
    assert moves()


def test_mistakes_with_hooks_are_named():
    with pytest.raises(RuntimeError, match="not computed from any that requires grad"):
        flow.ones(2).register_hook(print)
    x = flow.ones(2, requires_grad=True)
    x.register_hook(lambda gradient: gradient.sum())
    with pytest.raises(RuntimeError, match=r"a hook must return None or a float32 \(2,\) gradient"):
        x.sum().backward()

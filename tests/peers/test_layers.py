"""Modules against PyTorch's: their arguments, state, printed form and results."""

import inspect
import itertools
import operator

import pytest
import torch

import flowcore as flow
from tests.flowcore.support import assert_close, interpret
from tests.flowcore.test_layers import IMAGES, each_module, passes
from tests.peers.test_engine import arrays


@each_module
def test_modules_act_alike_in_training_and_evaluation(row):
    make, *inputs = row
    ours, theirs = make(flow), make(torch)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    assert (repr(ours), list(ours.state_dict())) == (repr(theirs), list(theirs.state_dict()))
    for step, training in enumerate([True, True, False]):
        given = [inputs[0] / (step + 1), *inputs[1:]]
        expected = passes(torch, theirs.train(training), *map(torch.tensor, given))
        assert_close(passes(flow, ours.train(training), *map(flow.tensor, given)), arrays(expected))


def test_containers_print_alike():
    def make(nn):
        return nn.ModuleDict({"a": nn.ModuleList([nn.ReLU(), nn.ReLU(), nn.Sequential(nn.Tanh())]), "b": nn.Module()})

    assert repr(make(flow.nn)) == repr(make(torch.nn))


def parameters(function):
    return inspect.signature(function).parameters


def counterparts():
    """Each of our functions and classes with PyTorch's, where that has a signature to compare."""
    inits = [name for name in vars(flow.nn.init) if name.endswith("_") and name[0] != "_"]
    modules = set(flow.nn.__all__) - {"Graph", "functional", "init", "utils"}
    for space, names in [("nn", modules), ("nn.functional", flow.nn.functional.__all__), ("nn.init", inits)]:
        for name in sorted(names):
            ours, theirs = map(operator.attrgetter(f"{space}.{name}"), (flow, torch))
            if not inspect.isbuiltin(theirs) and "args" not in parameters(theirs):
                yield pytest.param(ours, theirs, id=name)


@pytest.mark.parametrize(("ours", "theirs"), list(counterparts()))
def test_arguments_have_pytorchs_names_order_and_defaults(ours, theirs):
    own, other = parameters(ours), parameters(theirs)
    positional = [key for key, p in own.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == list(other)[: len(positional)]
    assert {key: p.default for key, p in own.items()} == {key: other[key].default for key in own}


def test_pooling_agrees_for_every_small_geometry():
    images, ours, theirs = IMAGES[0, :1], flow.nn.functional, torch.nn.functional
    calls = [
        (name, (size, step, margin, *options))
        for size, step, margin, ceil in itertools.product([1, 2, 3, 4], [1, 2, 3, 5], [0, 1, 2], [False, True])
        for name, *options in [("max_pool2d", 1, ceil), ("avg_pool2d", ceil, True), ("avg_pool2d", ceil, False)]
        if margin <= size // 2
    ]
    calls += [(f"adaptive_{kind}_pool2d", [(n, 16 - n)]) for kind in ("avg", "max") for n in range(1, 16)]
    for name, options in calls:
        found = interpret(lambda x: [getattr(ours, name)(x, *options)], [images])  # noqa: B023
        assert_close(found, [getattr(theirs, name)(torch.tensor(images), *options)])


def test_interpolation_agrees_for_every_small_size():
    modes = [{}, {"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}]
    # Where a factor such as 1.1 or 2.1 rounds down to one or two times the size, PyTorch's own kernels disagree.
    factors = [n / 10 for n in range(2, 50) if n not in (11, 21)]
    targets = [{"size": (n, 50 - n)} for n in range(1, 50)] + [{"scale_factor": factor} for factor in factors]
    for mode, target in itertools.product(modes, targets):
        found = interpret(lambda x: [flow.nn.functional.interpolate(x, **mode, **target)], [IMAGES])  # noqa: B023
        assert_close(found, [torch.nn.functional.interpolate(torch.tensor(IMAGES), **mode, **target)])


def test_embeddings_print_and_save_alike():
    ours, theirs = (m.nn.Embedding(5, 3, -2) for m in (flow, torch))
    ours.load_state_dict(theirs.state_dict())
    assert repr(ours) == repr(theirs)
    assert_close([ours(flow.tensor([[3, 1]]))], arrays([theirs(torch.tensor([[3, 1]]))]))

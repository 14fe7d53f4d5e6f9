"""Whole networks of many families, compiled, against PyTorch."""

import numpy as np
import pytest
import torch

from benchmarks.families import FAMILIES
from benchmarks.jobs import batch
from flowcore import nn
from tests.flowcore.support import Function, assert_close


def gradients(nn, model, images, labels):
    nn.functional.cross_entropy(model(images), labels).backward()
    return [parameter.grad for parameter in model.parameters()]


def joined(tensors):
    """A bias before a norm has a gradient of zero, and so no scale of its own to judge rounding by."""
    return np.concatenate([tensor.numpy().ravel() for tensor in tensors])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_compiled_network_has_pytorchs_gradients(family):
    """In float32, one ReLU whose input rounds to the other side of zero would move them by a part in a thousand."""
    network, (_, channels, *sides) = FAMILIES[family]
    images, labels = batch((3, channels, *[min(side, 36) for side in sides]))
    images = images.astype(float)
    torch.manual_seed(0)
    ours, theirs = network(nn).double(), network(torch.nn).double()
    ours.load_state_dict(theirs.state_dict())
    expected = gradients(torch.nn, theirs, torch.tensor(images), torch.tensor(labels))
    got = Function(lambda *inputs: gradients(nn, ours, *inputs))(images, labels)
    assert_close([joined(got)], [joined(expected)], 1e-9)

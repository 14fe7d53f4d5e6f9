"""Whole networks of many families, compiled, against PyTorch in double precision."""

import numpy as np
import pytest
import torch

from benchmarks.families import FAMILIES
from benchmarks.jobs import batch
from flowcore import nn
from tests.flowcore.support import Function


def gradients(nn, model, images, labels):
    nn.functional.cross_entropy(model(images), labels).backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_compiled_network_has_pytorchs_gradients(family):
    network, (_, *shape) = FAMILIES[family]
    images, labels = batch((3, shape[0], *[min(size, 36) for size in shape[1:]]))
    torch.manual_seed(0)
    ours, theirs = network(nn), network(torch.nn)
    ours.load_state_dict(theirs.state_dict())
    got = Function(lambda *inputs: gradients(nn, ours, *inputs))(images, labels)
    exact = gradients(torch.nn, theirs.double(), torch.tensor(images).double(), torch.tensor(labels))
    got, exact = (np.concatenate([x.numpy().ravel() for x in each]) for each in (got, exact))
    # A ReLU whose input rounds to the other side of zero moves the gradients by about this much.
    assert np.linalg.norm(got - exact) < 3e-3 * np.linalg.norm(exact)

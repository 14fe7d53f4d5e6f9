"""flowvision against torchvision, on files that flowvision downloaded."""

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import flowcore as flow
import flowvision
from tests.pytorch_style import make_network, train_and_test


def normalised(vision, channels=1):
    steps = vision.transforms
    return steps.Compose([steps.ToTensor(), steps.Normalize([0.29, 0.4, 0.5][:channels], [0.35, 0.2, 0.3][:channels])])


@pytest.fixture
def both(mirror, tmp_path):
    ours = flowvision.datasets.FashionMNIST(tmp_path, False, normalised(flowvision), download=True)
    return ours, torchvision.datasets.FashionMNIST(tmp_path, False, normalised(torchvision))


def test_batches_are_torchvisions_bit_for_bit(both):
    ours, theirs = both
    assert (ours.classes, ours.class_to_idx) == (theirs.classes, theirs.class_to_idx)
    loaders = flow.utils.data.DataLoader(ours, 300), torch.utils.data.DataLoader(theirs, 300)
    for got, wanted in zip(*loaders, strict=True):
        for a, b in zip(got, wanted, strict=True):
            np.testing.assert_array_equal(a.numpy(), b.numpy(), strict=True)


def test_colour_images_are_torchvisions_bit_for_bit():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 40, 3), np.uint8))
    expected = normalised(torchvision, 3)(image).numpy()
    np.testing.assert_array_equal(normalised(flowvision, 3)(image), expected, strict=True)


def test_one_script_gives_the_same_losses_under_both_libraries(both):
    ours, theirs = make_network(flow), make_network(torch)
    ours.load_state_dict(theirs.state_dict())
    losses, accuracy = train_and_test(flow, ours, both[0], 1)
    expected_losses, expected_accuracy = train_and_test(torch, theirs, both[1], 1)
    assert losses == pytest.approx(expected_losses, rel=1e-3)
    assert accuracy == pytest.approx(expected_accuracy, abs=0.01)

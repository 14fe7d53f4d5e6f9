"""The datasets against torchvision, on files that flowvision downloaded."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

import flowcore as flow
import flowdata
import flowvision
from tests.flowdata.fixtures import frozen
from tests.mirror import cifar_files
from tests.pytorch_style import make_network, train_and_test


def normalised(vision, channels=1):
    steps = vision.transforms
    normalize = steps.Normalize([0.29, 0.4, 0.5][:channels], [0.35, 0.2, 0.3][:channels])
    return steps.Compose([steps.ToTensor(), steps.RandomHorizontalFlip(1), normalize])  # As neighbours they merge.


@pytest.fixture
def open_both(mirror, tmp_path, monkeypatch):
    """Download a dataset, and open it with each library. torchvision is told the MD5s of the mirror's files."""

    def open_both(name, train=False, **options):
        theirs, channels = getattr(torchvision.datasets, name), 3 if "CIFAR" in name else 1
        if "CIFAR" in name:
            files = cifar_files(int(name.removeprefix("CIFAR")), binary=False)
            md5s = {Path(path).name: hashlib.md5(content).hexdigest() for path, content in files.items()}
            for split in "train_list", "test_list":
                monkeypatch.setattr(theirs, split, [(file, md5s[file]) for file, _ in getattr(theirs, split)])
            monkeypatch.setitem(theirs.meta, "md5", md5s[theirs.meta["filename"]])
        ours = getattr(flowvision.datasets, name)
        return (
            ours(tmp_path, train, normalised(flowvision, channels), download=True, **options),
            theirs(tmp_path, train, normalised(torchvision, channels), **options),
        )

    return open_both


def check_batches(ours, theirs):
    loader = flowdata.DataLoader(ours, 300, to=torch.as_tensor)
    assert frozen(loader) == frozen(torch.utils.data.DataLoader(theirs, 300))


@pytest.mark.parametrize("name", ["MNIST", "FashionMNIST", "KMNIST", "CIFAR10", "CIFAR100"])
def test_batches_are_torchvisions_bit_for_bit(name, open_both):
    ours, theirs = open_both(name, train="CIFAR" in name)
    assert (ours.classes, ours.class_to_idx) == (theirs.classes, theirs.class_to_idx)
    check_batches(ours, theirs)


@pytest.mark.parametrize("name", ["MNIST", "CIFAR10"])
def test_a_script_may_edit_the_data_with_tensors(name, open_both):
    both = open_both(name, target_transform=lambda label: torch.eye(10)[label])
    for dataset in both:
        targets = torch.as_tensor(dataset.targets)
        dataset.data, dataset.targets = dataset.data[targets > 2], targets[targets > 2] - 3
    check_batches(*both)
    both[0].data = torch.as_tensor(both[0].data)
    check_batches(*both)


def test_a_root_with_only_the_processed_files_of_old_torchvision_loads(tmp_path):
    sample = flowvision.datasets.FashionMNISTSample(train=False)
    (folder := tmp_path / "MNIST" / "processed").mkdir(parents=True)
    torch.save((torch.as_tensor(sample.data), torch.as_tensor(sample.targets)), folder / "test.pt")
    dataset = flowvision.datasets.MNIST(tmp_path, train=False)
    np.testing.assert_array_equal(dataset.data, sample.data, strict=True)
    np.testing.assert_array_equal(dataset.targets, sample.targets, strict=True)


def test_one_script_gives_the_same_losses_under_both_libraries(open_both):
    both = open_both("FashionMNIST")
    ours, theirs = make_network(flow), make_network(torch)
    ours.load_state_dict(theirs.state_dict())
    losses, accuracy = train_and_test(flow, ours, both[0], 1)
    expected_losses, expected_accuracy = train_and_test(torch, theirs, both[1], 1)
    assert losses == pytest.approx(expected_losses, rel=1e-3)
    assert accuracy == pytest.approx(expected_accuracy, abs=0.01)

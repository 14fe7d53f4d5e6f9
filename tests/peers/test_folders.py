"""Folder datasets against torchvision's, and with torchvision's transforms and torch's loader."""

import inspect
import os

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import transforms

import flowdata
from flowvision import datasets
from flowvision.datasets import threads
from tests.flowvision.pictures import fill, pets

# JAX, once another test has started it, and Python both warn at any fork.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

names = st.text("aB1 -_é", min_size=1, max_size=2)
endings = st.sampled_from([".jpg", ".JPEG", ".png", ".webp", ".txt", ".gif", ""])


@pytest.mark.parametrize("name", ["ImageFolder", "DatasetFolder"])
def test_the_arguments_are_torchvisions(name):
    ours, theirs = (inspect.signature(getattr(each, name)).parameters for each in (datasets, torchvision.datasets))
    assert [key for key, value in ours.items() if value.kind != value.KEYWORD_ONLY] == list(theirs)
    assert all(ours[key].default == theirs[key].default for key in theirs if key != "loader")


@settings(max_examples=40)
@given(st.lists(st.tuples(st.lists(names, min_size=1, max_size=3), names, endings), min_size=1, max_size=12))
def test_any_tree_is_listed_as_torchvision_lists_it(tmp_path_factory, files):
    root = tmp_path_factory.mktemp("tree")
    for folders, name, ending in files:
        (folder := root.joinpath(*folders)).mkdir(parents=True, exist_ok=True)
        (folder / f"{name}~{ending}").touch()
    ours, theirs = (each.ImageFolder(f"{root}/", allow_empty=True) for each in (datasets, torchvision.datasets))
    for attribute in "samples", "imgs", "targets", "classes", "class_to_idx", "extensions", "root":
        assert getattr(ours, attribute) == getattr(theirs, attribute)


@pytest.mark.parametrize("library", [flowdata, torch.utils.data])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("cache", [False, True])
def test_torchvisions_transforms_give_torchvisions_batches(tmp_path, library, workers, cache):
    fill(tmp_path, *(f"{i % 3}/{i}.{ending}" for i in range(4) for ending in ("jpg", "png", "webp")))
    transform = transforms.Compose(
        [transforms.RandomResizedCrop(8), transforms.ColorJitter(0.5), transforms.ToTensor()]
    )

    def epoch(dataset):
        torch.manual_seed(0)
        return list(library.DataLoader(dataset, 5, shuffle=True, num_workers=workers))

    expected = epoch(torchvision.datasets.ImageFolder(tmp_path, transform))
    torch.testing.assert_close(epoch(datasets.ImageFolder(tmp_path, transform, cache=cache)), expected, rtol=0, atol=0)


def test_torchs_workers_divide_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)))
    options = {"num_workers": 2, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader([0], collate_fn=lambda batch: threads.free_cores(), **options)
    assert list(loader) == [3]


def test_targets_may_become_a_tensor(tmp_path):
    dataset = datasets.ImageFolder(pets(tmp_path, 1), np.asarray)
    dataset.targets = 2 - torch.tensor(dataset.targets)
    assert [(type(label), label) for _, label in dataset] == [(int, 2), (int, 1), (int, 0)]

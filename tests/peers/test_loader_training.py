"""Other people's datasets, transforms and training loops, fed by flowdata."""

import os
import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets
from torchvision.transforms import v2

from flowdata import DataLoader, TensorDataset, random_split
from tests.flowdata.fixtures import Calls, frozen

# JAX, once started, and Python both warn at any fork.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

TO_FLOAT = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


def stripes(count):
    """Return noisy 28x28 images, and labels that say which row is bright."""
    rng = np.random.default_rng(0)
    images, labels = rng.integers(99, size=(count, 28, 28), dtype=np.uint8), rng.integers(10, size=count)
    images[np.arange(count), 2 * labels] = 255
    return images, labels


@pytest.fixture
def mnist(tmp_path):
    images, labels = stripes(200)
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 200, 28, 28) + images.tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 200) + bytes(labels.tolist()))
    return datasets.MNIST(tmp_path, transform=TO_FLOAT)


@pytest.fixture
def folder(tmp_path):
    for i, image in enumerate(stripes(12)[0]):
        (tmp_path / str(i % 3)).mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / str(i % 3) / f"{i}.png")
    augment = [v2.RandomResizedCrop(64), v2.RandomHorizontalFlip(), v2.ColorJitter(0.4), TO_FLOAT]
    return datasets.ImageFolder(tmp_path, v2.Compose(augment))


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_pytorch_loop_learns_the_same_weights_from_either_loader(mnist, num_workers):
    def train(loader):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            for images, labels in loader:
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(model(images.to("cpu")), labels)
                loss.backward()
                optimizer.step()
        assert loss < 0.5
        return model[1].weight

    theirs = train(torch.utils.data.DataLoader(mnist, 32))
    torch.testing.assert_close(train(DataLoader(mnist, 32, num_workers=num_workers)), theirs)


def test_a_jax_loop_learns():
    @jax.jit
    def step(weights, images, labels):
        def loss(weights):
            scores = jax.nn.log_softmax(images.reshape(-1, 784) / 255 @ weights)
            return -jnp.take_along_axis(scores, labels[:, None], 1).mean()

        return weights - 0.1 * jax.grad(loss)(weights)

    images, labels = stripes(512)
    options = {"num_workers": 2, "multiprocessing_context": "forkserver", "persistent_workers": True}
    loader = DataLoader(TensorDataset(images, labels), 64, shuffle=True, seed=0, to=jax.device_put, **options)
    weights = jnp.zeros((784, 10))
    for _ in range(4):
        for batch in loader:
            assert all(isinstance(array, jax.Array) for array in batch)
            weights = step(weights, *batch)
    assert ((images.reshape(-1, 784) @ weights).argmax(1) == labels).mean() > 0.95


def test_kept_jax_arrays_keep_their_slots():
    dataset = Calls(30, lambda i: np.full(20_000, i, np.float32))
    kept = list(DataLoader(dataset, num_workers=1, multiprocessing_context="forkserver", to=jax.device_put))
    assert [float(batch.mean()) for batch in kept] == pytest.approx(range(30))


def check_repeats(dataset):
    def two_epochs(**options):
        loader = DataLoader(dataset, 3, seed=0, **options)
        return frozen(loader), frozen(loader)

    expected = two_epochs()
    assert expected[0] != expected[1]
    assert two_epochs(num_workers=3) == expected
    assert two_epochs(num_workers=2, multiprocessing_context="spawn", persistent_workers=True) == expected


def test_torchvisions_augmentation_repeats_for_any_workers(folder):
    check_repeats(folder)


def test_albumentations_repeats_for_any_workers():
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A

    noise = A.OneOf([A.GaussNoise(), A.CoarseDropout()], p=1)
    augment = A.Compose([A.RandomCrop(20, 20), A.HorizontalFlip(), A.RandomBrightnessContrast(), noise])
    image = np.dstack([stripes(1)[0][0]] * 3)
    dataset = Calls(12, lambda _: augment(image=image)["image"])
    check_repeats(dataset)
    assert len({sample.tobytes() for batch in DataLoader(dataset, 3, num_workers=2) for sample in batch}) == 12


def test_a_torchvision_split_takes_its_own_transform(folder):
    train, valid = random_split(folder, [8, 4], seed=0)
    valid = valid.with_transform(TO_FLOAT)
    assert [next(iter(DataLoader(split, 4)))[0].shape[-1] for split in (train, valid)] == [64, 28]


def test_stats_see_torchvisions_transform(folder):
    loader = DataLoader(folder, 4)
    list(loader)
    assert min(loader.stats().transform, loader.stats().read) > 0

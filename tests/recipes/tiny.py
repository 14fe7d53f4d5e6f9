"""A user's script on the harness, small enough to run many times. FAULT=SIGNAL:STEP signals its last rank there."""

import os
import signal

import numpy as np

from flowcore import distributed, nn, optim
from flowvision import datasets, transforms
from recipes import harness

CLASSES = ["=1+1", "$a_{$", "plain"]
CARD = harness.Card("tiny", CLASSES, harness.Preprocessing(size=28))
STEPS = 15
"""Three epochs of four batches of 8 and one of 1."""


def make_model(num_classes, smooth=False):
    """A smooth model has nothing that depends on how a batch is split."""
    middle = [] if smooth else [nn.BatchNorm1d(2), nn.Dropout(0.2)]
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 8), nn.Unflatten(1, (2, 4)), *middle, nn.Flatten(), nn.Linear(8, 3)
    )


def images(count, *augmentation):
    dataset = datasets.FashionMNISTSample(transform=transforms.Compose([*augmentation, transforms.ToTensor()]))
    dataset.data, dataset.targets = dataset.data[:count], dataset.targets[:count] % 3
    return dataset


def fault(step):
    name, _, when = os.environ.get("FAULT", "").partition(":")
    if str(step) == when and distributed.get_rank() == distributed.get_world_size() - 1:
        os.kill(0 if os.environ.get("WHOLE_GROUP") else os.getpid(), signal.Signals[name])


def main(*argv, after_step=fault, train=None, test=None):
    """Return the epochs' metrics without their times, and the weights."""
    parser = harness.parser(epochs=3, batch_size=8, lr=0.02)
    parser.add_argument("--smooth", action="store_true")
    options = harness.start(parser, list(map(str, argv)) or None)
    model = make_model(3, options.smooth).to(options.device)
    optimizer = optim.SGD(model.parameters(), options.lr, momentum=0.9)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    train, test = train or images(33, transforms.RandomHorizontalFlip()), test or images(17)
    history = harness.fit(model, optimizer, train, test, options, CARD, schedule=schedule, after_step=after_step)
    return outcome(history, model.state_dict())


def outcome(history, state):
    metrics = [{name: value for name, value in epoch.items() if name != "seconds"} for epoch in history]
    return metrics, {name: np.array(tensor.numpy()) for name, tensor in state.items()}


def saved(folder):
    checkpoint = harness.load_checkpoint(folder / "last.safetensors")
    return outcome(checkpoint["place"]["history"], checkpoint["model"])


def assert_identical(actual, expected):
    np.testing.assert_equal(actual[1], expected[1])
    np.testing.assert_allclose(*[[[*epoch.values()] for epoch in run[0]] for run in (actual, expected)], rtol=1e-12)


if __name__ == "__main__":
    import sys

    sys.modules["matplotlib"] = None  # Pictures have tests of their own.
    main()

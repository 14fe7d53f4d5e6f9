"""Train on CIFAR-10 in ten epochs, by the SGD recipe of Keller Jordan's airbench94 (arXiv 2404.00498).

The images live on the device and are augmented there. On CUDA, products are computed in float16 unless --no-amp.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import flowcore as flow
from flowcore import Tensor, nn, optim
from flowdata import draws
from recipes import harness

PREPROCESSING = harness.Preprocessing(size=32, mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))
MOMENTUM, WEIGHT_DECAY, LABEL_SMOOTHING, SHIFT = 0.85, 0.0153, 0.2, 2


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.parser(__doc__, epochs=10, batch_size=1024, lr=11.5)
    parser.set_defaults(amp=None)
    harness.add_dataset_option(parser, "cifar")
    add = parser.add_argument
    add("--width", type=harness.positive(int), default=64, help="channels of the first block (default: 64)")
    add("--images", type=harness.at_least(5), help="train on only this many images, and test on a fifth as many")
    options = harness.start(parser, argv)
    if options.workers:
        parser.error("the images are on the device, where workers cannot reach them: leave out --workers")

    whole_train, whole_test = harness.load_datasets(options.dataset)
    train = DeviceImages(whole_train, options.images, options.device, augment=True)
    test = DeviceImages(whole_test, options.images and options.images // 5, options.device, augment=False)

    model = Net(len(whole_train.classes), options.width)
    model.whiten_for(PREPROCESSING.to_tensor()(whole_train.data[: min(5000, len(train))]))
    model.to(options.device)

    steps_per_epoch = max(1, len(train) // options.batch_size)
    steps = options.epochs * steps_per_epoch
    optimizer = make_optimizer(model, options.lr, options.batch_size)

    def rate(step: int) -> float:
        return float(np.interp(step, [0, 0.23 * steps, steps], [0.2, 1, 0.07]))

    def whitening_rate(step: int) -> float:
        return rate(step) if step < 3 * steps_per_epoch else 0

    harness.fit(
        model,
        optimizer,
        train,
        test,
        options,
        harness.Card("airbench94", whole_train.classes, PREPROCESSING, {"width": options.width}),
        schedule=optim.lr_scheduler.LambdaLR(optimizer, [whitening_rate, rate, rate]),
        loss=nn.CrossEntropyLoss(label_smoothing=LABEL_SMOOTHING),
        drop_last=True,
        after_step=Lookahead(model, steps),
    )


class Net(nn.Module):
    """A fixed convolution that whitens patches of 2x2, then three blocks. Evaluation averages six views."""

    def __init__(self, num_classes: int = 10, width: int = 64) -> None:
        super().__init__()
        self.whiten = nn.Conv2d(3, 24, 2)
        self.whiten.weight.requires_grad_(False)
        self.blocks = nn.Sequential(block(24, width), block(width, 4 * width), block(4 * width, 4 * width))
        self.head = nn.Linear(4 * width, num_classes, bias=False)

    def whiten_for(self, images: NDArray[np.float32]) -> None:
        """The filters become the scaled eigenvectors of the patches' covariance, and their negatives."""
        windows = np.lib.stride_tricks.sliding_window_view(images, (3, 2, 2), (1, 2, 3))
        patches = np.moveaxis(windows, (4, 5, 6), (0, 1, 2)).reshape(12, -1)
        # Not a matrix product, whose rounding would depend on the number of threads.
        covariance = np.einsum("in,jn->ij", patches, patches, dtype=np.float64) / patches.shape[1]
        values, vectors = np.linalg.eigh(covariance)
        filters = (vectors / np.sqrt(values + 5e-4)).T[::-1].reshape(12, 3, 2, 2)
        self.whiten.load_state_dict({"weight": np.concatenate([filters, -filters]), "bias": np.zeros(24)})

    def logits(self, images: Tensor) -> Tensor:
        features = self.blocks(nn.functional.gelu(self.whiten(images)))
        logits: Tensor = self.head(nn.functional.max_pool2d(features, 3).flatten(1))
        return logits.float() / 9

    def forward(self, images: Tensor) -> Tensor:
        if self.training:
            return self.logits(images)
        padded = nn.functional.pad(images, (1, 1, 1, 1), "reflect")
        views = images, padded[:, :, :-2, :-2], padded[:, :, 2:, 2:]
        centred, up, down = ((self.logits(view) + self.logits(view.flip(-1))) / 2 for view in views)
        return centred / 2 + (up + down) / 4


def block(inputs: int, outputs: int) -> nn.Sequential:
    def convolution(channels: int) -> nn.Conv2d:
        """Its first filters start by passing their input on."""
        layer = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        nn.init.dirac_(layer.weight.detach()[:channels])
        return layer

    def norm() -> nn.BatchNorm2d:
        layer = nn.BatchNorm2d(outputs, eps=1e-12, momentum=0.4)
        layer.get_parameter("weight").requires_grad_(False)
        return layer

    return nn.Sequential(
        convolution(inputs), nn.MaxPool2d(2), norm(), nn.GELU(), convolution(outputs), norm(), nn.GELU()
    )


def make_optimizer(model: Net, lr: float, batch_size: int) -> optim.SGD:
    """`lr` and the decay are for 1024 images, with the effect of momentum included. The loss here is a mean."""
    scale = batch_size / (1024 * (1 + 1 / (1 - MOMENTUM)))
    trained = [parameter for parameter in model.blocks.parameters() if parameter.requires_grad]
    filters, biases = [p for p in trained if p.ndim > 1], [p for p in trained if p.ndim == 1]
    groups = [([model.whiten.bias], lr), ([*filters, model.head.weight], lr), (biases, 64 * lr)]
    settings = [{"params": group, "lr": rate * scale, "weight_decay": WEIGHT_DECAY / rate} for group, rate in groups]
    return optim.SGD(settings, momentum=MOMENTUM, nesterov=True)


class Lookahead(nn.Module):
    """Every five steps, pulls the model back towards a slow average of itself. It ends as that average."""

    def __init__(self, model: nn.Module, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.fast = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
        self.slow = nn.ParameterList([nn.Parameter(tensor.clone(), requires_grad=False) for tensor in self.fast])

    def forward(self, step: int) -> None:
        if step % 5 and step < self.steps:
            return
        decay = 1 if step % 5 else 0.95**5 * (step / self.steps) ** 3
        for slow, fast in zip(self.slow, self.fast, strict=True):
            fast.copy_(slow.lerp_(fast, 1 - decay))


class DeviceImages:
    """The first `count` images of a dataset. The host chooses rows and columns, and the device gathers them.

    With `augment`, an image is shifted at random, with reflection, and is mirrored in every other epoch.
    """

    def __init__(self, dataset: Any, count: int | None, device: flow.device, augment: bool) -> None:
        self.gather = Gather(dataset.data[:count], device)
        self.labels, self.augment = np.array(dataset.targets[:count]), augment
        self.mirrored_first = (flow.rand(len(self.labels)) < 0.5).numpy()
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        images, labels = self.__getbatch__(np.array([index]))
        return images[0], int(labels[0])

    def __getbatch__(self, indices: NDArray[np.int64]) -> Any:
        lines = np.tile(np.arange(32), (len(indices), 2, 1))  # For each image, its rows and its columns.
        if self.augment:
            shifts = (draws.current(len(indices)).uniform(2) * (2 * SHIFT + 1)).astype(int)
            lines = np.pad(np.arange(32), SHIFT, "reflect")[lines + shifts[:, :, None]]
            mirrored = self.mirrored_first[indices] != self.epoch % 2
            lines[mirrored, 1] = 31 - lines[mirrored, 1]
        return [self.gather(indices, lines), self.labels[indices]]


class Gather(nn.Graph):
    def __init__(self, pixels: NDArray[np.uint8], device: flow.device) -> None:
        super().__init__()
        self.held: Any = nn.Module()
        self.held.register_buffer("pixels", flow.as_tensor(np.ascontiguousarray(pixels)))
        self.held.register_buffer("mean", flow.tensor(PREPROCESSING.mean))
        self.held.register_buffer("std", flow.tensor(PREPROCESSING.std))
        self.held.to(device)

    def build(self, indices: Tensor, lines: Tensor) -> Tensor:
        pixels: Tensor = self.held.pixels[indices[:, None, None], lines[:, 0, :, None], lines[:, 1, None, :]]
        images: Tensor = (pixels.float() / 255 - self.held.mean) / self.held.std
        return images.permute(0, 3, 1, 2)


if __name__ == "__main__":
    main()

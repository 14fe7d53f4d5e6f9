"""Train LeNet on CIFAR-10 by SGD with momentum 0.9, four images at a time."""

from collections.abc import Sequence

from flowcore import optim
from flowvision import models
from recipes import harness


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.parser(__doc__, epochs=2, batch_size=4, lr=0.002)
    harness.add_dataset_option(parser, "cifar")
    options = harness.start(parser, argv)

    preprocessing = harness.Preprocessing(size=32, mean=[0.5] * 3, std=[0.5] * 3)
    train, test = harness.load_datasets(options.dataset, preprocessing.to_tensor())

    shape = {"in_channels": 3, "image_size": 32}
    model = models.LeNet(len(train.classes), **shape).to(options.device)
    optimizer = optim.SGD(model.parameters(), lr=options.lr, momentum=0.9)
    harness.fit(model, optimizer, train, test, options, harness.Card("lenet", train.classes, preprocessing, shape))


if __name__ == "__main__":
    main()

"""Train a perceptron with one hidden layer, 784-256-10, on Fashion-MNIST by plain SGD."""

from collections.abc import Sequence

from flowcore import optim
from flowvision import models
from recipes import harness


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.parser(__doc__, epochs=4, batch_size=256, lr=0.1)
    harness.add_dataset_option(parser, "mnist")
    options = harness.start(parser, argv)

    preprocessing = harness.Preprocessing(size=28)
    train, test = harness.load_datasets(options.dataset, preprocessing.to_tensor())

    model = models.MLP().to(options.device)
    optimizer = optim.SGD(model.parameters(), lr=options.lr)
    harness.fit(model, optimizer, train, test, options, harness.Card("mlp", train.classes, preprocessing))


if __name__ == "__main__":
    main()

"""Train LeNet on Fashion-MNIST by SGD with momentum 0.9."""

from collections.abc import Sequence

from flowcore import optim
from flowvision import datasets, models
from recipes import harness


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.parser(__doc__, epochs=5, batch_size=256, lr=0.02)
    harness.add_dataset_option(parser, "mnist")
    parser.add_argument(
        "--sample",
        action="store_true",
        help="use the 7,000 images that come with the package, for 15 epochs at batch 64; needs no download",
    )
    if parser.parse_args(argv).sample:
        parser.set_defaults(epochs=15, batch_size=64)
    options = harness.start(parser, argv)

    preprocessing = harness.Preprocessing(size=28)
    if not options.sample:
        remedy = "or train on the small built-in sample, with --sample"
        train, test = harness.load_datasets(options.dataset, preprocessing.to_tensor(), remedy)
    elif options.dataset == "fashion-mnist":
        train, test = (datasets.FashionMNISTSample(split, preprocessing.to_tensor()) for split in (True, False))
        harness.say(f"using the built-in sample of Fashion-MNIST: {len(train)} training and {len(test)} test images")
    else:
        parser.error(f"the sample is of fashion-mnist: leave out --sample to train on {options.dataset}")

    model = models.LeNet().to(options.device)
    optimizer = optim.SGD(model.parameters(), lr=options.lr, momentum=0.9)
    harness.fit(model, optimizer, train, test, options, harness.Card("lenet", train.classes, preprocessing))


if __name__ == "__main__":
    main()

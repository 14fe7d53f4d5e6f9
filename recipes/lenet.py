"""Train LeNet on Fashion-MNIST: 5 epochs of SGD at batch 256, with learning rate 0.02 and momentum 0.9."""

import sys
from collections.abc import Sequence

import flowcore as flow
from flowcore import optim
from flowdata import DataLoader
from flowvision import datasets, models, transforms
from recipes import harness, options


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.parser("lenet", __doc__)
    parser.add_argument(
        "--sample",
        action="store_true",
        help="use the 7,000 images that come with the package, for 15 epochs at batch 64; needs no download",
    )
    args = parser.parse_args(argv)
    device = args.device or flow.default_device()
    print(f"training on {device}", flush=True)

    train: datasets.FashionMNIST
    test: datasets.FashionMNIST
    if args.sample:
        train, test = (datasets.FashionMNISTSample(split, transforms.ToTensor()) for split in (True, False))
        print(f"using the built-in sample of Fashion-MNIST: {len(train)} training and {len(test)} test images")
        epochs, batch_size = args.epochs or 15, args.batch_size or 64
    else:
        try:
            train = datasets.FashionMNIST(train=True, transform=transforms.ToTensor(), download=True)
            test = datasets.FashionMNIST(train=False, transform=transforms.ToTensor(), download=True)
        except datasets.DatasetError as error:
            sys.exit(f"{error}\n  - or train on the small built-in sample, with --sample")
        epochs, batch_size = args.epochs or 5, args.batch_size or 256

    flow.manual_seed(args.seed)
    model = models.LeNet().to(device)
    optimizer = optim.SGD(model.parameters(), lr=args.lr or 0.02, momentum=0.9)
    harness.fit(model, optimizer, DataLoader(train, batch_size, shuffle=True), DataLoader(test, batch_size), epochs)


if __name__ == "__main__":
    main()

"""The recipe of `recipes.cifar_fast`, written for PyTorch, to compare how the two learn. It takes the same options."""

import argparse

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from flowvision import datasets

MEAN, STD = torch.tensor([0.4914, 0.4822, 0.4465]), torch.tensor([0.2470, 0.2435, 0.2616])


class Net(nn.Module):
    def __init__(self, images: torch.Tensor, width: int) -> None:
        super().__init__()
        self.whiten = nn.Conv2d(3, 24, 2)
        patches = F.unfold(images[:5000], 2).transpose(1, 2).flatten(0, 1).double()
        values, vectors = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (vectors / (values + 5e-4).sqrt()).T.flip(0).reshape(12, 3, 2, 2).float()
        self.whiten.weight = nn.Parameter(torch.cat([filters, -filters]), requires_grad=False)
        nn.init.zeros_(self.whiten.bias)

        self.blocks = nn.Sequential()
        for inputs, outputs in (24, width), (width, 4 * width), (4 * width, 4 * width):
            first, second = (nn.Conv2d(n, outputs, 3, padding=1, bias=False) for n in (inputs, outputs))
            norms = [nn.BatchNorm2d(outputs, eps=1e-12, momentum=0.4) for _ in range(2)]
            for convolution, norm in zip((first, second), norms, strict=True):
                nn.init.dirac_(convolution.weight.data[: convolution.in_channels])
                norm.weight.requires_grad = False
            self.blocks.append(nn.Sequential(first, nn.MaxPool2d(2), norms[0], nn.GELU(), second, norms[1], nn.GELU()))
        self.head = nn.Linear(4 * width, 10, bias=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(F.max_pool2d(self.blocks(F.gelu(self.whiten(images))), 3).flatten(1)) / 9

    @torch.no_grad()
    def six_views(self, images: torch.Tensor) -> torch.Tensor:
        padded = F.pad(images, (1,) * 4, "reflect")
        views = [(images, 1 / 4), (padded[..., :32, :32], 1 / 8), (padded[..., 2:, 2:], 1 / 8)]
        return sum(weight * (self(view) + self(view.flip(-1))) for view, weight in views)


class Trainer:
    """The loss is summed, as in the original."""

    def __init__(self, model: Net, batch_size: int, epochs: int, steps_per_epoch: int) -> None:
        self.model, self.step, self.steps, self.per_epoch = model, 0, epochs * steps_per_epoch, steps_per_epoch
        scale = 1024 * (1 + 1 / 0.15)
        lr, decay = 11.5 / scale, 0.0153 * batch_size / scale
        biases = [layer.bias for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
        others = [p for p in model.parameters() if p.requires_grad and not any(p is bias for bias in biases)]
        self.rates = 64 * lr, lr
        groups = [{"params": p, "weight_decay": decay / r} for p, r in zip((biases, others), self.rates, strict=True)]
        self.optimizer = torch.optim.SGD(groups, momentum=0.85, nesterov=True)
        self.slow = {name: value.clone() for name, value in model.state_dict().items() if value.is_floating_point()}

    def __call__(self, images: torch.Tensor, labels: torch.Tensor) -> tuple[float, int]:
        """Return the summed loss, and the number of right answers."""
        factor = np.interp(self.step / self.steps, [0, 0.23, 1], [0.2, 1, 0.07])
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * factor
        self.model.whiten.bias.requires_grad = self.step < 3 * self.per_epoch
        logits = self.model.train()(images)
        loss = F.cross_entropy(logits, labels, label_smoothing=0.2, reduction="sum")
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.step += 1
        if self.step % 5 == 0:
            self.look_ahead(0.95**5 * (self.step / self.steps) ** 3)
        if self.step == self.steps:
            self.look_ahead(1)
        return loss.item(), int((logits.argmax(1) == labels).sum())

    def look_ahead(self, decay: float) -> None:
        fast = self.model.state_dict()
        for name, slow in self.slow.items():
            fast[name].copy_(slow.lerp_(fast[name], 1 - decay))


def tensors(dataset: datasets.CIFAR10, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    images = (torch.tensor(dataset.data[:count]) / 255 - MEAN) / STD
    return images.permute(0, 3, 1, 2), torch.tensor(dataset.targets[:count])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"images": 50_000, "width": 64, "batch-size": 1024, "epochs": 10, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    images, labels = tensors(datasets.CIFAR10(), options.images)
    test_images, test_labels = tensors(datasets.CIFAR10(train=False), options.images // 5)

    model, size = Net(images, options.width), options.batch_size
    trainer = Trainer(model, size, options.epochs, len(images) // size)
    mirrored = torch.rand(len(images)) < 0.5
    padded = F.pad(torch.where(mirrored[:, None, None, None], images.flip(-1), images), (2,) * 4, "reflect")
    for epoch in range(options.epochs):
        corners = torch.randint(5, (len(images), 2)).tolist()
        shifted = torch.stack([x[:, i : i + 32, j : j + 32] for x, (i, j) in zip(padded, corners, strict=True)])
        shifted = shifted.flip(-1) if epoch % 2 else shifted
        order = torch.randperm(len(images))[: trainer.per_epoch * size]
        loss, right = np.sum([trainer(shifted[rows], labels[rows]) for rows in order.split(size)], 0) / len(order)
        guesses = torch.cat([model.eval().six_views(part).argmax(1) for part in test_images.split(size)])
        accuracy = (guesses == test_labels).float().mean()
        print(f"epoch {epoch + 1}, loss {loss:.4f}, train acc {right:.3f}, test acc {accuracy:.3f}", flush=True)


if __name__ == "__main__":
    main()

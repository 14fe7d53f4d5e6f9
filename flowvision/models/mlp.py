"""A multilayer perceptron on flattened images."""

from collections.abc import Sequence
from itertools import pairwise

from flowcore import Tensor, nn
from flowvision.models.weights import builder


class MLP(nn.Module):
    """For square images. `hidden` has the width of each hidden layer, so the default is 784-256-10."""

    def __init__(
        self, num_classes: int = 10, in_channels: int = 1, image_size: int = 28, hidden: Sequence[int] = (256,)
    ) -> None:
        super().__init__()
        widths = [in_channels * image_size**2, *hidden]
        self.layers = nn.Sequential(nn.Flatten())
        for inputs, outputs in pairwise(widths):
            self.layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        self.layers.append(nn.Linear(widths[-1], num_classes))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.layers(images)
        return logits


mlp = builder(MLP)

"""The nine-layer ResNet of David Page's DAWNBench entry for CIFAR-10."""

from flowcore import Tensor, nn
from flowvision.models.weights import builder


def _unit(inputs: int, outputs: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input.add(super().forward(input))


class ResNet9(nn.Module):
    """For images of 8x8 or more. The stages have 1, 2, 4 and 8 times `width` channels."""

    def __init__(
        self, num_classes: int = 10, in_channels: int = 3, width: int = 64, logit_scale: float = 0.125
    ) -> None:
        super().__init__()
        self.prep = _unit(in_channels, width)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(_unit(size // 2, size), nn.MaxPool2d(2)) for size in (2 * width, 4 * width, 8 * width)
        )
        for stage, size in [(self.layer1, 2 * width), (self.layer3, 8 * width)]:
            stage.append(Residual(_unit(size, size), _unit(size, size)))
        self.pool, self.fc = nn.AdaptiveMaxPool2d(1), nn.Linear(8 * width, num_classes, bias=False)
        self.logit_scale = logit_scale

    def forward(self, images: Tensor) -> Tensor:
        features = self.layer3(self.layer2(self.layer1(self.prep(images))))
        logits: Tensor = self.fc(self.pool(features).flatten(1)) * self.logit_scale
        return logits


resnet9 = builder(ResNet9)

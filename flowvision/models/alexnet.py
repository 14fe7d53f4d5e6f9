"""AlexNet in torchvision's form: one tower, and no local response normalisation."""

from flowcore import Tensor, nn
from flowvision.models.weights import Weights, builder

# Channels in and out, kernel, stride and padding, and whether pooling follows.
_CONVOLUTIONS = [
    ((3, 64, 11, 4, 2), True),
    ((64, 192, 5, 1, 2), True),
    ((192, 384, 3, 1, 1), False),
    ((384, 256, 3, 1, 1), False),
    ((256, 256, 3, 1, 1), True),
]


class AlexNet(nn.Module):
    """For images of 63x63 or more."""

    def __init__(self, num_classes: int = 1000, dropout: float = 0.5) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for geometry, pooled in _CONVOLUTIONS:
            self.features += [nn.Conv2d(*geometry), nn.ReLU(inplace=True)]
            if pooled:
                self.features.append(nn.MaxPool2d(3, 2))
        self.avgpool = nn.AdaptiveAvgPool2d((6, 6))
        self.classifier = nn.Sequential()
        for inputs in (256 * 6 * 6, 4096):
            self.classifier += [nn.Dropout(dropout), nn.Linear(inputs, 4096), nn.ReLU(inplace=True)]
        self.classifier.append(nn.Linear(4096, num_classes))

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.avgpool(self.features(x)).flatten(1))
        return logits


class AlexNet_Weights(Weights):
    IMAGENET1K_V1 = DEFAULT = "alexnet-owt-7be5be79.pth"


alexnet = builder(AlexNet, AlexNet_Weights)

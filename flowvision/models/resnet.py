"""ResNets for ImageNet, in torchvision's form: a bottleneck takes its stride in the 3x3 convolution."""

from collections.abc import Callable, Sequence
from functools import partial

from flowcore import Tensor, nn
from flowvision.models.weights import Weights, builder

Norm = Callable[[int], nn.Module]


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, dilation: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, dilation * (size // 2), dilation, groups, bias=False)


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        downsample: nn.Module | None = None,
        groups: int = 1,
        base_width: int = 64,
        dilation: int = 1,
        norm_layer: Norm | None = None,
    ) -> None:
        super().__init__()
        if (groups, base_width, dilation) != (1, 64, 1):
            raise ValueError("BasicBlock has no groups, other width or dilation: use Bottleneck, as resnet50 does")
        norm = norm_layer or nn.BatchNorm2d
        self.conv1, self.bn1 = _conv(inplanes, planes, 3, stride), norm(planes)
        self.relu = nn.ReLU(inplace=True)
        self.conv2, self.bn2 = _conv(planes, planes, 3), norm(planes)
        self.downsample = downsample

    def forward(self, x: Tensor) -> Tensor:
        branch = self.relu(self.bn1(self.conv1(x)))
        branch = self.bn2(self.conv2(branch))
        output: Tensor = self.relu(branch + (x if self.downsample is None else self.downsample(x)))
        return output


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        downsample: nn.Module | None = None,
        groups: int = 1,
        base_width: int = 64,
        dilation: int = 1,
        norm_layer: Norm | None = None,
    ) -> None:
        super().__init__()
        norm, width, outputs = norm_layer or nn.BatchNorm2d, planes * base_width // 64 * groups, planes * self.expansion
        self.conv1, self.bn1 = _conv(inplanes, width, 1), norm(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride, groups, dilation), norm(width)
        self.conv3, self.bn3 = _conv(width, outputs, 1), norm(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = downsample

    def forward(self, x: Tensor) -> Tensor:
        branch = self.relu(self.bn1(self.conv1(x)))
        branch = self.relu(self.bn2(self.conv2(branch)))
        branch = self.bn3(self.conv3(branch))
        output: Tensor = self.relu(branch + (x if self.downsample is None else self.downsample(x)))
        return output


class ResNet(nn.Module):
    """`layers` counts the blocks of the four stages. With `zero_init_residual` each block starts as its shortcut."""

    def __init__(
        self,
        block: type[BasicBlock | Bottleneck],
        layers: Sequence[int],
        num_classes: int = 1000,
        zero_init_residual: bool = False,
        groups: int = 1,
        width_per_group: int = 64,
        replace_stride_with_dilation: Sequence[bool] | None = None,
        norm_layer: Norm | None = None,
    ) -> None:
        super().__init__()
        norm, dilated = norm_layer or nn.BatchNorm2d, [False, *(replace_stride_with_dilation or [False] * 3)]
        if (len(layers), len(dilated)) != (4, 4):
            raise ValueError("ResNet: expected four counts in layers, and three flags in replace_stride_with_dilation")
        self.conv1, self.bn1 = _conv(3, 64, 7, 2), norm(64)
        self.relu, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        stages: list[nn.Sequential] = []
        channels, dilation = 64, 1
        for planes, count, dilates in zip((64, 128, 256, 512), layers, dilated, strict=True):
            stride, outputs = 2 if stages and not dilates else 1, planes * block.expansion
            keeps_shape = stride == 1 and channels == outputs
            shortcut = None if keeps_shape else nn.Sequential(_conv(channels, outputs, 1, stride), norm(outputs))
            first = block(channels, planes, stride, shortcut, groups, width_per_group, dilation, norm)
            channels, dilation = outputs, dilation * 2 if dilates else dilation
            rest = [block(channels, planes, 1, None, groups, width_per_group, dilation, norm) for _ in range(count - 1)]
            stages.append(nn.Sequential(first, *rest))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d((1, 1)), nn.Linear(channels, num_classes)

        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif zero_init_residual and isinstance(module, BasicBlock | Bottleneck):
                for parameter in (module.bn3 if isinstance(module, Bottleneck) else module.bn2).parameters():
                    nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        logits: Tensor = self.fc(self.avgpool(x).flatten(1))
        return logits


class ResNet18_Weights(Weights):
    IMAGENET1K_V1 = DEFAULT = "resnet18-f37072fd.pth"


class ResNet34_Weights(Weights):
    IMAGENET1K_V1 = DEFAULT = "resnet34-b627a593.pth"


class ResNet50_Weights(Weights):
    IMAGENET1K_V1 = "resnet50-0676ba61.pth"
    IMAGENET1K_V2 = DEFAULT = "resnet50-11ad3fa6.pth"


resnet18 = builder(partial(ResNet, BasicBlock, (2, 2, 2, 2)), ResNet18_Weights, "timm/resnet18.a1_in1k")
resnet34 = builder(partial(ResNet, BasicBlock, (3, 4, 6, 3)), ResNet34_Weights)
resnet50 = builder(partial(ResNet, Bottleneck, (3, 4, 6, 3)), ResNet50_Weights, "timm/resnet50.a1_in1k")

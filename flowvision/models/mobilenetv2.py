"""MobileNetV2: each block widens its input, filters every channel on its own, and narrows it again."""

from collections.abc import Callable, Sequence

from flowcore import Tensor, nn
from flowvision.models.weights import Weights, builder

Norm = Callable[[int], nn.Module]

# For each stage: how much its blocks widen, its channels, its number of blocks, and the stride of the first.
_STAGES = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]


def _unit(inputs: int, outputs: int, size: int, norm: Norm, stride: int = 1, groups: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, norm(outputs), nn.ReLU6(inplace=True))


def _rounded(channels: float, multiple: int) -> int:
    """The nearest multiple, or the next one up if that would lose more than a tenth."""
    nearest = max(1, int(channels / multiple + 0.5)) * multiple
    return nearest + multiple if nearest < 0.9 * channels else nearest


class InvertedResidual(nn.Module):
    def __init__(self, inp: int, oup: int, stride: int, expand_ratio: int, norm_layer: Norm | None = None) -> None:
        super().__init__()
        norm, wide = norm_layer or nn.BatchNorm2d, round(inp * expand_ratio)
        self.conv = nn.Sequential(_unit(inp, wide, 1, norm)) if expand_ratio != 1 else nn.Sequential()
        self.conv += [_unit(wide, wide, 3, norm, stride, groups=wide), nn.Conv2d(wide, oup, 1, bias=False), norm(oup)]
        self.use_res_connect, self.out_channels = stride == 1 and inp == oup, oup

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.conv(x)
        return x + branch if self.use_res_connect else branch


class MobileNetV2(nn.Module):
    def __init__(
        self,
        num_classes: int = 1000,
        width_mult: float = 1.0,
        inverted_residual_setting: Sequence[Sequence[int]] | None = None,
        round_nearest: int = 8,
        block: Callable[..., nn.Module] | None = None,
        norm_layer: Norm | None = None,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        block, norm = block or InvertedResidual, norm_layer or nn.BatchNorm2d
        channels = _rounded(32 * width_mult, round_nearest)
        self.last_channel = _rounded(1280 * max(1, width_mult), round_nearest)
        self.features = nn.Sequential(_unit(3, channels, 3, norm, stride=2))
        for ratio, width, count, first_stride in inverted_residual_setting or _STAGES:
            for stride in [first_stride, *[1] * (count - 1)]:
                inputs, channels = channels, _rounded(width * width_mult, round_nearest)
                self.features.append(block(inputs, channels, stride, expand_ratio=ratio, norm_layer=norm))
        self.features.append(_unit(channels, self.last_channel, 1, norm))
        self.classifier = nn.Sequential(nn.Dropout(dropout), nn.Linear(self.last_channel, num_classes))

        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
            elif isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.01)
            if isinstance(module, nn.Conv2d | nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier(nn.functional.adaptive_avg_pool2d(self.features(x), 1).flatten(1))
        return logits


class MobileNet_V2_Weights(Weights):
    IMAGENET1K_V1 = "mobilenet_v2-b0353104.pth"
    IMAGENET1K_V2 = DEFAULT = "mobilenet_v2-7ebf99e0.pth"


mobilenet_v2 = builder(MobileNetV2, MobileNet_V2_Weights)

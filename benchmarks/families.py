"""Small members of well-known families of networks, for the ways of joining layers that no generated network has."""

import sys
from collections.abc import Callable
from typing import Any

from benchmarks.networks import Workload


def _joined(nn: Any, join: Callable[..., Any], *parts: Any) -> Any:
    """A module that computes `join(input, *parts)`."""

    class Joined(nn.ModuleList):
        def forward(self, x: Any) -> Any:
            return join(x, *self)

    return Joined(parts)


def _residual(nn: Any, *layers: Any) -> Any:
    return _joined(nn, lambda x, branch: x + branch(x), nn.Sequential(*layers))


def _beside(nn: Any, *branches: Any) -> Any:
    cat = sys.modules[nn.__name__.partition(".")[0]].cat
    return _joined(nn, lambda x, *each: cat([branch(x) for branch in each], 1), *branches)


def _permuted(nn: Any, *dims: int) -> Any:
    return _joined(nn, lambda x: x.permute(*dims))


def _unit(nn: Any, inputs: int, outputs: int, size: int = 3, stride: int = 1, groups: int = 1, gaps: int = 1) -> Any:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2 * gaps, gaps, groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def _classifier(nn: Any, width: int, *layers: Any) -> Any:
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def _perceptron(nn: Any, width: int, hidden: int) -> list[Any]:
    return [nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)]


def _on_patches(nn: Any, width: int, *layers: Any) -> Any:
    patches = [nn.Conv2d(3, width, 4, 4), nn.Flatten(2), _permuted(nn, 0, 2, 1)]
    return nn.Sequential(*patches, *layers, _joined(nn, lambda x: x.mean(1)), nn.Linear(width, 10))


def vit(nn: Any, width: int = 192, heads: int = 3) -> Any:
    def attend(x: Any) -> Any:
        queries, keys, values = x.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        weights = (queries @ keys.transpose(2, 3) * (width / heads) ** -0.5).softmax(3)
        return (weights @ values).transpose(1, 2).flatten(2)

    def block() -> Any:
        attention = [nn.Linear(width, 3 * width), _joined(nn, attend), nn.Linear(width, width)]
        branches = attention, _perceptron(nn, width, 4 * width)
        return nn.Sequential(*[_residual(nn, nn.LayerNorm(width), *branch) for branch in branches])

    return _on_patches(nn, width, *[block() for _ in range(4)])


def mixer(nn: Any, width: int = 128, patches: int = 64) -> Any:
    def block() -> Any:
        across = [_permuted(nn, 0, 2, 1), *_perceptron(nn, patches, 96), _permuted(nn, 0, 2, 1)]
        branches = across, _perceptron(nn, width, 4 * width)
        return nn.Sequential(*[_residual(nn, nn.LayerNorm(width), *branch) for branch in branches])

    return _on_patches(nn, width, *[block() for _ in range(4)])


def convnext(nn: Any) -> Any:
    def block(width: int) -> Any:
        last = [_permuted(nn, 0, 2, 3, 1), nn.LayerNorm(width), *_perceptron(nn, width, 4 * width)]
        return _residual(nn, nn.Conv2d(width, width, 7, padding=3, groups=width), *last, _permuted(nn, 0, 3, 1, 2))

    first = [nn.Conv2d(3, 96, 4, 4), block(96), block(96)]
    return _classifier(nn, 192, *first, nn.Conv2d(96, 192, 2, 2), block(192), block(192))


def group_norm_resnet(nn: Any) -> Any:
    def unit(inputs: int, outputs: int, stride: int = 1) -> Any:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(8, outputs), nn.SiLU())

    def stage(inputs: int, width: int, stride: int) -> Any:
        return nn.Sequential(unit(inputs, width, stride), _residual(nn, unit(width, width), unit(width, width)))

    return _classifier(nn, 192, stage(3, 48, 1), stage(48, 96, 2), stage(96, 192, 2))


def style_transfer(nn: Any) -> Any:
    def unit(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> Any:
        layers = [nn.ReflectionPad2d(size // 2), nn.Conv2d(inputs, outputs, size, stride)]
        return nn.Sequential(*layers, nn.GroupNorm(outputs, outputs), nn.ReLU())

    down = [unit(3, 32, 9), unit(32, 64, 3, 2), _residual(nn, unit(64, 64), unit(64, 64))]
    return _classifier(nn, 3, *down, nn.Upsample(scale_factor=2), unit(64, 32), nn.Conv2d(32, 3, 9, padding=4))


def unet(nn: Any) -> Any:
    def level(inputs: int, width: int) -> Any:
        layers = [_unit(nn, inputs, width), _unit(nn, width, width)]
        if width < 160:
            below = nn.Sequential(nn.MaxPool2d(2), level(width, 2 * width), nn.ConvTranspose2d(2 * width, width, 2, 2))
            layers += [_beside(nn, nn.Identity(), below), _unit(nn, 2 * width, width)]
        return nn.Sequential(*layers)

    return _classifier(nn, 40, level(3, 40))


def efficientnet(nn: Any) -> Any:
    def block(inputs: int, outputs: int, size: int, stride: int) -> Any:
        width = 4 * inputs
        gate = [nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, inputs // 4, 1), nn.SiLU(), nn.Conv2d(inputs // 4, width, 1)]
        excited = _joined(nn, lambda x, weights: x * weights(x), nn.Sequential(*gate, nn.Sigmoid()))
        layers = [_unit(nn, inputs, width, 1)[:2], nn.SiLU(), _unit(nn, width, width, size, stride, width)[:2]]
        layers += [nn.SiLU(), excited, _unit(nn, width, outputs, 1)[:2]]
        return _residual(nn, *layers) if inputs == outputs else nn.Sequential(*layers)

    blocks = [block(24, 24, 3, 1), block(24, 40, 5, 2), block(40, 40, 5, 1), block(40, 80, 3, 2), block(80, 80, 3, 1)]
    return _classifier(nn, 80, _unit(nn, 3, 24, 3, 2), *blocks)


def densenet(nn: Any, growth: int = 12) -> Any:
    def layer(width: int) -> Any:
        new = [_unit(nn, width, 4 * growth, 1), nn.Conv2d(4 * growth, growth, 3, padding=1)]
        return _beside(nn, nn.Identity(), nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), *new))

    def block(width: int) -> Any:
        return nn.Sequential(*[layer(width + number * growth) for number in range(5)])

    between = [_unit(nn, 24 + 5 * growth, 42, 1), nn.AvgPool2d(2)]
    return _classifier(nn, 42 + 5 * growth, _unit(nn, 3, 24), block(24), *between, block(42))


def dcgan(nn: Any) -> Any:
    def up(inputs: int, outputs: int) -> Any:
        return nn.Sequential(nn.ConvTranspose2d(inputs, outputs, 4, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())

    def down(inputs: int, outputs: int) -> Any:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 4, 2, 1), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2))

    generator = [nn.ConvTranspose2d(100, 256, 4), up(256, 128), up(128, 64), nn.ConvTranspose2d(64, 3, 4, 2, 1)]
    return _classifier(nn, 256, *generator, nn.Tanh(), down(3, 64), down(64, 128), down(128, 256))


def inception(nn: Any) -> Any:
    def block(width: int) -> Any:
        strips = [nn.Conv2d(24, 24, (1, 7), padding=(0, 3)), nn.ReLU(), nn.Conv2d(24, 32, (7, 1), padding=(3, 0))]
        return _beside(
            nn,
            _unit(nn, width, 48, 1),
            nn.Sequential(_unit(nn, width, 48, 1), _unit(nn, 48, 72)),
            nn.Sequential(_unit(nn, width, 24, 1), *strips),
            nn.Sequential(nn.MaxPool2d(3, 1, 1), _unit(nn, width, 24, 1)),
        )

    return _classifier(nn, 176, _unit(nn, 3, 64, 7, 2), block(64), block(176), nn.MaxPool2d(3, 2, 1), block(176))


def shufflenet(nn: Any) -> Any:
    def block(half: int) -> Any:
        layers = [_unit(nn, half, half, 1), _unit(nn, half, half, groups=half)[:2], _unit(nn, half, half, 1)]
        second = _joined(nn, lambda x, branch: branch(x[:, half:]), nn.Sequential(*layers))
        shuffle = _joined(nn, lambda x: x.unflatten(1, (2, half)).transpose(1, 2).flatten(1, 2))
        return nn.Sequential(_beside(nn, _joined(nn, lambda x: x[:, :half]), second), shuffle)

    first = [_unit(nn, 3, 116, 3, 2), block(58), block(58), nn.MaxPool2d(2)]
    return _classifier(nn, 232, *first, _unit(nn, 116, 232, 1), block(116), block(116))


def resnext(nn: Any) -> Any:
    def block(width: int) -> Any:
        inner = width // 2
        return _residual(nn, _unit(nn, width, inner, 1), _unit(nn, inner, inner, groups=32), _unit(nn, inner, width, 1))

    first = [_unit(nn, 3, 256, 3, 2), block(256), nn.MaxPool2d(2)]
    return _classifier(nn, 512, *first, _unit(nn, 256, 512, 1), block(512))


def deeplab(nn: Any) -> Any:
    pyramid = _beside(nn, _unit(nn, 96, 48, 1), *[_unit(nn, 96, 48, gaps=gaps) for gaps in (3, 6)])
    head = [_unit(nn, 144, 21, 1), nn.Upsample(scale_factor=4, mode="bilinear")]
    down = [_unit(nn, 3, 48, 3, 2), _unit(nn, 48, 96, 3, 2), _unit(nn, 96, 96, gaps=2)]
    return _classifier(nn, 21, *down, pyramid, *head)


FAMILIES = {
    "ViT": Workload(vit, (24, 3, 28, 36)),
    "MLP-Mixer": Workload(mixer, (48, 3, 32, 32)),
    "ConvNeXt": Workload(convnext, (12, 3, 80, 80)),
    "ResNet with group norm": Workload(group_norm_resnet, (24, 3, 32, 32)),
    "style transfer": Workload(style_transfer, (4, 3, 96, 96)),
    "U-Net": Workload(unet, (6, 3, 64, 64)),
    "EfficientNet": Workload(efficientnet, (20, 3, 72, 72)),
    "DenseNet": Workload(densenet, (32, 3, 32, 32)),
    "DCGAN": Workload(dcgan, (50, 100, 1, 1)),
    "Inception": Workload(inception, (14, 3, 70, 70)),
    "ShuffleNet": Workload(shufflenet, (24, 3, 56, 56)),
    "ResNeXt": Workload(resnext, (12, 3, 56, 56)),
    "DeepLab": Workload(deeplab, (6, 3, 129, 129)),
}

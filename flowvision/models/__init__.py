"""Networks with torchvision's keys, built from flowcore's public layers. The functions take `weights=`."""

from flowvision.models.alexnet import AlexNet, AlexNet_Weights, alexnet
from flowvision.models.lenet import LeNet, lenet
from flowvision.models.mlp import MLP, mlp
from flowvision.models.mobilenetv2 import MobileNet_V2_Weights, MobileNetV2, mobilenet_v2
from flowvision.models.resnet import (
    ResNet,
    ResNet18_Weights,
    ResNet34_Weights,
    ResNet50_Weights,
    resnet18,
    resnet34,
    resnet50,
)
from flowvision.models.resnet9 import ResNet9, resnet9

__all__ = [
    "MLP", "AlexNet", "AlexNet_Weights", "LeNet", "MobileNetV2", "MobileNet_V2_Weights", "ResNet", "ResNet9",
    "ResNet18_Weights", "ResNet34_Weights", "ResNet50_Weights", "alexnet", "lenet", "mlp", "mobilenet_v2", "resnet9",
    "resnet18", "resnet34", "resnet50",
]  # fmt: skip

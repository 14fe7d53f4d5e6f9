"""Networks, built from flowcore's public layers."""

from flowvision.models.lenet import LeNet

__all__ = ["LeNet"]

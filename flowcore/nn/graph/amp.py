"""Loss scaling, which keeps small float16 gradients from rounding to zero. A graph applies it on the device."""

from flowcore.nn.module import Module
from flowcore.tensors.creation import tensor
from flowcore.tensors.tensor import Tensor


class GradScaler(Module):
    """A step whose gradients overflow is skipped and lowers the scale. `growth_interval` good steps raise it."""

    scale: Tensor
    good_steps: Tensor

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        if not (init_scale > 0 and 0 < backoff_factor <= 1 <= growth_factor and growth_interval >= 1):
            raise ValueError(
                "GradScaler: expected a positive scale and interval, and 0 < backoff_factor <= 1 <= growth_factor"
            )
        super().__init__()
        self.growth_factor, self.backoff_factor, self.growth_interval = growth_factor, backoff_factor, growth_interval
        self.register_buffer("scale", tensor(float(init_scale)))
        self.register_buffer("good_steps", tensor(0))

    def get_scale(self) -> float:
        return float(self.scale)

    def forward(self, finite: Tensor) -> None:
        """Adjust the scale after a step whose gradients were all `finite`, or not."""
        good_steps = (self.good_steps + 1).where(finite, 0)
        due, grown = good_steps >= self.growth_interval, self.scale * self.growth_factor
        self.scale.copy_(
            grown.where(due & grown.isfinite(), self.scale).where(finite, self.scale * self.backoff_factor)
        )
        self.good_steps.copy_(good_steps.masked_fill(due, 0))


class StaticGradScaler(GradScaler):
    """A scale that never changes. A step whose gradients overflow is still skipped."""

    def __init__(self, scale_factor: float) -> None:
        super().__init__(scale_factor, 1, 1)

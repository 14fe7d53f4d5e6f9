"""What may be traded for speed, under PyTorch's names: `flow.backends.cuda.matmul` and `flow.backends.cudnn`."""

from dataclasses import dataclass


@dataclass(slots=True)
class Matmul:
    allow_tf32: bool = False
    """Whether float32 matrix products may round their operands to 10 bits."""


@dataclass(slots=True)
class Cudnn:
    enabled: bool = True
    allow_tf32: bool = True
    """Whether float32 convolutions may round their operands to 10 bits."""
    benchmark: bool = True
    """Whether a product's algorithm is chosen by timing. If not, it is the first that gives the right result."""
    deterministic: bool = False
    """Rules out timing, and every algorithm whose order of summation varies."""


matmul, cudnn = Matmul(), Cudnn()


def snapshot() -> tuple[bool, ...]:
    """A plan is compiled again when this changes."""
    return matmul.allow_tf32, cudnn.enabled, cudnn.allow_tf32, cudnn.benchmark, cudnn.deterministic

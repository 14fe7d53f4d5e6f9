"""A table of trained vectors, one for each class or position."""

from typing import Any

from flowcore.nn import init
from flowcore.nn.module import Module, Parameter
from flowcore.tensors.creation import zeros
from flowcore.tensors.fusion import fused
from flowcore.tensors.tensor import Tensor

__all__ = ["Embedding", "embedding"]


@fused
def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that `input` numbers. The row `padding_idx` gets no gradient."""
    if weight.ndim != 2:
        raise RuntimeError(f"embedding: expected a weight of shape (rows, features), got {weight.shape}")
    rows = weight.index_select(0, input.flatten()).reshape(*input.shape, weight.shape[1])
    if padding_idx is None:
        return rows
    return rows.where(input.long().unsqueeze(-1) != _row(padding_idx, len(weight)), rows.detach())


def _row(padding_idx: int, count: int) -> int:
    if not -count <= padding_idx < count:
        raise ValueError(f"embedding: padding_idx {padding_idx} is not one of the {count} rows")
    return padding_idx % count


class Embedding(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else _row(padding_idx, num_embeddings)
        self.weight = Parameter(zeros(num_embeddings, embedding_dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight[self.padding_idx])

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"

"""A learned vector for each token: the linear layer z = Eᵀ a, for a one-hot a."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from handgrad.errors import require_positive
from handgrad.models.layers.operation import Layer, Operation, Result


def embedding(E: Tensor, tokens: Tensor) -> Result:
    z = E.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)  # (..., size)
    return z, (tokens, E.shape)


def embedding_backward(delta: Tensor, tokens: Tensor, E_shape: torch.Size) -> tuple[Tensor, ...]:
    """A token's row collects the δ of every place where it was used."""
    dE = delta.new_zeros(E_shape).index_add(0, tokens.flatten(), delta.flatten(0, -2))
    return (dE,)


class Embedding(Layer):
    """Equal to `torch.nn.Embedding`, without its options."""

    twin = nn.Embedding
    operation = Operation(embedding, embedding_backward, lambda E, tokens: F.embedding(tokens, E))

    def __init__(self, num_embeddings: int, embedding_dim: int, *, engine: str = "auto") -> None:
        super().__init__(engine=engine)
        require_positive(num_embeddings=num_embeddings, embedding_size=embedding_dim)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = nn.Parameter(torch.empty(num_embeddings, embedding_dim).normal_())

    def forward(self, tokens: Tensor) -> Tensor:
        return self.operation(self.engine, self.weight, tokens)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
